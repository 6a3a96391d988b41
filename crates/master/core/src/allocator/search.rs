//! Finds an agent for one want, looking at a few agents where that is enough.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use allot_model::Quantities;

use super::fit::{Fit, Miss};
use super::shelves::Shelves;
use crate::agents::Agent;
use crate::roles::Allowance;
use crate::table::AgentKey;
use crate::wants::Want;
use crate::{Core, PlacementPolicy};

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
    crowding: u64,
    reclaims: bool,
    /// A role's own reservation is of use to nobody else, so it is used first.
    unreserved: bool,
    placement: i64,
    agent: AgentKey,
}

pub(crate) struct Spot {
    pub agent: AgentKey,
    pub fit: Fit,
    cost: Cost,
}

/// What a full search found for a want, kept for the rest of the round so that each of its further
/// tasks does not need another.
#[derive(Default)]
pub(crate) struct Shortlist(BinaryHeap<Reverse<Cost>>);

impl Shortlist {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// One want's search, and what it has met on the way.
pub(crate) struct Search<'a> {
    core: &'a Core,
    want: &'a Want,
    allowance: &'a Allowance,
    /// Whether agents on which the want is last will do.
    even_if_last: bool,
    pub fits_where_last: Cell<bool>,
    pub met_quota: Cell<bool>,
}

/// Prefers the fuller agent or the emptier, and the one on which the task evens out cpus and
/// memory, so that neither is left stranded behind the other.
fn placement_cost(agent: &Agent, shape: &Quantities, policy: PlacementPolicy) -> i64 {
    let total = agent.info.resources.amounts();
    let fractions = |amounts: &Quantities| {
        let of = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        (of(amounts.cpu_millis(), total.cpu_millis()), of(amounts.mem_bytes(), total.mem_bytes()))
    };
    let ((cpus, mem), (task_cpus, task_mem)) = (fractions(agent.free.amounts()), fractions(shape));
    let fill = match policy {
        PlacementPolicy::Pack => (cpus + mem) / 2.0,
        PlacementPolicy::Spread => -(cpus + mem) / 2.0,
    };
    let added_gap = ((cpus - task_cpus) - (mem - task_mem)).abs() - (cpus - mem).abs();
    let stranding = added_gap / task_cpus.max(task_mem).max(f64::MIN_POSITIVE);
    ((fill + stranding / 2.0) * 1e9) as i64
}

impl<'a> Search<'a> {
    pub fn new(
        core: &'a Core,
        want: &'a Want,
        allowance: &'a Allowance,
        even_if_last: bool,
    ) -> Self {
        let (fits_where_last, met_quota) = Default::default();
        Self { core, want, allowance, even_if_last, fits_where_last, met_quota }
    }

    /// An open offer is best made of the agent that has most.
    fn policy(&self) -> PlacementPolicy {
        if self.want.open { PlacementPolicy::Spread } else { self.core.settings.placement }
    }

    pub fn spot(&self, agent: AgentKey) -> Option<Spot> {
        let (want, row) = (self.want, &self.core.agents.rows[agent]);
        row.is_open().then_some(())?;
        let fit = self.core.fit(want, row, self.allowance).inspect_err(|miss| {
            self.met_quota.set(self.met_quota.get() || matches!(miss, Miss::Quota(_)));
        });
        let fit = fit.ok()?;
        if !self.even_if_last && row.last_until(want.framework).is_some() {
            self.fits_where_last.set(true);
            return None;
        }
        let shape = want.demand.shape.amounts();
        let mut own =
            row.reserved.iter().filter(|it| self.core.accounts.is_within(want.member, it.role));
        let cost = Cost {
            wastes_scarce: row.free.amounts().custom().any(|(name, _)| shape.get(name) == 0),
            crowding: want.crowding(&row.info),
            reclaims: fit.reclaims,
            unreserved: !own.any(|it| !shape.least(&it.idle).is_empty()),
            placement: placement_cost(row, shape, self.policy()),
            agent,
        };
        Some(Spot { agent, fit, cost })
    }

    /// The best of the first few of `agents` that fit.
    pub fn sample(&self, agents: impl Iterator<Item = AgentKey>) -> Option<Spot> {
        let enough = if self.want.open { 1 } else { SAMPLE };
        agents.filter_map(|agent| self.spot(agent)).take(enough).min_by_key(|spot| spot.cost)
    }

    /// `None` only if the want fits on no agent of `shelves`, nor any of `also`.
    pub fn among(
        &self,
        shelves: &Shelves,
        also: &[AgentKey],
        shortlist: &mut Shortlist,
    ) -> Option<Spot> {
        if let Some(spot) = self.take_shortlisted(shortlist) {
            return Some(spot);
        }
        let shape = self.want.demand.shape.amounts();
        let spreads = self.want.spreads().next().is_some();
        [false, true].into_iter().find_map(|scarce| {
            let candidates = || shelves.candidates(shape, scarce);
            let also = || also.iter().copied().filter(|_| !scarce);
            let sampled = match self.policy() {
                _ if spreads => None,
                PlacementPolicy::Pack => {
                    self.sample(also().chain(candidates().flat_map(|it| it.take(PER_SHELF))))
                }
                PlacementPolicy::Spread => self.sample(
                    also().chain(candidates().rev().flat_map(|it| it.rev().take(PER_SHELF))),
                ),
            };
            sampled.or_else(|| {
                let all = also().chain(candidates().flatten());
                let mut costs: Vec<_> =
                    all.filter_map(|agent| Some(self.spot(agent)?.cost)).collect();
                // What is best for a spread changes with each task, so none can be ruled out.
                if costs.len() > SHORTLIST && !spreads {
                    costs.select_nth_unstable(SHORTLIST);
                    costs.truncate(SHORTLIST);
                }
                shortlist.0 = costs.into_iter().map(Reverse).collect();
                self.take_shortlisted(shortlist)
            })
        })
    }

    fn take_shortlisted(&self, shortlist: &mut Shortlist) -> Option<Spot> {
        while let Some(Reverse(listed)) = shortlist.0.pop() {
            let Some(spot) = self.spot(listed.agent) else { continue };
            shortlist.0.push(Reverse(spot.cost));
            if spot.cost <= listed {
                return Some(spot);
            }
        }
        None
    }
}
