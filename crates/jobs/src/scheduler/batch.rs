//! The runs of batch and cron jobs, on the SDK's [batch engine](allot_sdk::batch).
//!
//! The engine decides which indices start and which are retried. This module adds what only jobs
//! have: edits while a run is going, backoff, and the history of runs.

use std::collections::BTreeSet;

use allot_sdk::batch::{EndCause, Load, Policy};
use allot_sdk::{Indices, Time};

use super::Context;
use super::job::{Job, LiveTask, Phase, Revision, TaskName};
use super::run::{Run, UNKNOWN_REVISION};
use super::stored::log_entry;
use crate::spec::Kind;

impl Job {
    pub fn begin_run(&mut self, wall: Time) {
        let number = self.state.runs.last().map_or(1, |it| it.number + 1);
        self.state.runs.push(Run::new(number, self.state.count, wall));
    }

    /// Queues a new run if a batch job has succeeded, but its work has changed and no index ran the
    /// new work. Returns whether it did.
    pub fn queue_run_for_new_work(&mut self) -> bool {
        let work = self.target().work;
        let is_needed = matches!(self.spec().kind, Kind::Batch(_))
            && self.latest_run().is_some_and(|it| it.predates(work) && it.has_succeeded());
        if is_needed {
            self.state.run_is_queued = true;
            // It waits for the jobs in `after` again.
            self.state.has_started = false;
        }
        is_needed
    }

    /// Whether a batch job's work was changed after every index of its present run had started.
    pub fn needs_another_run(&self) -> bool {
        let is_batch = matches!(self.spec().kind, Kind::Batch(_));
        let open = self.latest_run().filter(|it| is_batch && it.ended_at.is_none());
        open.filter(|it| it.predates(self.target().work)).is_some_and(|run| {
            let mut taken = run.batch.ended.clone();
            self.started_tasks(run)
                .filter(|it| !it.is_stopping)
                .for_each(|it| taken.insert(it.index));
            taken.next_absent(0) >= run.batch.count
        })
    }

    pub fn started_tasks(&self, run: &Run) -> impl Iterator<Item = &LiveTask> {
        self.tasks.values().filter(|it| it.series == run.number && it.phase != Phase::Waiting)
    }

    pub fn on_index_end(&mut self, now: Time, task: &TaskName, cause: EndCause) {
        let Some(policy) = self.spec().batch() else { return };
        let work = self.target().work;
        // If the job was edited after the task started, the edit may fix the failure, so the index
        // gets another attempt for free. A revision that is no longer kept is two or more edits
        // old.
        let is_outdated = matches!(self.spec().kind, Kind::Batch(_))
            && task.revision != UNKNOWN_REVISION
            && self.revisions.get(&task.revision).is_none_or(|it| self.spec().may_mend(&it.spec));
        let run = self.state.runs.iter_mut().find(|it| it.number == task.series);
        let is_open =
            |run: &&mut Run| run.totals.is_none() && !run.batch.ended.contains(task.index);
        let Some(run) = run.filter(is_open) else { return };
        let mut counts = true;
        if !matches!(cause, EndCause::Succeeded | EndCause::Dropped) {
            let last_tag = run.last_tags.insert(task.index, task.tag.into());
            counts = !is_outdated && last_tag.as_deref() != Some(task.tag);
        }
        if counts {
            run.batch.record_end(&policy, task.index, cause);
        }
        let has_ended = run.batch.ended.contains(task.index);
        if has_ended {
            run.revision_progress(task.revision, work).ended.insert(task.index);
            run.last_tags.remove(&task.index);
        }
        self.saved.unsaved.push(log_entry(run, task.index, task.revision));
        let key = (task.series, task.index);
        if has_ended {
            self.backoffs.remove(&key);
        } else {
            self.back_off(now, key);
        }
    }

    pub fn evaluate_runs(&mut self, context: &mut Context, policy: Policy) {
        const HISTORY: usize = 10;
        for at in 0..self.state.runs.len() {
            if self.state.runs[at].ended_at.is_none() {
                self.evaluate_run(context, &policy, at);
            }
        }
        let open: BTreeSet<_> =
            self.state.runs.iter().filter(|it| it.ended_at.is_none()).map(|it| it.number).collect();
        self.withdraw_arrays(context, |_, it| !open.contains(&it.series));
        self.stop_tasks(context, |it| !open.contains(&it.series));
        self.backoffs.retain(|(run, _), _| open.contains(run));

        let runs = &mut self.state.runs;
        for run in
            runs.iter_mut().rev().skip(1).filter(|it| it.ended_at.is_some() && it.totals.is_none())
        {
            run.compact();
        }
        while runs.len() > HISTORY + open.len()
            && let Some(oldest) = runs.iter().position(|it| it.ended_at.is_some())
        {
            runs.remove(oldest);
        }
    }

    fn evaluate_run(&mut self, context: &mut Context, policy: &Policy, at: usize) {
        let now = context.now;
        let Revision { generation, work, .. } = *self.target();
        self.state.runs[at].is_cancelled |= self.state.is_stopped;
        let run = &self.state.runs[at];
        let number = run.number;
        let count = run.batch.count;
        let must_stop = run.is_cancelled || run.batch.is_aborted;
        let is_complete = run.batch.is_complete();
        let is_over = run.is_cancelled || run.batch.is_over(policy);
        // Queued tasks are withdrawn first. Otherwise they would start on the resources that the
        // others free.
        self.withdraw_arrays(context, |_, it| {
            it.series == number
                && (is_over || it.generation != generation || it.indices.end() > count)
        });
        self.stop_tasks(context, |it| {
            it.series == number && (must_stop || (is_complete && it.index < count))
        });
        // An edit never stops a task that has been launched.
        self.withdraw_tasks(context, |it| {
            let is_outdated = it.generation.is_some_and(|it| it != generation);
            it.series == number && (is_over || is_outdated || it.index >= count)
        });
        let own = || self.tasks.values().filter(|it| it.series == number);
        let arrays = || self.arrays.values().filter(|it| it.series == number);
        let live_revisions = own().map(|it| it.revision).chain(arrays().map(|it| it.revision));
        self.state.runs[at].trim_revisions(&live_revisions.collect());
        let mut busy: Indices = own().map(|it| it.index).collect();
        arrays().for_each(|it| busy.insert_all(&it.indices));
        if is_over {
            self.state.runs[at].ended_at = busy.is_empty().then_some(context.wall());
            return;
        }
        let queued = own().filter(|it| it.phase == Phase::Waiting).count() as u64
            + arrays().map(|it| it.indices.count()).sum::<u64>();
        let mut retry_times = Vec::new();
        let is_due = |index| {
            let retry_at = self.backoffs.get(&(number, index)).map(|it| it.retry_at);
            retry_times.extend(retry_at.filter(|&at| now < at));
            retry_at.is_none_or(|at| at <= now)
        };
        let load = Load { taken: &busy, live: busy.count(), queued };
        let next = self.state.runs[at].batch.next_indices(policy, load, is_due);
        if let Some(at) = retry_times.into_iter().min() {
            self.wake_at(at);
        }
        let mut first_tries = Indices::default();
        for index in next {
            self.state.runs[at].revision_progress(self.state.revision, work);
            if self.backoffs.contains_key(&(number, index)) {
                self.launch(context, self.state.revision, index, Some(number));
            } else {
                first_tries.insert(index);
            }
        }
        self.launch_array(context, self.state.revision, first_tries, Some(number));
    }
}
