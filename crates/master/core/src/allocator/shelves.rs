//! An index of agents by what they have to offer, so that a search skips those that have too
//! little.
//!
//! A change only leaves a mark, and agents are filed when a search needs them. Most changes on a
//! busy cluster undo each other before that.

use std::collections::BTreeSet;

use allot_model::Quantities;

use crate::agents::Agents;
use crate::table::{AgentKey, Column, RowKey, SiteKey};

/// What the index knows of an agent's resources, or of a shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stock {
    pub cpus: u64,
    pub mem: u64,
    /// Whether there are custom resources, such as GPUs.
    pub scarce: bool,
    /// Whether some of it is in offers whose hold is over.
    pub ripe: bool,
}

/// Agents whose cpus and memory are each within a factor of two share a shelf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Label {
    scarce: bool,
    ripe: bool,
    cpus: u8,
    mem: u8,
}

/// A shelf, and the place on it.
pub(crate) type Place = (Label, u64);

impl Stock {
    pub fn of(amounts: &Quantities) -> Self {
        let (cpus, mem) = (amounts.cpu_millis(), amounts.mem_bytes());
        Self { cpus, mem, scarce: amounts.has_custom(), ripe: false }
    }

    pub fn place(self) -> Place {
        let magnitude = |amount: u64| (u64::BITS - amount.leading_zeros()) as u8;
        let (cpus, mem) = (magnitude(self.cpus), magnitude(self.mem));
        (Label { scarce: self.scarce, ripe: self.ripe, cpus, mem }, self.cpus)
    }

    /// One number that sorts agents as an aisle does, ripe or not. Its highest bit is clear.
    pub fn order(self, agent: AgentKey) -> u128 {
        let Label { scarce, cpus, mem, .. } = self.place().0;
        let label = u32::from_be_bytes([0, scarce.into(), cpus, mem]);
        u128::from(label) << 96 | entry(self.cpus, agent)
    }

    pub fn may_hold(self, shape: Self) -> bool {
        self.cpus >= shape.cpus && self.mem >= shape.mem && self.scarce >= shape.scarce
    }
}

/// In order of cpus. Each entry is one number, which is quicker to compare than a pair.
type Shelf = BTreeSet<u128>;

fn entry(cpus: u64, agent: AgentKey) -> u128 {
    u128::from(cpus) << 32 | agent.row() as u128
}

fn agent_of(entry: u128) -> AgentKey {
    AgentKey::from_row(entry as u32 as usize)
}

/// The shelves of all agents, or of those at one site.
#[derive(Default)]
pub(crate) struct Aisle {
    /// In order. None is empty.
    shelves: Vec<(Label, Shelf)>,
    emptied: Vec<Shelf>,
}

impl Aisle {
    fn shift(&mut self, agent: AgentKey, from: Option<Place>, to: Option<Place>) {
        if let Some((label, cpus)) = to {
            let at = self.shelves.partition_point(|it| it.0 < label);
            if self.shelves.get(at).is_none_or(|it| it.0 != label) {
                self.shelves.insert(at, (label, self.emptied.pop().unwrap_or_default()));
            }
            self.shelves[at].1.insert(entry(cpus, agent));
        }
        if let Some((label, cpus)) = from {
            let at = self.shelves.partition_point(|it| it.0 < label);
            self.shelves[at].1.remove(&entry(cpus, agent));
            if self.shelves[at].1.is_empty() {
                self.emptied.push(self.shelves.remove(at).1);
            }
        }
    }

    /// Shelf by shelf and from the fewest cpus up, the agents that may hold `shape`, among those
    /// that have scarce resources or among those that have none, and likewise for ripe offers.
    pub fn candidates(
        &self,
        shape: Stock,
        scarce: bool,
        ripe: bool,
    ) -> impl DoubleEndedIterator<Item = impl DoubleEndedIterator<Item = AgentKey>> {
        let least = Label { scarce, ripe, ..shape.place().0 };
        let larger = &self.shelves[self.shelves.partition_point(|it| it.0 < least)..];
        let count = larger.partition_point(|it| {
            (it.0.scarce, it.0.ripe) == (scarce, ripe) && scarce >= shape.scarce
        });
        larger[..count].iter().filter(move |it| it.0.mem >= least.mem).map(move |(_, shelf)| {
            shelf.range(entry(shape.cpus, AgentKey::from_row(0))..).map(|&it| agent_of(it))
        })
    }

    fn contents(&self) -> impl Iterator<Item = (Place, AgentKey)> {
        let shelves = self.shelves.iter();
        shelves.flat_map(|(label, shelf)| {
            shelf.iter().map(|&it| ((*label, (it >> 32) as u64), agent_of(it)))
        })
    }
}

#[derive(Default)]
struct Slot {
    stock: Option<Stock>,
    /// Where the agent is in the aisles.
    filed: Option<Place>,
    is_marked: bool,
}

#[derive(Default)]
pub(crate) struct Shelves {
    slots: Column<Slot>,
    marked: Vec<AgentKey>,
    count: usize,
    all: Aisle,
    /// For the large sites that have been searched, in order.
    by_site: Vec<(SiteKey, Aisle)>,
}

impl Shelves {
    pub fn has(&self, agent: AgentKey) -> bool {
        self.slots[agent].stock.is_some()
    }

    pub fn stock(&self, agent: AgentKey) -> Option<Stock> {
        self.slots[agent].stock
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// `None` takes the agent out.
    pub fn put(&mut self, agent: AgentKey, stock: Option<Stock>) {
        let old = std::mem::replace(&mut self.slots[agent].stock, stock);
        self.count = self.count + usize::from(stock.is_some()) - usize::from(old.is_some());
        if old != stock && !std::mem::replace(&mut self.slots[agent].is_marked, true) {
            self.marked.push(agent);
        }
    }

    /// Brings the aisles up to date. It is due before a search, and before an address changes.
    pub fn tidy(&mut self, agents: &Agents) {
        for agent in self.marked.drain(..) {
            let slot = &mut self.slots[agent];
            let (from, to) = (slot.filed, slot.stock.map(Stock::place));
            (slot.filed, slot.is_marked) = (to, false);
            if from == to {
                continue;
            }
            self.all.shift(agent, from, to);
            if !self.by_site.is_empty() {
                for site in agents.rows[agent].address.sites() {
                    if let Ok(at) = self.by_site.binary_search_by_key(&site, |it| it.0) {
                        self.by_site[at].1.shift(agent, from, to);
                    }
                }
            }
        }
    }

    /// Gives the site an aisle of its own, from now on.
    pub fn open_aisle(&mut self, site: SiteKey, agents: &Agents) {
        if let Err(at) = self.by_site.binary_search_by_key(&site, |it| it.0) {
            let mut aisle = Aisle::default();
            for &agent in &agents.sites[site].agents {
                aisle.shift(agent, None, self.slots[agent].filed);
            }
            self.by_site.insert(at, (site, aisle));
        }
    }

    pub fn all(&self) -> &Aisle {
        debug_assert!(self.marked.is_empty());
        &self.all
    }

    pub fn aisle(&self, site: SiteKey) -> Option<&Aisle> {
        debug_assert!(self.marked.is_empty());
        self.by_site.binary_search_by_key(&site, |it| it.0).ok().map(|at| &self.by_site[at].1)
    }

    /// Whether the aisles hold just what was filed, and all that is not marked was filed right.
    pub fn is_sound(&self, agents: &Agents) -> bool {
        let keys = || agents.rows.iter().map(|(key, _)| key);
        let holds_just = |aisle: &Aisle, site: Option<SiteKey>| {
            let is_there = |it: &AgentKey| {
                site.is_none_or(|site| agents.rows[*it].address.sites().any(|at| at == site))
            };
            let filed = keys().filter(is_there).filter_map(|it| Some((self.slots[it].filed?, it)));
            aisle.contents().eq(filed.collect::<BTreeSet<_>>())
        };
        let slots = || keys().map(|agent| &self.slots[agent]);
        slots().all(|slot| slot.is_marked || slot.filed == slot.stock.map(Stock::place))
            && slots().filter(|slot| slot.is_marked).count()
                == self.marked.iter().filter(|&&it| agents.rows.get(it).is_some()).count()
            && keys().filter(|&it| self.has(it)).count() == self.count
            && holds_just(&self.all, None)
            && self.by_site.iter().all(|(site, aisle)| holds_just(aisle, Some(*site)))
    }
}
