//! Finds the latest attempt at each index of a job, or of a run of `allot run`.
//!
//! Only the latest run counts, so that results of different work are never mixed. The exception is
//! a run with `--indices`, which repeats a part of the run before it and is laid over that one.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use allot_jobs::{PARTIAL_RUN_LABEL, Trigger};
use allot_model::records::OWN_FRAMEWORKS;
use allot_sdk::{Operator, RefusalKind, api};

use crate::client::job::step_of;

/// The job scheduler and the master read the clock apart, so a run's first task may seem to be
/// launched this many microseconds before the run began.
const CLOCK_TOLERANCE: u64 = 50_000;
/// The most partial runs that are laid over a whole one.
const LAYERS: usize = 100;

/// By step and index. The step is empty except in a pipeline.
pub type Attempts = BTreeMap<(String, u64), api::TaskView>;

#[derive(Default)]
pub struct Found {
    pub attempts: Attempts,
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

fn run_number(task: &api::TaskView) -> Option<u64> {
    task.id.split('.').nth(2)?.parse().ok().filter(|_| is_of_job(task))
}

/// Whether it is an attempt at an index, and reached its agent.
fn is_attempt(task: &api::TaskView) -> bool {
    let is_dropped = task.status.as_ref().is_some_and(|it| it.state() == api::TaskState::Dropped);
    index_of(task).is_some() && !is_dropped && Trigger::of_key(step_of(task)).is_none()
}

struct Search<'a> {
    operator: &'a Operator,
    filter: api::HistoryFilter,
}

impl Search<'_> {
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

    async fn latest(&self) -> Result<Option<api::TaskView>, allot_sdk::Error> {
        let mut found = Vec::new();
        let keep = |task| {
            found.push(task);
            false
        };
        self.scan(self.filter.clone(), 100, keep).await?;
        Ok(found.into_iter().max_by_key(|it| it.launched_unix_micros))
    }

    /// The job's run in which `task` was launched. A job that is added again counts from 1 again.
    async fn run_of(
        &self,
        task: &api::TaskView,
        job: Option<&api::JobView>,
    ) -> Option<api::JobRun> {
        let number = run_number(task)?;
        let is_its_run = |it: &api::JobRun| {
            it.number == number
                && it.started_unix_micros <= task.launched_unix_micros + CLOCK_TOLERANCE
        };
        if let Some(run) = job.and_then(|it| it.runs.iter().find(|it| is_its_run(it))) {
            return Some(run.clone());
        }
        let past = self.operator.past_runs(&qualified(task), 500).await.ok()?;
        past.into_iter().filter_map(|it| it.run).find(is_its_run)
    }

    /// Every attempt of the run that `latest` belongs to. A service counts as one run.
    async fn attempts(
        &self,
        latest: &api::TaskView,
        run: Option<&api::JobRun>,
    ) -> Result<Vec<api::TaskView>, allot_sdk::Error> {
        let since = run.map(|it| it.started_unix_micros.saturating_sub(CLOCK_TOLERANCE));
        let number = run.map(|it| it.number);
        let filter =
            api::HistoryFilter { run: number, since_unix_micros: since, ..self.filter.clone() };
        let mut tasks = Vec::new();
        let keep = |task: api::TaskView| {
            let is_own = task.framework_id == latest.framework_id;
            if is_own && task.launched_unix_micros >= since.unwrap_or(0) {
                tasks.push(task);
            }
            is_own || run.is_some()
        };
        self.scan(filter, 5000, keep).await?;
        Ok(tasks)
    }
}

fn qualified(task: &api::TaskView) -> String {
    let view = api::JobView {
        name: task.job.clone(),
        owner: task.principal.clone(),
        ..Default::default()
    };
    allot_jobs::qualified_name(&view)
}

/// `text` is `NAME` or `OWNER/NAME`. Nothing is found if no such job or run has started a task, or
/// the cluster has no archive.
pub async fn find(operator: &Operator, text: &str, run: Option<u64>) -> anyhow::Result<Found> {
    let own = operator.identity().await?.map(|it| it.principal.to_string()).unwrap_or_default();
    let (owner, name) = text.split_once('/').unwrap_or((&own, text));
    let filter =
        api::HistoryFilter { job: name.into(), principal: owner.into(), run, ..Default::default() };
    let mut search = Search { operator, filter };
    let mut latest = match search.latest().await {
        Err(error) if error.refusal_kind() == Some(RefusalKind::Conflict) => None,
        found => found?,
    };
    // An admin may mean someone else's, but only where the name leaves no doubt.
    if latest.is_none()
        && name == text
        && let Some(job) = operator.job_named(text).await?.filter(|it| it.owner != own)
    {
        search.filter.principal = job.owner;
        latest = search.latest().await?;
    }

    let mut found = Found::default();
    if let Some(task) = latest.as_ref().filter(|it| is_of_job(it)) {
        found.job = operator.job_named(&qualified(task)).await?;
    }
    for layer in 0..LAYERS {
        let Some(last) = latest else { break };
        let run = search.run_of(&last, found.job.as_ref()).await;
        let mut tasks = search.attempts(&last, run.as_ref()).await?;
        tasks.sort_by_key(|it| std::cmp::Reverse(it.launched_unix_micros));
        let is_partial = match &run {
            Some(run) => run.left_out_count != 0,
            None => last.labels.contains_key(PARTIAL_RUN_LABEL),
        };
        let first_launch = tasks.last().map(|it| it.launched_unix_micros);
        for task in tasks {
            let key = (step_of(&task).to_string(), index_of(&task).unwrap_or_default());
            if let Entry::Vacant(free) = found.attempts.entry(key) {
                free.insert(task);
            }
        }
        if layer == 0 {
            found.run = run;
            found.is_partial = is_partial;
        }
        if !is_partial {
            break;
        }
        search.filter.run = None;
        search.filter.until_unix_micros = first_launch;
        latest = search.latest().await?;
    }
    Ok(found)
}
