//! The agent's `/metrics/snapshot`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_agent::gateway::Gateway;
use allot_model::Quantities;
use axum::response::Response;

use crate::http::{self, Failure};
use crate::translate::resources;

pub async fn snapshot(agent: &Gateway, uptime: Duration) -> Result<Response, Failure> {
    let (counts, sandboxes) = (agent.counts().await?, agent.sandboxes().await?);
    let live = sandboxes.iter().filter(|it| !it.has_ended);
    let frameworks = live.map(|it| &it.framework).collect::<BTreeSet<_>>().len();
    let counted = [
        ("registered", counts.is_registered.into()),
        ("frameworks_active", frameworks as u64),
        ("tasks_staging", counts.staging),
        ("tasks_running", counts.running),
        ("tasks_finished", counts.finished),
        ("tasks_failed", counts.failed),
        ("tasks_killed", counts.killed),
        ("tasks_lost", counts.lost),
        ("executors_registering", counts.executors_unsubscribed),
        ("executors_running", counts.executors_subscribed),
        ("executors_terminating", counts.executors_ending),
        ("executors_terminated", counts.executors_ended),
    ];
    let mut metrics =
        BTreeMap::from(counted.map(|(name, it)| (format!("slave/{name}"), it as f64)));
    metrics.insert("slave/uptime_secs".into(), uptime.as_secs_f64());
    for kind in ["cpus", "mem", "disk", "gpus"] {
        let of = |amounts: &Quantities| {
            let found = amounts.iter().find(|(name, _)| name.to_string() == kind);
            found.map_or(0.0, |(name, amount)| resources::scalar(name, amount))
        };
        let (total, used) = (of(agent.info().resources.amounts()), of(&counts.used));
        let percent = if total > 0.0 { used / total } else { 0.0 };
        let parts = [("total", total), ("used", used), ("percent", percent)];
        metrics.extend(parts.map(|(part, value)| (format!("slave/{kind}_{part}"), value)));
    }
    Ok(http::answer(&metrics))
}
