//! What is left of an agent's machine after very many tasks.

use std::fs;
use std::time::Duration;

use allot_model::Outcome;
use allot_tests::wait_until;

use crate::isolation::cgroups_with;
use crate::rig::{Rig, proc_file, script, task};

/// The agent's bounded state fills during the whole test: the ids of ended tasks, and the store's
/// cache and write buffers. That adds 7 to 9 MiB and then stops. A leak of 700 bytes for each task
/// would exceed this limit.
const AGENT_GROWTH_KIB: u64 = 14 * 1024;
/// The supervisor keeps nothing of an ended task. This is for the second half of the test.
const SUPERVISOR_GROWTH_KIB: u64 = 256;

fn heap_kib(pid: u32) -> u64 {
    let status = proc_file(pid, "status");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
#[ignore = "needs root and cgroups"]
fn nothing_leaks_after_ten_thousand_tasks_good_and_bad() {
    let mut rig = Rig::new(&[]);
    let id = rig.restart_agent().info.id.to_string();
    rig.run(task("first", &["true"]));
    wait_until("its cgroups are gone", || cgroups_with(&format!("{id}/t-")).is_empty());
    let pids = [rig.agent().pid(), rig.supervisor().unwrap()];
    let children = format!("task/{}/children", pids[1]);
    wait_until("its cell has ended", || proc_file(pids[1], &children).is_empty());
    let census = |rig: &Rig| {
        let descriptors = pids.map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count());
        (descriptors, cgroups_with(&id).len(), rig.site.processes().len())
    };
    // The least of several, since the agent opens a file now and then.
    let before = (0..5).map(|_| census(&rig)).min().unwrap();
    let agent_at_start = heap_kib(pids[0]);
    let mut supervisor_halfway = 0;

    for round in 0..100 {
        if round == 50 {
            supervisor_halfway = heap_kib(pids[1]);
        }
        let ids: Vec<_> = (0..100).map(|number| format!("t{round}-{number}")).collect();
        for (number, id) in ids.iter().enumerate() {
            rig.launch(match number % 5 {
                0 => task(id, &["true"]),
                1 => task(id, &["no-such-program"]),
                2 => task(id, &["/etc/passwd"]),
                3 => {
                    let mut leaves_a_child = script(id, "sleep 600 & echo out; exit 1");
                    leaves_a_child.grace = Duration::from_millis(20);
                    leaves_a_child
                }
                _ => task(id, &["sleep", "600"]),
            });
        }
        // Once the first has ended, these are at every stage of their launch.
        rig.end_of(&ids[0]);
        ids.iter().skip(4).step_by(5).for_each(|id| rig.kill(id));
        for (number, id) in ids.iter().enumerate().skip(1) {
            let end = rig.end_of(id);
            let expected = [
                Outcome::Finished,
                Outcome::Failed,
                Outcome::Failed,
                Outcome::Failed,
                Outcome::Killed,
            ];
            assert_eq!(end.state.outcome(), Some(expected[number % 5]), "{end:?}");
        }
    }
    wait_until("every count is back", || census(&rig) == before);
    let [agent, supervisor] = pids.map(heap_kib);
    assert!(agent < agent_at_start + AGENT_GROWTH_KIB, "from {agent_at_start} to {agent} KiB");
    assert!(
        supervisor < supervisor_halfway + SUPERVISOR_GROWTH_KIB,
        "from {supervisor_halfway} to {supervisor} KiB"
    );
    rig.stop_agent();
    assert_eq!((cgroups_with(&id), rig.site.processes()), (vec![], vec![]));
}
