//! Finds a job's latest task, for `allot job logs` and `allot logs`.

use allot_jobs::{STEP_LABEL, Trigger};
use allot_sdk::{Operator, RefusalKind, TaskId, TaskQuery, api};
use anyhow::bail;

/// Which of a job's tasks to look among.
#[derive(Default, clap::Args)]
pub struct Among {
    /// Which instance or index [default: the one that started last]
    index: Option<u64>,
    /// Which step, or on_failure or on_success for a notification
    #[arg(long, value_name = "NAME")]
    step: Option<String>,
    /// Which run [default: the latest in which such a task started]
    #[arg(long, value_name = "N")]
    run: Option<u64>,
}

/// A task's step. For a notification that is the name of its section.
pub fn step_of(task: &api::TaskView) -> &str {
    // A task of a job without steps may have a label of that name, but has no step in its id.
    task.labels
        .get(STEP_LABEL)
        .filter(|it| task.id.split('.').nth(5) == Some(it))
        .map_or("", |it| it)
}

impl Among {
    fn has(&self, job: &str, task: &api::TaskView) -> bool {
        let mut parts = task.id.split('.');
        let is_of_job = parts.next() == Some(job);
        let mut next_is = |wanted: Option<u64>| {
            let found = parts.next().and_then(|it| it.parse().ok());
            wanted.is_none() || wanted == found
        };
        let is_step = match &self.step {
            Some(step) => step == step_of(task),
            None => Trigger::of_key(step_of(task)).is_none(),
        };
        is_of_job && next_is(self.index) && next_is(self.run) && is_step
    }

    fn describe(&self) -> String {
        let index = self.index.map(|it| format!(" with the index {it}"));
        let step = self.step.as_ref().map(|it| format!(" in the step {it}"));
        [index, step, self.run.map(|it| format!(" in run {it}"))].into_iter().flatten().collect()
    }
}

/// The task that was launched last. The job may be gone.
pub async fn latest_task(operator: &Operator, text: &str, among: &Among) -> anyhow::Result<TaskId> {
    let job = match operator.job(text).await {
        Err(error) if error.refusal_kind() == Some(RefusalKind::NotFound) => Err(error),
        found => Ok(found?),
    };
    let (owner, name) = match &job {
        Ok(job) => (&*job.owner, &*job.name),
        Err(_) => text.split_once('/').unwrap_or(("", text)),
    };
    let mut tasks = match &job {
        Ok(job) => operator.tasks(TaskQuery::default().framework(&job.framework)).await?,
        Err(_) => Vec::new(),
    };
    tasks.retain(|it| among.has(name, it));
    let Among { index, run, .. } = *among;
    let filter = api::HistoryFilter {
        job: name.into(),
        principal: owner.into(),
        index,
        run,
        ..Default::default()
    };
    let mut history = operator.history(filter).latest_first().page_size(100);
    while tasks.is_empty() {
        match history.next().await {
            Ok(Some(page)) => tasks.extend(page.into_iter().filter(|it| among.has(name, it))),
            // The cluster has no archive.
            Err(error) if error.refusal_kind() == Some(RefusalKind::Conflict) => break,
            Err(error) => return Err(error.into()),
            Ok(None) => break,
        }
    }
    let Some(task) = tasks.into_iter().max_by_key(|it| it.launched_unix_micros) else {
        let api::JobView { name, runs, .. } = job?;
        let steps =
            Vec::from_iter(runs.iter().take(1).flat_map(|it| &it.steps).map(|it| &*it.name));
        if let Some(step) = among.step.as_deref().filter(|it| Trigger::of_key(it).is_none())
            && !steps.is_empty()
            && !steps.contains(&step)
        {
            bail!("{name} has no step {step:?}; it has {}", steps.join(", "));
        }
        bail!(
            "no task of {name}{} has started, or the archive no longer has one",
            among.describe()
        );
    };
    if among.step.is_none() && !step_of(&task).is_empty() {
        tracing::warn!(
            "this is the output of {} alone; give --step or an index for another",
            task.name
        );
    } else if index.is_none() && among.step.is_none() && job.is_ok_and(|it| it.count > 1) {
        tracing::warn!("this is the output of {} alone; give an index for another", task.name);
    }
    Ok(task.id.parse()?)
}
