//! One run of a batch or cron job, and each step's progress in it.

use std::collections::{BTreeMap, BTreeSet};

use allot_sdk::batch::{Attempts, Batch};
use allot_sdk::{Indices, Time};

/// A step remembers the indices of at most this many revisions, the latest ones.
const REVISIONS: usize = 32;
/// A compacted step keeps a revision's indices only if they form at most this many ranges.
const RANGES_IN_HISTORY: usize = 20;
/// A compacted step that has not succeeded keeps its indices, so that it can be resumed, only if
/// they form at most this many ranges.
const RANGES_TO_RESUME: usize = 50;
/// Stands for the revision of a task that was launched by Allot 0.1.
pub const UNKNOWN_REVISION: u64 = 0;

#[derive(Clone, Default, PartialEq)]
pub struct Run {
    pub number: u64,
    /// By the wall clock, like `ended_at`.
    pub started_at: Time,
    pub ended_at: Option<Time>,
    pub is_cancelled: bool,
    /// Never empty. While the run is open, these are the steps of the job's present revision, in
    /// the same order.
    pub steps: Vec<StepRun>,
}

#[derive(Clone, Default, PartialEq)]
pub struct StepRun {
    pub name: String,
    pub batch: Batch,
    /// Set when the step is compacted.
    pub totals: Option<Totals>,
    /// For each index that is to be retried, the tag of the task whose failure was counted last.
    /// After a failover the same end may be delivered again, and must not count twice.
    pub last_tags: BTreeMap<u64, String>,
    /// Each revision that has a live task or an ended index.
    pub revisions: BTreeMap<u64, RevisionProgress>,
    /// Its results are void, because its work or an earlier step's has changed. It starts over once
    /// its tasks have ended.
    pub is_stale: bool,
    /// The revision under which it last started over. Ends from before that do not count.
    pub since_revision: u64,
}

/// Numbers of indices.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub succeeded: u64,
    pub failed: u64,
    pub left_out: u64,
}

#[derive(Clone, PartialEq)]
pub struct RevisionProgress {
    /// Copied from the [`Revision`](super::job::Revision), which may be dropped before the run is.
    pub work: u64,
    pub ended: Indices,
}

impl Run {
    pub fn is_pipeline(&self) -> bool {
        !self.steps[0].name.is_empty()
    }

    pub fn has_succeeded(&self) -> bool {
        self.ended_at.is_some() && self.steps.iter().all(StepRun::has_succeeded)
    }

    pub fn has_failed(&self) -> bool {
        self.ended_at.is_some() && !self.is_cancelled && !self.has_succeeded()
    }

    pub fn reopen(&mut self) {
        self.ended_at = None;
        self.is_cancelled = false;
    }

    /// A copy without the parts that grow with the number of indices.
    pub fn header(&self) -> Self {
        Self { steps: self.steps.iter().map(StepRun::header).collect(), ..*self }
    }
}

impl StepRun {
    pub fn new(name: &str, count: u64) -> Self {
        Self { name: name.into(), batch: Batch::new(count), ..Self::default() }
    }

    pub fn totals(&self) -> Totals {
        self.totals.unwrap_or_else(|| {
            let (succeeded, failed) = self.batch.totals();
            Totals { succeeded, failed, left_out: self.batch.count - self.batch.size() }
        })
    }

    pub fn has_succeeded(&self) -> bool {
        let Totals { succeeded, left_out, .. } = self.totals();
        !self.is_stale && succeeded + left_out == self.batch.count
    }

    /// Whether any of its indices has ended, or has a task.
    pub fn has_begun(&self) -> bool {
        !self.revisions.is_empty()
    }

    /// How many indices have succeeded under revisions whose work differs from `work`.
    pub fn succeeded_at_other_than(&self, work: u64) -> u64 {
        let others = self.revisions.values().filter(|it| it.work != work);
        others.map(|it| self.batch.succeeded_among(&it.ended).count()).sum()
    }

    /// Restores what is stored of an index's attempts. With no tag, it has none.
    pub fn set_attempts(
        &mut self,
        index: u64,
        tag: Option<String>,
        failures: u32,
        interruptions: u32,
    ) {
        self.batch.set_attempts(index, Attempts { failures, interruptions, ..Attempts::default() });
        match tag {
            Some(tag) => self.last_tags.insert(index, tag),
            None => self.last_tags.remove(&index),
        };
    }

    /// Whether `work` differs from the work of the latest revision that an index started under.
    pub fn predates(&self, work: u64) -> bool {
        self.revisions.values().next_back().is_some_and(|it| it.work != work)
    }

    /// The step's progress under a revision, which is added with `work` if it is new to the step.
    pub fn revision_progress(&mut self, revision: u64, work: u64) -> &mut RevisionProgress {
        self.revisions
            .entry(revision)
            .or_insert(RevisionProgress { work, ended: Indices::default() })
    }

    /// Forgets unused and old revisions. Those in `live` have live tasks, and are kept.
    pub fn trim_revisions(&mut self, live: &BTreeSet<u64>) {
        self.revisions.retain(|number, it| live.contains(number) || it.ended.count() != 0);
        while self.revisions.len() > REVISIONS
            && let Some(&oldest) = self.revisions.keys().find(|it| !live.contains(it))
        {
            self.revisions.remove(&oldest);
        }
    }

    /// Makes the failed indices unfinished again. With `only`, just those among it.
    pub fn reset_failures(&mut self, only: Option<&Indices>) {
        let failed = self.batch.reset_failures(only);
        self.revisions.values_mut().for_each(|it| it.ended = it.ended.without(&failed));
        self.last_tags.clear();
    }

    /// Makes these indices unfinished again, whatever their results.
    pub fn forget_results(&mut self, indices: &Indices) {
        self.reset_failures(Some(indices));
        self.batch.ended = self.batch.ended.without(indices);
        self.batch.left_out = self.batch.left_out.without(indices);
        self.batch.is_aborted = false;
        self.revisions.values_mut().for_each(|it| it.ended = it.ended.without(indices));
    }

    pub fn start_over(&mut self, revision: u64) {
        *self = Self { since_revision: revision, ..Self::new(&self.name, self.batch.count) };
    }

    fn batch_without_indices(&self) -> Batch {
        let mut batch = Batch::new(self.batch.count);
        batch.is_aborted = self.batch.is_aborted;
        batch
    }

    fn header(&self) -> Self {
        let empty = |(&revision, it): (&u64, &RevisionProgress)| {
            (revision, RevisionProgress { work: it.work, ended: Indices::default() })
        };
        Self {
            name: self.name.clone(),
            batch: self.batch_without_indices(),
            last_tags: BTreeMap::new(),
            revisions: self.revisions.iter().map(empty).collect(),
            ..*self
        }
    }

    /// Reduces a step of an earlier run to what the job's history shows, or a resumption needs.
    pub fn compact(&mut self) {
        self.totals = Some(self.totals());
        let mut kept = self.batch_without_indices();
        let Batch { ended, failed, left_out, .. } = &self.batch;
        let is_small = |it: &&Indices| it.ranges().count() <= RANGES_TO_RESUME;
        if !self.has_succeeded() && [ended, failed, left_out].iter().all(is_small) {
            kept.ended = ended.clone();
            kept.failed = failed.clone();
            kept.left_out = left_out.clone();
        }
        self.batch = kept;
        self.last_tags.clear();
        for revision in self.revisions.values_mut() {
            if revision.ended.ranges().count() > RANGES_IN_HISTORY {
                revision.ended = Indices::default();
            }
        }
    }

    /// Undoes `compact` for a step that has not succeeded. Returns false if its indices are gone.
    pub fn expand(&mut self) -> bool {
        if self.has_succeeded() {
            return true;
        }
        self.totals.take().is_none_or(|stored| stored == self.totals())
    }
}
