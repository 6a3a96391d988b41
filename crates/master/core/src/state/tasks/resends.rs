//! The updates that await acknowledgement, in the order in which they are due to be sent again.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use allot_model::{TaskId, Time};

use crate::state::{State, Timer};

const RESEND_AFTER: Duration = Duration::from_secs(30);

/// The queue is compacted when cancelled entries outnumber the others by this many.
const SLACK: usize = 1024;

#[derive(Default)]
pub(crate) struct Resends {
    /// Sorted by number. A cancelled entry has no task, and is never the first.
    queue: VecDeque<(u64, Time, Option<TaskId>)>,
    made: u64,
    pending: usize,
}

impl Resends {
    pub fn iter(&self) -> impl Iterator<Item = (u64, &TaskId)> {
        self.queue.iter().filter_map(|(number, _, task)| Some((*number, task.as_ref()?)))
    }

    fn cancel(&mut self, number: u64) {
        let at = self.queue.partition_point(|entry| entry.0 < number);
        self.queue[at].2 = None;
        self.pending -= 1;
        while self.queue.front().is_some_and(|entry| entry.2.is_none()) {
            self.queue.pop_front();
        }
        if self.queue.len() > 2 * self.pending + SLACK {
            self.queue.retain(|entry| entry.2.is_some());
        }
    }
}

impl State {
    pub(super) fn plan_resend(&mut self, id: &TaskId) {
        let resends = &mut self.tasks.resends;
        let at = self.now + RESEND_AFTER;
        if resends.pending == 0 {
            self.timers.set(Timer::Resend, at);
        }
        let number = resends.made;
        resends.made += 1;
        resends.pending += 1;
        resends.queue.push_back((number, at, Some(id.clone())));
        if let Some(old) = self.tasks.get_mut(id).resend.replace(number) {
            self.tasks.resends.cancel(old);
        }
    }

    pub(super) fn cancel_resend(&mut self, id: &TaskId) {
        if let Some(number) = self.tasks.get_mut(id).resend.take() {
            self.tasks.resends.cancel(number);
            if self.tasks.resends.pending == 0 {
                self.timers.cancel(Timer::Resend);
            }
        }
    }

    /// An acknowledgement does not move the timer, which checks again when it fires.
    pub fn resend_updates(&mut self) {
        let due = self.tasks.resends.queue.iter().take_while(|entry| entry.1 <= self.now);
        let due: BTreeSet<_> = due.filter_map(|(_, at, id)| Some((*at, id.clone()?))).collect();
        for (_, id) in due {
            self.cancel_resend(&id);
            if self.gate.is_durable(self.tasks.rows[&id].durable_at) {
                self.send_update(&id);
            } else {
                // Copies must not pile up behind storage that is stuck.
                self.plan_resend(&id);
            }
        }
        if let Some(&(_, at, _)) = self.tasks.resends.queue.front() {
            self.timers.set(Timer::Resend, at);
        }
    }
}
