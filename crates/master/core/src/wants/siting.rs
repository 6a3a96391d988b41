//! A demand's constraints in terms of sites, and where its tasks are for those that count them.
//!
//! Slots on offer count as well as live tasks, so the constraints hold among tasks placed in one
//! pass. The counts come from stored tasks, so they hold across a restart.

use std::collections::BTreeSet;

use allot_model::{Constraint, DemandKey, Rule};
use foldhash::HashMap;

use crate::Core;
use crate::agents::{Address, Sites};
use crate::table::{AgentKey, FrameworkKey, SiteKey, WantKey};

enum Test {
    Within(Vec<SiteKey>),
    Outside(SiteKey),
    AtMost(u64),
    Spread,
}

/// Tasks by site, with no zeros.
pub(crate) type Placed = HashMap<SiteKey, u64>;

#[derive(Default)]
pub(crate) struct Siting {
    /// The attribute and the test of each constraint, in the demand's order.
    tests: Vec<(SiteKey, Test)>,
    /// The attributes by which tasks are counted, each once.
    counted: Vec<SiteKey>,
    pub placed: Placed,
}

impl Siting {
    pub fn new(constraints: &[Constraint], sites: &mut Sites) -> Self {
        let mut this = Self::default();
        for constraint in constraints {
            let attribute = sites.name(None, constraint.attribute());
            let mut site = |value: &String| sites.name(Some(attribute), value);
            let test = match constraint.rule() {
                Rule::Equals(value) => Test::Within(vec![site(value)]),
                Rule::OneOf(values) => Test::Within(values.iter().map(site).collect()),
                Rule::Differs(value) => Test::Outside(site(value)),
                Rule::Exists => Test::Outside(sites.name(None, constraint.attribute())),
                Rule::MaxPer(most) => Test::AtMost(most.get().into()),
                Rule::Spread => Test::Spread,
                rule => unreachable!("{rule:?} is a rule that the core was not taught"),
            };
            this.tests.push((attribute, test));
            if constraint.counts_tasks() && !this.counted.contains(&attribute) {
                this.counted.push(attribute);
            }
        }
        this
    }

    /// Each site as often as it was named, and so is to be released.
    pub fn named(&self) -> impl Iterator<Item = SiteKey> {
        self.tests.iter().flat_map(|(attribute, test)| {
            let values = match test {
                Test::Within(sites) => &sites[..],
                Test::Outside(site) => std::slice::from_ref(site),
                Test::AtMost(_) | Test::Spread => &[],
            };
            values.iter().chain([attribute]).copied()
        })
    }

    pub fn is_free(&self) -> bool {
        self.tests.is_empty()
    }

    pub fn tasks_at(&self, site: SiteKey) -> u64 {
        self.placed.get(&site).copied().unwrap_or(0)
    }

    /// The index of the first constraint that `more` tasks at the address would break.
    #[inline]
    pub fn broken(&self, address: &Address, more: u64) -> Option<usize> {
        self.tests.iter().position(|(attribute, test)| match test {
            Test::Within(sites) => !sites.contains(&address.site(*attribute)),
            Test::Outside(site) => *site == address.site(*attribute),
            Test::AtMost(most) => self.tasks_at(address.site(*attribute)) + more > *most,
            Test::Spread => false,
        })
    }

    /// Of the sets of sites that its tasks must be within, the one with the fewest agents.
    pub fn narrowest(&self, sites: &Sites) -> Option<&[SiteKey]> {
        let sets = self.tests.iter().filter_map(|(_, test)| match test {
            Test::Within(set) => Some(&set[..]),
            _ => None,
        });
        sets.min_by_key(|set| set.iter().map(|&it| sites[it].agents.len()).sum::<usize>())
    }

    /// The attributes that it spreads over.
    pub fn spreads(&self) -> impl Iterator<Item = SiteKey> {
        self.tests.iter().filter(|(_, test)| matches!(test, Test::Spread)).map(|it| it.0)
    }

    /// The attributes that it is capped by, each with the cap.
    pub fn caps(&self) -> impl Iterator<Item = (SiteKey, u64)> {
        self.tests.iter().filter_map(|(attribute, test)| match test {
            Test::AtMost(most) => Some((*attribute, *most)),
            _ => None,
        })
    }

    /// How many of its tasks share a site with the address, the first spread weighing the most.
    pub fn crowding(&self, address: &Address) -> u64 {
        let counts = self.spreads().map(|attribute| self.tasks_at(address.site(attribute)));
        counts.fold(0, |sum: u64, count| sum.saturating_mul(1 << 20).saturating_add(count))
    }
}

fn count(placed: &mut Placed, counted: &[SiteKey], address: &Address, tasks: u64, added: bool) {
    for site in counted.iter().map(|&attribute| address.site(attribute)) {
        let count = placed.entry(site).or_default();
        *count = if added { *count + tasks } else { *count - tasks };
        if *count == 0 {
            placed.remove(&site);
        }
    }
}

impl Core {
    pub(crate) fn placed_afresh(&self, key: WantKey) -> Placed {
        let (want, mut placed) = (&self.wants.rows[key], Placed::default());
        if want.siting.counted.is_empty() {
            return placed;
        }
        let framework = &self.frameworks.rows[want.framework];
        let tasks = framework.tasks.iter().map(|id| &self.tasks.rows[id]);
        let tasks = tasks.filter(|task| task.record.demand.as_ref() == Some(&want.demand.key));
        let offers = framework.offers.iter().map(|number| &self.offers.rows[number]);
        let slots = offers.filter_map(|offer| Some((offer.agent, *offer.slots.get(&key)?)));
        for (agent, tasks) in tasks.filter_map(|task| Some((task.agent?, 1))).chain(slots) {
            count(&mut placed, &want.siting.counted, &self.agents.rows[agent].address, tasks, true);
        }
        placed
    }

    pub(super) fn recount_placed(&mut self, want: WantKey) {
        self.wants.rows[want].siting.placed = self.placed_afresh(want);
    }

    pub(super) fn count_placed(&mut self, want: WantKey, agent: AgentKey, tasks: u64, added: bool) {
        let (row, address) = (&mut self.wants.rows[want], &self.agents.rows[agent].address);
        let siting = &mut row.siting;
        // One fewer in a rack that was at its cap lets one more onto any agent there. So it does
        // below the cap, where getting past a filter takes several.
        let opens_others = |(attribute, most)| {
            let site = address.site(attribute);
            self.agents.sites[site].agents.len() != 1
                && (siting.tasks_at(site) >= most
                    || !self.frameworks.rows[row.framework].standings.is_empty())
        };
        let is_eased = !added && siting.caps().any(opens_others);
        count(&mut siting.placed, &siting.counted, address, tasks, added);
        if is_eased {
            self.search_again(want);
        }
    }

    /// A task that was launched under `key` has begun or ceased to be alive.
    pub(crate) fn count_task(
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
        if let Some(&want) = row.demands.get(key) {
            self.count_placed(want, agent, 1, added);
        }
    }

    /// The agent's attributes have changed under its tasks.
    pub(crate) fn recount_tasks_on(&mut self, agent: AgentKey) {
        let tasks = self.agents.rows[agent].live_tasks().map(|id| &self.tasks.rows[id]);
        let wants = tasks.filter_map(|task| {
            self.frameworks.rows[task.framework?].demands.get(task.record.demand.as_ref()?).copied()
        });
        for want in wants.collect::<BTreeSet<_>>() {
            self.recount_placed(want);
            self.search_again(want);
        }
    }
}
