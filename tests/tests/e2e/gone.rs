//! An agent that an operator has marked as gone.

use std::fs;

use allot_tests::{Cluster, Finished};

use crate::run::start;

const POLITE: &str = "trap 'touch termed; exit' TERM; echo up; while :; do sleep 0.05; done";

fn assert_dismissed(cluster: &Cluster, agent: &Finished) {
    assert_eq!(agent.code(), Some(2), "{agent}");
    let last = agent.stderr.lines().last().unwrap();
    assert!(last.contains("as gone") && last.contains("an empty data directory"), "{agent}");
    assert!(cluster.scratch().join("termed").exists(), "the task had no SIGTERM");
    cluster.wait_until("nothing of the task is left", || cluster.task_processes().is_empty());
}

#[test]
fn a_connected_agent_kills_its_tasks_and_exits_and_joins_again_with_an_empty_directory() {
    let mut cluster = Cluster::start();
    let run = start(&cluster, &[], POLITE);
    run.wait_for_output("up\n");
    cluster.allot(["agent", "gone", "agent-0", "--force"]).success();
    let agent = cluster.agents[0].daemon.wait();
    assert_dismissed(&cluster, &agent);
    let ran = run.wait();
    assert!(ran.code() == Some(125) && ran.stderr.contains("as gone"), "{ran}");

    fs::remove_dir_all(cluster.agents[0].daemon.data_dir()).unwrap();
    cluster.restart_agent(0);
    cluster.allot(["run", "--", "true"]).success();
}

#[test]
fn an_agent_that_returns_under_a_gone_id_does_the_same() {
    let mut cluster = Cluster::start();
    let run = start(&cluster, &[], POLITE);
    run.wait_for_output("up\n");
    cluster.kill_agent(0);
    cluster
        .wait_until("the master misses it", || cluster.list(["agents"])[0]["state"] != "connected");
    cluster.allot(["agent", "gone", "agent-0"]).success();
    cluster.restart_master();
    assert!(!cluster.task_processes().is_empty());

    cluster.agents[0].daemon.spawn();
    let agent = cluster.agents[0].daemon.wait();
    assert_dismissed(&cluster, &agent);
}
