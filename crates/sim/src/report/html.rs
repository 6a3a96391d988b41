//! Renders a report as one self-contained HTML page, without scripts.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::plot::{Axis, Line, plot};
use super::{Run, Sample, tables};

/// The number of line styles in the style sheet.
const LINES: usize = 8;

pub fn page(title: &str, runs: &[Run]) -> String {
    // One scale for all runs, so that they can be compared by eye.
    let most = |figure: fn(&Run) -> f64| runs.iter().map(figure).fold(0.0, f64::max);
    let scales = Scales {
        time: Axis::Time(most(|run| run.simulated_seconds)),
        wait: Axis::LogTime(most(|run| {
            let waits = run.tenants.iter().flat_map(|it| &it.wait_seconds.percentiles);
            waits.copied().filter(|it| it.is_finite()).fold(0.0, f64::max)
        })),
        queue: Axis::Count(most(|run| {
            run.samples.iter().map(|it| it.waiting_tasks).max().unwrap_or(0) as f64
        })),
    };
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) " - allot sim" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (title) }
                @if let Some(run) = runs.first() { p { (run.description) } }
                @for note in tables::notes(runs) { p.note { "Note: " (note) } }
                @for table in tables::tables(runs) {
                    div.scrolls { table {
                        @if !table.title.is_empty() { caption { (table.title) } }
                        @for (number, row) in table.rows.iter().enumerate() {
                            tr { @for cell in row {
                                @if number == 0 { th { (cell) } } @else { td { (cell) } }
                            } }
                        }
                    } }
                }
                @for run in runs {
                    h2 { @if runs.len() == 1 { "Over time" } @else { (run.name) } }
                    div.plots { (plots(run, &scales)) }
                }
            }
        }
    };
    markup.into_string()
}

struct Scales {
    time: Axis,
    wait: Axis,
    queue: Axis,
}

fn plots(run: &Run, scales: &Scales) -> Markup {
    let over_time = |name: &str, figure: &dyn Fn(&Sample) -> f64| Line {
        name: name.into(),
        points: run.samples.iter().map(|it| (it.seconds, figure(it))).collect(),
    };
    let mut tenants: Vec<_> =
        run.tenants.iter().enumerate().filter(|(_, it)| it.tasks.tasks_submitted != 0).collect();
    let which = match tenants.len() {
        0..=LINES => "by tenant".into(),
        all => {
            tenants.sort_by_key(|(_, it)| std::cmp::Reverse(it.tasks.tasks_submitted));
            tenants.truncate(LINES);
            format!("of the {LINES} busiest of {all} tenants")
        }
    };
    let shares: Vec<_> =
        tenants.iter().map(|&(at, it)| over_time(&it.name, &|it| it.shares[at].into())).collect();
    let waits = tenants.iter().map(|(_, it)| Line {
        name: it.name.clone(),
        points: it
            .wait_seconds
            .percentiles
            .iter()
            .zip(0..)
            .filter(|(wait, _)| wait.is_finite())
            .map(|(&wait, at)| (wait, f64::from(at) / 100.0))
            .collect(),
    });
    let queue = [over_time("waiting", &|it| it.waiting_tasks as f64)];
    html! {
        (plot(&format!("Shares {which}"), scales.time, Axis::Fraction, &shares))
        (plot("Queue length, in tasks", scales.time, scales.queue, &queue))
        @for (at, (name, _)) in run.utilisation.0.iter().enumerate().take(LINES) {
            (plot(&format!("Used and offered: {name}"), scales.time, Axis::Fraction, &[
                over_time("used", &|it| it.used[at].into()),
                over_time("offered", &|it| it.offered[at].into()),
                over_time("overhead", &|it| it.overhead[at].into()),
            ]))
        }
        (plot(&format!("Tasks that waited at most this long, {which}"), scales.wait, Axis::Fraction, &waits.collect::<Vec<_>>()))
    }
}
