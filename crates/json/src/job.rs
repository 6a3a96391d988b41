//! Jobs, their plans and their endpoints.

use allot_proto::v1 as api;
use serde::Serialize;

use crate::{Amounts, Timestamp, enum_word, non_empty};

/// One row of `allot job list`, and the answer of `allot job status`.
#[derive(Clone, Debug, Serialize)]
pub struct Job {
    pub name: String,
    pub kind: String,
    pub state: String,
    pub summary: String,
    pub role: String,
    pub owner: Option<String>,
    pub framework: String,
    pub revision: u64,
    pub count: u64,
    pub done: u64,
    pub running: u64,
    pub resources: Amounts,
    pub after: Vec<String>,
    pub update: Option<Update>,
    pub rolled_back: Option<RolledBack>,
    pub schedule: Option<String>,
    pub next_run_at: Option<Timestamp>,
    pub skipped_runs: u64,
    pub run_is_queued: bool,
    pub last_failure: Option<String>,
    pub changed_at: Timestamp,
    pub instances: Vec<Instance>,
    pub runs: Vec<Run>,
    pub waiting: u64,
    pub waiting_because: Option<String>,
    pub revisions: Vec<Revision>,
    pub pending_notifications: u32,
    pub notification_error: Option<String>,
}

/// How one revision of a job came about.
#[derive(Clone, Debug, Serialize)]
pub struct Revision {
    pub number: u64,
    pub made_at: Timestamp,
    pub author: Option<String>,
    pub summary: String,
    pub is_kept: bool,
}

/// The progress of a service's rolling update.
#[derive(Clone, Debug, Serialize)]
pub struct Update {
    pub from_revision: u64,
    pub updated: u64,
    pub failures: u64,
}

/// A revision that was rolled back, and why.
#[derive(Clone, Debug, Serialize)]
pub struct RolledBack {
    pub revision: u64,
    pub reason: String,
}

/// One instance of a service, or one running index of a batch job.
#[derive(Clone, Debug, Serialize)]
pub struct Instance {
    pub index: u64,
    pub state: String,
    pub task_id: Option<String>,
    pub hostname: Option<String>,
    pub ports: Vec<u32>,
    pub outdated: bool,
    pub moving: bool,
    pub failures: u32,
    pub step: Option<String>,
}

/// Ranges of indices, each as `[first, last]`.
pub type Ranges = Vec<[u64; 2]>;

/// One run of a batch or cron job.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    pub number: u64,
    pub state: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub count: u64,
    pub succeeded_count: u64,
    pub failed_count: u64,
    pub succeeded: Ranges,
    pub failed: Ranges,
    pub running: Ranges,
    pub pending: Ranges,
    pub revisions: Vec<RevisionIndices>,
    pub left_out_count: u64,
    pub steps: Vec<Step>,
}

/// One step of a pipeline's run. It has a run's fields, for its own indices.
#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub name: String,
    pub after: Vec<String>,
    #[serde(flatten)]
    pub run: Run,
}

/// The indices that ran under one revision of the job.
#[derive(Clone, Debug, Serialize)]
pub struct RevisionIndices {
    pub revision: u64,
    pub indices: Ranges,
}

/// A job's state as JSON spells it, such as `rolling_back`.
pub fn state_word(state: api::JobState) -> String {
    enum_word(state.as_str_name(), "JOB_STATE_")
}

impl From<api::JobRun> for Run {
    fn from(run: api::JobRun) -> Self {
        let ranges =
            |all: Vec<api::IndexRange>| all.into_iter().map(|it| [it.first, it.last]).collect();
        let step = |api::JobStepRun { name, after, run }| Step {
            name,
            after,
            run: run.unwrap_or_default().into(),
        };
        Self {
            state: state_word(run.state()),
            number: run.number,
            started_at: Timestamp::from_micros(run.started_unix_micros),
            ended_at: run.ended_unix_micros.map(Timestamp::from_micros),
            count: run.count,
            succeeded_count: run.succeeded_count,
            failed_count: run.failed_count,
            succeeded: ranges(run.succeeded),
            failed: ranges(run.failed),
            running: ranges(run.running),
            pending: ranges(run.pending),
            revisions: (run.revisions.into_iter())
                .map(|it| RevisionIndices { revision: it.revision, indices: ranges(it.indices) })
                .collect(),
            left_out_count: run.left_out_count,
            steps: run.steps.into_iter().map(step).collect(),
        }
    }
}

impl From<api::JobView> for Job {
    fn from(view: api::JobView) -> Self {
        let instance = |it: api::JobInstance| Instance {
            state: enum_word(it.state().as_str_name(), "STATE_"),
            index: it.index,
            task_id: non_empty(it.task_id),
            hostname: non_empty(it.hostname),
            ports: it.ports,
            outdated: it.outdated,
            moving: it.moving,
            failures: it.failures,
            step: non_empty(it.step),
        };
        let made = |it: api::JobRevisionView| Revision {
            number: it.number,
            made_at: Timestamp::from_micros(it.made_unix_micros),
            author: non_empty(it.author),
            summary: it.summary,
            is_kept: it.is_kept,
        };
        let revision = view.rolled_back_revision;
        Self {
            kind: enum_word(view.kind().as_str_name(), "JOB_KIND_"),
            state: state_word(view.state()),
            name: view.name,
            summary: view.summary,
            role: view.role,
            owner: non_empty(view.owner),
            framework: view.framework,
            revision: view.revision,
            count: view.count,
            done: view.done,
            running: view.running,
            resources: view.resources.into(),
            after: view.after,
            update: view.update.map(|api::JobUpdate { from_revision, updated, failures }| Update {
                from_revision,
                updated,
                failures,
            }),
            rolled_back: (revision != 0)
                .then_some(RolledBack { revision, reason: view.rolled_back_because }),
            schedule: non_empty(view.schedule),
            next_run_at: view.next_run_unix_micros.map(Timestamp::from_micros),
            skipped_runs: view.skipped_runs,
            run_is_queued: view.run_is_queued,
            last_failure: non_empty(view.last_failure),
            changed_at: Timestamp::from_micros(view.changed_unix_micros),
            instances: view.instances.into_iter().map(instance).collect(),
            runs: view.runs.into_iter().map(Into::into).collect(),
            waiting: view.waiting,
            waiting_because: non_empty(view.waiting_because),
            revisions: view.revisions.into_iter().map(made).collect(),
            pending_notifications: view.pending_notifications,
            notification_error: non_empty(view.notification_error),
        }
    }
}

/// The answer of `allot job plan`.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub blocked: bool,
    pub differences: Vec<Difference>,
    pub fits: Option<bool>,
    pub is_new: bool,
    pub name: String,
    pub needed: u64,
    pub obstacle: Option<String>,
    pub replaces: u64,
    pub revision: u64,
    pub room: Option<u64>,
    pub starts: u64,
    pub stops: u64,
}

/// One key of a job file whose value changes.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub after: Option<String>,
    pub before: Option<String>,
    pub key: String,
}

impl Plan {
    /// The master's plan for the job called `name`.
    pub fn new(name: String, plan: api::JobPlan) -> Self {
        let difference = |it: api::job_plan::Difference| Difference {
            after: non_empty(it.after),
            before: non_empty(it.before),
            key: it.key,
        };
        Self {
            blocked: plan.blocked,
            differences: plan.differences.into_iter().map(difference).collect(),
            fits: plan.room.map(|room| room >= plan.needed),
            is_new: plan.is_new,
            name,
            needed: plan.needed,
            obstacle: non_empty(plan.obstacle),
            replaces: plan.replaces,
            revision: plan.revision,
            room: plan.room,
            starts: plan.starts,
            stops: plan.stops,
        }
    }
}

/// One row of `allot job endpoints`.
#[derive(Clone, Debug, Serialize)]
pub struct Endpoint {
    pub address: String,
    pub hostname: String,
    pub index: u64,
    pub ports: Vec<u32>,
    pub task_id: String,
}

impl From<api::Endpoint> for Endpoint {
    fn from(api::Endpoint { address, hostname, index, ports, task_id }: api::Endpoint) -> Self {
        Self { address, hostname, index, ports, task_id }
    }
}
