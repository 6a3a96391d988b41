//! Numbers each change to an agent, so that a watcher can ask what has changed since it last read.

use std::collections::VecDeque;

use allot_model::AgentId;

use super::{Agent, Agents};
use crate::table::AgentKey;

/// A watcher that has missed more removals than this starts again.
const REMOVALS_KEPT: usize = 10_000;

#[derive(Default)]
pub(crate) struct AgentLog {
    pub latest: u64,
    /// Sorted by number. An entry is out of date once its agent has changed again, or is gone.
    log: Vec<(u64, AgentKey)>,
    pub removed: VecDeque<(u64, AgentId)>,
    pub forgotten_up_to: u64,
}

impl Agents {
    pub fn note_change(&mut self, agent: AgentKey) {
        self.changes.latest += 1;
        self.rows[agent].change = self.changes.latest;
        let log = &mut self.changes.log;
        log.pop_if(|last| last.1 == agent);
        log.push((self.changes.latest, agent));
        if log.len() > 2 * self.rows.len() + 16 {
            log.retain(|&(number, key)| self.rows.get(key).is_some_and(|it| it.change == number));
        }
    }

    /// Each agent that has changed since `seen`, once, with the number of its latest change.
    pub fn changed_after(&self, seen: u64) -> impl Iterator<Item = (u64, AgentKey)> {
        let log = &self.changes.log;
        let later = log[log.partition_point(|&(number, _)| number <= seen)..].iter().copied();
        later.filter(|&(number, key)| self.rows.get(key).is_some_and(|it| it.change == number))
    }

    pub(super) fn note_removal(&mut self, agent: &Agent) {
        let changes = &mut self.changes;
        changes.latest += 1;
        changes.removed.push_back((changes.latest, agent.info.id.clone()));
        if changes.removed.len() > REMOVALS_KEPT
            && let Some((number, _)) = changes.removed.pop_front()
        {
            changes.forgotten_up_to = number;
        }
    }
}
