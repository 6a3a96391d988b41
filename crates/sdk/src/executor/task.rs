//! A task that an executor has received.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use allot_model::{Resources, TaskId};
use allot_proto::v1::TaskState;
use tokio::sync::watch;

use super::mailbox::Mailbox;
use crate::Error;

pub(super) struct TaskInfo {
    pub id: TaskId,
    pub name: String,
    pub resources: Resources,
    pub data: Vec<u8>,
    pub labels: BTreeMap<String, String>,
    pub killed: watch::Receiver<bool>,
}

/// A task that an [`Executor`](crate::Executor) runs. Move it to the thread or future that does the
/// work.
///
/// [`finish`](Self::finish) and [`fail`](Self::fail) consume it, so it ends once. Dropping it also
/// ends it: as killed if a kill was requested, and as failed otherwise. When it ends, the
/// executor's limits shrink by the task's resources, so free its memory first.
pub struct ExecutorTask {
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) info: Box<TaskInfo>,
}

impl ExecutorTask {
    /// The task's id in the cluster.
    pub fn id(&self) -> &TaskId {
        &self.info.id
    }

    /// Its [name](crate::Task::name), which may be empty.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// The resources that it adds to the executor, with the ports and devices that it was given.
    pub fn resources(&self) -> &Resources {
        &self.info.resources
    }

    /// What was given to [`Task::in_executor`](crate::Task::in_executor).
    pub fn data(&self) -> &[u8] {
        &self.info.data
    }

    /// Its [labels](crate::Task::label).
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.info.labels
    }

    /// Whether it has been killed, or has passed its time limit. If so, stop its work and drop it.
    pub fn is_killed(&self) -> bool {
        *self.info.killed.borrow()
    }

    /// Resolves once [`is_killed`](Self::is_killed) is true. This is cancel safe.
    pub async fn killed(&self) {
        // The sender lives until the task has ended, which is after this borrow.
        let _ = self.info.killed.clone().wait_for(|&killed| killed).await;
    }

    /// The same as [`Executor::send_message`](crate::Executor::send_message).
    pub fn send_message(&self, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        self.mailbox.send_message(data.into())
    }

    /// Ends the task as finished. The first 2,048 bytes of `message` become the message of its
    /// final status. Unlike [`send_message`](Self::send_message), that is never lost, so it can
    /// carry a result.
    pub fn finish(self, message: impl Into<String>) {
        self.end(TaskState::Finished, message.into());
    }

    /// Ends the task as failed, with a message as in [`finish`](Self::finish).
    pub fn fail(self, message: impl Into<String>) {
        self.end(TaskState::Failed, message.into());
    }

    fn end(&self, how: TaskState, message: String) {
        self.mailbox.change(|state| state.end(self.id(), how, message));
    }
}

impl Drop for ExecutorTask {
    fn drop(&mut self) {
        if self.is_killed() {
            self.end(TaskState::Killed, "killed on request".into());
        } else {
            self.end(TaskState::Failed, "the executor dropped the task without ending it".into());
        }
    }
}

impl fmt::Debug for ExecutorTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExecutorTask({})", self.id())
    }
}
