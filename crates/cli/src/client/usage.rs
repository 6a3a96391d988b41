//! `allot usage`: who has used how much, over any period.

use std::collections::BTreeSet;

use allot_json::{Timestamp, UsageRow};
use allot_sdk::Operator;
use allot_sdk::api::UsageBy;
use anyhow::{Context, ensure};
use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Span, ToSpan};

use super::format::{or_blank, percent};
use super::gpus;
use super::output::{self, Export, Field};
use super::period::Period;
use super::table::Keep::{Always, High, IfAny, Low};
use super::table::{Column, Table};

const EXAMPLES: &str = "\
Examples:
  allot usage --by principal --since 7d
  allot usage --by role --since 2026-01-01 --per month --csv
  allot usage --by job --since yesterday --until today --json

The table is in hours: two cpus for half an hour are one CPU-H, and MEM-H is in GiB. Without --since
it covers all time or, with --per, the last 30 days, 12 weeks or 12 months.";
const PERIODS: usize = 3999;
/// Stands for now, by the master's clock.
const OPEN_END: u64 = 1 << 60;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Role,
    Principal,
    Job,
    Agent,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Per {
    Day,
    Week,
    Month,
}

/// Sum up what was allocated and used, by role, principal, job or agent
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What each row is about
    #[arg(long, value_name = "WHAT", default_value = "role", ignore_case = true)]
    by: By,
    #[command(flatten)]
    period: Period,
    /// Split the time at local midnight: each day, each Monday or each first of the month
    #[arg(long, value_name = "PERIOD", ignore_case = true)]
    per: Option<Per>,
    #[command(flatten)]
    export: Export,
}

impl Per {
    fn step(self) -> Span {
        match self {
            Self::Day => 1.day(),
            Self::Week => 1.week(),
            Self::Month => 1.month(),
        }
    }

    /// The first day of the period that `day` is in.
    fn start(self, day: Date) -> Date {
        match self {
            Self::Day => day,
            Self::Week => day.saturating_sub(day.weekday().to_monday_zero_offset().days()),
            Self::Month => day.first_of_month(),
        }
    }

    /// How far back the first period is, without `--since`.
    fn usual_reach(self) -> Span {
        match self {
            Self::Day => 29.days(),
            Self::Week => 11.weeks(),
            Self::Month => 11.months(),
        }
    }

    /// `since`, and the start of each later period before `until`.
    fn starts(self, since: Option<u64>, until: u64, zone: &TimeZone) -> anyhow::Result<Vec<u64>> {
        let first = match since {
            Some(since) => self.start(day_of(since, zone)?),
            None => self.start(day_of(until, zone)?).saturating_sub(self.usual_reach()),
        };
        let mut starts = Vec::from_iter(since);
        for day in first.series(self.step()) {
            let start =
                day.to_zoned_datetime(zone.clone())?.timestamp().as_microsecond().max(0) as u64;
            if start >= until {
                break;
            } else if starts.last().is_none_or(|&last| last < start) {
                starts.push(start);
            }
            ensure!(starts.len() <= PERIODS, "that is over {PERIODS} periods; use a later --since");
        }
        Ok(starts)
    }
}

fn day_of(micros: u64, zone: &TimeZone) -> anyhow::Result<Date> {
    let time = jiff::Timestamp::from_microsecond(micros as i64).context("the time is too late")?;
    Ok(time.to_zoned_datetime(zone.clone()).date())
}

fn hours(seconds: f64) -> String {
    match seconds / 3600.0 {
        0.0 => "0".into(),
        ..0.0001 => "<0.0001".into(),
        hours @ ..0.01 => format!("{hours:.4}"),
        hours => format!("{hours:.2}"),
    }
}

fn gib_hours(byte_seconds: f64) -> String {
    hours(byte_seconds / (1_u64 << 30) as f64)
}

const TABLE: &[Column<UsageRow>] = &[
    ("TASKS", High, |it| it.tasks.to_string()),
    ("FAILED", High, |it| it.failed_tasks.to_string()),
    ("CPU-H", Always, |it| hours(it.allocated_cpu_seconds)),
    ("MEM-H", Always, |it| gib_hours(it.allocated_mem_byte_seconds)),
    ("GPU-H", Low, |it| hours(it.allocated_gpu_seconds)),
    ("USED-CPU-H", Low, |it| hours(it.measured_cpu_seconds)),
    ("CPU-USE", High, |it| or_blank(it.cpu_efficiency.map(percent))),
    ("MEM-USE", High, |it| or_blank(it.mem_efficiency.map(percent))),
    ("OVERHEAD-CPU-H", Low, |it| hours(it.overhead_cpu_seconds)),
    ("OVERHEAD-MEM-H", Low, |it| gib_hours(it.overhead_mem_byte_seconds)),
    ("LOST-CPU-H", Low, |it| hours(it.lost_cpu_seconds)),
];

const CSV: &[Field<UsageRow>] = &[
    ("name", |it| it.name.clone()),
    ("owner", |it| or_blank(it.owner.as_ref())),
    ("since", |it| it.since.to_string()),
    ("until", |it| it.until.to_string()),
    ("tasks", |it| it.tasks.to_string()),
    ("failed_tasks", |it| it.failed_tasks.to_string()),
    ("allocated_cpu_seconds", |it| it.allocated_cpu_seconds.to_string()),
    ("allocated_mem_byte_seconds", |it| it.allocated_mem_byte_seconds.to_string()),
    ("allocated_disk_byte_seconds", |it| it.allocated_disk_byte_seconds.to_string()),
    ("allocated_gpu_seconds", |it| it.allocated_gpu_seconds.to_string()),
    ("measured_cpu_seconds", |it| it.measured_cpu_seconds.to_string()),
    ("measured_mem_byte_seconds", |it| it.measured_mem_byte_seconds.to_string()),
    ("cpu_efficiency", |it| or_blank(it.cpu_efficiency)),
    ("mem_efficiency", |it| or_blank(it.mem_efficiency)),
    ("overhead_cpu_seconds", |it| it.overhead_cpu_seconds.to_string()),
    ("overhead_mem_byte_seconds", |it| it.overhead_mem_byte_seconds.to_string()),
    ("lost_cpu_seconds", |it| it.lost_cpu_seconds.to_string()),
    ("lost_mem_byte_seconds", |it| it.lost_mem_byte_seconds.to_string()),
    ("lost_gpu_seconds", |it| it.lost_gpu_seconds.to_string()),
];

/// The name of each custom resource that any row has, with its seconds in every row.
fn other_resources(rows: &[UsageRow]) -> Vec<(&String, Vec<f64>)> {
    let names: BTreeSet<_> = rows.iter().flat_map(|it| it.allocated_other_seconds.keys()).collect();
    let seconds = |name: &str| {
        rows.iter().map(|it| it.allocated_other_seconds.get(name).copied().unwrap_or(0.0)).collect()
    };
    names.into_iter().map(|name| (name, seconds(name))).collect()
}

fn print_csv(rows: &[UsageRow]) -> anyhow::Result<()> {
    let mut cells = Vec::from_iter(output::rows(rows, CSV));
    for (name, seconds) in other_resources(rows) {
        cells[0].push(format!("allocated_other_seconds.{name}"));
        cells[1..].iter_mut().zip(seconds).for_each(|(row, seconds)| row.push(seconds.to_string()));
    }
    output::csv(cells)
}

pub async fn show(operator: &Operator, args: Args) -> anyhow::Result<()> {
    let now = operator.status().await?.time_unix_micros;
    let Period { since, until } = args.period.check()?;
    let zone = TimeZone::system();
    let mut boundaries = match args.per {
        Some(per) => per.starts(since, until.unwrap_or(now).min(now), &zone)?,
        None => vec![since.unwrap_or(0)],
    };
    boundaries.push(until.unwrap_or(OPEN_END));
    let (by, heading) = match args.by {
        By::Role => (UsageBy::Role, "ROLE"),
        By::Principal => (UsageBy::Principal, "PRINCIPAL"),
        By::Job => (UsageBy::Job, "JOB"),
        By::Agent => (UsageBy::Agent, "AGENT"),
    };
    let found = operator.past_usage(by, &boundaries).await?;
    let days: anyhow::Result<Vec<_>> =
        found.iter().map(|it| day_of(it.since_unix_micros, &zone)).collect();
    let mut rows = Vec::from_iter(found.into_iter().map(UsageRow::from));
    rows.iter_mut().for_each(|it| it.until = it.until.min(Timestamp::from_micros(now)));
    if args.export.json {
        return output::json(&rows);
    } else if args.export.csv {
        return print_csv(&rows);
    }
    let mut table = Table::of(&rows, TABLE).with_gpus(gpus::exist(operator).await?);
    for (name, seconds) in other_resources(&rows) {
        let heading = format!("{}-H", name.to_uppercase());
        table.insert(usize::MAX, &heading, High, seconds.into_iter().map(hours));
    }
    table.insert(0, "OWNER", IfAny, rows.iter().map(|it| or_blank(it.owner.as_ref())));
    table.insert(0, heading, Always, rows.iter().map(|it| it.name.clone()));
    if args.per.is_some() {
        table.insert(0, "FROM", Always, days?.iter().map(Date::to_string));
    }
    table.print(args.export.wide)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(per: Per, since: Option<&str>, until: &str) -> Vec<String> {
        let micros = |text: &str| text.parse::<jiff::Timestamp>().unwrap().as_microsecond() as u64;
        let zone = TimeZone::get("Europe/Berlin").unwrap();
        let starts = per.starts(since.map(micros), micros(until), &zone).unwrap();
        starts.into_iter().map(|it| Timestamp::from_micros(it).to_the_second()).collect()
    }

    #[test]
    fn periods_begin_at_local_midnight_also_when_the_clocks_change() {
        let (since, until) = (Some("2026-03-28T12:00Z"), "2026-04-01T12:00Z");
        let first = "2026-03-28T12:00:00Z";
        assert_eq!(
            starts(Per::Day, since, until)[..3],
            [first, "2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z"]
        );
        assert_eq!(starts(Per::Week, since, until), [first, "2026-03-29T22:00:00Z"]);
        assert_eq!(starts(Per::Month, since, until), [first, "2026-03-31T22:00:00Z"]);
        let year = starts(Per::Month, None, until);
        assert_eq!((year.len(), &*year[0]), (12, "2025-04-30T22:00:00Z"));
    }
}
