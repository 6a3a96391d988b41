//! A running task's timers: its time limit, the polling of an adopted command, and the timeouts of
//! its reader and its writer. Also reports a task that survives SIGKILL.

use std::time::{Duration, Instant};

use super::{Key, Tasks};
use crate::formats::{Cause, Notice};

/// The kernel sends no SIGCHLD for a process that is not a child, so it must be polled.
const ADOPTED_POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Tasks {
    /// Sets the task's timer to its earliest deadline, if it has any.
    pub(super) fn set_timer(&mut self, key: Key, now: Instant) {
        let reader = self.reader_deadline(key);
        let Some(task) = self.live.get_mut(&key) else { return };
        if let Some(old) = task.timer {
            self.timers.remove(&(old, key));
        }
        let look = task.adopted.map(|_| now + ADOPTED_POLL_INTERVAL);
        let input = task.input.as_ref().and_then(|it| it.check_at(self.master_connected_since));
        task.timer = look.into_iter().chain(task.deadline).chain(reader).chain(input).min();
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
            self.check_input(key, now);
            self.set_timer(key, now);
        }
    }
}
