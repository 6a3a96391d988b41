//! Finds an agent for one want, looking at a few agents where that is enough.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use allot_model::Quantities;

use super::fit::Fit;
use super::shelves::Shelves;
use crate::Core;
use crate::agents::Agent;
use crate::table::AgentKey;
use crate::wants::Want;

/// The sample takes this many agents from each shelf, until it has found `SAMPLE` that fit.
const PER_SHELF: usize = 3;
const SAMPLE: usize = 8;

/// The best this many are kept when all agents had to be looked at.
const SHORTLIST: usize = 512;

/// Lower is better, field by field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// Whether the agent has scarce resources that the task does not need.
    wastes_scarce: bool,
    placement: i64,
    agent: AgentKey,
}

pub(crate) struct Spot {
    pub agent: AgentKey,
    pub fit: Fit,
    cost: Cost,
}

/// What a full search found for a want, kept for the rest of the pass so that each of its further
/// tasks does not need another.
#[derive(Default)]
pub(crate) struct Shortlist(BinaryHeap<Reverse<Cost>>);

/// Prefers the fuller agent, and the one on which the task evens out cpus and memory, so that
/// neither is left stranded behind the other.
fn placement_cost(agent: &Agent, shape: &Quantities) -> i64 {
    let total = agent.info.resources.amounts();
    let fractions = |amounts: &Quantities| {
        let of = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        (of(amounts.cpu_millis(), total.cpu_millis()), of(amounts.mem_bytes(), total.mem_bytes()))
    };
    let ((cpus, mem), (task_cpus, task_mem)) = (fractions(agent.free.amounts()), fractions(shape));
    let emptiness = (cpus + mem) / 2.0;
    let added_gap = ((cpus - task_cpus) - (mem - task_mem)).abs() - (cpus - mem).abs();
    let stranding = added_gap / task_cpus.max(task_mem).max(f64::MIN_POSITIVE);
    ((emptiness + stranding / 2.0) * 1e9) as i64
}

impl Core {
    fn spot(&self, want: &Want, agent: AgentKey) -> Option<Spot> {
        let fit = self.fit(want, agent).ok()?;
        let (row, shape) = (&self.agents.rows[agent], want.demand.shape.amounts());
        let cost = Cost {
            wastes_scarce: row.free.amounts().custom().any(|(name, _)| shape.get(name) == 0),
            placement: placement_cost(row, shape),
            agent,
        };
        Some(Spot { agent, fit, cost })
    }

    /// `None` only if the want fits on no agent of `shelves`.
    pub(super) fn search(
        &self,
        want: &Want,
        shelves: &Shelves,
        shortlist: &mut Shortlist,
    ) -> Option<Spot> {
        if let Some(spot) = self.take_shortlisted(want, shortlist) {
            return Some(spot);
        }
        let shape = want.demand.shape.amounts();
        [false, true].into_iter().find_map(|scarce| {
            let sample = shelves.candidates(shape, scarce).flat_map(|shelf| shelf.take(PER_SHELF));
            let fitting = sample.filter_map(|agent| self.spot(want, agent)).take(SAMPLE);
            fitting.min_by_key(|spot| spot.cost).or_else(|| {
                let all = shelves.candidates(shape, scarce).flatten();
                let mut costs: Vec<_> =
                    all.filter_map(|a| Some(self.spot(want, a)?.cost)).collect();
                if costs.len() > SHORTLIST {
                    costs.select_nth_unstable(SHORTLIST);
                }
                shortlist.0 = costs.into_iter().take(SHORTLIST).map(Reverse).collect();
                self.take_shortlisted(want, shortlist)
            })
        })
    }

    fn take_shortlisted(&self, want: &Want, shortlist: &mut Shortlist) -> Option<Spot> {
        while let Some(Reverse(listed)) = shortlist.0.pop() {
            let Some(spot) = self.spot(want, listed.agent) else { continue };
            shortlist.0.push(Reverse(spot.cost));
            if spot.cost <= listed {
                return Some(spot);
            }
        }
        None
    }
}
