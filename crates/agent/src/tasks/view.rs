//! Read-only queries of the table, for the daemon and for gateways.

use std::collections::HashSet;
use std::sync::Arc;

use allot_model::{Outcome, TaskId, TaskStatus};

use super::{Task, TaskRecord, TaskTable};

/// One task in the table.
#[derive(Clone, Copy)]
pub struct TaskView<'a> {
    pub id: &'a TaskId,
    pub record: &'a TaskRecord,
    pub kill_requested: bool,
    /// Whether it is a live task in an executor, and has been delivered to that executor.
    pub is_delivered: bool,
    /// Set if it is a live executor.
    pub executor: Option<ExecutorView>,
}

#[derive(Clone, Copy)]
pub struct ExecutorView {
    pub is_subscribed: bool,
    /// Whether it has subscribed at any time since the agent started.
    pub has_subscribed: bool,
    /// Whether it is shutting down or being killed.
    pub is_stopping: bool,
}

/// How many tasks have ended since the agent started. Executors count only under `executors`.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndCounts {
    pub finished: u64,
    pub failed: u64,
    pub killed: u64,
    /// Lost or dropped.
    pub lost: u64,
    pub executors: u64,
}

impl EndCounts {
    pub(super) fn count(&mut self, record: &TaskRecord, status: &TaskStatus) {
        let counter = match status.state.outcome() {
            None => return,
            Some(_) if record.executor.is_some() => &mut self.executors,
            Some(Outcome::Finished) => &mut self.finished,
            Some(Outcome::Failed) => &mut self.failed,
            Some(Outcome::Killed) => &mut self.killed,
            Some(_) => &mut self.lost,
        };
        *counter += 1;
    }
}

impl TaskTable {
    pub fn task(&self, id: &str) -> Option<TaskView<'_>> {
        let (id, task) = self.tasks.get_key_value(id)?;
        let in_executor =
            task.record.in_executor.as_ref().and_then(|record| {
                self.executors.live.get(record.executor.as_str())?.tasks.get(id)
            });
        Some(TaskView {
            id,
            record: &task.record,
            kill_requested: in_executor.map_or(task.kill_requested, |it| it.kill_requested),
            is_delivered: in_executor.is_some_and(|it| it.is_delivered()),
            executor: self.executors.live.get(id).map(|executor| ExecutorView {
                is_subscribed: executor.is_subscribed,
                has_subscribed: executor.has_subscribed,
                is_stopping: task.kill_requested || executor.shutdown.is_some(),
            }),
        })
    }

    /// Every task and executor, including those whose end the master has yet to acknowledge.
    pub fn tasks(&self) -> impl Iterator<Item = TaskView<'_>> {
        self.tasks.keys().filter_map(|id| self.task(id.as_str()))
    }

    /// The live executors.
    pub fn executors(&self) -> impl Iterator<Item = TaskView<'_>> {
        self.executors.live.keys().filter_map(|id| self.task(id.as_str()))
    }

    /// The live tasks in an executor.
    pub fn tasks_in(&self, executor: &TaskId) -> impl Iterator<Item = TaskView<'_>> + use<'_> {
        let ids = self.executors.live.get(executor).into_iter().flat_map(|it| it.tasks.keys());
        ids.filter_map(|id| self.task(id.as_str()))
    }

    /// The tasks that have running processes of their own.
    pub fn running(&self) -> impl Iterator<Item = (&TaskId, &TaskRecord)> {
        let records = self.live_tasks().map(|(id, task)| (id, &task.record));
        records.filter(|(_, record)| record.command_pid.is_some())
    }

    pub(super) fn live_tasks(&self) -> impl Iterator<Item = (&TaskId, &Task)> {
        self.tasks.iter().filter(|(_, task)| !task.record.ended)
    }

    /// The trees of the images that live tasks run in.
    pub fn image_trees(&self) -> HashSet<String> {
        self.live_tasks().filter_map(|(_, task)| task.record.image_tree.clone()).collect()
    }

    pub fn has_live_tasks(&self) -> bool {
        self.live_tasks().next().is_some()
    }

    /// `None` for an unknown task.
    pub fn has_ended(&self, id: &str) -> Option<bool> {
        let recorded = self.tasks.get(id).map(|task| task.record.ended);
        recorded.or(self.retired.contains(id).then_some(true))
    }

    /// Whose files those under this id are, if that is known. A retired task comes first, because
    /// a later launch with its id is refused and has no files.
    pub fn tenant_of_files(&self, id: &str) -> Option<&Arc<str>> {
        self.retired.tenant(id).or_else(|| Some(&self.tasks.get(id)?.tenant))?.as_ref()
    }

    pub fn end_counts(&self) -> EndCounts {
        self.end_counts
    }

    /// How many bytes each running task may have in its sandbox, or zero for no limit. An executor
    /// that has a limit also gets the disk of its tasks.
    pub fn disk_limits(&self) -> Vec<(TaskId, u64)> {
        let limit = |(id, record): (&TaskId, &TaskRecord)| {
            let own = record.options.disk_bytes;
            let of_tasks = self.executors.live.get(id).filter(|_| own > 0).map_or(0, |executor| {
                let peak = record.gateway.as_ref().map_or(0, |it| it.peak_task_disk_bytes);
                executor.task_disk_bytes().max(peak)
            });
            (id.clone(), own.saturating_add(of_tasks))
        };
        self.running().map(limit).collect()
    }
}
