//! Usage over time, and the summary of a job's or a run's tasks.

use std::collections::BTreeMap;

use allot_proto::v1 as api;
use serde::Serialize;

use crate::task::seconds;
use crate::{Timestamp, non_empty};

/// One row of `allot usage`.
#[derive(Clone, Debug, Serialize)]
pub struct UsageRow {
    pub name: String,
    pub owner: Option<String>,
    pub since: Timestamp,
    pub until: Timestamp,
    pub tasks: u64,
    pub failed_tasks: u64,
    pub allocated_cpu_seconds: f64,
    pub allocated_mem_byte_seconds: f64,
    pub allocated_disk_byte_seconds: f64,
    pub allocated_gpu_seconds: f64,
    pub allocated_other_seconds: BTreeMap<String, f64>,
    pub measured_cpu_seconds: f64,
    pub measured_mem_byte_seconds: f64,
    pub cpu_efficiency: Option<f64>,
    pub mem_efficiency: Option<f64>,
    pub overhead_cpu_seconds: f64,
    pub overhead_mem_byte_seconds: f64,
    pub lost_cpu_seconds: f64,
    pub lost_mem_byte_seconds: f64,
    pub lost_gpu_seconds: f64,
}

/// The sums have rounding errors far below a microsecond, which may even make one negative.
fn tidy(amount: f64) -> f64 {
    if amount > 0.0 { (amount * 1e6).round() / 1e6 } else { 0.0 }
}

impl From<api::UsageRow> for UsageRow {
    fn from(row: api::UsageRow) -> Self {
        let api::Usage {
            allocated,
            overhead,
            lost,
            measured,
            allocated_to_measured,
            tasks,
            failed,
        } = row.usage.unwrap_or_default();
        let [mut allocated, overhead, lost, measured, basis] =
            [allocated, overhead, lost, measured, allocated_to_measured]
                .map(Option::unwrap_or_default);
        let ratio = |used: f64, held: f64| (tidy(held) > 0.0).then(|| tidy(used / held));
        Self {
            name: row.name,
            owner: non_empty(row.principal),
            since: Timestamp::from_micros(row.since_unix_micros),
            until: Timestamp::from_micros(row.until_unix_micros),
            tasks: tasks.round() as u64,
            failed_tasks: failed.round() as u64,
            allocated_cpu_seconds: tidy(allocated.cpus),
            allocated_mem_byte_seconds: tidy(allocated.mem).round(),
            allocated_disk_byte_seconds: tidy(allocated.disk).round(),
            allocated_gpu_seconds: allocated.custom.remove("gpus").map_or(0.0, tidy),
            allocated_other_seconds: (allocated.custom.into_iter())
                .map(|(name, amount)| (name, tidy(amount)))
                .collect(),
            measured_cpu_seconds: tidy(measured.cpus),
            measured_mem_byte_seconds: tidy(measured.mem).round(),
            cpu_efficiency: ratio(measured.cpus, basis.cpus),
            mem_efficiency: ratio(measured.mem, basis.mem),
            overhead_cpu_seconds: tidy(overhead.cpus),
            overhead_mem_byte_seconds: tidy(overhead.mem).round(),
            lost_cpu_seconds: tidy(lost.cpus),
            lost_mem_byte_seconds: tidy(lost.mem).round(),
            lost_gpu_seconds: lost.custom.get("gpus").copied().map_or(0.0, tidy),
        }
    }
}

/// What `allot history --summary` prints.
#[derive(Clone, Debug, Serialize)]
pub struct HistorySummary {
    pub tasks: u64,
    pub states: BTreeMap<String, u64>,
    pub out_of_memory: u64,
    pub mean_wait_seconds: Option<f64>,
    pub mean_run_seconds: Option<f64>,
    pub longest_run_seconds: Option<f64>,
    pub cpus: f64,
    pub cpus_used: Option<f64>,
    pub cpu_efficiency: Option<f64>,
    pub mem: u64,
    pub mem_peak: Option<u64>,
    pub suggested_cpus: Option<f64>,
    pub suggested_mem: Option<u64>,
}

impl From<api::HistorySummary> for HistorySummary {
    fn from(it: api::HistorySummary) -> Self {
        let cpus = |millis: u64| millis as f64 / 1000.0;
        Self {
            tasks: it.tasks,
            states: it.states.into_iter().collect(),
            out_of_memory: it.out_of_memory,
            mean_wait_seconds: it.mean_wait_micros.map(seconds),
            mean_run_seconds: it.mean_run_micros.map(seconds),
            longest_run_seconds: it.longest_run_micros.map(seconds),
            cpus: cpus(it.cpu_millis),
            cpus_used: it.cpus_used.map(tidy),
            cpu_efficiency: it.cpu_efficiency.map(tidy),
            mem: it.mem_bytes,
            mem_peak: it.mem_peak_bytes,
            suggested_cpus: it.suggested_cpu_millis.map(cpus),
            suggested_mem: it.suggested_mem_bytes,
        }
    }
}
