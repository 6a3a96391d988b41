//! A job's tasks that are queued for their first attempt, kept as ranges of indices.
//!
//! The SDK creates each task of an array only when it launches it. The job finds out with the
//! task's first status, or when it withdraws the array, and only then adds a [`LiveTask`] for it.

use std::sync::Arc;

use allot_sdk::{ArrayId, Indices, Task, TaskId, Time};

use super::job::{Job, LiveTask, Series, TaskName};
use super::{Context, Effect};

#[derive(Clone)]
pub struct Array {
    pub id: ArrayId,
    /// As in [`LiveTask`].
    pub series: u64,
    pub step: Arc<str>,
    pub generation: u64,
    pub revision: u64,
    /// The indices for which no status has arrived. Never empty.
    pub indices: Indices,
    since: Time,
    /// Only indices from this one on may be added, so that no task id is used twice.
    takes_from: u64,
    pub is_withdrawn: bool,
}

impl Array {
    fn live(&self, index: u64) -> LiveTask {
        let series = Series { run: self.series, step: self.step.clone() };
        LiveTask::waiting(self.since, index, series, Some(self.generation), self.revision)
    }

    pub fn is_in(&self, series: &Series) -> bool {
        self.series == series.run && self.step == series.step
    }
}

impl Job {
    /// A service's tasks carry their generation in place of a run's number.
    pub fn series_in_id(&self, revision: u64, series: &Series) -> Series {
        let run = if series.run == 0 { self.revisions[&revision].generation } else { series.run };
        Series { run, step: series.step.clone() }
    }

    /// The id pattern and the template of the tasks with this tag.
    pub fn describe_tasks(&self, revision: u64, series: &Series, tag: &str) -> (ArrayId, Task) {
        let spec = &self.revisions[&revision].spec;
        let mut task = spec.step_task(spec.step(&series.step).expect("a step of this revision"));
        let mut suffix = format!(".{}.{tag}", self.series_in_id(revision, series).run);
        let prefix = format!("{}.", self.name);
        let mut name = prefix.clone();
        if series.run != 0 {
            suffix += &format!(".r{revision}");
            task = task.env("ALLOT_JOB_RUN", series.run.to_string());
        }
        if !series.step.is_empty() {
            suffix += &format!(".{}", series.step);
            name += &format!("{}.", series.step);
        }
        let id = ArrayId::new(prefix, suffix).expect("a job's name and numbers make an id");
        (id, task.name(name))
    }

    pub fn launch_array(
        &mut self,
        context: &mut Context,
        revision: u64,
        indices: Indices,
        series: &Series,
    ) {
        let Some(first) = indices.first() else { return };
        let generation = self.revisions[&revision].generation;
        let in_id = self.series_in_id(revision, series);
        let has_room = |it: &Array| {
            it.is_in(&in_id)
                && it.revision == revision
                && it.takes_from <= first
                && !it.is_withdrawn
        };
        let open = self
            .last_arrays
            .remove(&series.step)
            .filter(|tag| self.arrays.get(tag).is_some_and(has_room));
        let tag = open.unwrap_or_else(|| context.new_tag());
        let (id, template) = self.describe_tasks(revision, series, &tag);
        self.last_arrays.insert(series.step.clone(), tag.clone());
        let array = self.arrays.entry(tag).or_insert_with(|| Array {
            id: id.clone(),
            series: in_id.run,
            step: in_id.step,
            generation,
            revision,
            indices: Indices::default(),
            since: context.now,
            takes_from: 0,
            is_withdrawn: false,
        });
        array.indices.insert_all(&indices);
        array.takes_from = indices.end();
        let role = self.revisions[&revision].spec.role.clone();
        context.effects.push(Effect::SubmitArray(id, role, template, indices));
    }

    pub fn withdraw_arrays(
        &mut self,
        context: &mut Context,
        applies: impl Fn(&Self, &Array) -> bool,
    ) {
        let chosen = self.arrays.iter().filter(|(_, it)| !it.is_withdrawn && applies(self, it));
        for tag in chosen.map(|(tag, _)| tag.clone()).collect::<Vec<_>>() {
            let Some(array) = self.arrays.get_mut(&tag) else { continue };
            array.is_withdrawn = true;
            context.effects.push(Effect::WithdrawArray(array.id.clone()));
        }
    }

    /// Moves a task from its array to the live tasks, if it is still in one.
    pub fn on_launch(&mut self, id: &TaskId) {
        let Some(TaskName { tag, index, .. }) = TaskName::parse(id) else { return };
        let Some(array) = self.arrays.get_mut(tag) else { return };
        if array.indices.remove(index) {
            self.tasks.insert(id.clone(), array.live(index));
        }
        if array.indices.is_empty() {
            self.arrays.remove(tag);
        }
    }

    pub fn on_withdrawn(&mut self, tag: &str, taken_back: &Indices) {
        let Some(array) = self.arrays.remove(tag) else { return };
        for index in array.indices.without(taken_back).ranges().flatten() {
            self.tasks.insert(array.id.task_id(index), array.live(index));
        }
    }
}
