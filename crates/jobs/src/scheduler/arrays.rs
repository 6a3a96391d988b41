//! A job's tasks that are queued for their first attempt, kept as ranges of indices.
//!
//! The SDK creates each task of an array only when it launches it. The job finds out with the
//! task's first status, or when it withdraws the array, and only then adds a [`LiveTask`] for it.

use allot_sdk::{ArrayId, Indices, Task, TaskId, Time};

use super::job::{Job, LiveTask, TaskName};
use super::{Context, Effect};

#[derive(Clone)]
pub struct Array {
    pub id: ArrayId,
    /// As in [`LiveTask`].
    pub series: u64,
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
        LiveTask::waiting(self.since, index, self.series, Some(self.generation), self.revision)
    }
}

impl Job {
    /// The id pattern and the template of the tasks with this tag. `run` is `None` for a service.
    pub fn describe_tasks(&self, revision: u64, run: Option<u64>, tag: &str) -> (ArrayId, Task) {
        let series = run.unwrap_or(self.revisions[&revision].generation);
        let suffix = run.map(|_| format!(".r{revision}")).unwrap_or_default();
        let prefix = format!("{}.", self.name);
        let template = self.revisions[&revision].template.clone().name(&prefix);
        let id = ArrayId::new(prefix, format!(".{series}.{tag}{suffix}"));
        (
            id.expect("a job's name and numbers make an id"),
            run.into_iter().fold(template, |task, run| task.env("ALLOT_JOB_RUN", run.to_string())),
        )
    }

    pub fn launch_array(
        &mut self,
        context: &mut Context,
        revision: u64,
        indices: Indices,
        run: Option<u64>,
    ) {
        let Some(first) = indices.first() else { return };
        let generation = self.revisions[&revision].generation;
        let series = run.unwrap_or(generation);
        let has_room = |it: &Array| {
            (it.series, it.revision) == (series, revision)
                && it.takes_from <= first
                && !it.is_withdrawn
        };
        let open = self.last_array.clone().filter(|tag| self.arrays.get(tag).is_some_and(has_room));
        let tag = open.unwrap_or_else(|| context.new_tag());
        let (id, template) = self.describe_tasks(revision, run, &tag);
        self.last_array = Some(tag.clone());
        let array = self.arrays.entry(tag).or_insert_with(|| Array {
            id: id.clone(),
            series,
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
