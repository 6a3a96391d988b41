//! Copies one path from every index of a run or a job, and says what is missing or unfinished.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use allot_model::Indices;
use allot_model::display::counted;
use allot_sdk::{Operator, RefusalKind, api};
use anyhow::{Context, ensure};
use futures_util::stream::{self, StreamExt};

use super::attempts::Found;
use super::copy_from_task;
use crate::client::output;
use crate::failure::escaped;

/// How many sandboxes are read at once.
const AT_ONCE: usize = 8;
/// How many different errors are printed.
const CAUSES_SHOWN: usize = 5;

/// Indices by step.
#[derive(Default)]
struct Tally(BTreeMap<String, Indices>);

impl Tally {
    fn add(&mut self, step: &str, index: u64) {
        self.0.entry(step.into()).or_default().insert(index);
    }

    fn count(&self) -> u64 {
        self.0.values().map(Indices::count).sum()
    }

    /// Such as `index 2,4-5`, or `train 2,4-5; report 0`.
    fn describe(&self) -> String {
        let of_step = |(step, indices): (&String, &Indices)| {
            format!("{} {indices}", if step.is_empty() { "index" } else { step })
        };
        Vec::from_iter(self.0.iter().map(of_step)).join("; ")
    }

    fn warn(&self, what: &str) {
        if self.count() != 0 {
            tracing::warn!("{}", escaped(&format!("{}: {what}", self.describe())));
        }
    }
}

/// The indices of the latest run that have no attempt in it.
fn unstarted(found: &Found, step: Option<&str>, with_path: impl Fn(&str) -> bool) -> Tally {
    let mut tally = Tally::default();
    let steps = found.run.iter().flat_map(allot_jobs::parts);
    for (name, run) in steps.filter(|it| step.is_none_or(|step| step == it.0) && with_path(it.0)) {
        let since = run.started_unix_micros;
        let has_attempt = |index: &u64| {
            let attempt = found.attempts.get(&(name.into(), *index));
            attempt.is_some_and(|it| !found.is_partial || it.launched_unix_micros >= since)
        };
        let pending = run.pending.iter().flat_map(|it| it.first..=it.last);
        pending.filter(|it| !has_attempt(it)).for_each(|index| tally.add(name, index));
    }
    tally
}

fn is_absent(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<allot_sdk::Error>();
    error.is_some_and(|it| it.refusal_kind() == Some(RefusalKind::NotFound))
}

/// Copies `path` of index 3 to `destination/3/`, or in a pipeline to `destination/STEP/3/`. With
/// `step`, only that step's indices are copied, and its name is left out.
pub async fn collect(
    operator: &Operator,
    found: &Found,
    step: Option<&str>,
    path: &str,
    destination: &Path,
) -> anyhow::Result<()> {
    let attempts = found.attempts.iter().filter(|((name, _), _)| step.is_none_or(|it| it == name));
    let copies = stream::iter(attempts).map(async |((name, index), task)| {
        let mut directory = PathBuf::from(destination);
        directory.extend(Some(name).filter(|it| step.is_none() && !it.is_empty()));
        directory.push(index.to_string());
        let copied = async {
            std::fs::create_dir_all(&directory)
                .with_context(|| format!("cannot make {}", directory.display()))?;
            copy_from_task(operator, &task.id.parse()?, path, &directory).await
        };
        let copied = copied.await;
        if copied.is_err() {
            // These succeed only if nothing is in the directories.
            let made = directory.ancestors().take_while(|it| *it != destination);
            made.for_each(|it| _ = std::fs::remove_dir(it));
        }
        (name, *index, task, copied)
    });
    let results: Vec<_> = copies.buffered(AT_ONCE).collect().await;

    // In a pipeline, most steps have no such path.
    let with_path = results.iter().filter(|it| !it.3.as_ref().is_err_and(is_absent));
    let steps_with_path: BTreeSet<_> = with_path.map(|it| it.0.as_str()).collect();
    let counts = |name: &str| steps_with_path.is_empty() || steps_with_path.contains(name);
    let [mut copied, mut running, mut failed] = [(); 3].map(|()| Tally::default());
    let mut causes = BTreeMap::<String, Tally>::new();
    for (name, index, task, result) in results.iter().filter(|it| counts(it.0)) {
        if let Err(error) = result {
            let cause = format!("{error:#}").replace(&task.id, "TASK");
            causes.entry(cause).or_default().add(name, *index);
            continue;
        }
        copied.add(name, *index);
        match task.status.as_ref().map(|it| it.state()) {
            Some(api::TaskState::Finished) => {}
            _ if is_live(task) => running.add(name, *index),
            _ => failed.add(name, *index),
        }
    }

    let is_service = found.job.as_ref().is_some_and(|it| it.kind() == api::JobKind::Service);
    if !is_service {
        running.warn("still running, so the copy may be incomplete");
        failed.warn("did not succeed, so the copy may be incomplete");
    }
    let unstarted = unstarted(found, step, counts);
    unstarted.warn("not started");
    causes.iter().take(CAUSES_SHOWN).for_each(|(cause, tally)| tally.warn(cause));
    let lacking = causes.values().map(Tally::count).sum::<u64>() + unstarted.count();
    let from = format!("{} to {}", counted(copied.count(), "task"), destination.display());
    ensure!(lacking == 0, "copied from {from}, and nothing or only a part from {lacking} more");
    output::note(escaped(&format!("copied from {from}")))
}

fn is_live(task: &api::TaskView) -> bool {
    let status = task.status.clone().and_then(|it| allot_model::TaskStatus::try_from(it).ok());
    status.is_none_or(|it| !it.state.is_ended())
}
