//! One job: what to do next, its instances or indices, its runs, and its definition.

use allot_model::Time;
use allot_sdk::api::job_instance::State;
use allot_sdk::api::{JobInstance, JobKind, JobRun, JobState, JobUpdate, JobView};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::{PageResult, ROWS, definition, indices, jobs, run, runs, waiting};
use crate::html::components::{Tone, card, cell, commands, fact, subject, table};
use crate::html::format::{
    ago, amounts, clock, count, count_or_dash, dash, fraction, number, sentence, variant,
};
use crate::html::layout::Page;
use crate::html::links::RunAddress;
use crate::html::{charts, links};
use crate::request::{PageContext, PageError};
use crate::source::jobs::JobName;
use crate::source::rights::runnable;
use crate::source::{Depth, Source};

const DEMANDS: usize = 3;

/// A name that several owners have leads to a list of them, and a removed job to its history.
async fn find(PageContext { source, name, grant, .. }: &PageContext) -> Result<JobView, PageError> {
    let mut problem = match source.job(grant, JobName::parse(name)).await {
        Ok(job) => return Ok(job),
        Err(problem) => problem,
    };
    if problem.status == StatusCode::CONFLICT {
        let all = source.jobs().await?;
        problem.message = format!("several owners have a job named {name}");
        problem.link = Some(html! {
            @for job in all.iter().filter(|it| it.name == *name) {
                (links::job(JobName::of(job))) " " (jobs::badge(job.state())) br;
            }
        });
    }
    Err(run::or_history(source, JobName::parse(name), problem).await)
}

pub async fn show(context: PageContext) -> PageResult {
    let PageContext { source, params, grant, .. } = &context;
    let job = find(&context).await?;
    if let Some(revision) = params.number("revision")? {
        return definition::show(&context, &job, revision).await;
    }
    let name = JobName::of(&job);
    let title = name.to_string();
    let earlier = earlier_runs(source, &job).await;
    let has_archive = source.has_archive();
    let now = source.now().await?;
    let own = title.clone();
    let (_, waits) = source
        .waiting(
            move |framework, _, key| {
                JobName::of_demand(framework, key) == Some(JobName::parse(&own))
            },
            0,
            DEMANDS,
            Depth::Revocation,
        )
        .await?;
    let window = params.window(job.instances.len(), ROWS)?;
    let history = links::history_of(&job.name, &job.owner);
    let tasks = html! {
        a href=(links::filtered("tasks", &[("job", &title)])) { "Its tasks" }
        @if has_archive {
            " · " a href=(history) { "Its history" }
            " · " a href=(links::filtered("events", &[("job", &title)])) { "Its events" }
        }
    };
    let is_service = job.kind() == JobKind::Service;
    let latest = job.runs.first().map(|run| {
        indices::cards(&RunAddress::new(name, run.number, run.started_unix_micros), run, params)
    });
    let latest = latest.transpose()?;
    let all_runs: Vec<_> = job.runs.iter().chain(&earlier).map(|run| (name, run)).collect();
    let others = if job.after.is_empty() { Default::default() } else { source.jobs().await? };
    let awaited: Vec<_> = job.after.iter().map(|it| awaited(it, &job.owner, &others)).collect();
    let description = definition::cards(&context, &job, now).await;
    let instances = instances(&job.instances[window.rows.clone()], is_service);
    let is_pipeline = is_pipeline(&context, &job).await;
    let next = runnable(grant.as_deref(), &job.owner, allot_jobs::next_commands(&job, &title));
    let body = html! {
        (subject("Jobs", name, html! { (jobs::badge(job.state())) span.quiet { (job.summary) } }))
        #notices { (notices(&job)) }
        section.card #facts {
            (facts(&job, is_pipeline, &awaited, now))
            (commands(next))
        }
        @if let Some(update) = &job.update { (progress(&job, update)) }
        @for wait in &waits { (waiting::explained(wait)) }
        @if let Some(latest) = latest { (latest) }
        @if is_service || !job.instances.is_empty() {
            (card("instances", if is_service { "Instances" } else { "Running now" }, &tasks, instances))
            (params.pager(&window))
        }
        @if !is_service { (card("runs", "Runs", &tasks, runs::rows(&all_runs, now))) }
        (description)
    };
    Ok(Page::new(title, body))
}

/// The job that a name in `after` stands for: the owner's own, or else the first to have the name.
fn awaited<'a>(text: &'a str, owner: &str, all: &'a [JobView]) -> JobName<'a> {
    let named = || all.iter().filter(|it| it.name == text);
    let found = named().find(|it| it.owner == owner).or_else(|| named().find(|it| !it.shares_name));
    found.map_or(JobName::parse(text), JobName::of)
}

/// Until a job has a run, only its definition tells.
async fn is_pipeline(PageContext { source, grant, .. }: &PageContext, job: &JobView) -> bool {
    if !job.runs.is_empty() || job.kind() == JobKind::Service {
        return jobs::has_steps(job);
    }
    let definition = source.definition(grant, JobName::of(job), None).await;
    definition.is_ok_and(|it| it.toml.lines().any(|line| line.starts_with("[steps.")))
}

/// The text, with a link to the first of the job's tasks that it names.
fn with_task_link(text: &str, job: &str) -> Markup {
    let found = ["Task", "task"].iter().filter_map(|it| text.find(&format!("{it} {job}."))).min();
    let Some(at) = found else { return html! { (text) } };
    let (before, rest) = text.split_at(at + "task ".len());
    let id = rest.split([' ', ':', ',']).next().unwrap_or(rest).trim_end_matches('.');
    html! { (before) (links::task(id, id)) (rest[id.len()..]) }
}

fn notices(job: &JobView) -> Markup {
    let notice = |tone: Tone, lead: &str, text: &str| {
        tone.notice(html! { b { (lead) } " " bdi { (with_task_link(&sentence(text), &job.name)) } })
    };
    let is_rolling_back = job.state() == JobState::RollingBack && job.update.is_none();
    html! {
        @if job.rolled_back_revision > 0 {
            @let verb = if is_rolling_back { "is being" } else { "was" };
            @let lead = format!(
                "Revision {} {verb} rolled back to revision {}.",
                job.rolled_back_revision,
                job.revision,
            );
            (notice(
                if is_rolling_back { Tone::Warn } else { Tone::Idle },
                &lead,
                &format!("the reason: {}", job.rolled_back_because),
            ))
        }
        @if !job.last_failure.is_empty() {
            @let tone = if allot_jobs::is_in_trouble(job) { Tone::Bad } else { Tone::Idle };
            (notice(tone, "Latest failure.", &job.last_failure))
        }
        @if !job.notification_error.is_empty() {
            (notice(Tone::Warn, "A notification has failed.", &job.notification_error))
        }
    }
}

/// The latest runs that the scheduler has forgotten. There are none if the archive fails.
async fn earlier_runs(source: &Source, job: &JobView) -> Vec<JobRun> {
    let Some(oldest) = job.runs.last().filter(|it| it.number > 1) else { return Vec::new() };
    let Ok(past) = source.past_runs(&allot_jobs::qualified_name(job), ROWS, "").await else {
        return Vec::new();
    };
    let own = past.runs.iter().filter(|it| it.owner == job.owner).filter_map(|it| it.run.as_ref());
    let earlier = own.filter(|it| it.started_unix_micros < oldest.started_unix_micros);
    // Where the numbers stop falling, the runs are those of a removed job of the same name.
    let mut number = oldest.number;
    earlier
        .take_while(|it| it.number < std::mem::replace(&mut number, it.number))
        .cloned()
        .collect()
}

fn facts(job: &JobView, is_pipeline: bool, awaited: &[JobName<'_>], now: Time) -> Markup {
    let done = if job.kind() == JobKind::Service { "Up" } else { "Succeeded" };
    html! {
        dl.facts {
            (fact("Kind", variant(job.kind())))
            (fact(done, format!("{} of {}", number(job.done), number(job.count))))
            // A job that has moved to the archive has no role, resources or revision.
            @if !job.role.is_empty() {
                @if !is_pipeline { (fact("Each needs", amounts(&jobs::needs(job)))) }
                (fact("Role", links::role(&job.role)))
            }
            (fact("Framework", links::framework(&job.framework)))
            @if !job.owner.is_empty() { (fact("Owner", &job.owner)) }
            @if job.revision > 0 {
                (fact("Revision", job.revision))
                (fact("Job last changed", ago(Time::from_micros(job.changed_unix_micros), now)))
            }
            @if !job.schedule.is_empty() { (fact("Schedule", html! { code { (job.schedule) } })) }
            @if let Some(next) = job.next_run_unix_micros {
                @let next = Time::from_micros(next);
                (fact("Next run", html! { (clock(next, now)) br; (ago(next, now)) }))
            }
            @if job.skipped_runs > 0 { (fact("Skipped runs", number(job.skipped_runs))) }
            @if !job.after.is_empty() {
                (fact("Starts after", html! {
                    @for it in awaited { (links::job(*it)) " " }
                }))
            }
            @if job.waiting > 0 { (fact("Waiting", count(job.waiting, "task"))) }
            @if job.pending_notifications > 0 {
                (fact("Notifications to deliver", job.pending_notifications))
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
    let aside = format!("from revision {} to {}", update.from_revision, job.revision);
    let change = job.revisions.iter().find(|it| it.number == job.revision);
    let aside = change.map_or(aside.clone(), |it| format!("{aside}: {}", it.summary));
    let title = if job.state() == JobState::RollingBack { "Rollback" } else { "Update" };
    card("update", title, aside, body)
}

fn instances(instances: &[JobInstance], is_service: bool) -> Markup {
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
            cell(&it.step),
            cell(it.index),
            state,
            if is_placed { links::task(&it.task_id, &it.task_id) } else { dash() },
            if is_placed { links::agent(&it.hostname, &it.hostname) } else { dash() },
            if ports.is_empty() { dash() } else { cell(ports.join(", ")) },
            count_or_dash(it.failures.into()),
        ];
        (format!("{} {} {}", it.step, it.index, it.task_id), cells)
    });
    let has_steps = instances.iter().any(|it| !it.step.is_empty());
    let has_ports = is_service || instances.iter().any(|it| !it.ports.is_empty());
    let columns = [
        if has_steps { "Step|tight" } else { "" },
        "Index|n tight",
        "State",
        "Task|name",
        "Agent|name wide",
        if has_ports { "Ports|wide" } else { "" },
        "Failures|n wide",
    ];
    table(columns, rows, "None is running.")
}
