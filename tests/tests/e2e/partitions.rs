//! A group whose network fails, with each daemon in a network namespace of its own.

use std::fs;

use allot_tests::{Group, Signal, is_alive, wait_for, wait_until};

use crate::group::{ALL, QUICK, others};
use crate::load::{Load, add_agents, assert_views_agree, lines};

/// Strikes the leader under load, which the others must carry on, and then mends the fault.
fn ride_out(strike: impl Fn(&Group, usize), mend: impl Fn(&Group, usize)) {
    let mut group = Group::start_on_network(2, &QUICK);
    add_agents(&mut group, 2, &[]);
    let load = Load::start(&group);
    let leader = group.wait_for_members(&ALL);
    let depositions =
        |group: &Group| group.masters[leader].daemon.log().matches("no longer leading").count();
    let before = depositions(&group);

    strike(&group, leader);
    group.leader_among(&others(leader));
    group.wait_for_agents(&group.client(&others(leader)));
    load.wait_for_progress();
    mend(&group, leader);
    wait_until("the old leader steps down", || depositions(&group) > before);
    group.wait_for_members(&ALL);
    load.wait_for_progress();
    load.finish(&mut group, &ALL);
}

fn heal(group: &Group, _: usize) {
    group.network().heal();
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_leader_cut_off_from_its_peers_but_not_from_the_agents_gives_no_more_orders() {
    ride_out(|group, leader| group.network().cut(leader, others(leader)), heal);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_leader_that_is_heard_but_hears_nobody_is_replaced() {
    let deafen = |group: &Group, leader| {
        (0..5).filter(|&it| it != leader).for_each(|it| group.network().lose(it, leader));
    };
    ride_out(deafen, heal);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_leader_that_wakes_from_a_pause_deposed_gives_no_more_orders() {
    let send = |signal| {
        move |group: &Group, leader: usize| group.masters[leader].daemon.process().signal(signal)
    };
    ride_out(send(Signal::SIGSTOP), send(Signal::SIGCONT));
}

fn agent_state(group: &Group, index: usize) -> Option<String> {
    let agents = group.list("agents");
    let agent = agents.iter().find(|it| it["hostname"] == group.agents[index].hostname)?;
    agent["state"].as_str().map(Into::into)
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn no_task_runs_twice_when_an_unreachable_agent_returns() {
    let mut group = Group::start_on_network(3, &[&QUICK[..], &["--agent-timeout", "2s"]].concat());
    add_agents(&mut group, 1, &[]);
    // So the task that lasts is on the agent that is cut off.
    let load = Load::start(&group);
    add_agents(&mut group, 2, &[]);
    group.network().cut(3, ALL);
    wait_until("the agent is unreachable", || agent_state(&group, 0).unwrap() == "unreachable");
    assert!(group.list("tasks").iter().any(|it| it["state"] == "unreachable"));
    group.network().heal();
    group.wait_for_agents(&group);
    load.wait_for_progress();
    load.finish(&mut group, &ALL);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn of_a_lost_task_and_its_replacement_only_the_replacement_outlives_the_partition() {
    let flags = [&QUICK[..], &["--agent-timeout", "2s", "--lost-after", "6s"]].concat();
    let mut group = Group::start_on_network(3, &flags);
    add_agents(&mut group, 1, &[]);
    let scratch = group.scratch().display().to_string();
    let script = r#"echo $$ $ALLOT_TASK_ID >>"$0/ran"; until [ -e "$0/over" ]; do sleep 0.1; done"#;
    let run = group.spawn(["run", "--retries", "1", "--", "sh", "-c", script, &scratch]);
    let copy = |group: &Group, number: usize| -> (u32, String) {
        let line = wait_for("a copy starts", || lines(group, "ran").get(number).cloned());
        let (pid, id) = line.split_once(' ').unwrap();
        (group.host_pid(pid), id.into())
    };
    let original = copy(&group, 0);
    add_agents(&mut group, 2, &[]);

    group.network().cut(3, ALL);
    let replacement = copy(&group, 1);
    assert!(is_alive(original.0) && original.1 != replacement.1);
    group.network().heal();
    wait_until("the original is killed", || !is_alive(original.0));
    assert!(is_alive(replacement.0));

    fs::write(group.scratch().join("over"), "").unwrap();
    run.wait().success();
    assert_eq!(lines(&group, "ran").len(), 2);
    let wanted = [(original.1, "lost".into()), (replacement.1, "finished".into())];
    assert_eq!(assert_views_agree(&mut group, &ALL), wanted.into());
}
