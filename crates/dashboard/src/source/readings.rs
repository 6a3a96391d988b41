//! What agents measure their tasks to use.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allot_core::views::{AgentState, AgentView};
use allot_model::{AgentId, TaskId};
use allot_sdk::api;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::Source;
use super::sandbox::in_time;
use crate::request::PageError;

/// How long a reading is cached. A CPU rate over a shorter time would be too noisy.
const READING_LIFETIME: Duration = Duration::from_secs(1);
/// How often an agent is asked for the sum while it is on show, and how long the answer is kept.
const SUM_INTERVAL: Duration = Duration::from_millis(2500);
const SUM_LIFETIME: Duration = Duration::from_secs(10);
const AGENTS_ASKED_AT_ONCE: usize = 16;
/// How long a page waits for agents that have no sum yet.
const FIRST_SUM_TIMEOUT: Duration = Duration::from_millis(40);

/// What an agent's tasks used at one moment.
pub struct Readings {
    micros: u64,
    tasks: HashMap<String, Reading>,
}

pub struct Reading {
    pub usage: api::TaskUsage,
    /// The task's CPU use since the previous reading, in thousandths of a core.
    pub cpu_millis: Option<u64>,
}

/// What all of an agent's tasks use. A figure is `None` if no task has it.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub cpu_millis: Option<u64>,
    pub mem_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

impl Readings {
    fn new(answer: api::ReadUsageResponse, earlier: Option<&Self>) -> Self {
        let micros = answer.time_unix_micros;
        let rate = |usage: &api::TaskUsage| {
            let before = earlier?.tasks.get(&usage.task_id)?.usage.cpu_micros?;
            let used = usage.cpu_micros?.checked_sub(before)?;
            used.saturating_mul(1000).checked_div(micros.checked_sub(earlier?.micros)?)
        };
        let reading = |usage: api::TaskUsage| {
            (usage.task_id.clone(), Reading { cpu_millis: rate(&usage), usage })
        };
        Self { micros, tasks: answer.tasks.into_iter().map(reading).collect() }
    }

    pub fn of(&self, task: &TaskId) -> Option<&Reading> {
        self.tasks.get(task.as_str())
    }

    fn sum(&self) -> Sum {
        let sum = |of: fn(&Reading) -> Option<u64>| {
            self.tasks.values().filter_map(of).reduce(u64::saturating_add)
        };
        Sum {
            cpu_millis: sum(|it| it.cpu_millis),
            mem_bytes: sum(|it| it.usage.mem_bytes),
            disk_bytes: sum(|it| it.usage.disk_bytes),
        }
    }
}

/// The latest sums of the agents on show. They are asked for in the background, so that a slow
/// agent delays no page.
pub(super) struct Sums {
    /// Each with when it came, or `None` while its agent is being asked.
    latest: Mutex<HashMap<AgentId, (Sum, Option<Instant>)>>,
    turns: Semaphore,
}

impl Default for Sums {
    fn default() -> Self {
        Self { latest: Mutex::default(), turns: Semaphore::new(AGENTS_ASKED_AT_ONCE) }
    }
}

impl Sums {
    pub(super) fn evict(&self) {
        self.latest.lock().retain(|_, (_, at)| at.is_none_or(|at| at.elapsed() < SUM_LIFETIME));
    }
}

impl Source {
    pub async fn readings(&self, agent: &AgentId) -> Result<Arc<Readings>, PageError> {
        let make = |earlier: Option<Arc<Readings>>| async move {
            let answer = self.operator().await?.usage(agent).await?;
            Ok((Readings::new(answer, earlier.as_deref()), READING_LIFETIME))
        };
        in_time(self.caches.readings.get(agent.clone(), make)).await
    }

    /// The sum for each of these agents, which should be no more than a page of them.
    pub async fn sums(self: &Arc<Self>, agents: &[&AgentView]) -> Vec<Sum> {
        let is_busy = |it: &AgentView| it.state == AgentState::Connected && it.live_tasks > 0;
        let mut first = Vec::new();
        for id in agents.iter().filter(|it| is_busy(it)).map(|it| &it.info.id) {
            let mut latest = self.sums.latest.lock();
            let ask = || tokio::spawn(self.clone().ask_for_sum(id.clone()));
            match latest.get_mut(id) {
                Some((_, at)) if at.is_some_and(|at| at.elapsed() >= SUM_INTERVAL) => {
                    *at = None;
                    drop(ask());
                }
                Some(_) => {}
                None => {
                    latest.insert(id.clone(), Default::default());
                    first.push(ask());
                }
            }
        }
        let _ = timeout(FIRST_SUM_TIMEOUT, futures_util::future::join_all(first)).await;
        let latest = self.sums.latest.lock();
        let sum = |it: &&AgentView| latest.get(&it.info.id).filter(|_| is_busy(it)).map(|it| it.0);
        agents.iter().map(|it| sum(it).unwrap_or_default()).collect()
    }

    async fn ask_for_sum(self: Arc<Self>, agent: AgentId) {
        let _turn = self.sums.turns.acquire().await;
        let sum = self.readings(&agent).await.map(|it| it.sum()).unwrap_or_default();
        self.sums.latest.lock().insert(agent, (sum, Some(Instant::now())));
    }
}
