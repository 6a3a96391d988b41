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
  allot cp train-1: ./sandbox             the whole sandbox, except .tmp (the task's TMPDIR)

From a run or a job, the latest attempt at each index of the latest run is copied. A run with
--indices adds to the run before it. If there is only one index, it is copied like a single task.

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
        // A prefix must not lead from a job that has started nothing to another's task.
        let is_job = !is_task && operator.job_named(&name).await.is_ok_and(|it| it.is_some());
        let among = if step.is_some() || run.is_some() { " in that step or run" } else { "" };
        ensure!(!is_job && among.is_empty(), "no task of {name} has started{among}");
        return copy_from_task(operator, &task?.id.parse()?, &path, &destination).await;
    };
    if let Some((job, copied)) =
        found.job.as_ref().zip(found.run.as_ref()).filter(|_| run.is_none())
    {
        let is_latest =
            job.runs.first().is_none_or(|it| it.started_unix_micros == copied.started_unix_micros);
        let is_due = job.run_is_queued && job.kind() == allot_sdk::api::JobKind::Batch;
        ensure!(
            is_latest && !is_due,
            "the latest run of {name} has started no task; for the run before it, add --run {}",
            copied.number
        );
    }

    let parts = found.run.iter().flat_map(allot_jobs::parts);
    let count: u64 =
        parts.filter(|it| step.is_none_or(|step| step == it.0)).map(|it| it.1.count).sum();
    if *index == 0 && chosen.next().is_none() && count <= 1 && !found.is_partial {
        return copy_from_task(operator, &first.id.parse()?, &path, &destination).await;
    }
    collect::collect(operator, &found, step, &path, &destination).await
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
