//! Orders, notices and commits in the orders that matter.

use std::mem::take;

use allot_model::agent::{Assignment, Order};
use allot_model::{Command, Reason, Resources, TaskSpec, Time};

use super::*;
use crate::formats::{Cause, End, Notice, Started};

const NOW: Time = Time::from_micros(1);

fn id(text: &str) -> TaskId {
    text.parse().unwrap()
}

fn recover(records: Vec<(TaskId, TaskRecord)>) -> TaskTable {
    TaskTable::recover(TableConfig::new("boot"), records, Vec::new())
}

fn supervised() -> TaskTable {
    let mut table = recover(Vec::new());
    table.reconcile(Vec::new());
    table
}

fn assign(table: &mut TaskTable, task: TaskSpec, health: bool) {
    let launch = Launch { id: task.id.to_string(), ..Launch::default() };
    let assignment = Assignment {
        resources: task.resources.clone(),
        task,
        framework: "f".parse().unwrap(),
        overhead: Default::default(),
        secrets: Default::default(),
        origin: None,
        volumes: Vec::new(),
    };
    let plan = LaunchPlan { launch, health: health.then(Box::default) };
    table.on_order(NOW, Order::Launch(Box::new(assignment)), |_| Ok(plan));
}

fn spec(task: &str) -> TaskSpec {
    TaskSpec::new(id(task), Resources::default(), Command::new(["true"]))
}

fn launch(table: &mut TaskTable, task: &str) {
    assign(table, spec(task), false);
}

fn commit(table: &mut TaskTable) -> Vec<(TaskId, TaskRecord)> {
    let changes = table.begin_commit();
    table.committed();
    changes.into_iter().filter_map(|(id, record)| Some((id, record?))).collect()
}

fn exit(task: &str) -> End {
    let started_unix_micros = Some(1);
    let cause = Cause::Exited.into();
    End { id: task.into(), started_unix_micros, cause, exit_code: Some(0), ..End::default() }
}

#[track_caller]
fn expect(table: &mut TaskTable, expected: &[&str]) {
    let Effects { updates, requests, .. } = take(&mut table.effects);
    let updates = updates.iter().map(|s| format!("{} #{} {}", s.task, s.sequence, s.state));
    let requests = requests.into_iter().map(|request| match request {
        Request::Hello(_) => "hello".into(),
        Request::Call(call) => format!("call about {}", call.task),
        Request::Launch(launch) => format!("launch {}", launch.id),
        Request::KillWithin(it) => format!("kill {} within {}ms", it.id, it.grace_millis),
        Request::Kill(id) => format!("kill {id}"),
        Request::Forget(id) => format!("forget {id}"),
        Request::Recover(it) => format!("recover {}", it.id),
        Request::KillForDisk(overflow) => format!("overflow {}", overflow.id),
        Request::ReaderPosition(_) | Request::MasterConnected(_) => {
            unreachable!("the driver sends these")
        }
    });
    assert_eq!(updates.chain(requests).collect::<Vec<_>>(), expected);
}

#[test]
fn a_task_starts_only_once_stored_and_only_once() {
    let mut table = supervised();
    launch(&mut table, "a");
    table.begin_commit();
    launch(&mut table, "a");
    launch(&mut table, "b");
    expect(&mut table, &[]);
    table.committed();
    expect(&mut table, &["launch a"]);
    launch(&mut table, "a");
    commit(&mut table);
    expect(&mut table, &["launch b"]);
}

#[test]
fn a_task_with_volumes_starts_only_once_they_are_ready_and_not_after_a_kill() {
    let volume = allot_model::Volume {
        id: "v1-1".parse().unwrap(),
        name: "v".parse().unwrap(),
        owner: None,
        size: 1,
        shared: true,
        group: None,
        created_at: NOW,
        placement: None,
        is_made: false,
        is_removed: false,
    };
    let mut table = supervised();
    for task in ["a", "killed", "refused"] {
        launch(&mut table, task);
        table.await_volumes(&id(task), vec![(volume.clone(), true)]);
    }
    commit(&mut table);
    table.supervisor_disconnected();
    table.reconcile(Vec::new());
    expect(&mut table, &[]);

    table.kill(NOW, id("killed"));
    table.on_volumes_ready(NOW, &id("a"), Ok(None));
    table.on_volumes_ready(NOW, &id("killed"), Ok(None));
    table.on_volumes_ready(NOW, &id("refused"), Err(Rejection::agent_fault("no")));
    expect(&mut table, &["killed #1 killed", "refused #1 dropped", "launch a"]);
}

#[test]
fn only_a_supervisor_that_leaves_in_order_passes_on_the_launches_that_it_did_not_mention() {
    let mut table = supervised();
    launch(&mut table, "a");
    commit(&mut table);
    expect(&mut table, &["launch a"]);
    for (is_in_order, follows) in [(true, "launch a"), (false, "recover a"), (true, "recover a")] {
        if is_in_order {
            table.on_notice(NOW, Notice::Exiting(()));
        }
        table.supervisor_disconnected();
        table.reconcile(Vec::new());
        expect(&mut table, &[follows]);
    }
}

#[test]
fn an_end_is_reported_at_once_and_forgotten_only_once_stored() {
    let mut table = supervised();
    launch(&mut table, "a");
    commit(&mut table);
    table.ended(&exit("a"));
    table.ended(&exit("a"));
    expect(&mut table, &["a #1 running", "a #2 finished", "launch a"]);
    table.acknowledge(id("a"), 1);
    let records = commit(&mut table);
    expect(&mut table, &["forget a"]);

    let mut table = recover(records);
    assert_eq!(table.unacknowledged().map(|status| status.sequence).collect::<Vec<_>>(), [2]);
    table.acknowledge(id("a"), 2);
    assert_eq!((table.held_tasks(), table.begin_commit()), (vec![], vec![(id("a"), None)]));
}

#[test]
fn a_kill_that_overtakes_its_launch_ends_the_task_once_at_every_stage() {
    for stage in 0..3 {
        let mut table = supervised();
        if stage >= 1 {
            launch(&mut table, "a");
        }
        if stage >= 2 {
            table.begin_commit();
        }
        table.kill(NOW, id("a"));
        launch(&mut table, "a");
        table.kill(NOW, id("a"));
        table.committed();
        commit(&mut table);
        expect(&mut table, &["a #1 killed", "forget a"]);
    }
}

#[test]
fn an_id_that_has_been_acknowledged_is_not_started_again() {
    let mut table = supervised();
    table.kill(NOW, id("a"));
    table.acknowledge(id("a"), 1);
    launch(&mut table, "a");
    commit(&mut table);
    expect(&mut table, &["a #1 killed", "a #1 dropped", "forget a"]);
}

#[test]
fn a_new_supervisor_gets_what_waited_and_is_never_asked_to_start_a_task_again() {
    let mut table = supervised();
    ["gone", "kept"].into_iter().for_each(|task| launch(&mut table, task));
    commit(&mut table);
    expect(&mut table, &["launch gone", "launch kept"]);

    table.supervisor_disconnected();
    table.kill(NOW, id("kept"));
    launch(&mut table, "stored");
    commit(&mut table);
    launch(&mut table, "unstored");
    expect(&mut table, &[]);
    table.reconcile(vec!["kept".into(), "unrecorded".into()]);
    expect(&mut table, &["recover gone", "kill kept", "launch stored", "kill unrecorded"]);
}

#[test]
fn a_sandbox_without_a_record_is_that_of_an_ended_task() {
    let records = vec![(id("t0"), TaskRecord::default())];
    let table = TaskTable::recover(TableConfig::new("boot"), records, vec![id("t0"), id("t1")]);
    assert_eq!(
        ["t0", "t1", "t2"].map(|task| table.has_ended(task)),
        [Some(false), Some(true), None]
    );
}

#[test]
fn a_launch_with_a_retired_id_is_dropped_and_leaves_the_files_to_their_tenant() {
    let mut table = supervised();
    table.retired.insert(id("t"), Some("ann".into()));
    launch(&mut table, "t");
    assert_eq!(table.has_ended("t"), Some(true));
    assert_eq!(table.tenant_of_files("t"), Some(&"ann".into()));
    table.acknowledge(id("t"), 1);
    assert_eq!(table.tenant_of_files("t"), Some(&"ann".into()));
    assert!(table.retired.take_new().is_empty());
}

#[test]
fn a_health_update_and_its_kill_wait_for_the_disk_and_outlive_the_agent() {
    let mut table = supervised();
    assign(&mut table, spec("t"), true);
    commit(&mut table);
    table.started(&Started { id: "t".into(), unix_micros: 1, ..Started::default() });
    table.begin_commit();
    table.effects = Effects::default();
    table.on_health_result(NOW, id("t"), HealthResult::Fatal("sick".into()));
    // That commit began before the result.
    table.committed();
    assert!(table.effects.updates.is_empty() && table.effects.requests.is_empty());
    assert_eq!(table.unacknowledged().count(), 1);

    let records = commit(&mut table);
    assert_eq!(table.effects.updates[0].healthy, Some(false));
    assert_eq!(table.effects.requests, [Request::Kill("t".into())]);

    let mut table = recover(records);
    table.reconcile(vec!["t".into()]);
    assert_eq!(table.effects.requests, [Request::Kill("t".into())]);
    table.ended(&End { id: "t".into(), cause: Cause::Killed.into(), ..End::default() });
    let end = &table.effects.updates[0];
    assert_eq!((end.sequence, end.reason), (3, Some(Reason::Unhealthy)));
}

#[test]
fn a_kill_with_its_own_grace_period_waits_for_the_supervisor() {
    let mut table = supervised();
    launch(&mut table, "a");
    commit(&mut table);
    table.supervisor_disconnected();
    let kill = Order::KillWithin { task: id("a"), grace: Duration::from_secs(2) };
    table.on_order(NOW, kill, |_| unreachable!());
    table.reconcile(vec!["a".into()]);
    expect(&mut table, &["launch a", "kill a within 2000ms"]);
}

#[test]
fn a_registration_holds_no_environment_and_leaves_out_long_commands_to_fit() {
    let mut table = recover(Vec::new());
    for number in 0..200 {
        let word = if number == 0 { "short".into() } else { "x".repeat(90_000) };
        let mut task = spec(&format!("t{number}"));
        task.command = Command::new([word]);
        task.command.env.insert("TOKEN".into(), "secret".into());
        assign(&mut table, task, false);
    }
    let held = table.held_tasks().into_iter();
    let commands: Vec<_> = held.map(|it| it.receipt.unwrap().task.command.clone()).collect();
    assert_eq!(commands[0], Command::new(["short"]));
    assert_eq!(commands[1..], vec![Command::default(); 199]);
}
