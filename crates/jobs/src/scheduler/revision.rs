//! Applies a new spec or count to a job, and counts the changes for `allot job plan`.

use allot_sdk::{Indices, api};

use super::job::{Job, LiveTask, Phase, Revision, Update};
use crate::spec::{Kind, Spec};

impl Job {
    /// Makes `spec` the present revision. A service's instances are replaced if their task has
    /// changed, or in any case with `always`.
    pub(super) fn revise(&mut self, spec: Spec, always: bool) {
        let old = self.state.revision;
        let old_generation = self.target().generation;
        let stable = self.state.update.as_ref().map_or(old, |it| it.from);
        let alike = [old, stable]
            .map(|it| &self.revisions[&it])
            .into_iter()
            .find(|it| !always && it.spec.has_same_tasks(&spec));
        let same_work = (std::iter::once(self.target()).chain(self.revisions.values()))
            .find(|it| it.spec.task.has_same_work(&spec.task))
            .map(|it| it.work);
        let is_new_work = same_work != Some(self.target().work);
        let may_mend = spec.may_mend(self.spec());
        let is_new_schedule = spec.schedule_text() != self.spec().schedule_text();
        self.state.revisions_made += 1;
        let number = self.state.revisions_made;
        let is_service = spec.service().is_some();
        let generation = alike.map_or(number, |it| it.generation);
        self.revisions.insert(number, Revision::new(spec, generation, same_work.unwrap_or(number)));
        self.state.revision = number;
        self.state.rolled_back = None;
        if is_new_work {
            self.state.work_changed_in = number;
        }
        if is_new_schedule {
            self.forget_schedule();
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
        if matches!(self.spec().kind, Kind::Batch(_)) {
            match self.state.runs.last_mut() {
                Some(run) if !run.has_succeeded() => run.resume(may_mend),
                _ => _ = self.queue_run_for_new_work(),
            }
        }
    }

    pub(super) fn set_count(&mut self, count: u64) {
        self.state.count = count;
        if matches!(self.spec().kind, Kind::Batch(_))
            && !self.state.run_is_queued
            && let Some(run) = self.state.runs.last_mut().filter(|it| it.batch.count != count)
        {
            run.batch.count = count;
            run.resume(false);
        }
    }

    pub(super) fn resume(&mut self) {
        if std::mem::take(&mut self.state.is_stopped) && matches!(self.spec().kind, Kind::Batch(_))
        {
            self.state.runs.last_mut().into_iter().for_each(|it| it.resume(false));
        }
    }

    pub(super) fn count_changes(&self, old: Option<&Job>, plan: &mut api::JobPlan) {
        let unfinished = |job: &Job| match (&job.spec().kind, job.latest_run()) {
            _ if job.state.is_stopped => 0,
            (Kind::Batch(_), Some(run)) => {
                let open = run.batch.count - run.batch.ended.count_below(run.batch.count);
                let runs_on =
                    |it: &&LiveTask| it.index >= run.batch.count && it.phase != Phase::Waiting;
                let again = if job.needs_another_run() { run.batch.count } else { 0 };
                open + job.tasks.values().filter(runs_on).count() as u64 + again
            }
            _ => job.state.count,
        };
        let before = old.map_or(0, unfinished);
        let after = unfinished(self);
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
        plan.needed = after
            .min(self.state.count)
            .min(self.spec().batch().map_or(u64::MAX, |it| it.parallelism));
        plan.revision = self.state.revision;
    }
}
