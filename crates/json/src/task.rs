//! Tasks and what they use.

use std::collections::BTreeMap;

use allot_proto::v1 as api;
use serde::Serialize;

use crate::{Amounts, Named, Timestamp, enum_word, non_empty};

/// One row of `allot tasks`.
#[derive(Clone, Debug, Serialize)]
pub struct Task {
    pub id: String,
    pub name: String,
    pub state: String,
    pub framework: String,
    pub framework_id: String,
    pub role: String,
    pub principal: Option<String>,
    pub job: String,
    pub hostname: String,
    pub agent_id: String,
    pub command: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub resources: Amounts,
    #[serde(flatten)]
    pub named: Named,
    pub launched_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub released_at: Option<Timestamp>,
    pub wait_seconds: Option<f64>,
    pub run_seconds: Option<f64>,
    pub reason: Option<String>,
    pub message: String,
    pub exit_code: Option<i32>,
    pub leftover_processes: u32,
    pub signal: Option<i32>,
    pub mem_limit: Option<u64>,
    #[serde(flatten)]
    pub usage: Usage,
    pub overhead: Amounts,
    pub healthy: Option<bool>,
    pub is_executor: bool,
    pub executor_id: Option<String>,
    /// Only when a single task is asked for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, String>,
}

/// Whether the state is final. Every state from `FINISHED` on is, also those of a newer master.
pub fn has_ended(status: &api::TaskStatus) -> bool {
    status.state >= api::TaskState::Finished as i32
}

impl Task {
    /// `live` is what the task's agent measures now. Without it, the usage is that of the task's
    /// last status.
    pub fn new(view: api::TaskView, live: Option<Usage>) -> Self {
        // No `..` here, so a new field does not compile until it is shown or left out on purpose.
        let api::TaskView {
            id,
            name,
            framework_id,
            framework_name,
            role,
            agent_id,
            hostname,
            resources,
            argv,
            labels,
            status,
            launched_unix_micros,
            started_unix_micros,
            overhead,
            is_executor,
            executor_id,
            options,
            waited_micros,
            principal,
            job,
            released_unix_micros,
            priority: _,
        } = view;
        let status = status.unwrap_or_default();
        let resources = Amounts::from(resources);
        Self {
            id,
            name,
            state: enum_word(status.state().as_str_name(), "TASK_STATE_"),
            framework: framework_name,
            framework_id,
            role,
            hostname,
            agent_id,
            command: argv,
            labels,
            named: resources.named(),
            resources,
            launched_at: Timestamp::from_micros(launched_unix_micros),
            started_at: started_unix_micros.map(Timestamp::from_micros),
            ended_at: has_ended(&status).then(|| Timestamp::from_micros(status.time_unix_micros)),
            released_at: released_unix_micros.map(Timestamp::from_micros),
            wait_seconds: waited_micros.map(seconds),
            run_seconds: (started_unix_micros.filter(|_| has_ended(&status)))
                .map(|started| seconds(status.time_unix_micros.saturating_sub(started))),
            principal: non_empty(principal),
            job,
            reason: (status.reason != 0)
                .then(|| enum_word(status.reason().as_str_name(), "REASON_")),
            exit_code: status.exit_code,
            leftover_processes: status.leftover_processes,
            signal: status.signal,
            mem_limit: status.mem_limit_bytes,
            usage: live.unwrap_or_else(|| Usage::from(&status)),
            overhead: overhead.into(),
            healthy: status.healthy,
            is_executor,
            executor_id: non_empty(executor_id),
            options,
            message: status.message,
        }
    }
}

/// One row of `allot top`.
#[derive(Clone, Debug, Serialize)]
pub struct TopRow {
    pub id: String,
    pub name: String,
    pub framework: String,
    pub hostname: String,
    pub resources: Amounts,
    pub cpus_used: Option<f64>,
    #[serde(flatten)]
    pub usage: Usage,
}

/// What a task has used. A field is `None` if it was not measured.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    pub cpu_seconds: Option<f64>,
    pub throttled_seconds: Option<f64>,
    pub mem_used: Option<u64>,
    pub mem_peak: Option<u64>,
    pub disk_used: Option<u64>,
    pub processes: Option<u64>,
}

pub(crate) fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

impl From<&api::TaskUsage> for Usage {
    fn from(usage: &api::TaskUsage) -> Self {
        Self {
            cpu_seconds: usage.cpu_micros.map(seconds),
            throttled_seconds: usage.throttled_micros.map(seconds),
            mem_used: usage.mem_bytes,
            mem_peak: usage.mem_peak_bytes,
            disk_used: usage.disk_bytes,
            processes: usage.processes,
        }
    }
}

impl From<&api::TaskStatus> for Usage {
    fn from(status: &api::TaskStatus) -> Self {
        Self {
            cpu_seconds: status.cpu_micros.map(seconds),
            throttled_seconds: status.throttled_micros.map(seconds),
            mem_peak: status.mem_peak_bytes,
            ..Self::default()
        }
    }
}
