//! A validated scenario, ready to run.

mod cluster;
mod distribution;
mod document;
mod fields;
mod master;
pub mod shipped;
mod source;
mod tenants;

use std::sync::Arc;
use std::time::Duration;

use allot_core::Settings;
use allot_model::{Constraint, FrameworkName, Resources, RoleName, RoleUpdate};

pub(crate) use self::distribution::Distribution;
pub use self::source::Source;
use crate::trace::{AgentGroup, Submission};

/// What is wrong with a scenario, and where.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ScenarioError(String);

type Result<T> = std::result::Result<T, ScenarioError>;

fn refuse<T>(place: &str, why: impl std::fmt::Display) -> Result<T> {
    Err(ScenarioError(format!("{place}: {why}")))
}

/// Everything that one run depends on.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Distinguishes this run from those that it is compared with.
    pub name: String,
    /// The trace and the list of agents that were read for it.
    pub inputs: Vec<std::path::PathBuf>,
    pub(crate) description: String,
    pub(crate) seed: u64,
    /// Without one, the run ends when its work is done.
    pub(crate) duration: Option<Duration>,
    pub(crate) commit_time: Duration,
    pub(crate) settings: Settings,
    pub(crate) agents: Vec<AgentGroup>,
    pub(crate) roles: Vec<(RoleName, RoleUpdate)>,
    pub(crate) frameworks: Vec<Framework>,
    pub(crate) failures: Vec<Failure>,
    pub(crate) notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Framework {
    pub name: FrameworkName,
    pub role: RoleName,
    pub behaviour: Behaviour,
    /// From an offer to its answer. Never zero, so that time passes.
    pub reaction: Duration,
    /// The filter that it sets when it declines.
    pub refuse: Duration,
    pub start: Duration,
    /// From SIGTERM to a task's end.
    pub stop_time: Duration,
    /// Whether a revoked task goes on where it stopped.
    pub checkpoints: bool,
    pub constraints: Vec<Constraint>,
    pub workload: Workload,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Behaviour {
    Declares,
    /// Declares demand, and accepts an offer even if it was rescinded during the reaction time.
    Slow,
    Open,
    /// Takes open offers, and never declines one.
    Hoards,
    /// Declares executors, and then tasks in them.
    Spark {
        executor: Resources,
        executors: u64,
    },
}

impl Behaviour {
    pub fn takes_open_offers(&self) -> bool {
        matches!(self, Self::Open | Self::Hoards)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Workload {
    Generated(Generated),
    Recorded(Arc<[Submission]>),
}

#[derive(Clone, Debug)]
pub(crate) struct Generated {
    /// With a rate and no number of tasks, this is `u64::MAX`.
    pub tasks: u64,
    /// Arrivals a second. Without it, all come at the start.
    pub rate: Option<f64>,
    pub shapes: Vec<Resources>,
    pub task_duration: Distribution,
    pub priority: i32,
}

impl Framework {
    /// About how many tasks it submits within `duration`.
    pub fn expected_tasks(&self, duration: Option<Duration>) -> f64 {
        match &self.workload {
            Workload::Recorded(all) => all.iter().map(|it| it.count as f64).sum(),
            Workload::Generated(it) => {
                let within = it.rate.zip(duration).map(|(rate, span)| rate * span.as_secs_f64());
                within.unwrap_or(f64::INFINITY).min(it.tasks as f64)
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub kind: FailureKind,
    pub at: Duration,
    /// `None` means that the failure is permanent.
    pub lasts: Option<Duration>,
    /// Indexes in the list of all agents, group after group.
    pub agents: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    /// The machines stop, and their tasks with them.
    Crash,
    /// The agents lose the master, and their tasks go on.
    Partition,
    Drain {
        deadline: Option<Duration>,
    },
    Master,
}
