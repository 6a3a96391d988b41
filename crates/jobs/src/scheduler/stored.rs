//! Converts jobs to and from their notes, whose format is in `proto/allot/store/jobs.proto`.

use std::collections::BTreeMap;

use allot_proto::store::{
    JobAttempts, JobLog, JobLogEntry, JobRevision, JobRun, JobRunRevision, JobSnapshot, JobUpdate,
};
use allot_sdk::batch::Attempts;
use allot_sdk::{Indices, Invalid, NoteLog, Time};
use prost::Message;

use super::job::{Job, Revision, State, Update};
use super::run::{RevisionProgress, Run, StepRun, Totals, UNKNOWN_REVISION};
use super::store::Saved;
use crate::spec::Spec;

fn encode_step(step: StepRun) -> JobRun {
    let StepRun { name, batch, totals, last_tags, revisions, is_stale, since_revision } = step;
    let attempt = |(index, last_tag)| {
        let Attempts { failures, interruptions, .. } = batch.attempts(index);
        JobAttempts { index, failures, last_tag, interruptions }
    };
    let under = |(revision, RevisionProgress { work, ended })| JobRunRevision {
        revision,
        work,
        ended: ended.to_lengths(),
    };
    JobRun {
        step: name,
        count: batch.count,
        ended: batch.ended.to_lengths(),
        failed: batch.failed.to_lengths(),
        left_out: batch.left_out.to_lengths(),
        total_succeeded: totals.map(|it| it.succeeded),
        total_failed: totals.map(|it| it.failed),
        total_left_out: totals.map_or(0, |it| it.left_out),
        attempts: last_tags.into_iter().map(attempt).collect(),
        is_given_up: batch.is_aborted,
        revisions: revisions.into_iter().map(under).collect(),
        is_stale,
        since_revision,
        ..JobRun::default()
    }
}

fn encode_run(run: Run) -> JobRun {
    let is_pipeline = run.is_pipeline();
    let mut steps: Vec<_> = run.steps.into_iter().map(encode_step).collect();
    let only_step = steps.pop_if(|_| !is_pipeline).unwrap_or_default();
    JobRun {
        number: run.number,
        started_unix_micros: run.started_at.as_micros(),
        ended_unix_micros: run.ended_at.map(Time::as_micros),
        is_cancelled: run.is_cancelled,
        steps,
        ..only_step
    }
}

pub fn encode_state(state: State, epoch: u64) -> Vec<u8> {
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
        runs: state.runs.into_iter().map(encode_run).collect(),
        next_run_unix_micros: state.next_run.map(Time::as_micros),
        run_is_queued: state.run_is_queued,
        skipped_runs: state.skipped_runs,
        last_failure: state.last_failure,
        work_changed_in: state.work_changed_in,
        last_due_unix_micros: state.last_due.map(Time::as_micros),
        epoch,
        shares_name: state.shares_name,
        after_owners: (state.after_owners.into_iter())
            .map(|(name, owner)| (name, owner.map(|it| it.to_string()).unwrap_or_default()))
            .collect(),
        edits: state.edits,
        notifications: Some(state.notifications).filter(|it| it.made != 0),
        failed_runs: state.failed_runs,
        last_success_unix_micros: state.last_success.map(Time::as_micros),
        last_missed_unix_micros: state.last_missed.map(Time::as_micros),
    }
    .encode_to_vec()
}

fn indices(lengths: &[u64]) -> Result<Indices, Invalid> {
    Indices::from_lengths(lengths, u64::MAX).ok_or_else(|| Invalid::new("its ranges are malformed"))
}

fn read_step(it: JobRun) -> Result<StepRun, Invalid> {
    let under = |JobRunRevision { revision, work, ended }| {
        indices(&ended).map(|ended| (revision, RevisionProgress { work, ended }))
    };
    let mut step = StepRun::new(&it.step, it.count);
    let totals = it.total_succeeded.zip(it.total_failed);
    step.totals =
        totals.map(|(succeeded, failed)| Totals { succeeded, failed, left_out: it.total_left_out });
    step.revisions = it.revisions.into_iter().map(under).collect::<Result<_, _>>()?;
    step.is_stale = it.is_stale;
    step.since_revision = it.since_revision;
    step.batch.ended = indices(&it.ended)?;
    step.batch.failed = indices(&it.failed)?;
    step.batch.left_out = indices(&it.left_out)?;
    step.batch.is_aborted = it.is_given_up;
    for JobAttempts { index, failures, last_tag, interruptions } in it.attempts {
        step.set_attempts(index, Some(last_tag), failures, interruptions);
    }
    Ok(step)
}

fn read_run(it: JobRun) -> Result<Run, Invalid> {
    Ok(Run {
        number: it.number,
        started_at: Time::from_micros(it.started_unix_micros),
        ended_at: it.ended_unix_micros.map(Time::from_micros),
        is_cancelled: it.is_cancelled,
        steps: if it.steps.is_empty() {
            vec![read_step(it)?]
        } else {
            it.steps.into_iter().map(read_step).collect::<Result<_, _>>()?
        },
    })
}

fn read(stored: JobSnapshot) -> Result<State, Invalid> {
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
        runs: stored.runs.into_iter().map(read_run).collect::<Result<_, Invalid>>()?,
        next_run: stored.next_run_unix_micros.map(Time::from_micros),
        run_is_queued: stored.run_is_queued,
        skipped_runs: stored.skipped_runs,
        last_failure: stored.last_failure,
        work_changed_in: stored.work_changed_in,
        last_due: stored.last_due_unix_micros.map(Time::from_micros),
        shares_name: stored.shares_name,
        after_owners: (stored.after_owners.into_iter())
            .map(|(name, owner)| (name, owner.parse().ok()))
            .collect(),
        edits: stored.edits,
        notifications: stored.notifications.unwrap_or_default(),
        failed_runs: stored.failed_runs,
        last_success: stored.last_success_unix_micros.map(Time::from_micros),
        last_missed: stored.last_missed_unix_micros.map(Time::from_micros),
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
            let JobRevision { spec, generation, work, step_works } = decode(bytes)?;
            let number = number.parse().map_err(|why| Invalid::value("revision", number, why))?;
            let spec = Spec::read_stored(spec.unwrap_or_default())?;
            let works =
                if spec.is_pipeline() { step_works } else { vec![work.unwrap_or(generation)] };
            if works.len() != spec.steps.len() {
                return Err(Invalid::new(format!("its revision {number} is malformed")));
            }
            revisions.insert(number, Revision { spec, generation, works });
        }
        let needed =
            [Some(state.revision), state.previous, state.update.as_ref().map(|it| it.from)];
        if let Some(number) = needed.into_iter().flatten().find(|it| !revisions.contains_key(it)) {
            return Err(Invalid::new(format!("its revision {number} is missing")));
        }
        // Release 0.1 stored no revisions in a run. Its ended indices are taken to have run the
        // present work.
        let work = revisions[&state.revision].works[0];
        let plain =
            state.runs.iter_mut().filter(|it| !it.is_pipeline()).flat_map(|it| &mut it.steps);
        for step in plain.filter(|it| it.totals.is_none() && it.revisions.is_empty()) {
            step.revision_progress(UNKNOWN_REVISION, work).ended =
                step.batch.ended.without(&step.batch.left_out);
        }
        let saved = Saved::as_read(&mut state, revisions.keys().copied().collect(), log);
        Ok(Job { saved, ..Job::new(name.into(), revisions, state) })
    };
    let jobs = notes.iter().filter_map(|(key, bytes)| Some((key.strip_prefix("job.")?, bytes)));
    jobs.map(|(name, bytes)| (name.into(), read_job(name, bytes))).collect()
}

pub fn encode_revision(revision: &Revision) -> Vec<u8> {
    let Revision { spec, generation, works } = revision;
    let mut step_works = works.clone();
    let work = step_works.pop_if(|_| !spec.is_pipeline());
    let spec = Some(spec.message.clone());
    JobRevision { spec, generation: *generation, work, step_works }.encode_to_vec()
}

/// The state of an index after one of its tasks, which ran `revision`, has ended.
pub fn log_entry(run: u64, step: &StepRun, index: u64, revision: u64) -> JobLogEntry {
    let attempts = step.batch.attempts(index);
    JobLogEntry {
        run,
        step: step.name.clone(),
        index,
        ended_under: step.batch.ended.contains(index).then_some(revision),
        has_failed: step.batch.failed.contains(index),
        last_tag: step.last_tags.get(&index).cloned(),
        failures: attempts.failures,
        interruptions: attempts.interruptions,
    }
}

/// Applies the log to a snapshot. The snapshot has every run and revision that the log names,
/// because adding one always writes a new snapshot.
fn replay(log: &[u8], state: &mut State) -> Result<(), Invalid> {
    let JobLog { ends, last_failure } = decode(log)?;
    let mismatch = || Invalid::new("its log does not match its snapshot");
    for end in ends {
        let JobLogEntry {
            run,
            step,
            index,
            ended_under,
            has_failed,
            last_tag,
            failures,
            interruptions,
        } = end;
        let run = state.runs.iter_mut().find(|it| it.number == run).ok_or_else(mismatch)?;
        let step = run.steps.iter_mut().find(|it| it.name == step).ok_or_else(mismatch)?;
        if let Some(revision) = ended_under {
            step.batch.ended.insert(index);
            step.batch.left_out.remove(index);
            step.revisions.get_mut(&revision).ok_or_else(mismatch)?.ended.insert(index);
        }
        if has_failed {
            step.batch.failed.insert(index);
        }
        step.set_attempts(index, last_tag, failures, interruptions);
    }
    if let Some(text) = last_failure {
        state.last_failure = text;
    }
    Ok(())
}
