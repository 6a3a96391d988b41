//! `allot tasks` and `allot kill`.

use std::collections::BTreeMap;

use allot_json::{Task, Timestamp};
use allot_model::display::command_line;
use allot_model::{FrameworkName, TaskId};
use allot_sdk::api::{TaskState, TaskView};
use allot_sdk::{Operator, TaskQuery};

use super::format::{or_blank, size, time_used};
use super::output::{self, Listing};
use super::samples::Sample;
use super::table::Keep::{Always, High, IfAny, Low, SpareText};
use super::table::{Column, cut};
use super::{gpus, history};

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
  allot tasks --job sweep --state failed,lost
  allot tasks --framework nightly-etl --json
  allot tasks web-1                       one task, and why it ended";

/// List live and recent tasks, oldest first, or show any task in detail
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A task's id, its name, or a unique prefix of either
    #[arg(conflicts_with_all = ["framework", "job", "state", "live"])]
    task: Option<String>,
    /// Only the tasks of the framework with this name or id
    #[arg(long, value_name = "NAME")]
    framework: Option<FrameworkName>,
    /// Only the tasks of the job or `allot run` with this exact name; your own, if you have one
    #[arg(long, value_name = "[OWNER/]NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    job: Option<String>,
    /// Only tasks in these states, such as running, failed, finished, killed, lost or revoked
    #[arg(long, value_name = "STATE,...", value_delimiter = ',', value_parser = state)]
    state: Vec<TaskState>,
    /// Leave out the tasks that have ended
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    listing: Listing,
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

/// The last column. A long command is shortened even on a pipe, unless `wide`.
fn command_column(wide: bool) -> Column<Task> {
    if wide {
        ("COMMAND", SpareText, |it| command_line(&it.command))
    } else {
        ("COMMAND", SpareText, |it| cut(&command_line(&it.command), COMMAND_WIDTH))
    }
}

/// Reads a value of `--state`.
pub fn state(text: &str) -> Result<TaskState, String> {
    const PREFIX: &str = "TASK_STATE_";
    let text = text.trim().to_ascii_lowercase();
    if matches!(&*text, "waiting" | "pending" | "queued") {
        return Err("a task is listed once it is launched; `allot queue` shows what waits".into());
    }
    let all = || (1..64).filter_map(|number| TaskState::try_from(number).ok());
    let word = |state: &TaskState| state.as_str_name().trim_start_matches(PREFIX).to_lowercase();
    all().find(|it| word(it) == text).ok_or_else(|| {
        format!("use one of {}", all().map(|it| word(&it)).collect::<Vec<_>>().join(", "))
    })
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
    ("ID", Always, |it| it.id.clone()),
    ("STATE", Always, |it| it.state.clone()),
    ("EXIT", Always, exit),
    ("FRAMEWORK", Low, |it| it.framework.clone()),
    ("HOSTNAME", High, |it| it.hostname.clone()),
    ("CPUS", High, |it| it.resources.text("cpus")),
    ("MEM", High, |it| it.resources.text("mem")),
    ("GPUS", IfAny, |it| it.resources.text("gpus")),
    ("CPU-TIME", Low, |it| time_used(it.usage.cpu_seconds)),
    ("THROTTLED", Low, |it| time_used(it.usage.throttled_seconds)),
    ("MEM-USED", Low, |it| size(it.usage.mem_used)),
    ("MEM-PEAK", Low, |it| size(it.usage.mem_peak)),
    ("HEALTH", Low, health),
    ("KIND", Low, kind),
    ("AGE", High, |it| it.launched_at.age()),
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
        return if args.listing.json { output::json(&task) } else { print_detail(&task) };
    }
    let mut query = TaskQuery::default();
    if let Some(framework) = &args.framework {
        query = query.framework(framework.as_str());
    }
    if args.live {
        query = query.live_only();
    }
    let mut views = operator.tasks(query).await?;
    if let Some(job) = &args.job {
        keep_those_of_job(operator, &mut views, job).await?;
        if views.is_empty() && !args.live && !args.listing.json {
            output::note(crate::failure::escaped(&why_none(operator, job).await?))?;
        }
    }
    if !args.state.is_empty() {
        views.retain(|it| it.status.as_ref().is_some_and(|it| args.state.contains(&it.state())));
    }
    let sample = Sample::take(operator, &views).await;
    sample.warn();
    let mut tasks: Vec<_> = views.into_iter().map(|view| sample.task(view)).collect();
    // By length first, so that task 10 follows task 9.
    tasks.sort_by_key(|task| (task.launched_at, task.id.len()));
    let columns = [COLUMNS, &[command_column(args.listing.wide)]].concat();
    gpus::listing(operator, args.listing, &tasks, &columns).await
}

async fn why_none(operator: &Operator, text: &str) -> anyhow::Result<String> {
    let (owner, job) = match text.split_once('/') {
        Some((owner, job)) => (owner.into(), job),
        None => (history::caller_if_owner(operator, text).await?.unwrap_or_default(), text),
    };
    Ok(match history::has_tasks(operator, &owner, job).await {
        Ok(true) => {
            format!(
                "{text} has no live or recent task. `allot history --job {text}` has older ones."
            )
        }
        Ok(false) => format!(
            "No job or run named {text} has started a task. `allot queue` shows those that wait."
        ),
        Err(_) => format!("{text} has no live or recent task."),
    })
}

/// A plain name stands for the caller's own job or run if there is one, and otherwise for anyone's.
async fn keep_those_of_job(
    operator: &Operator,
    tasks: &mut Vec<TaskView>,
    text: &str,
) -> anyhow::Result<()> {
    if let Some((owner, name)) = text.split_once('/') {
        tasks.retain(|it| it.job == name && it.principal == owner);
        return Ok(());
    }
    tasks.retain(|it| it.job == text);
    let Some(caller) = operator.identity().await? else { return Ok(()) };
    let caller = caller.principal.as_str();
    if tasks.iter().any(|it| it.principal == caller)
        || history::caller_if_owner(operator, text).await?.is_some()
    {
        tasks.retain(|it| it.principal == caller);
    }
    Ok(())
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
