//! One run of a batch or cron job: which indices have ended, how, and under which revision.

use std::collections::{BTreeMap, BTreeSet};

use allot_sdk::{Indices, Time};

/// A run remembers its indices under this many revisions, the latest.
const REVISIONS: usize = 32;
/// A run that is history keeps a revision's indices only if they make at most this many ranges.
const RANGES_IN_HISTORY: usize = 20;
/// Stands for the revision of a task that was launched by Allot 0.1.
pub const UNKNOWN_REVISION: u64 = 0;

#[derive(Clone, Default, PartialEq)]
pub struct Run {
    pub number: u64,
    pub count: u64,
    /// By the wall clock, as is the end.
    pub started_at: Time,
    pub ended_at: Option<Time>,
    pub is_cancelled: bool,
    /// A failure has taken it past `max_failed`.
    pub is_given_up: bool,
    /// Succeeded, or failed for good.
    pub ended: Indices,
    pub failed: Indices,
    /// For a run that is history, in place of the indices: how many succeeded and failed.
    pub totals: Option<(u64, u64)>,
    /// Of the indices that are to be tried again.
    pub attempts: BTreeMap<u64, Attempts>,
    /// Each revision that has a live task or an ended index.
    pub revisions: BTreeMap<u64, RevisionProgress>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Attempts {
    /// Those that spent a retry.
    pub failures: u32,
    /// Those that a restart of their machine or agent ended, and that spent none.
    pub interruptions: u32,
    /// Of the task that ended last.
    pub last_tag: String,
}

#[derive(Clone, PartialEq)]
pub struct RevisionProgress {
    /// As in [`Revision`](super::job::Revision), which may be forgotten first.
    pub work: u64,
    pub ended: Indices,
}

impl Run {
    fn within_count(&self, indices: &Indices) -> Indices {
        indices.without(&Indices::of(self.count..u64::MAX))
    }

    pub fn succeeded(&self) -> Indices {
        self.within_count(&self.ended.without(&self.failed))
    }

    pub fn failed_within_count(&self) -> Indices {
        self.within_count(&self.failed)
    }

    pub fn has_more_failed_than(&self, most: u64) -> bool {
        self.failed.count() > most && self.failed.count_below(self.count) > most
    }

    /// How many have succeeded, and how many have failed.
    pub fn totals(&self) -> (u64, u64) {
        let failed = self.failed.count_below(self.count);
        self.totals.unwrap_or((self.ended.count_below(self.count).saturating_sub(failed), failed))
    }

    pub fn has_succeeded(&self) -> bool {
        self.ended_at.is_some() && self.totals().0 == self.count
    }

    /// How many have succeeded at other work than `work`.
    pub fn succeeded_at_other_than(&self, work: u64) -> u64 {
        let others = self.revisions.values().filter(|it| it.work != work);
        others.map(|it| self.within_count(&it.ended.without(&self.failed)).count()).sum()
    }

    /// Whether the work has been changed to `work` since the last revision that an index took up.
    pub fn predates(&self, work: u64) -> bool {
        self.revisions.values().next_back().is_some_and(|it| it.work != work)
    }

    /// Adds the revision, with `work`, if it is new to the run.
    pub fn revision_progress(&mut self, revision: u64, work: u64) -> &mut RevisionProgress {
        self.revisions
            .entry(revision)
            .or_insert(RevisionProgress { work, ended: Indices::default() })
    }

    /// `live` are the revisions of its live tasks.
    pub fn trim_revisions(&mut self, live: &BTreeSet<u64>) {
        self.revisions.retain(|number, it| live.contains(number) || it.ended.count() != 0);
        while self.revisions.len() > REVISIONS
            && let Some(&oldest) = self.revisions.keys().find(|it| !live.contains(it))
        {
            self.revisions.remove(&oldest);
        }
    }

    /// Goes on with what is unfinished and, if `failed_too`, with what has failed.
    pub fn resume(&mut self, failed_too: bool) {
        if failed_too {
            let failed = std::mem::take(&mut self.failed);
            self.ended = self.ended.without(&failed);
            self.revisions.values_mut().for_each(|it| it.ended = it.ended.without(&failed));
            self.attempts.clear();
        }
        if self.ended.next_absent(0) < self.count {
            self.ended_at = None;
            self.is_cancelled = false;
            self.is_given_up = false;
        }
    }

    /// A copy without what grows with the number of its indices.
    pub fn header(&self) -> Self {
        let empty = |(&revision, it): (&u64, &RevisionProgress)| {
            (revision, RevisionProgress { work: it.work, ended: Indices::default() })
        };
        Self {
            ended: Indices::default(),
            failed: Indices::default(),
            attempts: BTreeMap::new(),
            revisions: self.revisions.iter().map(empty).collect(),
            ..*self
        }
    }

    /// Keeps only what is shown of an earlier run.
    pub fn compact(&mut self) {
        self.totals = Some(self.totals());
        self.ended = Indices::default();
        self.failed = Indices::default();
        self.attempts.clear();
        for revision in self.revisions.values_mut() {
            if revision.ended.ranges().count() > RANGES_IN_HISTORY {
                revision.ended = Indices::default();
            }
        }
    }
}
