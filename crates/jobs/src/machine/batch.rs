//! Runs: each index is tried until it succeeds or has spent its retries, and then never again.

use std::collections::BTreeSet;

use allot_sdk::{Indices, Outcome, Time};

use super::Turn;
use super::job::{Job, Phase, Run, TaskName};
use crate::spec::Batch;

/// The most tasks of a run that wait for room or for a retry. The other indices are only a range.
const WINDOW: usize = 1000;

impl Run {
    pub fn succeeded(&self) -> Indices {
        self.ended.without(&self.failed).without(&Indices::of(self.count..u64::MAX))
    }

    /// How many have succeeded, and how many have failed.
    pub fn totals(&self) -> (u64, u64) {
        let failed = || self.failed.without(&Indices::of(self.count..u64::MAX)).count();
        self.totals.unwrap_or_else(|| (self.succeeded().count(), failed()))
    }

    pub fn has_succeeded(&self) -> bool {
        self.ended_at.is_some() && self.totals().0 == self.count
    }

    /// Goes on with what is unfinished and, if `failed_too`, with what has failed.
    pub fn resume(&mut self, failed_too: bool) {
        if failed_too {
            self.ended = self.ended.without(&std::mem::take(&mut self.failed));
            self.attempts.clear();
        }
        if self.ended.next_absent(0) < self.count {
            (self.ended_at, self.is_cancelled) = (None, false);
        }
    }
}

impl Job {
    pub fn begin_run(&mut self, now: Time) {
        let number = self.state.runs.last().map_or(1, |it| it.number + 1);
        self.state.runs.push(Run {
            number,
            count: self.state.count,
            started_at: now,
            ..Run::default()
        });
    }

    pub fn on_index_end(&mut self, now: Time, task: &TaskName, outcome: Outcome) {
        let retries = self.spec().batch().map_or(0, |it| it.retries);
        let run = self.state.runs.iter_mut().find(|it| it.number == task.series);
        let Some(run) = run.filter(|it| it.totals.is_none() && !it.ended.contains(task.index))
        else {
            return;
        };
        let key = (task.series, task.index);
        if !matches!(outcome, Outcome::Finished | Outcome::Dropped) {
            let (failures, last) = run.attempts.entry(task.index).or_default();
            // After a failover, an end may be heard of again.
            if std::mem::replace(last, task.tag.into()) != task.tag {
                *failures += 1;
            }
            if *failures > retries {
                run.failed.insert(task.index);
            }
        }
        if outcome == Outcome::Finished || run.failed.contains(task.index) {
            run.ended.insert(task.index);
            run.attempts.remove(&task.index);
            self.setbacks.remove(&key);
        } else {
            self.set_back(now, key);
        }
    }

    pub fn review_runs(&mut self, turn: &mut Turn, policy: Batch) {
        const HISTORY: usize = 10;
        for at in 0..self.state.runs.len() {
            if self.state.runs[at].ended_at.is_none() {
                self.review_run(turn, policy, at);
            }
        }
        let open: BTreeSet<_> =
            self.state.runs.iter().filter(|it| it.ended_at.is_none()).map(|it| it.number).collect();
        self.stop_tasks(turn, |it| !open.contains(&it.series));
        self.setbacks.retain(|(run, _), _| open.contains(run));

        let runs = &mut self.state.runs;
        for run in
            runs.iter_mut().rev().skip(1).filter(|it| it.ended_at.is_some() && it.totals.is_none())
        {
            *run = Run {
                totals: Some(run.totals()),
                ended: Indices::default(),
                failed: Indices::default(),
                attempts: Default::default(),
                ..*run
            };
        }
        while runs.len() > HISTORY + open.len()
            && let Some(oldest) = runs.iter().position(|it| it.ended_at.is_some())
        {
            runs.remove(oldest);
        }
    }

    fn review_run(&mut self, turn: &mut Turn, policy: Batch, at: usize) {
        let (now, generation) = (turn.now, Some(self.target().generation));
        self.state.runs[at].is_cancelled |= self.state.is_stopped;
        let run = &self.state.runs[at];
        let (number, count) = (run.number, run.count);
        let is_over = run.is_cancelled
            || run.failed.count() > policy.max_failed
            || run.ended.next_absent(0) >= count;
        self.stop_tasks(turn, |it| {
            let is_outdated = it.phase == Phase::Waiting
                && it.generation.is_some()
                && it.generation != generation;
            it.series == number && (is_over || is_outdated || it.index >= count)
        });
        let own = || self.tasks.values().filter(|it| it.series == number);
        let busy: BTreeSet<_> = own().map(|it| it.index).collect();
        if is_over {
            self.state.runs[at].ended_at = busy.is_empty().then_some(now);
            return;
        }
        let waiting = own().filter(|it| it.phase == Phase::Waiting).count();
        let room =
            usize::try_from(policy.parallelism).unwrap_or(usize::MAX).saturating_sub(busy.len());
        let idle = self.state.runs[at]
            .ended
            .gaps(0..count)
            .flatten()
            .filter(|index| !busy.contains(index));
        let retry_at = |index| {
            self.setbacks.get(&(number, index)).map(|it| it.retry_at).filter(|&at| now < at)
        };
        let next: Vec<_> = idle
            .take(WINDOW.saturating_sub(waiting))
            .map(|index| (index, retry_at(index)))
            .collect();
        if let Some(at) = next.iter().filter_map(|&(_, at)| at).min() {
            self.wake_at(at);
        }
        for (index, _) in next.into_iter().filter(|(_, at)| at.is_none()).take(room) {
            self.launch(turn, self.state.revision, index, Some(number));
        }
    }
}
