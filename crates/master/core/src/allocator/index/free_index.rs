//! The free index: agents in buckets by how much they have available.
//!
//! A change only marks the agent, and it moves to its new bucket when a search needs the index. On
//! a busy cluster most changes undo each other before that.

use std::collections::BTreeSet;

use allot_model::Quantities;

use crate::state::{Agent, Agents};
use crate::table::{AgentKey, Column, DomainKey, RowKey};

/// What the index knows of an agent's resources, or of a shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Available {
    pub cpus: u64,
    pub mem: u64,
    /// Whether there are custom resources, such as GPUs.
    pub scarce: bool,
    /// Whether some of it is in offers whose hold is over.
    pub rescindable: bool,
}

/// Agents share a bucket if their cpus, and their memory, are within a factor of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BucketKey {
    scarce: bool,
    rescindable: bool,
    cpus: u8,
    mem: u8,
}

/// A bucket, and the cpus by which the agent is sorted in it.
pub(crate) type Position = (BucketKey, u64);

impl Available {
    pub fn of(amounts: &Quantities) -> Self {
        Self {
            cpus: amounts.cpu_millis(),
            mem: amounts.mem_bytes(),
            scarce: amounts.has_custom(),
            rescindable: false,
        }
    }

    /// `None` if the agent has nothing to offer.
    pub fn on(agent: &Agent) -> Option<Self> {
        let mut amounts = agent.free.amounts().clone();
        amounts += &agent.rescindable;
        agent
            .has_available()
            .then(|| Self { rescindable: !agent.rescindable.is_empty(), ..Self::of(&amounts) })
    }

    pub fn position(self) -> Position {
        let magnitude = |amount: u64| (u64::BITS - amount.leading_zeros()) as u8;
        let (cpus, mem) = (magnitude(self.cpus), magnitude(self.mem));
        (BucketKey { scarce: self.scarce, rescindable: self.rescindable, cpus, mem }, self.cpus)
    }

    /// One number that sorts agents as the buckets do, ignoring `rescindable`. Its top bit is
    /// clear.
    pub fn order(self, agent: AgentKey) -> u128 {
        let BucketKey { scarce, cpus, mem, .. } = self.position().0;
        let key = u32::from_be_bytes([0, scarce.into(), cpus, mem]);
        u128::from(key) << 96 | entry(self.cpus, agent)
    }

    pub fn may_have_room(self, shape: Self) -> bool {
        self.cpus >= shape.cpus && self.mem >= shape.mem && self.scarce >= shape.scarce
    }
}

/// In order of cpus. Each entry is one number, which is quicker to compare than a pair.
type Bucket = BTreeSet<u128>;

fn entry(cpus: u64, agent: AgentKey) -> u128 {
    u128::from(cpus) << 32 | agent.row() as u128
}

fn agent_of(entry: u128) -> AgentKey {
    AgentKey::from_row(entry as u32 as usize)
}

/// The buckets of all agents, or of the agents in one domain.
#[derive(Default)]
pub(crate) struct Buckets {
    /// Sorted by key. No bucket is empty.
    buckets: Vec<(BucketKey, Bucket)>,
    emptied: Vec<Bucket>,
}

impl Buckets {
    fn shift(&mut self, agent: AgentKey, from: Option<Position>, to: Option<Position>) {
        if let Some((key, cpus)) = to {
            let at = self.buckets.partition_point(|it| it.0 < key);
            if self.buckets.get(at).is_none_or(|it| it.0 != key) {
                self.buckets.insert(at, (key, self.emptied.pop().unwrap_or_default()));
            }
            self.buckets[at].1.insert(entry(cpus, agent));
        }
        if let Some((key, cpus)) = from {
            let at = self.buckets.partition_point(|it| it.0 < key);
            if let Some((_, bucket)) = self.buckets.get_mut(at).filter(|it| it.0 == key)
                && bucket.remove(&entry(cpus, agent))
                && bucket.is_empty()
            {
                self.emptied.push(self.buckets.remove(at).1);
            }
        }
    }

    /// The agents that may hold `shape`, bucket by bucket from the fewest cpus up. It covers only
    /// the buckets with these values of `scarce` and `rescindable`.
    pub fn candidates(
        &self,
        shape: Available,
        scarce: bool,
        rescindable: bool,
    ) -> impl DoubleEndedIterator<Item = impl DoubleEndedIterator<Item = AgentKey>> {
        let least = BucketKey { scarce, rescindable, ..shape.position().0 };
        let larger = &self.buckets[self.buckets.partition_point(|it| it.0 < least)..];
        let count = larger.partition_point(|it| {
            (it.0.scarce, it.0.rescindable) == (scarce, rescindable) && scarce >= shape.scarce
        });
        larger[..count].iter().filter(move |it| it.0.mem >= least.mem).map(move |(_, bucket)| {
            bucket.range(entry(shape.cpus, AgentKey::from_row(0))..).map(|&it| agent_of(it))
        })
    }

    fn contents(&self) -> impl Iterator<Item = (Position, AgentKey)> {
        let buckets = self.buckets.iter();
        buckets.flat_map(|(key, bucket)| {
            bucket.iter().map(|&it| ((*key, (it >> 32) as u64), agent_of(it)))
        })
    }
}

#[derive(Default)]
struct Slot {
    available: Option<Available>,
    /// Where the agent is in the buckets now.
    indexed: Option<Position>,
    is_marked: bool,
}

#[derive(Default)]
pub(crate) struct FreeIndex {
    slots: Column<Slot>,
    marked: Vec<AgentKey>,
    count: usize,
    all: Buckets,
    /// Separate buckets for each large domain that has been searched, sorted by domain.
    by_domain: Vec<(DomainKey, Buckets)>,
}

impl FreeIndex {
    pub fn has(&self, agent: AgentKey) -> bool {
        self.slots[agent].available.is_some()
    }

    pub fn available(&self, agent: AgentKey) -> Option<Available> {
        self.slots[agent].available
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// `None` takes the agent out.
    pub fn put(&mut self, agent: AgentKey, available: Option<Available>) {
        let old = std::mem::replace(&mut self.slots[agent].available, available);
        self.count = self.count + usize::from(available.is_some()) - usize::from(old.is_some());
        if old != available && !std::mem::replace(&mut self.slots[agent].is_marked, true) {
            self.marked.push(agent);
        }
    }

    /// Takes an agent out of the buckets of all domains, because its attributes have changed or it
    /// is gone. If it still has something available, the next `reindex` adds it again.
    pub fn unindex(&mut self, agent: AgentKey) {
        let slot = &mut self.slots[agent];
        let from = slot.indexed.take();
        if !std::mem::replace(&mut slot.is_marked, true) {
            self.marked.push(agent);
        }
        self.all.shift(agent, from, None);
        self.by_domain.iter_mut().for_each(|(_, buckets)| buckets.shift(agent, from, None));
    }

    /// Moves each marked agent to its bucket. This is due before a search.
    pub fn reindex(&mut self, agents: &Agents) {
        for agent in self.marked.drain(..) {
            let slot = &mut self.slots[agent];
            let to = slot.available.map(Available::position);
            let from = std::mem::replace(&mut slot.indexed, to);
            slot.is_marked = false;
            if from == to {
                continue;
            }
            self.all.shift(agent, from, to);
            if !self.by_domain.is_empty() {
                for domain in agents.rows[agent].location.domains() {
                    if let Ok(at) = self.by_domain.binary_search_by_key(&domain, |it| it.0) {
                        self.by_domain[at].1.shift(agent, from, to);
                    }
                }
            }
        }
    }

    /// Keeps separate buckets for the domain from now on.
    pub fn index_domain(&mut self, domain: DomainKey, agents: &Agents) {
        if let Err(at) = self.by_domain.binary_search_by_key(&domain, |it| it.0) {
            let mut buckets = Buckets::default();
            for &agent in &agents.domains[domain].agents {
                buckets.shift(agent, None, self.slots[agent].indexed);
            }
            self.by_domain.insert(at, (domain, buckets));
        }
    }

    pub fn all(&self) -> &Buckets {
        debug_assert!(self.marked.is_empty());
        &self.all
    }

    pub fn buckets(&self, domain: DomainKey) -> Option<&Buckets> {
        debug_assert!(self.marked.is_empty());
        self.by_domain.binary_search_by_key(&domain, |it| it.0).ok().map(|at| &self.by_domain[at].1)
    }

    /// Whether the buckets agree with the slots, and every unmarked agent is in its right bucket.
    pub fn is_consistent(&self, agents: &Agents) -> bool {
        let keys = || agents.rows.iter().map(|(key, _)| key);
        let holds_just = |buckets: &Buckets, domain: Option<DomainKey>| {
            let is_there = |it: &AgentKey| {
                domain
                    .is_none_or(|domain| agents.rows[*it].location.domains().any(|at| at == domain))
            };
            let indexed =
                keys().filter(is_there).filter_map(|it| Some((self.slots[it].indexed?, it)));
            buckets.contents().eq(indexed.collect::<BTreeSet<_>>())
        };
        let slots = || keys().map(|agent| &self.slots[agent]);
        slots()
            .all(|slot| slot.is_marked || slot.indexed == slot.available.map(Available::position))
            && slots().filter(|slot| slot.is_marked).count()
                == self.marked.iter().filter(|&&it| agents.rows.get(it).is_some()).count()
            && keys().filter(|&it| self.has(it)).count() == self.count
            && holds_just(&self.all, None)
            && self.by_domain.iter().all(|(domain, buckets)| holds_just(buckets, Some(*domain)))
    }
}
