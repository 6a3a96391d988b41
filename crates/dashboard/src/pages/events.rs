//! The event log, newest first. A revocation shows its reason and the framework that it is for.

use std::sync::Arc;

use allot_core::views::ClusterEvent as RecentEvent;
use allot_model::Time;
use allot_sdk::api::{ClusterEvent, EventFilter, Reason};
use maud::{Markup, html};

use super::{PageResult, ROWS};
use crate::html::components::{Tone, heading, table};
use crate::html::format::{clock, number, spaced, variant};
use crate::html::layout::Page;
use crate::html::links;
use crate::html::listing::Params;
use crate::request::{PageContext, PageError};
use crate::source::Source;
use crate::source::events::{Events, SEARCHED_EVENTS};
use crate::source::jobs::JobName;

const KINDS: [(&str, &str); 10] = [
    ("all", "all"),
    ("notable", "all but routine"),
    ("revocation", "revocations"),
    ("task", "tasks"),
    ("job", "jobs"),
    ("agent", "agents"),
    ("framework", "frameworks"),
    ("rescind", "rescinds"),
    ("master", "masters"),
    ("admin", "commands"),
];

fn is_routine(kind: &str, what: &str) -> bool {
    matches!((kind, what), ("task", "staging" | "running" | "finished") | ("rescind", _))
}

pub async fn list(PageContext { source, params, .. }: PageContext) -> PageResult {
    let kind = params.choice("kind", "Show", &KINDS)?;
    let (found, summary) = if source.has_archive() {
        (archived(&source, &params, kind.value).await?, "The latest first")
    } else {
        let summary = "The last 10,000 since this master began to lead, the latest first";
        (recent(&source, &params, kind.value).await?, summary)
    };
    let now = source.now().await?;
    let body = html! {
        (heading("Events", summary))
        (params.form("Search messages", &[&kind], &["framework", "agent", "job"]))
        section.card #table {
            (rows(&found.events, now, "No event matches."))
            @if found.older.is_some() && found.events.len() < ROWS {
                p.footnote {
                    "A page searches " (number(SEARCHED_EVENTS)) " events. "
                    "Older ones may match too."
                }
            }
        }
        (params.cursor_pager("before", found.older.as_deref()))
    };
    Ok(Page::new("Events", body))
}

async fn archived(source: &Source, params: &Params, kind: &str) -> Result<Arc<Events>, PageError> {
    let search = params.search()?;
    let [framework_name, hostname, job, before] =
        ["framework", "agent", "job", "before"].map(|it| params.owned(it).unwrap_or_default());
    let kinds = if matches!(kind, "all" | "notable") { Vec::new() } else { vec![kind.into()] };
    let job = JobName::parse(&job);
    let framework_name = if framework_name.is_empty() { job.framework() } else { framework_name };
    let job = job.name.into();
    let filter = EventFilter { kinds, framework_name, hostname, job, ..Default::default() };
    let hides_routine = kind == "notable";
    let keep = move |it: &ClusterEvent| {
        !(hides_routine && is_routine(&it.kind, &it.what))
            && search.finds(|| [&*it.message, &it.what].into_iter())
    };
    source.archived_events(params.with("before", &before), filter, before, ROWS, keep).await
}

/// From the core's log, which has no events of jobs.
async fn recent(source: &Source, params: &Params, kind: &str) -> Result<Arc<Events>, PageError> {
    let search = params.search()?;
    let kind = kind.to_string();
    let before = params.ordinal("before")?;
    let [framework, agent, job] = ["framework", "agent", "job"].map(|it| params.owned(it));
    let keep = move |number, it: &RecentEvent| {
        let parties = || it.framework.iter().chain(&it.claimant).map(|name| name.as_str());
        let is_notable = !is_routine(it.subject, &it.what);
        before.is_none_or(|before| number < before as u64)
            && job.is_none()
            && (kind == "all" || kind == it.subject || (kind == "notable" && is_notable))
            && framework.as_ref().is_none_or(|name| parties().any(|party| party == name))
            && agent
                .as_ref()
                .is_none_or(|name| it.hostname.as_ref().is_some_and(|own| own.as_str() == name))
            && search.finds(|| [&*it.message, &it.what].into_iter())
    };
    let mut events = source.events(ROWS + 1, keep).await?;
    let older = (events.len() > ROWS).then(|| events[ROWS - 1].id.clone());
    events.truncate(ROWS);
    Ok(Arc::new(Events { events, older }))
}

fn tone(event: &ClusterEvent) -> Tone {
    match (&*event.kind, &*event.what) {
        (_, "failed" | "lost" | "gone" | "run_failed" | "notification_failed") => Tone::Bad,
        (_, "revoked" | "signalled" | "noticed" | "unreachable" | "disconnected" | "set_aside") => {
            Tone::Warn
        }
        (_, "run_skipped" | "update_rolled_back") => Tone::Warn,
        (_, "running" | "connected" | "run_started") => Tone::Good,
        (_, "finished" | "run_succeeded" | "update_ended") => Tone::Done,
        ("admin" | "master", _) | (_, "update_began") => Tone::Busy,
        _ => Tone::Idle,
    }
}

/// The message, with a link on the task or job that it is about.
fn message(ClusterEvent { message, task_id, job, framework_name, .. }: &ClusterEvent) -> Markup {
    let (lead, name, link) = if job.is_empty() {
        (" ", task_id, links::task(task_id, task_id))
    } else {
        ("job ", job, links::job(JobName::in_framework(framework_name, job)))
    };
    match message.split_once(&format!("{lead}{name} ")).filter(|_| !name.is_empty()) {
        Some((before, after)) => html! { (before) (lead) (link) " " (after) },
        None => html! { (message) },
    }
}

pub fn rows(events: &[ClusterEvent], now: Time, none: &str) -> Markup {
    use Reason::{Drained, FairShare, Guarantee, Priority, Unspecified};
    let rows = events.iter().map(|it| {
        let message = html! {
            bdi { (message(it)) }
            @if matches!(it.reason(), Guarantee | FairShare | Priority | Drained) {
                " " span.tag { "reason: " (variant(it.reason())) }
            }
            @if !it.claimant.is_empty() && it.reason() != Unspecified {
                " " span.tag { "for " (links::framework(&it.claimant)) }
            }
            @if !it.principal.is_empty() { " " span.tag { "by " (it.principal) } }
        };
        let time = clock(Time::from_micros(it.time_unix_micros), now);
        let kind = html! { span.quiet { (it.kind) } };
        (&it.id, [time, kind, tone(it).badge(spaced(&it.what)), message])
    });
    table(["When|tight", "Kind|tight wide", "What|tight", "Message|text"], rows, none)
}
