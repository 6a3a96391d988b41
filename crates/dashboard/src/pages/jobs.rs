//! The list of jobs.

use std::cmp::Reverse;

use allot_model::{Quantities, Resources, Time};
use allot_sdk::api::{JobState, JobView};
use maud::{Markup, html};

use super::{PageResult, ROWS};
use crate::html::components::{Tone, cell, heading, table};
use crate::html::format::{ago, amounts, count, dash, fraction, gpus_on_narrow, variant};
use crate::html::layout::Page;
use crate::html::{charts, links};
use crate::request::PageContext;
use crate::source::jobs::JobName;

const KINDS: [(&str, &str); 4] =
    [("all", "all"), ("service", "service"), ("batch", "batch"), ("cron", "cron")];
const SHOW: [(&str, &str); 4] =
    [("all", "all"), ("active", "active"), ("troubled", "in trouble"), ("ended", "ended")];
const ORDERS: [(&str, &str); 4] =
    [("name", "name"), ("latest", "latest"), ("trouble", "trouble first"), ("owner", "owner")];

fn tone(state: JobState) -> Tone {
    match state {
        JobState::Running => Tone::Good,
        JobState::Succeeded => Tone::Done,
        JobState::Failed | JobState::Failing | JobState::Unschedulable => Tone::Bad,
        JobState::Blocked | JobState::Degraded | JobState::RollingBack => Tone::Warn,
        JobState::Scheduled | JobState::Stopped | JobState::Unspecified => Tone::Idle,
        _ => Tone::Busy,
    }
}

pub fn badge(state: JobState) -> Markup {
    tone(state).badge(variant(state))
}

/// When it was last changed, or its latest run began or ended.
pub fn last_active(job: &JobView) -> Time {
    let run = job.runs.first().map(|it| it.ended_unix_micros.unwrap_or(it.started_unix_micros));
    Time::from_micros(job.changed_unix_micros.max(run.unwrap_or(0)))
}

/// What each of its tasks needs.
pub fn needs(job: &JobView) -> Quantities {
    let resources = job.resources.clone().and_then(|it| Resources::try_from(it).ok());
    resources.unwrap_or_default().amounts().clone()
}

/// Whether its latest run has steps. Each step has needs of its own.
pub fn has_steps(job: &JobView) -> bool {
    job.runs.first().is_some_and(|it| !it.steps.is_empty())
}

/// Its progress, and what has gone wrong if it is in trouble.
pub fn summary(job: &JobView) -> Markup {
    let has_failed =
        matches!(job.state(), JobState::Failed | JobState::Failing | JobState::Degraded);
    html! {
        (job.summary)
        @if has_failed && !job.last_failure.is_empty() { div.quiet { bdi { (job.last_failure) } } }
    }
}

pub async fn list(PageContext { source, params, grant, .. }: PageContext) -> PageResult {
    let search = params.search()?;
    let show = params.choice("state", "Show", &SHOW)?;
    let kind = params.choice("kind", "Kind", &KINDS)?;
    let order = params.choice("sort", "Sort by", &ORDERS)?;
    let (owner, principal) = params.owner(grant.as_deref())?;
    let all = source.jobs().await?;
    let now = source.now().await?;
    let keep = |it: &&JobView| {
        let has_ended =
            matches!(it.state(), JobState::Succeeded | JobState::Failed | JobState::Stopped);
        let is_shown = match show.value {
            "active" => !has_ended,
            "ended" => has_ended,
            "troubled" => allot_jobs::is_in_trouble(it),
            _ => true,
        };
        is_shown
            && principal.is_none_or(|own| own.as_str() == it.owner)
            && (kind.value == "all" || kind.value == variant(it.kind()))
            && search.finds(|| [&*it.name, &it.role, &it.owner].into_iter())
    };
    let mut found: Vec<_> = all.iter().filter(keep).collect();
    match order.value {
        "latest" => found.sort_by_key(|it| Reverse(last_active(it))),
        "trouble" => found.sort_by_key(|it| !allot_jobs::is_in_trouble(it)),
        "owner" => found.sort_by(|a, b| a.owner.cmp(&b.owner)),
        _ => {}
    }
    let window = params.window(found.len(), ROWS)?;
    let rows = found[window.rows.clone()].iter().map(|it| {
        let needs = if has_steps(it) { Quantities::default() } else { needs(it) };
        let cells = [
            html! { (links::job(JobName::of(it))) (gpus_on_narrow(&needs)) },
            cell(variant(it.kind())),
            badge(it.state()),
            charts::meter(fraction(it.done, it.count), None),
            summary(it),
            if has_steps(it) { dash() } else { amounts(&needs) },
            links::role(&it.role),
            ago(last_active(it), now),
        ];
        (JobName::of(it), cells)
    });
    let none = html! {
        @if all.is_empty() {
            "There are no jobs. " code { "allot job run FILE" } " adds one."
        } @else {
            "No job matches."
        }
    };
    let columns = [
        "Job|name",
        "Kind|wide",
        "State",
        "Up or done|wide",
        "Summary|text",
        "Each needs|wide",
        "Role|name wide",
        "Last change|n wide",
    ];
    let body = html! {
        (heading("Jobs", count(found.len(), "job")))
        (params.form("Search names, roles and owners", &[&kind, &show, &owner, &order], &[]))
        section.card #table { (table(columns, rows, none)) }
        (params.pager(&window))
    };
    Ok(Page::new("Jobs", body))
}
