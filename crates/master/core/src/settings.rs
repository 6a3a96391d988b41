//! The knobs of the core, and their defaults.

use std::time::Duration;

/// How the core behaves. Nothing here is stored, so a restart may change any of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// An offer that gets no answer is rescinded after this long.
    pub offer_lease: Duration,
    /// An agent that is silent this long is unreachable, and so are its tasks.
    pub agent_timeout: Duration,
    /// An agent that is silent this long is forgotten, and its tasks are lost.
    pub lost_after: Duration,
    /// How many ended tasks are kept for listings, and to refuse their ids.
    pub task_history: usize,
    /// With this many changes not yet durable, launches are dropped as retryable.
    pub max_uncommitted: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            offer_lease: Duration::from_secs(30),
            agent_timeout: Duration::from_secs(60),
            lost_after: Duration::from_secs(600),
            task_history: 10_000,
            max_uncommitted: 50_000,
        }
    }
}

impl Settings {
    /// How often agents send a heartbeat, and how often the shell sends one to each framework.
    pub fn heartbeat_interval(&self) -> Duration {
        (self.agent_timeout / 4).clamp(Duration::from_millis(50), Duration::from_secs(5))
    }
}
