//! Jobs and endpoints, as tables and as JSON.

use allot_sdk::api;
use serde::Serialize;

use crate::client::amounts::Amounts;
use crate::client::format::{Timestamp, brief, counted, enum_word, non_empty};
use crate::client::output::{self, Format};

/// A table shows no more instances than this, and no more ranges in one line.
const ROWS: usize = 50;
const RANGES: usize = 20;

#[derive(Serialize)]
struct Job {
    name: String,
    kind: String,
    state: String,
    summary: String,
    role: String,
    owner: Option<String>,
    framework: String,
    revision: u64,
    count: u64,
    done: u64,
    running: u64,
    resources: Amounts,
    after: Vec<String>,
    update: Option<Update>,
    rolled_back: Option<RolledBack>,
    schedule: Option<String>,
    next_run_at: Option<Timestamp>,
    skipped_runs: u64,
    run_is_queued: bool,
    last_failure: Option<String>,
    changed_at: Timestamp,
    instances: Vec<Instance>,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Update {
    from_revision: u64,
    updated: u64,
    failures: u64,
}

#[derive(Serialize)]
struct RolledBack {
    revision: u64,
    reason: String,
}

#[derive(Serialize)]
struct Instance {
    index: u64,
    state: String,
    task_id: Option<String>,
    hostname: Option<String>,
    ports: Vec<u32>,
    outdated: bool,
    moving: bool,
    failures: u32,
}

/// Each range is its first and its last index.
type Ranges = Vec<[u64; 2]>;

#[derive(Serialize)]
struct Run {
    number: u64,
    state: String,
    started_at: Timestamp,
    ended_at: Option<Timestamp>,
    count: u64,
    succeeded_count: u64,
    failed_count: u64,
    succeeded: Ranges,
    failed: Ranges,
    running: Ranges,
    pending: Ranges,
    revisions: Vec<RevisionIndices>,
}

#[derive(Serialize)]
struct RevisionIndices {
    revision: u64,
    indices: Ranges,
}

fn state_word(state: api::JobState) -> String {
    enum_word(state.as_str_name(), "JOB_STATE_")
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(",")
}

impl From<api::JobView> for Job {
    fn from(view: api::JobView) -> Self {
        let instance = |it: api::JobInstance| Instance {
            state: enum_word(it.state().as_str_name(), "STATE_"),
            index: it.index,
            task_id: non_empty(it.task_id),
            hostname: non_empty(it.hostname),
            ports: it.ports,
            outdated: it.outdated,
            moving: it.moving,
            failures: it.failures,
        };
        let ranges =
            |all: Vec<api::IndexRange>| all.into_iter().map(|it| [it.first, it.last]).collect();
        let run = |it: api::JobRun| Run {
            state: state_word(it.state()),
            number: it.number,
            started_at: Timestamp::from_micros(it.started_unix_micros),
            ended_at: it.ended_unix_micros.map(Timestamp::from_micros),
            count: it.count,
            succeeded_count: it.succeeded_count,
            failed_count: it.failed_count,
            succeeded: ranges(it.succeeded),
            failed: ranges(it.failed),
            running: ranges(it.running),
            pending: ranges(it.pending),
            revisions: (it.revisions.into_iter())
                .map(|it| RevisionIndices { revision: it.revision, indices: ranges(it.indices) })
                .collect(),
        };
        let revision = view.rolled_back_revision;
        Self {
            kind: enum_word(view.kind().as_str_name(), "JOB_KIND_"),
            state: state_word(view.state()),
            name: view.name,
            summary: view.summary,
            role: view.role,
            owner: non_empty(view.owner),
            framework: view.framework,
            revision: view.revision,
            count: view.count,
            done: view.done,
            running: view.running,
            resources: view.resources.into(),
            after: view.after,
            update: view.update.map(|api::JobUpdate { from_revision, updated, failures }| Update {
                from_revision,
                updated,
                failures,
            }),
            rolled_back: (revision != 0)
                .then_some(RolledBack { revision, reason: view.rolled_back_because }),
            schedule: non_empty(view.schedule),
            next_run_at: view.next_run_unix_micros.map(Timestamp::from_micros),
            skipped_runs: view.skipped_runs,
            run_is_queued: view.run_is_queued,
            last_failure: non_empty(view.last_failure),
            changed_at: Timestamp::from_micros(view.changed_unix_micros),
            instances: view.instances.into_iter().map(instance).collect(),
            runs: view.runs.into_iter().map(run).collect(),
        }
    }
}

/// Such as `web is running: 3 of 3 up`.
pub fn headline(view: &api::JobView) -> String {
    use api::JobState::{Failed, Succeeded};
    let verb = if matches!(view.state(), Succeeded | Failed) { "has" } else { "is" };
    format!("{} {verb} {}: {}", view.name, state_word(view.state()).replace('_', " "), view.summary)
}

pub fn list(views: Vec<api::JobView>, format: Format) -> anyhow::Result<()> {
    let jobs: Vec<Job> = views.into_iter().map(Into::into).collect();
    output::listing(
        format,
        &jobs,
        ["NAME", "KIND", "STATE", "ROLE", "REVISION", "PROGRESS"],
        |it| {
            [&it.name, &it.kind, &it.state, &it.role, &it.revision.to_string(), &it.summary]
                .map(String::clone)
        },
    )
}

fn ranges_text(ranges: &Ranges) -> Option<String> {
    let text = |&[first, last]: &[u64; 2]| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let more =
        (ranges.len() > RANGES).then(|| format!(" and {} more ranges", ranges.len() - RANGES));
    non_empty(joined(ranges.iter().take(RANGES).map(text)) + &more.unwrap_or_default())
}

/// Such as `revision 1: 0-3; revision 2: 4-9`.
fn revisions_text(run: &Run) -> String {
    let text = |it: &RevisionIndices| match ranges_text(&it.indices) {
        Some(indices) => format!("revision {}: {indices}", it.revision),
        None => format!("revision {}", it.revision),
    };
    run.revisions.iter().map(text).collect::<Vec<_>>().join("; ")
}

/// `waits` says why its tasks do not start.
pub fn status(view: api::JobView, waits: Option<String>, format: Format) -> anyhow::Result<()> {
    let job = Job::from(view);
    if format.json {
        return output::json(&job);
    }
    let next_run = job
        .next_run_at
        .map(|at| format!("{} (in {})", at.to_the_second(), brief(at.ahead().unwrap_or_default())));
    let indices = |of: fn(&Run) -> &Ranges| job.runs.first().and_then(|run| ranges_text(of(run)));
    let facts = [
        ("Job", Some(format!("{}, a {} job at revision {}", job.name, job.kind, job.revision))),
        ("State", Some(format!("{}: {}", job.state, job.summary))),
        ("Role", Some(job.role.clone())),
        ("Owner", job.owner.clone()),
        ("Each task", Some(job.resources.brief())),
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
        ("Waiting", waits),
        ("Succeeded", indices(|it| &it.succeeded)),
        ("Failed", indices(|it| &it.failed)),
        ("Running", indices(|it| &it.running)),
        ("Pending", indices(|it| &it.pending)),
        ("Ran under", job.runs.first().and_then(|run| non_empty(revisions_text(run)))),
    ];
    output::table(facts.into_iter().filter_map(|(label, text)| Some([label.into(), text?])))?;
    if job.runs.len() > usize::from(job.schedule.is_none()) {
        output::line("")?;
        output::listing(
            format,
            &job.runs,
            ["RUN", "STATE", "STARTED", "SUCCEEDED", "FAILED", "RAN UNDER"],
            |it| {
                [
                    it.number.to_string(),
                    it.state.clone(),
                    it.started_at.with_age(),
                    it.succeeded_count.to_string(),
                    it.failed_count.to_string(),
                    revisions_text(it),
                ]
            },
        )?;
    }
    let (shown, rest) = job.instances.split_at(job.instances.len().min(ROWS));
    if !shown.is_empty() {
        output::line("")?;
        output::listing(
            format,
            shown,
            ["INDEX", "STATE", "AGENT", "PORTS", "FAILURES", "TASK"],
            |it| {
                let marks = [(it.outdated, "outdated"), (it.moving, "moving")]
                    .into_iter()
                    .filter(|it| it.0)
                    .map(|it| it.1);
                let [hostname, task] =
                    [&it.hostname, &it.task_id].map(|it| it.clone().unwrap_or_default());
                [
                    it.index.to_string(),
                    joined([&*it.state].into_iter().chain(marks)),
                    hostname,
                    joined(&it.ports),
                    it.failures.to_string(),
                    task,
                ]
            },
        )?;
    }
    if rest.is_empty() {
        Ok(())
    } else {
        output::line(format_args!("and {} more; see --json", rest.len()))
    }
}

pub fn endpoints(endpoints: Vec<api::Endpoint>, format: Format) -> anyhow::Result<()> {
    if format.json {
        let json = |it: api::Endpoint| serde_json::json!({"index": it.index, "task_id": it.task_id, "hostname": it.hostname, "address": it.address, "ports": it.ports});
        return output::json(&endpoints.into_iter().map(json).collect::<Vec<_>>());
    }
    endpoints.iter().try_for_each(|it| {
        let addresses: Vec<_> =
            it.ports.iter().map(|&port| allot_jobs::host_and_port(&it.address, port)).collect();
        output::line(non_empty(addresses.join(" ")).unwrap_or(it.address.clone()))
    })
}
