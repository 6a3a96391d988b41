//! One job: its instances, the progress of an update, and its runs.

use allot_model::{Resources, Time};
use allot_sdk::api::job_instance::State;
use allot_sdk::api::{JobInstance, JobKind, JobRun, JobUpdate, JobView};
use maud::{Markup, html};

use super::{PageResult, ROWS, jobs, run, runs, waiting};
use crate::html::components::{Tone, card, cell, fact, subject, table};
use crate::html::format::{ago, amounts, count, count_or_dash, dash, fraction, number, variant};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::PageContext;
use crate::source::{Depth, Source};

const DEMANDS: usize = 3;

pub async fn show(PageContext { source, name, params, .. }: PageContext) -> PageResult {
    let job = match source.scheduler()?.view(&None, name.clone()).await {
        Ok(job) => job,
        Err(why) => return Err(run::with_history_link(&source, &name, why.into()).await),
    };
    let earlier = earlier_runs(&source, &job).await;
    let has_archive = source.has_archive();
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
    let history = links::history_of(&job.name, &job.owner);
    let tasks = html! {
        a href=(links::filtered("tasks", &[("job", &job.name)])) { "All its tasks" }
        @if has_archive { " · " a href=(history) { "Its history" } }
    };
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
        @if !is_service {
            (card(
                "runs",
                "Runs",
                html! {
                    "the latest first"
                    @if has_archive { " · " a href={ (history) "#runs" } { "All ended runs" } }
                },
                runs::rows(&job.name, job.runs.iter().chain(&earlier), has_archive, now),
            ))
        }
    };
    Ok(Page::new(&job.name, body))
}

/// The latest runs that the scheduler has forgotten. There are none if the archive fails.
async fn earlier_runs(source: &Source, job: &JobView) -> Vec<JobRun> {
    let Some(oldest) = job.runs.last().filter(|it| it.number > 1) else { return Vec::new() };
    let Ok(past) = source.past_runs(&job.name, ROWS, "").await else { return Vec::new() };
    let own = past.runs.iter().filter(|it| it.owner == job.owner).filter_map(|it| it.run.as_ref());
    let earlier = own.filter(|it| it.started_unix_micros < oldest.started_unix_micros);
    // Where the numbers stop falling, the runs are those of a removed job of the same name.
    let mut number = oldest.number;
    earlier
        .take_while(|it| it.number < std::mem::replace(&mut number, it.number))
        .cloned()
        .collect()
}

fn facts(job: &JobView, now: Time) -> Markup {
    let resources =
        job.resources.clone().and_then(|it| Resources::try_from(it).ok()).unwrap_or_default();
    let done = if job.kind() == JobKind::Service { "Up" } else { "Succeeded" };
    html! {
        dl.facts {
            (fact("Kind", variant(job.kind())))
            (fact(done, format!("{} of {}", number(job.done), number(job.count))))
            // A job that has moved to the archive has no role, resources or revision.
            @if !job.role.is_empty() {
                (fact("Each needs", amounts(resources.amounts())))
                (fact("Role", links::role(&job.role)))
            }
            (fact("Framework", links::framework(&job.framework, &job.framework)))
            @if !job.owner.is_empty() { (fact("Owner", &job.owner)) }
            @if job.revision > 0 {
                (fact("Revision", html! {
                    (job.revision) ", changed "
                    (ago(Time::from_micros(job.changed_unix_micros), now))
                }))
            }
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
