//! `allot top`: what the running tasks use, the busiest first.

use std::io::{self, IsTerminal};
use std::time::Duration;

use allot_json::TopRow;
use allot_model::FrameworkName;
use allot_model::units::format_size_rounded;
use allot_sdk::{Operator, TaskQuery, api};
use terminal_size::{Height, Width, terminal_size_of};

use super::format::{or_blank, size, time_used};
use super::gpus;
use super::output::{self, Listing};
use super::samples::Sample;
use super::table::Keep::{Always, High, IfAny, Low};
use super::table::{self, Column, Table};
use crate::daemon::Span;
use crate::failure::escaped;

/// The first rates are measured over at most this long, so that something shows soon.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

const COLUMNS: &[Column<TopRow>] = &[
    ("ID", Always, |it| it.id.clone()),
    ("FRAMEWORK", Low, |it| it.framework.clone()),
    ("HOSTNAME", High, |it| it.hostname.clone()),
    ("CPUS", High, |it| it.resources.text("cpus")),
    ("CPUS-USED", Always, |it| or_blank(it.cpus_used.map(|cpus| format!("{cpus:.2}")))),
    ("CPU-TIME", Low, |it| time_used(it.usage.cpu_seconds)),
    ("THROTTLED", Low, |it| time_used(it.usage.throttled_seconds)),
    ("MEM", High, |it| it.resources.text("mem")),
    ("MEM-USED", Always, |it| size(it.usage.mem_used)),
    ("MEM-PEAK", Low, |it| size(it.usage.mem_peak)),
    ("GPUS", IfAny, |it| it.resources.text("gpus")),
    ("DISK-USED", Low, |it| size(it.usage.disk_used)),
    ("PROCESSES", Low, |it| or_blank(it.usage.processes)),
];

const EXAMPLES: &str = "\
Examples:
  allot top
  allot top --framework nightly-etl --sort mem
  allot top --json | jq '.[] | [.id, .cpus_used, .mem_used]'

On a terminal it refreshes until Ctrl-C. Anywhere else, and with --wide, it prints once.";

/// Show the CPU and memory that running tasks use, the busiest first
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only the tasks of the framework with this name or id
    #[arg(long, value_name = "NAME")]
    framework: Option<FrameworkName>,
    /// What to order the tasks by
    #[arg(long, value_name = "RESOURCE", default_value = "cpus", ignore_case = true)]
    sort: Order,
    /// The time between refreshes
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = interval)]
    #[arg(allow_hyphen_values = true)]
    interval: Duration,
    /// Print once, even on a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    listing: Listing,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Order {
    Cpus,
    Mem,
}

fn interval(text: &str) -> Result<Duration, String> {
    let Span(span) = text.parse()?;
    (span >= SHORTEST_INTERVAL).then_some(span).ok_or_else(|| "it must be at least 100ms".into())
}

/// Takes a new sample into `last`, and returns the rows with CPU rates since the previous one.
async fn measure(
    operator: &Operator,
    args: &Args,
    last: &mut Sample,
) -> Result<Vec<TopRow>, allot_sdk::Error> {
    let mut query = TaskQuery::default().live_only();
    if let Some(framework) = &args.framework {
        query = query.framework(framework.as_str());
    }
    let mut tasks = operator.tasks(query).await?;
    // A task in a custom executor is counted in that executor's row.
    tasks.retain(|task| task.executor_id.is_empty());
    let now = Sample::take(operator, &tasks).await;
    let row = |task: api::TaskView| TopRow {
        cpus_used: now.of(&task).zip(last.of(&task)).and_then(|(now, last)| now.cpus_since(last)),
        usage: now.of(&task).map(|reading| reading.usage).unwrap_or_default(),
        id: task.id,
        name: task.name,
        framework: task.framework_name,
        hostname: task.hostname,
        resources: task.resources.into(),
    };
    let mut rows: Vec<_> = tasks.into_iter().map(row).collect();
    let load = |row: &TopRow| match args.sort {
        Order::Cpus => row.cpus_used.unwrap_or(-1.0),
        Order::Mem => row.usage.mem_used.map_or(-1.0, |bytes| bytes as f64),
    };
    rows.sort_by(|left, right| load(right).total_cmp(&load(left)));
    *last = now;
    Ok(rows)
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    let mut sample = Sample::default();
    if !measure(operator, &args, &mut sample).await?.is_empty() {
        tokio::time::sleep(args.interval.min(FIRST_INTERVAL)).await;
    }
    if args.once || args.listing.json || args.listing.wide || !io::stdout().is_terminal() {
        let rows = measure(operator, &args, &mut sample).await?;
        sample.warn();
        return gpus::listing(operator, args.listing, &rows, COLUMNS).await;
    }
    let has_gpus = gpus::exist(operator).await?;
    loop {
        let (Width(width), Height(height)) =
            terminal_size_of(io::stdout()).unwrap_or((Width(u16::MAX), Height(24)));
        let text = match measure(operator, &args, &mut sample).await {
            Ok(rows) => page(&rows, sample.warning(), has_gpus, width.into(), height.into()),
            Err(error) if error.is_transient() => escaped(&format!("trying again: {error}")),
            Err(error) => return Err(error.into()),
        };
        output::bytes(io::stdout(), frame(&text, width.into(), height.into()).as_bytes())?;
        tokio::time::sleep(args.interval).await;
    }
}

fn page(
    rows: &[TopRow],
    warning: Option<String>,
    has_gpus: bool,
    width: usize,
    height: usize,
) -> String {
    let shown = Table::of(&rows[..rows.len().min(height)], COLUMNS).with_gpus(has_gpus);
    let cpus = rows.iter().filter_map(|row| row.cpus_used).fold(0.0, |sum, cpus| sum + cpus);
    let mem = rows.iter().filter_map(|row| row.usage.mem_used).fold(0, u64::saturating_add);
    format!(
        "Tasks: {}  CPUs used: {cpus:.2}  Memory used: {}\n{}\n{}",
        rows.len(),
        format_size_rounded(mem),
        warning.unwrap_or_default(),
        shown.text(table::Width::Within(width.saturating_sub(1)))
    )
}

/// Draws over the previous frame, because clearing the screen would flicker. It sets no terminal
/// mode, so nothing needs restoring when the process ends.
fn frame(text: &str, width: usize, height: usize) -> String {
    let lines = text
        .lines()
        .take(height.saturating_sub(1))
        .map(|line| line.chars().take(width.saturating_sub(1)).collect::<String>() + "\x1b[K\n");
    format!("\x1b[H{}\x1b[J", lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_neither_wraps_nor_scrolls() {
        assert_eq!(frame("abcdef\né\nthird", 4, 3), "\x1b[Habc\x1b[K\né\x1b[K\n\x1b[J");
    }
}
