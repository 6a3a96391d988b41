//! The processes that a command leaves behind: they may finish, and are named if they must be ended.

use std::time::Duration;

use allot_model::Outcome;
use allot_tests::Cluster;

use crate::rig::{Rig, proc_file, script};

fn finish_or_are_ended(isolation: &str) {
    let mut rig = Rig::start(isolation);
    // Each waits for the command's death, in the command's process group or out of it.
    let after = "sh -c \"while kill -0 $$ 2>/dev/null; do sleep 0.05; done; echo last\"";
    for (id, prefix) in [("member", ""), ("escaped", "setsid")] {
        let (end, output) = rig.run(script(id, &format!("{prefix} {after} & echo first")));
        assert_eq!((&*output, end.leftover_processes), ("first\nlast\n", 0), "{end:?}");
    }

    let polite = "trap 'echo tidied; exit' TERM; sleep 600 & touch up; wait";
    let silent = "setsid sh -c 'touch up; exec sleep 600' >/dev/null 2>&1";
    rig.launch(script("silent", &format!("{silent} & until [ -e up ]; do sleep 0.01; done")));
    for (id, prefix) in [("stays", ""), ("hides", "setsid")] {
        let text = format!("{prefix} sh -c \"$CHILD\" & until [ -e up ]; do sleep 0.01; done");
        let mut task = script(id, &text);
        task.command.env.insert("CHILD".into(), polite.into());
        rig.launch(task);
    }
    let mut stubborn = script("stubborn", "trap '' TERM; sleep 600 & exit 3");
    stubborn.grace = Duration::from_millis(500);
    let (end, _) = rig.run(stubborn);
    assert_eq!((end.exit_code, end.leftover_processes), (Some(3), 1), "{end:?}");
    for id in ["stays", "hides"] {
        let end = rig.end_of(id);
        assert_eq!((end.state.outcome(), end.leftover_processes), (Some(Outcome::Finished), 2));
        assert!(end.message.contains("sh (pid") && end.message.contains("sleep (pid"), "{end:?}");
        assert_eq!(rig.output(id), "tidied\n");
    }
    assert_eq!(rig.end_of("silent").leftover_processes, 1);
    assert_eq!(rig.site.task_processes(), [0; 0]);
}

#[test]
fn they_finish_or_are_ended_without_cgroups() {
    finish_or_are_ended("none");
}

#[test]
#[ignore = "needs root and cgroups"]
fn they_finish_or_are_ended_in_cgroups() {
    finish_or_are_ended("cgroups");
}

#[test]
fn a_tee_loses_no_line_and_a_run_names_what_was_ended() {
    let cluster = Cluster::start();
    let script = "exec > >(tee log) 2>&1; echo first; echo last";
    let ran = cluster.allot(["run", "-n", "20", "--quiet", "--", "bash", "-c", script]).success();
    assert_eq!((ran.stdout.matches("] last\n").count(), &*ran.stderr), (20, ""));

    let args = ["run", "--quiet", "--grace", "1s", "--", "sh", "-c", "sleep 600 &"];
    let ran = cluster.allot(args).success();
    assert!(ran.stderr.contains("1 process that it left behind was ended: sleep (pid"), "{ran}");
    assert!(cluster.tasks_in("finished").iter().any(|task| task["leftover_processes"] == 1));
}

#[test]
fn a_stopped_process_handles_its_sigterm() {
    let mut rig = Rig::start("none");
    let mut task = script("t", "trap 'echo saved; exit 0' TERM; echo $$; kill -STOP $$");
    task.grace = Duration::from_secs(600);
    let pid = rig.run_until_pid(task);
    let first = rig.output("t");
    allot_tests::wait_until("it is stopped", || proc_file(pid, "status").contains("T (stopped)"));
    rig.kill("t");
    assert_eq!(rig.end_of("t").exit_code, Some(0));
    assert_eq!(rig.output("t"), format!("{first}saved\n"));
}
