//! One index of a run: its attempts, and the output of the latest.

use std::cmp::Reverse;

use allot_model::TaskState;
use axum::http::StatusCode;
use maud::html;

use super::run::Run;
use super::{PageResult, ROWS, history, indices, output, task};
use crate::html::components::{Tone, card, commands, empty, subject_within};
use crate::html::grid::{Grid, IndexState};
use crate::html::layout::Page;
use crate::html::links;
use crate::request::{PageContext, PageError};
use crate::source::Source;
use crate::source::jobs::{Attempt, JobName};
use crate::source::rights::runnable;
use crate::source::task::Task;

/// The archive cannot filter by step, so this many attempts at the index in any step are read.
const ARCHIVED_ATTEMPTS: usize = 1000;

pub async fn show(context: &PageContext, run: &Run, index: u64) -> PageResult {
    let PageContext { source, params, grant, .. } = context;
    let (step, part) = indices::step(&run.view, params.get("step"))?;
    let grid = Grid::of(part);
    let number = run.view.number;
    if index >= grid.end {
        let why = format!("run {number} has no index {index}");
        return Err(PageError::new(StatusCode::NOT_FOUND, why));
    }
    let attempts = attempts(source, run, Attempt { run: number, step, index }).await?;
    let latest = match attempts.first().filter(|it| it.status.state != TaskState::Staging) {
        Some(task) => Some((task, source.tails(grant.clone(), &task.view.id.parse()?).await)),
        None => None,
    };
    let state = grid.state_of(index);
    let badge = match state {
        IndexState::Failed => Tone::Bad,
        IndexState::Running => Tone::Good,
        IndexState::Succeeded => Tone::Done,
        _ => Tone::Idle,
    };
    let job = run.job();
    let (title, flag) = match step {
        "" => (format!("Index {index}"), String::new()),
        _ => (format!("Step {step}, index {index}"), format!(" --step {step}")),
    };
    let logs = [("All output", format!("allot job logs {job} {index} --run {number}{flag}"))];
    let now = source.now().await?;
    let parent = (format!("{job}, run {number}"), run.address().step(step));
    let body = html! {
        (subject_within(&parent.0, &parent.1, &title, badge.badge(state.name())))
        #notices { @if let Some(task) = attempts.first() { (task::status_notice(task)) } }
        (card("attempts", "Attempts", "the latest first", html! {
            @if attempts.is_empty() { (empty("No attempt is on record.")) }
            @else {
                (history::rows(&attempts, now))
                (commands(runnable(grant.as_deref(), job.owner, logs)))
            }
        }))
        @if let Some((task, tails)) = latest {
            @let id = &task.view.id;
            (card(
                "output",
                "Output of the latest attempt",
                html! { (links::task(id, "Its task")) (task::files_link(task, grant.as_deref(), " · ")) },
                output::tails(id, tails, task.status.state.is_ended()),
            ))
        }
    };
    Ok(Page::fixed(format!("{title} of {}", parent.0), body))
}

/// The latest attempts, from the archive and from the core. The latest comes first.
async fn attempts(source: &Source, run: &Run, wanted: Attempt<'_>) -> Result<Vec<Task>, PageError> {
    let mut found = Vec::new();
    if source.has_archive() {
        let filter = allot_sdk::api::HistoryFilter { index: Some(wanted.index), ..run.filter() };
        found = source.ended_tasks(filter, ARCHIVED_ATTEMPTS, "").await?.tasks;
        found.retain(|it| Attempt::of(&it.view.id) == Some(wanted));
    }
    let times = run.view.started_unix_micros..=run.view.ended_unix_micros.unwrap_or(u64::MAX);
    let known = source.tasks().await?;
    let recent: Vec<_> = (known.iter())
        .filter(|it| times.contains(&it.launched_at.as_micros()))
        .filter(|it| JobName::of_task(&it.record) == Some(run.job()))
        .map(|it| it.record.spec.id.as_str())
        .filter(|id| Attempt::of(id) == Some(wanted) && found.iter().all(|it| it.view.id != *id))
        .take(ROWS)
        .collect();
    for id in recent {
        // The listing is cached, so the core may have forgotten the task since.
        found.extend(task::find(source, id).await.ok());
    }
    found.sort_by_key(|it| Reverse(it.view.launched_unix_micros));
    found.truncate(ROWS);
    Ok(found)
}
