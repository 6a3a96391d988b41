//! One agent: its capacity, measured use, tasks, attributes, isolation and overhead.

use std::cmp::Reverse;

use allot_core::Core;
use allot_core::views::{AgentDetails, AgentState, AgentView};
use allot_model::{MaintenanceKind, OverheadPolicy, Quantities, ResourceName, Time};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::{PageResult, ROWS, agents, events, tasks};
use crate::html::components::{Tone, card, cell, commands, empty, fact, pairs, subject, table};
use crate::html::format::{ago, amount, amounts, count, dash, fraction, sentence, span};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::{PageContext, PageError};
use crate::source::readings::Sum;
use crate::source::rights::runnable;

const EVENTS: usize = 10;

pub async fn show(PageContext { source, name, grant, .. }: PageContext) -> PageResult {
    let text = name.clone();
    let look = move |core: &Core, now| {
        let details = core.agent_details(now, &text, ROWS)?;
        let volumes = core.volumes_on(&details.view.info.id);
        Ok((details, volumes, now))
    };
    let (AgentDetails { view, is_stranded, tasks: mut held }, volumes, now) =
        source.leader.read(look).await?;
    // Once `node-1` is lost, its URL must not show `node-10`.
    if view.info.id.as_str() != name && view.info.hostname.as_str() != name {
        let why = format!("no agent has the id or name {name:?}");
        return Err(PageError::new(StatusCode::NOT_FOUND, why));
    }
    let sum = source.sums(&[&view]).await.pop().unwrap_or_default();
    held.sort_by_key(|it| Reverse(it.launched_at));
    let hostname = &view.info.hostname;
    let own = Some(view.info.hostname.clone());
    let latest = source
        .events(EVENTS, move |_, it| {
            !matches!(it.subject, "task" | "rescind") && it.hostname == own
        })
        .await?;
    let capacity = match view.state {
        AgentState::Unreachable => empty(
            "While it is unreachable, its resources are not counted in the cluster's capacity.",
        ),
        _ if is_stranded => charts::capacity(&view.capacity, &view.capacity.free),
        _ => charts::capacity(&view.capacity, &Quantities::default()),
    };
    let all = |section| links::filtered(section, &[("agent", hostname.as_str())]);
    let all_tasks = html! {
        (count(view.live_tasks, "live task")) " · "
        a href=(all("tasks")) { "All, including ended tasks" }
    };
    let body = html! {
        (subject("Agents", hostname, agents::badges(&view, now)))
        #notices { (notices(&view, now)) }
        .columns #glance {
            (card("capacity", "Capacity", "", capacity))
            (card(
                "machine",
                "Machine",
                "",
                html! {
                    (facts(&view, volumes, source.leader.config().settings.overhead_policy))
                    (commands(runnable(grant.as_deref(), "", next_command(&view))))
                },
            ))
        }
        (card("measured", "Measured use", "of its tasks", measured(&view, sum)))
        (card("tasks", "Tasks", all_tasks, tasks::rows(held.iter(), now, "No task runs here.")))
        (card(
            "events",
            "Events",
            html! { a href=(all("events")) { "All, including tasks and offers" } },
            events::rows(&latest, now, "No recent events."),
        ))
    };
    Ok(Page::new(hostname, body))
}

fn next_command(view: &AgentView) -> Option<(&'static str, String)> {
    let hostname = &view.info.hostname;
    match view.maintenance.as_ref().map(|it| it.kind) {
        Some(MaintenanceKind::Gone) => None,
        Some(_) => Some(("Reopen it", format!("allot agent activate {hostname}"))),
        None => Some(("Drain it", format!("allot agent drain {hostname}"))),
    }
}

fn measured(view: &AgentView, sum: Sum) -> Markup {
    let figures = [
        (ResourceName::Cpus, sum.cpu_millis),
        (ResourceName::Mem, sum.mem_bytes),
        (ResourceName::Disk, sum.disk_bytes),
    ];
    let rows = figures.into_iter().filter_map(|(name, used)| {
        let used = used?;
        let held = view.capacity.used.get(&name) + view.capacity.overhead.get(&name);
        let total = view.capacity.total.get(&name);
        let cells = [
            cell(name.as_str()),
            cell(amount(&name, used)),
            cell(amount(&name, held)),
            if total == 0 { dash() } else { charts::meter(fraction(used, total), None) },
        ];
        Some((name, cells))
    });
    let none =
        if view.live_tasks == 0 { "No task runs here." } else { "The agent reports no use." };
    table(["Resource", "In use|n", "Allocated|n", "In use, of the total|lean"], rows, none)
}

fn notices(view: &AgentView, now: Time) -> Markup {
    html! {
        @if view.state != AgentState::Connected {
            (Tone::Bad.notice(format!("The master has not heard from it for {}.", span(view.silent_for))))
        }
        @if let Some(why) = &view.condition.set_aside {
            (Tone::Warn.notice(format!("It has set itself aside: {why}")))
        }
        @if let Some(why) = view.info.containment.why_not_contained() {
            (Tone::Warn.notice(format!("It does not contain tasks: {why}")))
        }
        @for warning in &view.condition.warnings { (Tone::Warn.notice(sentence(warning))) }
        @if let Some(maintenance) = &view.maintenance {
            (Tone::Idle.notice(html! {
                @match maintenance.kind {
                    MaintenanceKind::Cordon => "It is cordoned, and gets no new tasks.",
                    MaintenanceKind::Gone => "It is marked as gone.",
                    MaintenanceKind::Drain(window) => {
                        "Drain: the start " (ago(window.start, now))
                        @match window.deadline {
                            Some(deadline) => { ", and the deadline " (ago(deadline, now)) "." }
                            None => ". It has no deadline, and waits for the tasks to end.",
                        }
                    }
                }
                @if !maintenance.reason.is_empty() { " " q { bdi { (maintenance.reason) } } }
            }))
        }
        @if let Some(name) = &view.earmarked_for {
            (Tone::Busy.notice(html! {
                "Resources that come free here are earmarked for "
                (links::framework(name)) "."
            }))
        }
    }
}

/// Volumes are only counted, because a tenant may not see the names of another's.
fn facts(view: &AgentView, (volumes, booked): (u64, Quantities), policy: OverheadPolicy) -> Markup {
    let info = &view.info;
    let enforced: Vec<_> = info.enforces.names().collect();
    let containment = match (info.containment.contained, info.containment.one_principal_per_user) {
        (true, _) => "yes",
        (false, true) => "no; each Unix user serves one principal",
        (false, false) => "no; principals may share a Unix user",
    };
    let has_attributes = info.attributes.iter().next().is_some();
    html! {
        dl.facts {
            (fact("Isolation", info.isolation.to_string()))
            (fact("Tasks contained", containment))
            @if !info.containment.user_principals.is_empty() {
                (fact(
                    "Owners of task users",
                    html! {
                        @for (user, principal) in &info.containment.user_principals {
                            div { (user) ": " (principal) }
                        }
                    },
                ))
            }
            (fact(
                "Limits enforced",
                if enforced.is_empty() { "none".into() } else { enforced.join(", ") },
            ))
            (fact("Overhead for each task", amounts(&info.overhead)))
            (fact("Overhead policy", policy.to_string()))
            (fact("Measured overhead, in all", amounts(&view.condition.measured_overhead)))
            (fact(
                "Attributes",
                if has_attributes { pairs(info.attributes.iter()) } else { dash() },
            ))
            @if !info.resources.named().is_empty() {
                (fact("Ports and devices", html! { code { (info.resources.named()) } }))
            }
            @if !view.reservations.is_empty() {
                (fact(
                    "Reserved",
                    html! {
                        @for it in &view.reservations {
                            div { (links::role(&it.role)) ": " (amounts(it.resources.amounts())) }
                        }
                    },
                ))
            }
            @if volumes != 0 {
                (fact("Volumes", html! { (count(volumes, "volume")) ", with " (amounts(&booked)) }))
            }
            (fact("Version", &info.version))
            (fact("Id", html! { code { (info.id) } }))
        }
    }
}
