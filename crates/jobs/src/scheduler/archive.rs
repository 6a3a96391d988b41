//! What the master's archive learns of jobs, and which ended jobs leave the scheduler for it.
//!
//! Events and runs are derived from each change of a job's snapshot, and are stored with it. So
//! each is recorded once, whatever fails.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_proto::store::archive_entry::Entry;
use allot_proto::store::{ArchiveEntry, JobLeft};
use allot_sdk::api::{self, JobKind, JobState};
use allot_sdk::{Principal, Time};

use super::admission::{BYTES, JOBS};
use super::job::{Job, State};
use super::run::Run;
use super::run_views::{describe_end, index_ranges, parts_mut, progress};
use super::{Scheduler, framework_of, stored};
use crate::spec::Kind;

/// Ended jobs leave once an owner has more than this, so that new ones always find room.
const KEPT_JOBS: usize = JOBS * 9 / 10;
const KEPT_BYTES: usize = BYTES * 3 / 4;
/// A job is marked this long before it leaves, so that the mark is stored first.
const MARKED_FOR: Duration = Duration::from_millis(200);
const FAILED_RANGES: usize = 1000;

/// The entries for a change to one of an owner's notes. A missing note is empty.
pub fn archive_entries(
    owner: Option<&Principal>,
    key: &str,
    [old, new]: [&[u8]; 2],
    now: Time,
) -> Vec<ArchiveEntry> {
    let Some(job) = key.strip_prefix("job.") else { return Vec::new() };
    let (Ok(before), Ok(mut after)) = (stored::read_state(old), stored::read_state(new)) else {
        return Vec::new();
    };
    let mut log = Log { job, owner, now, entries: Vec::new() };
    if new.is_empty() {
        // The end of a removed job's last run is never stored.
        after = before.clone();
        for run in after.runs.iter_mut().filter(|it| it.ended_at.is_none()) {
            (run.ended_at, run.is_cancelled) = (Some(now), true);
        }
    }
    log.runs(&before, &after);
    log.updates(&before, &after);
    if after.notifications.given_up > before.notifications.given_up {
        let why = &after.notifications.error;
        log.event(
            "notification_failed",
            format!("a notification of job {job} was given up: {why}"),
        );
    }
    if new.is_empty() {
        log.add(Entry::JobLeft(JobLeft { job: job.into(), is_archived: before.is_archived }));
    } else if old.is_empty() {
        // An archived job of this name is no longer the latest.
        log.add(Entry::JobLeft(JobLeft { job: job.into(), is_archived: false }));
    }
    log.entries
}

struct Log<'a> {
    job: &'a str,
    owner: Option<&'a Principal>,
    now: Time,
    entries: Vec<ArchiveEntry>,
}

impl Log<'_> {
    fn owner(&self) -> String {
        self.owner.map(ToString::to_string).unwrap_or_default()
    }

    fn add(&mut self, entry: Entry) {
        self.entries.push(ArchiveEntry { tenant: self.owner(), entry: Some(entry) });
    }

    fn event(&mut self, what: &str, message: String) {
        self.add(Entry::Event(api::ClusterEvent {
            time_unix_micros: self.now.as_micros(),
            kind: "job".into(),
            what: what.into(),
            framework_name: framework_of(&self.owner.cloned()),
            job: self.job.into(),
            message,
            ..Default::default()
        }));
    }

    fn runs(&mut self, before: &State, after: &State) {
        let job = self.job;
        for run in &after.runs {
            let number = run.number;
            let earlier = before.runs.iter().find(|it| it.number == number).map(|it| it.ended_at);
            if earlier == Some(run.ended_at) {
                continue;
            }
            if earlier != Some(None) {
                let again = if earlier.is_some() { " again" } else { "" };
                self.event("run_started", format!("run {number} of job {job} has started{again}"));
            }
            if run.ended_at.is_some() {
                self.end_of(run);
            }
        }
        for _ in before.skipped_runs..after.skipped_runs.min(before.skipped_runs + 100) {
            let has_run = after.runs.iter().any(|it| it.ended_at.is_none());
            let why = if has_run { "an earlier run is still going" } else { "its time was missed" };
            self.event("run_skipped", format!("a run of job {job} was skipped: {why}"));
        }
    }

    fn end_of(&mut self, run: &Run) {
        let mut view = run.view();
        for (view, step) in parts_mut(&mut view).into_iter().zip(&run.steps) {
            view.failed = index_ranges(&step.batch.within_count(&step.batch.failed));
            view.failed.truncate(FAILED_RANGES / run.steps.len());
        }
        let what = match view.state() {
            JobState::Succeeded => "run_succeeded",
            JobState::Failed => "run_failed",
            _ => "run_stopped",
        };
        self.event(what, describe_end(self.job, &view));
        let (job, owner) = (self.job.into(), self.owner());
        self.add(Entry::Run(api::PastRun { job, owner, run: Some(view), is_job_archived: false }));
    }

    fn updates(&mut self, before: &State, after: &State) {
        let job = self.job;
        let rollback =
            after.rolled_back.as_ref().filter(|_| before.rolled_back != after.rolled_back);
        let made = after.revisions_made;
        let has_begun = after.update.is_some() || rollback.is_some_and(|it| it.0 == made);
        if has_begun && made != before.revisions_made && before.revisions_made != 0 {
            let message = match after.edits.last().and_then(|it| it.restores) {
                Some(old) => {
                    format!("job {job} is being rolled back to revision {old}, as revision {made}")
                }
                None => format!("job {job} is being updated to revision {made}"),
            };
            self.event("update_began", message);
        }
        if let Some((revision, why)) = rollback {
            let message =
                format!("revision {revision} of job {job} was rolled back, because {why}");
            self.event("update_rolled_back", message);
        } else if before.update.is_some() && after.update.is_none() {
            self.event("update_ended", format!("job {job} is at revision {}", after.revision));
        }
    }
}

/// The view of a job that has moved to the archive, from its runs, the latest first.
pub fn archived_view(runs: Vec<api::PastRun>) -> Option<api::JobView> {
    let api::PastRun { job, owner, run, .. } =
        runs.first().filter(|it| it.is_job_archived)?.clone();
    let latest = run?;
    let own = runs.into_iter().filter(|it| it.owner == owner);
    Some(api::JobView {
        name: job,
        kind: JobKind::Batch.into(),
        framework: framework_of(&owner.parse().ok()),
        state: latest.state,
        summary: format!("{}; moved to the archive", progress(&latest, "")),
        count: latest.count,
        done: latest.succeeded_count,
        changed_unix_micros: latest.ended_unix_micros(),
        runs: own.filter_map(|it| it.run).collect(),
        owner,
        ..Default::default()
    })
}

impl Job {
    /// When a batch job that has nothing more to do has ended.
    pub(super) fn ended_at(&self) -> Option<Time> {
        let is_idle = matches!(self.spec().kind, Kind::Batch)
            && self.state.notifications.pending.is_empty()
            && !(self.has_tasks() || self.state.run_is_queued || self.state.is_removed);
        self.latest_run()?.ended_at.filter(|_| is_idle)
    }
}

impl Scheduler {
    /// Marks the jobs that ended first, until the others leave room for new ones.
    pub(super) fn archive_surplus(&mut self, now: Time) {
        let staying = || self.jobs.values().filter(|it| !it.state.is_archived);
        let mut jobs = staying().count();
        let mut bytes: usize = staying().map(Job::stored_bytes).sum();
        if jobs <= KEPT_JOBS && bytes <= KEPT_BYTES {
            return;
        }
        let waiting = self.jobs.values().filter(|it| !it.state.has_started);
        let awaited: BTreeSet<_> = waiting.flat_map(|it| &it.spec().message.after).collect();
        let ended = staying().filter(|it| !awaited.contains(&it.name));
        let ended: BTreeSet<_> =
            ended.filter_map(|it| Some((it.ended_at()?, it.name.clone()))).collect();
        for (_, name) in ended {
            let is_crowded = jobs > KEPT_JOBS || bytes > KEPT_BYTES;
            let Some(job) = self.jobs.get_mut(&name).filter(|_| is_crowded) else { return };
            jobs -= 1;
            bytes -= job.stored_bytes();
            job.state.is_archived = true;
            job.leaves_at = Some(now + MARKED_FOR);
            self.dirty.insert(name);
        }
    }
}
