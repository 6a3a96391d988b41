//! What became of one run of a job, or of everything under one job's or framework's name.
//!
//! The job or framework need not exist any more. The page does not refresh itself.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::{Principal, Quantities, ResourceName, Time, units};
use allot_sdk::api::{HistoryFilter, HistorySummary, JobRun};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::{PageResult, ROWS, history, index, indices, jobs, runs};
use crate::html::components::{Tone, card, empty, fact, subject};
use crate::html::format::{amounts, clock, count, fraction, number, percent, size, span};
use crate::html::grid::Grid;
use crate::html::layout::Page;
use crate::html::links::{self, RunAddress};
use crate::request::{PageContext, PageError};
use crate::source::Source;
use crate::source::jobs::JobName;

/// The archive sums up this many tasks.
const SUMMED_TASKS: u64 = 100_000;

pub struct Run {
    name: String,
    owner: String,
    pub view: JobRun,
}

impl Run {
    pub fn job(&self) -> JobName<'_> {
        JobName { owner: &self.owner, name: &self.name }
    }

    pub fn address(&self) -> RunAddress {
        RunAddress::new(self.job(), self.view.number, self.view.started_unix_micros)
    }

    /// Selects its tasks. The times leave out those of other jobs that have had this name.
    pub fn filter(&self) -> HistoryFilter {
        HistoryFilter {
            job: self.name.clone(),
            principal: self.owner.clone(),
            run: Some(self.view.number),
            since_unix_micros: Some(self.view.started_unix_micros),
            until_unix_micros: self.view.ended_unix_micros.map(|it| it.saturating_add(1)),
            ..Default::default()
        }
    }
}

pub async fn show(context: PageContext) -> PageResult {
    let PageContext { name, params, .. } = &context;
    let mut principal = params.checked::<Principal>("principal")?;
    if principal.is_empty() && context.grant.is_some() {
        principal = only_owner(&context).await?;
    }
    let job = JobName { owner: &principal, name };
    let Some(number) = params.ordinal("run")? else { return show_all(&context, job).await };
    let run = find_run(&context, job, number as u64, params.number("started")?).await?;
    match params.number("index")? {
        Some(index) => index::show(&context, &run, index).await,
        None => show_run(&context, &run).await,
    }
}

/// The owner of the work with this name. A name that several owners have used leads to a list of
/// them. It is empty if some of the work has no owner, because no filter selects that alone.
async fn only_owner(
    PageContext { source, name, params, .. }: &PageContext,
) -> Result<String, PageError> {
    let jobs = source.jobs().await.unwrap_or_default();
    let mut owners: BTreeSet<_> =
        jobs.iter().filter(|it| it.name == *name).map(|it| it.owner.clone()).collect();
    if source.has_archive() {
        owners.extend(source.past_owners(name).await?.iter().cloned());
    }
    let named: Vec<_> = owners.iter().filter(|it| !it.is_empty()).collect();
    if named.len() <= 1 {
        return Ok(owners.first().cloned().unwrap_or_default());
    }
    let link = html! {
        @for owner in named {
            @let job = JobName { owner, name };
            a href=(params.with("principal", owner)) { (job) } br;
        }
    };
    let why = format!("several owners have had a job or framework named {name}");
    Err(PageError { link: Some(link), ..PageError::new(StatusCode::CONFLICT, why) })
}

async fn show_run(context: &PageContext, run: &Run) -> PageResult {
    let PageContext { source, params, .. } = context;
    let now = source.now().await?;
    let indices = indices::cards(&run.address(), &run.view, params)?;
    let ended = if source.has_archive() {
        Some(EndedCards::of(context, run.filter(), now).await?)
    } else {
        None
    };
    let title = format!("{}, run {}", run.job(), run.view.number);
    let body = html! {
        (subject("History", &title, jobs::badge(run.view.state())))
        section.card #facts { (facts(run, now)) }
        (indices)
        @if let Some(ended) = ended { (ended.summary) (ended.tasks) }
    };
    Ok(Page::fixed(title, body))
}

async fn show_all(context: &PageContext, job: JobName<'_>) -> PageResult {
    let PageContext { source, params, .. } = context;
    let now = source.now().await?;
    let filter =
        HistoryFilter { job: job.name.into(), principal: job.owner.into(), ..Default::default() };
    let ended = EndedCards::of(context, filter, now).await?;
    let title = job.to_string();
    let past =
        source.past_runs(&title, ROWS, params.get("runs_before").unwrap_or_default()).await?;
    if ended.is_empty && past.runs.is_empty() && source.job(&context.grant, job).await.is_err() {
        let why = format!("the archive has no ended task or run of a job or framework {title:?}");
        return Err(PageError::new(StatusCode::NOT_FOUND, why));
    }
    let runs: Vec<_> = (past.runs.iter())
        .filter_map(|it| Some((JobName { owner: &it.owner, name: &it.job }, it.run.as_ref()?)))
        .collect();
    let body = html! {
        (subject("History", &title, html! {}))
        #notices {
            @if params.get("gone").is_some() {
                (Tone::Idle.notice("It has ended or was removed. This is its history."))
            }
        }
        (ended.summary)
        @if !runs.is_empty() {
            (card("runs", "Ended runs", "the latest first", runs::rows(&runs, now)))
            @let older = Some(&*past.next_page_token).filter(|it| !it.is_empty());
            (params.cursor_pager("runs_before", older))
        }
        (ended.tasks)
    };
    Ok(Page::fixed(title, body))
}

/// The cards about the ended tasks that a filter selects.
struct EndedCards {
    summary: Markup,
    tasks: Markup,
    is_empty: bool,
}

impl EndedCards {
    async fn of(
        context: &PageContext,
        filter: HistoryFilter,
        now: Time,
    ) -> Result<Self, PageError> {
        let PageContext { source, params, .. } = context;
        let (state, states) = history::states(params)?;
        let summary = source.summary(filter.clone()).await?;
        let before = params.get("before").unwrap_or_default();
        let ended = source.ended_tasks(HistoryFilter { states, ..filter }, ROWS, before).await?;
        let other_tasks = html! {
            @if state.value == "all" {
                a href={ (params.with("state", "failed")) "#tasks" } { "Only the failed" }
            } @else { (state.value) " · " a href={ (params.with("state", "")) "#tasks" } { "All" } }
        };
        let latest = ended.tasks.first().map(|it| it.resources.amounts());
        let gpus =
            latest.map(|it| it.map(|name, it| if *name == ResourceName::gpus() { it } else { 0 }));
        let facts = summary_facts(&summary, gpus.filter(|it| !it.is_empty()));
        Ok(Self {
            summary: card("summary", "Summary", "of its ended tasks", facts),
            tasks: html! {
                (card("tasks", "Ended tasks", other_tasks, history::rows(&ended.tasks, now)))
                (params.cursor_pager("before", ended.older.as_deref()))
            },
            is_empty: summary.tasks == 0 && ended.tasks.is_empty(),
        })
    }
}

/// The scheduler has every index of an open run and of the latest. Of other runs, only the archive
/// has the failed indices.
async fn find_run(
    PageContext { source, grant, .. }: &PageContext,
    job: JobName<'_>,
    number: u64,
    started: Option<u64>,
) -> Result<Run, PageError> {
    let current = source.job(grant, job).await.ok().and_then(|job| {
        let view = job.runs.into_iter().find(|it| it.number == number)?;
        let is_wanted = started.is_none_or(|started| view.started_unix_micros <= started);
        is_wanted.then_some(Run { name: job.name, owner: job.owner, view })
    });
    let is_complete = current.as_ref().is_some_and(|Run { view, .. }| {
        view.ended_unix_micros.is_none()
            || allot_jobs::parts(view).iter().all(|it| Grid::of(it.1).is_complete())
    });
    let mut past = None;
    if !is_complete && source.has_archive() {
        past = source.past_run(job.to_string(), number, started).await?;
    }
    let past = past.and_then(|it| Some(Run { name: it.job, owner: it.owner, view: it.run? }));
    past.or(current).ok_or_else(|| {
        let why = format!("the archive has no run {number} among the latest of a job \"{job}\"");
        PageError::new(StatusCode::NOT_FOUND, why)
    })
}

fn facts(run: &Run, now: Time) -> Markup {
    let Run { name, owner, view } = run;
    let started = Time::from_micros(view.started_unix_micros);
    let ended = view.ended_unix_micros.map(Time::from_micros);
    html! {
        dl.facts {
            (fact("Job", html! {
                (links::job(run.job())) " · "
                a href=(links::history_of(name, owner)) { "all its runs" }
            }))
            (fact("Succeeded", html! {
                (number(view.succeeded_count)) " of " (number(view.count))
            }))
            (fact("Failed", number(view.failed_count)))
            @if view.left_out_count > 0 { (fact("Left out", number(view.left_out_count))) }
            (fact("Started", clock(started, now)))
            @if let Some(ended) = ended {
                (fact("Ended", clock(ended, now)))
                (fact("Took", span(ended.since(started))))
            }
        }
    }
}

/// `gpus` are those of the latest task.
fn summary_facts(it: &HistorySummary, gpus: Option<Quantities>) -> Markup {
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
            @if let Some(gpus) = &gpus { (fact("GPUs", html! { "asked for " (amounts(gpus)) })) }
            @if next_cpus.is_some() || next_mem.is_some() {
                (fact("Next time, ask for", next_time))
            }
        }
        @if it.tasks >= SUMMED_TASKS {
            p.footnote { "This covers only the latest " (count(it.tasks, "task")) "." }
        }
    }
}

/// If the problem is that no job or framework has this name, but the archive knows it, sends the
/// reader to its history.
pub async fn or_history(source: &Source, job: JobName<'_>, problem: PageError) -> PageError {
    if problem.status != StatusCode::NOT_FOUND || !source.has_history(job).await {
        return problem;
    }
    let filters = [("principal", job.owner), ("gone", "yes")];
    let filters = &filters[usize::from(job.owner.is_empty())..];
    PageError::moved(links::filtered(&format!("history/{}", job.name), filters))
}
