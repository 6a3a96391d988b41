use allot_model::Indices;

use super::*;
use crate::ArrayId;

fn array() -> ArrayId {
    ArrayId::new("a".into(), "z".into()).unwrap()
}

fn with_array(count: u64) -> State {
    let mut state = State::fresh();
    state.submit_array(array(), task("any"), Indices::of(0..count));
    state
}

#[test]
fn an_array_waits_as_a_count_and_keeps_its_place_in_the_queue() {
    let mut state = with_array(3);
    state.submit(task("later"));
    state.submit_array(array(), task("any"), Indices::of(3..1_000_000));
    assert_eq!(state.sent(), ["declare queue 1000001"]);
    state.get_offer(1, &[(QUEUE, 2)]);
    assert_eq!(state.sent(), ["accept 1 a0z a1z"]);
    assert_eq!(state.task_ids().len(), 4);

    state.answer(1, Verdict::Dropped("gone".into()));
    state.kill(&array().task_id(2));
    assert_eq!(state.sent(), ["declare queue 1000000"]);
    state.get_offer(2, &[(QUEUE, 3)]);
    assert_eq!(state.sent(), ["accept 2 a0z a1z a3z"]);

    assert_eq!(state.withdraw_array(&array()), Indices::of(4..1_000_000));
    assert_eq!(state.sent(), ["declare queue 1"]);
    assert_eq!(state.events(), ["a2z killed as a2z"]);
}

#[test]
fn an_array_that_is_used_up_has_nothing_to_take_back_and_can_go_on() {
    let mut state = with_array(2);
    state.sent();
    state.get_offer(1, &[(QUEUE, 5)]);
    assert_eq!(state.sent(), ["accept 1 a0z a1z"]);
    assert_eq!(state.withdraw_array(&array()), Indices::default());
    state.submit_array(array(), task("any"), Indices::of(2..4));
    assert_eq!(state.sent(), ["declare queue 2"]);
}

#[test]
fn every_task_of_an_array_fails_if_it_is_invalid_or_its_demand_is_refused() {
    let failed = ["a0z failed as a0z", "a1z failed as a1z", "a2z failed as a2z"];
    let mut state = with_array(3);
    state.sent();
    state.receive(MasterEvent::DemandRefused {
        key: queue_key().parse().unwrap(),
        message: "no".into(),
    });
    assert_eq!(state.events(), failed);
    assert!(state.is_idle() && state.arrays.is_empty());

    let mut state = State::fresh();
    state.submit_array(array(), task("any").role("other".parse().unwrap()), Indices::of(0..3));
    assert_eq!(state.events(), failed);
}
