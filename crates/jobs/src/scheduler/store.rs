//! Decides which of a job's notes to write after a change. `stored` has their format.
//!
//! The end of a task is appended to the job's log, at a cost that does not depend on the size of
//! the job. Any other change writes a new snapshot.

use std::collections::BTreeSet;
use std::mem;

use allot_proto::store::{JobLog, JobLogEntry};
use allot_sdk::NoteLog;
use prost::Message;

use super::Effect;
use super::job::{Job, State};
use super::run::Run;
use super::stored::{encode_revision, encode_state};

/// What has been stored of a job so far.
#[derive(Clone, Default)]
pub struct Saved {
    /// The stored state without what the log records. `None` if the job is not stored.
    header: Option<State>,
    last_failure: String,
    revisions: BTreeSet<u64>,
    log: NoteLog,
    /// The ends since the last write.
    pub unsaved: Vec<JobLogEntry>,
    /// Must be set when a run's indices change other than by a task's end, because `header` does
    /// not show that.
    pub needs_snapshot: bool,
}

impl Saved {
    pub fn as_read(state: &mut State, revisions: BTreeSet<u64>, log: NoteLog) -> Self {
        let last_failure = state.last_failure.clone();
        Self { header: Some(header(state)), last_failure, revisions, log, ..Self::default() }
    }
}

/// A copy of the state without what the log records. `state` is unchanged afterwards.
fn header(state: &mut State) -> State {
    let runs = mem::take(&mut state.runs);
    let copy = State {
        runs: runs.iter().map(Run::header).collect(),
        last_failure: String::new(),
        ..state.clone()
    };
    state.runs = runs;
    copy
}

fn note(key: String, value: Vec<u8>) -> Effect {
    Effect::Store(key.parse().expect("a job's name and a number make a key"), value)
}

impl Job {
    /// How many log segments the job has beyond its first. These come from a budget that all of the
    /// owner's jobs share.
    pub fn extra_segments(&self) -> usize {
        self.saved.log.segments().saturating_sub(1)
    }

    /// Returns the writes for what has changed. They are ordered so that the job stays readable if
    /// only the first few are stored.
    pub fn store(&mut self, spare_segments: &mut usize) -> Vec<Effect> {
        let kept: BTreeSet<_> =
            self.revisions.keys().copied().filter(|_| !self.is_gone()).collect();
        let before = mem::replace(&mut self.saved.revisions, kept.clone());
        let spec =
            |job: &Job, number: &u64, value| note(format!("spec.{}.{number}", job.name), value);
        let mut effects: Vec<_> = (kept.difference(&before))
            .map(|number| spec(self, number, encode_revision(&self.revisions[number])))
            .collect();
        let allowed = *spare_segments + self.extra_segments();
        effects.extend(self.store_progress(1 + allowed));
        *spare_segments = allowed - self.extra_segments();
        effects.extend(before.difference(&kept).map(|number| spec(self, number, Vec::new())));
        effects
    }

    fn store_progress(&mut self, most_segments: usize) -> Vec<Effect> {
        let header = (!self.is_gone()).then(|| header(&mut self.state));
        let Self { saved, state, name, .. } = self;
        let segment = |number, value| note(format!("log.{name}.{number}"), value);
        let ends = mem::take(&mut saved.unsaved);
        let has_new_failure = saved.last_failure != state.last_failure;
        saved.last_failure.clone_from(&state.last_failure);
        if !mem::take(&mut saved.needs_snapshot) && header == saved.header {
            if header.is_none() || (ends.is_empty() && !has_new_failure) {
                return Vec::new();
            }
            // A service never starts a log: it has no ends to record, and may need its fourth note
            // for a spec.
            let latest =
                JobLog { ends: Vec::new(), last_failure: Some(state.last_failure.clone()) };
            let changes = JobLog { ends, last_failure: None }.encode_to_vec();
            if !changes.is_empty()
                && let Some((number, value)) =
                    saved.log.append(&changes, &latest.encode_to_vec(), most_segments)
            {
                return vec![segment(number, value)];
            }
        }
        saved.header = header;
        let is_kept = saved.header.is_some();
        let snapshot =
            if is_kept { encode_state(state.clone(), saved.log.next_epoch()) } else { Vec::new() };
        let removals = saved.log.restart(snapshot.len()).map(|number| segment(number, Vec::new()));
        let mut effects: Vec<_> = removals.collect();
        // A removed job's log is deleted before its snapshot. Otherwise a later job of the same
        // name could read it.
        let at = if is_kept { 0 } else { effects.len() };
        effects.insert(at, note(format!("job.{name}"), snapshot));
        effects
    }
}
