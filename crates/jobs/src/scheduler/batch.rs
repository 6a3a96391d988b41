//! One step of a run, on the SDK's [batch engine](allot_sdk::batch).
//!
//! The engine decides which indices start and which are retried. This module adds what only jobs
//! have: edits while a run is going, and backoff.

use allot_sdk::batch::{EndCause, Load};
use allot_sdk::{Indices, Time};

use super::Context;
use super::job::{Job, LiveTask, Phase, Series, TaskName};
use super::run::{Run, StepRun, UNKNOWN_REVISION};
use super::stored::log_entry;
use crate::spec::Kind;

impl Job {
    /// The tasks of a step that are not queued.
    pub fn started_tasks(&self, run: &Run, step: &StepRun) -> impl Iterator<Item = &LiveTask> {
        let series = Series::of(run.number, &step.name);
        self.tasks.values().filter(move |it| it.is_in(&series) && it.phase != Phase::Waiting)
    }

    pub fn on_index_end(&mut self, now: Time, task: &TaskName, cause: EndCause) {
        let Some(at) = self.spec().position(task.step) else { return };
        let present = &self.spec().steps[at];
        let policy = present.policy;
        let work = self.target().works[at];
        // If the job was edited after the task started, the edit may fix the failure, so the index
        // gets another attempt for free. A revision that is no longer kept is two or more edits
        // old.
        let then = self.revisions.get(&task.revision).and_then(|it| it.spec.step(task.step));
        let is_outdated = matches!(self.spec().kind, Kind::Batch)
            && task.revision != UNKNOWN_REVISION
            && then.is_none_or(|then| present.may_mend(then));

        let run = self.state.runs.iter_mut().find(|it| it.number == task.series);
        let step = run.and_then(|it| it.steps.iter_mut().find(|it| it.name == task.step));
        let counts_in = |step: &&mut StepRun| {
            step.totals.is_none() && !step.is_stale && step.since_revision <= task.revision
        };
        let Some(step) = step.filter(counts_in) else { return };
        // An edit has left the index out after its task was launched. Its success still counts.
        if cause == EndCause::Succeeded && step.batch.left_out.remove(task.index) {
            step.batch.ended.remove(task.index);
        }
        if step.batch.ended.contains(task.index) {
            return;
        }

        let mut counts = true;
        if !matches!(cause, EndCause::Succeeded | EndCause::Dropped) {
            let last_tag = step.last_tags.insert(task.index, task.tag.into());
            counts = !is_outdated && last_tag.as_deref() != Some(task.tag);
        }
        if counts {
            step.batch.record_end(&policy, task.index, cause);
        }
        let has_ended = step.batch.ended.contains(task.index);
        if has_ended {
            step.revision_progress(task.revision, work).ended.insert(task.index);
            step.last_tags.remove(&task.index);
        }
        self.saved.unsaved.push(log_entry(task.series, step, task.index, task.revision));

        let key = (Series::of(task.series, task.step), task.index);
        if has_ended {
            self.backoffs.remove(&key);
        } else {
            self.back_off(now, key);
        }
    }

    /// Starts and stops the tasks of step `at` in the run at `run_at`. Unless `may_start`, the steps
    /// that it waits for have not succeeded. Returns whether it has tasks, or is about to.
    pub fn evaluate_step(
        &mut self,
        context: &mut Context,
        [run_at, at]: [usize; 2],
        may_start: bool,
    ) -> bool {
        let now = context.now;
        let generation = self.target().generation;
        let work = self.target().works[at];
        let policy = self.spec().steps[at].policy;
        let run = &self.state.runs[run_at];
        let step = &run.steps[at];
        if step.totals.is_some() && !step.is_stale {
            return false;
        }
        let series = Series::of(run.number, &step.name);
        let count = step.batch.count;
        let must_stop = run.is_cancelled || step.batch.is_aborted;
        let is_complete = step.batch.is_complete();
        let is_over =
            run.is_cancelled || !may_start || step.is_stale || step.batch.is_over(&policy);
        let left_out = |index| step.batch.left_out.contains(index);
        let unwanted: Indices = (self.tasks.values().filter(|it| it.is_in(&series)))
            .map(|it| it.index)
            .filter(|&index| index >= count || left_out(index))
            .collect();

        // Queued tasks are withdrawn first. Otherwise they would start on the resources that the
        // others free.
        self.withdraw_arrays(context, |job, it| {
            let left_out = &job.state.runs[run_at].steps[at].batch.left_out;
            let has_left_out = || it.indices.without(left_out).count() != it.indices.count();
            it.is_in(&series)
                && (is_over
                    || it.generation != generation
                    || it.indices.end() > count
                    || has_left_out())
        });
        self.stop_tasks(context, |it| {
            it.is_in(&series) && (must_stop || (is_complete && !unwanted.contains(it.index)))
        });
        // An edit never stops a task that has been launched.
        self.withdraw_tasks(context, |it| {
            let is_outdated = it.generation.is_some_and(|it| it != generation);
            it.is_in(&series) && (is_over || is_outdated || unwanted.contains(it.index))
        });

        let own = || self.tasks.values().filter(|it| it.is_in(&series));
        let arrays = || self.arrays.values().filter(|it| it.is_in(&series));
        let live_revisions = own().map(|it| it.revision).chain(arrays().map(|it| it.revision));
        let step = &mut self.state.runs[run_at].steps[at];
        step.trim_revisions(&live_revisions.collect());
        let mut busy: Indices = own().map(|it| it.index).collect();
        arrays().for_each(|it| busy.insert_all(&it.indices));
        if step.is_stale && busy.is_empty() {
            step.start_over(self.state.revision);
            self.saved.needs_snapshot = true;
            self.backoffs.retain(|(other, _), _| *other != series);
            return self.evaluate_step(context, [run_at, at], may_start);
        }
        if is_over {
            return !busy.is_empty();
        }

        let queued = own().filter(|it| it.phase == Phase::Waiting).count() as u64
            + arrays().map(|it| it.indices.count()).sum::<u64>();
        let mut retry_times = Vec::new();
        let is_due = |index| {
            let retry_at = self.backoffs.get(&(series.clone(), index)).map(|it| it.retry_at);
            retry_times.extend(retry_at.filter(|&at| now < at));
            retry_at.is_none_or(|at| at <= now)
        };
        let load = Load { taken: &busy, live: busy.count(), queued };
        let next = step.batch.next_indices(&policy, load, is_due);
        if !next.is_empty() {
            step.revision_progress(self.state.revision, work);
        }
        if let Some(at) = retry_times.into_iter().min() {
            self.wake_at(at);
        }
        let mut first_tries = Indices::default();
        for index in next {
            if self.backoffs.contains_key(&(series.clone(), index)) {
                self.launch(context, self.state.revision, index, &series);
            } else {
                first_tries.insert(index);
            }
        }
        self.launch_array(context, self.state.revision, first_tries, &series);
        true
    }
}
