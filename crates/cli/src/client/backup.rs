//! `allot backup`.

use std::path::PathBuf;

use allot_json::Timestamp;
use allot_master::SECRETS_KEY_FILE;
use allot_master::backup::{self, Destination, Summary};
use anyhow::Context;

use super::output;
use crate::failure::escaped;
use crate::target::TargetFlags;

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Write the cluster's state and archive to a file that only you can read, and verify it
    #[command(after_help = "Examples:\n  allot backup save monday.allot\n  \
        allot backup save last.allot --data-dir /var/lib/allot-master")]
    Save {
        /// The file to write. It holds the environments of tasks
        file: PathBuf,
        /// Read the data directory of a stopped master, instead of asking a running one
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
        /// Replace the file if it exists
        #[arg(long)]
        force: bool,
    },
    /// Make a master's data directory from a backup
    #[command(after_help = "Examples:\n  allot backup restore monday.allot --data-dir new\n\n\
        Stop every master of the cluster before you start one on the directory.")]
    Restore {
        /// A file from `allot backup save`
        file: PathBuf,
        /// A new or empty directory
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,
    },
}

pub async fn operate(operation: Operation, target: &TargetFlags) -> anyhow::Result<()> {
    let shown = |path: PathBuf| escaped(&path.to_string_lossy());
    match operation {
        Operation::Save { file, data_dir, force } => {
            let destination = Destination::new(&file, force)?;
            match data_dir {
                Some(dir) => backup::of_directory(&dir, &destination)?,
                None => {
                    let operator = target.resolve()?.operator().await?;
                    let written = operator.save_backup_to(destination.file()).await?;
                    written.with_context(|| format!("cannot write {}", file.display()))?;
                }
            }
            let summary = describe(&destination.finish()?);
            output::line(format_args!("saved and verified {}: {summary}", shown(file)))
        }
        Operation::Restore { file, data_dir } => {
            let summary = backup::restore(&file, &data_dir)?;
            output::line(format_args!("restored {}", describe(&summary)))?;
            if summary.secrets != 0 {
                output::line(format_args!(
                    "its secrets need the old {SECRETS_KEY_FILE}: use the same --credentials or, \
                     without any, copy that file from the old data directory into the new one"
                ))?;
            }
            output::line(format_args!(
                "with every other master stopped, start allot-master with --data-dir {}",
                shown(data_dir)
            ))
        }
    }
}

fn describe(Summary { cluster, saved_at, agents, frameworks, live_tasks, .. }: &Summary) -> String {
    let time = Timestamp::from_micros(saved_at.as_micros()).to_the_second();
    format!(
        "cluster {cluster} as of {time} (agents: {agents}, frameworks: {frameworks}, live tasks: \
         {live_tasks})"
    )
}
