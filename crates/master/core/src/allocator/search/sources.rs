//! Where a search looks: all agents or the fresh ones, or only those at some sites.

use smallvec::SmallVec;

use super::{Cost, Search, Spot};
use crate::allocator::Allocator;
use crate::allocator::shelves::{Aisle, Shelves, Stock};
use crate::table::{AgentKey, SiteKey, WantKey};
use crate::{Core, PlacementPolicy};

/// The sample takes this many agents from each shelf, until it has found `SAMPLE` that fit.
const PER_SHELF: usize = 3;
const SAMPLE: usize = 8;

/// On each shelf, the sample passes over at most this many that a constraint rules out.
const RULED_OUT: usize = 13;

/// Up to this many agents are looked through with no help from the sites.
pub(crate) const FEW: usize = 256;

/// The agents that a search must cover.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    All,
    Fresh,
}

/// Some of the agents.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Aisle(&'a Aisle),
    /// Those of them that are on the shelves.
    List(&'a [AgentKey], &'a Shelves),
}

struct Sample {
    best: Option<Cost>,
    /// How many more agents that fit it takes.
    lacking: usize,
}

fn from_either_end<I: DoubleEndedIterator>(
    mut items: I,
    from_front: bool,
) -> impl Iterator<Item = I::Item> {
    std::iter::from_fn(move || if from_front { items.next() } else { items.next_back() })
}

impl Core {
    pub(super) fn shelves_of(&self, scope: Scope) -> &Shelves {
        match scope {
            Scope::All => &self.allocator.shelves,
            Scope::Fresh => &self.allocator.fresh.shelves,
        }
    }

    /// Brings up to date what [`Search::among`] will look at.
    pub(in crate::allocator) fn prepare_search(&mut self, want: WantKey, scope: Scope) {
        let (siting, sites) = (&self.wants.rows[want].siting, &self.agents.sites);
        let by_sites = !siting.is_free() && self.shelves_of(scope).count() > FEW;
        let Allocator { shelves, fresh, .. } = &mut self.allocator;
        if scope == Scope::Fresh && fresh.agents.len() > PER_SHELF {
            fresh.shelves.tidy(&self.agents);
        }
        if scope == Scope::All || by_sites {
            shelves.tidy(&self.agents);
        }
        if by_sites {
            // With more values than that, most sites are small.
            let counted = siting.spreads().map(|it| &sites[it].values);
            let counted = counted.filter(|values| values.len() <= self.agents.rows.len() / FEW);
            let within = siting.narrowest(sites).into_iter().flatten();
            for &site in within.chain(counted.flat_map(|values| values.values())) {
                if sites[site].agents.len() > FEW {
                    shelves.open_aisle(site, &self.agents);
                }
            }
        }
    }
}

impl<'a> Search<'a> {
    /// The best of the first few of `agents` that fit.
    pub fn sample(&self, mut agents: impl Iterator<Item = AgentKey>) -> Option<Spot> {
        let mut sample = self.new_sample();
        agents.all(|agent| self.add_to(&mut sample, agent));
        sample.best.map(|cost| self.take(cost))
    }

    fn new_sample(&self) -> Sample {
        Sample { best: None, lacking: if self.want.open { 1 } else { SAMPLE } }
    }

    /// Says whether the sample needs more.
    fn add_to(&self, sample: &mut Sample, agent: AgentKey) -> bool {
        if sample.lacking != 0
            && let Some(cost) = self.cost(agent)
        {
            sample.lacking -= 1;
            sample.best = Some(sample.best.map_or(cost, |best| best.min(cost)));
        }
        sample.lacking != 0
    }

    /// The shelves that may hold the want, and the agents on each, in the policy's order.
    fn in_order(
        &self,
        aisle: &Aisle,
        scarce: bool,
    ) -> impl Iterator<Item = impl Iterator<Item = AgentKey>> {
        let (shape, packs) = (self.shape(), self.policy() == PlacementPolicy::Pack);
        // What is free comes first, or a sample could hold only offers that it would rescind.
        let [free, ripe] =
            [false, true].map(|ripe| from_either_end(aisle.candidates(shape, scarce, ripe), packs));
        free.chain(ripe).map(move |shelf| from_either_end(shelf, packs))
    }

    /// As [`visit`](Self::visit), in the policy's order.
    pub(super) fn visit_in_order(
        &self,
        aisle: &Aisle,
        scarce: bool,
        visit: impl FnMut(AgentKey) -> bool,
    ) {
        self.in_order(aisle, scarce).flatten().filter(|&it| self.has_enough(it)).all(visit);
    }

    /// Shows `visit` a few agents from each shelf, in the policy's order, until it returns false.
    fn skim(&self, aisle: &Aisle, scarce: bool, mut visit: impl FnMut(AgentKey) -> bool) {
        let shape = self.shape();
        for mut shelf in self.in_order(aisle, scarce) {
            let (mut taken, mut seen) = (0, 0);
            while taken < PER_SHELF
                && seen < PER_SHELF + RULED_OUT
                && let Some(agent) = shelf.next()
            {
                if !self.has_unplanned_room(agent, shape) {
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

    pub(super) fn shape(&self) -> Stock {
        Stock::of(self.want.demand.shape.amounts())
    }

    pub(super) fn is_allowed(&self, agent: AgentKey) -> bool {
        let siting = &self.want.siting;
        let row = || &self.core.agents.rows[agent];
        (siting.is_free() || siting.broken(&row().address, 1).is_none())
            && (self.want.avoidance.is_none() || !self.want.avoids(row()))
    }

    /// A test that is quicker than `spot`, for an agent from an aisle.
    fn has_enough(&self, agent: AgentKey) -> bool {
        let stock = self.core.allocator.shelves.stock(agent);
        self.want.open || stock.is_some_and(|stock| stock.may_hold(self.shape()))
    }

    fn has_unplanned_room(&self, agent: AgentKey, shape: Stock) -> bool {
        let Allocator { plans, shelves, .. } = &self.core.allocator;
        !plans.has_any_on(agent)
            || shelves.stock(agent).is_some_and(|stock| plans.room(agent, stock, shape) != 0)
    }

    pub(super) fn source_of(&self, site: SiteKey, scope: Scope) -> Source<'a> {
        match self.core.allocator.shelves.aisle(site) {
            Some(aisle) => Source::Aisle(aisle),
            None => Source::List(&self.core.agents.sites[site].agents, self.core.shelves_of(scope)),
        }
    }

    /// Together they have every agent of the scope that the want may go to.
    pub(super) fn sources(&self, scope: Scope) -> SmallVec<[Source<'a>; 4]> {
        let (core, shelves) = (self.core, self.core.shelves_of(scope));
        let size = |set: &[SiteKey]| -> usize {
            set.iter().map(|&site| core.agents.sites[site].agents.len()).sum()
        };
        let within =
            (shelves.count() > FEW).then(|| self.want.siting.narrowest(&core.agents.sites));
        match within.flatten().filter(|set| scope == Scope::All || size(set) < shelves.count()) {
            Some(set) => set.iter().map(|&site| self.source_of(site, scope)).collect(),
            None if scope == Scope::Fresh && core.allocator.fresh.agents.len() <= PER_SHELF => {
                [Source::List(&core.allocator.fresh.agents, shelves)].into_iter().collect()
            }
            None => [Source::Aisle(shelves.all())].into_iter().collect(),
        }
    }

    /// Shows `visit` the agents of the sources that may hold the want, until it returns false.
    pub(super) fn visit(
        &self,
        sources: &[Source],
        scarce: bool,
        mut visit: impl FnMut(AgentKey) -> bool,
    ) {
        let shape = self.shape();
        sources.iter().all(|source| match *source {
            Source::Aisle(aisle) => {
                let shelves = [false, true].map(|ripe| aisle.candidates(shape, scarce, ripe));
                let agents = shelves.into_iter().flatten().flatten();
                agents.filter(|&it| self.has_enough(it)).all(&mut visit)
            }
            Source::List(agents, shelves) => {
                let may_hold = |it: Stock| it.scarce == scarce && it.may_hold(shape);
                agents
                    .iter()
                    .filter(|&&it| shelves.stock(it).is_some_and(may_hold))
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
    ) -> Option<Spot> {
        let mut sample = self.new_sample();
        also.iter().all(|&agent| self.add_to(&mut sample, agent));
        if let [Source::Aisle(aisle)] = sources {
            self.skim(aisle, scarce, |agent| self.add_to(&mut sample, agent));
            return sample.best.map(|cost| self.take(cost));
        }
        let packs = self.policy() == PlacementPolicy::Pack;
        let mut agents = SmallVec::<[(u128, AgentKey); FEW]>::new();
        let mut add = |agent: AgentKey| {
            if let Some(stock) = self.core.allocator.shelves.stock(agent) {
                let order = stock.order(agent);
                let order = if packs { order } else { (u128::MAX >> 1) - order };
                agents.push((u128::from(stock.ripe) << 127 | order, agent));
            }
            true
        };
        for source in sources {
            match source {
                Source::List(..) => self.visit(&[*source], scarce, &mut add),
                Source::Aisle(aisle) => self.skim(aisle, scarce, &mut add),
            }
        }
        match agents.len() > SAMPLE {
            true => _ = agents.select_nth_unstable_by_key(SAMPLE, |it| it.0),
            false => agents.sort_unstable_by_key(|it| it.0),
        }
        agents.iter().all(|it| self.add_to(&mut sample, it.1));
        sample.best.map(|cost| self.take(cost))
    }
}
