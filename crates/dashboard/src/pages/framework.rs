//! One framework: what it holds, what it waits for, and what became of its offers.

use allot_core::Core;
use allot_core::views::{FrameworkDetails, FrameworkView};
use allot_model::{RoleName, Time};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::{PageResult, events, frameworks, run, waiting};
use crate::html::components::{card, cell, fact, subject, table};
use crate::html::format::{ago, amounts, count, number, sentence, span};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::{PageContext, PageError};
use crate::source::jobs::JobName;
use crate::source::{Depth, Source};

const DEMANDS: usize = 5;
const EVENTS: usize = 5;

/// The framework with exactly this id or name. One that has ended leads to its history.
async fn find(source: &Source, name: &str) -> Result<(FrameworkDetails, Time), PageError> {
    let text = name.to_string();
    let look = move |core: &Core, now| Ok((core.framework_details(now, &text).ok(), now));
    let (details, now) = source.leader.read(look).await?;
    let is_exact = |it: &FrameworkView| it.id.as_str() == name || it.info.name.as_str() == name;
    if let Some(details) = details.filter(|it| is_exact(&it.view)) {
        return Ok((details, now));
    }
    // The archive knows frameworks only by name.
    let tasks = source.tasks().await?;
    let task = tasks.iter().map(|it| &it.record).find(|it| it.framework.as_str() == name);
    let owner = task.and_then(|it| it.principal.as_ref()).map_or("", |it| it.as_str());
    let ended = JobName { owner, name: task.map_or(name, |it| it.framework_name.as_str()) };
    let why = format!("no framework has the id or name {name:?}");
    Err(run::or_history(source, ended, PageError::new(StatusCode::NOT_FOUND, why)).await)
}

pub async fn show(PageContext { source, name, .. }: PageContext) -> PageResult {
    let (details, now) = find(&source, &name).await?;
    let view = &details.view;
    let name = &details.view.info.name;
    let own = name.clone();
    let (demands, waits) =
        source.waiting(move |it, _, _| *it == own, 0, DEMANDS, Depth::Revocation).await?;
    let open_offers = source.open_offers(&view.id).await?;
    let latest = |subject: &'static str| {
        let own = Some(name.clone());
        source.events(EVENTS, move |_, it| {
            it.subject == subject && (it.framework == own || it.claimant == own)
        })
    };
    let rescinds = latest("rescind").await?;
    let revocations = latest("revocation").await?;
    let rescinds = rescinds
        .iter()
        .map(|it| (&it.id, [ago(Time::from_micros(it.time_unix_micros), now), cell(&it.message)]));
    let filter = ("framework", name.as_str());
    let all =
        |kind| html! { a href=(links::filtered("events", &[filter, ("kind", kind)])) { "All" } };
    let body = html! {
        (subject("Frameworks", name, frameworks::badge(view)))
        section.card #facts { (facts(&details)) }
        @if let Some(it) = &*open_offers {
            (card("open", "Open offers", "", html! {
                p { (sentence(&it.summary)) }
                p.footnote {
                    "Nothing is earmarked or revoked for open offers. That needs declared demand."
                }
            }))
        }
        @for wait in &waits { (waiting::explained(wait)) }
        @if demands > waits.len() {
            p.more #more {
                a href=(links::filtered("waiting", &[filter])) {
                    "All " (count(demands, "demand")) " that wait"
                }
            }
        }
        (card("offers", "Offers", offers_note(view, details.offers.len()), offers(&details)))
        .columns #answers {
            (card(
                "refusals",
                "Filters",
                if details.has_more_filters { "the first fifty" } else { "" },
                filters(&details),
            ))
            (card(
                "rescinds",
                "Rescinds",
                all("rescind"),
                table(
                    ["When|tight", "What|text"], rescinds, "No recent rescinds.",
                ),
            ))
        }
        @if !revocations.is_empty() {
            (card(
                "revocations",
                "Revocations",
                all("revocation"),
                events::rows(&revocations, now, ""),
            ))
        }
    };
    Ok(Page::new(name, body))
}

fn facts(FrameworkDetails { view, principal, .. }: &FrameworkDetails) -> Markup {
    let tasks = links::filtered("tasks", &[("framework", view.info.name.as_str())]);
    let roles = |roles: &[RoleName]| {
        html! {
            @for (index, role) in roles.iter().enumerate() {
                @if index > 0 { ", " } (links::role(role))
            }
        }
    };
    html! {
        dl.facts {
            (fact("Share", charts::meter(view.share, None)))
            (fact("Used", amounts(&view.used)))
            (fact("Offered (not counted in its share)", amounts(&view.offered)))
            @if !view.overhead.is_empty() { (fact("Overhead", amounts(&view.overhead))) }
            @if !view.earmarked.is_empty() { (fact("Earmarked", amounts(&view.earmarked))) }
            (fact(
                "Tasks",
                html! {
                    a href=(tasks) {
                        (number(view.live_tasks)) " live"
                    } ", " (number(view.waiting_tasks)) " waiting"
                },
            ))
            (fact("Roles", roles(&view.info.roles)))
            @if !view.open_roles.is_empty() {
                (fact("Takes open offers in", roles(&view.open_roles)))
            }
            @if let Some(principal) = principal { (fact("Owner", principal.as_str())) }
            (fact("Failover timeout", span(view.info.failover_timeout)))
            (fact("API", if view.info.gateway.is_some() { "Mesos" } else { "Allot" }))
            (fact("Id", html! { code { (view.id) } }))
        }
    }
}

fn offers_note(view: &FrameworkView, shown: usize) -> Markup {
    html! {
        @if view.offers > shown as u64 { "the oldest " (shown) " of " (number(view.offers)) " · " }
        "each is exclusive for " (view.hold.as_millis()) "\u{a0}ms"
    }
}

fn offers(details: &FrameworkDetails) -> Markup {
    let rows = details.offers.iter().map(|it| {
        let offer = &it.offer;
        let tasks: u64 = offer.slots.iter().map(|slot| slot.1).sum();
        let purpose = if tasks == 0 { "open".into() } else { count(tasks, "task") };
        let cells = [
            links::agent(&offer.agent, &offer.hostname),
            amounts(offer.resources.amounts()),
            links::role(&offer.role),
            cell(purpose),
            cell(span(it.age)),
            cell(span(offer.expires_in)),
        ];
        (offer.id, cells)
    });
    let columns =
        ["Agent|name", "Resources", "Role|wide", "For|wide", "Age|n", "Expires in|n wide"];
    html! {
        (table(columns, rows, "It holds no offers."))
        @if details.penalised_on > 0 {
            p.footnote {
                "It is served last on " (count(details.penalised_on, "agent"))
                ", because it did not use its offers there."
            }
        }
    }
}

fn filters(details: &FrameworkDetails) -> Markup {
    let rows = details.filters.iter().map(|it| {
        let cells = [
            links::agent(&it.agent, &it.hostname),
            amounts(it.refused.amounts()),
            cell(span(it.ends_in)),
        ];
        (format!("{} {} {}", it.agent, it.role, it.refused), cells)
    });
    table(["Agent|name", "Refused up to", "Ends in|n"], rows, "It has no active filters.")
}
