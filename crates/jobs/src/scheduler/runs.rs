//! The runs of batch and cron jobs: when one begins, in what order its steps go, when it ends, and
//! how it is resumed.
//!
//! A step starts once the steps in its `after` have succeeded. If one of those has to run again
//! because of an edit, the step's own results are stale and it starts over, within the same run.

use std::collections::BTreeSet;

use allot_sdk::{Indices, Time};

use super::Context;
use super::job::Job;
use super::run::{Run, StepRun};
use crate::spec::{Kind, Spec, Trigger};

/// How many ended runs a job keeps.
const HISTORY: usize = 10;

/// Gives the run the steps of `spec`, and keeps the progress of those that it already has. The new
/// ones ignore tasks from before `since_revision`, which belong to a removed step of the same name.
fn fit_steps(run: &mut Run, spec: &Spec, count: u64, since_revision: u64) {
    let mut old = std::mem::take(&mut run.steps);
    for step in &spec.steps {
        let kept = old.iter().position(|it| it.name == step.name).map(|at| old.swap_remove(at));
        run.steps.push(kept.unwrap_or_else(|| {
            let mut new = StepRun::new(&step.name, step.count.unwrap_or(count));
            new.batch.select(spec.indices.as_ref());
            new.since_revision = since_revision;
            new
        }));
    }
}

impl Job {
    pub fn begin_run(&mut self, wall: Time) {
        let number = self.state.runs.last().map_or(1, |it| it.number + 1);
        let mut run = Run { number, started_at: wall, ..Run::default() };
        fit_steps(&mut run, self.spec(), self.state.count, 0);
        self.state.runs.push(run);
    }

    /// Gives the run at `at` the steps of the present revision.
    pub fn fit_steps(&mut self, at: usize) {
        let spec = &self.revisions[&self.state.revision].spec;
        fit_steps(&mut self.state.runs[at], spec, self.state.count, self.state.revision);
    }

    /// Whether a batch job without steps has only results of work that has since changed.
    fn predates_work(&self, run: &Run) -> bool {
        matches!(self.spec().kind, Kind::Batch)
            && !self.spec().is_pipeline()
            && run.steps[0].predates(self.target().works[0])
    }

    /// Queues a new run if a batch job has succeeded, but its work has changed and no index ran the
    /// new work. Returns whether it did.
    pub fn queue_run_for_new_work(&mut self) -> bool {
        let is_needed =
            self.latest_run().is_some_and(|it| self.predates_work(it) && it.has_succeeded());
        if is_needed {
            self.queue_run();
        }
        is_needed
    }

    /// A batch job's next run waits for the jobs in `after` again.
    pub fn queue_run(&mut self) {
        self.state.run_is_queued = true;
        self.state.has_started = false;
    }

    /// Whether a batch job's work was changed after every index of its present run had started.
    pub fn needs_another_run(&self) -> bool {
        let open = self.latest_run().filter(|it| it.ended_at.is_none());
        open.filter(|it| self.predates_work(it)).is_some_and(|run| {
            let step = &run.steps[0];
            let mut taken = step.batch.ended.clone();
            (self.started_tasks(run, step).filter(|it| !it.is_stopping))
                .for_each(|it| taken.insert(it.index));
            taken.next_absent(0) >= step.batch.count
        })
    }

    /// For each step of a run that fits the present revision, whether its results are stale. With
    /// `checks_work`, so are those of a step that has succeeded with other work than it has now.
    pub fn stale_steps(&self, run: &Run, checks_work: bool) -> Vec<bool> {
        let mut stale: Vec<bool> = Vec::new();
        for (at, step) in run.steps.iter().enumerate() {
            let is_pending = |&other: &usize| stale[other] || !run.steps[other].has_succeeded();
            let is_early = step.has_begun() && self.spec().steps[at].after.iter().any(is_pending);
            let is_outdated = checks_work
                && run.is_pipeline()
                && step.has_succeeded()
                && step.predates(self.target().works[at]);
            stale.push(step.is_stale || is_early || is_outdated);
        }
        stale
    }

    fn mark_stale_steps(&mut self, at: usize, checks_work: bool) {
        let stale = self.stale_steps(&self.state.runs[at], checks_work);
        let steps = self.state.runs[at].steps.iter_mut();
        steps.zip(stale).for_each(|(step, is_stale)| step.is_stale = is_stale);
    }

    /// Reopens the run at `at` if any of its steps can go on. `retries` says which steps run their
    /// failed indices again, and `only` which of those indices.
    pub fn resume_run(
        &mut self,
        at: usize,
        retries: impl Fn(&str) -> bool,
        only: Option<&Indices>,
    ) {
        self.fit_steps(at);
        self.mark_stale_steps(at, true);
        let spec = &self.revisions[&self.state.revision].spec;
        let run = &mut self.state.runs[at];
        let mut can_go_on = false;
        for at in 0..run.steps.len() {
            let may_start = spec.steps[at].after.iter().all(|&it| run.steps[it].has_succeeded());
            let step = &mut run.steps[at];
            if retries(&step.name) {
                step.reset_failures(only);
            }
            if step.is_stale || (step.totals.is_none() && !step.batch.is_complete()) {
                step.batch.is_aborted = false;
                can_go_on |= may_start;
            }
        }
        if can_go_on {
            run.reopen();
        }
    }

    pub fn evaluate_runs(&mut self, context: &mut Context) {
        for at in 0..self.state.runs.len() {
            if self.state.runs[at].ended_at.is_none() {
                self.evaluate_run(context, at);
            }
        }
        let open: BTreeSet<_> =
            self.state.runs.iter().filter(|it| it.ended_at.is_none()).map(|it| it.number).collect();
        self.withdraw_arrays(context, |_, it| !open.contains(&it.series));
        self.stop_tasks(context, |it| !open.contains(&it.series));
        self.backoffs.retain(|(series, _), _| open.contains(&series.run));

        let runs = &mut self.state.runs;
        let earlier = runs.iter_mut().rev().skip(1).filter(|it| it.ended_at.is_some());
        let steps = earlier.flat_map(|it| &mut it.steps);
        steps.filter(|it| it.totals.is_none()).for_each(StepRun::compact);
        while runs.len() > HISTORY + open.len()
            && let Some(oldest) = runs.iter().position(|it| it.ended_at.is_some())
        {
            runs.remove(oldest);
        }
    }

    fn evaluate_run(&mut self, context: &mut Context, run_at: usize) {
        self.state.runs[run_at].is_cancelled |= self.state.is_stopped;
        // An edit of a cron job leaves alone what the present run has done.
        self.mark_stale_steps(run_at, matches!(self.spec().kind, Kind::Batch));
        let mut is_going = false;
        for at in 0..self.spec().steps.len() {
            let steps = &self.state.runs[run_at].steps;
            let may_start = self.spec().steps[at].after.iter().all(|&it| steps[it].has_succeeded());
            is_going |= self.evaluate_step(context, [run_at, at], may_start);
        }

        // An edit may have removed steps. Their tasks go on if they have been launched.
        let Run { number, is_cancelled, ref steps, .. } = self.state.runs[run_at];
        let names: Vec<_> = steps.iter().map(|it| it.name.clone()).collect();
        let is_removed =
            |series, step: &str| series == number && !names.iter().any(|name| name == step);
        self.withdraw_arrays(context, |_, it| is_removed(it.series, &it.step));
        self.stop_tasks(context, |it| is_cancelled && is_removed(it.series, &it.step));
        self.withdraw_tasks(context, |it| is_removed(it.series, &it.step));
        is_going |= self.tasks.values().any(|it| it.series == number)
            || self.arrays.values().any(|it| it.series == number);
        if !is_going {
            self.end_run(context.wall(), run_at);
        }
    }

    fn end_run(&mut self, wall: Time, at: usize) {
        self.state.runs[at].ended_at = Some(wall);
        let run = &self.state.runs[at];
        if run.has_failed() {
            self.state.failed_runs += 1;
            self.notify_of_run(Trigger::Failure, at);
        } else if run.has_succeeded() && !self.predates_work(run) {
            self.state.last_success = Some(wall);
            self.notify_of_run(Trigger::Success, at);
        }
    }
}
