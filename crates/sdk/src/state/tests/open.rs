//! Open offers, alone and beside the framework's own demand.

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn open() -> State {
    let mut state = State::fresh();
    state.revive(vec![RoleName::default()]).unwrap();
    assert_eq!(state.said(), ["revive default None"]);
    state
}

#[test]
fn a_new_connection_takes_open_offers_again_after_its_demand() {
    let mut state = open();
    assert!(!state.is_idle());
    state.set_minimum("cpus:2".parse().unwrap()).unwrap();
    state.submit(task("a"));
    state.reconnect();
    assert_eq!(state.said(), ["declare queue 1", "revive default Some(cpus:2)"]);
    state.suppress(vec![RoleName::default()]).unwrap();
    state.reconnect();
    assert_eq!(state.said(), ["declare queue 1"]);
}

#[test]
fn no_roles_a_foreign_role_and_an_empty_minimum_reach_no_master() {
    let mut state = State::fresh();
    state.revive(Vec::new()).unwrap();
    state.suppress(Vec::new()).unwrap();
    state.revive(vec![RoleName::default(), "other".parse().unwrap()]).unwrap_err();
    state.set_minimum(Default::default()).unwrap_err();
    assert_eq!(state.said(), NOTHING);
    assert!(state.is_idle());
}

#[test]
fn open_offers_that_cross_a_suppression_go_back_unseen_and_unrefused() {
    let mut state = open();
    state.get_open_offer(1, &[], 4);
    state.suppress(vec![RoleName::default()]).unwrap();
    state.get_open_offer(2, &[], 4);
    assert_eq!(state.said(), ["suppress default", "accept 1 ", "accept 2 "]);
    assert_eq!(state.told(), NOTHING);
}

#[test]
fn an_open_offer_makes_way_for_a_submitted_task_that_might_fit() {
    let mut state = open();
    state.get_open_offer(1, &[], 4);
    state.told();
    state.submit(task("elsewhere").constraint("hostname=a2".parse().unwrap()));
    state.submit(task("large").resources(cpus(5)));
    state.said();
    state.receive(Heard::Heartbeat);
    assert_eq!(state.said(), NOTHING);

    state.get_open_offer(2, &[], 4);
    state.submit(task("a"));
    assert_eq!(state.said(), ["declare queue 1", "accept 2 "]);
    state.receive(Heard::Heartbeat);
    assert_eq!(state.said(), ["accept 1 "]);
    assert_eq!(state.told(), ["gone 1"]);
}

#[test]
fn a_long_refusal_of_an_open_offer_holds_up_no_submitted_task() {
    let mut state = open();
    state.get_open_offer(1, &[], 4);
    state.decline(offer_id(1), HOUR);
    state.submit(task("a"));
    assert_eq!(state.said(), ["decline 1 3600s", "declare queue 1"]);
    state.get_open_offer(2, &[], 4);
    state.decline(offer_id(2), HOUR);
    assert_eq!(state.said(), ["decline 2 1s"]);
}

#[test]
fn only_a_task_that_matches_a_slot_of_an_open_offer_lowers_demand() {
    let mut state = open();
    state.want(5);
    let offer = state.get_open_offer(1, &[("own", 1)], 4);
    state.launch(&offer, vec![task("a").resources(cpus(2)), task("b"), task("c")]);
    assert_eq!(state.said(), ["accept 1 a b c", "declare own 4"]);
}
