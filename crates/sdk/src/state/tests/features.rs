//! Notes, health, files and overhead.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::{File, Reason, Source, limits};

use super::*;

fn set(state: &mut State, key: &str, value: &str) {
    state.set_note(key.parse().unwrap(), value.as_bytes().into()).unwrap();
}

fn notes_and_acks(state: &mut State) -> Vec<String> {
    let describe = |call| match call {
        Call::Note { key, value } => Some(format!("{key}={}", String::from_utf8_lossy(&value))),
        Call::Swap { swaps, .. } => {
            let text = String::from_utf8_lossy;
            let parts = swaps
                .iter()
                .map(|it| format!("{}:{}>{}", it.key, text(&it.expected), text(&it.value)));
            Some(Vec::from_iter(parts).join(" "))
        }
        Call::Acknowledge { task, .. } => Some(format!("ack {task}")),
        _ => None,
    };
    state.take_calls().into_iter().filter_map(describe).collect()
}

fn launches(state: &mut State) -> Vec<allot_model::scheduler::Launch> {
    let launches = |call| if let Call::Accept(it) = call { it.launches } else { Vec::new() };
    state.take_calls().into_iter().flat_map(launches).collect()
}

#[test]
fn a_note_goes_before_later_acknowledgements_and_again_if_it_was_lost() {
    let mut state = State::inheriting(vec![status("t", 2, FINISHED)]);
    state.next_event().unwrap();
    for (key, value) in [("kept", "1"), ("gone", "1"), ("lost", "1"), ("lost", "2"), ("gone", "")] {
        set(&mut state, key, value);
    }
    state.next_event().unwrap();
    assert_eq!(notes_and_acks(&mut state), ["kept=1", "gone=1", "lost=2", "gone=", "ack t"]);

    state.disconnect("cut".into());
    let stored = ["kept", "gone"].map(|key| (key.parse().unwrap(), Arc::from(&b"1"[..])));
    state.receive(MasterEvent::Subscribed(Subscribed {
        framework: "f1-1".parse().unwrap(),
        cluster: "c".parse().unwrap(),
        epoch: Epoch(2),
        heartbeat_interval: Duration::from_secs(1),
        notes: BTreeMap::from(stored),
    }));
    state.receive(MasterEvent::Update(status("t", 2, FINISHED)));
    assert_eq!(notes_and_acks(&mut state), ["gone:1> lost:>2", "ack t"]);
}

#[test]
fn notes_past_the_limits_are_refused_before_the_master_would_hang_up() {
    let mut state = State::fresh();
    let key = || "extra".parse().unwrap();
    assert!(state.set_note(key(), vec![0; limits::NOTE_BYTES + 1].into()).is_err());
    (0..limits::NOTES).for_each(|number| set(&mut state, &number.to_string(), "x"));
    assert!(state.set_note(key(), [1].into()).is_err());
    set(&mut state, "0", "");
    set(&mut state, "extra", "x");
}

#[test]
fn each_change_of_health_is_one_event_and_hides_no_change_of_state() {
    let running = |sequence, healthy| {
        let mut status = status("t", sequence, TaskState::Running);
        status.healthy = Some(healthy);
        status
    };
    let mut state = State::inheriting(vec![running(2, true)]);
    state.receive(MasterEvent::Update(running(3, false)));
    state.receive(MasterEvent::Update(running(3, false)));
    let events =
        std::iter::from_fn(|| state.next_event().unwrap()).map(|delivery| match delivery {
            Delivery::Event(Event::HealthChanged { healthy, .. }) => Some(healthy),
            Delivery::Event(Event::TaskUpdated { .. }) => None,
            other => panic!("{other:?}"),
        });
    assert_eq!(events.take(9).collect::<Vec<_>>(), [None, Some(true), Some(false)]);
    assert_eq!(notes_and_acks(&mut state), ["ack t", "ack t"]);
}

#[test]
fn an_accept_counts_file_content_and_its_tasks_share_it() {
    let content: Arc<[u8]> = vec![0; limits::PAYLOAD_BYTES].into();
    let template = task("t").file(File::new("data", Source::Content(content.clone())));
    let mut state = State::fresh();
    for number in 0..100 {
        // A label of its own keeps each clone from sharing the rest of the template.
        state.submit(template.clone().id(format!("t{number}").parse().unwrap()).label("a", "b"));
    }
    state.get_offer(1, &[(QUEUE, 100)]);
    let sent = launches(&mut state);
    assert_eq!(sent.len(), limits::WIRE_BYTES / 2 / limits::PAYLOAD_BYTES);
    assert!(sent.iter().all(|it| std::ptr::eq(it.task.files[0].content(), &*content)));
}

#[test]
fn each_launch_leaves_room_for_its_overhead() {
    let mut state = State::fresh();
    let mut offer = state.get_offer(1, &[(QUEUE, 4)]);
    for id in ["a", "b", "c", "d"] {
        state.submit(task(id));
    }
    offer.id = offer_id(2);
    offer.overhead = "cpus:0.25".parse().unwrap();
    state.receive(MasterEvent::Offer(offer));
    assert_eq!(launches(&mut state).len(), 3);
}

#[test]
fn a_task_whose_demand_is_refused_ends_as_invalid_with_the_masters_message() {
    let mut state = State::fresh();
    state.submit(task("t"));
    let (key, message) = (queue_key().parse().unwrap(), "below the overhead".to_string());
    state.receive(MasterEvent::DemandRefused { key, message: message.clone() });
    let Ok(Some(Delivery::Event(Event::TaskEnded { status, .. }))) = state.next_event() else {
        panic!("the task waits");
    };
    assert_eq!((status.reason, status.message), (Some(Reason::InvalidTask), message));
}
