//! The cgroup of a custom executor, as its tasks come and go.

use std::fs;

use allot_model::{Outcome, Reason, TaskSpec};
use allot_tests::wait_until;

use super::{MIB, cgroups_with};
use crate::executor_link::{guest, puppet, run_guest};
use crate::rig::Rig;

/// The cpus, in thousandths, and the MiB of this agent's executor `e`.
fn size(agent: &str) -> (u64, u64) {
    let dirs = cgroups_with(&format!("{agent}/t-e"));
    let read = |file| {
        let text = dirs.iter().find_map(|dir| fs::read_to_string(dir.join(file)).ok())?;
        text.trim().parse::<u64>().ok()
    };
    let cpus =
        read("cpu.weight").map(|it| it * 10).or(read("cpu.shares").map(|it| it * 1000 / 1024));
    (cpus.unwrap(), read("memory.max").or(read("memory.limit_in_bytes")).unwrap() / MIB)
}

fn large(id: &str, data: &str) -> TaskSpec {
    let mut spec = guest(id, "e", data);
    spec.resources = "cpus:1;mem:128MiB".parse().unwrap();
    spec
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_executors_cgroup_grows_and_shrinks_but_never_below_what_it_uses() {
    let mut rig = Rig::new(&["--isolation", "cgroups", "--executor-timeout", "10min"]);
    let agent = rig.restart_agent().info.id.to_string();
    rig.launch(puppet(&rig, "e"));
    run_guest(&mut rig, large("a", "wait"));
    assert_eq!(size(&agent), (1500, 192));
    rig.restart_agent();
    run_guest(&mut rig, large("b", "wait"));
    assert_eq!(size(&agent), (2500, 320));
    ["a", "b"].iter().for_each(|id| rig.kill(id));
    wait_until("the cgroup shrinks", || size(&agent) == (500, 64));

    rig.launch(large("hoarder", &format!("hoard {}/gate", rig.site.scratch().display())));
    assert_eq!(rig.end_of("hoarder").state.outcome(), Some(Outcome::Finished));
    wait_until("only the cpus shrink", || size(&agent) == (500, 192));
    rig.open_gate();
    wait_until("the memory follows", || size(&agent) == (500, 64));
    rig.kill("e");
    assert_eq!(rig.end_of("e").state.outcome(), Some(Outcome::Killed));
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_executor_that_keeps_the_memory_of_an_ended_task_is_killed() {
    let mut rig = Rig::new(&["--isolation", "cgroups", "--executor-timeout", "10s"]);
    rig.restart_agent();
    rig.launch(puppet(&rig, "e"));
    rig.launch(large("hoarder", "hoard /never"));
    assert_eq!(rig.end_of("hoarder").state.outcome(), Some(Outcome::Finished));
    let end = rig.end_of("e");
    assert_eq!(end.reason, Some(Reason::OutOfMemory), "{end:?}");
    assert!(end.message.contains("it has 64MiB and still used"), "{end:?}");
}
