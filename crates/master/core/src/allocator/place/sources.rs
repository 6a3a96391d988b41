//! Which agents a search looks at: all agents or only the freed ones, and either of those narrowed
//! to the domains that a constraint allows.

use smallvec::SmallVec;

use super::{Candidate, Cost, Search};
use crate::allocator::{AgentIndex, Available, Buckets, FreeIndex};
use crate::settings::PlacementPolicy;
use crate::state::{DemandEntry, State};
use crate::table::{AgentKey, DomainKey};

/// The sample takes this many agents from each bucket, until it has found `SAMPLE` that fit.
const PER_BUCKET: usize = 3;

const SAMPLE: usize = 8;

/// In each bucket, the sample skips at most this many agents that a constraint rules out.
const RULED_OUT: usize = 13;

/// Up to this many agents are searched without narrowing them by domain.
pub(crate) const FEW: usize = 256;

/// The agents that a search must cover.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    All,
    Freed,
}

/// Some of the agents.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Buckets(&'a Buckets),
    /// Those of the listed agents that are in the index.
    List(&'a [AgentKey], &'a FreeIndex),
}

struct Sample {
    best: Option<Cost>,
    /// How many more agents that fit the sample needs.
    lacking: usize,
}

fn from_either_end<I: DoubleEndedIterator>(
    mut items: I,
    from_front: bool,
) -> impl Iterator<Item = I::Item> {
    std::iter::from_fn(move || if from_front { items.next() } else { items.next_back() })
}

impl AgentIndex {
    pub(super) fn index_of(&self, scope: Scope) -> &FreeIndex {
        match scope {
            Scope::All => &self.free_index,
            Scope::Freed => &self.freed.free_index,
        }
    }

    /// Updates the buckets that [`Search::among`] will read.
    pub fn prepare_search(&mut self, state: &State, demand: &DemandEntry, scope: Scope) {
        let agents = state.agents();
        let by_domain = !demand.constraints.is_empty() && self.index_of(scope).count() > FEW;
        if scope == Scope::Freed && self.freed.agents.len() > PER_BUCKET {
            self.freed.free_index.reindex(agents);
        }
        if scope == Scope::All || by_domain {
            self.free_index.reindex(agents);
        }
        if by_domain {
            // Only a domain with more than `FEW` agents gets its own buckets. So skip an attribute
            // that has too many values for its average domain to be that large, such as `hostname`.
            let spread = demand.constraints.spreads().map(|it| &agents.domains[it].values);
            let spread = spread.filter(|values| values.len() <= agents.len() / FEW);
            let within = demand.constraints.narrowest(&agents.domains).into_iter().flatten();
            for &domain in within.chain(spread.flat_map(|values| values.values())) {
                if agents.domains[domain].agents.len() > FEW {
                    self.free_index.index_domain(domain, agents);
                }
            }
        }
    }
}

impl<'a> Search<'a> {
    /// The best of the first few of `agents` that fit.
    pub fn sample(&self, mut agents: impl Iterator<Item = AgentKey>) -> Option<Candidate> {
        let mut sample = self.new_sample();
        agents.all(|agent| self.add_to(&mut sample, agent));
        sample.best.map(|cost| self.take(cost))
    }

    fn new_sample(&self) -> Sample {
        Sample { best: None, lacking: if self.demand.open { 1 } else { SAMPLE } }
    }

    /// Returns whether the sample needs more agents.
    fn add_to(&self, sample: &mut Sample, agent: AgentKey) -> bool {
        if sample.lacking != 0
            && let Some(cost) = self.cost(agent)
        {
            sample.lacking -= 1;
            sample.best = Some(sample.best.map_or(cost, |best| best.min(cost)));
        }
        sample.lacking != 0
    }

    /// The buckets that may have room for the demand, and the agents in each, in the policy's
    /// order.
    fn in_order(
        &self,
        buckets: &Buckets,
        scarce: bool,
    ) -> impl Iterator<Item = impl Iterator<Item = AgentKey>> {
        let shape = self.shape();
        let packs = self.policy() == PlacementPolicy::Pack;
        // Free resources come first, so that no offer is rescinded while other agents are free.
        let [free, rescindable] = [false, true].map(|rescindable| {
            from_either_end(buckets.candidates(shape, scarce, rescindable), packs)
        });
        free.chain(rescindable).map(move |bucket| from_either_end(bucket, packs))
    }

    /// As [`visit`](Self::visit), in the policy's order.
    pub(super) fn visit_in_order(
        &self,
        buckets: &Buckets,
        scarce: bool,
        visit: impl FnMut(AgentKey) -> bool,
    ) {
        self.in_order(buckets, scarce).flatten().filter(|&it| self.has_enough(it)).all(visit);
    }

    /// Calls `visit` for a few agents of each bucket, in the policy's order, until it returns
    /// false.
    fn skim(&self, buckets: &Buckets, scarce: bool, mut visit: impl FnMut(AgentKey) -> bool) {
        let shape = self.shape();
        for mut bucket in self.in_order(buckets, scarce) {
            let mut taken = 0;
            let mut seen = 0;
            while taken < PER_BUCKET
                && seen < PER_BUCKET + RULED_OUT
                && let Some(agent) = bucket.next()
            {
                if !self.fits_beside_hints(agent, shape) {
                    continue;
                }
                seen += 1;
                if self.is_allowed(agent) {
                    taken += 1;
                    if self.has_enough(agent) && !visit(agent) {
                        return;
                    }
                }
            }
        }
    }

    pub(super) fn shape(&self) -> Available {
        Available::of(self.demand.spec.shape.amounts())
    }

    pub(super) fn is_allowed(&self, agent: AgentKey) -> bool {
        let constraints = &self.demand.constraints;
        let row = || self.state.agent(agent);
        (constraints.is_empty() || constraints.first_violated(&row().location, 1).is_none())
            && (self.demand.avoidance.is_none() || !self.demand.avoids(row()))
    }

    /// A quicker, rougher test than `candidate`, for an agent from a bucket.
    fn has_enough(&self, agent: AgentKey) -> bool {
        let available = self.index.free_index.available(agent);
        self.demand.open || available.is_some_and(|available| available.may_have_room(self.shape()))
    }

    fn fits_beside_hints(&self, agent: AgentKey, shape: Available) -> bool {
        let AgentIndex { hints, free_index, .. } = self.index;
        !hints.has_any_on(agent)
            || free_index
                .available(agent)
                .is_some_and(|available| hints.tasks_that_fit(agent, available, shape) != 0)
    }

    pub(super) fn source_of(&self, domain: DomainKey, scope: Scope) -> Source<'a> {
        match self.index.free_index.buckets(domain) {
            Some(buckets) => Source::Buckets(buckets),
            None => Source::List(
                &self.state.agents().domains[domain].agents,
                self.index.index_of(scope),
            ),
        }
    }

    /// Sources that together cover every agent of the scope on which the demand may run.
    pub(super) fn sources(&self, scope: Scope) -> SmallVec<[Source<'a>; 4]> {
        let state = self.state;
        let free_index = self.index.index_of(scope);
        let size = |set: &[DomainKey]| -> usize {
            set.iter().map(|&domain| state.agents().domains[domain].agents.len()).sum()
        };
        let within = (free_index.count() > FEW)
            .then(|| self.demand.constraints.narrowest(&state.agents().domains));
        match within.flatten().filter(|set| scope == Scope::All || size(set) < free_index.count()) {
            Some(set) => set.iter().map(|&domain| self.source_of(domain, scope)).collect(),
            None if scope == Scope::Freed && self.index.freed.agents.len() <= PER_BUCKET => {
                [Source::List(&self.index.freed.agents, free_index)].into_iter().collect()
            }
            None => [Source::Buckets(free_index.all())].into_iter().collect(),
        }
    }

    /// Calls `visit` for each agent of the sources that may have room for the demand, until it
    /// returns false.
    pub(super) fn visit(
        &self,
        sources: &[Source],
        scarce: bool,
        mut visit: impl FnMut(AgentKey) -> bool,
    ) {
        let shape = self.shape();
        sources.iter().all(|source| match *source {
            Source::Buckets(buckets) => {
                let free_index =
                    [false, true].map(|rescindable| buckets.candidates(shape, scarce, rescindable));
                let agents = free_index.into_iter().flatten().flatten();
                agents.filter(|&it| self.has_enough(it)).all(&mut visit)
            }
            Source::List(agents, free_index) => {
                let may_have_room = |it: Available| it.scarce == scarce && it.may_have_room(shape);
                agents
                    .iter()
                    .filter(|&&it| free_index.available(it).is_some_and(may_have_room))
                    .all(|&it| visit(it))
            }
        });
    }

    /// The best of a few agents of the sources: the fullest that fit, or the emptiest.
    pub(super) fn sample_of(
        &self,
        sources: &[Source],
        also: &[AgentKey],
        scarce: bool,
    ) -> Option<Candidate> {
        let mut sample = self.new_sample();
        also.iter().all(|&agent| self.add_to(&mut sample, agent));
        if let [Source::Buckets(buckets)] = sources {
            self.skim(buckets, scarce, |agent| self.add_to(&mut sample, agent));
            return sample.best.map(|cost| self.take(cost));
        }
        let packs = self.policy() == PlacementPolicy::Pack;
        let mut agents = SmallVec::<[(u128, AgentKey); FEW]>::new();
        let mut add = |agent: AgentKey| {
            if let Some(available) = self.index.free_index.available(agent) {
                let order = available.order(agent);
                let order = if packs { order } else { (u128::MAX >> 1) - order };
                agents.push((u128::from(available.rescindable) << 127 | order, agent));
            }
            true
        };
        for source in sources {
            match source {
                Source::List(..) => self.visit(&[*source], scarce, &mut add),
                Source::Buckets(buckets) => self.skim(buckets, scarce, &mut add),
            }
        }
        if agents.len() > SAMPLE {
            agents.select_nth_unstable_by_key(SAMPLE, |it| it.0);
        } else {
            agents.sort_unstable_by_key(|it| it.0);
        }
        agents.iter().all(|it| self.add_to(&mut sample, it.1));
        sample.best.map(|cost| self.take(cost))
    }
}
