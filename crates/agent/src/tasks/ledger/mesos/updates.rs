//! The updates of Mesos executors, every one of which is passed on with its data.
//!
//! An executor keeps an update until it is acknowledged, which is only once it is stored. So those
//! that a crash makes the agent forget come again, in order, and get the numbers that they had.

use std::mem::take;

use allot_model::{Outcome, Reason, TaskId, TaskState, TaskStatus, Time, limits};

use super::Books;
use crate::tasks::executor_events::Word;
use crate::tasks::gateway_types::{Event, Update};
use crate::tasks::ledger::{Errand, Ledger};
use crate::tasks::state::TaskRecord;

/// Updates of all executors that may wait for the disk.
const UNSTORED: usize = 4 * limits::TASKS_PER_AGENT;

impl Books {
    pub fn begin_storing(&mut self) {
        self.storing.append(&mut self.unstored);
    }

    pub fn stored(&mut self) -> Vec<Errand> {
        take(&mut self.storing)
    }
}

/// Numbers and keeps an update of a task in a Mesos executor, and returns what to send now.
pub(in crate::tasks::ledger) fn queue(
    record: &mut TaskRecord,
    mut status: TaskStatus,
) -> Vec<TaskStatus> {
    let TaskRecord { mesos: Some(mesos), unacknowledged, ended, .. } = record else {
        return Vec::new();
    };
    mesos.sequence = status.sequence.max(mesos.sequence + 1);
    status.sequence = mesos.sequence;
    unacknowledged.push(status);
    while TaskStatus::are_too_many(unacknowledged.iter()) {
        unacknowledged.remove(0);
        mesos.withheld.get_or_insert(mesos.sequence);
    }
    if mesos.withheld.is_some() && !*ended {
        return Vec::new();
    }
    let first = mesos.withheld.take().unwrap_or(mesos.sequence);
    unacknowledged.iter().filter(|it| it.sequence >= first).cloned().collect()
}

/// What to send now that the master has acknowledged the updates up to `sequence`.
pub(in crate::tasks::ledger) fn released(
    record: &mut TaskRecord,
    sequence: u64,
) -> Vec<TaskStatus> {
    let mesos = record.mesos.as_mut();
    match mesos.and_then(|it| it.withheld.take_if(|first| *first - 1 <= sequence)) {
        Some(_) => record.unacknowledged.clone(),
        None => Vec::new(),
    }
}

impl Ledger {
    pub fn has_room_for_updates(&self, count: usize) -> bool {
        self.mesos.unstored.len() + self.mesos.storing.len() + count <= UNSTORED
    }

    /// A repeat, or an update of a task that is not alive, is only acknowledged.
    pub fn take_update(&mut self, now: Time, executor: &TaskId, update: Update) {
        let Update { task, tag, outcome, message, data } = update;
        let host = self.executors.live.get(executor);
        if let Some(id) = host.and_then(|host| self.guest_called(host, &task))
            && self.is_news(&id, &tag)
        {
            let state = outcome.map_or(TaskState::Running, TaskState::Ended);
            let mut status = TaskStatus::new(id.clone(), 0, state, now).with_message(message);
            status.data = data.map(Into::into);
            let late = self.guest(&id).is_some_and(|guest| guest.was_stopped_for_time(now));
            if late && outcome == Some(Outcome::Killed) {
                status.state = TaskState::Ended(Outcome::Failed);
                let why = "it ran past its time limit, and its executor stopped it";
                status = status.because(Reason::TimeLimit, why);
            }
            match outcome {
                Some(_) => self.close_guest(status),
                None => self.report(status),
            }
        }
        let word = Word::Gateway(Event::Acknowledged { task, tag });
        let queue = match (self.changed.is_empty(), self.storing.is_empty()) {
            (false, _) => &mut self.mesos.unstored,
            (true, false) => &mut self.mesos.storing,
            (true, true) => &mut self.executors.errands,
        };
        queue.push(Errand::Tell(executor.clone(), word));
    }

    /// Remembers the tag.
    fn is_news(&mut self, id: &TaskId, tag: &[u8; 16]) -> bool {
        let mesos = self.tasks.get_mut(id).and_then(|task| task.record.mesos.as_mut());
        let Some(mesos) = mesos.filter(|it| it.tags.iter().all(|seen| seen != tag)) else {
            return false;
        };
        if mesos.tags.len() >= limits::QUEUED_STATUSES {
            mesos.tags.remove(0);
        }
        mesos.tags.push(tag.to_vec());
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
        let mut record = TaskRecord { mesos: Some(Box::default()), ..TaskRecord::default() };
        let sent: Vec<_> = (0..10).flat_map(|_| add(&mut record)).collect();
        assert_eq!(sent, [1, 2, 3, 4]);
        assert_eq!(numbers(released(&mut record, 3)), [0; 0]);
        assert_eq!(numbers(released(&mut record, 4)), [7, 8, 9, 10]);
        assert_eq!(add(&mut record), [0; 0]);
        record.ended = true;
        assert_eq!(add(&mut record), [11, 12]);
    }
}
