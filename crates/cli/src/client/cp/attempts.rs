//! Finds the latest attempt at each index of a job, or of a run of `allot run`.
//!
//! Only the latest run counts, so that results of different work are never mixed. The exception is
//! a run with `--indices`, which repeats a part of the run before it and is laid over that one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use allot_jobs::{PARTIAL_RUN_LABEL, Trigger};
use allot_model::Indices;
use allot_model::records::OWN_FRAMEWORKS;
use allot_sdk::api::{JobKind, JobState};
use allot_sdk::{Operator, RefusalKind, api};
use anyhow::bail;

use crate::client::job::step_of;
use crate::run::SIZE_LABEL;

/// The job scheduler and the master read the clock apart, so a run's first task may seem to be
/// launched this many microseconds before the run began.
const CLOCK_TOLERANCE: u64 = 50_000;
/// The most partial runs that are laid over a whole one.
const LAYERS: usize = 100;

/// A step and an index. The step is empty except in a pipeline.
pub type Key = (String, u64);

#[derive(Default)]
pub struct Found {
    pub attempts: BTreeMap<Key, api::TaskView>,
    /// For each step, the indices that the runs have. They need not have an attempt.
    pub expected: BTreeMap<String, Indices>,
    /// The indices whose attempts are from before the latest run.
    pub earlier: Indices,
    /// The job, if it still exists and the latest run is one of its runs.
    pub job: Option<api::JobView>,
    /// The latest run, if it is a job's.
    pub run: Option<api::JobRun>,
    pub is_partial: bool,
}

fn is_of_job(task: &api::TaskView) -> bool {
    task.framework_name.starts_with(OWN_FRAMEWORKS)
}

fn index_of(task: &api::TaskView) -> Option<u64> {
    // A job's ids begin with JOB.INDEX, and a run's with NAME-RANDOM.INDEX.
    task.id.get(task.job.len()..)?.split('.').nth(1)?.parse().ok()
}

pub fn state_of(task: &api::TaskView) -> api::TaskState {
    task.status.as_ref().map(|it| it.state()).unwrap_or_default()
}

/// Whether it is an attempt at an index, and reached its agent.
fn is_attempt(task: &api::TaskView) -> bool {
    index_of(task).is_some()
        && state_of(task) != api::TaskState::Dropped
        && Trigger::of_key(step_of(task)).is_none()
}

fn is_in_run(task: &api::TaskView, run: &api::JobRun) -> bool {
    is_of_job(task)
        && task.id.split('.').nth(2) == Some(&run.number.to_string())
        && run.started_unix_micros <= task.launched_unix_micros + CLOCK_TOLERANCE
}

fn indices_of(ranges: &[&[api::IndexRange]]) -> Indices {
    let mut all = Indices::default();
    ranges.concat().iter().for_each(|it| all.insert_all(&Indices::of(it.first..it.last + 1)));
    all
}

struct Search<'a> {
    operator: &'a Operator,
    /// The name and the owner.
    filter: api::HistoryFilter,
    job: Option<api::JobView>,
}

impl Search<'_> {
    fn qualified_name(&self) -> String {
        let api::HistoryFilter { job, principal, .. } = &self.filter;
        if principal.is_empty() { job.clone() } else { format!("{principal}/{job}") }
    }

    /// Calls `each` with every attempt that matches, the latest first, until it has returned false
    /// and the page is over.
    async fn scan(
        &self,
        filter: api::HistoryFilter,
        page_size: u32,
        mut each: impl FnMut(api::TaskView) -> bool,
    ) -> Result<(), allot_sdk::Error> {
        let mut history = self.operator.history(filter).latest_first().page_size(page_size);
        let mut goes_on = true;
        while goes_on && let Some(page) = history.next().await? {
            page.into_iter().filter(is_attempt).for_each(|task| goes_on &= each(task));
        }
        Ok(())
    }

    /// The attempt that was launched last, in that run or before that time.
    async fn latest(
        &self,
        run: Option<u64>,
        until: Option<u64>,
    ) -> Result<Option<api::TaskView>, allot_sdk::Error> {
        let mut found = Vec::new();
        let keep = |task| {
            found.push(task);
            false
        };
        let filter = api::HistoryFilter { run, until_unix_micros: until, ..self.filter.clone() };
        self.scan(filter, 100, keep).await?;
        Ok(found.into_iter().max_by_key(|it| it.launched_unix_micros))
    }

    /// The run in which a job's task was launched. A job that is added again counts from 1 again.
    async fn run_of(&self, task: &api::TaskView) -> Option<api::JobRun> {
        let mut kept = self.job.iter().flat_map(|it| &it.runs);
        if let Some(run) = kept.find(|it| is_in_run(task, it)) {
            return Some(run.clone());
        }
        let name = Some(self.qualified_name()).filter(|_| is_of_job(task))?;
        let past = self.operator.past_runs(&name, 500).await.ok()?;
        past.into_iter().filter_map(|it| it.run).find(|it| is_in_run(task, it))
    }

    /// Every attempt of the run that `latest` belongs to, the latest first. A service counts as one
    /// run.
    async fn attempts(
        &self,
        latest: &api::TaskView,
        run: Option<&api::JobRun>,
    ) -> Result<Vec<api::TaskView>, allot_sdk::Error> {
        let since = run.map(|it| it.started_unix_micros.saturating_sub(CLOCK_TOLERANCE));
        let mut filter = api::HistoryFilter { since_unix_micros: since, ..self.filter.clone() };
        filter.run = run.map(|it| it.number);
        filter.until_unix_micros = Some(latest.launched_unix_micros + 1).filter(|_| run.is_none());
        let mut tasks = Vec::new();
        let keep = |task: api::TaskView| {
            let is_own = task.framework_id == latest.framework_id;
            if is_own && run.is_none_or(|run| is_in_run(&task, run)) {
                tasks.push(task);
            }
            is_own || run.is_some()
        };
        self.scan(filter, 5000, keep).await?;
        tasks.sort_by_key(|it| Reverse(it.launched_unix_micros));
        Ok(tasks)
    }

    /// An attempt of the latest run. That need not be the latest attempt, because an earlier run
    /// can be resumed. It fails if that run has none.
    async fn of_latest_run(&self, last: api::TaskView) -> anyhow::Result<api::TaskView> {
        let name = &self.filter.job;
        let frameworks = self.operator.frameworks().await?;
        let waits = frameworks.iter().any(|it| {
            it.state() != api::FrameworkState::Removed
                && it.principal == self.filter.principal
                && it.info.as_ref().is_some_and(|info| info.name == *name)
                && it.id != last.framework_id
                && it.live_tasks == 0
                && it.waiting_tasks != 0
        });
        if waits {
            bail!("the latest run of {name} has started no task");
        }
        let is_later = |it: &&api::JobView| {
            is_of_job(&last) || it.changed_unix_micros > last.launched_unix_micros
        };
        let has_runs = |it: &&api::JobView| it.kind() != JobKind::Service;
        let Some(job) = self.job.as_ref().filter(is_later).filter(has_runs) else {
            return Ok(last);
        };
        let is_due = job.run_is_queued && job.kind() == JobKind::Batch;
        if let Some(run) = job.runs.first().filter(|it| !is_due || it.ended_unix_micros.is_none())
            && let Some(task) = self.latest(Some(run.number), None).await?
            && is_in_run(&task, run)
        {
            return Ok(task);
        }
        match job.runs.iter().find(|run| is_in_run(&last, run)).map(|it| it.number) {
            Some(earlier) => bail!(
                "the latest run of {name} has started no task; for an earlier one, add --run {earlier}"
            ),
            None => bail!("the latest run of {name} has started no task"),
        }
    }

    /// Adds what `found` lacks from one run. Returns when that run first launched a task, if it
    /// repeats a part of the run before it.
    async fn add_run(
        &self,
        found: &mut Found,
        last: &api::TaskView,
    ) -> anyhow::Result<Option<u64>> {
        let run = self.run_of(last).await;
        let mut tasks = self.attempts(last, run.as_ref()).await?;
        let is_latest = found.attempts.is_empty();
        let first = tasks.last().unwrap_or(last);
        // A job's later runs with `indices` stand alone. A repetition goes into the run itself.
        let is_first_run = run.as_ref().is_none_or(|it| it.number == 1);
        let is_partial = first.labels.contains_key(PARTIAL_RUN_LABEL);
        let began = Some(first.launched_unix_micros).filter(|_| is_partial && is_first_run);

        for (step, part) in run.iter().flat_map(allot_jobs::parts) {
            let pending = indices_of(&[&part.pending]);
            // An edit has made the step start over, or one of the steps before it.
            let is_void = |it: &api::TaskView| {
                let has_succeeded = state_of(it) == api::TaskState::Finished;
                part.state() == JobState::Blocked
                    || (has_succeeded && index_of(it).is_some_and(|index| pending.contains(index)))
            };
            tasks.retain(|it| step_of(it) != step || !is_void(it));
            let expected = match part.left_out_count {
                0 => Indices::of(0..part.count),
                _ => indices_of(&[&part.succeeded, &part.failed, &part.running, &part.pending]),
            };
            // A smaller count has dropped the others.
            tasks.retain(|it| {
                step_of(it) != step || index_of(it) < Some(part.count + part.left_out_count)
            });
            found.expected.entry(step.into()).or_default().insert_all(&expected);
        }
        let size = last.labels.get(SIZE_LABEL).and_then(|it| it.parse().ok());
        if let Some(size) = size.filter(|_| !is_partial && !is_of_job(last)) {
            found.expected.entry(String::new()).or_default().insert_all(&Indices::of(0..size));
        }

        let superseded = if is_latest { None } else { found.run.as_ref() };
        let superseded = superseded.map(|it| indices_of(&[&it.pending])).unwrap_or_default();
        for task in tasks {
            let key = (step_of(&task).to_string(), index_of(&task).unwrap_or_default());
            if !found.attempts.contains_key(&key) && !superseded.contains(key.1) {
                if !is_latest {
                    found.earlier.insert(key.1);
                }
                found.attempts.insert(key, task);
            }
        }
        if is_latest {
            found.job = self.job.clone().filter(|_| is_of_job(last));
            found.run = run;
            found.is_partial = is_partial;
        }
        Ok(began)
    }
}

/// `text` is `NAME` or `OWNER/NAME`. Nothing is found if no such job or run has started a task, or
/// the cluster has no archive.
pub async fn find(operator: &Operator, text: &str, run: Option<u64>) -> anyhow::Result<Found> {
    let own = operator.identity().await?.map(|it| it.principal.to_string()).unwrap_or_default();
    let (owner, name) = text.split_once('/').unwrap_or((&own, text));
    let filter =
        api::HistoryFilter { job: name.into(), principal: owner.into(), ..Default::default() };
    let mut search = Search { operator, filter, job: None };
    let mut latest = match search.latest(run, None).await {
        Err(error) if error.refusal_kind() == Some(RefusalKind::Conflict) => {
            return Ok(Found::default());
        }
        found => found?,
    };
    // An admin may mean someone else's, but only where the name leaves no doubt.
    if latest.is_none()
        && name == text
        && let Ok(Some(job)) = operator.job_named(text).await
    {
        search.filter.principal = job.owner;
        latest = search.latest(run, None).await?;
    }
    let mut found = Found::default();
    let Some(mut last) = latest else { return Ok(found) };
    // A master may run no job scheduler.
    search.job = operator.job_named(&search.qualified_name()).await.unwrap_or_default();
    if run.is_none() {
        last = search.of_latest_run(last).await?;
    }

    for _ in 0..LAYERS {
        let Some(began) = search.add_run(&mut found, &last).await? else { break };
        // A job that has been removed is not continued, and neither is a pipeline.
        let goes_on = |it: &api::TaskView| {
            let mut runs = search.job.iter().flat_map(|job| &job.runs);
            !is_of_job(it) || runs.any(|run| run.steps.is_empty() && is_in_run(it, run))
        };
        match search.latest(None, Some(began)).await?.filter(goes_on) {
            Some(earlier) => last = earlier,
            None => break,
        }
    }
    Ok(found)
}
