//! Open offers, alone and beside the framework's own demand.

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn open() -> State {
    let mut state = State::fresh();
    state.revive(vec![RoleName::default()]).unwrap();
    assert_eq!(state.sent(), ["revive default None"]);
    state
}

#[test]
fn a_new_connection_takes_open_offers_again_after_its_demand() {
    let mut state = open();
    assert!(!state.is_idle());
    state.set_minimum("cpus:2".parse().unwrap()).unwrap();
    state.submit(task("a"));
    state.reconnect();
    assert_eq!(state.sent(), ["declare queue 1", "revive default Some(cpus:2)"]);
    state.suppress(vec![RoleName::default()]).unwrap();
    state.reconnect();
    assert_eq!(state.sent(), ["declare queue 1"]);
}

#[test]
fn no_roles_a_foreign_role_and_an_empty_minimum_reach_no_master() {
    let mut state = State::fresh();
    state.revive(Vec::new()).unwrap();
    state.suppress(Vec::new()).unwrap();
    state.revive(vec![RoleName::default(), "other".parse().unwrap()]).unwrap_err();
    state.set_minimum(Default::default()).unwrap_err();
    assert_eq!(state.sent(), NOTHING);
    assert!(state.is_idle());
}

#[test]
fn open_offers_that_cross_a_suppression_go_back_unseen_and_unrefused() {
    let mut state = open();
    state.get_open_offer(1, &[], 4);
    state.suppress(vec![RoleName::default()]).unwrap();
    state.get_open_offer(2, &[], 4);
    assert_eq!(state.sent(), ["suppress default", "accept 1 ", "accept 2 "]);
    assert_eq!(state.events(), NOTHING);
}

#[test]
fn an_open_offer_makes_way_for_a_submitted_task_that_might_fit() {
    let mut state = open();
    state.get_open_offer(1, &[], 4);
    state.events();
    state.submit(task("elsewhere").constraint("hostname=a2".parse().unwrap()));
    state.submit(task("large").resources(cpus(5)));
    state.sent();
    state.receive(MasterEvent::Heartbeat);
    assert_eq!(state.sent(), NOTHING);

    state.get_open_offer(2, &[], 4);
    state.submit(task("a"));
    assert_eq!(state.sent(), ["declare queue 1", "accept 2 "]);
    state.receive(MasterEvent::Heartbeat);
    assert_eq!(state.sent(), ["accept 1 "]);
    assert_eq!(state.events(), ["gone 1"]);
}

#[test]
fn a_long_refusal_of_an_open_offer_holds_up_no_submitted_task() {
    let mut state = open();
    state.get_open_offer(1, &[], 4);
    state.decline(offer_id(1), HOUR);
    state.submit(task("a"));
    assert_eq!(state.sent(), ["decline 1 3600s", "declare queue 1"]);
    state.get_open_offer(2, &[], 4);
    state.decline(offer_id(2), HOUR);
    assert_eq!(state.sent(), ["decline 2 1s"]);
}

#[test]
fn only_a_task_that_matches_a_slot_of_an_open_offer_lowers_demand() {
    let mut state = open();
    state.declare_own(5);
    let offer = state.get_open_offer(1, &[("own", 1)], 4);
    state.launch(&offer, vec![task("a").resources(cpus(2)), task("b"), task("c")]);
    assert_eq!(state.sent(), ["accept 1 a b c", "declare own 4"]);
}
