//! Status updates from the executors of a gateway.
//!
//! A native executor reports only a task's start and end. A gateway's executor may send any number
//! of updates, and each is passed on to the framework with its data.
//!
//! The executor keeps an update until the agent acknowledges it, which it does only after storing
//! it. If the agent crashes, the executor sends the unstored ones again in the same order, so they
//! get the same sequence numbers as before.

use allot_model::{Outcome, TaskId, TaskState, TaskStatus, Time, limits};

use super::{ExecutorCommand, ExecutorEvent, TaskRecord, TaskTable};

/// How many updates, of all executors together, may wait for the disk.
const MAX_UNSTORED: usize = 4 * limits::TASKS_PER_AGENT;

/// What an executor reports about one of its tasks.
pub struct GatewayUpdate {
    /// The task's id in the gateway's API.
    pub task: String,
    /// The executor's id for this update. A repeat has the same one.
    pub tag: [u8; 16],
    /// `None` while the task runs.
    pub outcome: Option<Outcome>,
    pub message: String,
    /// For the framework. At most [`limits::STATUS_DATA_BYTES`].
    pub data: Option<Vec<u8>>,
}

/// Numbers an update and adds it to the record. Returns the updates to send now.
///
/// When the master falls behind, the oldest updates are dropped, and new ones are withheld until it
/// has caught up. A task's end is never withheld.
pub(super) fn queue(record: &mut TaskRecord, mut status: TaskStatus) -> Vec<TaskStatus> {
    let TaskRecord { gateway: Some(gateway), unacknowledged, ended, .. } = record else {
        return Vec::new();
    };
    gateway.sequence = status.sequence.max(gateway.sequence + 1);
    status.sequence = gateway.sequence;
    unacknowledged.push(status);
    while TaskStatus::are_too_many(unacknowledged.iter()) {
        unacknowledged.remove(0);
        gateway.withheld.get_or_insert(gateway.sequence);
    }
    if gateway.withheld.is_some() && !*ended {
        return Vec::new();
    }
    let first = gateway.withheld.take().unwrap_or(gateway.sequence);
    unacknowledged.iter().filter(|it| it.sequence >= first).cloned().collect()
}

/// Returns the withheld updates, if acknowledging `sequence` means that the master has caught up.
pub(super) fn release(record: &mut TaskRecord, sequence: u64) -> Vec<TaskStatus> {
    let gateway = record.gateway.as_mut();
    match gateway.and_then(|it| it.withheld.take_if(|first| *first - 1 <= sequence)) {
        Some(_) => record.unacknowledged.clone(),
        None => Vec::new(),
    }
}

impl TaskTable {
    /// Takes all the updates, or returns false and takes none if too many wait for the disk. A
    /// repeat, or an update of a task that is not alive, is only acknowledged.
    pub fn on_gateway_updates(
        &mut self,
        now: Time,
        executor: &TaskId,
        updates: Vec<GatewayUpdate>,
    ) -> bool {
        if self.commits.waiting_commands() + updates.len() > MAX_UNSTORED {
            return false;
        }
        for GatewayUpdate { task, tag, outcome, message, data } in updates {
            if let Some(id) = self.find_gateway_task(executor, &task).cloned()
                && self.remember_tag(&id, &tag)
            {
                let state = outcome.map_or(TaskState::Running, TaskState::Ended);
                let mut status = TaskStatus::new(id, 0, state, now).with_message(message);
                status.data = data.map(Into::into);
                match outcome {
                    Some(_) => self.on_reported_end(status),
                    None => self.report(status),
                }
            }
            let event = ExecutorEvent::Acknowledged { task, tag: tag.into() };
            self.when_stored(ExecutorCommand::Send(executor.clone(), event));
        }
        true
    }

    /// Finds a live task that was delivered to the executor, by its id in the gateway's API.
    pub fn find_gateway_task(&self, executor: &TaskId, name: &str) -> Option<&TaskId> {
        let tasks = self.executors.live.get(executor)?.tasks.iter();
        tasks.filter(|(_, task)| task.is_delivered()).map(|(id, _)| id).find(|id| {
            let gateway = self.tasks.get(*id).and_then(|task| task.record.gateway.as_ref());
            gateway.is_some_and(|it| it.task_id == name)
        })
    }

    /// Returns false if the task has already had an update with this tag.
    fn remember_tag(&mut self, id: &TaskId, tag: &[u8; 16]) -> bool {
        let gateway = self.tasks.get_mut(id).and_then(|task| task.record.gateway.as_mut());
        let Some(gateway) = gateway.filter(|it| it.tags.iter().all(|seen| seen != tag)) else {
            return false;
        };
        if gateway.tags.len() >= limits::QUEUED_STATUSES {
            gateway.tags.remove(0);
        }
        gateway.tags.push(tag.to_vec());
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(updates: Vec<TaskStatus>) -> Vec<u64> {
        updates.iter().map(|it| it.sequence).collect()
    }

    fn add(record: &mut TaskRecord) -> Vec<u64> {
        let mut status =
            TaskStatus::new("t".parse().unwrap(), 0, TaskState::Running, Time::default());
        status.data = Some(vec![0; limits::STATUS_DATA_BYTES].into());
        numbers(queue(record, status))
    }

    #[test]
    fn behind_a_slow_master_the_newest_updates_wait_and_the_end_does_not() {
        let mut record = TaskRecord { gateway: Some(Box::default()), ..TaskRecord::default() };
        let sent: Vec<_> = (0..10).flat_map(|_| add(&mut record)).collect();
        assert_eq!(sent, [1, 2, 3, 4]);
        assert_eq!(numbers(release(&mut record, 3)), [0; 0]);
        assert_eq!(numbers(release(&mut record, 4)), [7, 8, 9, 10]);
        assert_eq!(add(&mut record), [0; 0]);
        record.ended = true;
        assert_eq!(add(&mut record), [11, 12]);
    }
}
