//! `allot agents`, once or as a watch.

use std::collections::BTreeMap;
use std::time::SystemTime;

use allot_json::{Agent, AgentChanges, Capacity, Reservation};
use allot_sdk::{Operator, api};

use super::drain;
use super::output::{self, Listing};
use super::table::Keep::{Always, High, IfAny, Low, OnlyWide, SpareText, Text};
use super::table::{Column, GrowingTable};
use crate::failure::escaped;

const EXAMPLES: &str = "\
Examples:
  allot agents
  allot agents --wide
  allot agents --json | jq '.[].hostname'
  allot agents --watch
  allot agents --watch --json | jq -c '.agents[] | [.hostname, .capacity.free]'

CPUS, MEM and GPUS are used/total, and OVERHEAD is the executor overhead that is booked. --wide adds
PER-TASK, which is what each new task adds to that, MEASURED, which is what the agent and its
supervisor use, the limits that it enforces, whether it contains tasks, and its id.";

/// List the agents, with their resources, usage and maintenance
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Keep printing each agent's free capacity as it changes; with --json, one object per line
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    listing: Listing,
}

fn state(agent: &Agent) -> String {
    let state = match agent.set_aside {
        Some(_) if agent.state == "connected" => "set-aside",
        _ => &agent.state,
    };
    match agent.maintenance.as_ref().map(|it| it.state.replace('_', "-")) {
        None => state.into(),
        Some(maintenance) if state == "connected" => maintenance,
        Some(maintenance) => format!("{state},{maintenance}"),
    }
}

/// One line for the agent's maintenance, and one for each of its problems.
fn problems(agent: &Agent) -> impl Iterator<Item = String> {
    let set_aside =
        agent.set_aside.iter().map(|why| format!("{} is set aside: {why}", agent.hostname));
    let warnings = agent.warnings.iter().map(|it| format!("{} warns: {it}", agent.hostname));
    let maintenance = agent.maintenance.iter().map(|it| drain::describe(it, &agent.hostname));
    let uncontained = agent.uncontained.iter().map(|why| {
        let users = if agent.one_principal_per_user {
            "each Unix user serves one principal"
        } else {
            "principals may share a Unix user"
        };
        format!("{} does not contain tasks, and {users}: {why}", agent.hostname)
    });
    maintenance.chain(set_aside).chain(uncontained).chain(warnings).map(|line| escaped(&line))
}

fn attributes(agent: &Agent) -> String {
    let entries = agent.attributes.iter().map(|(name, value)| format!("{name}:{value}"));
    entries.collect::<Vec<_>>().join(";")
}

/// Its reservations in the form of an agent's `--resources`: `cpus(db):8;mem(db):32GiB`.
fn reserved(agent: &Agent) -> String {
    let entries = |it: &Reservation| it.resources.brief().replace(':', &format!("({}):", it.role));
    agent.reservations.iter().map(entries).collect::<Vec<_>>().join(";")
}

fn free(agent: &Agent) -> String {
    let Capacity { total, free, .. } = &agent.capacity;
    let names = ["cpus", "mem"].into_iter().chain((total.raw("gpus") != 0).then_some("gpus"));
    Vec::from_iter(names.map(|name| format!("{name}:{}", free.text(name)))).join(";")
}

fn by_hostname(views: Vec<api::AgentView>) -> Vec<Agent> {
    let mut agents: Vec<Agent> = views.into_iter().map(Into::into).collect();
    agents.sort_by(|left, right| left.hostname.cmp(&right.hostname));
    agents
}

pub async fn show(operator: &Operator, Args { watch, listing }: Args) -> anyhow::Result<()> {
    match (watch, listing.json) {
        (false, _) => list(operator, listing).await,
        (true, false) => watch_as_table(operator, listing.wide).await,
        (true, true) => watch_as_json(operator).await,
    }
}

const COLUMNS: &[Column<Agent>] = &[
    ("HOSTNAME", Always, |it| it.hostname.clone()),
    ("STATE", Always, state),
    ("TASKS", Always, |it| it.live_tasks.to_string()),
    ("CPUS", Always, |it| it.capacity.usage("cpus")),
    ("MEM", Always, |it| it.capacity.usage("mem")),
    ("GPUS", IfAny, |it| it.capacity.usage("gpus")),
    ("OVERHEAD", Low, |it| it.capacity.overhead.brief()),
    ("OFFERED", Low, |it| it.capacity.offered.brief()),
    ("EARMARKED", Low, |it| it.capacity.earmarked.brief()),
    ("FREE", High, free),
    ("RESERVED", High, reserved),
    ("ATTRIBUTES", SpareText, attributes),
    ("PER-TASK", OnlyWide, |it| it.executor_overhead.brief()),
    ("MEASURED", OnlyWide, |it| it.measured_overhead.brief()),
    ("ENFORCES", OnlyWide, |it| {
        if it.enforces.is_empty() { "none".into() } else { it.enforces.join(",") }
    }),
    ("CONTAINS", OnlyWide, |it| if it.contained { "yes" } else { "no" }.into()),
    ("ID", OnlyWide, |it| it.id.clone()),
];

async fn list(operator: &Operator, listing: Listing) -> anyhow::Result<()> {
    let agents = by_hostname(operator.agents().await?);
    output::listing(listing, &agents, COLUMNS)?;
    let problems: Vec<_> = agents.iter().flat_map(problems).collect();
    if listing.json || problems.is_empty() {
        return Ok(());
    }
    output::line(format_args!("\n{}", problems.join("\n")))
}

async fn watch_as_json(operator: &Operator) -> anyhow::Result<()> {
    let mut watch = operator.watch_agents();
    loop {
        let api::AgentChanges { reset, removed_ids, agents, .. } = watch.next().await?;
        let changes = AgentChanges { reset, removed_ids, agents: by_hostname(agents) };
        output::line(serde_json::to_string(&changes)?)?;
    }
}

async fn watch_as_table(operator: &Operator, wide: bool) -> anyhow::Result<()> {
    let columns = [
        ("TIME", High),
        ("HOSTNAME", Always),
        ("STATE", Always),
        ("TASKS", High),
        ("GPUS", IfAny),
        ("FREE", Text),
        ("OFFERED", Low),
        ("EARMARKED", Low),
        ("RESERVED", Low),
        ("ATTRIBUTES", Low),
    ];
    let mut table = GrowingTable::new(columns, wide);
    let mut watch = operator.watch_agents();
    let mut hostnames = BTreeMap::<String, String>::new();
    loop {
        let changes = watch.next().await?;
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let agents = by_hostname(changes.agents);
        // A reset lists no removals, so an agent that is missing from it was removed.
        let mut removed: BTreeMap<_, _> = if changes.reset {
            std::mem::take(&mut hostnames)
        } else {
            changes.removed_ids.iter().filter_map(|id| hostnames.remove_entry(id)).collect()
        };
        for agent in &agents {
            removed.remove(&agent.id);
            hostnames.insert(agent.id.clone(), agent.hostname.clone());
        }
        let removed = removed.into_values().map(|hostname| {
            let mut cells = [time.clone(), hostname, "removed".into()].into_iter();
            std::array::from_fn(|_| cells.next().unwrap_or_default())
        });
        table.print(removed.chain(agents.iter().map(|agent| {
            [
                time.clone(),
                agent.hostname.clone(),
                state(agent),
                agent.live_tasks.to_string(),
                agent.capacity.usage("gpus"),
                agent.capacity.free.summary(),
                agent.capacity.offered.brief(),
                agent.capacity.earmarked.brief(),
                reserved(agent),
                attributes(agent),
            ]
        })))?;
    }
}
