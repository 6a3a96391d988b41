//! Delays the report of an exit that a machine shutdown may have caused. See
//! `supervisor::shutdown`.

use std::time::{Duration, Instant};

use super::{Key, Tasks};
use crate::formats::Cause;
use crate::host::clock;
use crate::runtime::supervisor::shutdown;

impl Tasks {
    /// Starts the wait for tasks whose commands have just been reaped.
    pub(super) fn delay_exits(&mut self, keys: &[Key], now: Instant) {
        let has_agent = self.notices.is_some();
        let mut is_shutdown = None;
        for key in keys {
            let Some(task) = self.live.get_mut(key) else { continue };
            let Some(started) = task.end.started_unix_micros else { continue };
            if task.end.cause() != Cause::Exited {
                continue;
            }
            // With no agent, ask systemd here. An agent asks by itself when it is stopped.
            if !has_agent && *is_shutdown.get_or_insert_with(shutdown::is_under_way) {
                task.end.set_cause(Cause::Shutdown);
                continue;
            }
            let runtime = Duration::from_micros(clock::now().as_micros().saturating_sub(started));
            self.unconfirmed
                .insert(*key, now + shutdown::wait_after(&task.end, runtime, has_agent));
        }
    }

    /// The time until which the task's exit is delayed, or `None` if it may be reported now.
    pub(super) fn unconfirmed_until(&mut self, key: Key, now: Instant) -> Option<Instant> {
        let until = *self.unconfirmed.get(&key)?;
        if until <= now {
            self.unconfirmed.remove(&key);
            return None;
        }
        Some(until)
    }

    /// The supervisor has been told to stop, so the delayed exits count as caused by the shutdown.
    pub(super) fn blame_shutdown(&mut self) {
        for key in std::mem::take(&mut self.unconfirmed).into_keys() {
            if let Some(task) = self.live.get_mut(&key) {
                task.end.set_cause(Cause::Shutdown);
            }
        }
    }
}
