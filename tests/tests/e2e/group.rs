//! A group of masters on loopback: forming, failing over, and changing its members.

use std::fs;

use allot_sdk::{Error, Operator};
use allot_tests::{Group, Signal, wait_until, within_deadline};

use crate::load::{Load, add_agents, lines};

pub const QUICK: [&str; 2] = ["--election-timeout", "500ms"];
pub const ALL: [usize; 3] = [0, 1, 2];

pub fn others(than: usize) -> [usize; 2] {
    [(than + 1) % 3, (than + 2) % 3]
}

fn states(group: &Group, asked: &[usize]) -> Vec<String> {
    let views = group.client(asked).list("masters");
    let mut states: Vec<_> = views.iter().map(|it| it["state"].as_str().unwrap().into()).collect();
    states.sort();
    states
}

#[test]
fn three_empty_directories_form_a_group_and_a_command_waits_for_it() {
    let mut group = Group::define(&QUICK);
    (0..2).for_each(|index| group.restart_master(index));
    assert_eq!(states(&group, &ALL), ["unreachable", "waiting", "waiting"]);
    let table = group.allot(["masters"]).success().stdout;
    assert!(table.starts_with("ADDRESS") && table.contains("There is no leader"), "{table}");

    let status = group.spawn(["status"]);
    group.restart_master(2);
    status.wait().success();
    group.wait_for_members(&ALL);
    group.add_agent(&[]);
    for index in ALL {
        let run = group.client(&[index]).allot(["run", "--", "echo", "hello"]).success();
        assert_eq!(run.stdout, "hello\n");
    }
    for (args, words) in [
        (["masters", "remove", "127.0.0.1:1"], "is no member"),
        (["masters", "add", "a,b"], "one master at a time"),
    ] {
        let refused = group.allot(args).failure();
        assert!(refused.stderr.contains(words), "{refused}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_given_only_a_follower_outlive_it_and_then_the_leader() {
    let mut group = Group::start(&QUICK);
    let [follower, _] = others(group.wait_for_members(&ALL));
    let client = group.client(&[follower]);
    group.add_agent(&["--master", &client.masters]);
    let scratch = group.scratch().display().to_string();
    let script = r#"echo before; until [ -e "$0/over" ]; do sleep 0.1; done; echo after"#;
    let run = client.spawn(["run", "--", "sh", "-c", script, &scratch]);
    run.wait_for_output("before");
    let operator = Operator::connect(&client.masters).await.unwrap();
    let (mut agents, mut events) = (operator.watch_agents(), operator.watch_events(None));
    within_deadline("the agents", agents.next()).await.unwrap();
    within_deadline("the events", events.next()).await.unwrap();

    // The follower stays away, so the leader must come back for a majority.
    let rest = others(follower);
    group.masters[follower].daemon.kill();
    group.restart_master(group.leader_among(&rest));
    while !within_deadline("a new listing", agents.next()).await.unwrap().reset {}
    loop {
        let batch = within_deadline("the agent's return", events.next()).await.unwrap();
        assert!(!batch.missed);
        if batch.events.iter().any(|it| it.kind == "agent" && it.what == "connected") {
            break;
        }
    }
    group.wait_for_agents(&group);
    assert_eq!(operator.agents().await.unwrap().len(), 1);

    group.agents[0].daemon.stop(Signal::SIGTERM).success();
    group.restart_agent(0);
    fs::write(group.scratch().join("over"), "").unwrap();
    assert_eq!(run.wait().success().stdout, "before\nafter\n");
}

#[test]
fn every_task_runs_once_through_twenty_kills_of_the_leader() {
    let mut group = Group::start(&QUICK);
    add_agents(&mut group, 2, &[]);
    let load = Load::start(&group);
    for _ in 0..20 {
        let leader = group.wait_for_members(&ALL);
        group.masters[leader].daemon.kill();
        load.wait_for_progress();
        group.restart_master(leader);
    }
    assert!(group.json("status")["epoch"].as_u64().unwrap() > 20);
    load.finish(&mut group, &ALL);
}

#[test]
fn a_single_master_with_running_tasks_grows_into_a_group() {
    let mut group = Group::define(&QUICK);
    let flags = &mut group.masters[0].daemon.flags;
    let peers = flags.split_off(flags.iter().position(|it| it == "--peers").unwrap());
    group.restart_master(0);
    let single = group.client(&[0]);
    add_agents(&mut group, 1, &["--master", &single.masters]);
    let scratch = group.scratch().display().to_string();
    let script = r#"echo $$ >>"$0/ran"; until [ -e "$0/over" ]; do sleep 0.1; done"#;
    let run = single.spawn(["run", "-n", "2", "--", "sh", "-c", script, &scratch]);
    wait_until("the tasks run", || lines(&group, "ran").len() == 2);
    assert_eq!(states(&group, &[0]), ["leader"]);
    let cluster = single.json("status")["cluster_id"].clone();

    group.masters[0].daemon.flags.extend(peers);
    ALL.into_iter().for_each(|index| group.restart_master(index));
    group.wait_for_members(&ALL);
    wait_until("the agent and the run are back", || {
        let status = single.json("status");
        status["connected_agents"] == 1 && status["connected_frameworks"] == 1
    });
    // All that they were given was this one's address.
    group.restart_master(0);
    assert_eq!(group.client(&[1, 2]).json("status")["cluster_id"], cluster);
    fs::write(group.scratch().join("over"), "").unwrap();
    run.wait().success();
    assert_eq!(lines(&group, "ran").len(), 2);
}

#[test]
fn members_come_and_go_under_load_the_leader_among_them() {
    let mut group = Group::start(&QUICK);
    add_agents(&mut group, 2, &[]);
    let load = Load::start(&group);
    let mut members = ALL.to_vec();
    for removes_leader in [true, false] {
        let newcomer = group.start_newcomer(&QUICK);
        group.allot(["masters", "add", &group.masters[newcomer].address]).success();
        members.push(newcomer);
        let leader = group.wait_for_members(&members);
        load.wait_for_progress();

        let leaving = *members.iter().find(|&&it| (it == leader) == removes_leader).unwrap();
        group.allot(["masters", "remove", &group.masters[leaving].address]).success();
        members.retain(|&it| it != leaving);
        // It is left running, and must do no harm.
        group.wait_for_members(&members);
        load.wait_for_progress();
    }
    load.finish(&mut group, &members);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_members_that_lost_their_disks_found_no_second_cluster() {
    let mut group = Group::start(&QUICK);
    group.allot(["role", "set", "eng", "--weight", "2"]).success();
    ALL.into_iter().for_each(|index| group.masters[index].daemon.kill());
    for index in [1, 2] {
        fs::remove_dir_all(group.masters[index].daemon.data_dir()).unwrap();
        group.restart_master(index);
    }
    assert_eq!(states(&group, &ALL), ["unreachable", "waiting", "waiting"]);
    group.restart_master(0);
    for index in [1, 2] {
        group.masters[index].daemon.process().wait_for_output("is in a group already");
    }

    // These wait for as long as many elections would take.
    let commands = [group.spawn(["status"]), group.spawn(["run", "--", "true"])];
    let operator = Operator::connect(&group.client(&ALL).masters).await.unwrap();
    assert!(matches!(operator.roles().await, Err(Error::NoLeader { .. })));
    for command in commands {
        let failed = command.wait().failure();
        let words = ["have no leader", "waited 15 s", "`allot masters`"];
        assert!(words.iter().all(|it| failed.stderr.contains(it)), "{failed}");
    }
    assert_eq!(states(&group, &[1, 2, 0]), ["follower", "replaced", "replaced"]);
}

#[test]
fn a_paused_member_holds_up_no_command() {
    let mut group = Group::start(&QUICK);
    group.add_agent(&[]);
    let leader = group.wait_for_members(&ALL);
    group.masters[leader].daemon.process().signal(Signal::SIGSTOP);
    let [next, _] = others(leader);
    let client = group.client(&[leader, next]);
    assert_eq!(client.allot(["run", "--", "echo", "hi"]).success().stdout, "hi\n");
    // By the pings, and not by three heartbeats of five seconds.
    let log = group.agents[0].daemon.log();
    assert!(!log.contains("fallen silent"), "{log}");
    assert_eq!(states(&group, &[leader, next]), ["follower", "leader", "unreachable"]);
}
