//! What becomes of tasks through an upgrade, a supervisor's death, a reboot and a copied directory.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use allot_model::agent::Condition;
use allot_model::{Outcome, Reason, TaskState};
use allot_store::{Batch, Format, Store};
use allot_tests::{Signal, binary, is_alive, wait_until};
use nix::unistd::Pid;

use crate::isolation::cgroups_with;
use crate::output_file::writing;
use crate::rig::{Rig, proc_file, script, task};

fn send(pid: u32, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// By another process: a file that this one has open for writing, in any thread, cannot be run.
fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

fn kill_agent_and_supervisor(rig: &mut Rig) {
    let supervisor = rig.supervisor().unwrap();
    rig.kill_agent();
    send(supervisor, Signal::SIGKILL);
    wait_until("the supervisor is gone", || !is_alive(supervisor));
}

fn changes_program_in_place(isolation: &str) {
    let mut rig = Rig::start(isolation);
    let text = format!("echo before; {}; echo after; exit 7", rig.gate());
    rig.run_until_output(script("through", &text));
    let copy_of_output = rig.site.scratch().join("out");
    rig.run_until_output(writing(&copy_of_output, "copied", &text));
    let early = rig.run_until_pid(script("early", "echo $$; exec sleep 600"));
    let slate = "ls /proc/self/fd; ulimit -n; grep ^Sig[BI] /proc/self/status";
    let clean = rig.run(script("old-slate", slate)).1;
    let supervisor = rig.supervisor().unwrap();
    rig.kill_agent();
    send(early, Signal::SIGUSR1);
    wait_until("it is reaped", || proc_file(early, "stat").is_empty());

    let newer = rig.site.root().join("allot-agent");
    copy(&binary("allot-agent"), &newer);
    let mut command = Command::new(&newer);
    command.args(rig.command().get_args()).env_clear();
    rig.start_with(command);
    assert_eq!(fs::read_link(format!("/proc/{supervisor}/exe")).unwrap(), newer);
    assert_eq!(rig.supervisor(), Some(supervisor));
    assert_eq!(rig.end_of("early").signal, Some(Signal::SIGUSR1 as i32));
    assert_eq!(rig.run(script("new-slate", slate)).1, clean);
    rig.open_gate();
    let end = rig.end_of("through");
    assert_eq!((end.exit_code, end.output_bytes), (Some(7), Some(13)));
    assert_eq!(rig.output("through"), "before\nafter\n");
    assert_eq!(rig.end_of("copied").exit_code, Some(7));
    assert_eq!(fs::read_to_string(copy_of_output).unwrap(), "before\nafter\n");
    rig.stop_agent();
    rig.wait_until_no_process_is_left();
}

#[test]
fn an_upgrade_keeps_the_supervisors_process_children_and_pipes() {
    changes_program_in_place("none");
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_upgrade_keeps_tasks_in_cgroups() {
    changes_program_in_place("cgroups");
}

#[test]
fn a_time_limit_holds_while_the_agent_is_down() {
    let mut rig = Rig::start("none");
    let text = format!("trap '{}; echo tidied; exit' TERM; echo $$; sleep 600 & wait", rig.gate());
    let mut limited = script("t", &text);
    (limited.time_limit, limited.grace) = (Some(Duration::from_secs(5)), Duration::from_secs(600));
    let pid = rig.run_until_pid(limited);
    rig.kill_agent();
    rig.open_gate();
    wait_until("the task is gone", || !is_alive(pid));
    rig.restart_agent();
    let end = rig.end_of("t");
    assert_eq!((end.state.outcome(), end.reason), (Some(Outcome::Failed), Some(Reason::TimeLimit)));
    assert!(rig.output("t").contains("tidied\n"));
}

#[test]
#[ignore = "needs root and cgroups"]
fn the_next_supervisor_adopts_tasks_and_loses_none_of_their_output() {
    let mut rig = Rig::start("cgroups");
    let (wrote, finish) = (rig.site.scratch().join("wrote"), rig.site.scratch().join("finish"));
    let text = format!(
        "echo one; setsid sleep 600 & {}; echo two; echo three >&2; touch {}; \
         until [ -e {} ]; do sleep 0.05; done; echo four",
        rig.gate(),
        wrote.display(),
        finish.display()
    );
    rig.run_until_output(script("writer", &text));
    rig.run_until_output(script("unwanted", "echo up; exec sleep 600"));
    let gone = rig.run_until_pid(script("gone", "setsid sleep 600 & echo $$; wait"));
    // A clean stop stores which process is each task's command.
    rig.stop_agent();
    kill_agent_and_supervisor(&mut rig);
    send(gone, Signal::SIGKILL);
    rig.open_gate();
    wait_until("it writes with no supervisor", || wrote.exists());

    let id = rig.restart_agent().info.id;
    assert_eq!(rig.end_of("gone").state.outcome(), Some(Outcome::Lost));
    wait_until("the output is caught up", || rig.output("writer") == "one\ntwo\nthree\n");
    // Once more, with the agent there.
    send(rig.supervisor().unwrap(), Signal::SIGKILL);
    rig.kill("unwanted");
    assert_eq!(rig.end_of("unwanted").state.outcome(), Some(Outcome::Killed));
    fs::write(finish, "").unwrap();
    let end = rig.end_of("writer");
    assert_eq!((end.state.outcome(), end.exit_code), (Some(Outcome::Lost), None));
    assert!(end.message.contains("exit status is unknown"), "{end:?}");
    assert_eq!(rig.output("writer"), "one\ntwo\nfour\nthree\n");
    rig.stop_agent();
    rig.wait_until_no_process_is_left();
    assert!(cgroups_with(id.as_str()).is_empty());
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_adopted_task_keeps_its_time_limit() {
    let mut rig = Rig::start("cgroups");
    let mut limited = script("t", "echo up; exec sleep 600");
    limited.time_limit = Some(Duration::from_secs(10));
    rig.run_until_output(limited);
    send(rig.supervisor().unwrap(), Signal::SIGKILL);
    assert_eq!(rig.end_of("t").reason, Some(Reason::TimeLimit));
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_saved_process_id_that_is_outside_the_cgroup_is_left_alone() {
    let mut rig = Rig::new(&[]);
    let id = rig.restart_agent().info.id;
    let pid = rig.run_until_pid(script("t", "echo $$; exec sleep 600"));
    rig.stop_agent();
    kill_agent_and_supervisor(&mut rig);
    // To the agent this is a stranger that has been given the task's number.
    for dir in cgroups_with(&format!("{id}/t-t")) {
        let stranger = dir.with_file_name("stranger");
        fs::create_dir(&stranger).unwrap();
        fs::write(stranger.join("cgroup.procs"), pid.to_string()).unwrap();
    }
    rig.restart_agent();
    rig.kill("t");
    assert_eq!(rig.end_of("t").state.outcome(), Some(Outcome::Lost));
    assert!(is_alive(pid));
    send(pid, Signal::SIGKILL);
    wait_until("it is gone", || !is_alive(pid));
    rig.stop_agent();
}

#[test]
fn after_a_reboot_tasks_are_lost_and_the_agent_is_the_same() {
    let mut rig = Rig::new(&["--isolation", "none"]);
    let first = rig.restart_agent();
    rig.run_until_output(script("t", "echo up; exec sleep 600"));
    kill_agent_and_supervisor(&mut rig);
    rig.wait_until_no_process_is_left();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let (boot, mut batch) = (boot.trim().as_bytes(), Batch::new());
    let store = Store::open(&rig.data_dir, Format { kind: "agent", version: 1 }).unwrap();
    for (key, value) in store.entries().unwrap() {
        let mut value = value.to_vec();
        if let Some(at) = value.windows(boot.len()).position(|found| found == boot) {
            value[at] = b'x';
            batch.put(&key, value);
        }
    }
    store.commit(batch).unwrap();
    drop(store);

    assert_eq!(rig.restart_agent().info.id, first.info.id);
    let end = rig.end_of("t");
    assert_eq!((end.state.outcome(), &*end.message), (Some(Outcome::Lost), "the machine rebooted"));
    assert_eq!(rig.output("t"), "up\n");
}

#[test]
fn an_agent_that_returns_with_less_keeps_its_tasks() {
    let mut rig = Rig::start("none");
    rig.run_until_output(script("t", &format!("echo up; {}", rig.gate())));
    rig.flags.extend(["--resources".into(), "cpus:0.1".into()]);
    let register = rig.restart_agent();
    assert_eq!(register.info.resources.amounts().cpu_millis(), 100);
    assert_eq!(register.tasks[0].resources.amounts().cpu_millis(), 500);
    rig.open_gate();
    assert_eq!(rig.end_of("t").state.outcome(), Some(Outcome::Finished));
}

fn a_copy_is_a_new_agent(isolation: &str) {
    let mut rig = Rig::new(&["--isolation", isolation]);
    let first = rig.restart_agent();
    let pid = rig.run_until_pid(script("t", &format!("echo $$; {}", rig.gate())));
    rig.stop_agent();
    let original = std::mem::replace(&mut rig.data_dir, rig.site.root().join("copy"));
    copy(&original, &rig.data_dir);

    let second = rig.restart_agent();
    assert!(second.info.id != first.info.id && second.tasks.is_empty(), "{second:?}");
    assert!(rig.agent().stderr().contains("is a copy of"));
    assert_eq!(rig.run(task("own", &["true"])).0.exit_code, Some(0));
    assert_eq!(rig.restart_agent().info.id, second.info.id);
    rig.stop_agent();
    assert!(is_alive(pid));

    rig.data_dir = original;
    assert_eq!(rig.restart_agent().info.id, first.info.id);
    rig.open_gate();
    assert_eq!(rig.end_of("t").exit_code, Some(0));
}

#[test]
fn a_copied_directory_is_a_new_agent_and_leaves_the_originals_tasks_alone() {
    a_copy_is_a_new_agent("none");
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_copied_directory_leaves_the_originals_cgroups_alone() {
    a_copy_is_a_new_agent("cgroups");
}

#[test]
fn a_moved_directory_keeps_its_agent_once_its_tasks_have_ended() {
    let mut rig = Rig::new(&["--isolation", "none"]);
    let first = rig.restart_agent();
    rig.run_until_output(script("t", &format!("echo up; {}; exit 3", rig.gate())));
    rig.stop_agent();
    let original = std::mem::replace(&mut rig.data_dir, rig.site.root().join("moved"));
    fs::rename(&original, &rig.data_dir).unwrap();
    let refusal = rig.site.start(&mut rig.command()).wait().failure().stderr;
    assert!(refusal.contains("move it back"), "{refusal}");

    fs::rename(&rig.data_dir, &original).unwrap();
    rig.open_gate();
    rig.wait_until_no_process_is_left();
    fs::rename(&original, &rig.data_dir).unwrap();
    assert_eq!(rig.restart_agent().info.id, first.info.id);
    assert_eq!(rig.end_of("t").exit_code, Some(3));
}

#[test]
fn a_task_that_cannot_be_killed_stays_charged_and_is_warned_of() {
    let mut rig = Rig::start("none");
    // No signal removes a zombie. Its parent has left the task's process group, and never reaps it.
    let text = "(sleep 600 & exec setsid sh -c 'echo $$; exec sleep 600') & wait";
    let mut stuck = script("stuck", text);
    stuck.grace = Duration::ZERO;
    let parent = rig.run_until_pid(stuck);
    rig.kill("stuck");
    let warns = |it: &Condition| it.warnings.iter().any(|it| it.ends_with(": stuck"));
    rig.wait_for_condition(warns);
    assert_eq!(rig.run(task("other", &["true"])).0.exit_code, Some(0));

    let held = rig.restart_agent().tasks;
    assert!(held.iter().any(|task| task.id.as_str() == "stuck" && !task.ended), "{held:?}");
    rig.wait_for_condition(warns);
    send(parent, Signal::SIGKILL);
    assert_eq!(rig.end_of("stuck").state, TaskState::Ended(Outcome::Killed));
    rig.wait_for_condition(|it| !warns(it));
}
