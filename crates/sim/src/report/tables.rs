//! A report as rows of text, for the terminal and for the page.

use super::{ByResource, Ending, Run, Tenant, Unplaced};

/// Lists are cut to this length. The JSON has them in full.
const SHOWN: usize = 20;

/// The first row is the header.
pub struct Table {
    pub title: String,
    pub rows: Vec<Vec<String>>,
}

/// A time in the unit that suits it, with three digits.
pub fn time(seconds: f64) -> String {
    let (amount, unit) = match seconds {
        f64::INFINITY => return "never".into(),
        ..0.9995 => (seconds * 1000.0, "ms"),
        ..120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "min"),
        ..172_800.0 => (seconds / 3600.0, "h"),
        _ => (seconds / 86400.0, "d"),
    };
    let text = format!("{amount:.*}", usize::from(amount < 100.0) + usize::from(amount < 10.0));
    let short =
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
    format!("{short}{unit}")
}

fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

pub fn tables(runs: &[Run]) -> Vec<Table> {
    let mut tables = vec![figures(runs), tenants(runs)];
    tables.extend(unplaced("Tasks that can never fit", runs, |run| &run.never_fit));
    tables.extend(unplaced("Tasks that were stuck", runs, |run| &run.stuck));
    tables
}

/// The notes of all runs, without duplicates.
pub fn notes(runs: &[Run]) -> Vec<&str> {
    let mut seen = std::collections::BTreeSet::new();
    runs.iter().flat_map(|run| &run.notes).map(|it| &**it).filter(|&it| seen.insert(it)).collect()
}

/// A column for each run. A row of nothing but zeros is left out, unless it is always wanted.
fn figures(runs: &[Run]) -> Table {
    let mut rows = Vec::new();
    let mut row = |name: &str, always: bool, cell: &dyn Fn(&Run) -> String| {
        let cells: Vec<_> = runs.iter().map(cell).collect();
        if always || cells.iter().any(|it| it.contains(|c: char| c.is_ascii_digit() && c != '0')) {
            rows.push([vec![name.to_string()], cells].concat());
        }
    };
    row("FIGURE", true, &|run| if runs.len() == 1 { "VALUE".into() } else { run.name.clone() });
    row("simulated time", true, &|run| match run.ending {
        Ending::Stalled => format!("{}, stalled", time(run.simulated_seconds)),
        _ => time(run.simulated_seconds),
    });
    row("agents", true, &|run| run.agents.to_string());
    row("tasks submitted", true, &|run| run.tasks.tasks_submitted.to_string());
    row("  finished", true, &|run| run.tasks.tasks_finished.to_string());
    row("  still running", false, &|run| run.tasks.tasks_running.to_string());
    row("  still waiting", false, &|run| run.tasks.waiting_tasks.to_string());
    row("  can never fit", false, &|run| run.tasks.tasks_never_fit.to_string());
    row("wait p50", true, &|run| time(run.wait_seconds.p50));
    row("wait p99", true, &|run| time(run.wait_seconds.p99));
    row("wait max", true, &|run| time(run.wait_seconds.max));
    row("fair share gap", true, &|run| percent(run.fair_share_gap));
    let mut resources: Vec<_> =
        runs.iter().flat_map(|run| &run.utilisation.0).map(|it| &it.0).collect();
    let mut seen = std::collections::BTreeSet::new();
    resources.retain(|&name| seen.insert(name));
    type Part = fn(&Run) -> &ByResource;
    let parts: [(&str, Part); 5] = [
        ("utilisation", |run| &run.capacity.used),
        ("idle while wanted", |run| &run.idle_while_wanted),
        ("overhead", |run| &run.capacity.overhead),
        ("offered", |run| &run.capacity.offered),
        ("earmarked", |run| &run.capacity.earmarked),
    ];
    for (place, (figure, part)) in parts.into_iter().enumerate() {
        for name in &resources {
            let of = |run: &Run| part(run).get(name) / run.capacity.total.get(name).max(1e-9);
            row(&format!("{figure}, {name}"), place < 2, &|run| percent(of(run)));
        }
    }
    row("offer hold, mean", true, &|run| time(run.offer_hold_seconds));
    row("rescinds", true, &|run| run.rescinds.to_string());
    row("revocations", true, &|run| run.revocations.to_string());
    row("lost work, cpu seconds", true, &|run| format!("{:.0}", run.lost_work_cpu_seconds));
    row("tasks lost with an agent", false, &|run| run.tasks.tasks_lost.to_string());
    Table { title: String::new(), rows }
}

/// With several runs, rows are grouped by tenant.
fn tenants(runs: &[Run]) -> Table {
    let mut all: Vec<&Tenant> = runs.iter().flat_map(|run| &run.tenants).collect();
    let mut seen = std::collections::BTreeSet::new();
    all.retain(|it| it.tasks.tasks_submitted != 0 && seen.insert(&it.name));
    let mut title = String::new();
    if all.len() > SHOWN {
        title = format!("The {SHOWN} of {} tenants that wait longest", all.len());
        all.sort_by(|left, right| right.wait_seconds.p99.total_cmp(&left.wait_seconds.p99));
    }
    let header =
        "TENANT RUN SUBMITTED FINISHED REVOKED WAIT-P50 WAIT-P99 WAIT-MAX SHARE FAIR-SHARE GAP";
    let mut rows = vec![header.split(' ').map(String::from).collect::<Vec<_>>()];
    for (tenant, run) in all.iter().take(SHOWN).flat_map(|it| runs.iter().map(move |run| (it, run)))
    {
        let Some(it) = run.tenants.iter().find(|it| it.name == tenant.name) else { continue };
        let (tasks, waits) = (&it.tasks, &it.wait_seconds);
        let counts = [tasks.tasks_submitted, tasks.tasks_finished, tasks.tasks_revoked];
        let cells = [it.name.clone(), run.name.clone()].into_iter();
        let cells = (cells.chain(counts.map(|count| count.to_string())))
            .chain(
                [waits.p50, waits.p99, waits.max]
                    .map(|it| if waits.percentiles.is_empty() { "-".into() } else { time(it) }),
            )
            .chain(
                [it.share, it.fair_share, it.fair_share_gap]
                    .map(|it| it.map_or("-".into(), percent)),
            );
        rows.push(cells.collect());
    }
    without_run_if_alone(Table { title, rows }, runs)
}

fn unplaced(what: &str, runs: &[Run], list: fn(&Run) -> &Vec<Unplaced>) -> Option<Table> {
    let mut rows =
        vec![["TASK", "RUN", "TENANT", "COUNT", "SHAPE", "WHY"].map(String::from).to_vec()];
    for run in runs {
        rows.extend(list(run).iter().take(SHOWN).map(|it| {
            let cells =
                [&it.name, &run.name, &it.tenant, &it.count.to_string(), &it.shape, &it.reason];
            cells.map(String::clone).to_vec()
        }));
    }
    let title = match runs.iter().map(|run| list(run).len()).max()? {
        0 => return None,
        1..=SHOWN => what.into(),
        all => format!("{what}: the first {SHOWN} of {all} entries; --json has them all"),
    };
    Some(without_run_if_alone(Table { title, rows }, runs))
}

fn without_run_if_alone(mut table: Table, runs: &[Run]) -> Table {
    table.rows.iter_mut().filter(|_| runs.len() == 1).for_each(|row| drop(row.remove(1)));
    table
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_keep_three_digits() {
        let times = [0.0, 0.001, 0.25, 0.9999, 10.0, 100.0, 150.0, 9000.0, 1e6].map(super::time);
        assert_eq!(times, ["0ms", "1ms", "250ms", "1s", "10s", "100s", "2.5min", "2.5h", "11.6d"]);
    }
}
