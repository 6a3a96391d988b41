//! Each shipped scenario shows what it is there to show.

use allot_sim::Source;
use allot_sim::report::Run;

use super::{runs_of, tenant};

fn runs<const N: usize>(name: &str, duration: &str) -> [Run; N] {
    let mut source = Source::open(name.as_ref()).unwrap();
    source.set(&format!("duration={duration}")).unwrap();
    runs_of(&source).try_into().unwrap()
}

fn finished(run: &Run, name: &str) -> u64 {
    tenant(run, name).tasks.tasks_finished
}

#[test]
fn hoarders_cost_a_worker_half_a_second_once() {
    let [on, off] = runs("hoarding", "3min");
    assert!(on.wait_seconds.max <= 0.51 && off.wait_seconds.p50 > 30.0);
    assert!(finished(&on, "worker") > 2 * finished(&off, "worker"));
}

#[test]
fn the_floor_feeds_the_memory_holder_and_earmarks_the_big_task() {
    let [on, no_floor, no_earmarks] = runs("starvation", "5min");
    assert!(finished(&on, "memory") > 5 * finished(&no_floor, "memory"));
    assert!(finished(&on, "big") > 0 && finished(&no_earmarks, "big") == 0);
}

#[test]
fn a_machine_comes_back_whole() {
    let [on, off] = runs("fragments", "10min");
    assert!(
        tenant(&on, "whole").wait_seconds.p50 < 1.0
            && tenant(&off, "whole").wait_seconds.p50 > 10.0
    );
    assert!(off.idle_while_wanted.get("cpus") > 10.0 * on.idle_while_wanted.get("cpus"));
}

#[test]
fn hidden_overhead_looks_like_idle_cpus() {
    let [on, off] = runs("overhead", "2min");
    assert!(on.capacity.overhead.get("cpus") > 12.0 && on.idle_while_wanted.get("cpus") < 3.0);
    assert!(off.capacity.overhead.get("cpus") == 0.0 && off.idle_while_wanted.get("cpus") > 14.0);
}

#[test]
fn revocation_serves_the_newcomer_and_takes_only_from_the_first() {
    let [on, off] = runs("revocation", "15min");
    assert!(tenant(&on, "second").wait_seconds.max < 120.0);
    assert!(tenant(&off, "second").wait_seconds.p50 > 600.0);
    assert_eq!((tenant(&on, "first").tasks.tasks_revoked, on.revocations), (96, 96));
}

#[test]
fn all_work_survives_the_failures() {
    let [run] = runs("failures", "2h");
    assert!(run.tasks.tasks_lost > 0 && run.tasks.tasks_revoked > 0);
    assert_eq!(run.tasks.tasks_finished, 600);
}
