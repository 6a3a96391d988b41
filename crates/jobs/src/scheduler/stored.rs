//! Converts jobs to and from their notes, whose format is in `proto/allot/store/jobs.proto`.

use std::collections::BTreeMap;

use allot_proto::store::{
    JobAttempts, JobLog, JobLogEntry, JobRevision, JobRun, JobRunRevision, JobSnapshot, JobUpdate,
};
use allot_sdk::batch::Attempts;
use allot_sdk::{Indices, Invalid, NoteLog, Time};
use prost::Message;

use super::job::{Job, Revision, State, Update};
use super::run::{RevisionProgress, Run, UNKNOWN_REVISION};
use super::store::Saved;
use crate::spec::Spec;

pub fn encode_state(state: State, epoch: u64) -> Vec<u8> {
    let attempts = |run: &Run| {
        let attempt = |(&index, last_tag): (&u64, &String)| {
            let Attempts { failures, interruptions, .. } = run.batch.attempts(index);
            JobAttempts { index, failures, last_tag: last_tag.clone(), interruptions }
        };
        run.last_tags.iter().map(attempt).collect()
    };
    let under = |(revision, RevisionProgress { work, ended })| JobRunRevision {
        revision,
        work,
        ended: ended.to_lengths(),
    };
    let run = |it: Run| JobRun {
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
    JobSnapshot {
        count: state.count,
        revision: state.revision,
        previous: state.previous,
        revisions_made: state.revisions_made,
        changed_unix_micros: state.changed_at.as_micros(),
        has_started: state.has_started,
        is_stopped: state.is_stopped,
        is_removed: state.is_removed,
        is_archived: state.is_archived,
        update: state.update.map(|Update { from, from_count, selected, failures }| JobUpdate {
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

fn read(stored: JobSnapshot) -> Result<State, Invalid> {
    let indices = |lengths: &[u64]| {
        Indices::from_lengths(lengths, u64::MAX)
            .ok_or_else(|| Invalid::new("its ranges are malformed"))
    };
    let under = |JobRunRevision { revision, work, ended }| {
        indices(&ended).map(|ended| (revision, RevisionProgress { work, ended }))
    };
    let run = |it: JobRun| {
        let mut run = Run::new(it.number, it.count, Time::from_micros(it.started_unix_micros));
        run.ended_at = it.ended_unix_micros.map(Time::from_micros);
        run.is_cancelled = it.is_cancelled;
        run.totals = it.total_succeeded.zip(it.total_failed);
        run.revisions = it.revisions.into_iter().map(under).collect::<Result<_, _>>()?;
        run.batch.ended = indices(&it.ended)?;
        run.batch.failed = indices(&it.failed)?;
        run.batch.is_aborted = it.is_given_up;
        for JobAttempts { index, failures, last_tag, interruptions } in it.attempts {
            run.set_attempts(index, Some(last_tag), failures, interruptions);
        }
        Ok(run)
    };
    let update = |JobUpdate { from, from_count, selected, failures }| {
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
        is_archived: stored.is_archived,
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

fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Invalid> {
    M::decode(bytes).map_err(|why| Invalid::new(why.to_string()))
}

/// The state in a snapshot, without its log.
pub fn read_state(snapshot: &[u8]) -> Result<State, Invalid> {
    read(decode(snapshot)?)
}

pub fn read_all(notes: &BTreeMap<String, &[u8]>) -> Vec<(String, Result<Job, Invalid>)> {
    let read_job = |name: &str, bytes: &[u8]| {
        let snapshot: JobSnapshot = decode(bytes)?;
        let segment = |number| notes.get(&format!("log.{name}.{number}"));
        let (log, ends) = NoteLog::read(snapshot.epoch, segment);
        let mut state = read(snapshot)?;
        replay(&ends, &mut state)?;
        let prefix = format!("spec.{name}.");
        let mut revisions = BTreeMap::new();
        for (number, bytes) in notes
            .range(prefix.clone()..)
            .map_while(|(key, it)| Some((key.strip_prefix(&prefix)?, it)))
        {
            let JobRevision { spec, generation, work } = decode(bytes)?;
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
    JobRevision { spec, generation: *generation, work: Some(*work) }.encode_to_vec()
}

/// The state of an index after one of its tasks, which ran `revision`, has ended.
pub fn log_entry(run: &Run, index: u64, revision: u64) -> JobLogEntry {
    let attempts = run.batch.attempts(index);
    JobLogEntry {
        run: run.number,
        index,
        ended_under: run.batch.ended.contains(index).then_some(revision),
        has_failed: run.batch.failed.contains(index),
        last_tag: run.last_tags.get(&index).cloned(),
        failures: attempts.failures,
        interruptions: attempts.interruptions,
    }
}

/// Applies the log to a snapshot. The snapshot has every run and revision that the log names,
/// because adding one always writes a new snapshot.
fn replay(log: &[u8], state: &mut State) -> Result<(), Invalid> {
    let JobLog { ends, last_failure } = decode(log)?;
    let mismatch = || Invalid::new("its log does not match its snapshot");
    for JobLogEntry { run, index, ended_under, has_failed, last_tag, failures, interruptions } in
        ends
    {
        let run = state.runs.iter_mut().find(|it| it.number == run).ok_or_else(mismatch)?;
        if let Some(revision) = ended_under {
            run.batch.ended.insert(index);
            run.revisions.get_mut(&revision).ok_or_else(mismatch)?.ended.insert(index);
        }
        if has_failed {
            run.batch.failed.insert(index);
        }
        run.set_attempts(index, last_tag, failures, interruptions);
    }
    if let Some(text) = last_failure {
        state.last_failure = text;
    }
    Ok(())
}
