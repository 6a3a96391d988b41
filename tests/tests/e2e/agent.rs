//! What an agent does for any user, with or without cgroups.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use allot_model::{Outcome, Reason, TaskState};
use allot_tests::{Signal, binary, is_alive, is_root, wait_until};
use nix::unistd::Pid;

use crate::rig::{Rig, script, task};

const FINISHED: TaskState = TaskState::Ended(Outcome::Finished);

#[test]
fn a_task_starts_from_a_clean_slate() {
    let mut rig = Rig::new(&["--isolation", "none"]);
    let plain = rig.command();
    let mut soiled = Command::new("sh");
    soiled.args(["-c", "trap '' HUP USR1; umask 077; exec 7</dev/null; exec \"$@\"", "sh"]);
    soiled.arg(plain.get_program()).args(plain.get_args()).env_clear().env("SECRET", "1");
    rig.start_with(soiled);

    let mut env = task("env", &["/usr/bin/env"]);
    env.resources = "cpus:1;ports:[31005-31006]".parse().unwrap();
    env.command.env.insert("MINE".into(), "a b".into());
    let env = rig.run(env).1;
    let names: Vec<_> = env.lines().map(|line| line.split('=').next().unwrap()).collect();
    let expected = "ALLOT_CPUS ALLOT_MEM ALLOT_PORT0 ALLOT_PORT1 ALLOT_SANDBOX ALLOT_TASK_ID \
                    BLIS_NUM_THREADS GOMAXPROCS HOME LOGNAME MINE MKL_NUM_THREADS \
                    NUMBA_NUM_THREADS NUMEXPR_NUM_THREADS OMP_NUM_THREADS OPENBLAS_NUM_THREADS \
                    PATH PYTHON_CPU_COUNT RAYON_NUM_THREADS TMPDIR USER";
    assert_eq!(names.join(" "), expected);
    assert!(env.contains("ALLOT_PORT1=31006\n") && env.contains("MINE=a b\n"), "{env}");

    // The fourth is the one through which `ls` reads the directory.
    assert_eq!(rig.run(task("descriptors", &["ls", "/proc/self/fd"])).1, "0\n1\n2\n3\n");
    let status = rig.run(task("status", &["cat", "/proc/self/status"])).1;
    let field =
        |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    assert_eq!([field("SigBlk:"), field("SigIgn:")], ["0000000000000000"; 2]);
    assert_eq!([field("NSpgid:"), field("NSsid:")], [field("NSpid:"); 2]);
    assert_eq!(field("Umask:"), "0022");
    let place = rig.run(script("place", "echo x > \"$ALLOT_SANDBOX/f\" && cat f - && pwd")).1;
    assert_eq!(place, format!("x\n{}/sandboxes/place\n", rig.data_dir.display()));
}

#[test]
fn each_way_to_end_is_reported_with_its_cause() {
    let mut rig = Rig::start("none");
    let (mut elsewhere, mut stranger) = (task("cwd", &["true"]), task("user", &["true"]));
    elsewhere.command.cwd = Some("/no/such/place".into());
    stranger.command.user = Some("no-such-user".into());
    for (task, reason, exit_code, words) in [
        (script("code", "exit 3"), Reason::Exited, Some(3), "code 3"),
        (script("signal", "kill -USR1 $$"), Reason::Signalled, None, "SIGUSR1"),
        (script("real-time", "kill -40 $$"), Reason::Signalled, None, "signal 40"),
        (task("name", &["no-such-thing"]), Reason::LaunchFailed, Some(127), "not found in PATH"),
        (task("path", &["./gone.sh"]), Reason::LaunchFailed, Some(127), "\"./gone.sh\" not found"),
        (task("data", &["/etc/passwd"]), Reason::LaunchFailed, Some(126), "permission denied"),
        (elsewhere, Reason::LaunchFailed, Some(126), "directory \"/no/such/place\""),
        (stranger, Reason::LaunchFailed, Some(126), "\"no-such-user\" is not permitted"),
    ] {
        let (end, _) = rig.run(task);
        assert_eq!(end.state, TaskState::Ended(Outcome::Failed), "{end:?}");
        assert_eq!((end.reason, end.exit_code), (Some(reason), exit_code), "{end:?}");
        assert!(end.message.contains(words), "{end:?}");
    }

    fs::rename(rig.data_dir.join("sandboxes"), rig.data_dir.join("moved")).unwrap();
    let (end, _) = rig.run(task("homeless", &["true"]));
    assert_eq!(
        (end.state.outcome(), end.reason),
        (Some(Outcome::Dropped), Some(Reason::AgentFault))
    );
}

#[test]
fn output_survives_whatever_the_task_does_to_its_streams_and_sandbox() {
    let mut rig = Rig::start("none");
    let text = "echo one; echo two > /dev/stdout; echo three > /dev/stderr; mkfifo stdout; \
                ln -s /etc/passwd stderr";
    let (end, output) = rig.run(script("t", text));
    assert_eq!((end.state, end.output_bytes), (FINISHED, Some(14)));
    assert_eq!(output, "one\ntwo\nthree\n");
    let (end, _) = rig.run(script("loud", "head -c 5000000 /dev/zero"));
    assert_eq!(end.output_bytes, Some(5_000_000));

    rig.restart_agent();
    assert_eq!(rig.output("t"), output);
}

pub fn kills_with_sigterm_then_sigkill(isolation: &str) {
    let mut rig = Rig::start(isolation);
    // The shell dies at once. The grace period is its child's too. All are forked before "up",
    // since a shell's new child loses a signal that comes while it still has the shell's trap.
    let child = format!(
        "sleep 600 & trap '{}; echo tidied; exit' TERM; echo up; while :; do wait; done",
        rig.gate()
    );
    // Only a cgroup leads to a child that has left the process group.
    let detach = if isolation == "none" { "" } else { "setsid" };
    let mut polite = script("polite", &format!("{detach} sh -c \"$CHILD\" & wait"));
    polite.command.env.insert("CHILD".into(), child);
    polite.grace = Duration::from_secs(600);
    let mut stubborn = script("stubborn", "trap '' TERM; echo up; sleep 600");
    stubborn.grace = Duration::from_millis(200);
    for task in [polite, stubborn] {
        let id = task.id.to_string();
        rig.run_until_output(task);
        rig.kill(&id);
    }

    let end = rig.end_of("stubborn");
    assert_eq!((end.state.outcome(), end.signal), (Some(Outcome::Killed), Some(9)));
    rig.open_gate();
    let end = rig.end_of("polite");
    assert_eq!((end.state.outcome(), end.signal), (Some(Outcome::Killed), Some(15)));
    assert!(rig.output("polite").starts_with("up\ntidied\n"));
    assert_eq!(rig.site.task_processes(), [0; 0]);
}

#[test]
fn a_kill_is_sigterm_then_grace_then_sigkill() {
    kills_with_sigterm_then_sigkill("none");
}

#[test]
fn a_task_id_starts_at_most_once_and_a_kill_may_overtake_its_launch() {
    let mut rig = Rig::start("none");
    let marks = rig.site.scratch().join("marks");
    let marking =
        |id| script(id, &format!("echo $ALLOT_TASK_ID >> {}; echo up; sleep 600", marks.display()));
    rig.kill("overtaken");
    rig.launch(marking("overtaken"));
    rig.launch(marking("repeated"));
    rig.run_until_output(marking("repeated"));
    assert_eq!(rig.next_update("overtaken").state.outcome(), Some(Outcome::Killed));

    rig.restart_agent();
    rig.launch(marking("overtaken"));
    rig.launch(marking("repeated"));
    rig.run_until_output(marking("last"));
    assert_eq!(fs::read_to_string(marks).unwrap(), "repeated\nlast\n");
}

pub fn outlives_its_agent(isolation: &str) {
    let mut rig = Rig::new(&["--isolation", isolation]);
    // Far beyond what the address of a socket holds.
    rig.data_dir.push("long".repeat(50));
    let first = rig.restart_agent();
    let early =
        rig.run_until_pid(script("early", &format!("echo $$; {}; echo late; exit 7", rig.gate())));
    rig.run_until_output(script("long", "echo up; exec sleep 600"));
    rig.kill_agent();
    rig.open_gate();
    wait_until("the task ends", || !is_alive(early));

    let second = rig.restart_agent();
    assert_eq!((&second.info, second.tasks.len()), (&first.info, 2));
    assert_eq!(rig.end_of("early").exit_code, Some(7));
    assert_eq!(rig.output("early").lines().nth(1), Some("late"));
    assert_eq!(rig.next_update("long").state, TaskState::Running);

    // With neither agent nor tasks the supervisor goes, and leaves word of the last end.
    rig.stop_agent();
    let [sleeper] = rig.site.task_processes()[..] else {
        panic!("the task did not outlive the agent")
    };
    nix::sys::signal::kill(Pid::from_raw(sleeper as i32), Signal::SIGUSR2).unwrap();
    rig.wait_until_no_process_is_left();
    assert_eq!(rig.restart_agent().tasks.len(), 1);
    assert_eq!(rig.end_of("long").signal, Some(Signal::SIGUSR2 as i32));
}

#[test]
fn tasks_outlive_the_agent_and_keep_their_true_exit_status() {
    outlives_its_agent("none");
}

#[test]
fn without_cgroups_the_tasks_of_a_dead_supervisor_are_killed_and_reported_lost() {
    let mut rig = Rig::start("none");
    for (id, with_agent, no_sandbox) in
        [("alone", false, false), ("with-agent", true, false), ("no-sandbox", false, true)]
    {
        let text = "setsid sleep 600 & echo $ALLOT_SANDBOX; sleep 600";
        let sandbox = rig.run_until_output(script(id, text));
        assert_eq!(rig.next_update(id).state, TaskState::Running);
        if no_sandbox {
            fs::remove_dir_all(sandbox.trim_end()).unwrap();
        }
        let supervisor = rig.supervisor().unwrap();
        if with_agent {
            rig.kill_agent();
        }
        nix::sys::signal::kill(Pid::from_raw(supervisor as i32), Signal::SIGKILL).unwrap();
        if with_agent {
            rig.restart_agent();
        }
        let end = rig.end_of(id);
        assert_eq!(
            (end.state.outcome(), end.reason),
            (Some(Outcome::Lost), Some(Reason::AgentRestarted))
        );
        wait_until("its processes are gone", || rig.site.task_processes().is_empty());
    }
    assert_eq!(rig.run(task("next", &["true"])).0.state, FINISHED);
}

#[test]
fn another_cluster_and_an_older_epoch_are_refused_and_the_tasks_kept() {
    let mut rig = Rig::start("none");
    rig.run_until_output(script("kept", &format!("echo up; {}", rig.gate())));
    rig.restart_agent();
    for (cluster, epoch, words) in
        [("other", 9, "belongs to cluster"), ("cluster", 4, "older than epoch 5")]
    {
        rig.register(cluster, epoch);
        rig.kill("kept");
        rig.agent().wait_for_output(words);
    }
    rig.register("cluster", 6);
    rig.open_gate();
    assert_eq!(rig.end_of("kept").state, FINISHED);
}

#[test]
fn a_user_without_cgroup_rights_is_told_once_and_tasks_run_unless_they_require_limits() {
    // Whoever runs the test has no rights to a cgroup that does not exist.
    let mut rig = Rig::new(if is_root() { &[] } else { &["--cgroup-root", "/allot-missing"] });
    rig.data_dir = rig.site.scratch().join("agent");
    let mut command = rig.command();
    if is_root() {
        // The build directory may be out of another user's reach.
        let copy = rig.site.root().join("allot-agent");
        assert!(
            Command::new("cp").arg(binary("allot-agent")).arg(&copy).status().unwrap().success()
        );
        fs::set_permissions(&copy, Permissions::from_mode(0o755)).unwrap();
        command = Command::new(copy);
        command.args(rig.command().get_args()).env_clear().current_dir("/").uid(65534).gid(65534);
    }
    assert!(rig.start_with(command).info.enforces.is_empty());

    let (end, child) = rig.run(script("a", "sleep 600 & echo $!"));
    assert_eq!((end.state, end.mem_limit), (FINISHED, None));
    assert_eq!(rig.site.find_pid(&child), None);
    let mut strict = task("b", &["true"]);
    strict.requires = "mem".parse().unwrap();
    let (end, _) = rig.run(strict);
    assert_eq!(end.state.outcome(), Some(Outcome::Dropped));
    assert!(end.message.contains("requires limits on mem"), "{end:?}");
    assert_eq!(rig.agent().stderr().matches("tasks run without limits").count(), 1);
}

#[test]
fn launches_wait_out_a_stopping_supervisor_and_can_be_killed_meanwhile() {
    let mut rig = Rig::start("none");
    let text = format!("trap '{}; exit' TERM; echo up; while :; do sleep 1; done", rig.gate());
    let mut slow = script("slow", &text);
    slow.grace = Duration::from_secs(600);
    rig.run_until_output(slow);
    rig.run_until_output(script("quick", "echo up; exec sleep 600"));
    let supervisor = Pid::from_raw(rig.supervisor().unwrap() as i32);
    nix::sys::signal::kill(supervisor, Signal::SIGTERM).unwrap();
    assert_eq!(rig.end_of("quick").state.outcome(), Some(Outcome::Lost));

    rig.launch(task("kept", &["true"]));
    rig.launch(task("unwanted", &["true"]));
    rig.kill("unwanted");
    assert_eq!(rig.end_of("unwanted").state.outcome(), Some(Outcome::Killed));
    rig.open_gate();
    assert_eq!(rig.end_of("kept").state, FINISHED);
}

#[test]
fn launches_that_a_stopping_supervisor_has_not_read_go_to_the_next() {
    let mut rig = Rig::start("none");
    rig.run(task("first", &["true"]));
    let supervisor = Pid::from_raw(rig.supervisor().unwrap() as i32);
    let signal = |signal| nix::sys::signal::kill(supervisor, signal).unwrap();
    signal(Signal::SIGSTOP);
    signal(Signal::SIGTERM);
    // Together they are more than it reads at once.
    let ids = Vec::from_iter((0..8).map(|number| format!("t{number}")));
    ids.iter().for_each(|id| rig.launch(task(id, &["true", &"x".repeat(30_000)])));
    // The agent refuses these by itself, and meanwhile stores and hands over the others.
    for number in 0..20 {
        let mut refused = task(&format!("refused{number}"), &["true"]);
        refused.command.user = Some("no-such-user".into());
        rig.launch(refused);
        rig.end_of(&format!("refused{number}"));
    }
    signal(Signal::SIGCONT);
    for id in &ids {
        assert_eq!(rig.end_of(id).state, FINISHED, "{id}");
    }
}
