//! A master that is stopped for longer than it would wait for anyone.

use std::time::Duration;

use allot_tests::{Cluster, Signal};

#[test]
fn a_master_that_wakes_from_a_long_pause_loses_nobody() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "3s", "--lost-after", "3s"]);
    cluster.add_agent(&[]);
    let _run = cluster.spawn(["run", "--", "sleep", "600"]);
    cluster.wait_until("the task runs", || cluster.tasks_in("running").len() == 1);

    cluster.master.process().signal(Signal::SIGSTOP);
    // The time that passes is the fault.
    std::thread::sleep(Duration::from_secs(4));
    cluster.master.process().signal(Signal::SIGCONT);
    cluster.master.process().wait_for_output("did not run for");
    cluster.allot(["run", "--", "true"]).success();

    let events = cluster.list(["events"]);
    let count = |what| events.iter().filter(|event| event["what"] == what).count();
    assert!(count("paused") >= 1 && count("lost") == 0, "{events:?}");
    assert_eq!(cluster.tasks_in("running").len(), 1);
}
