//! The fault simulation: the master's core, the agent's task table and the SDK's state, all as in
//! production, on virtual time. The network, the disks and every process misbehave. One seed decides
//! the whole run.
//!
//! `ALLOT_FAULT_SEEDS` picks a seed (`17`) or a range (`0..100000`). `ALLOT_FAULT_TRACE=1` prints
//! every step.

mod agent;
mod chaos;
mod checker;
mod env;
mod framework;
mod host;
mod master;
mod network;
mod program;
mod trace;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use crate::checker::{Failure, Rule};
use crate::env::{Coverage, PlantedBug};
use crate::world::World;

const USUAL_SEEDS: Range<u64> = 0..200;
const FAILURES_SHOWN: usize = 10;

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("ALLOT_FAULT_SEEDS") else { return USUAL_SEEDS };
    let range = match text.split_once("..") {
        Some((from, to)) => from.parse().and_then(|from| Ok(from..to.parse()?)),
        None => text.parse().map(|seed: u64| seed..seed + 1),
    };
    let range = range.ok().filter(|range| !range.is_empty());
    range.unwrap_or_else(|| panic!("ALLOT_FAULT_SEEDS is {text:?}; write 17 or 0..1000"))
}

/// What the run came across, if it kept every rule.
fn run(
    seed: u64,
    bug: Option<PlantedBug>,
    traced: bool,
) -> Result<BTreeMap<Coverage, u64>, Failure> {
    catch_unwind(|| World::new(seed, bug, traced).run()).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(Failure { rule: Rule::NoPanic, detail: text.into() })
    })
}

#[test]
fn every_seed_keeps_the_rules() {
    let (seeds, traced) = (chosen_seeds(), std::env::var_os("ALLOT_FAULT_TRACE").is_some());
    let (mut totals, mut failures) = (BTreeMap::<Coverage, u64>::new(), Vec::new());
    for seed in seeds.clone() {
        match run(seed, None, traced) {
            Ok(coverage) => {
                coverage.into_iter().for_each(|(it, n)| *totals.entry(it).or_default() += n)
            }
            Err(Failure { rule, detail }) => failures.push(format!(
                "seed {seed} breaks {rule:?}: {detail}\n  ALLOT_FAULT_SEEDS={seed} \
                 ALLOT_FAULT_TRACE=1 cargo test -p allot-sim --test faults every_seed"
            )),
        }
    }
    println!("seeds {seeds:?} came across {totals:?}");
    let shown = failures[..failures.len().min(FAILURES_SHOWN)].join("\n");
    assert!(failures.is_empty(), "{} of seeds {seeds:?} failed:\n{shown}", failures.len());
    if seeds.count() >= USUAL_SEEDS.count() {
        let missed: Vec<_> = Coverage::ALL.iter().filter(|it| !totals.contains_key(it)).collect();
        assert!(missed.is_empty(), "no run came across {missed:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(1, None, false), run(1, None, false));
    assert_ne!(run(1, None, false), run(2, None, false));
}

/// Some seed must break `rule` with the bug, and keep every rule without it.
fn assert_caught(bug: PlantedBug, rule: Rule) {
    let breaks = |&seed: &u64| run(seed, Some(bug), false).is_err_and(|it| it.rule == rule);
    let seed = (0..1000).find(breaks).unwrap_or_else(|| panic!("{bug:?} never breaks {rule:?}"));
    assert_eq!(run(seed, None, false).err(), None);
}

#[test]
fn catches_effects_released_before_their_commit() {
    assert_caught(PlantedBug::CommitReportedEarly, Rule::CommittedFirst);
}

#[test]
fn catches_a_dropped_write() {
    assert_caught(PlantedBug::TaskWriteDropped, Rule::TrueEnd);
}

#[test]
fn catches_a_skipped_update() {
    assert_caught(PlantedBug::UpdateSkipped, Rule::UpdatesInOrder);
}

#[test]
fn catches_an_agent_that_forgets_a_started_id() {
    assert_caught(PlantedBug::AgentForgetsIds, Rule::StartsOnce);
}

#[test]
fn catches_an_agent_that_claims_more_than_it_has() {
    assert_caught(PlantedBug::AgentOverstatesResources, Rule::WithinCapacity);
}

#[test]
fn catches_an_agent_that_sends_each_update_once() {
    assert_caught(PlantedBug::AgentNeverResends, Rule::Converges);
}
