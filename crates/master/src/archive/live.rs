//! The tasks that are not in the archive yet, so that a query counts each task exactly once.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use allot_core::views::TaskView;
use allot_model::records::TaskRecord;
use allot_model::{TaskId, TaskState, TaskStatus, Time};

#[derive(Clone)]
pub(super) struct LiveTask {
    pub record: Arc<TaskRecord>,
    state: TaskState,
    since: Time,
    started_at: Option<Time>,
}

impl LiveTask {
    pub fn launched(record: Arc<TaskRecord>) -> Self {
        Self { state: TaskState::Staging, since: record.launched_at, started_at: None, record }
    }

    pub fn of(task: &TaskView) -> Self {
        let TaskStatus { state, time, .. } = task.status;
        Self { record: task.record.clone(), state, since: time, started_at: task.started_at }
    }

    pub fn into_view(self) -> TaskView {
        let status = TaskStatus::new(self.record.spec.id.clone(), 0, self.state, self.since);
        TaskView { record: self.record, status, started_at: self.started_at }
    }
}

#[derive(Default)]
pub(super) struct Live {
    /// An ended task stays here, with the number of its entry, until the archive has it.
    tasks: BTreeMap<TaskId, (LiveTask, Option<u64>)>,
    /// Those ended tasks in order, with that number and when they ended.
    ended: VecDeque<(u64, Arc<TaskRecord>, Time)>,
    /// The tasks with earlier entries are forgotten.
    first: u64,
}

impl Live {
    pub fn put(&mut self, task: LiveTask) {
        self.tasks.insert(task.record.spec.id.clone(), (task, None));
    }

    pub fn end(&mut self, record: Arc<TaskRecord>, number: u64, released: Time) {
        if let Some((_, entry)) = self.tasks.get_mut(&record.spec.id) {
            *entry = Some(number);
        }
        self.ended.push_back((number, record, released));
    }

    /// The archive has the entries before `position`.
    pub fn forget_before(&mut self, position: u64) {
        let count = self.ended.partition_point(|it| it.0 < position);
        for (number, record, _) in self.ended.drain(..count) {
            self.first = number + 1;
            // A later task may have its id.
            if self.tasks.get(&record.spec.id).is_some_and(|it| it.1 == Some(number)) {
                self.tasks.remove(&record.spec.id);
            }
        }
    }

    /// The tasks that an archive at `position` lacks, each with when it ended, or else `now`. `None`
    /// if some of them are forgotten.
    pub fn beyond(&self, position: u64, now: Time) -> Option<Vec<(Arc<TaskRecord>, Time)>> {
        let live =
            self.tasks.values().filter(|it| it.1.is_none()).map(|it| (it.0.record.clone(), now));
        let ended = self.ended.iter().filter(|it| it.0 >= position).map(|it| (it.1.clone(), it.2));
        (self.first <= position).then(|| live.chain(ended).collect())
    }

    /// Up to `most` tasks, whose ids follow `id`.
    pub fn after(&self, id: &str, most: usize) -> Vec<LiveTask> {
        let later = self.tasks.range::<str, _>((Bound::Excluded(id), Bound::Unbounded));
        later.take(most).map(|(_, (task, _))| task.clone()).collect()
    }
}
