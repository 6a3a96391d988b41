//! An index of agents by what they have to offer, so that a search skips those that have too
//! little.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::Quantities;

use crate::table::{AgentKey, Column, RowKey};

/// Agents whose cpus and memory are each within a factor of two share a shelf.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Label {
    /// Whether they have custom resources, such as GPUs.
    scarce: bool,
    cpus: u32,
    mem: u32,
}

fn magnitude(amount: u64) -> u32 {
    u64::BITS - amount.leading_zeros()
}

fn label(amounts: &Quantities) -> Label {
    Label {
        scarce: amounts.custom().next().is_some(),
        cpus: magnitude(amounts.cpu_millis()),
        mem: magnitude(amounts.mem_bytes()),
    }
}

#[derive(Default)]
pub(crate) struct Shelves {
    /// Each in order of cpus. None is empty.
    shelves: BTreeMap<Label, BTreeSet<(u64, AgentKey)>>,
    places: Column<Option<(Label, u64)>>,
}

impl Shelves {
    pub fn has(&self, agent: AgentKey) -> bool {
        self.places[agent].is_some()
    }

    /// Files the agent under `stock`, or with `None` takes it out.
    pub fn put(&mut self, agent: AgentKey, stock: Option<&Quantities>) {
        self.place(agent, stock.map(|stock| (label(stock), stock.cpu_millis())));
    }

    /// Files the agent as `other` has it.
    pub fn copy(&mut self, agent: AgentKey, other: &Self) {
        self.place(agent, other.places[agent]);
    }

    fn place(&mut self, agent: AgentKey, place: Option<(Label, u64)>) {
        let old = std::mem::replace(&mut self.places[agent], place);
        if old == place {
            return;
        }
        if let Some((label, cpus)) = place {
            self.shelves.entry(label).or_default().insert((cpus, agent));
        }
        if let Some((label, cpus)) = old
            && self
                .shelves
                .get_mut(&label)
                .is_some_and(|s| s.remove(&(cpus, agent)) && s.is_empty())
        {
            self.shelves.remove(&label);
        }
    }

    pub fn clear(&mut self) {
        for (_, agent) in std::mem::take(&mut self.shelves).into_values().flatten() {
            self.places[agent] = None;
        }
    }

    /// False only if no agent has both these cpus and this memory.
    pub fn may_hold(&self, cpus: u64, mem: u64) -> bool {
        self.shelves.iter().any(|(label, shelf)| {
            label.mem >= magnitude(mem) && shelf.last().is_some_and(|&(most, _)| most >= cpus)
        })
    }

    /// Shelf by shelf and from the fewest cpus up, the agents that may hold `shape`, among those
    /// that have scarce resources or among those that have none.
    pub fn candidates(
        &self,
        shape: &Quantities,
        scarce: bool,
    ) -> impl DoubleEndedIterator<Item = impl DoubleEndedIterator<Item = AgentKey>> {
        let (least, cpus) = (label(shape), shape.cpu_millis());
        let range = Label { scarce, ..least }..=Label { scarce, cpus: u32::MAX, mem: u32::MAX };
        (self.shelves.range(range))
            .filter(move |(label, _)| label.mem >= least.mem && (scarce || !least.scarce))
            .map(move |(_, shelf)| {
                shelf.range((cpus, AgentKey::from_row(0))..).map(|&(_, agent)| agent)
            })
    }
}
