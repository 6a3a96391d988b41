//! Orders, notices and commits in the orders that matter.

use super::*;
use crate::runtime::supervisor::wire::Cause;

const NOW: Time = Time::from_micros(1);

fn id(text: &str) -> TaskId {
    text.parse().unwrap()
}

fn recover(records: Vec<(TaskId, TaskRecord)>) -> Ledger {
    Ledger::recover("boot".into(), None, records, Vec::new())
}

fn supervised() -> Ledger {
    let mut ledger = recover(Vec::new());
    ledger.supervisor_arrived(Vec::new());
    ledger
}

fn launch(ledger: &mut Ledger, task: &str) {
    let plan = Launch { id: task.into(), ..Launch::default() };
    ledger.launch(NOW, id(task), Resources::default(), Ok(plan));
}

fn commit(ledger: &mut Ledger) -> Vec<(TaskId, TaskRecord)> {
    let changes = ledger.take_changes();
    ledger.committed();
    changes.into_iter().filter_map(|(id, record)| Some((id, record?))).collect()
}

fn exit(task: &str) -> End {
    let (started_unix_micros, cause) = (Some(1), Cause::Exited.into());
    End { id: task.into(), started_unix_micros, cause, exit_code: Some(0), ..End::default() }
}

#[track_caller]
fn expect(ledger: &mut Ledger, expected: &[&str]) {
    let Effects { updates, requests, .. } = take(&mut ledger.effects);
    let updates = updates.iter().map(|s| format!("{} #{} {}", s.task, s.sequence, s.state));
    let requests = requests.into_iter().map(|request| match request {
        Request::Hello(_) => "hello".into(),
        Request::Launch(launch) => format!("launch {}", launch.id),
        Request::KillWithin(it) => format!("kill {} within {}ms", it.id, it.grace_millis),
        Request::Kill(id) => format!("kill {id}"),
        Request::Forget(id) => format!("forget {id}"),
        Request::Abandon(abandon) => format!("abandon {}", abandon.id),
        Request::Overflow(overflow) => format!("overflow {}", overflow.id),
        Request::Read(_) | Request::Reachable(_) => unreachable!("the driver sends these"),
    });
    assert_eq!(updates.chain(requests).collect::<Vec<_>>(), expected);
}

#[test]
fn a_task_starts_only_once_stored_and_only_once() {
    let mut ledger = supervised();
    launch(&mut ledger, "a");
    ledger.take_changes();
    launch(&mut ledger, "a");
    launch(&mut ledger, "b");
    expect(&mut ledger, &[]);
    ledger.committed();
    expect(&mut ledger, &["launch a"]);
    launch(&mut ledger, "a");
    commit(&mut ledger);
    expect(&mut ledger, &["launch b"]);
}

#[test]
fn only_a_supervisor_that_leaves_in_order_passes_on_the_launches_that_it_did_not_mention() {
    let mut ledger = supervised();
    launch(&mut ledger, "a");
    commit(&mut ledger);
    expect(&mut ledger, &["launch a"]);
    for (is_in_order, follows) in [(true, "launch a"), (false, "abandon a"), (true, "abandon a")] {
        if is_in_order {
            ledger.take_back_unread(NOW);
        }
        ledger.supervisor_left();
        ledger.supervisor_arrived(Vec::new());
        expect(&mut ledger, &[follows]);
    }
}

#[test]
fn an_end_is_reported_at_once_and_forgotten_only_once_stored() {
    let mut ledger = supervised();
    launch(&mut ledger, "a");
    commit(&mut ledger);
    ledger.ended(&exit("a"));
    ledger.ended(&exit("a"));
    expect(&mut ledger, &["a #1 running", "a #2 finished", "launch a"]);
    ledger.acknowledge(id("a"), 1);
    let records = commit(&mut ledger);
    expect(&mut ledger, &["forget a"]);

    let mut ledger = recover(records);
    assert_eq!(ledger.unacknowledged().map(|status| status.sequence).collect::<Vec<_>>(), [2]);
    ledger.acknowledge(id("a"), 2);
    assert_eq!((ledger.held(), ledger.take_changes()), (vec![], vec![(id("a"), None)]));
}

#[test]
fn a_kill_that_overtakes_its_launch_ends_the_task_once_at_every_stage() {
    for stage in 0..3 {
        let mut ledger = supervised();
        if stage >= 1 {
            launch(&mut ledger, "a");
        }
        if stage >= 2 {
            ledger.take_changes();
        }
        ledger.kill(NOW, id("a"));
        launch(&mut ledger, "a");
        ledger.kill(NOW, id("a"));
        ledger.committed();
        commit(&mut ledger);
        expect(&mut ledger, &["a #1 killed", "forget a"]);
    }
}

#[test]
fn an_id_that_has_been_acknowledged_is_not_started_again() {
    let mut ledger = supervised();
    ledger.kill(NOW, id("a"));
    ledger.acknowledge(id("a"), 1);
    launch(&mut ledger, "a");
    commit(&mut ledger);
    expect(&mut ledger, &["a #1 killed", "a #1 dropped", "forget a"]);
}

#[test]
fn a_new_supervisor_gets_what_waited_and_is_never_asked_to_start_a_task_again() {
    let mut ledger = supervised();
    ["gone", "kept"].into_iter().for_each(|task| launch(&mut ledger, task));
    commit(&mut ledger);
    expect(&mut ledger, &["launch gone", "launch kept"]);

    ledger.supervisor_left();
    ledger.kill(NOW, id("kept"));
    launch(&mut ledger, "stored");
    commit(&mut ledger);
    launch(&mut ledger, "unstored");
    expect(&mut ledger, &[]);
    ledger.supervisor_arrived(vec!["kept".into(), "stranger".into()]);
    expect(&mut ledger, &["abandon gone", "kill kept", "launch stored", "kill stranger"]);
}

#[test]
fn the_oldest_sandboxes_go_and_a_held_tasks_stays() {
    let sandboxes = (0..RETIRED_TASKS + 2).map(|number| id(&format!("t{number}"))).collect();
    let records = vec![(id("t0"), TaskRecord::default())];
    let ledger = Ledger::recover("boot".into(), None, records, sandboxes);
    assert_eq!(ledger.effects.discard, [id("t1")]);
    assert_eq!(
        ["t0", "t1", "t2"].map(|task| ledger.has_ended(task)),
        [Some(false), None, Some(true)]
    );
}

#[test]
fn a_verdict_and_its_kill_wait_for_the_disk_and_outlive_the_agent() {
    let mut ledger = supervised();
    let plan = Launch { id: "t".into(), health: Some(Box::default()), ..Launch::default() };
    ledger.launch(NOW, id("t"), Resources::default(), Ok(plan));
    commit(&mut ledger);
    ledger.started(&Started { id: "t".into(), unix_micros: 1, ..Started::default() });
    ledger.take_changes();
    ledger.effects = Effects::default();
    ledger.found(NOW, id("t"), crate::runtime::health::Finding::Fatal("sick".into()));
    // That commit began before the verdict.
    ledger.committed();
    assert!(ledger.effects.updates.is_empty() && ledger.effects.requests.is_empty());
    assert_eq!(ledger.unacknowledged().count(), 1);

    let records = commit(&mut ledger);
    assert_eq!(ledger.effects.updates[0].healthy, Some(false));
    assert_eq!(ledger.effects.requests, [Request::Kill("t".into())]);

    let mut ledger = recover(records);
    ledger.supervisor_arrived(vec!["t".into()]);
    assert_eq!(ledger.effects.requests, [Request::Kill("t".into())]);
    ledger.ended(&End { id: "t".into(), cause: Cause::Killed.into(), ..End::default() });
    let end = &ledger.effects.updates[0];
    assert_eq!((end.sequence, end.reason), (3, Some(Reason::Unhealthy)));
}
