//! What a running task needs at a set time: its time limit, a look at an adopted command, the end
//! of its wait for a reader, and word to the agent if it does not die.

use std::time::{Duration, Instant};

use super::{Key, Tasks};
use crate::formats::{Cause, Notice};

/// Nothing tells the supervisor when a process that is not its child ends.
const LOOK_AT_WARDS: Duration = Duration::from_millis(500);

impl Tasks {
    /// Does nothing for a plain task.
    pub(super) fn set_alarm(&mut self, key: Key, now: Instant) {
        let reader = self.reader_deadline(key);
        let Some(task) = self.live.get_mut(&key) else { return };
        if let Some(old) = task.alarm {
            self.alarms.remove(&(old, key));
        }
        let look = task.adopted.map(|_| now + LOOK_AT_WARDS);
        task.alarm = look.into_iter().chain(task.deadline).chain(reader).min();
        self.alarms.extend(task.alarm.map(|at| (at, key)));
    }

    pub(super) fn tell_if_stuck(&mut self, key: Key, now: Instant) {
        if let Some((task, notices)) = self.live.get_mut(&key).zip(self.notices.as_mut())
            && task.is_stuck(now)
            && !std::mem::replace(&mut task.told_stuck, true)
        {
            notices.push(Notice::Stuck(task.end.id.clone()));
        }
    }

    pub(super) fn ring_alarms(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.alarms.first().filter(|(at, _)| *at <= now) {
            self.alarms.pop_first();
            let Some(task) = self.live.get_mut(&key) else { continue };
            if task.adopted.take_if(|adopted| !adopted.is_alive()).is_some() {
                self.leaving.insert(key, now);
            }
            if task.deadline.take_if(|deadline| *deadline <= now).is_some() {
                self.terminate(key, Cause::TimeLimit);
            }
            if self.reader_deadline(key).is_some_and(|deadline| deadline <= now) {
                self.forget_reader(key);
            }
            self.set_alarm(key, now);
        }
    }
}
