//! `allot logs`.

use std::io;

use allot_sdk::{Operator, Output, Stream, TaskId};

use super::output;

const EXAMPLES: &str = "\
Examples:
  allot logs web-1
  allot logs -f web-1 2>&1 | grep ERROR";

/// Print a task's stdout to stdout, and its stderr to stderr
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Go on printing until the task ends
    #[arg(short, long)]
    follow: bool,
    /// A task's id, its name, or a unique prefix of either
    task: String,
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    let id = operator.task(&args.task).await?.id.parse()?;
    print(operator, &id, args.follow).await
}

pub async fn print(operator: &Operator, id: &TaskId, follow: bool) -> anyhow::Result<()> {
    let mut reader = operator.output(id, follow);
    while let Some(Output { stream, data, skipped, .. }) = reader.next().await? {
        if skipped > 0 {
            tracing::warn!("{}", crate::run::skipped(stream, skipped));
        }
        match stream {
            Stream::Stdout => output::bytes(io::stdout(), &data)?,
            Stream::Stderr => output::bytes(io::stderr(), &data)?,
        }
    }
    Ok(())
}
