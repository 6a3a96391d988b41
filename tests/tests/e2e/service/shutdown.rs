//! A task that its machine's shutdown interrupts is lost, whatever it exits with, and runs again.
//! `.ci/systemd` tries the same under systemd.

use std::fs;
use std::process::Command;

use allot_model::{Outcome, Reason, TaskStatus};
use allot_tests::{Cluster, Signal, Site, wait_until};
use nix::unistd::Pid;

use crate::isolation::cgroups_with;
use crate::rig::{Rig, proc_file, script, task};
use crate::run::start;

/// Exits with 0 on SIGTERM, as a program does that has saved its work.
const POLITE: &str = "trap 'kill $!; exit 0' TERM; sleep 600 & echo $$; wait";

fn send(pid: u32, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), signal).unwrap();
}

fn launch(rig: &mut Rig, id: &str, text: &str) -> u32 {
    rig.run_until_pid(script(id, text))
}

fn wait_until_reaped(pid: u32) {
    wait_until("it is reaped", || proc_file(pid, "stat").is_empty());
}

#[track_caller]
fn assert_interrupted(end: &TaskStatus) {
    assert_eq!(
        (end.state.outcome(), end.reason),
        (Some(Outcome::Lost), Some(Reason::AgentRestarted))
    );
    assert!(end.message.contains("shutting down"), "{end:?}");
}

/// A `PATH` whose `systemctl` answers with `state`.
fn path_with_systemd(site: &Site, state: &str) -> String {
    let (text, dir) = (site.root().join("systemctl"), site.root().join(state));
    fs::write(&text, format!("#!/bin/sh\n[ $1 = is-system-running ] && echo {state}\n")).unwrap();
    // By another process: a file that this one has open for writing, in any thread, cannot be run.
    site.start(Command::new("install").arg("-Dt").args([&dir, &text])).wait().success();
    format!("{}:/usr/bin:/bin", dir.display())
}

#[test]
fn tasks_that_end_just_before_the_supervisor_is_signalled_are_lost() {
    let mut rig = Rig::start("none");
    let polite = launch(&mut rig, "polite", POLITE);
    let supervisor = rig.supervisor().unwrap();
    rig.stop_agent();
    send(polite, Signal::SIGTERM);
    wait_until_reaped(polite);
    send(supervisor, Signal::SIGTERM);
    rig.wait_until_no_process_is_left();
    rig.restart_agent();
    let end = rig.end_of("polite");
    assert_interrupted(&end);
    assert_eq!(end.exit_code, Some(0));

    let plain = launch(&mut rig, "plain", "echo $$; exec sleep 600");
    let supervisor = rig.supervisor().unwrap();
    send(plain, Signal::SIGTERM);
    wait_until_reaped(plain);
    send(supervisor, Signal::SIGTERM);
    assert_interrupted(&rig.end_of("plain"));
}

#[test]
fn a_supervisor_that_finds_an_exit_beside_its_signal_loses_the_task() {
    let mut rig = Rig::start("none");
    let polite = launch(&mut rig, "polite", POLITE);
    let supervisor = rig.supervisor().unwrap();
    send(supervisor, Signal::SIGSTOP);
    send(polite, Signal::SIGTERM);
    wait_until("it has exited", || proc_file(polite, "stat").contains(") Z "));
    send(supervisor, Signal::SIGTERM);
    send(supervisor, Signal::SIGCONT);
    assert_interrupted(&rig.end_of("polite"));
}

#[test]
fn a_task_that_alone_is_signalled_keeps_its_own_end() {
    let mut rig = Rig::start("none");
    send(launch(&mut rig, "plain", "echo $$; exec sleep 600"), Signal::SIGTERM);
    let end = rig.end_of("plain");
    assert_eq!((end.state.outcome(), end.reason), (Some(Outcome::Failed), Some(Reason::Signalled)));
}

#[test]
fn an_agent_stops_its_tasks_only_if_the_machine_is_going_down_and_they_move_at_once() {
    let mut cluster = Cluster::with_master(&[]);
    let (up, down) =
        (path_with_systemd(&cluster, "running"), path_with_systemd(&cluster, "stopping"));
    let first = cluster.define_agent(&["--resources", "cpus:2;mem:1GiB"]);
    cluster.agents[first].daemon.variables.push(("PATH", up));
    cluster.restart_agent(first);

    // Neither has any retries.
    let scratch = cluster.scratch();
    let work = format!("[ -e moved ] && echo done && exit; {POLITE}");
    let job = format!(
        "name = 'job'\nkind = 'batch'\nmem = 32\ncwd = '{}'\ncommand = '''{work}'''",
        scratch.display()
    );
    fs::write(scratch.join("job.toml"), job).unwrap();
    cluster.allot(["job", "run", "job.toml"]).success();
    let run = start(&cluster, &[], &work);
    run.wait_for_output("resume with");
    cluster.wait_until("the job's task is ready", || {
        cluster.allot(["job", "logs", "job"]).stdout.ends_with('\n')
    });

    cluster.agents[first].daemon.stop(Signal::SIGTERM).success();
    cluster.agents[first].daemon.variables.push(("PATH", down));
    cluster.restart_agent(first);
    assert_eq!(cluster.tasks_in("running").len(), 2);

    fs::write(scratch.join("moved"), "").unwrap();
    cluster.agents[first].daemon.stop(Signal::SIGTERM).success();
    assert_eq!(cluster.tasks_in("lost").len(), 2);
    cluster.add_agent(&["--resources", "cpus:2;mem:1GiB"]);
    let ran = run.wait().success();
    assert!(ran.stdout.ends_with("done\n") && ran.stderr.contains("queued again"), "{ran}");
    cluster.wait_until("the job succeeds", || {
        cluster.json(["job", "status", "job"])["state"] == "succeeded"
    });
    assert_eq!((cluster.tasks_in("finished").len(), cluster.list(["tasks"]).len()), (2, 4));
}

#[test]
#[ignore = "needs root and cgroups"]
fn the_parent_of_the_tasks_cgroups_is_made_again() {
    let mut rig = Rig::new(&["--isolation", "cgroups"]);
    let id = rig.restart_agent().info.id;
    rig.run(task("before", &["true"]));
    wait_until("the cgroups are removed", || {
        cgroups_with(id.as_str()).iter().rev().for_each(|dir| drop(fs::remove_dir(dir)));
        cgroups_with(id.as_str()).is_empty()
    });
    let (end, output) = rig.run(task("after", &["cat", "/proc/self/cgroup"]));
    assert_eq!((end.exit_code, end.mem_limit), (Some(0), Some(64 << 20)), "{end:?}");
    assert!(output.contains(&format!("{id}/t-after")), "{output}");
    rig.stop_agent();
}
