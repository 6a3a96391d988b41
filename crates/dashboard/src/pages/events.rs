//! The event log, newest first. A revocation shows its reason and the framework that it is for.

use allot_core::views::ClusterEvent;
use allot_model::Time;
use maud::{Markup, html};

use super::{PageResult, ROWS};
use crate::html::components::{Tone, heading, table};
use crate::html::format::{clock, spaced};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::PageContext;

const KINDS: [(&str, &str); 9] = [
    ("all", "all"),
    ("notable", "all but routine"),
    ("revocation", "revocations"),
    ("task", "tasks"),
    ("agent", "agents"),
    ("framework", "frameworks"),
    ("rescind", "rescinds"),
    ("master", "masters"),
    ("admin", "commands"),
];

fn is_routine(event: &ClusterEvent) -> bool {
    matches!(
        (event.subject, &*event.what),
        ("task", "staging" | "running" | "finished") | ("rescind", _)
    )
}

pub async fn list(PageContext { source, params, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let kind = params.choice("kind", "Show", &KINDS)?;
    let wanted = kind.value.to_string();
    let before = params.ordinal("before")?;
    let [framework, agent] = ["framework", "agent"].map(|it| params.owned(it));
    let keep = move |number, it: &ClusterEvent| {
        let parties = || it.framework.iter().chain(&it.claimant).map(|name| name.as_str());
        before.is_none_or(|before| number < before as u64)
            && (wanted == "all" || wanted == it.subject || (wanted == "notable" && !is_routine(it)))
            && framework.as_ref().is_none_or(|name| parties().any(|party| party == name))
            && agent
                .as_ref()
                .is_none_or(|name| it.hostname.as_ref().is_some_and(|own| own.as_str() == name))
            && search.finds(|| [&*it.message, &it.what].into_iter())
    };
    let mut events = source.events(ROWS + 1, keep).await?;
    let now = source.now().await?;
    let older = (events.len() > ROWS).then(|| events[ROWS - 1].0);
    events.truncate(ROWS);
    let body = html! {
        (heading("Events", "The last 10,000 since this master began to lead, the latest first"))
        (params.form("Search messages", &[&kind], &["framework", "agent"]))
        section.card #table { (rows(&events, now, "No event matches.")) }
        @if before.is_some() || older.is_some() {
            nav.pager #pager aria-label="Pages" {
                a href=[before.map(|_| params.with("before", ""))] { "Latest" }
                a href=[older.map(|it| params.with("before", &it.to_string()))] rel="next" {
                    "Older"
                }
            }
        }
    };
    Ok(Page::new("Events", body))
}

fn tone(event: &ClusterEvent) -> Tone {
    match (event.subject, &*event.what) {
        (_, "failed" | "lost" | "gone") => Tone::Bad,
        (_, "revoked" | "signalled" | "noticed" | "unreachable" | "disconnected" | "set_aside") => {
            Tone::Warn
        }
        (_, "running" | "connected") => Tone::Good,
        (_, "finished") => Tone::Done,
        ("admin" | "master", _) => Tone::Busy,
        _ => Tone::Idle,
    }
}

pub fn rows(events: &[(u64, ClusterEvent)], now: Time, none: &str) -> Markup {
    let rows = events.iter().map(|(number, it)| {
        let task =
            it.task.as_ref().and_then(|id| Some((id, it.message.split_once(&format!(" {id} "))?)));
        let message = html! {
            bdi {
                @if let Some((id, (before, after))) = task {
                    (before) " " (links::task(id, id)) " " (after)
                }
                @else { (it.message) }
            }
            @if let Some(reason) = it.reason.filter(|it| it.is_revocation()) {
                " " span.tag { "reason: " (spaced(reason)) }
            }
            @if let (Some(name), Some(_)) = (&it.claimant, it.reason) {
                " " span.tag { "for " (links::framework(name, name)) }
            }
            @if let Some(principal) = &it.principal { " " span.tag { "by " (principal) } }
        };
        let kind = html! { span.quiet { (it.subject) } };
        (number, [clock(it.time, now), kind, tone(it).badge(spaced(&it.what)), message])
    });
    table(["UTC|tight", "Kind|tight wide", "What|tight", "Message|text"], rows, none)
}
