//! A run's progress, and the notes in which it is stored for `allot attach`.
//!
//! The record of ended tasks is exact, because it is stored before each end is acknowledged. Output
//! is recorded as shown only after it has been written, so an attach may repeat output but never
//! skips any.
//!
//! `allot-run.progress` is a snapshot, and `allot-run.log.N` are the segments of its [`NoteLog`].

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::Indices;
use allot_proto::store::{RunLog, RunLogEntry, RunOffsets, RunSnapshot, RunTotals};
use allot_sdk::batch::{Attempts, Batch, Decision, EndCause, Policy};
use allot_sdk::{Error, Framework, NoteKey, NoteLog, Stream};
use parking_lot::Mutex;
use prost::Message;

use super::attempt::Attempt;
use super::spec::RunSpec;

/// This many offsets fit in one note. After an attach, any further task's output is shown from its
/// start.
const MAX_OFFSETS: usize = 10_000;
/// Half of the notes that a framework may have.
const MAX_SEGMENTS: usize = allot_sdk::limits::NOTES / 2;

fn key(name: &str) -> NoteKey {
    name.parse().expect("the keys are valid")
}

/// A framework with this note is a run.
pub fn spec_key() -> NoteKey {
    key("allot-run.spec")
}

fn progress_key() -> NoteKey {
    key("allot-run.progress")
}

fn segment_key(number: usize) -> NoteKey {
    key(&format!("allot-run.log.{number}"))
}

fn offsets_key() -> NoteKey {
    key("allot-run.offsets")
}

#[derive(Default)]
pub struct Progress {
    pub batch: Batch,
    /// The notes keep only the number of failed indices, so those of earlier clients are not in
    /// `batch.failed`.
    earlier_failures: u64,
    /// The exit code of the task that ended last.
    pub exit_code: u8,
    /// The run's exit code, once it has been told to stop.
    pub stopped: Option<u8>,
    pub shown: Shown,
    log: NoteLog,
    /// The indices at which an attempt has ended since the last save.
    unsaved: Indices,
    /// As last saved.
    saved_totals: RunTotals,
}

/// Which output has been written to the terminal. The console's thread updates it.
#[derive(Clone, Default)]
pub struct Shown(Arc<Mutex<ShownState>>);

#[derive(Default)]
struct ShownState {
    /// The indices that have ended, and whose output has all been shown.
    complete: Indices,
    /// The part of `complete` that was added since the last save.
    unsaved: Indices,
    /// For the other indices, how many bytes of stdout and of stderr have been shown.
    offsets: BTreeMap<Attempt, [u64; 2]>,
    has_gaps: bool,
}

fn attempts(failures: u32, requeues: u32) -> Attempts {
    Attempts { failures, requeues, ..Attempts::default() }
}

impl Shown {
    pub fn offsets(&self, attempt: Attempt) -> [u64; 2] {
        self.0.lock().offsets.get(&attempt).copied().unwrap_or_default()
    }

    pub fn advance(&self, attempt: Attempt, stream: Stream, offset: u64) {
        let mut shown = self.0.lock();
        if !shown.complete.contains(attempt.index) {
            let offsets = shown.offsets.entry(attempt).or_default();
            offsets[usize::from(stream == Stream::Stderr)] = offset;
        }
    }

    /// Records that the index has ended, and that all its output has been shown.
    pub fn finish(&self, index: u64) {
        let mut shown = self.0.lock();
        shown.complete.insert(index);
        shown.unsaved.insert(index);
        let first = |index| Attempt { index, counts: Attempts::default() };
        shown.offsets.extract_if(first(index)..first(index + 1), |_, _| true).for_each(drop);
    }

    /// Records that some output is lost.
    pub fn mark_incomplete(&self) {
        self.0.lock().has_gaps = true;
    }

    pub fn has_gaps(&self) -> bool {
        self.0.lock().has_gaps
    }

    pub fn complete(&self) -> Indices {
        self.0.lock().complete.clone()
    }
}

impl Progress {
    pub fn new(batch: Batch) -> Self {
        Self { batch, ..Self::default() }
    }

    /// How many indices have failed for good.
    pub fn failed(&self) -> u64 {
        self.earlier_failures + self.batch.failed.count()
    }

    /// The earliest attempt at an index whose end has not been recorded.
    pub fn due(&self, index: u64) -> Attempt {
        Attempt { index, counts: self.batch.attempts(index) }
    }

    pub fn record_end(&mut self, policy: &Policy, index: u64, cause: EndCause) -> Decision {
        self.unsaved.insert(index);
        self.batch.record_end(policy, index, cause)
    }

    pub fn save(&mut self, framework: &Framework) -> Result<(), Error> {
        self.writes().into_iter().try_for_each(|(key, value)| framework.set_note(key, value))
    }

    /// The notes to set for what has changed. They are ordered so that the progress stays readable
    /// if only the first few are stored.
    fn writes(&mut self) -> Vec<(NoteKey, Vec<u8>)> {
        let shown = std::mem::take(&mut self.shown.0.lock().unsaved);
        let ended = std::mem::take(&mut self.unsaved);
        let totals = RunTotals {
            failed: self.failed(),
            exit_code: self.exit_code.into(),
            stopped: self.stopped.map(u32::from),
            has_gaps: self.shown.has_gaps(),
        };
        let has_same_totals = std::mem::replace(&mut self.saved_totals, totals) == totals;
        if has_same_totals && shown.is_empty() && ended.is_empty() {
            return Vec::new();
        }
        let end = |index| {
            let Attempts { failures: retry, requeues: revocations, .. } =
                self.batch.attempts(index);
            RunLogEntry { index, is_done: self.batch.ended.contains(index), retry, revocations }
        };
        let changes = RunLog {
            ends: ended.ranges().flatten().map(end).collect(),
            shown: shown.ranges().flatten().collect(),
            totals: Vec::new(),
        };
        let latest = RunLog { totals: vec![totals], ..RunLog::default() };
        match self.log.append(&changes.encode_to_vec(), &latest.encode_to_vec(), MAX_SEGMENTS) {
            Some((number, segment)) => vec![(segment_key(number), segment)],
            None => self.snapshot(totals),
        }
    }

    fn snapshot(&mut self, totals: RunTotals) -> Vec<(NoteKey, Vec<u8>)> {
        let RunTotals { failed, exit_code, stopped, has_gaps } = totals;
        let counts = |count: fn(Attempts) -> u32| {
            let all = self.batch.all_attempts().map(|(index, it)| (index, count(it)));
            all.filter(|&(_, count)| count != 0).collect()
        };
        let mut stored = RunSnapshot {
            done: self.batch.ended.to_lengths(),
            failed,
            retries: counts(|it| it.failures),
            revocations: counts(|it| it.requeues),
            exit_code,
            stopped,
            shown: self.shown.0.lock().complete.to_lengths(),
            has_gaps,
            epoch: self.log.next_epoch(),
        };
        let bytes = stored.encoded_len();
        stored.done.extend(NoteLog::may_follow(bytes).then_some(0));
        let removals = self.log.restart(bytes).map(|number| (segment_key(number), Vec::new()));
        std::iter::once((progress_key(), stored.encode_to_vec())).chain(removals).collect()
    }

    /// The offsets are read first and stored last. So an index that is missing from them because it
    /// has finished is already stored as complete.
    pub fn save_with_offsets(&mut self, framework: &Framework) -> Result<(), Error> {
        let row = |(it, offsets): (&Attempt, &[u64; 2])| {
            let Attempts { failures, requeues, drops, .. } = it.counts;
            [it.index, failures.into(), requeues.into(), drops.into(), offsets[0], offsets[1]]
        };
        let rows = self.shown.0.lock().offsets.iter().take(MAX_OFFSETS).flat_map(row).collect();
        self.save(framework)?;
        framework.set_note(offsets_key(), RunOffsets { rows }.encode_to_vec())
    }

    /// `None` if the notes are not those of a run.
    pub fn read(note: impl Fn(NoteKey) -> Arc<[u8]>) -> Option<(RunSpec, Self)> {
        let spec = RunSpec::decode(&note(spec_key()))?;
        let mut stored = RunSnapshot::decode(&*note(progress_key())).ok()?;
        if stored.done.len() % 2 == 1 {
            stored.done.pop().filter(|&mark| mark == 0)?;
        }
        let segment = |number| Some(note(segment_key(number))).filter(|it| !it.is_empty());
        let (log, changes) = NoteLog::read(stored.epoch, segment);
        let changes = RunLog::decode(&*changes).ok()?;
        let RunSnapshot { failed, exit_code, stopped, has_gaps, .. } = stored;
        let totals = changes.totals.last().copied();
        let totals = totals.unwrap_or(RunTotals { failed, exit_code, stopped, has_gaps });
        let mut offsets = BTreeMap::new();
        for row in RunOffsets::decode(&*note(offsets_key())).ok()?.rows.chunks(6) {
            let &[index, retry, revocations, drops, stdout, stderr] = row else { return None };
            let mut counts = attempts(retry.try_into().ok()?, revocations.try_into().ok()?);
            counts.drops = drops.try_into().ok()?;
            offsets.insert(Attempt { index, counts }, [stdout, stderr]);
        }
        let within_run = |index| Some(index).filter(|&it| it < spec.count);
        let mut complete = Indices::from_lengths(&stored.shown, spec.count)?;
        for index in changes.shown {
            complete.insert(within_run(index)?);
        }
        offsets.retain(|attempt, _| !complete.contains(attempt.index));
        let shown =
            ShownState { complete, offsets, has_gaps: totals.has_gaps, ..Default::default() };
        let mut batch = spec.new_batch();
        batch.ended.insert_all(&Indices::from_lengths(&stored.done, spec.count)?);
        for &index in stored.retries.keys().chain(stored.revocations.keys()) {
            let count = |counts: &BTreeMap<u64, u32>| counts.get(&index).copied().unwrap_or(0);
            batch.set_attempts(index, attempts(count(&stored.retries), count(&stored.revocations)));
        }
        for RunLogEntry { index, is_done, retry, revocations } in changes.ends {
            batch.set_attempts(within_run(index)?, attempts(retry, revocations));
            if is_done {
                batch.ended.insert(index);
            }
        }
        let progress = Self {
            batch,
            earlier_failures: totals.failed,
            exit_code: totals.exit_code.try_into().ok()?,
            stopped: totals.stopped.map(u8::try_from).transpose().ok()?,
            shown: Shown(Arc::new(Mutex::new(shown))),
            log,
            unsaved: Indices::default(),
            saved_totals: totals,
        };
        Some((spec, progress))
    }
}

#[cfg(test)]
mod tests;
