//! Finds an agent for one want, looking at a few agents where that is enough.

mod by_site;
mod sources;

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use allot_model::Quantities;

use self::sources::Source;
pub(super) use self::sources::{FEW, Scope};
use super::fit::{Fit, Miss};
use crate::agents::Agent;
use crate::roles::Allowance;
use crate::table::AgentKey;
use crate::wants::Want;
use crate::{Core, PlacementPolicy};

/// The best this many are kept when all agents had to be looked at.
const SHORTLIST: usize = 512;

/// Where agents come in the policy's order, a round's first shortlist ends at this many, and each
/// further one at twice as many. Most wants need only one agent.
const FIRST_SHORTLIST: usize = 16;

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
pub(crate) struct Shortlist {
    agents: BinaryHeap<Reverse<Cost>>,
    /// How long `agents` was allowed to be when it was last filled in order.
    length: usize,
    /// For agents without scarce resources, and with.
    sites: [Option<by_site::Sites>; 2],
}

impl Shortlist {
    pub fn is_empty(&self) -> bool {
        self.agents.is_empty() && self.sites.iter().all(Option::is_none)
    }
}

/// One want's search, and what it has met on the way.
pub(crate) struct Search<'a> {
    core: &'a Core,
    want: &'a Want,
    allowance: &'a Allowance,
    /// Whether agents on which the want is last will do.
    even_if_last: bool,
    even_if_avoided: bool,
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
        Self {
            core,
            want,
            allowance,
            even_if_last,
            even_if_avoided: false,
            fits_where_last,
            met_quota,
        }
    }

    /// From now on, agents that the want avoids will do.
    pub fn even_if_avoided(self) -> Self {
        Self { even_if_avoided: true, ..self }
    }

    /// The least disliked of the avoided agents that has room.
    pub fn among_avoided(&self) -> Option<Spot> {
        let mut agents = self.want.avoidance.as_ref()?.fallbacks.iter().copied();
        agents.find_map(|agent| self.core.allocator.shelves.has(agent).then(|| self.spot(agent))?)
    }

    /// An open offer is best made of the agent that has most.
    fn policy(&self) -> PlacementPolicy {
        if self.want.open { PlacementPolicy::Spread } else { self.core.settings.placement }
    }

    pub fn spot(&self, agent: AgentKey) -> Option<Spot> {
        self.cost(agent).map(|cost| self.take(cost))
    }

    fn take(&self, cost: Cost) -> Spot {
        let fit = self.core.fit(self.want, &self.core.agents.rows[cost.agent], self.allowance);
        Spot { agent: cost.agent, fit: fit.expect("only an agent that fits has a cost"), cost }
    }

    /// `None` if the want cannot go there.
    fn cost(&self, agent: AgentKey) -> Option<Cost> {
        let (want, row) = (self.want, &self.core.agents.rows[agent]);
        if !row.is_open() || (want.avoids(row) && !self.even_if_avoided) {
            return None;
        }
        let reclaims = match self.core.fits_plainly(want, row, self.allowance) {
            Some(fits) => fits.then_some(false)?,
            None => {
                let fit = self.core.fit(want, row, self.allowance).inspect_err(|miss| {
                    self.met_quota.set(self.met_quota.get() || matches!(miss, Miss::Quota(_)));
                });
                fit.ok()?.reclaims
            }
        };
        if !self.even_if_last && row.last_until(want.framework).is_some() {
            self.fits_where_last.set(true);
            return None;
        }
        let shape = want.demand.shape.amounts();
        let mut own =
            row.reserved.iter().filter(|it| self.core.accounts.is_within(want.member, it.role));
        Some(Cost {
            wastes_scarce: row.free.amounts().has_custom()
                && row.free.amounts().custom().any(|(name, _)| shape.get(name) == 0),
            crowding: want.siting.crowding(&row.address),
            reclaims,
            unreserved: !own.any(|it| !shape.least(&it.idle).is_empty()),
            placement: placement_cost(row, shape, self.policy()),
            agent,
        })
    }

    /// `None` only if the want fits on no agent of the scope, nor any of `also`.
    pub fn among(
        &self,
        scope: Scope,
        also: &[AgentKey],
        shortlist: &mut Shortlist,
    ) -> Option<Spot> {
        if let Some(spot) = self.take_shortlisted(shortlist) {
            return Some(spot);
        }
        let (sources, had_sites) = (self.sources(scope), !shortlist.is_empty());
        let search = |shortlist: &mut Shortlist| {
            let without = (!self.shape().scarce)
                .then(|| self.among_those(scope, &sources, also, false, shortlist));
            let spot = without.unwrap_or_else(|| self.sample(also.iter().copied()));
            spot.or_else(|| self.among_those(scope, &sources, &[], true, shortlist))
        };
        search(shortlist).or_else(|| {
            // A site that was struck off may have room again.
            shortlist.sites = Default::default();
            had_sites.then(|| search(shortlist)).flatten()
        })
    }

    /// Among the agents that have scarce resources, or among those that have none.
    fn among_those(
        &self,
        scope: Scope,
        sources: &[Source],
        also: &[AgentKey],
        scarce: bool,
        shortlist: &mut Shortlist,
    ) -> Option<Spot> {
        let spreads = self.want.siting.spreads().next().is_some();
        let sites = &mut shortlist.sites[usize::from(scarce)];
        let are_many = self.core.shelves_of(scope).count() > FEW;
        if !spreads || (sites.is_none() && are_many) {
            let sampled = self.sample_of(sources, also, scarce);
            if let Some(spot) = sampled.filter(|spot| spot.cost.crowding == 0) {
                return Some(spot);
            }
        }
        if are_many && let Some(attribute) = self.counted_attribute() {
            if sites.is_none() {
                *sites = self.list_sites(attribute, sources, scarce);
            }
            if let Some(sites) = sites {
                return self.site_by_site(attribute, scope, sources, scarce, sites);
            }
        }
        let mut costs = Vec::new();
        let mut weigh = |agent| {
            if self.is_allowed(agent) {
                costs.extend(self.cost(agent));
            }
            costs.len()
        };
        also.iter().for_each(|&agent| _ = weigh(agent));
        match sources {
            [Source::Aisle(aisle)] if are_many && !spreads => {
                shortlist.length = (2 * shortlist.length).clamp(FIRST_SHORTLIST, SHORTLIST);
                self.visit_in_order(aisle, scarce, |agent| weigh(agent) < shortlist.length);
            }
            _ => self.visit(sources, scarce, |agent| {
                weigh(agent);
                true
            }),
        }
        // What is best for a spread changes with each task, so none can be ruled out.
        if costs.len() > SHORTLIST && !spreads {
            costs.select_nth_unstable(SHORTLIST);
            costs.truncate(SHORTLIST);
        }
        shortlist.agents = costs.into_iter().map(Reverse).collect();
        self.take_shortlisted(shortlist)
    }

    fn take_shortlisted(&self, shortlist: &mut Shortlist) -> Option<Spot> {
        while let Some(Reverse(listed)) = shortlist.agents.pop() {
            let Some(cost) = self.cost(listed.agent) else { continue };
            shortlist.agents.push(Reverse(cost));
            if cost <= listed {
                return Some(self.take(cost));
            }
        }
        None
    }
}
