//! One job: its instances, the progress of an update, and its runs.

use allot_model::{Resources, Time, display};
use allot_sdk::api::job_instance::State;
use allot_sdk::api::{IndexRange, JobInstance, JobKind, JobUpdate, JobView};
use maud::{Markup, html};

use super::{PageResult, ROWS, jobs, waiting};
use crate::html::components::{Tone, card, cell, fact, subject, table};
use crate::html::format::{
    ago, amounts, count, count_or_dash, dash, fraction, number, span, variant,
};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::PageContext;
use crate::source::Depth;

const DEMANDS: usize = 3;
const RANGES: usize = 20;

pub async fn show(PageContext { source, name, params, .. }: PageContext) -> PageResult {
    let job = source.scheduler()?.view(&None, name).await?;
    let now = source.now().await?;
    let own = job.name.clone();
    let (_, waits) = source
        .waiting(
            move |name, _, key| links::job_of_demand(name.as_str(), key.as_str()) == Some(&own),
            0,
            DEMANDS,
            Depth::Revocation,
        )
        .await?;
    let window = params.window(job.instances.len(), ROWS)?;
    let tasks =
        html! { a href=(links::filtered("tasks", &[("job", &job.name)])) { "All its tasks" } };
    let is_service = job.kind() == JobKind::Service;
    let body = html! {
        (subject(
            "Jobs", &job.name, html! { (jobs::badge(job.state())) span.quiet { (job.summary) } },
        ))
        #notices {
            @if job.rolled_back_revision > 0 {
                (Tone::Warn.notice(html! {
                    b {
                        "Revision " (job.rolled_back_revision) " was rolled back. "
                    } bdi { (job.rolled_back_because) }
                }))
            }
            @if !job.last_failure.is_empty() {
                (Tone::Idle.notice(html! { b { "Latest failure. " } bdi { (job.last_failure) } }))
            }
        }
        section.card #facts { (facts(&job, now)) }
        @if let Some(update) = &job.update { (progress(&job, update)) }
        @for wait in &waits { (waiting::explained(wait)) }
        (card(
            "instances",
            if is_service { "Instances" } else { "Running indices" },
            tasks,
            instances(&job.instances[window.rows.clone()]),
        ))
        (params.pager(&window))
        @if !is_service { (card("runs", "Runs", "the latest first", runs(&job, now))) }
    };
    Ok(Page::new(&job.name, body))
}

fn facts(job: &JobView, now: Time) -> Markup {
    let resources =
        job.resources.clone().and_then(|it| Resources::try_from(it).ok()).unwrap_or_default();
    let done = if job.kind() == JobKind::Service { "Up" } else { "Succeeded" };
    html! {
        dl.facts {
            (fact("Kind", variant(job.kind())))
            (fact(done, format!("{} of {}", number(job.done), number(job.count))))
            (fact("Each needs", amounts(resources.amounts())))
            (fact("Role", links::role(&job.role)))
            (fact("Framework", links::framework(&job.framework, &job.framework)))
            @if !job.owner.is_empty() { (fact("Owner", &job.owner)) }
            (fact(
                "Revision",
                html! {
                    (job.revision) ", changed "
                    (ago(Time::from_micros(job.changed_unix_micros), now))
                },
            ))
            @if !job.schedule.is_empty() { (fact("Schedule", html! { code { (job.schedule) } })) }
            @if let Some(next) = job.next_run_unix_micros {
                (fact("Next run", ago(Time::from_micros(next), now)))
            }
            @if job.skipped_runs > 0 { (fact("Skipped runs", number(job.skipped_runs))) }
            @if !job.after.is_empty() {
                (fact("Starts after", html! { @for it in &job.after { (links::job(it)) " " } }))
            }
        }
    }
}

fn progress(job: &JobView, update: &JobUpdate) -> Markup {
    let body = html! {
        .progress { (charts::meter(fraction(update.updated, job.count), None)) }
        p.footnote {
            (number(update.updated)) " of " (count(job.count, "instance"))
            " up on revision " (job.revision)
            ", with " (count(update.failures, "failure")) " so far."
        }
    };
    card(
        "update",
        "Update",
        format!("from revision {} to {}", update.from_revision, job.revision),
        body,
    )
}

fn instances(instances: &[JobInstance]) -> Markup {
    let rows = instances.iter().map(|it| {
        let tone = match it.state() {
            State::Running => Tone::Good,
            State::BackingOff | State::Unhealthy | State::Unreachable => Tone::Warn,
            _ => Tone::Busy,
        };
        let state = html! {
            (tone.badge(variant(it.state())))
            @if it.outdated { span.tag { "outdated" } }
            @if it.moving { span.tag { "moving" } }
        };
        let is_placed = !it.hostname.is_empty();
        let ports: Vec<_> = it.ports.iter().map(u32::to_string).collect();
        let cells = [
            cell(it.index),
            state,
            if is_placed { links::task(&it.task_id, &it.task_id) } else { dash() },
            if is_placed { links::agent(&it.hostname, &it.hostname) } else { dash() },
            if ports.is_empty() { dash() } else { cell(ports.join(", ")) },
            count_or_dash(it.failures.into()),
        ];
        (format!("{} {}", it.index, it.task_id), cells)
    });
    table(
        ["Index|n tight", "State", "Task|name", "Agent|name wide", "Ports|wide", "Failures|n wide"],
        rows,
        "None is running.",
    )
}

fn indices(ranges: &[IndexRange]) -> String {
    let text = |it: &IndexRange| display::range(it.first, it.last).replace('-', "–");
    let shown =
        ranges.iter().take(RANGES).map(text).chain((ranges.len() > RANGES).then(|| "…".into()));
    shown.collect::<Vec<_>>().join(", ")
}

fn runs(job: &JobView, now: Time) -> Markup {
    let rows = job.runs.iter().map(|it| {
        let started = Time::from_micros(it.started_unix_micros);
        let ended = it.ended_unix_micros.map_or(now, Time::from_micros);
        let failed = html! {
            (count_or_dash(it.failed_count))
            @if !it.failed.is_empty() { span.quiet { " (index " (indices(&it.failed)) ")" } }
        };
        let revisions = html! {
            @for under in &it.revisions {
                div {
                    (under.revision)
                    @if !under.indices.is_empty() {
                        span.quiet { " (index " (indices(&under.indices)) ")" }
                    }
                }
            }
        };
        let cells = [
            cell(it.number),
            jobs::badge(it.state()),
            charts::meter(fraction(it.succeeded_count, it.count), None),
            failed,
            revisions,
            ago(started, now),
            cell(span(ended.since(started))),
        ];
        (it.number, cells)
    });
    table(
        [
            "Run|n tight",
            "State",
            "Succeeded",
            "Failed",
            "Revision",
            "Started|n wide",
            "Took|n wide",
        ],
        rows,
        "It has not run yet.",
    )
}
