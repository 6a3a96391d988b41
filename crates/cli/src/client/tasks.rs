//! `allot tasks` and `allot kill`.

use std::collections::BTreeMap;

use allot_json::{Task, Timestamp};
use allot_model::display::command_line;
use allot_model::{FrameworkName, TaskId};
use allot_sdk::{Operator, TaskQuery};

use super::format::{or_blank, size, time_used};
use super::output::{self, Column, Format};
use super::samples::Sample;

const COMMAND_WIDTH: usize = 40;
/// The EXIT column shows these reasons, which say more than the exit code or signal.
const REASONS_SHOWN_AS_EXIT: [&str; 7] = [
    "out_of_memory",
    "time_limit",
    "disk_limit",
    "unhealthy",
    "fetch_failed",
    "pull_failed",
    "executor_ended",
];

const EXAMPLES: &str = "\
Examples:
  allot tasks --live
  allot tasks --framework nightly-etl --json
  allot tasks web-1                       one task, and why it ended";

/// List live and recent tasks, oldest first, or show any task in detail
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A task's id, its name, or a unique prefix of either
    #[arg(conflicts_with_all = ["framework", "live"])]
    task: Option<String>,
    /// Only the tasks of the framework with this name or id
    #[arg(long, value_name = "NAME")]
    framework: Option<FrameworkName>,
    /// Leave out the tasks that have ended
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    format: Format,
}

fn health(task: &Task) -> String {
    task.healthy.map_or("", |healthy| if healthy { "healthy" } else { "unhealthy" }).into()
}

fn kind(task: &Task) -> String {
    match &task.executor_id {
        Some(executor) => format!("in:{executor}"),
        None if task.is_executor => "executor".into(),
        None => String::new(),
    }
}

fn short_command(task: &Task) -> String {
    let command = command_line(&task.command);
    if command.chars().count() <= COMMAND_WIDTH {
        return command;
    }
    command.chars().take(COMMAND_WIDTH - 3).collect::<String>() + "..."
}

pub fn exit(task: &Task) -> String {
    match (task.reason.as_deref(), task.exit_code, task.signal) {
        (Some(reason), ..) if REASONS_SHOWN_AS_EXIT.contains(&reason) => reason.into(),
        (_, Some(code), _) => code.to_string(),
        (_, None, Some(signal)) => format!("signal:{signal}"),
        (_, None, None) => String::new(),
    }
}

const COLUMNS: &[Column<Task>] = &[
    ("ID", |it| it.id.clone()),
    ("STATE", |it| it.state.clone()),
    ("EXIT", exit),
    ("FRAMEWORK", |it| it.framework.clone()),
    ("HOSTNAME", |it| it.hostname.clone()),
    ("CPUS", |it| it.resources.text("cpus")),
    ("MEM", |it| it.resources.text("mem")),
    ("CPU-TIME", |it| time_used(it.usage.cpu_seconds)),
    ("THROTTLED", |it| time_used(it.usage.throttled_seconds)),
    ("MEM-USED", |it| size(it.usage.mem_used)),
    ("MEM-PEAK", |it| size(it.usage.mem_peak)),
    ("HEALTH", health),
    ("KIND", kind),
    ("AGE", |it| it.launched_at.age()),
    ("COMMAND", short_command),
];

fn print_detail(task: &Task) -> anyhow::Result<()> {
    let moment = |moment: Option<Timestamp>| moment.map(Timestamp::with_age).unwrap_or_default();
    let pairs = |all: &BTreeMap<String, String>| {
        Vec::from_iter(all.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
    };
    let facts = [
        ("Task", task.id.clone()),
        ("Name", task.name.clone()),
        ("State", task.state.clone()),
        ("Health", health(task)),
        ("Reason", task.reason.clone().unwrap_or_default()),
        ("Message", task.message.clone()),
        ("Exit code", or_blank(task.exit_code)),
        ("Signal", or_blank(task.signal)),
        ("Command", command_line(&task.command)),
        ("Kind", kind(task)),
        ("Framework", format!("{} ({})", task.framework, task.framework_id)),
        ("Role", task.role.clone()),
        ("Principal", or_blank(task.principal.as_ref())),
        ("Agent", format!("{} ({})", task.hostname, task.agent_id)),
        ("Resources", task.resources.summary()),
        ("Overhead", task.overhead.brief()),
        ("Assigned", task.named.summary()),
        ("CPU time", time_used(task.usage.cpu_seconds)),
        ("Throttled", time_used(task.usage.throttled_seconds)),
        ("Memory used", size(task.usage.mem_used)),
        ("Memory limit", size(task.mem_limit)),
        ("Memory peak", size(task.usage.mem_peak)),
        ("Disk used", size(task.usage.disk_used)),
        ("Processes", or_blank(task.usage.processes)),
        ("Options", pairs(&task.options)),
        ("Labels", pairs(&task.labels)),
        ("Launched", task.launched_at.with_age()),
        ("Started", moment(task.started_at)),
        ("Ended", moment(task.ended_at)),
    ];
    let known = facts.into_iter().filter(|(_, fact)| !fact.is_empty());
    output::table(known.map(|(name, fact)| [name.into(), fact]))
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    if let Some(task) = &args.task {
        let view = operator.task(task).await?;
        let sample = Sample::take(operator, std::slice::from_ref(&view)).await;
        sample.warn();
        let task = sample.task(view);
        return if args.format.json { output::json(&task) } else { print_detail(&task) };
    }
    let mut query = TaskQuery::default();
    if let Some(framework) = &args.framework {
        query = query.framework(framework.as_str());
    }
    if args.live {
        query = query.live_only();
    }
    let views = operator.tasks(query).await?;
    let sample = Sample::take(operator, &views).await;
    sample.warn();
    let mut tasks: Vec<_> = views.into_iter().map(|view| sample.task(view)).collect();
    // By length first, so that task 10 follows task 9.
    tasks.sort_by_key(|task| (task.launched_at, task.id.len()));
    output::listing(args.format, &tasks, COLUMNS)
}

/// Tries every task, even if another kill or a write to stdout fails.
pub async fn kill(operator: &Operator, tasks: &[TaskId]) -> anyhow::Result<()> {
    let mut failure = None;
    for task in tasks {
        match operator.kill_task(task.as_str()).await {
            Ok(_) => _ = output::line(format_args!("asked {task} to stop")),
            Err(error) => {
                if let Some(earlier) = failure.replace(anyhow::Error::new(error)) {
                    crate::failure::report(&earlier, 1);
                }
            }
        }
    }
    failure.map_or(Ok(()), Err)
}
