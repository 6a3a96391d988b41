//! What became of one run of a job, or of everything under one job's or framework's name.
//!
//! The job or framework need not exist any more. The page does not refresh itself.

use std::time::Duration;

use allot_model::{Principal, Time, units};
use allot_sdk::api::{HistoryFilter, HistorySummary, JobRun};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::{PageResult, ROWS, history, jobs, runs};
use crate::html::components::{card, empty, fact, subject};
use crate::html::format::{clock, count, fraction, number, percent, size, span};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::{PageContext, PageError};
use crate::source::Source;

/// The archive keeps this many ranges of a run's failed indices.
const FAILED_RANGES: usize = 1000;
/// The archive sums up this many tasks.
const SUMMED_TASKS: u64 = 100_000;

struct Run {
    owner: String,
    view: JobRun,
}

pub async fn show(PageContext { source, name, params, .. }: PageContext) -> PageResult {
    let (state, states) = history::states(&params)?;
    let principal = params.checked::<Principal>("principal")?;
    let mut filter = HistoryFilter { job: name.clone(), principal, ..Default::default() };
    let started = params.ordinal("started")?.map(|it| it as u64);
    let mut run = None;
    if let Some(number) = params.ordinal("run")? {
        let found = find_run(&source, &name, number as u64, started).await?;
        // The times leave out the tasks of other jobs that have had this name.
        filter.since_unix_micros = Some(found.view.started_unix_micros);
        filter.until_unix_micros = found.view.ended_unix_micros.map(|it| it.saturating_add(1));
        filter.principal.clone_from(&found.owner);
        filter.run = Some(found.view.number);
        run = Some(found);
    }
    let summary = source.summary(filter.clone()).await?;
    let runs_before = params.get("runs_before").unwrap_or_default();
    let past = match run {
        Some(_) => Default::default(),
        None => source.past_runs(&name, ROWS, runs_before).await?,
    };
    let before = params.get("before").unwrap_or_default();
    let ended =
        source.ended_tasks(HistoryFilter { states, ..filter.clone() }, ROWS, before).await?;
    if run.is_none() && summary.tasks == 0 && past.runs.is_empty() && ended.tasks.is_empty() {
        let why = format!("the archive has no ended task or run of a job or framework {name:?}");
        return Err(PageError::new(StatusCode::NOT_FOUND, why));
    }
    let now = source.now().await?;
    let own_runs = past.runs.iter();
    let own_runs =
        own_runs.filter(|it| filter.principal.is_empty() || it.owner == filter.principal);
    let title = run.as_ref().map_or(name.clone(), |it| format!("{name}, run {}", it.view.number));
    let badge = html! {
        @if let Some(run) = &run { (jobs::badge(run.view.state())) }
        @else if !filter.principal.is_empty() { span.quiet { "of " (filter.principal) } }
    };
    let other_tasks = html! {
        @if state.value == "all" { a href=(params.with("state", "failed")) { "Only the failed" } }
        @else { (state.value) " · " a href=(params.with("state", "")) { "All" } }
    };
    let body = html! {
        (subject("History", &title, badge))
        @if let Some(run) = &run { section.card #facts { (facts(&name, run, now)) } }
        (card("summary", "Summary", "of its ended tasks", summary_facts(&summary)))
        @if !past.runs.is_empty() {
            @let views = own_runs.filter_map(|it| it.run.as_ref());
            (card("runs", "Ended runs", "the latest first", runs::rows(&name, views, true, now)))
            @let older = Some(&*past.next_page_token).filter(|it| !it.is_empty());
            (params.cursor_pager("runs_before", older))
        }
        (card("tasks", "Ended tasks", other_tasks, history::rows(&ended.tasks, now)))
        (params.cursor_pager("before", ended.older.as_deref()))
    };
    Ok(Page::fixed(title, body))
}

/// A run that is still going comes from the scheduler. An ended one comes from the archive if it is
/// there, because the scheduler forgets the failed indices of earlier runs.
async fn find_run(
    source: &Source,
    name: &str,
    number: u64,
    started: Option<u64>,
) -> Result<Run, PageError> {
    let past = source.past_run(name.into(), number, started).await?;
    let past = past.and_then(|it| Some(Run { owner: it.owner, view: it.run? }));
    let job = match source.scheduler() {
        Ok(scheduler) => scheduler.view(&None, name.into()).await.ok(),
        Err(_) => None,
    };
    let current = job.filter(|it| it.name == name).and_then(|job| {
        let view = job.runs.into_iter().find(|it| it.number == number)?;
        let is_wanted = started.is_none_or(|started| view.started_unix_micros <= started);
        is_wanted.then_some(Run { owner: job.owner, view })
    });
    let is_going = current.as_ref().is_some_and(|it| it.view.ended_unix_micros.is_none());
    let found = if is_going { current } else { past.or(current) };
    found.ok_or_else(|| {
        let why = format!("the archive has no run {number} among the latest of a job {name:?}");
        PageError::new(StatusCode::NOT_FOUND, why)
    })
}

fn facts(job: &str, Run { owner, view }: &Run, now: Time) -> Markup {
    let started = Time::from_micros(view.started_unix_micros);
    let ended = view.ended_unix_micros.map(Time::from_micros);
    html! {
        dl.facts {
            (fact("Job", html! {
                (links::job(job)) " · " a href=(links::history_of(job, owner)) { "all its runs" }
            }))
            @if !owner.is_empty() { (fact("Owner", owner)) }
            (fact("Succeeded", html! {
                (number(view.succeeded_count)) " of " (number(view.count))
            }))
            (fact("Failed", number(view.failed_count)))
            (fact("Started (UTC)", clock(started, now)))
            @if let Some(ended) = ended {
                (fact("Ended (UTC)", clock(ended, now)))
                (fact("Took", span(ended.since(started))))
            }
        }
        @if !view.failed.is_empty() {
            p #failed { b { "Failed indices: " } (runs::indices(&view.failed, FAILED_RANGES)) }
        }
        @if view.failed.len() >= FAILED_RANGES {
            p.footnote { "Only the first " (number(FAILED_RANGES)) " ranges are kept." }
        }
    }
}

fn summary_facts(it: &HistorySummary) -> Markup {
    if it.tasks == 0 {
        return empty("None of its tasks has ended.");
    }
    let time = |micros: u64| span(Duration::from_micros(micros));
    let states = it.states.iter().map(|(state, tasks)| format!("{} {state}", number(tasks)));
    let states = states.collect::<Vec<_>>().join(", ");
    let cpus = html! {
        "asked for " (units::format_thousandths(it.cpu_millis)) "; "
        @if let Some((share, most)) = it.cpu_efficiency.zip(it.cpus_used) {
            "used " (percent(share)) " of that, and 95% of the tasks at most "
            (format!("{most:.2}"))
        } @else { "use was not measured" }
    };
    let mem = html! {
        "asked for " (size(it.mem_bytes)) "; "
        @if let Some(peak) = it.mem_peak_bytes {
            "used at most " (size(peak)) " (" (percent(fraction(peak, it.mem_bytes))) ")"
        } @else { "use was not measured" }
    };
    let next_cpus = it.suggested_cpu_millis.map(units::format_thousandths);
    let next_mem = it.suggested_mem_bytes.map(units::format_size);
    let next_time = html! {
        @if let Some(cpus) = &next_cpus { code.pair { "--cpus " (cpus) } " " }
        @if let Some(mem) = &next_mem { code.pair { "--mem " (mem) } }
    };
    html! {
        dl.facts {
            (fact("Ended", format!("{}: {states}", count(it.tasks, "task"))))
            @if it.out_of_memory > 0 { (fact("Ran out of memory", number(it.out_of_memory))) }
            @if let Some(mean) = it.mean_wait_micros { (fact("Wait", time(mean) + " on average")) }
            @if let Some((mean, most)) = it.mean_run_micros.zip(it.longest_run_micros) {
                (fact("Run time", format!("{} on average, {} at most", time(mean), time(most))))
            }
            (fact("CPUs", cpus))
            (fact("Memory", mem))
            @if next_cpus.is_some() || next_mem.is_some() {
                (fact("Next time, ask for", next_time))
            }
        }
        @if it.tasks >= SUMMED_TASKS {
            p.footnote { "This covers only the latest " (count(it.tasks, "task")) "." }
        }
    }
}

/// If no job or framework has this name but the archive knows it, adds a link to its history.
pub async fn with_history_link(source: &Source, name: &str, mut problem: PageError) -> PageError {
    if problem.status == StatusCode::NOT_FOUND && source.has_history(name).await {
        problem.link = Some(html! { a href=(links::history_of(name, "")) { "See its history" } });
    }
    problem
}
