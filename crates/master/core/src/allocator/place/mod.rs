//! Picks the agent for one task of one demand. `Cost` says which of two agents is better.
//!
//! A search first compares a small sample from the free index. It looks at all agents only if that
//! finds none, and then keeps the best as a shortlist for the demand's further tasks.

mod by_domain;
mod images;
pub(super) mod sources;
pub(super) mod take;

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use allot_model::{ImageKey, Quantities};

use self::by_domain::DomainHeap;
use self::sources::{FEW, Scope, Source};
use super::index::AgentIndex;
use crate::fit::{self, Fit, Misfit, Quota};
use crate::settings::PlacementPolicy;
use crate::state::{Agent, DemandEntry, State};
use crate::table::AgentKey;

/// The length of the shortlist, after a search that had to visit all agents.
const SHORTLIST: usize = 512;

/// The length of a demand's first shortlist, when the index can list agents from best to worst and
/// so the search can stop early. It is short because most demands need only one agent. Each refill
/// doubles the length, up to `SHORTLIST`.
const FIRST_SHORTLIST: usize = 16;

/// How good an agent is for a task. Lower is better, and earlier fields matter more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// Whether the agent has free *scarce* resources (custom ones, such as GPUs) that the task does
    /// not need.
    wastes_scarce: bool,
    /// For a `spread` constraint: how many of the demand's tasks are in the agent's *domain*. With
    /// `spread over rack`, that is all the agents in the same rack.
    crowding: u64,
    /// Whether another framework's offer must be rescinded.
    rescinds: bool,
    /// A role's own reservation is of use to nobody else, so it is used first.
    unreserved: bool,
    /// See [`placement_cost`]. It is lower if the agent has the image.
    placement: i64,
    agent: AgentKey,
}

pub(crate) struct Candidate {
    pub agent: AgentKey,
    pub fit: Fit,
    cost: Cost,
}

/// What a full search found for a demand, kept for the rest of the round so that each of its
/// further tasks does not need another.
#[derive(Default)]
pub(crate) struct Shortlist {
    agents: BinaryHeap<Reverse<Cost>>,
    /// The limit on the length of `agents` when it was last filled.
    length: usize,
    /// For agents without scarce resources, and for agents with them.
    domains: [Option<DomainHeap>; 2],
}

impl Shortlist {
    pub fn is_empty(&self) -> bool {
        self.agents.is_empty() && self.domains.iter().all(Option::is_none)
    }
}

/// A search for one demand. The two cells record why agents were rejected.
pub(crate) struct Search<'a> {
    state: &'a State,
    index: &'a AgentIndex,
    demand: &'a DemandEntry,
    quota: &'a Quota,
    image: Option<ImageKey>,
    /// Whether to accept agents on which the demand's framework is penalised.
    even_if_penalised: bool,
    even_if_avoided: bool,
    pub fits_where_penalised: Cell<bool>,
    /// Whether the search ran into a quota: some agent was rejected because of one.
    pub met_quota: Cell<bool>,
}

/// Prefers the fuller or the emptier agent, by policy. It also prefers an agent on which the task
/// evens out free cpus and free memory, so that one does not run out while the other is idle.
fn placement_cost(agent: &Agent, shape: &Quantities, policy: PlacementPolicy) -> i64 {
    let total = agent.info.resources.amounts();
    let fractions = |amounts: &Quantities| {
        let of = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        (of(amounts.cpu_millis(), total.cpu_millis()), of(amounts.mem_bytes(), total.mem_bytes()))
    };
    let (cpus, mem) = fractions(agent.free.amounts());
    let (task_cpus, task_mem) = fractions(shape);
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
        state: &'a State,
        index: &'a AgentIndex,
        demand: &'a DemandEntry,
        quota: &'a Quota,
        even_if_penalised: bool,
    ) -> Self {
        Self {
            state,
            index,
            demand,
            quota,
            image: demand.spec.image.as_deref().map(ImageKey::of),
            even_if_penalised,
            even_if_avoided: false,
            fits_where_penalised: Cell::new(false),
            met_quota: Cell::new(false),
        }
    }

    /// Makes the search accept agents that the demand avoids.
    pub fn even_if_avoided(self) -> Self {
        Self { even_if_avoided: true, ..self }
    }

    /// The first of the avoided agents on which the task fits, the least avoided first.
    pub fn among_avoided(&self) -> Option<Candidate> {
        let fallbacks = &self.demand.avoidance.as_ref()?.fallbacks;
        let mut agents =
            fallbacks.iter().filter_map(|id| self.state.agents().by_id.get(id).copied());
        agents.find_map(|agent| self.index.free_index.has(agent).then(|| self.candidate(agent))?)
    }

    /// An open offer comes from the emptiest agent, whatever the policy.
    fn policy(&self) -> PlacementPolicy {
        if self.demand.open { PlacementPolicy::Spread } else { self.state.settings().placement }
    }

    pub fn candidate(&self, agent: AgentKey) -> Option<Candidate> {
        self.cost(agent).map(|cost| self.take(cost))
    }

    fn take(&self, cost: Cost) -> Candidate {
        let fit = fit::check_fit(self.state, self.demand, self.state.agent(cost.agent), self.quota);
        Candidate { agent: cost.agent, fit: fit.expect("only an agent that fits has a cost"), cost }
    }

    /// `None` if the demand cannot go there.
    fn cost(&self, agent: AgentKey) -> Option<Cost> {
        let demand = self.demand;
        let row = self.state.agent(agent);
        if !row.is_open() || (demand.avoids(row) && !self.even_if_avoided) {
            return None;
        }
        let rescinds = match fit::fits_plainly(self.state, demand, row, self.quota) {
            Some(fits) => fits.then_some(false)?,
            None => {
                let fit =
                    fit::check_fit(self.state, demand, row, self.quota).inspect_err(|misfit| {
                        self.met_quota
                            .set(self.met_quota.get() || matches!(misfit, Misfit::Quota(_)));
                    });
                fit.ok()?.rescinds
            }
        };
        if !self.even_if_penalised && row.penalised_until(demand.framework).is_some() {
            self.fits_where_penalised.set(true);
            return None;
        }
        let shape = demand.spec.shape.amounts();
        let mut own = row.reserved.iter().filter(|it| self.state.is_within(demand.member, it.role));
        Some(Cost {
            wastes_scarce: row.free.amounts().has_custom()
                && row.free.amounts().custom().any(|(name, _)| shape.get(name) == 0),
            crowding: demand.constraints.crowding(&row.location),
            rescinds,
            unreserved: !own.any(|it| !shape.least(&it.idle).is_empty()),
            placement: placement_cost(row, shape, self.policy()) - self.image_bonus(row),
            agent,
        })
    }

    /// Finds a good agent for the task among those of `scope` and those in `also`. Returns `None`
    /// only if the task fits on none of them.
    ///
    /// `also` lists a few agents on which the demand's role has a reservation, or that have its
    /// image. They are compared even if the sample would miss them.
    pub fn among(
        &self,
        scope: Scope,
        also: &[AgentKey],
        shortlist: &mut Shortlist,
    ) -> Option<Candidate> {
        if let Some(candidate) = self.take_shortlisted(shortlist) {
            return Some(candidate);
        }
        let sources = self.sources(scope);
        let had_domains = !shortlist.is_empty();
        let search = |shortlist: &mut Shortlist| {
            let without = (!self.shape().scarce)
                .then(|| self.among_those(scope, &sources, also, false, shortlist));
            let candidate = without.unwrap_or_else(|| self.sample(also.iter().copied()));
            candidate.or_else(|| self.among_those(scope, &sources, &[], true, shortlist))
        };
        search(shortlist).or_else(|| {
            // A domain that was dropped from the list may have space again.
            shortlist.domains = Default::default();
            had_domains.then(|| search(shortlist)).flatten()
        })
    }

    /// Searches the agents that have scarce resources, or those that have none.
    fn among_those(
        &self,
        scope: Scope,
        sources: &[Source],
        also: &[AgentKey],
        scarce: bool,
        shortlist: &mut Shortlist,
    ) -> Option<Candidate> {
        let spreads = self.demand.constraints.spreads().next().is_some();
        let domains = &mut shortlist.domains[usize::from(scarce)];
        let are_many = self.index.index_of(scope).count() > FEW;
        if !spreads || (domains.is_none() && are_many) {
            let sampled = self.sample_of(sources, also, scarce);
            if let Some(candidate) = sampled.filter(|candidate| candidate.cost.crowding == 0) {
                return Some(candidate);
            }
        }
        // The *counted* attribute is one by which a `spread` or `max_per` constraint counts the
        // demand's tasks, such as `rack`.
        if are_many && let Some(attribute) = self.counted_attribute() {
            if domains.is_none() {
                *domains = self.list_domains(attribute, sources, scarce);
            }
            if let Some(domains) = domains {
                return self.domain_by_domain(attribute, scope, sources, scarce, domains);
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
            [Source::Buckets(buckets)] if are_many && !spreads => {
                shortlist.length = (2 * shortlist.length).clamp(FIRST_SHORTLIST, SHORTLIST);
                self.visit_in_order(buckets, scarce, |agent| weigh(agent) < shortlist.length);
            }
            _ => self.visit(sources, scarce, |agent| {
                weigh(agent);
                true
            }),
        }
        // With a spread, the best agent changes with each task, so the list is kept whole.
        if costs.len() > SHORTLIST && !spreads {
            costs.select_nth_unstable(SHORTLIST);
            costs.truncate(SHORTLIST);
        }
        shortlist.agents = costs.into_iter().map(Reverse).collect();
        self.take_shortlisted(shortlist)
    }

    fn take_shortlisted(&self, shortlist: &mut Shortlist) -> Option<Candidate> {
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
