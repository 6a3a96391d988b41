//! The steps and the indices of one run, which a job's page and a run's page share.

use std::ops::Range;

use allot_model::display;
use allot_sdk::api::{IndexRange, JobRun, JobState};
use axum::http::StatusCode;
use maud::{Markup, html};

use super::jobs;
use crate::html::charts;
use crate::html::components::{card, cell, table};
use crate::html::format::{count_or_dash, dash, fraction, number};
use crate::html::grid::Grid;
use crate::html::links::RunAddress;
use crate::html::listing::Params;
use crate::request::PageError;

/// The most ranges of failed indices that are listed at a time.
const FAILED_RANGES: usize = 200;

/// The step with this name. Without a name, the one that most needs looking at.
pub fn step<'a>(run: &'a JobRun, name: Option<&str>) -> Result<(&'a str, &'a JobRun), PageError> {
    let steps = allot_jobs::parts(run);
    let in_state = |state| steps.iter().find(|it| it.1.state() == state);
    let found = match name {
        Some(name) => steps.iter().find(|it| it.0 == name),
        None => [JobState::Failed, JobState::Running, JobState::Unschedulable, JobState::Waiting]
            .into_iter()
            .find_map(in_state)
            .or(steps.first()),
    };
    found.copied().ok_or_else(|| {
        let why = format!("run {} has no step {:?}", run.number, name.unwrap_or_default());
        PageError::new(StatusCode::NOT_FOUND, why)
    })
}

/// The cards for the run. The parameters `step`, `from` and `to` choose what the grid shows.
pub fn cards(address: &RunAddress, run: &JobRun, params: &Params) -> Result<Markup, PageError> {
    let (name, shown) = step(run, params.get("step"))?;
    let grid = Grid::of(shown);
    let end = params.number("to")?.map_or(grid.end, |last| grid.end.min(last.saturating_add(1)));
    let window = params.number("from")?.unwrap_or(0)..end;
    let is_whole = window == (0..grid.end);
    let title = match name {
        "" => format!("Indices of run {}", run.number),
        name => format!("Indices of step {name}"),
    };
    let aside = html! {
        @if is_whole { "Each leads to its attempts and output" }
        @else {
            (window.start) " to " (window.end.saturating_sub(1)) " · "
            a href={ (address.step(name)) "#indices" } { "All " (number(grid.end)) }
        }
    };
    let body = html! {
        (failed(address, name, shown, &window))
        @if !window.is_empty() { (grid.render(window.clone(), |it| address.indices(name, it))) }
    };
    Ok(html! {
        @if !run.steps.is_empty() {
            (card("steps", &format!("Steps of run {}", run.number), "", steps(address, run, name)))
        }
        (card("indices", &title, aside, body))
    })
}

fn steps(address: &RunAddress, run: &JobRun, shown: &str) -> Markup {
    let has_order = run.steps.iter().any(|it| !it.after.is_empty());
    let rows = run.steps.iter().filter_map(|step| {
        let run = step.run.as_ref()?;
        let cells = [
            html! {
                a href={ (address.step(&step.name)) "#indices" }
                    aria-current=[(step.name == shown).then_some("true")] { (step.name) }
            },
            jobs::badge(run.state()),
            charts::meter(fraction(run.succeeded_count, run.count), None),
            cell(number(run.count)),
            count_or_dash(run.failed_count),
            if step.after.is_empty() { dash() } else { cell(step.after.join(", ")) },
        ];
        Some((&step.name, cells))
    });
    let after = if has_order { "After|wide" } else { "" };
    table(["Step|name", "State", "Succeeded|lean", "Indices|n wide", "Failed|n", after], rows, "")
}

/// Links to the failed indices in `window`, and to the rest of them if there are too many.
fn failed(address: &RunAddress, step: &str, run: &JobRun, window: &Range<u64>) -> Markup {
    let is_shown = |it: &&IndexRange| it.last >= window.start && it.first < window.end;
    let mut ranges = run.failed.iter().filter(is_shown).peekable();
    let kept: u64 = run.failed.iter().map(|it| it.last + 1 - it.first).sum();
    html! {
        @if ranges.peek().is_some() {
            p #failed {
                b { "Failed indices: " }
                @for (at, it) in ranges.by_ref().take(FAILED_RANGES).enumerate() {
                    @if at > 0 { ", " }
                    a href=(address.indices(step, it.first..it.last + 1)) {
                        (display::range(it.first, it.last).replace('-', "–"))
                    }
                }
                @if let Some(next) = ranges.next() {
                    ", " a href=(address.indices(step, next.first..window.end)) { "and more" }
                }
            }
        }
        @if kept < run.failed_count {
            p.footnote {
                (number(run.failed_count)) " indices have failed, and the run lists " (number(kept))
                " of them. " a href={ (address.step(step)) "&state=failed#tasks" } {
                    "Its failed tasks"
                } " are all in the archive."
            }
        }
    }
}
