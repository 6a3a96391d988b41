//! What has changed since a watcher last asked: agents, and events.
//!
//! The core keeps nothing for a watcher. Each change has a number, so a slow reader skips to the
//! present and costs no memory.

use allot_model::{Epoch, Invalid, Refusal, Time};

use super::Cluster;
use super::listings::agent_view;
use crate::state::EventLog;
use crate::views::{AgentChanges, ClusterEvent, EventBatch, PAGE_SIZE, WatchCursor};

impl Cluster {
    pub fn watch_agents(&self, now: Time, cursor: WatchCursor) -> AgentChanges {
        let state = &self.state;
        let log = &state.agents().changes;
        let kept = cursor.began.filter(|&began| cursor.seen.max(began) >= log.forgotten_up_to);
        let (seen, began) = kept.map_or((0, log.latest), |began| (cursor.seen, began));
        let mut changed = state.agents().changed_after(seen);
        let page: Vec<_> = changed.by_ref().take(PAGE_SIZE).collect();
        let caught_up = changed.next().is_none();
        let up_to = page.last().filter(|_| !caught_up).map_or(log.latest, |&(number, _)| number);
        let first = log.removed.partition_point(|&(number, _)| number <= seen.max(began));
        let removed = log.removed.range(first..).take_while(|&&(number, _)| number <= up_to);
        AgentChanges {
            reset: kept.is_none(),
            removed: removed.map(|(_, id)| id.clone()).collect(),
            agents: page.into_iter().map(|(_, agent)| agent_view(state, agent, now)).collect(),
            caught_up,
            cursor: WatchCursor { seen: up_to, began: Some(began) },
        }
    }

    /// The id of the latest event. Pass it to [`Self::events_after`] to see only new ones.
    pub fn latest_event(&self) -> String {
        format!("e{}-{}", self.state.epoch(), self.state.event_log().latest)
    }

    /// The latest `most` events that `keep` accepts, the latest first, each with its number. Their
    /// ids are empty.
    pub fn latest_events(
        &self,
        most: usize,
        keep: impl Fn(u64, &ClusterEvent) -> bool,
    ) -> Vec<(u64, ClusterEvent)> {
        let log = self.state.event_log();
        let all = (1..=log.latest).rev().zip(log.events.iter().rev());
        let kept = all.filter(|(number, event)| keep(*number, event)).take(most);
        kept.map(|(number, event)| (number, event.clone())).collect()
    }

    /// The events after the one with this id. With an empty id, the oldest that are kept.
    pub fn events_after(&self, after: &str) -> Result<EventBatch, Refusal> {
        let state = &self.state;
        let parse = || {
            let (epoch, number) = after.strip_prefix('e')?.split_once('-')?;
            Some((Epoch(epoch.parse().ok()?), number.parse::<u64>().ok()?))
        };
        let seen = parse();
        if seen.is_none() && !after.is_empty() {
            return Err(
                Invalid::value("event id", after, "use the id that an event carried").into()
            );
        }
        let EventLog { events, latest } = state.event_log();
        let forgotten = latest - events.len() as u64;
        let kept = seen.filter(|&(epoch, number)| {
            epoch == state.epoch() && (forgotten..=*latest).contains(&number)
        });
        let from = kept.map_or(forgotten, |(_, number)| number);
        let id = |number| format!("e{}-{number}", state.epoch());
        let page = events.range((from - forgotten) as usize..).take(PAGE_SIZE).zip(from + 1..);
        let events: Vec<_> =
            page.map(|(event, number)| ClusterEvent { id: id(number), ..event.clone() }).collect();
        let up_to = from + events.len() as u64;
        Ok(EventBatch {
            missed: seen.is_some() && kept.is_none(),
            events,
            caught_up: up_to == *latest,
            cursor: id(up_to),
        })
    }
}
