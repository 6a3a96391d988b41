//! What the agent tells a master when it registers: its tasks, and every unacknowledged update.
//!
//! An *assignment* is the master's description of a task, as sent in a launch order. (A `Launch` is
//! what the agent makes of it for the supervisor.) The agent stores a summary of each assignment,
//! and returns it when it registers. The protocol calls that summary the *receipt*.

use std::sync::Arc;

use allot_model::agent::{Assignment, HeldTask};
use allot_model::{TaskStatus, limits, records};
use allot_proto::v1;
use prost::Message;

use super::TaskTable;

/// The bytes that all assignments together may take in one registration.
const ASSIGNMENTS_BYTES: usize = limits::WIRE_BYTES / 2;

/// The assignment without its environment, files and secrets. Encoded, it takes far less memory.
pub(super) fn summarize(assignment: &Assignment) -> Arc<[u8]> {
    let mut assignment = assignment.clone();
    assignment.task.drop_inputs();
    assignment.secrets = Default::default();
    v1::Assignment::from(assignment).encode_to_vec().into()
}

pub(super) fn tenant(assignment: &Assignment) -> Option<Arc<str>> {
    let origin = assignment.origin.as_ref()?;
    Some(records::tenant(origin.principal.as_ref(), &origin.role).into())
}

/// The tenant in a summary that [`summarize`] has made.
pub(super) fn stored_tenant(summary: &[u8]) -> Option<Arc<str>> {
    tenant(&v1::Assignment::decode(summary).ok()?.try_into().ok()?)
}

impl TaskTable {
    /// The tasks to list in a `Register`. Each comes with its receipt, from which a master that was
    /// restored from a backup can rebuild its record of the task.
    ///
    /// All receipts together must fit in `ASSIGNMENTS_BYTES`, so each task gets an equal part of
    /// those bytes. A receipt that is larger than its part is shortened, by leaving out the task's
    /// command, labels and health check.
    pub fn held_tasks(&self) -> Vec<HeldTask> {
        let share = ASSIGNMENTS_BYTES / self.tasks.len().max(1);
        let mut left = ASSIGNMENTS_BYTES;
        let mut decode = |bytes: &[u8]| {
            let mut message = v1::Assignment::decode(bytes).ok()?;
            if let Some(task) = message.task.as_mut().filter(|_| bytes.len() > share) {
                task.command = None;
                task.labels.clear();
                task.health = None;
            }
            left = left.checked_sub(message.encoded_len())?;
            message.try_into().ok().map(Box::new)
        };
        let held = self.tasks.iter().map(|(id, task)| HeldTask {
            id: id.clone(),
            resources: task.record.resources.clone(),
            started: task.record.started,
            ended: task.record.ended,
            receipt: decode(&task.record.assignment),
        });
        held.collect()
    }

    /// A master has accepted the registration. Sends every unacknowledged update again.
    pub fn registered(&mut self) {
        self.effects.updates = self.unacknowledged().cloned().collect();
    }

    /// Tasks in executors come first, so that the master hears of their ends before the executor's.
    pub fn unacknowledged(&self) -> impl Iterator<Item = &TaskStatus> {
        let in_executors = self.tasks.values().filter(|it| it.record.in_executor.is_some());
        let others = self.tasks.values().filter(|it| it.record.in_executor.is_none());
        in_executors.chain(others).flat_map(|task| {
            task.record.unacknowledged.iter().filter(|status| task.health.may_send(status))
        })
    }
}
