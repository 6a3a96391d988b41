//! What the overview shows first: jobs in trouble, and agents that take no tasks.

use std::cmp::Reverse;
use std::time::Duration;

use allot_core::views::{AgentState, ClusterStatus};
use allot_model::{Refusal, Time};
use allot_sdk::api::{ClusterEvent, EventFilter, JobView};
use maud::{Markup, html};

use super::{agents, jobs};
use crate::html::components::{Tone, card, cell, table};
use crate::html::format::{ago, count, dash, span};
use crate::html::links;
use crate::source::Source;
use crate::source::jobs::JobName;

/// The rows of each card.
const ROWS: usize = 5;
/// A scheduler that is still loading its jobs must not hold the overview up.
const JOBS_TIMEOUT: Duration = Duration::from_secs(1);
/// The master forgets a lost agent. The overview shows it for this long, among this many losses.
const LOST_SHOWN_FOR: Duration = Duration::from_secs(24 * 3600);
const LOSSES: usize = 100;

pub async fn jobs(source: &Source) -> Markup {
    let Ok(Ok(all)) = tokio::time::timeout(JOBS_TIMEOUT, source.jobs()).await else {
        return html! {};
    };
    let mut found: Vec<&JobView> = all.iter().filter(|it| allot_jobs::is_in_trouble(it)).collect();
    found.sort_by_key(|it| Reverse(jobs::last_active(it)));
    let rows = found.iter().take(ROWS).map(|it| {
        let name = JobName::of(it);
        (name, [links::job(name), jobs::badge(it.state()), jobs::summary(it)])
    });
    let all = html! { a href="/ui/jobs?state=troubled" { (count(found.len(), "job")) } };
    html! {
        @if !found.is_empty() {
            (card("troubled", "Jobs in trouble", all, table(["Job|name", "State", "Why|text"], rows, "")))
        }
    }
}

/// The latest losses of agents, each hostname once.
async fn losses(source: &Source, now: Time) -> Result<Vec<ClusterEvent>, Refusal> {
    let filter = EventFilter { kinds: vec!["agent".into()], ..Default::default() };
    let is_loss = |it: &ClusterEvent| it.what == "lost";
    let archived = source.archived_events("losses".into(), filter, String::new(), LOSSES, is_loss);
    let all = match archived.await {
        Ok(found) => found.events.clone(),
        Err(_) => source.events(LOSSES, |_, it| it.subject == "agent" && it.what == "lost").await?,
    };
    let mut latest: Vec<ClusterEvent> = Vec::new();
    for event in all {
        let is_recent = now.since(Time::from_micros(event.time_unix_micros)) < LOST_SHOWN_FOR;
        if is_recent && latest.iter().all(|it| it.hostname != event.hostname) {
            latest.push(event);
        }
    }
    Ok(latest)
}

pub async fn agents(source: &Source, status: &ClusterStatus, now: Time) -> Result<Markup, Refusal> {
    let mut lost = losses(source, now).await?;
    // Listing every agent is costly in a large cluster.
    let all_are_open = status.agents == status.connected_agents
        && status.set_aside_agents == 0
        && status.capacity.closed.is_empty();
    if all_are_open && lost.is_empty() {
        return Ok(html! {});
    }
    let all = source.agents().await?;
    lost.retain(|event| all.iter().all(|it| it.info.hostname.as_str() != event.hostname));
    let mut closed: Vec<_> = all.iter().filter(|it| agents::mark(it, now).is_some()).collect();
    closed.sort_by_key(|it| it.state == AgentState::Connected);
    let total = lost.len() + closed.len();
    let lost_rows = lost.iter().take(ROWS).map(|it| {
        let events = links::filtered("events", &[("agent", &it.hostname)]);
        let when = html! { "given up " (ago(Time::from_micros(it.time_unix_micros), now)) };
        let name = html! { a href=(events) { (it.hostname) } };
        (it.hostname.as_str(), [name, Tone::Bad.badge("lost"), when])
    });
    let closed_rows = closed.iter().take(ROWS).map(|it| {
        let reason = it.maintenance.as_ref().map(|it| &it.reason).filter(|it| !it.is_empty());
        let why = match it.condition.set_aside.as_ref().or(reason) {
            _ if it.state != AgentState::Connected => {
                cell(format!("silent for {}", span(it.silent_for)))
            }
            Some(why) => html! { bdi { (why) } },
            None => dash(),
        };
        let name = links::agent(&it.info.id, &it.info.hostname);
        (it.info.hostname.as_str(), [name, agents::state_badges(it, now), why])
    });
    let aside = html! {
        (count(total, "agent")) " · " a href="/ui/agents?state=closed" { "closed" }
        " · " a href="/ui/agents?state=away" { "away" }
    };
    let rows = table(["Agent|name", "State", "Why|text"], lost_rows.chain(closed_rows), "");
    Ok(html! { @if total > 0 { (card("closed", "Agents that take no tasks", aside, rows)) } })
}
