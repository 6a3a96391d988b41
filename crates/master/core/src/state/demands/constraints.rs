//! A demand's constraints, compiled against the attribute index, and the count of its tasks in each
//! domain for `max_per` and `spread`.
//!
//! Tasks on offer count as well as live tasks, so the constraints hold among tasks that are placed
//! in one pass. The counts come from stored tasks, so they also hold across a restart.

use std::collections::BTreeSet;

use allot_model::{Constraint, DemandKey, Rule};
use foldhash::HashMap;

use crate::state::{AttributeIndex, Location, State};
use crate::table::{AgentKey, DemandId, DomainKey, FrameworkKey};

enum Test {
    Within(Vec<DomainKey>),
    Outside(DomainKey),
    AtMost(u64),
    Spread,
}

/// The number of tasks in each domain that has any.
pub(crate) type Placed = HashMap<DomainKey, u64>;

#[derive(Default)]
pub(crate) struct Constraints {
    /// The attribute and the test of each constraint, in the demand's order.
    tests: Vec<(DomainKey, Test)>,
    /// The attributes by which tasks are counted, each once.
    counted: Vec<DomainKey>,
    pub placed: Placed,
}

impl Constraints {
    pub fn new(constraints: &[Constraint], domains: &mut AttributeIndex) -> Self {
        let mut this = Self::default();
        for constraint in constraints {
            let attribute = domains.name(None, constraint.attribute());
            let mut domain = |value: &String| domains.name(Some(attribute), value);
            let test = match constraint.rule() {
                Rule::Equals(value) => Test::Within(vec![domain(value)]),
                Rule::OneOf(values) => Test::Within(values.iter().map(domain).collect()),
                Rule::Differs(value) => Test::Outside(domain(value)),
                Rule::Exists => Test::Outside(domains.name(None, constraint.attribute())),
                Rule::MaxPer(most) => Test::AtMost(most.get().into()),
                Rule::Spread => Test::Spread,
                rule => unreachable!("{rule:?} is a rule that the core does not implement"),
            };
            this.tests.push((attribute, test));
            if constraint.counts_tasks() && !this.counted.contains(&attribute) {
                this.counted.push(attribute);
            }
        }
        this
    }

    /// Each domain as often as it was named in the index, and so must be released.
    pub fn named(&self) -> impl Iterator<Item = DomainKey> {
        self.tests.iter().flat_map(|(attribute, test)| {
            let values = match test {
                Test::Within(domains) => &domains[..],
                Test::Outside(domain) => std::slice::from_ref(domain),
                Test::AtMost(_) | Test::Spread => &[],
            };
            values.iter().chain([attribute]).copied()
        })
    }

    pub fn is_empty(&self) -> bool {
        self.tests.is_empty()
    }

    pub fn tasks_at(&self, domain: DomainKey) -> u64 {
        self.placed.get(&domain).copied().unwrap_or(0)
    }

    #[inline]
    fn violates(&self, (attribute, test): &(DomainKey, Test), at: &Location, more: u64) -> bool {
        match test {
            Test::Within(domains) => !domains.contains(&at.domain(*attribute)),
            Test::Outside(domain) => *domain == at.domain(*attribute),
            Test::AtMost(most) => self.tasks_at(at.domain(*attribute)) + more > *most,
            Test::Spread => false,
        }
    }

    /// The index of the first constraint that `more` tasks at this location would violate.
    #[inline]
    pub fn first_violated(&self, location: &Location, more: u64) -> Option<usize> {
        self.tests.iter().position(|test| self.violates(test, location, more))
    }

    /// The index of each such constraint.
    pub fn violated(&self, location: &Location, more: u64) -> impl Iterator<Item = usize> {
        (0..self.tests.len()).filter(move |&at| self.violates(&self.tests[at], location, more))
    }

    /// The smallest set of domains, by number of agents, that a constraint confines its tasks to.
    pub fn narrowest(&self, domains: &AttributeIndex) -> Option<&[DomainKey]> {
        let sets = self.tests.iter().filter_map(|(_, test)| match test {
            Test::Within(set) => Some(&set[..]),
            _ => None,
        });
        sets.min_by_key(|set| set.iter().map(|&it| domains[it].agents.len()).sum::<usize>())
    }

    /// The attributes that it spreads over.
    pub fn spreads(&self) -> impl Iterator<Item = DomainKey> {
        self.tests.iter().filter(|(_, test)| matches!(test, Test::Spread)).map(|it| it.0)
    }

    /// The attributes of its `max_per` constraints, each with its maximum.
    pub fn caps(&self) -> impl Iterator<Item = (DomainKey, u64)> {
        self.tests.iter().filter_map(|(attribute, test)| match test {
            Test::AtMost(most) => Some((*attribute, *most)),
            _ => None,
        })
    }

    /// How many of its tasks share a domain with the location. The first spread weighs the most.
    pub fn crowding(&self, location: &Location) -> u64 {
        let counts = self.spreads().map(|attribute| self.tasks_at(location.domain(attribute)));
        counts.fold(0, |sum: u64, count| sum.saturating_mul(1 << 20).saturating_add(count))
    }
}

fn count(placed: &mut Placed, counted: &[DomainKey], location: &Location, tasks: u64, added: bool) {
    for domain in counted.iter().map(|&attribute| location.domain(attribute)) {
        let count = placed.entry(domain).or_default();
        *count = if added { *count + tasks } else { *count - tasks };
        if *count == 0 {
            placed.remove(&domain);
        }
    }
}

impl State {
    pub(in crate::state) fn count_placed_from_scratch(&self, key: DemandId) -> Placed {
        let demand = &self.demands.rows[key];
        let mut placed = Placed::default();
        if demand.constraints.counted.is_empty() {
            return placed;
        }
        let framework = &self.frameworks.rows[demand.framework];
        let tasks = framework.tasks.iter().map(|id| &self.tasks.rows[id]);
        let tasks = tasks.filter(|task| task.record.demand.as_ref() == Some(&demand.spec.key));
        let offers = framework.offers.iter().map(|number| &self.offers.rows[number]);
        let slots = offers.filter_map(|offer| Some((offer.agent, *offer.slots.get(&key)?)));
        let volumes = self.group_agents(demand).into_iter().map(|agent| (agent, 1));
        let tasks = tasks.filter_map(|task| Some((task.agent?, 1)));
        for (agent, tasks) in tasks.chain(slots).chain(volumes) {
            count(
                &mut placed,
                &demand.constraints.counted,
                &self.agents.rows[agent].location,
                tasks,
                true,
            );
        }
        placed
    }

    pub(in crate::state) fn recount_placed(&mut self, demand: DemandId) {
        self.demands.rows[demand].constraints.placed = self.count_placed_from_scratch(demand);
    }

    pub(in crate::state) fn count_placed(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        tasks: u64,
        added: bool,
    ) {
        let row = &mut self.demands.rows[demand];
        let location = &self.agents.rows[agent].location;
        let constraints = &mut row.constraints;
        // If a rack was at its cap, one task fewer lets a task onto any agent in the rack. That can
        // also happen below the cap, if it takes several tasks to get past a filter.
        let opens_others = |(attribute, most)| {
            let domain = location.domain(attribute);
            self.agents.domains[domain].agents.len() != 1
                && (constraints.tasks_at(domain) >= most
                    || !self.frameworks.rows[row.framework].offer_filters.is_empty())
        };
        let is_eased = !added && constraints.caps().any(opens_others);
        count(&mut constraints.placed, &constraints.counted, location, tasks, added);
        if is_eased {
            self.retry_demand(demand);
        }
    }

    /// Counts a task that was launched under `key`, when it starts or ends.
    pub(in crate::state) fn count_task(
        &mut self,
        framework: FrameworkKey,
        key: Option<&DemandKey>,
        agent: AgentKey,
        added: bool,
    ) {
        let Some(key) = key else { return };
        let row = &mut self.frameworks.rows[framework];
        if let Some(history) = row.failures.get_mut(key) {
            history.count_live(agent, added);
        }
        if let Some(&demand) = row.demands.get(key) {
            self.count_placed(demand, agent, 1, added);
        }
    }

    /// Counts again after the agent's attributes have changed.
    pub(in crate::state) fn recount_tasks_on(&mut self, agent: AgentKey) {
        let tasks = self.agents.rows[agent].live_tasks().map(|id| &self.tasks.rows[id]);
        let demands = tasks.filter_map(|task| {
            self.frameworks.rows[task.framework?].demands.get(task.record.demand.as_ref()?).copied()
        });
        for demand in demands.collect::<BTreeSet<_>>() {
            self.recount_placed(demand);
            self.retry_demand(demand);
        }
    }
}
