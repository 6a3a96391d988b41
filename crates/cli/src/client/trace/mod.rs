//! `allot trace export`: writes a cluster's task history, agents and settings as input for `allot
//! sim`.

mod agents;
mod files;
mod scenario;
mod tasks;

use std::path::PathBuf;

use allot_model::display::counted;
use allot_sdk::{Operator, TaskQuery, api};
use anyhow::ensure;

use super::output;
use super::period::Period;
use crate::failure::escaped;

const TRACE: &str = "trace.csv";
const AGENTS: &str = "agents.csv";
const SCENARIO: &str = "scenario.toml";

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Write the cluster's tasks, agents and settings as a scenario for `allot sim`
    #[command(
        after_help = "Examples:\n  allot trace export week --since 7d\n  allot sim week/scenario.toml\n\n\
            Without --since or --until, it takes the tasks that `allot tasks` lists."
    )]
    Export {
        /// Where trace.csv, agents.csv and scenario.toml go; it is made if it is missing
        dir: PathBuf,
        #[command(flatten)]
        period: Period,
        /// Replace those files if they exist
        #[arg(long)]
        force: bool,
    },
}

async fn archived_tasks(operator: &Operator, period: Period) -> anyhow::Result<Vec<api::TaskView>> {
    let mut reader = operator.history(api::HistoryFilter {
        since_unix_micros: period.since,
        until_unix_micros: period.until,
        ..Default::default()
    });
    let mut tasks = Vec::new();
    while let Some(page) = reader.next().await? {
        // There may be millions, and a trace has no use for these.
        tasks.extend(page.into_iter().map(|task| api::TaskView {
            argv: Vec::new(),
            labels: Default::default(),
            options: Default::default(),
            ..task
        }));
    }
    Ok(tasks)
}

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    let Operation::Export { dir, period, force } = operation;
    let is_recent = period.check()?.since.or(period.until).is_none();
    let tasks = match is_recent {
        true => operator.tasks(TaskQuery::default()).await?,
        false => archived_tasks(operator, period).await?,
    };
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
    if let Some(limit) = history.filter(|&limit: &u64| is_recent && trace.ended >= limit) {
        output::line(format_args!(
            "  these are only the last {limit} that have ended; use --since for earlier ones"
        ))?;
    }
    output::line(format_args!("replay with: allot sim {}", shown(dir.join(SCENARIO))))
}
