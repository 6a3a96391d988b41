//! `allot cp`: its command line.

mod download;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use allot_model::TaskId;
use allot_model::display::counted;
use allot_sdk::Operator;
use anyhow::{bail, ensure};

use self::download::Download;
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  allot cp train-1:model.pt .
  allot cp train-1:results ./run-7        a directory, and all that is in it
  allot cp train-1: ./sandbox             the whole sandbox, except .tmp (the task's TMPDIR)

Links and special files are skipped and named, and the exit code is then 1.";

/// Copy a file or a directory out of a task's sandbox, while the task runs or after
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A task's id, its name or a unique prefix of either, and a path relative to its sandbox
    #[arg(value_name = "TASK:PATH", value_parser = source)]
    source: (String, String),
    /// The name for the copy, or an existing directory to put it in
    #[arg(value_name = "DEST")]
    destination: PathBuf,
}

fn source(text: &str) -> Result<(String, String), &'static str> {
    let (task, path) = (text.split_once(':').filter(|(task, _)| !task.is_empty())).ok_or(
        "expected TASK:PATH, such as web-1:out.txt; to send a file to a task, use allot run --file",
    )?;
    if path.starts_with('/') || path.split('/').any(|part| part == "..") {
        return Err("give a path inside the sandbox, with no leading '/' and no '..'");
    }
    Ok((task.into(), path.into()))
}

pub async fn copy(
    operator: &Operator,
    Args { source: (task, path), destination }: Args,
) -> anyhow::Result<()> {
    let id: TaskId = operator.task(&task).await?.id.parse()?;
    let download = Download(async |path: &str, offset| operator.read_file(&id, path, offset).await);
    // Catch signals, so that the temporary file is removed.
    let mut signals = StopSignals::catch()?.and_hangup()?;
    let skipped = tokio::select! {
        skipped = download.copy(&path, &destination) => skipped?,
        name = signals.next() => bail!("{name} cut the copy short"),
    };
    ensure!(skipped == 0, "skipped {}; the rest is copied", counted(skipped, "file"));
    Ok(())
}
