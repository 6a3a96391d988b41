//! `allot tasks` and `allot kill`.

use std::collections::BTreeMap;

use allot_model::{FrameworkName, TaskId};
use allot_sdk::{Operator, TaskQuery, api};
use serde::Serialize;

use super::amounts::{Amounts, Named};
use super::format::{Timestamp, count, enum_word, size, time_used};
use super::output::{self, Format};
use super::usage::{Sample, Usage};

const COMMAND_WIDTH: usize = 40;
/// These say more than the exit code or signal that comes with them.
const REASONS_SHOWN_AS_EXIT: [&str; 6] =
    ["out_of_memory", "time_limit", "disk_limit", "unhealthy", "fetch_failed", "executor_ended"];

const EXAMPLES: &str = "\
Examples:
  allot tasks --live
  allot tasks --framework nightly-etl --json
  allot tasks web-1                       one task, and why it ended";

/// List tasks, oldest first, or show one in detail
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

#[derive(Serialize)]
struct Task {
    id: String,
    name: String,
    state: String,
    framework: String,
    framework_id: String,
    role: String,
    hostname: String,
    agent_id: String,
    command: Vec<String>,
    labels: BTreeMap<String, String>,
    resources: Amounts,
    #[serde(flatten)]
    named: Named,
    launched_at: Timestamp,
    started_at: Option<Timestamp>,
    ended_at: Option<Timestamp>,
    reason: Option<String>,
    message: String,
    exit_code: Option<i32>,
    leftover_processes: u32,
    signal: Option<i32>,
    mem_limit: Option<u64>,
    #[serde(flatten)]
    usage: Usage,
    overhead: Amounts,
    healthy: Option<bool>,
    is_executor: bool,
    executor_id: Option<String>,
}

/// States from `FINISHED` on are final, those that are newer than this program too.
pub fn has_ended(status: &api::TaskStatus) -> bool {
    status.state >= api::TaskState::Finished as i32
}

impl Task {
    fn new(view: api::TaskView, sample: &Sample) -> Self {
        let live = sample.of(&view).map(|reading| reading.usage);
        let status = view.status.unwrap_or_default();
        let resources = Amounts::from(view.resources);
        Self {
            id: view.id,
            name: view.name,
            state: enum_word(status.state().as_str_name(), "TASK_STATE_"),
            framework: view.framework_name,
            framework_id: view.framework_id,
            role: view.role,
            hostname: view.hostname,
            agent_id: view.agent_id,
            command: view.argv,
            labels: view.labels,
            named: resources.named(),
            resources,
            launched_at: Timestamp::from_micros(view.launched_unix_micros),
            started_at: view.started_unix_micros.map(Timestamp::from_micros),
            ended_at: has_ended(&status).then(|| Timestamp::from_micros(status.time_unix_micros)),
            reason: (status.reason != 0)
                .then(|| enum_word(status.reason().as_str_name(), "REASON_")),
            exit_code: status.exit_code,
            leftover_processes: status.leftover_processes,
            signal: status.signal,
            mem_limit: status.mem_limit_bytes,
            usage: live.unwrap_or_else(|| Usage::from(&status)),
            overhead: view.overhead.into(),
            healthy: status.healthy,
            is_executor: view.is_executor,
            executor_id: Some(view.executor_id).filter(|id| !id.is_empty()),
            message: status.message,
        }
    }

    fn health(&self) -> String {
        self.healthy.map_or("", |healthy| if healthy { "healthy" } else { "unhealthy" }).into()
    }

    fn kind(&self) -> String {
        match &self.executor_id {
            Some(executor) => format!("in:{executor}"),
            None if self.is_executor => "executor".into(),
            None => String::new(),
        }
    }

    /// Quoted as a shell would need it.
    fn command_line(&self) -> String {
        let is_plain = |c: char| c.is_alphanumeric() || "-_./:=@,+%".contains(c);
        let words = self.command.iter().map(|word| {
            if !word.is_empty() && word.chars().all(is_plain) {
                word.clone()
            } else {
                format!("'{}'", word.replace('\'', r"'\''"))
            }
        });
        words.collect::<Vec<_>>().join(" ")
    }

    fn row(&self) -> [String; 15] {
        let mut command = self.command_line();
        if command.chars().count() > COMMAND_WIDTH {
            command = command.chars().take(COMMAND_WIDTH - 3).collect::<String>() + "...";
        }
        let exit = match (self.reason.as_deref(), self.exit_code, self.signal) {
            (Some(reason), ..) if REASONS_SHOWN_AS_EXIT.contains(&reason) => reason.into(),
            (_, Some(code), _) => code.to_string(),
            (_, None, Some(signal)) => format!("signal:{signal}"),
            (_, None, None) => String::new(),
        };
        [
            self.id.clone(),
            self.state.clone(),
            exit,
            self.framework.clone(),
            self.hostname.clone(),
            self.resources.text("cpus"),
            self.resources.text("mem"),
            time_used(self.usage.cpu_seconds),
            time_used(self.usage.throttled_seconds),
            size(self.usage.mem_used),
            size(self.usage.mem_peak),
            self.health(),
            self.kind(),
            self.launched_at.age(),
            command,
        ]
    }

    fn print_detail(&self) -> anyhow::Result<()> {
        let moment =
            |moment: Option<Timestamp>| moment.map(Timestamp::with_age).unwrap_or_default();
        let labels = self.labels.iter().map(|(name, value)| format!("{name}={value}"));
        let facts = [
            ("Task", self.id.clone()),
            ("Name", self.name.clone()),
            ("State", self.state.clone()),
            ("Health", self.health()),
            ("Reason", self.reason.clone().unwrap_or_default()),
            ("Message", self.message.clone()),
            ("Exit code", count(self.exit_code)),
            ("Signal", count(self.signal)),
            ("Command", self.command_line()),
            ("Kind", self.kind()),
            ("Framework", format!("{} ({})", self.framework, self.framework_id)),
            ("Role", self.role.clone()),
            ("Agent", format!("{} ({})", self.hostname, self.agent_id)),
            ("Resources", self.resources.summary()),
            ("Overhead", self.overhead.brief()),
            ("Assigned", self.named.summary()),
            ("CPU time", time_used(self.usage.cpu_seconds)),
            ("Throttled", time_used(self.usage.throttled_seconds)),
            ("Memory used", size(self.usage.mem_used)),
            ("Memory limit", size(self.mem_limit)),
            ("Memory peak", size(self.usage.mem_peak)),
            ("Disk used", size(self.usage.disk_used)),
            ("Processes", count(self.usage.processes)),
            ("Labels", labels.collect::<Vec<_>>().join(" ")),
            ("Launched", self.launched_at.with_age()),
            ("Started", moment(self.started_at)),
            ("Ended", moment(self.ended_at)),
        ];
        let known = facts.into_iter().filter(|(_, fact)| !fact.is_empty());
        output::table(known.map(|(name, fact)| [name.into(), fact]))
    }
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    if let Some(task) = &args.task {
        let view = operator.task(task).await?;
        let sample = Sample::take(operator, std::slice::from_ref(&view)).await;
        sample.warn();
        let task = Task::new(view, &sample);
        return if args.format.json { output::json(&task) } else { task.print_detail() };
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
    let mut tasks: Vec<_> = views.into_iter().map(|view| Task::new(view, &sample)).collect();
    // By length first, so that task 10 follows task 9.
    tasks.sort_by_key(|task| (task.launched_at, task.id.len()));
    let header = [
        "ID",
        "STATE",
        "EXIT",
        "FRAMEWORK",
        "HOSTNAME",
        "CPUS",
        "MEM",
        "CPU-TIME",
        "THROTTLED",
        "MEM-USED",
        "MEM-PEAK",
        "HEALTH",
        "KIND",
        "AGE",
        "COMMAND",
    ];
    output::listing(args.format, &tasks, header, Task::row)
}

/// Tries every task, whatever becomes of the others or of the output.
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
