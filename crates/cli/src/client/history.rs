//! `allot history`: a row for each task, from the archive.

use std::collections::BTreeSet;

use allot_json::{HistorySummary, Task, Timestamp};
use allot_model::display::{command_line, counted};
use allot_model::units::{format_size, format_size_rounded};
use allot_sdk::api::{HistoryFilter, TaskState};
use allot_sdk::{HistoryReader, Operator};

use super::format::{or_blank, percent, size, time_used};
use super::gpus;
use super::output::{self, Export, Field, JsonArray};
use super::period::Period;
use super::table::Keep::{Always, High, Low};
use super::table::{Column, Table};
use super::tasks::{exit, state};

const EXAMPLES: &str = "\
Examples:
  allot history --since yesterday --state failed
  allot history --job sweep               its tasks, and what to ask for next time
  allot history --since 2026-03-01 --until 2026-04-01 --csv > march.csv

The table shows the latest 1,000 tasks that match. --json and --csv give all of them.";
const TABLE_ROWS: usize = 1000;

/// List past and present tasks, with what each asked for and what it used
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    period: Period,
    /// Only the tasks of this role, and of the roles beneath it
    #[arg(long, value_name = "ROLE")]
    role: Option<allot_model::RoleName>,
    /// Only the tasks of this principal
    #[arg(long, value_name = "NAME")]
    principal: Option<allot_model::Principal>,
    /// Only the tasks of the job, `allot run` or framework with this exact name; your own, if you
    /// have one
    #[arg(long, value_name = "[OWNER/]NAME")]
    job: Option<String>,
    /// Only this run of a batch or cron job
    #[arg(long, value_name = "NUMBER", requires = "job")]
    run: Option<u64>,
    /// Only tasks in these states, such as failed, finished, killed, lost, revoked or running
    #[arg(long, value_name = "STATE,...", value_delimiter = ',', value_parser = state)]
    state: Vec<TaskState>,
    /// Only the tasks on the agent with this exact hostname
    #[arg(long, value_name = "HOSTNAME")]
    agent: Option<String>,
    /// Print only how well the ended tasks used their cpus and memory
    #[arg(long, conflicts_with = "csv")]
    summary: bool,
    #[command(flatten)]
    export: Export,
}

/// A very short task has used most of its CPU time before its start was reported.
fn cpus_used(task: &Task) -> Option<f64> {
    Some(task.usage.cpu_seconds? / task.run_seconds.filter(|&it| it >= 0.1)?)
}

fn run_time(task: &Task) -> String {
    let so_far = task.started_at.filter(|_| task.ended_at.is_none()).map(Timestamp::age);
    so_far.unwrap_or_else(|| time_used(task.run_seconds))
}

const TABLE: &[Column<Task>] = &[
    ("ID", Always, |it| it.id.clone()),
    ("ROLE", Low, |it| it.role.clone()),
    ("HOSTNAME", Low, |it| it.hostname.clone()),
    ("LAUNCHED", High, |it| it.launched_at.to_the_second()),
    ("WAIT", Low, |it| time_used(it.wait_seconds)),
    ("RUN", High, run_time),
    ("STATE", Always, |it| it.state.clone()),
    ("EXIT", Always, exit),
    ("CPUS", Low, |it| it.resources.text("cpus")),
    ("CPUS-USED", Low, |it| or_blank(cpus_used(it).map(|it| format!("{it:.2}")))),
    ("MEM", Low, |it| it.resources.text("mem")),
    ("MEM-PEAK", High, |it| size(it.usage.mem_peak)),
    ("GPUS", Low, |it| it.resources.text("gpus")),
];

const CSV: &[Field<Task>] = &[
    ("id", |it| it.id.clone()),
    ("name", |it| it.name.clone()),
    ("job", |it| it.job.clone()),
    ("principal", |it| or_blank(it.principal.as_ref())),
    ("role", |it| it.role.clone()),
    ("hostname", |it| it.hostname.clone()),
    ("state", |it| it.state.clone()),
    ("reason", |it| or_blank(it.reason.as_ref())),
    ("exit_code", |it| or_blank(it.exit_code)),
    ("signal", |it| or_blank(it.signal)),
    ("launched_at", |it| it.launched_at.to_string()),
    ("started_at", |it| or_blank(it.started_at)),
    ("ended_at", |it| or_blank(it.ended_at)),
    ("released_at", |it| or_blank(it.released_at)),
    ("wait_seconds", |it| or_blank(it.wait_seconds)),
    ("run_seconds", |it| or_blank(it.run_seconds)),
    ("cpus", |it| it.resources.text("cpus")),
    ("mem", |it| it.resources.raw("mem").to_string()),
    ("disk", |it| it.resources.raw("disk").to_string()),
    ("gpus", |it| it.resources.text("gpus")),
    ("resources", |it| it.resources.summary()),
    ("cpu_seconds", |it| or_blank(it.usage.cpu_seconds)),
    ("mem_peak", |it| or_blank(it.usage.mem_peak)),
    ("command", |it| command_line(&it.command)),
    ("message", |it| it.message.clone()),
];

async fn next(reader: &mut HistoryReader) -> anyhow::Result<Option<Vec<Task>>> {
    let page = reader.next().await?;
    Ok(page.map(|tasks| tasks.into_iter().map(|it| Task::new(it, None)).collect()))
}

/// The latest `most` tasks that match.
pub async fn latest(
    operator: &Operator,
    filter: HistoryFilter,
    most: usize,
) -> anyhow::Result<Vec<Task>> {
    let mut reader = operator.history(filter).latest_first().page_size(most as u32);
    let mut tasks = Vec::new();
    while tasks.len() < most
        && let Some(page) = next(&mut reader).await?
    {
        tasks.extend(page);
    }
    tasks.truncate(most);
    Ok(tasks)
}

/// Whether the job or run has ever had a task. An empty `owner` stands for anyone.
pub async fn has_tasks(operator: &Operator, owner: &str, job: &str) -> anyhow::Result<bool> {
    let filter = HistoryFilter { principal: owner.into(), job: job.into(), ..Default::default() };
    Ok(!latest(operator, filter, 1).await?.is_empty())
}

/// The caller, if they have or had a job or run of this name.
pub async fn caller_if_owner(operator: &Operator, job: &str) -> anyhow::Result<Option<String>> {
    let Some(grant) = operator.identity().await? else { return Ok(None) };
    let caller = grant.principal.to_string();
    let owns =
        operator.job_named(job).await.is_ok_and(|it| it.is_some_and(|it| it.owner == caller))
            || has_tasks(operator, &caller, job).await.unwrap_or(false);
    Ok(owns.then_some(caller))
}

/// Jobs of several owners have nothing but their name in common, so they get no suggestion.
async fn summary(operator: &Operator, filter: HistoryFilter) -> anyhow::Result<HistorySummary> {
    let mut summary = HistorySummary::from(operator.history_summary(filter.clone()).await?);
    let job = crate::failure::escaped(&filter.job);
    if !job.is_empty() && filter.principal.is_empty() {
        let tasks = latest(operator, filter, TABLE_ROWS).await?;
        let owners = BTreeSet::from_iter(tasks.into_iter().filter_map(|it| it.principal));
        if let Some(first) = owners.first().filter(|_| owners.len() > 1) {
            (summary.suggested_cpus, summary.suggested_mem) = (None, None);
            output::note(format_args!(
                "This covers the jobs of {} owners. Choose one, as in --job {first}/{job}.",
                owners.len()
            ))?;
        }
    }
    Ok(summary)
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    let period = args.period.check()?;
    let job = args.job.unwrap_or_default();
    let (owner, job) =
        job.split_once('/').map_or((None, &*job), |(owner, name)| (Some(owner), name));
    let principal = args.principal.as_ref().map(|it| it.as_str());
    anyhow::ensure!(
        owner.zip(principal).is_none_or(|(owner, principal)| owner == principal),
        "--job and --principal name different owners"
    );
    let principal = match owner.or(principal) {
        None if !job.is_empty() => caller_if_owner(operator, job).await?,
        named => named.map(String::from),
    };
    let filter = HistoryFilter {
        since_unix_micros: period.since,
        until_unix_micros: period.until,
        role: or_blank(args.role),
        principal: or_blank(principal),
        job: job.into(),
        run: args.run,
        states: args.state.into_iter().map(Into::into).collect(),
        hostname: or_blank(args.agent),
        ..Default::default()
    };
    let mut reader = operator.history(filter.clone());
    if args.summary {
        let summary = summary(operator, filter).await?;
        return if args.export.json { output::json(&summary) } else { print_summary(&summary) };
    } else if args.export.json {
        let mut array = JsonArray::default();
        while let Some(tasks) = next(&mut reader).await? {
            array.print(&tasks)?;
        }
        return array.end();
    } else if args.export.csv {
        let mut skipped = 0;
        while let Some(tasks) = next(&mut reader).await? {
            output::csv(output::rows(&tasks, CSV).skip(std::mem::replace(&mut skipped, 1)))?;
        }
        return Ok(());
    }
    print_table(operator, filter.clone(), args.export.wide).await?;
    if filter.job.is_empty() {
        return Ok(());
    }
    let summary = summary(operator, filter).await?;
    if summary.tasks != 0 {
        output::line("")?;
        print_summary(&summary)?;
    }
    Ok(())
}

async fn print_table(operator: &Operator, filter: HistoryFilter, wide: bool) -> anyhow::Result<()> {
    let mut tasks = latest(operator, filter, TABLE_ROWS + 1).await?;
    let has_more = tasks.len() > TABLE_ROWS;
    tasks.truncate(TABLE_ROWS);
    tasks.sort_by_key(|task| (task.launched_at, task.id.len(), task.id.clone()));
    Table::of(&tasks, TABLE).with_gpus(gpus::exist(operator).await?).print(wide)?;
    if has_more {
        output::note("These are the latest 1,000. For the rest, use filters, --json or --csv.")?;
    }
    Ok(())
}

fn print_summary(it: &HistorySummary) -> anyhow::Result<()> {
    if it.tasks == 0 {
        return output::line("No task that matches has ended.");
    }
    let states = Vec::from_iter(it.states.iter().map(|(state, count)| format!("{count} {state}")));
    let mut states = states.join(", ");
    if it.out_of_memory != 0 {
        states += &format!("; {} ran out of memory", it.out_of_memory);
    }
    let unmeasured = || "use was not measured".to_string();
    let cpus = it.cpu_efficiency.zip(it.cpus_used).map_or_else(unmeasured, |(share, most)| {
        format!("used {} of that; 95% of the tasks used at most {most:.2}", percent(share))
    });
    let mem = it.mem_peak.map_or_else(unmeasured, |peak| {
        let share = percent(peak as f64 / it.mem.max(1) as f64);
        format!("used at most {} ({share})", format_size_rounded(peak))
    });
    let next_time = (it.suggested_cpus.map(|cpus| format!("--cpus {cpus}")).into_iter())
        .chain(it.suggested_mem.map(|bytes| format!("--mem {}", format_size(bytes))));
    let run = it.mean_run_seconds.map(|mean| {
        format!(
            "{} on average, {} at most",
            time_used(Some(mean)),
            time_used(it.longest_run_seconds)
        )
    });
    let facts = [
        ("Ended", format!("{}: {states}", counted(it.tasks, "task"))),
        ("Wait", or_blank(it.mean_wait_seconds.map(|it| time_used(Some(it)) + " on average"))),
        ("Run time", or_blank(run)),
        ("CPUs", format!("asked for {}; {cpus}", it.cpus)),
        ("Memory", format!("asked for {}; {mem}", format_size_rounded(it.mem))),
        ("Next time", next_time.collect::<Vec<_>>().join(" ")),
    ];
    let known = facts.into_iter().filter(|(_, fact)| !fact.is_empty());
    output::table(known.map(|(name, fact)| [name.into(), fact]))
}
