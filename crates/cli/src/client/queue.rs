//! `allot queue`: the runs and jobs that wait or run, one to a line.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use allot_json::QueueEntry;
use allot_sdk::{Operator, api};

use super::format::brief_seconds;
use super::gpus;
use super::output::{self, Listing};
use super::table::Keep::{Always, High, IfAny, Low, Text};
use super::table::{Column, Table, Width};

const EXAMPLES: &str = "\
Examples:
  allot queue
  allot queue --mine --wide
  allot queue --json | jq '.[] | select(.state == \"unschedulable\") | .name'

RUN and WAIT count tasks. CPUS, MEM and GPUS are for each task. `allot explain NAME` gives the whole
reason, and what would start the tasks.";

/// List the runs and jobs that are waiting or running, and why they wait
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only your own; on a cluster without credentials, those in the role users/LOGIN
    #[arg(long)]
    mine: bool,
    #[command(flatten)]
    listing: Listing,
}

const COLUMNS: &[Column<QueueEntry>] = &[
    ("NAME", Always, |it| it.name.clone()),
    ("OWNER", IfAny, |it| it.owner.clone().unwrap_or_default()),
    ("KIND", Low, |it| it.kind.clone()),
    ("ROLE", Low, |it| it.role.clone()),
    ("STATE", Always, |it| it.state.clone()),
    ("RUN", Always, |it| it.running.to_string()),
    ("WAIT", Always, |it| it.waiting.to_string()),
    ("WAITED", High, |it| it.waited_seconds.map(brief_seconds).unwrap_or_default()),
    ("CPUS", High, |it| it.resources.text("cpus")),
    ("MEM", High, |it| it.resources.text("mem")),
    ("GPUS", IfAny, |it| it.resources.text("gpus")),
];

/// What runs comes first, and then what has waited longest.
async fn entries(operator: &Operator) -> anyhow::Result<Vec<QueueEntry>> {
    let (jobs, frameworks, explained) =
        tokio::try_join!(operator.jobs(), operator.frameworks(), operator.explain(""))?;
    let mut demands = BTreeMap::<_, Vec<&api::Explanation>>::new();
    for demand in explained.demands.iter().filter(|it| !it.open) {
        demands
            .entry((demand.framework_name.clone(), demand.job.clone()))
            .or_default()
            .push(demand);
    }
    let demands_of = |framework: &str, job: &str| {
        demands.get(&(framework.to_string(), job.to_string())).map_or(&[][..], Vec::as_slice)
    };
    let jobs =
        jobs.iter().filter_map(|it| QueueEntry::of_job(it, demands_of(&it.framework, &it.name)));
    let runs = frameworks
        .iter()
        .filter_map(|it| QueueEntry::of_run(it, demands_of(&it.info.as_ref()?.name, "")));
    let mut entries = Vec::from_iter(jobs.chain(runs));
    entries.sort_by_cached_key(|it| {
        let waited_millis = (it.waited_seconds.unwrap_or(0.0) * 1000.0) as u64;
        (it.running == 0, Reverse(waited_millis), it.name.clone())
    });
    Ok(entries)
}

pub async fn show(operator: &Operator, Args { mine, listing }: Args) -> anyhow::Result<()> {
    let mut entries = entries(operator).await?;
    if mine {
        match operator.identity().await? {
            Some(own) => entries.retain(|it| it.owner.as_deref() == Some(own.principal.as_str())),
            None => {
                let own = format!("{}/", crate::run::login_role());
                entries.retain(|it| format!("{}/", it.role).starts_with(&own));
            }
        }
    }
    if listing.json {
        return output::json(&entries);
    }
    let is_narrow = matches!(Width::of_stdout(listing.wide), Width::Within(_));
    let reasons = entries.iter().map(|it| if is_narrow { &it.brief_reason } else { &it.reason });
    let mut table = Table::of(&entries, COLUMNS);
    table.insert(COLUMNS.len(), "REASON", Text, reasons.map(|it| it.clone().unwrap_or_default()));
    table
        .with_gpus(gpus::exist(operator).await?)
        .with_dull("GPUS", entries.iter().all(|it| it.resources.raw("gpus") == 0))
        .with_dull("OWNER", mine)
        .print(listing.wide)
}
