//! The API's views of runs and their steps, and the words for their progress.

use std::collections::BTreeMap;

use allot_sdk::api::{self, JobState};
use allot_sdk::{Indices, Time};

use super::job::Job;
use super::run::{Run, StepRun, Totals, UNKNOWN_REVISION};

/// The most steps that one line of progress names.
const STEPS_NAMED: usize = 3;

/// The indices as the API has them, in ranges that include both ends.
pub fn index_ranges(indices: &Indices) -> Vec<api::IndexRange> {
    indices.ranges().map(|it| api::IndexRange { first: it.start, last: it.end - 1 }).collect()
}

/// Each step of a run with its name, or else the run itself with an empty name.
pub fn parts(run: &api::JobRun) -> Vec<(&str, &api::JobRun)> {
    let steps = run.steps.iter().filter_map(|it| Some((it.name.as_str(), it.run.as_ref()?)));
    if run.steps.is_empty() { vec![("", run)] } else { steps.collect() }
}

pub(super) fn parts_mut(run: &mut api::JobRun) -> Vec<&mut api::JobRun> {
    if run.steps.is_empty() {
        return vec![run];
    }
    run.steps.iter_mut().filter_map(|it| it.run.as_mut()).collect()
}

/// Such as `7 of 10 succeeded, 3 failed`, or `1 of 3 steps succeeded; train: 7 of 10 succeeded, 3
/// failed`. `remark` follows the count of what has succeeded.
pub(super) fn progress(run: &api::JobRun, remark: &str) -> String {
    if run.steps.is_empty() {
        let failed = (run.failed_count != 0).then(|| format!(", {} failed", run.failed_count));
        let left_out =
            (run.left_out_count != 0).then(|| format!(", {} left out", run.left_out_count));
        let failed = failed.unwrap_or_default() + &left_out.unwrap_or_default();
        return format!("{} of {} succeeded{remark}{failed}", run.succeeded_count, run.count);
    }
    let steps = parts(run);
    let done = steps.iter().filter(|it| it.1.state() == JobState::Succeeded).count();
    let mut text = format!("{done} of {} steps succeeded{remark}", steps.len());
    let notable =
        steps.iter().filter(|it| matches!(it.1.state(), JobState::Running | JobState::Failed));
    for (name, step) in notable.take(STEPS_NAMED) {
        text += &format!("; {name}: {}", progress(step, ""));
    }
    text
}

/// One sentence about a run that has ended.
pub fn describe_end(job: &str, run: &api::JobRun) -> String {
    let verb = match run.state() {
        JobState::Succeeded => "has succeeded",
        JobState::Failed => "has failed",
        _ => "was stopped",
    };
    format!("run {} of job {job} {verb}: {}", run.number, progress(run, ""))
}

impl Run {
    /// Without its indices. Only the job's description can tell an open run's steps that wait from
    /// those that never will run.
    pub(super) fn view(&self) -> api::JobRun {
        let state = match (self.ended_at, self.is_cancelled) {
            (None, false) => JobState::Running,
            (None, true) => JobState::Stopping,
            _ if self.has_succeeded() => JobState::Succeeded,
            (Some(_), true) => JobState::Stopped,
            (Some(_), false) => JobState::Failed,
        };
        let view = |steps: &[StepRun], state: JobState| {
            let sum =
                |of: fn(&StepRun, Totals) -> u64| steps.iter().map(|it| of(it, it.totals())).sum();
            api::JobRun {
                number: self.number,
                state: state.into(),
                started_unix_micros: self.started_at.as_micros(),
                ended_unix_micros: self.ended_at.map(Time::as_micros),
                count: sum(|step, it| step.batch.count - it.left_out),
                succeeded_count: sum(|step, it| if step.is_stale { 0 } else { it.succeeded }),
                failed_count: sum(|step, it| if step.is_stale { 0 } else { it.failed }),
                left_out_count: sum(|_, it| it.left_out),
                ..api::JobRun::default()
            }
        };
        let step = |step: &StepRun| api::JobStepRun {
            name: step.name.clone(),
            after: Vec::new(),
            run: Some(view(std::slice::from_ref(step), step.state_in(state))),
        };
        let steps = self.steps.iter().filter(|_| self.is_pipeline()).map(step).collect();
        api::JobRun { steps, ..view(&self.steps, state) }
    }
}

impl StepRun {
    fn state_in(&self, run: JobState) -> JobState {
        let Totals { succeeded, failed, .. } = self.totals();
        let has_ended = self.batch.is_aborted || succeeded + failed == self.batch.count;
        match run {
            _ if self.has_succeeded() => JobState::Succeeded,
            _ if has_ended && !self.is_stale => JobState::Failed,
            JobState::Running if self.is_stale || !self.has_begun() => JobState::Waiting,
            JobState::Failed if failed == 0 => JobState::Blocked,
            other => other,
        }
    }
}

impl Job {
    /// For each revision, the indices that have ended or are running under it.
    fn indices_by_revision(&self, run: &Run, step: &StepRun) -> Vec<api::RevisionIndices> {
        let mut all: BTreeMap<_, _> =
            step.revisions.iter().map(|(&revision, it)| (revision, it.ended.clone())).collect();
        for task in self.started_tasks(run, step) {
            all.entry(task.revision).or_default().insert(task.index);
        }
        all.remove(&UNKNOWN_REVISION);
        all.retain(|_, indices| step.totals.is_some() || indices.count() != 0);
        let view = |(revision, indices)| api::RevisionIndices {
            revision,
            indices: index_ranges(&indices),
        };
        all.into_iter().map(view).collect()
    }

    pub(super) fn run_view(&self, run: &Run, with_indices: bool) -> api::JobRun {
        let mut view = run.view();
        if run.ended_at.is_none()
            || self.state.runs.last().is_some_and(|it| it.number == run.number)
        {
            self.add_order(&mut view);
        }
        if with_indices {
            for (view, step) in parts_mut(&mut view).into_iter().zip(&run.steps) {
                self.add_indices(view, run, step);
            }
        }
        view
    }

    /// Says what each step waits for, and which ones wait in vain.
    fn add_order(&self, view: &mut api::JobRun) {
        let mut states = BTreeMap::new();
        for step in &mut view.steps {
            let message = self.spec().message.steps.iter().find(|it| it.name == step.name);
            step.after = message.map(|it| it.after.clone()).unwrap_or_default();
            let Some(run) = &mut step.run else { continue };
            if run.state() == JobState::Waiting {
                let before: Vec<_> = step.after.iter().filter_map(|it| states.get(it)).collect();
                if before.contains(&&JobState::Failed) || before.contains(&&JobState::Blocked) {
                    run.set_state(JobState::Blocked);
                } else if before.iter().all(|it| **it == JobState::Succeeded) {
                    run.set_state(JobState::Running);
                }
            }
            states.insert(step.name.clone(), run.state());
        }
    }

    fn add_indices(&self, view: &mut api::JobRun, run: &Run, step: &StepRun) {
        let batch = &step.batch;
        if step.is_stale {
            view.pending = index_ranges(&Indices::of(0..batch.count));
            return;
        }
        view.revisions = self.indices_by_revision(run, step);
        if step.totals.is_none() {
            let running: Indices = self.started_tasks(run, step).map(|it| it.index).collect();
            view.pending =
                index_ranges(&Indices::of(0..batch.count).without(&batch.ended).without(&running));
            view.succeeded = index_ranges(&batch.succeeded_among(&batch.ended));
            view.failed = index_ranges(&batch.within_count(&batch.failed));
            view.running = index_ranges(&running);
        } else if run.ended_at.is_none() {
            // A step that had succeeded before its run was resumed.
            view.succeeded = index_ranges(&Indices::of(0..batch.count));
        }
    }
}
