//! Reads jobs from the scheduler, and says which job and run a task or a demand belongs to.

use std::fmt;
use std::sync::Arc;

use allot_jobs::Jobs;
use allot_model::records::{OWN_FRAMEWORKS, TaskRecord};
use allot_model::{DemandKey, FrameworkName, Grant, Refusal, RefusalKind};
use allot_sdk::api::{self, JobKind, JobState, JobView};

use super::{Source, lifetime};
use crate::request::PageError;

/// An owner's jobs run as the framework with this prefix and the owner's name.
const FRAMEWORK_PREFIX: &str = "allot.jobs.";

/// A job's name with its owner, who is empty on a master without credentials. It is written
/// `OWNER/NAME` or `NAME`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobName<'a> {
    pub owner: &'a str,
    pub name: &'a str,
}

impl<'a> JobName<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (owner, name) = text.split_once('/').unwrap_or(("", text));
        Self { owner, name }
    }

    pub fn of(job: &'a JobView) -> Self {
        Self { owner: &job.owner, name: &job.name }
    }

    pub fn in_framework(framework: &'a str, name: &'a str) -> Self {
        Self { owner: framework.strip_prefix(FRAMEWORK_PREFIX).unwrap_or_default(), name }
    }

    /// Other frameworks' job labels are not trusted.
    pub fn of_task(task: &'a TaskRecord) -> Option<Self> {
        let framework = task.framework_name.as_str();
        let labels = framework.starts_with(OWN_FRAMEWORKS).then_some(&task.spec.labels)?;
        Some(Self::in_framework(framework, labels.get(allot_jobs::JOB_LABEL)?))
    }

    pub fn of_demand(framework: &'a FrameworkName, key: &'a DemandKey) -> Option<Self> {
        Some(Self::in_framework(framework.as_str(), key.job(framework)?))
    }

    /// The name of its owner's framework, or an empty text if it has no owner.
    pub fn framework(self) -> String {
        if self.owner.is_empty() { String::new() } else { [FRAMEWORK_PREFIX, self.owner].concat() }
    }

    /// A filter without an owner selects every owner's job of that name.
    pub fn is_selected_by(self, filter: &str) -> bool {
        let filter = JobName::parse(filter);
        self.name == filter.name && (filter.owner.is_empty() || self.owner == filter.owner)
    }
}

impl fmt::Display for JobName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.owner.is_empty() {
            write!(f, "{}/", self.owner)?;
        }
        f.write_str(self.name)
    }
}

/// Which part of which run a job's task is an attempt at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt<'a> {
    pub run: u64,
    /// Empty unless the job is a pipeline, or the task is a notification.
    pub step: &'a str,
    pub index: u64,
}

impl<'a> Attempt<'a> {
    /// From the id `JOB.INDEX.RUN.TAG.rREVISION[.STEP]` of a batch or cron job's task. An old one may
    /// end with its tag.
    pub fn of(task_id: &'a str) -> Option<Self> {
        let mut parts = task_id.split('.');
        let index = parts.nth(1)?.parse().ok()?;
        let run = parts.next()?.parse().ok().filter(|&it| it != 0)?;
        Some(Self { run, index, step: parts.nth(2).unwrap_or_default() })
    }

    /// For a task of any kind of job. A service's ids end with the tag, and name no run.
    pub fn of_any_job(task_id: &'a str) -> Option<Self> {
        task_id.split('.').nth(4).and_then(|_| Self::of(task_id))
    }

    pub fn is_notification(self) -> bool {
        matches!(self.step, "on_failure" | "on_success")
    }
}

/// In the API, a run is running even while none of its tasks can start. Like the command line, the
/// pages show such a job as waiting, and give its state to its open runs and their steps.
fn as_shown(mut job: JobView) -> JobView {
    let waits = job.running == 0 && job.waiting != 0 && !job.waiting_because.is_empty();
    if waits && job.state() == JobState::Running && job.kind() != JobKind::Service {
        job.set_state(JobState::Waiting);
    }
    let state = job.state();
    if matches!(state, JobState::Waiting | JobState::Unschedulable) {
        for run in job.runs.iter_mut().filter(|it| it.state() == JobState::Running) {
            run.set_state(state);
            let steps = run.steps.iter_mut().filter_map(|it| it.run.as_mut());
            steps.filter(|it| it.state() == JobState::Running).for_each(|it| it.set_state(state));
        }
    }
    job
}

impl Source {
    fn scheduler(&self) -> Result<Jobs, Refusal> {
        let none = || Refusal::new(RefusalKind::NotFound, "this master runs no job scheduler");
        (self.current_jobs)().ok_or_else(none)
    }

    /// All jobs, by name, without their instances.
    pub async fn jobs(&self) -> Result<Arc<Vec<JobView>>, PageError> {
        let make = |_| async {
            let scheduler = self.scheduler()?;
            let mut jobs = Vec::new();
            let mut token = String::new();
            loop {
                let page = scheduler.list(&None, api::Page { size: 0, token }).await?;
                jobs.extend(page.jobs.into_iter().map(as_shown));
                token = page.next_page_token;
                if token.is_empty() {
                    let lifetime = lifetime(jobs.len(), 2000);
                    return Ok((jobs, lifetime));
                }
            }
        };
        self.caches.jobs.get((), make).await
    }

    /// The job with exactly this name.
    pub async fn job(
        &self,
        grant: &Option<Arc<Grant>>,
        job: JobName<'_>,
    ) -> Result<JobView, PageError> {
        // The scheduler prefers the caller's own job, but a link must mean the same to everyone.
        let caller = grant.clone().filter(|_| !job.owner.is_empty());
        let request = api::GetJobRequest { job: job.to_string(), exact: true };
        Ok(as_shown(self.scheduler()?.view(&caller, request).await?))
    }

    /// Never cache this: it has private values for some viewers.
    pub async fn definition(
        &self,
        grant: &Option<Arc<Grant>>,
        job: JobName<'_>,
        revision: Option<u64>,
    ) -> Result<api::JobDefinition, PageError> {
        let request = api::ShowJobRequest { job: job.to_string(), revision };
        Ok(self.scheduler()?.definition(grant, request).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_none_of_whose_tasks_can_start_does_not_read_as_running() {
        use JobState::{Running, Succeeded, Unschedulable, Waiting};
        let run = |state: JobState| api::JobRun { state: state.into(), ..Default::default() };
        let step = |state| api::JobStepRun { run: Some(run(state)), ..Default::default() };
        for (state, running, because, shown) in [
            (Running, 0, "no room", Waiting),
            (Unschedulable, 0, "too large", Unschedulable),
            (Running, 1, "no room", Running),
            (Running, 0, "", Running),
        ] {
            let job = as_shown(JobView {
                kind: JobKind::Batch.into(),
                state: state.into(),
                running,
                waiting: 1,
                waiting_because: because.into(),
                runs: vec![api::JobRun {
                    steps: vec![step(Succeeded), step(Running)],
                    ..run(Running)
                }],
                ..Default::default()
            });
            assert_eq!((job.state(), job.runs[0].state()), (shown, shown));
            assert_eq!(job.runs[0].steps, [step(Succeeded), step(shown)]);
        }
    }

    #[test]
    fn a_tasks_id_names_its_run_step_and_index() {
        let attempt = |run, step, index| Some(Attempt { run, step, index });
        assert_eq!(Attempt::of("sweep.7.2.abc1.r3"), attempt(2, "", 7));
        assert_eq!(Attempt::of("sweep.7.2.abc1"), attempt(2, "", 7));
        assert_eq!(Attempt::of("nightly.0.12.abc1.r1.train"), attempt(12, "train", 0));
        assert_eq!(Attempt::of_any_job("web.3.1.abc1"), None);
    }
}
