//! Copies one path from every index of a run or a job, and says what is missing or unfinished.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use allot_model::Indices;
use allot_model::display::counted;
use allot_sdk::{Operator, RefusalKind, api};
use anyhow::{Context, ensure};
use futures_util::stream::{self, StreamExt};

use super::attempts::{Found, state_of};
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

/// The indices that have no attempt, in the steps that count.
fn unstarted(found: &Found, counts: impl Fn(&str) -> bool) -> Tally {
    let mut missing = found.expected.clone();
    for (step, index) in found.attempts.keys() {
        missing.get_mut(step).map(|it| it.remove(*index));
    }
    missing.retain(|step, indices| counts(step) && !indices.is_empty());
    Tally(missing)
}

/// The copied indices whose tasks ran other work than the later ones of their step did.
fn of_earlier_work(found: &Found, copied: &Tally) -> Tally {
    let changed_in = found.job.as_ref().map_or(0, |it| it.work_changed_in_revision);
    let [mut before, mut since] = [Tally::default(), Tally::default()];
    for ((step, index), task) in &found.attempts {
        let revision = task.id.split('.').nth(4).and_then(|it| it.strip_prefix('r')?.parse().ok());
        if copied.0.get(step).is_some_and(|it| it.contains(*index)) {
            let is_before = revision.is_some_and(|it: u64| it < changed_in);
            if is_before { &mut before } else { &mut since }.add(step, *index);
        }
    }
    before.0.retain(|step, _| since.0.contains_key(step));
    before
}

/// Directories of indices that an earlier copy has left beside the present ones.
fn left_over(destination: &Path, copied: &Tally, is_flat: bool) -> Tally {
    let mut tally = Tally::default();
    for (step, indices) in &copied.0 {
        let entries = std::fs::read_dir(destination.join(if is_flat { "" } else { step }));
        let names = entries.into_iter().flatten().flatten().map(|it| it.file_name());
        let found = names.filter_map(|it| it.to_str()?.parse::<u32>().ok()).map(u64::from);
        found.filter(|&it| !indices.contains(it)).for_each(|index| tally.add(step, index));
    }
    tally
}

/// Whether the copy from this task may be incomplete, and why.
pub fn doubt(task: &api::TaskView) -> Option<&'static str> {
    let status = task.status.clone().and_then(|it| allot_model::TaskStatus::try_from(it).ok());
    match state_of(task) {
        api::TaskState::Finished => None,
        _ if status.is_none_or(|it| !it.state.is_ended()) => {
            Some("still running, so the copy may be incomplete")
        }
        _ => Some("did not succeed, so the copy may be incomplete"),
    }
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

    // In a pipeline, a step that has succeeded without writing the path is not meant to have it.
    let with_path = results.iter().filter(|it| !it.3.as_ref().is_err_and(is_absent));
    let with_path: BTreeSet<_> = with_path.map(|it| it.0.as_str()).collect();
    let parts = found.run.as_ref().map(allot_jobs::parts).unwrap_or_default();
    let counts = |name: &str| {
        let is_done =
            parts.iter().any(|it| it.0 == name && it.1.state() == api::JobState::Succeeded);
        step.is_none_or(|it| it == name)
            && (with_path.is_empty() || with_path.contains(name) || !is_done)
    };
    let is_service = found.job.as_ref().is_some_and(|it| it.kind() == api::JobKind::Service);
    let mut copied = Tally::default();
    let mut problems = BTreeMap::<String, Tally>::new();
    for (name, index, task, result) in results.iter().filter(|it| counts(it.0)) {
        let problem = match result {
            Ok(()) => {
                copied.add(name, *index);
                doubt(task).filter(|_| !is_service).map(String::from)
            }
            Err(error) => {
                Some(format!("{error:#}").replace(&format!("task {}", task.id), "its task"))
            }
        };
        problem.into_iter().for_each(|it| problems.entry(it).or_default().add(name, *index));
    }

    let earlier = Some((String::new(), found.earlier.clone()));
    Tally(earlier.into_iter().collect()).warn("from an earlier run of this name");
    of_earlier_work(found, &copied).warn("ran before the job's command or files were changed");
    left_over(destination, &copied, step.is_some()).warn("left from an earlier copy");
    let unstarted = unstarted(found, counts);
    unstarted.warn("not started");
    problems.iter().take(CAUSES_SHOWN).for_each(|(cause, tally)| tally.warn(cause));
    let lacking = problems.values().map(Tally::count).sum::<u64>() + unstarted.count();
    let from = format!("{} to {}", counted(copied.count(), "task"), destination.display());
    ensure!(
        lacking == 0,
        "copied from {from}; the results of {lacking} are missing or may be incomplete"
    );
    output::note(escaped(&format!("copied from {from}")))
}
