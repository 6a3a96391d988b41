//! The first page: what is in trouble, who is using the cluster, whether that is fair, and what is
//! waiting.
//!
//! It is the same for every viewer, so it is rendered once and cached.

use std::sync::Arc;

use allot_core::views::ClusterStatus;
use allot_model::{RevocationMode, Time};
use allot_sdk::api::{MasterState, MasterView};
use maud::{Markup, html};

use super::{PageResult, roles, trouble, waiting};
use crate::html::charts::{self, Line};
use crate::html::components::{Tone, card, cell, empty, heading, table};
use crate::html::format::{count, dash, number, percent, sentence, variant};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::{PageContext, PageError};
use crate::source::masters::Masters;
use crate::source::{Depth, MIN_TTL, Role, Source};

/// The most roles shown. The chart has this many line styles.
const ROLES: usize = 6;
const DEMANDS: usize = 5;

pub async fn show(PageContext { source, .. }: PageContext) -> PageResult {
    let make = |_| async { Ok::<_, PageError>((body(&source).await?, MIN_TTL)) };
    Ok(Page::new("Overview", Markup::clone(&*source.caches.overview.get((), make).await?)))
}

async fn body(source: &Arc<Source>) -> Result<Markup, PageError> {
    let (status, now) = source.leader.read(|core, now| Ok((core.status(), now))).await?;
    let stranded = source.stranded().await?;
    let roles = source.roles().await?;
    let (demands, waits) = source.waiting(|_, _, _| true, 0, DEMANDS, Depth::Causes).await?;
    let masters = source.masters().await;
    let troubled_jobs = trouble::jobs(source).await;
    let closed_agents = trouble::agents(source, &status, now).await?;
    let summary = html! {
        a href="/ui/agents" { (count(status.agents, "agent")) } " · "
        a href="/ui/frameworks" { (count(status.frameworks, "framework")) } " · "
        a href="/ui/tasks?state=live" { (count(status.live_tasks, "live task")) } " · "
        a href="/ui/waiting" { (number(status.waiting_tasks)) " waiting" }
    };
    let capacity = if status.capacity.total.is_empty() {
        empty(html! {
            "No agent is connected. Start " code { "allot-agent" } " on a machine to add it."
        })
    } else {
        charts::capacity(&status.capacity, &stranded)
    };
    let all_waiting = waiting::more(demands, &waits, "/ui/waiting");
    let what_waits = html! {
        (waiting::brief(&waits))
        @if roles.iter().any(|it| it.takes_open_offers) {
            p.footnote {
                "Only declared demand is listed. " a href="/ui/frameworks" { "Frameworks" }
                " that take open offers, as those of the Mesos API do, may be waiting too."
            }
        }
    };
    let cluster = html! { "cluster " (status.cluster) " · epoch " (status.epoch) };
    Ok(html! {
        (heading("Overview", summary))
        #notices { (notices(&status, masters.as_deref())) }
        .columns #trouble { (troubled_jobs) (closed_agents) }
        .columns #glance {
            (card("capacity", "Capacity", "", capacity))
            (card(
                "shares",
                "Who has it",
                html! { a href="/ui/roles" { "All roles" } },
                shares(source, &roles, now),
            ))
        }
        (card("waiting", "What waits, and why", all_waiting, what_waits))
        (card("masters", "Masters", cluster, health(masters.as_deref())))
    })
}

fn notices(status: &ClusterStatus, masters: Option<&Masters>) -> Markup {
    let away = status.agents - status.connected_agents;
    let members = masters.into_iter().flatten().flatten();
    let unhealthy = members.filter(|it| !it.problem.is_empty()).count();
    let notice = |tone: Tone, address: &str, link: String, rest: &str| {
        tone.notice(html! { a href=(address) { (link) } " " (rest) })
    };
    html! {
        @if unhealthy > 0 { (notice(Tone::Bad, "#masters", count(unhealthy, "master"), "in trouble.")) }
        @if status.losses_on_hold > 0 {
            (notice(Tone::Bad, "/ui/agents?state=away", count(status.losses_on_hold, "agent"),
                "would be lost by now. While most agents are silent, none is declared lost."))
        }
        @if away > 0 {
            (notice(Tone::Warn, "/ui/agents?state=away", count(away, "agent"), "not connected."))
        }
        @if status.set_aside_agents > 0 {
            (notice(
                Tone::Warn,
                "/ui/agents?state=closed",
                count(status.set_aside_agents, "agent"),
                "set aside by a failed check.",
            ))
        }
        @if status.revocation != RevocationMode::On && status.waiting_tasks > 0 {
            (notice(Tone::Idle, "/ui/events?kind=revocation", format!(
                "Revocation is {},", status.revocation,
            ),
                "so no task is revoked for waiting demand."))
        }
    }
}

/// The roles that have work of their own. A role's figures include its sub-roles, so those are left
/// out if it is listed, and nothing is counted twice. Each comes with whether it hides any.
fn disjoint(all: &[Role]) -> Vec<(&Role, bool)> {
    let has_own_work = |role: &&Role| {
        role.view.has_own_work || (role.view.frameworks > 0 && role.takes_open_offers)
    };
    let mut listed: Vec<(&Role, bool)> = Vec::new();
    // A role's sub-roles come directly after it.
    for role in all.iter().filter(has_own_work) {
        match listed.last_mut() {
            Some((above, hides)) if role.view.name.is_within(&above.view.name) => *hides = true,
            _ => listed.push((role, false)),
        }
    }
    listed
}

/// The largest roles.
fn shares(source: &Source, all: &[Role], now: Time) -> Markup {
    let mut busy = disjoint(all);
    // Rank a waiting role by its fair share, so that a starved role is shown too.
    let claim = |role: &Role| {
        role.view.share.max(if role.waiting > 0 || role.takes_open_offers {
            role.view.fair_share
        } else {
            0.0
        })
    };
    busy.sort_by(|a, b| claim(b.0).total_cmp(&claim(a.0)));
    let more = busy.drain(busy.len().min(ROLES)..).count();
    // By name, so that rows and lines keep their places and colours as shares change.
    busy.sort_by_key(|&(role, _)| &role.view.name);
    let history = source.history();
    let line = |&(role, _): &(&Role, bool)| -> Line {
        let past = history.of(&role.view.name).into_iter().map(|it| (it.time, it.share));
        (role.view.name.to_string(), past.chain([(now, Some(role.view.share))]).collect())
    };
    let rows = busy.iter().enumerate().map(|(index, &(role, has_sub_roles))| {
        let view = &role.view;
        let name = html! {
            span.keyed { (charts::line_sample(index)) (links::role(&view.name)) }
            @if has_sub_roles { " " span.quiet { "and its sub-roles" } }
            (roles::overhead(view))
        };
        let share = charts::meter(view.share, Some(view.fair_share));
        (&view.name, [name, share, cell(percent(view.fair_share)), roles::share_badge(role)])
    });
    html! {
        (table(
            ["Role|name", "Share", "Fair|n", "Status"], rows, "No role has tasks or demand.",
        ))
        @if more > 0 {
            p.footnote { a href="/ui/roles" { (count(more, "more role")) } " not shown." }
        }
        @if !busy.is_empty() { (charts::lines(&busy.iter().map(line).collect::<Vec<_>>(), now)) }
    }
}

fn health(masters: Option<&Masters>) -> Markup {
    let row = |master: &MasterView| {
        let tone = match master.state() {
            MasterState::Leader | MasterState::Follower => Tone::Good,
            MasterState::Learner | MasterState::Waiting => Tone::Busy,
            _ => Tone::Bad,
        };
        let problem =
            if master.problem.is_empty() { dash() } else { cell(sentence(&master.problem)) };
        let lag = master.lag.map_or_else(dash, |lag| cell(number(lag)));
        let cells = [
            cell(&master.address),
            tone.badge(variant(master.state())),
            lag,
            cell(&master.version),
            problem,
        ];
        (master.address.clone(), cells)
    };
    let columns = ["Address", "State", "Lag|n wide", "Version|wide", "Problem|text"];
    match masters {
        None => empty("Asking the masters…"),
        Some(Err(why)) => Tone::Bad.notice(sentence(why)),
        Some(Ok(masters)) => table(columns, masters.iter().map(row), "No master is listed."),
    }
}
