//! One agent: its capacity, tasks, attributes, isolation and overhead.

use std::cmp::Reverse;

use allot_core::Core;
use allot_core::views::{AgentDetails, AgentState, AgentView};
use allot_model::{MaintenanceKind, OverheadPolicy, Quantities, Time};
use maud::{Markup, html};

use super::{PageResult, ROWS, agents, events, tasks};
use crate::html::components::{Tone, card, empty, fact, pairs, subject};
use crate::html::format::{ago, amounts, count, dash, sentence, span};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::PageContext;

const EVENTS: usize = 10;

pub async fn show(PageContext { source, name, .. }: PageContext) -> PageResult {
    let look = move |core: &Core, now| {
        let details = core.agent_details(now, &name, ROWS)?;
        let volumes = core.volumes_on(&details.view.info.id);
        Ok((details, volumes, now))
    };
    let (AgentDetails { view, is_stranded, tasks: mut held }, volumes, now) =
        source.leader.read(look).await?;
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
                facts(&view, volumes, source.leader.config().settings.overhead_policy),
            ))
        }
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
                (links::framework(name, name)) "."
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
