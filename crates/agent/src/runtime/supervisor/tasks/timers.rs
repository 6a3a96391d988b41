//! What a running task needs at a set time: its time limit, a look at an adopted command, the end
//! of its wait for a reader, and word to the agent if it does not die.

use std::time::{Duration, Instant};

use super::{Key, Tasks};
use crate::formats::{Cause, Notice};

/// Nothing tells the supervisor when a process that is not its child ends.
const ADOPTED_POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Tasks {
    /// Does nothing for a plain task.
    pub(super) fn set_timer(&mut self, key: Key, now: Instant) {
        let reader = self.reader_deadline(key);
        let Some(task) = self.live.get_mut(&key) else { return };
        if let Some(old) = task.timer {
            self.timers.remove(&(old, key));
        }
        let look = task.adopted.map(|_| now + ADOPTED_POLL_INTERVAL);
        task.timer = look.into_iter().chain(task.deadline).chain(reader).min();
        self.timers.extend(task.timer.map(|at| (at, key)));
    }

    pub(super) fn report_if_stuck(&mut self, key: Key, now: Instant) {
        if let Some((task, notices)) = self.live.get_mut(&key).zip(self.notices.as_mut())
            && task.is_stuck(now)
            && !std::mem::replace(&mut task.reported_stuck, true)
        {
            notices.push(Notice::Stuck(task.end.id.clone()));
        }
    }

    pub(super) fn fire_timers(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            let Some(task) = self.live.get_mut(&key) else { continue };
            if task.adopted.take_if(|adopted| !adopted.is_alive()).is_some() {
                self.stopping.insert(key, now);
            }
            if task.deadline.take_if(|deadline| *deadline <= now).is_some() {
                self.terminate(key, Cause::TimeLimit);
            }
            if self.reader_deadline(key).is_some_and(|deadline| deadline <= now) {
                self.forget_reader(key);
            }
            self.set_timer(key, now);
        }
    }
}
