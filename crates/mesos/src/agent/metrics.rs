//! The agent's `/metrics/snapshot`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_agent::gateway::{AgentHandle, AgentState};
use allot_model::Quantities;
use axum::response::Response;

use crate::http::{self, Failure};
use crate::translate::resources;

/// Counts all the agent's tasks, including native ones, and sums the resources that they hold.
fn count(state: AgentState) -> (BTreeMap<&'static str, u64>, Quantities) {
    let ends = state.table().end_counts();
    let mut counts = BTreeMap::from([
        ("registered", state.is_registered().into()),
        ("tasks_staging", 0),
        ("tasks_running", 0),
        ("tasks_finished", ends.finished),
        ("tasks_failed", ends.failed),
        ("tasks_killed", ends.killed),
        ("tasks_lost", ends.lost),
        ("executors_registering", 0),
        ("executors_running", 0),
        ("executors_terminating", 0),
        ("executors_terminated", ends.executors),
    ]);
    let mut used = Quantities::default();
    let mut frameworks = BTreeSet::new();
    for task in state.table().tasks().filter(|task| !task.record.ended) {
        used += task.record.resources.amounts();
        frameworks.extend(task.record.gateway.as_ref().map(|it| &it.framework));
        let name = match task.executor {
            None if task.record.started => "tasks_running",
            None => "tasks_staging",
            Some(executor) if executor.is_stopping => "executors_terminating",
            Some(executor) if executor.is_subscribed => "executors_running",
            Some(_) => "executors_registering",
        };
        *counts.entry(name).or_default() += 1;
    }
    counts.insert("frameworks_active", frameworks.len() as u64);
    (counts, used)
}

pub async fn snapshot(agent: &AgentHandle, uptime: Duration) -> Result<Response, Failure> {
    let (counts, used) = agent.with_state(count).await?;
    let mut metrics = BTreeMap::from_iter(
        counts.into_iter().map(|(name, it)| (format!("slave/{name}"), it as f64)),
    );
    metrics.insert("slave/uptime_secs".into(), uptime.as_secs_f64());
    for kind in ["cpus", "mem", "disk", "gpus"] {
        let of = |amounts: &Quantities| {
            let found = amounts.iter().find(|(name, _)| name.to_string() == kind);
            found.map_or(0.0, |(name, amount)| resources::scalar(name, amount))
        };
        let total = of(agent.info().resources.amounts());
        let used = of(&used);
        let percent = if total > 0.0 { used / total } else { 0.0 };
        let parts = [("total", total), ("used", used), ("percent", percent)];
        metrics.extend(parts.map(|(part, value)| (format!("slave/{kind}_{part}"), value)));
    }
    Ok(http::answer(&metrics))
}
