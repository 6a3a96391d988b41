//! The list of agents: a map of all of them, and a table of one block of the map.

use std::cmp::Reverse;

use allot_core::views::{AgentState, AgentView};
use allot_model::{MaintenanceKind, ResourceName, Time};
use maud::{Markup, html};

use super::PageResult;
use crate::html::components::{Tone, heading, pairs, table};
use crate::html::format::{amount, amount_list, count, count_or_dash, dash, fraction};
use crate::html::layout::Page;
use crate::html::map::{self, BLOCK, Cell, Mark};
use crate::html::{charts, links};
use crate::request::PageContext;
use crate::source::readings::Sum;

const SHOW: [(&str, &str); 5] = [
    ("all", "all"),
    ("open", "open"),
    ("closed", "closed"),
    ("away", "away"),
    ("warned", "with warnings"),
];
const ORDERS: [(&str, &str); 3] = [("name", "name"), ("load", "load"), ("tasks", "most tasks")];
const ATTRIBUTES: usize = 4;

pub async fn list(PageContext { source, params, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let show = params.choice("state", "Show", &SHOW)?;
    let look = |core: &allot_core::Core, now| Ok((core.capacity().total, now));
    let (total, now) = source.leader.read(look).await?;
    let all = source.agents().await?;
    let mut measures = vec![("fullest", "fullest resource")];
    let asked = params.get("load").and_then(|it| it.parse::<ResourceName>().ok());
    let others = asked.iter().filter(|it| total.get(it) == 0 && it.as_str() != "fullest");
    measures.extend(total.iter().map(|it| it.0).chain(others).map(|it| (it.as_str(), it.as_str())));
    let measure = params.choice("load", "Load of", &measures)?;
    let resource = asked.as_ref().filter(|_| measure.value != "fullest");
    let order = params.choice("sort", "Sort by", &ORDERS)?;

    let keep = |it: &&AgentView| {
        let is_shown = match show.value {
            "open" => mark(it, now).is_none(),
            "closed" => is_unschedulable(it, now),
            "away" => it.state != AgentState::Connected,
            "warned" => !it.condition.warnings.is_empty(),
            _ => true,
        };
        // An id must match exactly. Ids are random, so a part of one would match by chance.
        is_shown
            && (params.get("q") == Some(it.info.id.as_str())
                || search.finds_with(
                    || [it.info.hostname.as_str()].into_iter(),
                    || it.info.attributes.iter(),
                ))
    };
    let mut found: Vec<_> = all.iter().filter(keep).map(|it| (it, load(it, resource))).collect();
    match order.value {
        "load" => found.sort_by(|a, b| b.1.total_cmp(&a.1)),
        "tasks" => found.sort_by_key(|it| Reverse(it.0.live_tasks)),
        _ => {}
    }
    let window = params.window(found.len(), BLOCK)?;
    let cells = found.iter().map(|&(it, load)| Cell {
        id: it.info.id.as_str(),
        hostname: it.info.hostname.as_str(),
        load,
        mark: mark(it, now),
    });
    let cells = cells.collect::<Vec<_>>();
    let page = window.rows.start / BLOCK + 1;
    let shown = &found[window.rows.clone()];
    let views: Vec<_> = shown.iter().map(|it| it.0).collect();
    let sums = source.sums(&views).await;
    let rows = shown.iter().zip(sums).map(|(&(it, load), sum)| {
        let cells = [
            links::agent(&it.info.id, &it.info.hostname),
            badges(it, now),
            if it.state == AgentState::Unreachable { dash() } else { charts::meter(load, None) },
            count_or_dash(it.live_tasks),
            gpus(it),
            measured(sum),
            free(it),
            pairs(it.info.attributes.iter().take(ATTRIBUTES)),
        ];
        (&it.info.id, cells)
    });
    let none = if all.is_empty() { "No agent has registered." } else { "No agent matches." };
    let has_gpus = all.iter().any(|it| it.capacity.total.get(&ResourceName::gpus()) > 0);
    let columns = [
        "Agent|name",
        "State",
        "Load|lean",
        "Tasks|n",
        if has_gpus { "GPUs in use|n" } else { "" },
        "Measured use|wide",
        "Free|wide",
        "Attributes|wide",
    ];
    let body = html! {
        (heading(
            "Agents",
            html! {
                (count(found.len(), "agent")) ". Load is what tasks hold, with their overhead."
            },
        ))
        (params.form("Search, such as node-1 or rack=r2", &[&show, &measure, &order], &[]))
        @if !cells.is_empty() {
            section.card #map aria-label="Map" {
                (map::map(&cells, page, |page| params.with("page", &page.to_string())))
            }
        }
        section.card #table tabindex="-1" {
            (table(
                columns,
                rows,
                none,
            ))
        }
        (params.pager(&window))
    };
    Ok(Page::new("Agents", body))
}

/// The fraction in use of `resource`, or without one, of the agent's fullest resource.
fn load(agent: &AgentView, resource: Option<&ResourceName>) -> f64 {
    let capacity = &agent.capacity;
    let of = |name| {
        fraction(capacity.used.get(name) + capacity.overhead.get(name), capacity.total.get(name))
    };
    resource.map_or_else(|| capacity.total.iter().map(|it| of(it.0)).fold(0.0, f64::max), of)
}

fn gpus(agent: &AgentView) -> Markup {
    let name = &ResourceName::gpus();
    let [used, total] = [&agent.capacity.used, &agent.capacity.total].map(|it| it.get(name));
    html! { @if total == 0 { (dash()) } @else { (amount(name, used)) " of " (amount(name, total)) } }
}

fn measured(sum: Sum) -> Markup {
    let figures = [(ResourceName::Cpus, sum.cpu_millis), (ResourceName::Mem, sum.mem_bytes)];
    amount_list(figures.iter().filter_map(|(name, used)| Some((name, (*used)?))))
}

/// The free resources. Zeros are shown, because they say what has run out.
fn free(agent: &AgentView) -> Markup {
    let names = agent.capacity.total.iter().map(|it| it.0).filter(|it| **it != ResourceName::Ports);
    amount_list(names.map(|name| (name, agent.capacity.free.get(name))))
}

fn is_unschedulable(agent: &AgentView, now: Time) -> bool {
    let has_begun = |kind| !matches!(kind, MaintenanceKind::Drain(it) if now < it.start);
    agent.condition.set_aside.is_some()
        || agent.maintenance.as_ref().is_some_and(|it| has_begun(it.kind))
}

pub fn mark(agent: &AgentView, now: Time) -> Option<Mark> {
    match agent.state {
        AgentState::Connected => is_unschedulable(agent, now).then_some(Mark::Unschedulable),
        _ => Some(Mark::Disconnected),
    }
}

/// Whether it takes tasks, and if not, why.
pub fn state_badges(agent: &AgentView, now: Time) -> Markup {
    html! {
        @match agent.state {
            AgentState::Connected if is_unschedulable(agent, now) => {}
            AgentState::Connected => (Tone::Good.badge("open")),
            AgentState::Disconnected => (Tone::Warn.badge("disconnected")),
            AgentState::Unreachable => (Tone::Bad.badge("unreachable")),
        }
        @match agent.maintenance.as_ref().map(|it| it.kind) {
            Some(MaintenanceKind::Cordon) => (Tone::Idle.badge("cordoned")),
            Some(MaintenanceKind::Drain(it)) if now < it.start => (Tone::Busy.badge("drain planned")),
            Some(MaintenanceKind::Drain(_)) if agent.live_tasks > 0 => (Tone::Busy.badge("draining")),
            Some(MaintenanceKind::Drain(_)) => (Tone::Idle.badge("drained")),
            Some(MaintenanceKind::Gone) => (Tone::Bad.badge("gone")),
            None => {}
        }
        @if agent.condition.set_aside.is_some() { (Tone::Warn.badge("set aside")) }
    }
}

pub fn badges(agent: &AgentView, now: Time) -> Markup {
    let warnings = agent.condition.warnings.len();
    html! {
        (state_badges(agent, now))
        @if !agent.info.containment.contained { (Tone::Warn.badge("uncontained")) }
        @if warnings > 0 { (Tone::Warn.badge(count(warnings, "warning"))) }
    }
}
