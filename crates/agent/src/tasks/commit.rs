//! Which records must be stored, and what is released once they are. One commit runs at a time.

use std::collections::BTreeSet;
use std::mem::take;

use allot_model::TaskId;

use super::{ExecutorCommand, SupervisorState, TaskRecord, TaskTable};
use crate::formats::Request;

#[derive(Default)]
pub(super) struct Commits {
    /// The tasks for the next commit.
    pub changed: BTreeSet<TaskId>,
    /// Whether one of them cannot start until it is stored.
    pub launch_waits: bool,
    /// The tasks whose records are being written now. The flag is true if the record being written
    /// shows the task as ended, or is being deleted. Once that is on disk, the supervisor may
    /// forget the task.
    running: Vec<(TaskId, bool)>,
    /// Commands that wait for the next commit, and for the running one.
    after_next: Vec<ExecutorCommand>,
    after_running: Vec<ExecutorCommand>,
}

impl Commits {
    /// Whether the task has a change that is not on disk yet.
    pub fn is_pending(&self, id: &TaskId) -> bool {
        self.changed.contains(id) || self.running.iter().any(|(other, _)| other == id)
    }

    pub fn waiting_commands(&self) -> usize {
        self.after_next.len() + self.after_running.len()
    }
}

impl TaskTable {
    pub fn has_changes(&self) -> bool {
        !self.commits.changed.is_empty()
    }

    /// Whether a task cannot start until the next commit. Other changes may be delayed.
    pub fn launch_waits(&self) -> bool {
        self.commits.launch_waits
    }

    /// Returns the records to store atomically, with `None` for one to delete. Call
    /// [`committed`](Self::committed) when they are durable, and before calling this again.
    pub fn begin_commit(&mut self) -> Vec<(TaskId, Option<TaskRecord>)> {
        let commits = &mut self.commits;
        commits.launch_waits = false;
        commits.after_running.append(&mut commits.after_next);
        let mut changes = Vec::new();
        for id in take(&mut commits.changed) {
            let record = self.tasks.get_mut(&id).map(|task| {
                task.health.begin_commit(&task.record);
                task.record.clone()
            });
            commits.running.push((id.clone(), record.as_ref().is_none_or(|record| record.ended)));
            changes.push((id, record));
        }
        changes
    }

    pub fn committed(&mut self) {
        self.effects.executor_commands.append(&mut self.commits.after_running);
        for (id, has_ended) in take(&mut self.commits.running) {
            if has_ended {
                self.acknowledge_end_to_executor(&id);
                self.request(Request::Forget(id.to_string()));
            } else if let Some(task) = self.tasks.get_mut(&id) {
                task.is_stored = true;
                if self.supervisor == SupervisorState::Connected {
                    self.effects.requests.extend(task.launch_request());
                }
                self.health_committed(&id);
            }
        }
    }

    /// Issues the command once every change made so far is on disk.
    pub(super) fn when_stored(&mut self, command: ExecutorCommand) {
        if !self.commits.changed.is_empty() {
            self.commits.after_next.push(command);
        } else if !self.commits.running.is_empty() {
            self.commits.after_running.push(command);
        } else {
            self.effects.executor_commands.push(command);
        }
    }
}
