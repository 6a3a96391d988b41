//! What live tasks use now, gathered from their agents.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use allot_json::{Task, Usage};
use allot_sdk::{Operator, api};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

const AGENTS_AT_ONCE: usize = 64;
/// An agent that has died without closing its connection must not hold up a listing.
const AGENT_TIMEOUT: Duration = Duration::from_secs(3);
const TOTAL_TIMEOUT: Duration = Duration::from_secs(10);

/// One task's usage at one moment.
#[derive(Clone, Copy)]
pub struct Reading {
    /// The time of the reading, by the agent's clock.
    micros: u64,
    pub usage: Usage,
}

impl Reading {
    /// The average number of cores that the task used since `earlier`.
    pub fn cpus_since(&self, earlier: &Self) -> Option<f64> {
        let span = self.micros.checked_sub(earlier.micros).filter(|&span| span > 0)?;
        let used = self.usage.cpu_seconds? - earlier.usage.cpu_seconds?;
        // A counter that went down was reset, and gives no rate.
        (used >= 0.0).then(|| used / (span as f64 / 1e6))
    }
}

#[derive(Default)]
pub struct Sample {
    /// By agent id and then task id, so that an agent cannot report on another agent's tasks.
    readings: HashMap<String, HashMap<String, Reading>>,
    /// The hostname of each agent that did not answer, and why.
    silent: Vec<(String, String)>,
}

impl Sample {
    /// Asks each agent that has one of these tasks running.
    pub async fn take(operator: &Operator, tasks: &[api::TaskView]) -> Self {
        let running = tasks.iter().filter(|task| is_running(task));
        let agents: BTreeMap<_, _> = running.map(|it| (&it.agent_id, &it.hostname)).collect();
        let end = Instant::now() + TOTAL_TIMEOUT;
        let mut sample = Self::default();
        let mut asked = JoinSet::new();
        let mut agents = agents.into_iter();
        loop {
            for (id, hostname) in agents.by_ref().take(AGENTS_AT_ONCE - asked.len()) {
                let operator = operator.clone();
                let id = id.clone();
                let hostname = hostname.clone();
                asked.spawn(async move { (ask(&operator, &id, end).await, id, hostname) });
            }
            match asked.join_next().await.map(|it| it.expect("asking an agent does not panic")) {
                Some((Ok(answer), id, _)) => {
                    let micros = answer.time_unix_micros;
                    let readings = (answer.tasks.iter())
                        .map(|it| (it.task_id.clone(), Reading { micros, usage: it.into() }));
                    sample.readings.insert(id, readings.collect());
                }
                Some((Err(why), _, hostname)) => sample.silent.push((hostname, why.to_string())),
                None => return sample,
            }
        }
    }

    pub fn of(&self, task: &api::TaskView) -> Option<&Reading> {
        self.readings.get(&task.agent_id)?.get(&task.id).filter(|_| is_running(task))
    }

    /// The task as JSON shows it, with its usage if that is in this sample.
    pub fn task(&self, view: api::TaskView) -> Task {
        let live = self.of(&view).map(|reading| reading.usage);
        Task::new(view, live)
    }

    /// A warning about the agents that did not answer, if there are any.
    pub fn warning(&self) -> Option<String> {
        let (hostname, why) = self.silent.iter().min()?;
        Some(crate::failure::escaped(&match self.silent.len() - 1 {
            0 => format!("no usage from {hostname}: {why}"),
            more => format!("no usage from {hostname} and {more} more: {why}"),
        }))
    }

    pub fn warn(&self) {
        if let Some(warning) = self.warning() {
            tracing::warn!("{warning}");
        }
    }
}

fn is_running(task: &api::TaskView) -> bool {
    use api::TaskState::{Killing, Running};
    task.status.as_ref().is_some_and(|status| matches!(status.state(), Running | Killing))
}

async fn ask(
    operator: &Operator,
    id: &str,
    end: Instant,
) -> anyhow::Result<api::ReadUsageResponse> {
    let now = Instant::now();
    anyhow::ensure!(now < end, "other agents took too long to answer");
    match timeout_at(end.min(now + AGENT_TIMEOUT), operator.usage(&id.parse()?)).await {
        Ok(answer) => Ok(answer?),
        Err(_) => anyhow::bail!("it did not answer in time"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_a_clock_and_a_count_that_both_moved_forward() {
        let at = |micros, cpu_seconds| Reading {
            micros,
            usage: Usage { cpu_seconds, ..Usage::default() },
        };
        let earlier = at(1_000_000, Some(4.0));
        assert_eq!(at(3_000_000, Some(7.0)).cpus_since(&earlier), Some(1.5));
        for later in [
            at(1_000_000, Some(5.0)),
            at(9, Some(5.0)),
            at(2_000_000, Some(1.0)),
            at(2_000_000, None),
        ] {
            assert_eq!(later.cpus_since(&earlier), None);
        }
    }
}
