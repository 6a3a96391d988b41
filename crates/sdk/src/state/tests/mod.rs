//! Tests of the state in which the test plays the master, for races that real processes rarely
//! show.

mod arrays;
mod features;
mod open;
mod retries;
mod rotation;

use std::time::Duration;

use allot_model::scheduler::{
    Answer, Call, Event as MasterEvent, Finding, FrameworkInfo, LaunchResult, Offer, SubscribeMode,
    Subscribed, Verdict,
};
use allot_model::{
    Demand, Epoch, OfferId, Outcome, RefusalKind, ResourceName, Resources, RoleName, TaskState,
    TaskStatus, Time,
};

use super::{Delivery, Shutdown, State};
use crate::{Event, Task};

const DROPPED: TaskState = TaskState::Ended(Outcome::Dropped);
const FINISHED: TaskState = TaskState::Ended(Outcome::Finished);
/// Stands for the key of the kind that `task` makes.
const QUEUE: &str = "queue";
const NOTHING: [&str; 0] = [];

fn cpus(count: u64) -> Resources {
    Resources::default().with_amount(&ResourceName::Cpus, count * 1000)
}

fn task(id: &str) -> Task {
    Task::command(["true"]).resources(cpus(1)).id(id.parse().unwrap())
}

fn queue_key() -> String {
    task("any").common.requirements.key(&RoleName::default()).to_string()
}

fn offer_id(number: u64) -> OfferId {
    OfferId { epoch: Epoch(1), number }
}

fn status(id: &str, sequence: u64, state: TaskState) -> TaskStatus {
    TaskStatus::new(id.parse().unwrap(), sequence, state, Time::default())
}

impl State {
    fn inheriting(statuses: Vec<TaskStatus>) -> Self {
        let (name, roles) = ("f".parse().unwrap(), vec![RoleName::default()]);
        let info = FrameworkInfo { name, roles, failover_timeout: Duration::ZERO, gateway: None };
        let mut state =
            Self::new(info, "i".parse().unwrap(), SubscribeMode::TakeOver, crate::shared::now());
        state.reconnect();
        let answer = |s: TaskStatus| Answer { task: s.task.clone(), finding: Finding::Known(s) };
        let answers = statuses.into_iter().map(answer).collect();
        state.take_calls();
        state.receive(MasterEvent::Reconciled { answers, last: true });
        state
    }

    fn fresh() -> Self {
        Self::inheriting(Vec::new())
    }

    fn reconnect(&mut self) {
        self.disconnect("cut".into());
        self.receive(MasterEvent::Subscribed(Subscribed {
            notes: Default::default(),
            framework: "f1-1".parse().unwrap(),
            cluster: "c".parse().unwrap(),
            epoch: Epoch(1),
            heartbeat_interval: Duration::from_secs(1),
        }));
    }

    fn declare_own(&mut self, count: u64) {
        self.declare(Demand::new("own".parse().unwrap(), cpus(1), count)).unwrap();
    }

    fn get_offer(&mut self, number: u64, slots: &[(&str, u64)]) -> Offer {
        self.get_open_offer(number, slots, 0)
    }

    fn get_open_offer(&mut self, number: u64, slots: &[(&str, u64)], spare: u64) -> Offer {
        let key = |key: &str| key.replace(QUEUE, &queue_key()).parse().unwrap();
        let offer = Offer {
            drain: None,
            overhead: Default::default(),
            executors: Vec::new(),
            id: offer_id(number),
            role: RoleName::default(),
            agent: "a1".parse().unwrap(),
            hostname: "a1".parse().unwrap(),
            attributes: Default::default(),
            resources: cpus(slots.iter().map(|slot| slot.1).sum::<u64>() + spare),
            slots: slots.iter().map(|(name, count)| (key(name), *count)).collect(),
            open: spare > 0,
            held_for: Duration::ZERO,
            expires_in: Duration::from_secs(30),
        };
        self.receive(MasterEvent::Offer(offer.clone()));
        offer
    }

    fn answer(&mut self, number: u64, verdict: Verdict) {
        let result = |task| LaunchResult { task, verdict: verdict.clone() };
        let launches = self.pending_accepts[&offer_id(number)].iter();
        let results = launches.map(|launch| result(launch.task.id.clone())).collect();
        self.on_launched(offer_id(number), results);
    }

    /// The calls that go to the master next.
    fn sent(&mut self) -> Vec<String> {
        self.declare_changed_demand();
        let describe = |call| match call {
            Call::Declare(demand) => {
                format!("declare {} {}", demand.key, demand.count).replace(&queue_key(), QUEUE)
            }
            Call::Accept(accept) => {
                let ids: Vec<_> = accept.launches.iter().map(|l| l.task.id.as_str()).collect();
                format!("accept {} {}", accept.offer.number, ids.join(" "))
            }
            Call::Decline { offer, refuse } => format!("decline {} {refuse:?}", offer.number),
            Call::Revive { roles, minimum } => format!("revive {} {minimum:?}", roles[0]),
            Call::Suppress { roles } => format!("suppress {}", roles[0]),
            Call::Kill(target) => format!("kill {}", target.task),
            Call::Acknowledge { task, sequence } => format!("ack {task} {sequence}"),
            Call::Reconcile(tasks) => format!("reconcile {}", tasks.len()),
            other => format!("{other:?}"),
        };
        self.take_calls().into_iter().map(describe).collect()
    }

    /// The events that go to the program next, except those about the connection.
    fn events(&mut self) -> Vec<String> {
        let describe = |delivery| match delivery {
            Delivery::Offer(offer) => {
                Some(format!("offer {} {}", offer.id.number, offer.resources))
            }
            Delivery::Event(
                Event::TaskUpdated { id, status } | Event::TaskEnded { id, status, .. },
            ) => Some(format!("{id} {} as {}", status.state, status.task)),
            Delivery::Event(Event::LaunchDropped { id, .. }) => Some(format!("{id} handed back")),
            Delivery::Event(Event::OfferGrew { id }) => Some(format!("grew {}", id.number)),
            Delivery::Event(Event::OfferRescinded { id, .. }) => {
                Some(format!("gone {}", id.number))
            }
            Delivery::Event(_) => None,
        };
        std::iter::from_fn(|| self.next_event().unwrap()).filter_map(describe).collect()
    }
}

#[test]
fn a_hundred_thousand_submissions_make_one_call_and_an_accept_stays_within_its_limit() {
    let mut state = State::fresh();
    let template = Task::command(["true"]).resources(cpus(1));
    for _ in 0..100_000 {
        state.submit(template.clone());
    }
    assert_eq!(state.sent(), ["declare queue 100000"]);
    state.get_offer(1, &[("queue", 5000)]);
    assert_eq!(state.pending_accepts[&offer_id(1)].len(), 1000);
}

#[test]
fn a_dropped_launch_is_asked_for_again_and_keeps_its_place() {
    let mut state = State::fresh();
    state.submit(task("a"));
    state.submit(task("b"));
    state.sent();
    state.get_offer(1, &[("queue", 1)]);
    // The offer's growth crosses the accept.
    state.get_offer(1, &[("queue", 2)]);
    assert_eq!(state.sent(), ["accept 1 a"]);
    state.answer(1, Verdict::Dropped("gone".into()));
    assert_eq!(state.sent(), ["declare queue 2"]);
    state.get_offer(2, &[("queue", 2)]);
    assert_eq!(state.sent(), ["accept 2 a b"]);
    assert_eq!(state.events(), NOTHING);
}

#[test]
fn a_task_that_ends_dropped_is_run_again_five_times_under_one_handle() {
    let mut state = State::fresh();
    state.submit(task("a"));
    for run in 1..=6 {
        let id = if run == 1 { "a".into() } else { format!("a.rerun-{}", run - 1) };
        state.sent();
        state.get_offer(run, &[("queue", 1)]);
        assert_eq!(state.sent(), [format!("accept {run} {id}")]);
        state.answer(run, Verdict::Accepted);
        state.update(status(&id, 1, DROPPED));
    }
    assert_eq!(state.events(), ["a dropped as a.rerun-5"]);
    assert!(state.is_idle());
}

#[test]
fn a_new_connection_repeats_accepts_then_kills_then_the_demand_that_is_left() {
    let mut state = State::fresh();
    let ids = ["a", "b", "c"].map(|id| state.submit(task(id)));
    state.get_offer(1, &[("queue", 2)]);
    state.kill(&ids[0]);
    state.reconnect();
    assert_eq!(state.sent(), ["accept 1 a b", "kill a", "declare queue 1"]);
    state.answer(1, Verdict::Dropped("gone".into()));
    assert_eq!(state.sent(), ["declare queue 2"]);
    assert_eq!(state.events(), ["a killed as a"]);
}

#[test]
fn a_withdrawal_spares_what_is_launched_and_ends_what_is_or_would_be_queued() {
    let mut state = State::fresh();
    let ids = ["accepted", "dropped", "queued"].map(|id| state.submit(task(id)));
    state.get_offer(1, &[("queue", 1)]);
    state.get_offer(2, &[("queue", 1)]);
    assert!(ids.iter().all(|id| state.withdraw(id)));
    state.answer(1, Verdict::Accepted);
    state.answer(2, Verdict::Dropped("gone".into()));
    state.update(status("accepted", 1, FINISHED));
    assert!(state.sent().iter().all(|call| !call.starts_with("kill")));
    assert_eq!(
        state.events(),
        ["queued killed as queued", "dropped killed as dropped", "accepted finished as accepted"]
    );
}

#[test]
fn an_update_is_acknowledged_only_once_the_program_asks_for_more() {
    let mut state = State::fresh();
    state.submit(task("a"));
    state.get_offer(1, &[("queue", 1)]);
    state.sent();
    state.update(status("a", 1, FINISHED));
    state.answer(1, Verdict::Accepted);
    assert!(state.next_event().unwrap().is_some());
    state.update(status("a", 1, FINISHED));
    assert_eq!(state.sent(), NOTHING);
    assert_eq!(state.events(), NOTHING);
    assert_eq!(state.sent(), ["ack a 1"]);
    state.update(status("a", 1, FINISHED));
    assert_eq!((state.sent(), state.events()), (vec!["ack a 1".into()], vec![]));
}

#[test]
fn an_offer_that_grows_is_one_offer() {
    let mut state = State::fresh();
    state.declare_own(9);
    for count in [1, 2] {
        state.get_offer(1, &[("own", count)]);
    }
    assert_eq!(state.events(), ["offer 1 cpus:2"]);
    for count in [3, 4] {
        state.get_offer(1, &[("own", count)]);
    }
    assert_eq!(state.events(), ["grew 1"]);
    state.decline(offer_id(1), Duration::ZERO);
    state.get_offer(1, &[("own", 5)]);
    assert_eq!(state.events(), NOTHING);

    state.get_offer(2, &[("own", 1)]);
    state.rescind(offer_id(2), "before it was seen");
    assert_eq!(state.events(), NOTHING);
}

#[test]
fn an_accepted_offer_is_not_offered_again_after_a_late_answer_to_an_older_one() {
    let mut state = State::fresh();
    state.declare_own(9);
    let older = state.get_offer(1, &[("own", 1)]);
    state.events();
    state.receive(MasterEvent::Rescinded { offer: older.id, message: String::new() });
    let newer = state.get_offer(2, &[("own", 1)]);
    state.events();
    state.launch(&newer, vec![task("a")]);
    state.launch(&older, vec![task("b")]);
    // The master sent this growth before it got the accept.
    state.get_offer(2, &[("own", 2)]);
    assert_eq!(state.events(), NOTHING);
}

#[test]
fn a_launch_on_an_offer_that_is_gone_is_handed_back_with_its_demand() {
    let mut state = State::fresh();
    state.declare_own(1);
    let offer = state.get_offer(1, &[("own", 1)]);
    state.events();
    state.reconnect();
    state.launch(&offer, vec![task("a")]);
    assert_eq!(state.sent(), ["declare own 0"]);
    assert_eq!(state.events(), ["gone 1", "a handed back"]);
    assert_eq!(state.sent(), ["declare own 1"]);
}

#[test]
fn an_offer_that_the_program_sits_on_does_not_hold_up_submitted_tasks() {
    let mut state = State::fresh();
    state.declare_own(1);
    state.submit(task("a"));
    state.get_offer(1, &[("own", 1)]);
    state.events();
    state.sent();
    state.get_offer(1, &[("own", 1), ("queue", 1)]);
    assert_eq!(state.sent(), NOTHING);
    state.receive(MasterEvent::Heartbeat);
    assert_eq!(state.sent(), ["accept 1 a"]);
    assert_eq!(state.events(), ["gone 1"]);
}

#[test]
fn a_task_that_the_master_has_forgotten_is_lost_once_it_says_so() {
    let mut state = State::inheriting(vec![status("a", 1, TaskState::Running)]);
    state.events();
    state.reconnect();
    state.receive(MasterEvent::Heartbeat);
    assert_eq!(state.sent(), ["reconcile 1", "reconcile 1"]);
    state.on_reconciled(vec![Answer { task: "a".parse().unwrap(), finding: Finding::Gone }], true);
    assert_eq!(state.events(), ["a lost as a"]);
    state.receive(MasterEvent::Heartbeat);
    assert_eq!(state.sent(), NOTHING);
}

#[test]
fn a_successor_knows_a_rerun_by_the_first_id() {
    let runs = vec![status("a", 1, DROPPED), status("a.rerun-1", 0, TaskState::Staging)];
    let mut state = State::inheriting(runs);
    assert_eq!(state.events(), ["a staging as a.rerun-1"]);
    state.kill(&"a".parse().unwrap());
    assert_eq!(state.sent(), ["ack a 1", "kill a.rerun-1"]);
}

#[test]
fn a_launch_on_a_rescinded_offer_is_sent_and_the_offer_for_the_next_try_is_kept() {
    let mut state = State::fresh();
    state.declare_own(1);
    state.sent();
    let offer = state.get_offer(1, &[("own", 1)]);
    state.events();
    state.receive(MasterEvent::Rescinded { offer: offer.id, message: "wanted".into() });
    state.launch(&offer, vec![task("a")]);
    assert_eq!(state.sent(), ["accept 1 a"]);
    state.answer(1, Verdict::Dropped("late".into()));
    state.get_offer(2, &[("own", 1)]);
    assert_eq!(state.sent(), NOTHING);
    assert_eq!(state.events(), ["gone 1", "a handed back", "offer 2 cpus:1"]);
    assert_eq!(state.sent(), ["declare own 1"]);
}

#[test]
fn a_constraint_that_nothing_would_keep_fails_the_task() {
    let mut state = State::fresh();
    let under = |id, constraint: &str| task(id).constraint(constraint.parse().unwrap());
    state.declare_own(3);
    let offer = state.get_offer(1, &[("own", 3)]);
    state.events();
    let tasks = [under("a", "rack=r1"), under("b", "max 1 per rack"), under("c", "hostname=a1")];
    state.launch(&offer, tasks.into());
    state.submit(task("d").group("no spaces"));
    state.submit(
        (0..17).fold(task("e"), |task, n| task.constraint(format!("a{n} exists").parse().unwrap())),
    );
    assert_eq!(state.sent(), ["accept 1 c", "declare own 0"]);
    assert_eq!(state.events(), ["a", "b", "d", "e"].map(|id| format!("{id} failed as {id}")));
}

#[test]
fn a_fenced_instance_stops_and_leaves_its_unread_events_to_the_successor() {
    let refusal = |kind| allot_model::Refusal::new(kind, "no").into();
    let mut state = State::inheriting(vec![status("a", 1, FINISHED)]);
    state.connection_ended(refusal(RefusalKind::Busy));
    assert!(state.outcome().is_none());
    state.connection_ended(refusal(RefusalKind::Superseded));
    assert_eq!(state.next_event().unwrap_err().refusal_kind(), Some(RefusalKind::Superseded));

    // A teardown whose answer was lost has still succeeded.
    let mut state = State::fresh();
    state.begin_shutdown(Shutdown::Finish);
    state.connection_ended(refusal(RefusalKind::NotFound));
    assert!(matches!(state.outcome(), Some(Ok(()))));
}
