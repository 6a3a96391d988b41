//! Watches the agents once for all frameworks, to learn which are lost and which will be drained.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::time::Duration;

use allot_core::views::{AgentState, AgentView, WatchCursor};
use allot_master::extension::Leader;
use allot_model::{AgentId, MaintenanceKind};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};

use crate::translate::cluster::{agent_url, unavailability};
use crate::wire::{Unavailability, Url};

const INTERVAL: Duration = Duration::from_millis(250);
/// A framework that falls further behind misses some agents, but still gets its tasks' updates.
const QUEUED_LOSSES: usize = 4096;

#[derive(Clone, PartialEq)]
pub struct Window {
    pub unavailability: Unavailability,
    pub url: Option<Url>,
}

pub type Windows = BTreeMap<AgentId, Window>;

#[derive(Clone)]
pub struct AgentWatch {
    losses: broadcast::Sender<AgentId>,
    windows: watch::Sender<Windows>,
}

/// One framework's subscription to the watch.
pub struct AgentUpdates {
    losses: broadcast::Receiver<AgentId>,
    pub windows: watch::Receiver<Windows>,
}

impl AgentWatch {
    /// The watch runs until this master stops leading.
    pub fn start(leader: Leader) -> Self {
        let watch = Self {
            losses: broadcast::Sender::new(QUEUED_LOSSES),
            windows: watch::Sender::default(),
        };
        tokio::spawn(watch.clone().run(leader));
        watch
    }

    pub fn follow(&self) -> AgentUpdates {
        AgentUpdates { losses: self.losses.subscribe(), windows: self.windows.subscribe() }
    }

    async fn run(self, leader: Leader) {
        let mut cursor = WatchCursor::default();
        let mut reachable = BTreeSet::new();
        while let Ok(changes) =
            leader.read(move |core, now| Ok(core.watch_agents(now, cursor))).await
        {
            cursor = changes.cursor;
            self.windows.send_if_modified(|windows| {
                let mut has_changed = changes.reset && !std::mem::take(windows).is_empty();
                let removed = changes.removed.iter().map(|id| (id, None));
                for (id, agent) in
                    removed.chain(changes.agents.iter().map(|it| (&it.info.id, Some(it))))
                {
                    if agent.is_some_and(|it| it.state != AgentState::Unreachable) {
                        reachable.insert(id.clone());
                    } else if reachable.remove(id) {
                        let _ = self.losses.send(id.clone());
                    }
                    has_changed |= match agent.and_then(window_of) {
                        Some(window) => windows.insert(id.clone(), window.clone()) != Some(window),
                        None => windows.remove(id).is_some(),
                    };
                }
                has_changed
            });
            if changes.caught_up {
                tokio::time::sleep(INTERVAL).await;
            }
        }
    }
}

fn window_of(agent: &AgentView) -> Option<Window> {
    let MaintenanceKind::Drain(window) = agent.maintenance.as_ref()?.kind else {
        return None;
    };
    Some(Window { unavailability: unavailability(window), url: agent_url(&agent.info) })
}

impl AgentUpdates {
    /// Returns a lost agent, or `None` when the drain windows have changed. Safe to cancel.
    pub async fn next(&mut self) -> Option<AgentId> {
        tokio::select! {
            Ok(()) = self.windows.changed() => None,
            lost = self.losses.recv() => match lost {
                Err(RecvError::Closed) => pending().await,
                lost => lost.ok(),
            },
        }
    }

    pub fn has_windows(&self) -> bool {
        !self.windows.borrow().is_empty()
    }
}
