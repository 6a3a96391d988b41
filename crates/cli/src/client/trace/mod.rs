//! `allot trace export`: writes a cluster's task history, agents and settings as input for `allot
//! sim`.

mod agents;
mod cells;
mod files;
mod scenario;
mod tasks;

use std::path::PathBuf;

use allot_model::display::counted;
use allot_sdk::{Operator, TaskQuery};
use anyhow::ensure;

use super::output;
use crate::failure::escaped;

const TRACE: &str = "trace.csv";
const AGENTS: &str = "agents.csv";
const SCENARIO: &str = "scenario.toml";

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Write the cluster's tasks, agents and settings as a scenario for `allot sim`
    #[command(
        after_help = "Examples:\n  allot trace export today\n  allot sim today/scenario.toml"
    )]
    Export {
        /// Where trace.csv, agents.csv and scenario.toml go; it is made if it is missing
        dir: PathBuf,
        /// Replace those files if they exist
        #[arg(long)]
        force: bool,
    },
}

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    let Operation::Export { dir, force } = operation;
    let tasks = operator.tasks(TaskQuery::default()).await?;
    // Read after the tasks, so that its time is later than every launch.
    let status = operator.status().await?;
    let agents = operator.agents().await?;
    let roles = operator.roles().await?;
    let trace = tasks::table(&tasks, status.time_unix_micros)?;
    ensure!(trace.rows != 0, "the master remembers no task that can be replayed; run some first");
    ensure!(!agents.is_empty(), "the cluster has no agent to replay its tasks on; start one first");

    let files = [
        (TRACE, trace.csv),
        (AGENTS, agents::table(&agents)?),
        (SCENARIO, scenario::text(&status, &roles)?.into_bytes()),
    ];
    files::write(&dir, &files, force)?;

    let shown = |path: PathBuf| escaped(&path.to_string_lossy());
    let rows = counted(trace.rows, "task");
    let hosts = counted(agents.len(), "agent");
    output::line(format_args!("wrote {rows} and {hosts} to {}", shown(dir.clone())))?;
    for (count, what) in [
        (trace.running, "still running, and written with the time so far"),
        (status.waiting_tasks, "left out, as still waiting"),
        (trace.unstarted, "left out, as never started"),
        (trace.cut_short, "left out, as revoked or lost"),
        (trace.undeclared, "written as submitted at the launch, because no demand was declared"),
    ] {
        if count != 0 {
            output::line(format_args!("  {} {what}", counted(count, "task")))?;
        }
    }
    let history = status.settings.get("task_history").and_then(|limit| limit.parse().ok());
    if let Some(limit) = history.filter(|&limit: &u64| trace.ended >= limit) {
        output::line(format_args!(
            "  the history is full, so earlier tasks may be missing (--task-history is {limit})"
        ))?;
    }
    output::line(format_args!("replay with: allot sim {}", shown(dir.join(SCENARIO))))
}
