//! `allot cp`: its command line.

mod attempts;
mod collect;
mod download;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use allot_model::TaskId;
use allot_model::display::counted;
use allot_sdk::Operator;
use anyhow::{bail, ensure};

use self::download::Download;
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  allot cp sweep:result.json results      from every index: results/0/result.json, results/1/...
  allot cp train-1:model.pt .
  allot cp train-1:results ./run-7        a directory, and all that is in it
  allot cp train-1: ./sandbox             all that the sandbox keeps, except .tmp (the task's TMPDIR)

From a run or a job, the latest attempt at each index of the latest run is copied. A run with
--indices adds to the run before it. The exit code is 1 unless every index has succeeded and was
copied. If there is only one index, it is copied like a single task.

Links and special files are skipped and named, and the exit code is then 1.";

/// Copy a file or a directory from a task, or from every task of a run or a job
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run, a job or a task, and a path relative to the sandbox
    #[arg(value_name = "NAME:PATH", value_parser = source)]
    source: (String, String),
    /// The name for the copy, or an existing directory to put it in
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// Copy only from this step of the job
    #[arg(long, value_name = "NAME")]
    step: Option<String>,
    /// Copy from this run of the job [default: the latest]
    #[arg(long, value_name = "N")]
    run: Option<u64>,
}

fn source(text: &str) -> Result<(String, String), &'static str> {
    let (task, path) = (text.split_once(':').filter(|(task, _)| !task.is_empty())).ok_or(
        "expected NAME:PATH, such as web-1:out.txt; to send a file to a task, use allot run --file",
    )?;
    if path.starts_with('/') || path.split('/').any(|part| part == "..") {
        return Err("give a path inside the sandbox, with no leading '/' and no '..'");
    }
    Ok((task.into(), path.into()))
}

pub async fn copy(operator: &Operator, args: Args) -> anyhow::Result<()> {
    // Catch signals, so that the temporary files are removed.
    let mut signals = StopSignals::catch()?.and_hangup()?;
    tokio::select! {
        copied = find_and_copy(operator, args) => copied,
        name = signals.next() => bail!("{name} cut the copy short"),
    }
}

async fn find_and_copy(operator: &Operator, args: Args) -> anyhow::Result<()> {
    let Args { source: (name, path), destination, step, run } = args;
    let task = operator.task(&name).await;
    let is_task = task.as_ref().is_ok_and(|it| it.id == name || it.name == name);
    let found =
        if is_task { Default::default() } else { attempts::find(operator, &name, run).await? };
    let step = step.as_deref();
    let mut chosen = found.attempts.iter().filter(|(key, _)| step.is_none_or(|it| it == key.0));
    let Some(((_, index), first)) = chosen.next() else {
        let steps = Vec::from_iter(found.expected.keys().filter(|it| !it.is_empty()).cloned());
        if let Some(step) =
            step.filter(|it| !found.attempts.is_empty() && !found.expected.contains_key(*it))
        {
            let known = if steps.is_empty() { "none".into() } else { steps.join(", ") };
            bail!("{name} has no step {step:?}; it has {known}");
        }
        // A prefix must not lead from a job that has no results to another's task.
        let is_job = !is_task && operator.job_named(&name).await.is_ok_and(|it| it.is_some());
        let among = if step.is_some() || run.is_some() { " in that step or run" } else { "" };
        ensure!(!is_job && among.is_empty(), "{name} has no results{among}, since no task has run");
        return copy_from_task(operator, &task?.id.parse()?, &path, &destination).await;
    };

    let expected = found.expected.iter().filter(|it| step.is_none_or(|step| step == it.0));
    let count: u64 = expected.map(|it| it.1.count()).sum();
    if *index != 0 || chosen.next().is_some() || count > 1 || found.is_partial {
        return collect::collect(operator, &found, step, &path, &destination).await;
    }
    copy_from_task(operator, &first.id.parse()?, &path, &destination).await?;
    collect::doubt(first).inspect(|doubt| tracing::warn!("{}: {doubt}", first.id));
    Ok(())
}

async fn copy_from_task(
    operator: &Operator,
    id: &TaskId,
    path: &str,
    destination: &Path,
) -> anyhow::Result<()> {
    let download = Download(async |path: &str, offset| operator.read_file(id, path, offset).await);
    let skipped = download.copy(path, destination).await?;
    ensure!(skipped == 0, "skipped {}; the rest is copied", counted(skipped, "file"));
    Ok(())
}
