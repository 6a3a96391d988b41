//! The table of a job's runs, which the job's page and its history share.

use allot_model::{Time, display};
use allot_sdk::api::{IndexRange, JobRun, JobState};
use maud::{Markup, html};

use super::jobs;
use crate::html::charts;
use crate::html::components::{cell, table};
use crate::html::format::{ago, count_or_dash, dash, fraction, span};
use crate::html::links::RunAddress;
use crate::source::jobs::JobName;

/// The run's own page has the rest.
const RANGES: usize = 5;

/// `(index 0–3, 7)`, cut off after a few ranges with a link to `address`.
fn indices(ranges: &[IndexRange], address: &str) -> Markup {
    let text = |it: &IndexRange| display::range(it.first, it.last).replace('-', "–");
    let shown: Vec<_> = ranges.iter().take(RANGES).map(text).collect();
    html! {
        @if !ranges.is_empty() {
            span.quiet.wide {
                " (index " (shown.join(", "))
                @if ranges.len() > RANGES { ", " a href={ (address) "#indices" } { "and more" } }
                ")"
            }
        }
    }
}

pub fn rows(runs: &[(JobName<'_>, &JobRun)], now: Time) -> Markup {
    let rows = runs.iter().map(|&(job, it)| {
        let address = RunAddress::new(job, it.number, it.started_unix_micros).to_string();
        let started = Time::from_micros(it.started_unix_micros);
        let ended = it.ended_unix_micros.map_or(now, Time::from_micros);
        let parts = allot_jobs::parts(it);
        let failed_steps = parts.iter().filter(|it| !it.0.is_empty() && it.1.failed_count > 0);
        let failed_steps: Vec<_> = failed_steps.map(|it| it.0).collect();
        let failed = html! {
            (count_or_dash(it.failed_count))
            (indices(&it.failed, &address))
            @if !failed_steps.is_empty() { span.quiet { " in " (failed_steps.join(", ")) } }
        };
        let mut numbers: Vec<_> =
            parts.iter().flat_map(|it| &it.1.revisions).map(|it| it.revision).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let revisions = html! {
            @for number in &numbers {
                @let under = it.revisions.iter().find(|it| it.revision == *number);
                div {
                    (number)
                    @if let Some(under) = under.filter(|_| numbers.len() > 1) {
                        (indices(&under.indices, &address))
                    }
                }
            }
        };
        let waits = matches!(it.state(), JobState::Waiting | JobState::Unschedulable);
        let cells = [
            html! { a href=(address) { (it.number) } },
            cell(job.owner),
            jobs::badge(it.state()),
            charts::meter(fraction(it.succeeded_count, it.count), None),
            failed,
            revisions,
            ago(started, now),
            if waits { dash() } else { cell(span(ended.since(started))) },
        ];
        (format!("{} {}", it.number, it.started_unix_micros), cells)
    });
    let has_several_owners = runs.iter().any(|it| it.0.owner != runs[0].0.owner);
    let has_revisions =
        runs.iter().flat_map(|it| allot_jobs::parts(it.1)).any(|it| !it.1.revisions.is_empty());
    let columns = [
        "Run|n tight",
        if has_several_owners { "Owner" } else { "" },
        "State",
        "Succeeded|lean",
        "Failed",
        if has_revisions { "Revision|wide" } else { "" },
        "Started|n wide",
        "Took|n wide",
    ];
    table(columns, rows, "It has not run yet.")
}
