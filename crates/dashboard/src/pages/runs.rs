//! The table of a job's runs, which the job's page and its history share.

use allot_model::{Time, display};
use allot_sdk::api::{IndexRange, JobRun};
use maud::{Markup, html};

use super::jobs;
use crate::html::components::{cell, table};
use crate::html::format::{ago, count_or_dash, fraction, span};
use crate::html::{charts, links};

const RANGES: usize = 20;

/// `0–3, 7`, cut off after `most` ranges.
pub fn indices(ranges: &[IndexRange], most: usize) -> String {
    let text = |it: &IndexRange| display::range(it.first, it.last).replace('-', "–");
    let shown = ranges.iter().take(most).map(text).chain((ranges.len() > most).then(|| "…".into()));
    shown.collect::<Vec<_>>().join(", ")
}

/// Without an archive, a run has no page to link to.
pub fn rows<'a>(
    job: &str,
    runs: impl Iterator<Item = &'a JobRun>,
    has_archive: bool,
    now: Time,
) -> Markup {
    let rows = runs.map(|it| {
        let started = Time::from_micros(it.started_unix_micros);
        let ended = it.ended_unix_micros.map_or(now, Time::from_micros);
        let failed = html! {
            (count_or_dash(it.failed_count))
            @if !it.failed.is_empty() {
                span.quiet { " (index " (indices(&it.failed, RANGES)) ")" }
            }
        };
        let revisions = html! {
            @for under in &it.revisions {
                div {
                    (under.revision)
                    @if !under.indices.is_empty() {
                        span.quiet { " (index " (indices(&under.indices, RANGES)) ")" }
                    }
                }
            }
        };
        let cells = [
            if has_archive { links::run(job, it) } else { cell(it.number) },
            jobs::badge(it.state()),
            charts::meter(fraction(it.succeeded_count, it.count), None),
            failed,
            revisions,
            ago(started, now),
            cell(span(ended.since(started))),
        ];
        (it.number, cells)
    });
    let columns = [
        "Run|n tight",
        "State",
        "Succeeded",
        "Failed",
        "Revision",
        "Started|n wide",
        "Took|n wide",
    ];
    table(columns, rows, "It has not run yet.")
}
