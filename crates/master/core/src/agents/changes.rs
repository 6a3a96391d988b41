//! Numbers each change to an agent, for watchers.

use std::collections::{BTreeMap, VecDeque};

use allot_model::AgentId;

use super::{Agent, Agents};
use crate::table::AgentKey;

/// A watcher that has missed more removals than this starts again.
const REMOVALS_KEPT: usize = 10_000;

#[derive(Default)]
pub(crate) struct Changes {
    pub latest: u64,
    /// Each agent once, under its latest change.
    pub agents: BTreeMap<u64, AgentKey>,
    pub removed: VecDeque<(u64, AgentId)>,
    pub forgotten_up_to: u64,
}

impl Agents {
    pub fn note_change(&mut self, agent: AgentKey) {
        self.changes.latest += 1;
        let old = std::mem::replace(&mut self.rows[agent].change, self.changes.latest);
        self.changes.agents.remove(&old);
        self.changes.agents.insert(self.changes.latest, agent);
    }

    pub(super) fn note_removal(&mut self, agent: &Agent) {
        let changes = &mut self.changes;
        changes.agents.remove(&agent.change);
        changes.latest += 1;
        changes.removed.push_back((changes.latest, agent.info.id.clone()));
        if changes.removed.len() > REMOVALS_KEPT
            && let Some((number, _)) = changes.removed.pop_front()
        {
            changes.forgotten_up_to = number;
        }
    }
}
