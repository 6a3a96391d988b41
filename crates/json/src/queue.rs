//! The runs and jobs that wait or run.

use allot_model::records::OWN_FRAMEWORKS;
use allot_proto::v1::{self as api, FrameworkState, JobState};
use serde::Serialize;

use crate::job::state_word;
use crate::{Amounts, enum_word, non_empty, seconds};

/// One row of `allot queue`.
#[derive(Clone, Debug, Serialize)]
pub struct QueueEntry {
    pub name: String,
    pub owner: Option<String>,
    /// A job's kind, or `run` for any other framework.
    pub kind: String,
    pub role: String,
    pub state: String,
    pub running: u64,
    pub waiting: u64,
    /// For each task.
    pub resources: Amounts,
    pub waited_seconds: Option<f64>,
    pub reason: Option<String>,
    /// The reason in a few words.
    pub brief_reason: Option<String>,
}

/// The master explains a limited number of demands in one answer.
const UNEXPLAINED: &str = "ask `allot explain`";

fn longest_wait(demands: &[&api::Explanation]) -> Option<f64> {
    demands.iter().map(|it| it.waited_millis).max().map(seconds)
}

/// The demand that the reason is about.
fn worst<'a>(demands: &[&'a api::Explanation]) -> Option<&'a api::Explanation> {
    demands.iter().copied().max_by_key(|it| (it.blocked, it.waited_millis))
}

fn brief(demands: &[&api::Explanation]) -> Option<String> {
    non_empty(worst(demands)?.brief.clone())
}

/// The average of each amount over `tasks` tasks.
fn for_each(total: &api::Resources, tasks: u64) -> api::Resources {
    let part = |amount: u64| amount / tasks.max(1);
    let custom = total.custom_millis.iter().map(|(name, &amount)| (name.clone(), part(amount)));
    api::Resources {
        cpu_millis: part(total.cpu_millis),
        mem_bytes: part(total.mem_bytes),
        disk_bytes: part(total.disk_bytes),
        port_count: part(total.port_count),
        custom_millis: custom.collect(),
        ..Default::default()
    }
}

impl QueueEntry {
    /// `None` for a job that has ended, is stopped or is between its scheduled runs.
    pub fn of_job(job: &api::JobView, demands: &[&api::Explanation]) -> Option<Self> {
        use JobState::{
            Failed, Failing, Running, Scheduled, Starting, Stopped, Succeeded, Waiting,
        };
        let state = match job.state() {
            Succeeded | Failed | Stopped | Scheduled | Failing
                if job.running + job.waiting == 0 =>
            {
                return None;
            }
            Running | Starting if job.running == 0 && job.waiting != 0 => Waiting,
            state => state,
        };
        let reason = if job.waiting != 0 {
            non_empty(job.waiting_because.clone()).or(Some(UNEXPLAINED.into()))
        } else {
            (state != Running || job.running == 0).then(|| job.summary.clone())
        };
        Some(Self {
            name: job.name.clone(),
            owner: non_empty(job.owner.clone()),
            kind: enum_word(job.kind().as_str_name(), "JOB_KIND_"),
            role: job.role.clone(),
            state: state_word(state),
            running: job.running,
            waiting: job.waiting,
            resources: job.resources.clone().into(),
            waited_seconds: longest_wait(demands),
            brief_reason: brief(demands).filter(|_| job.waiting != 0).or_else(|| reason.clone()),
            reason,
        })
    }

    /// `None` for a framework with no live or waiting task, and for the job scheduler's.
    pub fn of_run(run: &api::FrameworkView, demands: &[&api::Explanation]) -> Option<Self> {
        let info = run.info.as_ref().filter(|it| !it.name.starts_with(OWN_FRAMEWORKS))?;
        if run.live_tasks == 0 && run.waiting_tasks == 0 {
            return None;
        }
        let worst = worst(demands);
        let demand = worst.and_then(|it| it.demand.as_ref());
        let state = match run.state() {
            FrameworkState::Removed => JobState::Stopping,
            _ if run.live_tasks != 0 => JobState::Running,
            _ if worst.is_some_and(|it| it.blocked) => JobState::Unschedulable,
            _ => JobState::Waiting,
        };
        let reason = if run.state() == FrameworkState::Disconnected {
            Some("its client is not connected, so no more tasks start".into())
        } else {
            let unexplained = || (run.waiting_tasks != 0).then(|| UNEXPLAINED.into());
            worst.map(|it| it.summary.clone()).or_else(unexplained)
        };
        let brief_reason = match run.state() {
            FrameworkState::Disconnected => Some("its client is not connected".into()),
            _ => brief(demands).or_else(|| reason.clone()),
        };
        let average = || run.used.as_ref().map(|used| for_each(used, run.live_tasks));
        let role = demand.and_then(|it| non_empty(it.role.clone()));
        Some(Self {
            name: info.name.clone(),
            owner: non_empty(run.principal.clone()),
            kind: "run".into(),
            role: role.or_else(|| info.roles.first().cloned()).unwrap_or_default(),
            state: state_word(state),
            running: run.live_tasks,
            waiting: run.waiting_tasks,
            resources: demand.and_then(|it| it.shape.clone()).or_else(average).into(),
            waited_seconds: longest_wait(demands),
            brief_reason,
            reason,
        })
    }
}
