//! More kinds of submitted task than can be declared at once.

use std::collections::BTreeSet;

use allot_model::DemandKey;

use super::*;

/// Applies the next calls to the keys that a master holds.
fn apply(state: &mut State, held: &mut BTreeSet<DemandKey>) {
    state.declare_changed_demand();
    for call in state.take_calls() {
        let Call::Declare(demand) = call else { panic!("{call:?}") };
        _ = if demand.count > 0 { held.insert(demand.key) } else { held.remove(&demand.key) };
        assert!(held.len() <= 500);
    }
}

#[test]
fn ten_thousand_kinds_are_all_declared_within_38_rotations_and_the_best_always() {
    let mut state = State::fresh();
    let kind = |n: u64| Task::command(["true"]).resources(cpus(n));
    let key = |task: Task| task.common.requirements.key(&RoleName::default());
    for n in 1..=10_000 {
        state.submit(kind(n));
    }
    let mut held = BTreeSet::new();
    apply(&mut state, &mut held);
    let mut seen = held.clone();
    for _ in 0..38 {
        assert!(state.needs_rotation());
        state.rotate_kinds();
        apply(&mut state, &mut held);
        assert!(held.contains(&key(kind(1))) && held.contains(&key(kind(250))));
        seen.extend(held.iter().cloned());
    }
    assert_eq!(seen.len(), 10_000);

    state.submit(kind(1).priority(1));
    state.rotate_kinds();
    apply(&mut state, &mut held);
    assert!(held.contains(&key(kind(1).priority(1))));
}
