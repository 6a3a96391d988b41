//! What has changed among the agents since a watcher last asked.
//!
//! The core keeps nothing for a watcher. Each agent has the number of its latest change, so a slow
//! reader skips to the present and costs no memory.

use allot_model::Time;

use crate::Core;
use crate::views::{AgentChanges, PAGE_SIZE, WatchCursor};

impl Core {
    pub fn watch_agents(&self, now: Time, cursor: WatchCursor) -> AgentChanges {
        let log = &self.agents.changes;
        let kept = cursor.began.filter(|&began| cursor.seen.max(began) >= log.forgotten_up_to);
        let (seen, began) = kept.map_or((0, log.latest), |began| (cursor.seen, began));
        let mut changed = self.agents.changed_after(seen);
        let page: Vec<_> = changed.by_ref().take(PAGE_SIZE).collect();
        let caught_up = changed.next().is_none();
        let up_to = page.last().filter(|_| !caught_up).map_or(log.latest, |&(number, _)| number);
        let first = log.removed.partition_point(|&(number, _)| number <= seen.max(began));
        let removed = log.removed.range(first..).take_while(|&&(number, _)| number <= up_to);
        AgentChanges {
            reset: kept.is_none(),
            removed: removed.map(|(_, id)| id.clone()).collect(),
            agents: page.into_iter().map(|(_, agent)| self.agent_view(agent, now)).collect(),
            caught_up,
            cursor: WatchCursor { seen: up_to, began: Some(began) },
        }
    }
}
