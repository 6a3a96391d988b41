//! Applies a new spec or count to a job, and counts the changes for `allot job plan`.

use allot_proto::store::JobEdit;
use allot_sdk::{Indices, api};

use super::job::{Job, LiveTask, Revision, Update};
use super::run::Run;
use crate::spec::{Kind, Spec, Step};

/// How many edits a job remembers, and how much of each one's list of keys.
const EDITS: usize = 10;
const CHANGED_BYTES: usize = 120;

impl Job {
    /// Makes `spec` the present revision. A service's instances are replaced if their task has
    /// changed, or in any case with `always`.
    pub(super) fn revise(&mut self, spec: Spec, always: bool) {
        let old = self.state.revision;
        let old_spec = self.spec().clone();
        let old_generation = self.target().generation;
        let stable = self.state.update.as_ref().map_or(old, |it| it.from);
        let alike = [old, stable]
            .map(|it| &self.revisions[&it])
            .into_iter()
            .find(|it| !always && it.spec.has_same_tasks(&spec));
        let number = self.state.revisions_made + 1;
        let generation = alike.map_or(number, |it| it.generation);
        let works: Vec<_> =
            spec.steps.iter().map(|it| self.work_of(it).unwrap_or(number)).collect();
        if works != self.target().works {
            self.state.work_changed_in = number;
        }
        if spec.schedule_text() != old_spec.schedule_text() {
            self.forget_schedule();
        }
        let is_service = spec.service().is_some();
        self.record_edit(number, &spec);
        self.revisions.insert(number, Revision { spec, generation, works });
        self.state.revisions_made = number;
        self.state.revision = number;
        self.state.rolled_back = None;

        if is_service && generation != old_generation {
            self.state.last_failure.clear();
        }
        if is_service && self.is_active() && generation != self.revisions[&stable].generation {
            let fresh = Update {
                from: old,
                from_count: self.state.count,
                selected: Indices::default(),
                failures: 0,
            };
            let update = self.state.update.get_or_insert(fresh);
            if generation != old_generation {
                update.failures = 0;
                self.batch_since = None;
                self.backoffs.clear();
            }
            return;
        }
        if self.state.update.take().is_none() && !always {
            self.state.previous = Some(old);
        }
        self.revise_runs(&old_spec);
    }

    /// The work of a kept revision that has a step like this one. The present revision comes first.
    fn work_of(&self, step: &Step) -> Option<u64> {
        std::iter::once(self.target()).chain(self.revisions.values()).find_map(|revision| {
            let at = revision.spec.position(&step.name)?;
            revision.spec.steps[at].task.has_same_work(&step.task).then(|| revision.works[at])
        })
    }

    fn record_edit(&mut self, revision: u64, spec: &Spec) {
        let keys = spec.differences(self.spec()).into_iter().map(|it| it.key);
        let mut changed = Vec::from_iter(keys).join(", ");
        if changed.len() > CHANGED_BYTES {
            changed.truncate(changed.floor_char_boundary(CHANGED_BYTES));
            changed += "...";
        }
        let edits = &mut self.state.edits;
        edits.push(JobEdit { revision, changed, ..JobEdit::default() });
        edits.drain(..edits.len().saturating_sub(EDITS));
    }

    /// Carries an edit into the runs that it concerns.
    fn revise_runs(&mut self, old: &Spec) {
        for at in 0..self.state.runs.len() {
            if self.state.runs[at].ended_at.is_none() {
                self.fit_steps(at);
            }
        }
        let Some(at) = self.latest_batch_run() else { return };
        let has_succeeded = self.state.runs[at].has_succeeded();
        if has_succeeded && self.state.runs[at].is_pipeline() != self.spec().is_pipeline() {
            return self.queue_run();
        }
        if self.queue_run_for_new_work() {
            return;
        }
        let spec = self.spec().clone();
        self.fit_counts(at);
        if spec.indices != old.indices && spec.indices.is_some() {
            self.resume_run(at, |_| true, spec.indices.as_ref());
        }
        let may_mend = |name: &str| {
            spec.step(name).zip(old.step(name)).is_some_and(|(new, old)| new.may_mend(old))
        };
        self.resume_run(at, may_mend, spec.indices.as_ref());
    }

    /// The position of a batch job's run that edits apply to.
    pub(super) fn latest_batch_run(&self) -> Option<usize> {
        let is_current = matches!(self.spec().kind, Kind::Batch) && !self.state.run_is_queued;
        self.state.runs.len().checked_sub(1).filter(|_| is_current)
    }

    fn fit_counts(&mut self, at: usize) {
        self.fit_steps(at);
        let spec = &self.revisions[&self.state.revision].spec;
        for (step, run) in spec.steps.iter().zip(&mut self.state.runs[at].steps) {
            run.batch.count = step.count.unwrap_or(self.state.count);
            run.batch.select(spec.indices.as_ref());
        }
    }

    pub(super) fn set_count(&mut self, count: u64) {
        if std::mem::replace(&mut self.state.count, count) != count
            && let Some(at) = self.latest_batch_run()
        {
            self.fit_counts(at);
            self.resume_run(at, |_| false, None);
        }
    }

    pub(super) fn resume(&mut self) {
        if std::mem::take(&mut self.state.is_stopped)
            && let Some(at) = self.latest_batch_run()
        {
            self.resume_run(at, |_| false, None);
        }
    }

    /// How many indices of each step a new run has.
    pub(super) fn sizes(&self) -> impl Iterator<Item = u64> {
        let chosen = self.spec().indices.as_ref().map(|it| it.count_below(self.state.count));
        self.spec().steps.iter().map(move |it| it.count.or(chosen).unwrap_or(self.state.count))
    }

    /// How many tasks of each step have yet to end.
    pub(super) fn unfinished(&self) -> Vec<u64> {
        match (&self.spec().kind, self.latest_run()) {
            _ if self.state.is_stopped => Vec::new(),
            (Kind::Batch, Some(run)) => self.unfinished_in(run),
            _ => self.sizes().collect(),
        }
    }

    fn unfinished_in(&self, run: &Run) -> Vec<u64> {
        let steps = run.steps.iter().zip(self.stale_steps(run, true));
        let unfinished = steps.map(|(step, is_stale)| {
            let batch = &step.batch;
            let is_dropped =
                |it: &&LiveTask| it.index >= batch.count || batch.left_out.contains(it.index);
            let runs_on = self.started_tasks(run, step).filter(is_dropped).count() as u64;
            let again = if self.needs_another_run() { batch.size() } else { 0 };
            batch.size() - if is_stale { 0 } else { batch.finished() } + runs_on + again
        });
        // The steps that a failed run never reached are not about to start.
        unfinished
            .map(|count| if run.is_pipeline() && run.ended_at.is_some() { 0 } else { count })
            .collect()
    }

    pub(super) fn count_changes(&self, old: Option<&Job>, plan: &mut api::JobPlan) {
        let before: u64 = old.map_or(0, |it| it.unfinished().iter().sum());
        let after: u64 = self.unfinished().iter().sum();
        plan.starts = after.saturating_sub(before);
        plan.stops = before.saturating_sub(after);
        let is_outdated = |it: &&LiveTask| {
            it.index < after && !it.is_stopping && it.series != self.target().generation
        };
        if self.spec().service().is_some() {
            let arrays = self.arrays.values().filter(|it| it.series != self.target().generation);
            plan.replaces = self.tasks.values().filter(is_outdated).count() as u64
                + arrays.map(|it| it.indices.count_below(after)).sum::<u64>();
        }
        plan.needed = self.needed().into_iter().max().unwrap_or(0);
        plan.revision = self.state.revision;
    }

    /// How many tasks of each step should run at once.
    pub(super) fn needed(&self) -> Vec<u64> {
        let limits =
            self.sizes().zip(&self.spec().steps).map(|(size, it)| size.min(it.policy.parallelism));
        self.unfinished().into_iter().zip(limits).map(|(left, most)| left.min(most)).collect()
    }
}
