//! One run of a batch or cron job: its [`Batch`], and which revision each index ended under.

use std::collections::{BTreeMap, BTreeSet};

use allot_sdk::batch::{Attempts, Batch};
use allot_sdk::{Indices, Time};

/// A run remembers the indices of at most this many revisions, the latest ones.
const REVISIONS: usize = 32;
/// A compacted run keeps a revision's indices only if they form at most this many ranges.
const RANGES_IN_HISTORY: usize = 20;
/// Stands for the revision of a task that was launched by Allot 0.1.
pub const UNKNOWN_REVISION: u64 = 0;

#[derive(Clone, Default, PartialEq)]
pub struct Run {
    pub number: u64,
    pub batch: Batch,
    /// By the wall clock, like `ended_at`.
    pub started_at: Time,
    pub ended_at: Option<Time>,
    pub is_cancelled: bool,
    /// How many indices succeeded and how many failed. Set when the run is compacted.
    pub totals: Option<(u64, u64)>,
    /// For each index that is to be retried, the tag of the task whose failure was counted last.
    /// After a failover the same end may be delivered again, and must not count twice.
    pub last_tags: BTreeMap<u64, String>,
    /// Each revision that has a live task or an ended index.
    pub revisions: BTreeMap<u64, RevisionProgress>,
}

#[derive(Clone, PartialEq)]
pub struct RevisionProgress {
    /// Copied from the [`Revision`](super::job::Revision), which may be dropped before the run is.
    pub work: u64,
    pub ended: Indices,
}

impl Run {
    pub fn new(number: u64, count: u64, started_at: Time) -> Self {
        Self { number, batch: Batch::new(count), started_at, ..Self::default() }
    }

    /// How many indices have succeeded, and how many have failed.
    pub fn totals(&self) -> (u64, u64) {
        self.totals.unwrap_or_else(|| self.batch.totals())
    }

    pub fn has_succeeded(&self) -> bool {
        self.ended_at.is_some() && self.totals().0 == self.batch.count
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

    /// Whether `work` differs from the work of the latest revision that an index of this run
    /// started under.
    pub fn predates(&self, work: u64) -> bool {
        self.revisions.values().next_back().is_some_and(|it| it.work != work)
    }

    /// The run's progress under a revision, which is added with `work` if it is new to the run.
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

    /// Reopens the run if it has unfinished indices. With `failed_too`, the failed ones become
    /// unfinished.
    pub fn resume(&mut self, failed_too: bool) {
        if failed_too {
            let failed = self.batch.reset_failures();
            self.revisions.values_mut().for_each(|it| it.ended = it.ended.without(&failed));
            self.last_tags.clear();
        }
        if !self.batch.is_complete() {
            self.ended_at = None;
            self.is_cancelled = false;
            self.batch.is_aborted = false;
        }
    }

    fn batch_without_indices(&self) -> Batch {
        let mut batch = Batch::new(self.batch.count);
        batch.is_aborted = self.batch.is_aborted;
        batch
    }

    /// A copy without the parts that grow with the number of indices.
    pub fn header(&self) -> Self {
        let empty = |(&revision, it): (&u64, &RevisionProgress)| {
            (revision, RevisionProgress { work: it.work, ended: Indices::default() })
        };
        Self {
            batch: self.batch_without_indices(),
            last_tags: BTreeMap::new(),
            revisions: self.revisions.iter().map(empty).collect(),
            ..*self
        }
    }

    /// Reduces an earlier run to what the job's history shows.
    pub fn compact(&mut self) {
        self.totals = Some(self.totals());
        self.batch = self.batch_without_indices();
        self.last_tags.clear();
        for revision in self.revisions.values_mut() {
            if revision.ended.ranges().count() > RANGES_IN_HISTORY {
                revision.ended = Indices::default();
            }
        }
    }
}
