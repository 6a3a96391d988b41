//! The results of a run. Field names match the JSON and the master's metrics.

mod html;
mod plot;
pub mod tables;

use std::ops::AddAssign;

use allot_model::{FrameworkName, Resources};
use serde::Serialize;

pub use self::html::page;

/// The first run's fields at the top level, with the runs that it is compared with.
#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(flatten)]
    pub first: &'a Run,
    pub compared: &'a [Run],
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Run {
    pub name: String,
    pub description: String,
    pub seed: u64,
    pub ending: Ending,
    pub simulated_seconds: f64,
    pub agents: u64,
    #[serde(flatten)]
    pub tasks: Tasks,
    pub wait_seconds: Waits,
    /// The sum over the tenants, as a mean over the run.
    pub fair_share_gap: f64,
    pub utilisation: ByResource,
    /// Mean amounts.
    pub idle_while_wanted: ByResource,
    pub capacity: MeanCapacity,
    pub offers: u64,
    /// The mean.
    pub offer_hold_seconds: f64,
    pub rescinds: u64,
    /// Tasks and executors.
    pub revocations: u64,
    pub lost_work_cpu_seconds: f64,
    pub tenants: Vec<Tenant>,
    pub never_fit: Vec<Unplaced>,
    /// What still waited when the run stalled.
    pub stuck: Vec<Unplaced>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub(crate) samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// Every task that could run has finished.
    Finished,
    /// The scenario's duration is over.
    Duration,
    /// Tasks wait, and nothing is left that could start them.
    Stalled,
}

/// `submitted = finished + never_fit + running + waiting`. The other three count attempts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tasks {
    pub tasks_submitted: u64,
    pub tasks_finished: u64,
    pub tasks_never_fit: u64,
    pub tasks_running: u64,
    pub waiting_tasks: u64,
    pub tasks_launched: u64,
    pub tasks_revoked: u64,
    pub tasks_lost: u64,
}

impl AddAssign for Tasks {
    fn add_assign(&mut self, other: Self) {
        self.tasks_submitted += other.tasks_submitted;
        self.tasks_finished += other.tasks_finished;
        self.tasks_never_fit += other.tasks_never_fit;
        self.tasks_running += other.tasks_running;
        self.waiting_tasks += other.waiting_tasks;
        self.tasks_launched += other.tasks_launched;
        self.tasks_revoked += other.tasks_revoked;
        self.tasks_lost += other.tasks_lost;
    }
}

/// Shares are averaged over the time in which the tenant had tasks, and `None` if it had none.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tenant {
    pub name: String,
    pub role: String,
    #[serde(flatten)]
    pub tasks: Tasks,
    pub wait_seconds: Waits,
    pub share: Option<f64>,
    pub fair_share: Option<f64>,
    pub fair_share_gap: Option<f64>,
}

/// Wait times: one for each launch, and the wait so far of each task that still waits. A stuck
/// task's wait is infinite, which JSON shows as null.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Waits {
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
    /// Percentiles from the 0th to the 100th, or empty if there was no task.
    #[serde(skip)]
    pub(crate) percentiles: Vec<f64>,
}

impl Waits {
    pub(crate) const NEVER: u64 = u64::MAX;

    pub(crate) fn of(micros: &mut [u64]) -> Self {
        if micros.is_empty() {
            return Self::default();
        }
        micros.sort_unstable();
        let seconds = |it: u64| if it == Self::NEVER { f64::INFINITY } else { it as f64 / 1e6 };
        let at = |percent: usize| micros[(micros.len() * percent).div_ceil(100).max(1) - 1];
        let percentiles: Vec<_> = (0..=100).map(|percent| seconds(at(percent))).collect();
        let mean = micros.iter().map(|&it| seconds(it)).sum::<f64>() / micros.len() as f64;
        Self {
            mean,
            p50: percentiles[50],
            p99: percentiles[99],
            max: percentiles[100],
            percentiles,
        }
    }
}

/// A figure for each resource of the cluster but ports, cpus first.
#[derive(Clone, Debug, Default)]
pub struct ByResource(pub(crate) Vec<(String, f64)>);

impl ByResource {
    /// Zero for a resource that the cluster lacks.
    pub fn get(&self, resource: &str) -> f64 {
        self.0.iter().find(|(name, _)| name == resource).map_or(0.0, |it| it.1)
    }
}

impl Serialize for ByResource {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, figure)| (name, figure)))
    }
}

/// Mean amounts over the run, in cores, bytes and devices.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MeanCapacity {
    /// Without what is unused on agents that take no tasks.
    pub total: ByResource,
    pub used: ByResource,
    pub overhead: ByResource,
    pub offered: ByResource,
    pub earmarked: ByResource,
    pub free: ByResource,
}

/// Tasks that did not run, and why.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Unplaced {
    pub tenant: String,
    pub name: String,
    pub shape: String,
    pub count: u64,
    pub reason: String,
}

impl Unplaced {
    pub(crate) fn new(
        tenant: &FrameworkName,
        name: &str,
        shape: &Resources,
        count: u64,
        why: &str,
    ) -> Self {
        let (tenant, shape) = (tenant.to_string(), shape.to_string());
        Self { tenant, name: name.into(), shape, count, reason: why.into() }
    }

    /// Joins the entries that differ only in their counts, and keeps the order of the rest.
    pub(crate) fn joined(all: Vec<Self>) -> Vec<Self> {
        let (mut joined, mut places) = (Vec::<Self>::new(), std::collections::HashMap::new());
        for it in all {
            let key = (it.tenant.clone(), it.name.clone(), it.shape.clone());
            let place = *places.entry(key).or_insert(joined.len());
            match joined.get_mut(place) {
                Some(same) => same.count += it.count,
                None => joined.push(it),
            }
        }
        joined
    }
}

/// One moment. The fractions are in the order of the run's resources, or of its tenants.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub seconds: f64,
    pub waiting_tasks: u64,
    pub used: Vec<f32>,
    pub offered: Vec<f32>,
    pub overhead: Vec<f32>,
    pub shares: Vec<f32>,
}
