//! The stored format of jobs, as notes of the owner's framework. `job.NAME` is a snapshot of the
//! state, `log.NAME.SEGMENT` has the task ends since then, and `spec.NAME.REVISION` is each spec.
//!
//! Later releases read these, so never reuse a field number.

use std::collections::BTreeMap;

use allot_sdk::batch::Attempts;
use allot_sdk::{Indices, Invalid, NoteLog, Time, api};
use prost::Message;

use super::end_log;
use super::job::{Job, Revision, State, Update};
use super::run::{RevisionProgress, Run, UNKNOWN_REVISION};
use super::store::Saved;
use crate::spec::Spec;

#[derive(Message)]
struct StoredRevision {
    #[prost(message, optional, tag = "1")]
    spec: Option<api::JobSpec>,
    #[prost(uint64, tag = "2")]
    generation: u64,
    #[prost(uint64, optional, tag = "3")]
    work: Option<u64>,
}

#[derive(Message)]
struct StoredState {
    #[prost(uint64, tag = "1")]
    count: u64,
    #[prost(uint64, tag = "2")]
    revision: u64,
    #[prost(uint64, optional, tag = "3")]
    previous: Option<u64>,
    #[prost(uint64, tag = "4")]
    revisions_made: u64,
    #[prost(uint64, tag = "5")]
    changed_unix_micros: u64,
    #[prost(bool, tag = "6")]
    has_started: bool,
    #[prost(bool, tag = "7")]
    is_stopped: bool,
    #[prost(bool, tag = "8")]
    is_removed: bool,
    #[prost(message, optional, tag = "9")]
    update: Option<StoredUpdate>,
    #[prost(uint64, optional, tag = "10")]
    rolled_back_revision: Option<u64>,
    #[prost(string, tag = "11")]
    rolled_back_because: String,
    #[prost(message, repeated, tag = "12")]
    runs: Vec<StoredRun>,
    #[prost(uint64, optional, tag = "13")]
    next_run_unix_micros: Option<u64>,
    #[prost(bool, tag = "14")]
    run_is_queued: bool,
    #[prost(uint64, tag = "15")]
    skipped_runs: u64,
    #[prost(string, tag = "16")]
    last_failure: String,
    #[prost(uint64, tag = "17")]
    work_changed_in: u64,
    #[prost(uint64, optional, tag = "18")]
    last_due_unix_micros: Option<u64>,
    #[prost(uint64, tag = "19")]
    epoch: u64,
}

#[derive(Message)]
struct StoredUpdate {
    #[prost(uint64, tag = "1")]
    from: u64,
    #[prost(uint64, tag = "2")]
    from_count: u64,
    #[prost(uint64, repeated, tag = "3")]
    selected: Vec<u64>,
    #[prost(uint64, tag = "4")]
    failures: u64,
}

#[derive(Message)]
struct StoredRun {
    #[prost(uint64, tag = "1")]
    number: u64,
    #[prost(uint64, tag = "2")]
    count: u64,
    #[prost(uint64, tag = "3")]
    started_unix_micros: u64,
    #[prost(uint64, optional, tag = "4")]
    ended_unix_micros: Option<u64>,
    #[prost(bool, tag = "5")]
    is_cancelled: bool,
    #[prost(uint64, repeated, tag = "6")]
    ended: Vec<u64>,
    #[prost(uint64, repeated, tag = "7")]
    failed: Vec<u64>,
    #[prost(uint64, optional, tag = "8")]
    total_succeeded: Option<u64>,
    #[prost(uint64, optional, tag = "9")]
    total_failed: Option<u64>,
    #[prost(message, repeated, tag = "10")]
    attempts: Vec<StoredAttempt>,
    #[prost(bool, tag = "11")]
    is_given_up: bool,
    #[prost(message, repeated, tag = "12")]
    revisions: Vec<StoredRevisionProgress>,
}

#[derive(Message)]
struct StoredRevisionProgress {
    #[prost(uint64, tag = "1")]
    revision: u64,
    #[prost(uint64, tag = "2")]
    work: u64,
    #[prost(uint64, repeated, tag = "3")]
    ended: Vec<u64>,
}

#[derive(Message)]
struct StoredAttempt {
    #[prost(uint64, tag = "1")]
    index: u64,
    #[prost(uint32, tag = "2")]
    failures: u32,
    #[prost(string, tag = "3")]
    last_tag: String,
    #[prost(uint32, tag = "4")]
    interruptions: u32,
}

pub fn encode_state(state: State, epoch: u64) -> Vec<u8> {
    let attempts = |run: &Run| {
        let attempt = |(&index, last_tag): (&u64, &String)| {
            let Attempts { failures, interruptions, .. } = run.batch.attempts(index);
            StoredAttempt { index, failures, last_tag: last_tag.clone(), interruptions }
        };
        run.last_tags.iter().map(attempt).collect()
    };
    let under = |(revision, RevisionProgress { work, ended })| StoredRevisionProgress {
        revision,
        work,
        ended: ended.to_lengths(),
    };
    let run = |it: Run| StoredRun {
        number: it.number,
        count: it.batch.count,
        started_unix_micros: it.started_at.as_micros(),
        ended_unix_micros: it.ended_at.map(Time::as_micros),
        is_cancelled: it.is_cancelled,
        ended: it.batch.ended.to_lengths(),
        failed: it.batch.failed.to_lengths(),
        total_succeeded: it.totals.map(|it| it.0),
        total_failed: it.totals.map(|it| it.1),
        attempts: attempts(&it),
        is_given_up: it.batch.is_aborted,
        revisions: it.revisions.into_iter().map(under).collect(),
    };
    let (rolled_back_revision, because) = state.rolled_back.unzip();
    StoredState {
        count: state.count,
        revision: state.revision,
        previous: state.previous,
        revisions_made: state.revisions_made,
        changed_unix_micros: state.changed_at.as_micros(),
        has_started: state.has_started,
        is_stopped: state.is_stopped,
        is_removed: state.is_removed,
        update: state.update.map(|Update { from, from_count, selected, failures }| StoredUpdate {
            from,
            from_count,
            selected: selected.to_lengths(),
            failures,
        }),
        rolled_back_revision,
        rolled_back_because: because.unwrap_or_default(),
        runs: state.runs.into_iter().map(run).collect(),
        next_run_unix_micros: state.next_run.map(Time::as_micros),
        run_is_queued: state.run_is_queued,
        skipped_runs: state.skipped_runs,
        last_failure: state.last_failure,
        work_changed_in: state.work_changed_in,
        last_due_unix_micros: state.last_due.map(Time::as_micros),
        epoch,
    }
    .encode_to_vec()
}

fn read(stored: StoredState) -> Result<State, Invalid> {
    let indices = |lengths: &[u64]| {
        Indices::from_lengths(lengths, u64::MAX)
            .ok_or_else(|| Invalid::new("its ranges are malformed"))
    };
    let under = |StoredRevisionProgress { revision, work, ended }| {
        indices(&ended).map(|ended| (revision, RevisionProgress { work, ended }))
    };
    let run = |it: StoredRun| {
        let mut run = Run::new(it.number, it.count, Time::from_micros(it.started_unix_micros));
        run.ended_at = it.ended_unix_micros.map(Time::from_micros);
        run.is_cancelled = it.is_cancelled;
        run.totals = it.total_succeeded.zip(it.total_failed);
        run.revisions = it.revisions.into_iter().map(under).collect::<Result<_, _>>()?;
        run.batch.ended = indices(&it.ended)?;
        run.batch.failed = indices(&it.failed)?;
        run.batch.is_aborted = it.is_given_up;
        for StoredAttempt { index, failures, last_tag, interruptions } in it.attempts {
            run.set_attempts(index, Some(last_tag), failures, interruptions);
        }
        Ok(run)
    };
    let update = |StoredUpdate { from, from_count, selected, failures }| {
        indices(&selected).map(|selected| Update { from, from_count, selected, failures })
    };
    Ok(State {
        count: stored.count,
        revision: stored.revision,
        previous: stored.previous,
        revisions_made: stored.revisions_made,
        changed_at: Time::from_micros(stored.changed_unix_micros),
        has_started: stored.has_started,
        is_stopped: stored.is_stopped,
        is_removed: stored.is_removed,
        update: stored.update.map(update).transpose()?,
        rolled_back: stored.rolled_back_revision.zip(Some(stored.rolled_back_because)),
        runs: stored.runs.into_iter().map(run).collect::<Result<_, Invalid>>()?,
        next_run: stored.next_run_unix_micros.map(Time::from_micros),
        run_is_queued: stored.run_is_queued,
        skipped_runs: stored.skipped_runs,
        last_failure: stored.last_failure,
        work_changed_in: stored.work_changed_in,
        last_due: stored.last_due_unix_micros.map(Time::from_micros),
    })
}

pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Invalid> {
    M::decode(bytes).map_err(|why| Invalid::new(why.to_string()))
}

pub fn read_all(notes: &BTreeMap<String, &[u8]>) -> Vec<(String, Result<Job, Invalid>)> {
    let read_job = |name: &str, bytes: &[u8]| {
        let snapshot: StoredState = decode(bytes)?;
        let segment = |number| notes.get(&format!("log.{name}.{number}"));
        let (log, ends) = NoteLog::read(snapshot.epoch, segment);
        let mut state = read(snapshot)?;
        end_log::replay(&ends, &mut state)?;
        let prefix = format!("spec.{name}.");
        let mut revisions = BTreeMap::new();
        for (number, bytes) in notes
            .range(prefix.clone()..)
            .map_while(|(key, it)| Some((key.strip_prefix(&prefix)?, it)))
        {
            let StoredRevision { spec, generation, work } = decode(bytes)?;
            let number = number.parse().map_err(|why| Invalid::value("revision", number, why))?;
            let spec = Spec::read_stored(spec.unwrap_or_default())?;
            revisions.insert(number, Revision::new(spec, generation, work.unwrap_or(generation)));
        }
        let needed =
            [Some(state.revision), state.previous, state.update.as_ref().map(|it| it.from)];
        if let Some(number) = needed.into_iter().flatten().find(|it| !revisions.contains_key(it)) {
            return Err(Invalid::new(format!("its revision {number} is missing")));
        }
        // Release 0.1 stored no revisions in a run. Its ended indices are taken to have run the
        // present work.
        let work = revisions[&state.revision].work;
        for run in state.runs.iter_mut().filter(|it| it.totals.is_none() && it.revisions.is_empty())
        {
            run.revision_progress(UNKNOWN_REVISION, work).ended = run.batch.ended.clone();
        }
        let saved = Saved::as_read(&mut state, revisions.keys().copied().collect(), log);
        Ok(Job { saved, ..Job::new(name.into(), revisions, state) })
    };
    let jobs = notes.iter().filter_map(|(key, bytes)| Some((key.strip_prefix("job.")?, bytes)));
    jobs.map(|(name, bytes)| (name.into(), read_job(name, bytes))).collect()
}

pub fn encode_revision(revision: &Revision) -> Vec<u8> {
    let Revision { spec, generation, work, template: _ } = revision;
    let spec = Some(spec.message.clone());
    StoredRevision { spec, generation: *generation, work: Some(*work) }.encode_to_vec()
}
