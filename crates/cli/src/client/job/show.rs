//! Jobs and endpoints, as tables and as JSON.

use allot_json::job::{Endpoint, Instance, Job, Ranges, RevisionIndices, Run, Step};
use allot_json::non_empty;
use allot_model::display::{brief, counted, range};
use allot_sdk::{Operator, api};

use crate::client::gpus;
use crate::client::output::{self, Format, Listing};
use crate::client::table::Column;
use crate::client::table::Keep::{Always, High, IfAny, Low, SpareText, Text};

/// The most instances in the table, and the most index ranges in one line. Failed indices are
/// always listed in full, so that they can be passed to `--indices`.
const ROWS: usize = 50;
const RANGES: usize = 20;

const JOB_COLUMNS: &[Column<Job>] = &[
    ("NAME", Always, |it| it.name.clone()),
    ("OWNER", High, |it| it.owner.clone().unwrap_or_default()),
    ("KIND", High, |it| it.kind.clone()),
    ("STATE", Always, shown_state),
    ("ROLE", Low, |it| it.role.clone()),
    ("REVISION", Low, |it| it.revision.to_string()),
    ("GPUS", IfAny, |it| it.resources.text("gpus")),
    ("PROGRESS", Text, |it| it.summary.clone()),
];

const RUN_COLUMNS: &[Column<Run>] = &[
    ("RUN", Always, |it| it.number.to_string()),
    ("STATE", Always, |it| it.state.clone()),
    ("STARTED", High, |it| it.started_at.with_age()),
    ("SUCCEEDED", Always, |it| it.succeeded_count.to_string()),
    ("FAILED", Always, |it| it.failed_count.to_string()),
    ("RAN UNDER", SpareText, revisions_text),
];

const STEP_COLUMNS: &[Column<Step>] = &[
    ("STEP", Always, |it| it.name.clone()),
    ("STATE", Always, |it| it.run.state.clone()),
    ("AFTER", High, |it| joined(&it.after)),
    ("SUCCEEDED", Always, |it| format!("{} of {}", it.run.succeeded_count, it.run.count)),
    ("FAILED", Always, |it| it.run.failed_count.to_string()),
];

const INSTANCE_COLUMNS: &[Column<Instance>] = &[
    ("INDEX", Always, |it| {
        it.step.as_ref().map_or(it.index.to_string(), |step| format!("{step}.{}", it.index))
    }),
    ("STATE", Always, |it| {
        let marks = [it.outdated.then_some("outdated"), it.moving.then_some("moving")];
        joined([&*it.state].into_iter().chain(marks.into_iter().flatten()))
    }),
    ("AGENT", High, |it| it.hostname.clone().unwrap_or_default()),
    ("PORTS", High, |it| joined(&it.ports)),
    ("FAILURES", High, |it| it.failures.to_string()),
    ("TASK", Always, |it| it.task_id.clone().unwrap_or_default()),
];

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(",")
}

/// In JSON, a run is `running` even while all its tasks wait for their turn.
fn shown_state(job: &Job) -> String {
    let waits = job.state == "running" && job.running == 0 && job.waiting != 0;
    if waits && job.waiting_because.is_some() { "waiting".into() } else { job.state.clone() }
}

/// Such as `web is running: 3 of 3 up`.
pub fn headline(view: &api::JobView) -> String {
    use api::JobState::{Failed, Succeeded};
    let verb = if matches!(view.state(), Succeeded | Failed) { "has" } else { "is" };
    let state = shown_state(&view.clone().into()).replace('_', " ");
    format!("{} {verb} {state}: {}", view.name, view.summary)
}

pub async fn list(operator: &Operator, listing: Listing) -> anyhow::Result<()> {
    let jobs: Vec<Job> = operator.jobs().await?.into_iter().map(Into::into).collect();
    gpus::listing(operator, listing, &jobs, JOB_COLUMNS).await
}

fn all_ranges(ranges: &[[u64; 2]]) -> String {
    joined(ranges.iter().map(|&[first, last]| range(first, last)))
}

fn ranges_text(ranges: &Ranges) -> Option<String> {
    let (shown, rest) = ranges.split_at(ranges.len().min(RANGES));
    let more = (!rest.is_empty()).then(|| format!(" and {} more ranges; see --json", rest.len()));
    non_empty(all_ranges(shown) + &more.unwrap_or_default())
}

/// The failed indices of a run, or of each of its steps.
fn failed_text(run: &Run) -> Option<String> {
    let steps = run.steps.iter().filter(|it| !it.run.failed.is_empty());
    let steps = steps.map(|it| format!("{}: {}", it.name, all_ranges(&it.run.failed)));
    non_empty(all_ranges(&run.failed) + &Vec::from_iter(steps).join("; "))
}

fn notifications_text(job: &Job) -> Option<String> {
    let pending = counted(job.pending_notifications, "notification");
    match (job.pending_notifications, &job.notification_error) {
        (0, None) => None,
        (0, Some(error)) => Some(format!("the last one was given up: {error}")),
        (_, None) => Some(format!("{pending} on the way")),
        (_, Some(error)) => Some(format!("{pending} on the way; the last attempt: {error}")),
    }
}

pub fn definition(definition: &api::JobDefinition, format: Format) -> anyhow::Result<()> {
    if format.json {
        return output::json(&serde_json::from_str::<serde_json::Value>(&definition.json)?);
    }
    output::line(format_args!("# Revision {}", definition.revision))?;
    output::escaped_lines(definition.toml.lines().map(String::from))
}

/// Such as `revision 1: 0-3; revision 2: 4-9`.
fn revisions_text(run: &Run) -> String {
    let text = |it: &RevisionIndices| match ranges_text(&it.indices) {
        Some(indices) => format!("revision {}: {indices}", it.revision),
        None => format!("revision {}", it.revision),
    };
    run.revisions.iter().map(text).collect::<Vec<_>>().join("; ")
}

/// `name` is how the user must write the job's name. `waits` says why its tasks are not starting,
/// if they are not.
pub fn status(
    view: api::JobView,
    name: &str,
    waits: Option<String>,
    listing: Listing,
) -> anyhow::Result<()> {
    let commands = allot_jobs::next_commands(&view, name);
    let mut job = Job::from(view);
    if listing.json {
        return output::json(&job);
    }
    job.state = shown_state(&job);
    if matches!(&*job.state, "waiting" | "unschedulable") {
        let runs = job.runs.iter_mut().filter(|it| it.state == "running");
        for run in runs {
            run.state.clone_from(&job.state);
            let steps = run.steps.iter_mut().filter(|it| it.run.state == "running");
            steps.for_each(|it| it.run.state.clone_from(&job.state));
        }
    }
    let next_run = job
        .next_run_at
        .map(|at| format!("{} (in {})", at.to_the_second(), brief(at.ahead().unwrap_or_default())));
    // A single index would read like a count.
    let named =
        |text: String| if text.parse::<u64>().is_ok() { format!("index {text}") } else { text };
    let indices = |of: fn(&Run) -> &Ranges| ranges_text(of(job.runs.first()?)).map(named);
    let steps = job.runs.first().map_or(&[][..], |it| &it.steps);
    let facts = [
        ("Job", Some(format!("{}, a {} job at revision {}", job.name, job.kind, job.revision))),
        ("State", Some(format!("{}: {}", job.state, job.summary))),
        ("Role", Some(job.role.clone())),
        ("Owner", job.owner.clone()),
        ("Each task", steps.is_empty().then(|| job.resources.brief())),
        ("After", non_empty(joined(&job.after))),
        ("Schedule", job.schedule.clone()),
        ("Next run", next_run),
        ("Skipped", (job.skipped_runs != 0).then(|| counted(job.skipped_runs, "run"))),
        (
            "Rolled back",
            job.rolled_back
                .as_ref()
                .map(|it| format!("revision {}, because {}", it.revision, it.reason)),
        ),
        ("Last failure", job.last_failure.clone()),
        ("Notifications", notifications_text(&job)),
        ("Waiting", waits),
        ("Succeeded", indices(|it| &it.succeeded)),
        ("Failed", job.runs.first().and_then(failed_text).map(named)),
        ("Running", indices(|it| &it.running)),
        ("Pending", indices(|it| &it.pending)),
        ("Ran under", job.runs.first().and_then(|run| non_empty(revisions_text(run)))),
    ];
    let facts = facts.into_iter().filter_map(|(label, text)| Some((label, text?)));
    output::table(facts.chain(commands).map(|(label, text)| [label.into(), text]))?;
    if !steps.is_empty() {
        output::line("")?;
        output::listing(listing, steps, STEP_COLUMNS)?;
    }
    if job.runs.len() > usize::from(job.schedule.is_none()) {
        output::line("")?;
        output::listing(listing, &job.runs, RUN_COLUMNS)?;
    }
    let (shown, rest) = job.instances.split_at(job.instances.len().min(ROWS));
    if !shown.is_empty() {
        output::line("")?;
        output::listing(listing, shown, INSTANCE_COLUMNS)?;
    }
    if rest.is_empty() {
        Ok(())
    } else {
        output::line(format_args!("and {} more; see --json", rest.len()))
    }
}

pub fn endpoints(endpoints: Vec<api::Endpoint>, format: Format) -> anyhow::Result<()> {
    if format.json {
        return output::json(&endpoints.into_iter().map(Endpoint::from).collect::<Vec<_>>());
    }
    endpoints.iter().try_for_each(|it| {
        let addresses: Vec<_> =
            it.ports.iter().map(|&port| allot_jobs::host_and_port(&it.address, port)).collect();
        output::line(non_empty(addresses.join(" ")).unwrap_or(it.address.clone()))
    })
}
