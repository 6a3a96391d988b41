//! Where a demand's tasks are, for the constraints that count them.
//!
//! Slots on offer count as well as live tasks, so the constraints hold among tasks placed in one
//! pass. The counts come from stored tasks, so they hold across a restart.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::agent::AgentInfo;
use allot_model::{Constraint, DemandKey, Rule};

use super::Want;
use crate::Core;
use crate::table::{AgentKey, FrameworkKey, WantKey};

/// By attribute, then by its value. An agent that lacks the attribute has the empty value.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Placed(BTreeMap<String, BTreeMap<String, u64>>);

impl Placed {
    fn beside(&self, constraint: &Constraint, agent: &AgentInfo) -> u64 {
        let value = || agent.attribute(constraint.attribute()).unwrap_or_default();
        self.0
            .get(constraint.attribute())
            .and_then(|counts| counts.get(value()))
            .copied()
            .unwrap_or(0)
    }

    fn count(&mut self, agent: &AgentInfo, tasks: u64, added: bool) {
        for (attribute, counts) in &mut self.0 {
            let value = agent.attribute(attribute).unwrap_or_default();
            let old = counts.remove(value).unwrap_or(0);
            let new = if added { old + tasks } else { old - tasks };
            counts.extend((new != 0).then(|| (value.to_string(), new)));
        }
    }
}

impl Want {
    /// The index of the first constraint that `more` tasks on the agent would break.
    pub fn broken_constraint(&self, agent: &AgentInfo, more: u64) -> Option<usize> {
        self.demand.constraints.iter().position(|constraint| {
            let tasks = self.placed.beside(constraint, agent) + more;
            !constraint.allows(agent.attribute(constraint.attribute()), tasks)
        })
    }

    pub fn spreads(&self) -> impl Iterator<Item = &Constraint> {
        self.demand.constraints.iter().filter(|constraint| *constraint.rule() == Rule::Spread)
    }

    /// How many of its tasks the agent shares a value with, the first spread weighing the most.
    pub fn crowding(&self, agent: &AgentInfo) -> u64 {
        let counts = self.spreads().map(|constraint| self.placed.beside(constraint, agent));
        counts.fold(0, |sum: u64, count| sum.saturating_mul(1 << 20).saturating_add(count))
    }
}

impl Core {
    pub(crate) fn placed_afresh(&self, key: WantKey) -> Placed {
        let want = &self.wants.rows[key];
        let counting =
            want.demand.constraints.iter().filter(|constraint| constraint.counts_tasks());
        let mut placed =
            Placed(counting.map(|it| (it.attribute().to_string(), BTreeMap::new())).collect());
        if placed.0.is_empty() {
            return placed;
        }
        let framework = &self.frameworks.rows[want.framework];
        let tasks = framework.tasks.iter().map(|id| &self.tasks.rows[id]);
        let tasks = tasks.filter(|task| task.record.demand.as_ref() == Some(&want.demand.key));
        let offers = framework.offers.iter().map(|number| &self.offers.rows[number]);
        let slots = offers.filter_map(|offer| Some((offer.agent, *offer.slots.get(&key)?)));
        for (agent, count) in tasks.filter_map(|task| Some((task.agent?, 1))).chain(slots) {
            placed.count(&self.agents.rows[agent].info, count, true);
        }
        placed
    }

    pub(super) fn recount_placed(&mut self, want: WantKey) {
        self.wants.rows[want].placed = self.placed_afresh(want);
    }

    pub(super) fn count_placed(&mut self, want: WantKey, agent: AgentKey, tasks: u64, added: bool) {
        let row = &mut self.wants.rows[want];
        row.placed.count(&self.agents.rows[agent].info, tasks, added);
        // One fewer in a rack lets one more onto any agent there.
        let is_cap = |it: &Constraint| matches!(it.rule(), Rule::MaxPer(_));
        if !added && row.demand.constraints.iter().any(is_cap) {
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
        if let Some(&want) = key.and_then(|key| self.frameworks.rows[framework].demands.get(key)) {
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
