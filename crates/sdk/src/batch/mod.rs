//! The batch engine under `allot run` and batch and cron jobs.
//!
//! A batch runs each index from 0 to `count` until it succeeds or fails for good. The engine
//! decides which indices start next and what follows the end of a task. It is pure: its caller
//! submits the tasks, keeps track of those that are live, and stores the [`Batch`] in its own
//! format.

#![allow(missing_docs)]

mod retry;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use allot_model::Indices;

pub use self::retry::{Attempts, Decision, EndCause, RetryPolicy};

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub retry: RetryPolicy,
    /// The most tasks that are submitted and have not ended.
    pub parallelism: u64,
    /// The most tasks that are submitted and have not started. The other indices stay a range, so
    /// a large batch takes little memory.
    pub max_queued: u64,
    /// The batch is aborted when more indices than this have failed for good.
    pub max_failed: u64,
}

/// The caller's tasks, as far as they decide which others may start.
#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    /// The indices that have a live task. It may also contain indices that have ended.
    pub taken: &'a Indices,
    /// Counts against [`Policy::parallelism`].
    pub live: u64,
    /// Counts against [`Policy::max_queued`].
    pub queued: u64,
}

/// The progress of one batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// This may be lowered. Indices beyond it then keep their results, but count in no total.
    pub count: u64,
    /// The indices that have succeeded or failed for good, or are left out.
    pub ended: Indices,
    /// The part of `ended` that has failed.
    pub failed: Indices,
    /// The part of `ended` that does not run, and counts in no total.
    pub left_out: Indices,
    /// Whether a failure has exceeded [`Policy::max_failed`].
    pub is_aborted: bool,
    /// Has only indices that have not ended, and no entry with all counts zero.
    attempts: BTreeMap<u64, Attempts>,
}

impl Batch {
    pub fn new(count: u64) -> Self {
        Self { count, ..Self::default() }
    }

    /// Leaves out the indices that `only` lacks, except for those that have a result. `None` leaves
    /// out none. Call this again after changing `count`.
    pub fn select(&mut self, only: Option<&Indices>) {
        self.ended = self.ended.without(&self.left_out);
        let others = only.map(|only| Indices::of(0..self.count).without(only));
        self.left_out = others.unwrap_or_default().without(&self.ended);
        self.ended.insert_all(&self.left_out);
        self.attempts.retain(|&index, _| !self.left_out.contains(index));
    }

    /// How many indices it runs.
    pub fn size(&self) -> u64 {
        self.count - self.left_out.count_below(self.count)
    }

    /// How many indices have succeeded or failed for good.
    pub fn finished(&self) -> u64 {
        self.ended.count_below(self.count) - self.left_out.count_below(self.count)
    }

    /// The counts with which the index's present or next attempt runs.
    pub fn attempts(&self, index: u64) -> Attempts {
        self.attempts.get(&index).copied().unwrap_or_default()
    }

    /// Every index that is past its first attempt.
    pub fn all_attempts(&self) -> impl Iterator<Item = (u64, Attempts)> {
        self.attempts.iter().map(|(&index, &attempts)| (index, attempts))
    }

    /// Restores an index's counts, from storage or from the id of an inherited task.
    pub fn set_attempts(&mut self, index: u64, attempts: Attempts) {
        if attempts == Attempts::default() {
            self.attempts.remove(&index);
        } else {
            self.attempts.insert(index, attempts);
        }
    }

    /// The indices to submit now, lowest first. `is_due` says whether an index's backoff is over.
    /// One that is still backing off takes up a place in the queue, so a batch whose tasks all
    /// fail does not race through its indices.
    pub fn next_indices(
        &self,
        policy: &Policy,
        load: Load,
        mut is_due: impl FnMut(u64) -> bool,
    ) -> Vec<u64> {
        if self.is_over(policy) {
            return Vec::new();
        }
        let left = |max: u64, used| max.saturating_sub(used).try_into().unwrap_or(usize::MAX);
        let pending = load.taken.gaps(0..self.count).flat_map(|gap| self.ended.gaps(gap)).flatten();
        let queueable = pending.take(left(policy.max_queued, load.queued));
        queueable.filter(|&index| is_due(index)).take(left(policy.parallelism, load.live)).collect()
    }

    /// Records the end of an attempt at an index that has not ended.
    pub fn record_end(&mut self, policy: &Policy, index: u64, cause: EndCause) -> Decision {
        let decision = policy.retry.decide(self.attempts(index), cause);
        self.set_attempts(index, decision.next_attempt().unwrap_or_default());
        if decision.next_attempt().is_none() {
            self.ended.insert(index);
        }
        if decision == Decision::Failed {
            self.failed.insert(index);
            self.is_aborted |= self.has_too_many_failures(policy);
        }
        decision
    }

    /// Forgets the failures among `only`, or all of them, so that those indices run again with all
    /// their retries. Returns the indices that had failed for good.
    pub fn reset_failures(&mut self, only: Option<&Indices>) -> Indices {
        let kept = only.map(|only| self.failed.without(only)).unwrap_or_default();
        let reset = self.failed.without(&kept);
        self.failed = kept;
        self.ended = self.ended.without(&reset);
        self.attempts.clear();
        reset
    }

    /// Whether every index has ended.
    pub fn is_complete(&self) -> bool {
        self.ended.next_absent(0) >= self.count
    }

    /// Whether no further task is to start. Lowering `max_failed` can bring this about without
    /// aborting the batch, and then its live tasks may finish.
    pub fn is_over(&self, policy: &Policy) -> bool {
        self.is_aborted || self.is_complete() || self.has_too_many_failures(policy)
    }

    fn has_too_many_failures(&self, policy: &Policy) -> bool {
        // The first test is the cheap one.
        self.failed.count() > policy.max_failed
            && self.failed.count_below(self.count) > policy.max_failed
    }

    /// How many indices have succeeded, and how many have failed.
    pub fn totals(&self) -> (u64, u64) {
        let failed = self.failed.count_below(self.count);
        (self.finished().saturating_sub(failed), failed)
    }

    /// Those of `indices` that are below `count`, and are neither failed nor left out.
    pub fn succeeded_among(&self, indices: &Indices) -> Indices {
        self.within_count(&indices.without(&self.failed).without(&self.left_out))
    }

    pub fn within_count(&self, indices: &Indices) -> Indices {
        indices.without(&Indices::of(self.count..u64::MAX))
    }
}
