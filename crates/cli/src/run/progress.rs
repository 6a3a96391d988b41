//! How far a run has come, and the notes that keep it for `allot attach`.
//!
//! The count of ended tasks is exact: its note is set before each end is acknowledged. What has
//! been shown is noted after it is written, so output may be repeated but is not left out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allot_model::Indices;
use allot_sdk::{Error, Framework, NoteKey, Stream};
use prost::Message;

use super::attempt::Attempt;
use super::spec::RunSpec;

/// So many fit in a note. The output of any further task is shown again from its start.
const MOST_OFFSETS: usize = 10_000;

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

fn offsets_key() -> NoteKey {
    key("allot-run.offsets")
}

#[derive(Default)]
pub struct Progress {
    /// The indices that have succeeded, or failed for good.
    pub done: Indices,
    pub failed: u64,
    /// The retries spent on the other indices.
    retries: BTreeMap<u64, u32>,
    /// How often each of them has been revoked.
    revocations: BTreeMap<u64, u32>,
    /// That of the task that ended last.
    pub exit_code: u8,
    /// What the run ends with, once it has been told to stop.
    pub stopped: Option<u8>,
    pub shown: Shown,
}

/// What has reached the terminal. The console's thread adds to it.
#[derive(Clone, Default)]
pub struct Shown(Arc<Mutex<Marks>>);

#[derive(Default)]
struct Marks {
    whole: Indices,
    /// Bytes of stdout and stderr, for the other indices.
    offsets: BTreeMap<Attempt, [u64; 2]>,
    has_gaps: bool,
}

/// Another release may read these, so a tag is never used again.
#[derive(Message)]
struct StoredProgress {
    #[prost(uint64, repeated, tag = "1")]
    done: Vec<u64>,
    #[prost(uint64, tag = "2")]
    failed: u64,
    #[prost(btree_map = "uint64, uint32", tag = "3")]
    retries: BTreeMap<u64, u32>,
    #[prost(uint32, tag = "4")]
    exit_code: u32,
    #[prost(uint32, optional, tag = "5")]
    stopped: Option<u32>,
    #[prost(uint64, repeated, tag = "6")]
    shown: Vec<u64>,
    #[prost(btree_map = "uint64, uint32", tag = "7")]
    revocations: BTreeMap<u64, u32>,
    #[prost(bool, tag = "20")]
    has_gaps: bool,
}

#[derive(Message)]
struct StoredOffsets {
    /// For each attempt: its index, retry, revocations and drops, then its two offsets.
    #[prost(uint64, repeated, tag = "1")]
    rows: Vec<u64>,
}

impl Shown {
    fn lock(&self) -> MutexGuard<'_, Marks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn offsets(&self, attempt: Attempt) -> [u64; 2] {
        self.lock().offsets.get(&attempt).copied().unwrap_or_default()
    }

    pub fn advance(&self, attempt: Attempt, stream: Stream, offset: u64) {
        let mut marks = self.lock();
        if !marks.whole.contains(attempt.index) {
            let offsets = marks.offsets.entry(attempt).or_default();
            offsets[usize::from(stream == Stream::Stderr)] = offset;
        }
    }

    /// The index will write no more, and all that it wrote is shown.
    pub fn finish(&self, index: u64) {
        let mut marks = self.lock();
        marks.whole.insert(index);
        let at = |number| Attempt { index, retry: number, revocations: number, drops: number };
        marks.offsets.extract_if(at(0)..=at(u32::MAX), |_, _| true).for_each(drop);
    }

    /// Some output will never be shown.
    pub fn lose(&self) {
        self.lock().has_gaps = true;
    }

    pub fn has_gaps(&self) -> bool {
        self.lock().has_gaps
    }

    pub fn whole(&self) -> Indices {
        self.lock().whole.clone()
    }
}

impl Progress {
    /// The earliest try at an index whose end is not yet dealt with.
    pub fn due(&self, index: u64) -> Attempt {
        let count = |counts: &BTreeMap<u64, u32>| counts.get(&index).copied().unwrap_or(0);
        let (retry, revocations) = (count(&self.retries), count(&self.revocations));
        Attempt { index, retry, revocations, drops: 0 }
    }

    /// Records the try that follows at an index, or that none does.
    pub fn set_due(&mut self, index: u64, next: Option<Attempt>) {
        let (retry, revocations) = next.map_or((0, 0), |next| (next.retry, next.revocations));
        for (counts, count) in [(&mut self.retries, retry), (&mut self.revocations, revocations)] {
            match count {
                0 => counts.remove(&index),
                _ => counts.insert(index, count),
            };
        }
    }

    pub fn save(&self, framework: &Framework) -> Result<(), Error> {
        let shown = self.shown.lock().whole.to_lengths();
        let stored = StoredProgress {
            done: self.done.to_lengths(),
            failed: self.failed,
            retries: self.retries.clone(),
            revocations: self.revocations.clone(),
            exit_code: self.exit_code.into(),
            stopped: self.stopped.map(u32::from),
            shown,
            has_gaps: self.shown.has_gaps(),
        };
        framework.set_note(progress_key(), stored.encode_to_vec())
    }

    /// The offsets are taken first and sent last, so an index that has left them is noted as whole.
    pub fn save_with_offsets(&self, framework: &Framework) -> Result<(), Error> {
        let row = |(it, offsets): (&Attempt, &[u64; 2])| {
            let [retry, revocations, drops] = [it.retry, it.revocations, it.drops].map(u64::from);
            [it.index, retry, revocations, drops, offsets[0], offsets[1]]
        };
        let rows = self.shown.lock().offsets.iter().take(MOST_OFFSETS).flat_map(row).collect();
        self.save(framework)?;
        framework.set_note(offsets_key(), StoredOffsets { rows }.encode_to_vec())
    }

    /// `None` if the notes are not those of a run.
    pub fn load(framework: &Framework) -> Option<(RunSpec, Self)> {
        Self::read(|key| framework.note(&key).unwrap_or_default())
    }

    fn read(note: impl Fn(NoteKey) -> Arc<[u8]>) -> Option<(RunSpec, Self)> {
        let spec = RunSpec::decode(&note(spec_key()))?;
        let stored = StoredProgress::decode(&*note(progress_key())).ok()?;
        let mut offsets = BTreeMap::new();
        for row in StoredOffsets::decode(&*note(offsets_key())).ok()?.rows.chunks(6) {
            let &[index, retry, revocations, drops, stdout, stderr] = row else { return None };
            let (retry, drops) = (retry.try_into().ok()?, drops.try_into().ok()?);
            let revocations = revocations.try_into().ok()?;
            offsets.insert(Attempt { index, retry, revocations, drops }, [stdout, stderr]);
        }
        let whole = Indices::from_lengths(&stored.shown, spec.count)?;
        offsets.retain(|attempt, _| !whole.contains(attempt.index));
        let progress = Self {
            done: Indices::from_lengths(&stored.done, spec.count)?,
            failed: stored.failed,
            retries: stored.retries,
            revocations: stored.revocations,
            exit_code: stored.exit_code.try_into().ok()?,
            stopped: stored.stopped.map(u8::try_from).transpose().ok()?,
            shown: Shown(Arc::new(Mutex::new(Marks { whole, offsets, has_gaps: stored.has_gaps }))),
        };
        Some((spec, progress))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_notes_of_release_0_1_are_read() {
        let dir = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/notes/0.1");
        let note = |key: NoteKey| std::fs::read(dir.join(key.as_str())).unwrap().into();
        let (spec, progress) = Progress::read(note).unwrap();
        assert_eq!(
            (spec.name(), spec.task.command.argv.join(" ")),
            (Some("thumbs"), "./thumb -v".into())
        );
        assert_eq!(
            (spec.count, spec.retries, spec.priority, spec.program_is_missing),
            (10, 2, -3, true)
        );
        assert_eq!(spec.constraints, ["rack=r1".parse().unwrap()]);

        assert_eq!(Vec::from_iter(progress.done.ranges()), [0..3, 5..6]);
        assert_eq!((progress.failed, progress.exit_code, progress.stopped), (1, 7, Some(143)));
        let due = Attempt { index: 3, retry: 2, revocations: 1, drops: 0 };
        assert_eq!(progress.due(3), due);
        assert_eq!(
            (progress.shown.whole(), progress.shown.offsets(due)),
            (Indices::of(0..2), [400, 50])
        );
    }
}
