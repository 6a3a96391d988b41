//! The gauges for agents.

use std::fmt;

use allot_core::views::{AgentState, AgentView};
use allot_model::{Hostname, MaintenanceKind, Quantities, ResourceName};

use super::cardinality::{self, Fold, OTHER, fold};
use super::writer::{MetricWriter, in_base_unit};

const STATES: [&str; 6] =
    ["active", "cordoned", "draining", "set_aside", "disconnected", "unreachable"];

/// One agent, or the sum of several.
#[derive(Clone, Debug, Default)]
pub(super) struct Row {
    /// How many agents are in each of [`STATES`].
    states: [u64; STATES.len()],
    tasks: u64,
    warnings: u64,
    silent_seconds: f64,
    /// This and the arrays below are in the order of [`resources`].
    total: [f64; 4],
    used: [f64; 4],
    overhead: [f64; 4],
    measured_overhead: [f64; 4],
}

fn resources() -> [ResourceName; 4] {
    [ResourceName::Cpus, ResourceName::Mem, ResourceName::Disk, ResourceName::gpus()]
}

/// Maintenance takes precedence, so that a machine that is down on purpose raises no alert.
fn state(view: &AgentView) -> &'static str {
    match (view.maintenance.as_ref().map(|it| it.kind), view.state) {
        (Some(MaintenanceKind::Cordon | MaintenanceKind::Gone), _) => "cordoned",
        (Some(MaintenanceKind::Drain { .. }), _) => "draining",
        (None, AgentState::Unreachable) => "unreachable",
        (None, AgentState::Disconnected) => "disconnected",
        (None, AgentState::Connected) if view.condition.set_aside.is_some() => "set_aside",
        (None, AgentState::Connected) => "active",
    }
}

pub(super) fn row(view: AgentView) -> (Hostname, Row) {
    let amounts = |all: &Quantities| resources().map(|name| in_base_unit(&name, all.get(&name)));
    let row = Row {
        states: STATES.map(|name| u64::from(name == state(&view))),
        tasks: view.live_tasks,
        warnings: view.condition.warnings.len() as u64,
        silent_seconds: view.silent_for.as_secs_f64(),
        total: amounts(&view.capacity.total),
        used: amounts(&view.capacity.used),
        overhead: amounts(&view.capacity.overhead),
        measured_overhead: amounts(&view.condition.measured_overhead),
    };
    (view.info.hostname.clone(), row)
}

fn add<T: std::ops::AddAssign, const N: usize>(mine: &mut [T; N], theirs: [T; N]) {
    mine.iter_mut().zip(theirs).for_each(|(mine, theirs)| *mine += theirs);
}

impl Fold for Row {
    fn absorb(&mut self, other: Self) {
        add(&mut self.states, other.states);
        self.tasks += other.tasks;
        self.warnings += other.warnings;
        self.silent_seconds = self.silent_seconds.max(other.silent_seconds);
        add(&mut self.total, other.total);
        add(&mut self.used, other.used);
        add(&mut self.overhead, other.overhead);
        add(&mut self.measured_overhead, other.measured_overhead);
    }
}

type Amounts = (&'static str, &'static str, fn(&Row) -> [f64; 4]);

const AMOUNTS: [Amounts; 4] = [
    ("allot_agent_capacity", "The agent's total resources.", |row| row.total),
    ("allot_agent_used", "Resources held by the agent's tasks.", |row| row.used),
    ("allot_agent_overhead", "Executor overhead booked on the agent.", |row| row.overhead),
    ("allot_agent_measured_overhead", "Usage of the agent and its supervisor.", |row| {
        row.measured_overhead
    }),
];

pub(super) fn write(agents: &[(Hostname, Row)], page: &mut MetricWriter<'_>) -> fmt::Result {
    let count = |index: usize| agents.iter().map(|(_, row)| row.states[index]).sum::<u64>();
    let states = STATES.into_iter().enumerate();
    let counts = states.map(|(index, state)| ([("state", state)], count(index) as f64));
    page.gauges("allot_agents", "Agents, by state.", counts)?;

    let is_well = |row: &Row| row.warnings == 0 && row.states[1..].iter().all(|&count| count == 0);
    let rows = agents.iter().map(|(name, row)| (name.as_str(), row.clone()));
    let rows = fold(rows, cardinality::AGENTS, |_, row| is_well(row), |_, _| {});
    let rows = || rows.iter().map(|(name, row)| (name.unwrap_or(OTHER), row));
    let each =
        |value: fn(&Row) -> f64| rows().map(move |(name, it)| ([("agent", name)], value(it)));

    let states = rows().flat_map(|(name, row)| {
        let states = STATES.into_iter().zip(row.states).filter(|&(_, count)| count != 0);
        states.map(move |(state, count)| ([("agent", name), ("state", state)], count as f64))
    });
    page.gauges("allot_agent_state", "1 for the agent's current state.", states)?;
    page.gauges(
        "allot_agent_live_tasks",
        "Live tasks on the agent.",
        each(|row| row.tasks as f64),
    )?;
    page.gauges("allot_agent_warnings", "The agent's warnings.", each(|row| row.warnings as f64))?;
    let silence = each(|row| row.silent_seconds);
    page.gauges("allot_agent_silent_seconds", "Time since the agent's last message.", silence)?;
    let resources = resources();
    for (metric, help, amounts) in AMOUNTS {
        let series = rows().flat_map(|(name, row)| {
            let all = resources.iter().zip(row.total).zip(amounts(row));
            let owned = all.filter(|&((_, total), _)| total != 0.0);
            owned.map(move |((it, _), amount)| {
                ([("agent", name), ("resource", it.as_str())], amount)
            })
        });
        page.gauges(metric, help, series)?;
    }
    Ok(())
}
