//! Exits that a shutdown may yet turn out to have caused. `supervisor::shutdown` has the rule.

use std::time::{Duration, Instant};

use super::{Key, Tasks};
use crate::formats::Cause;
use crate::host::clock;
use crate::runtime::supervisor::shutdown;

impl Tasks {
    /// The commands of these tasks have just been reaped.
    pub(super) fn delay_exits(&mut self, keys: &[Key], now: Instant) {
        let has_agent = self.notices.is_some();
        let mut is_shutdown = None;
        for key in keys {
            let Some(task) = self.live.get_mut(key) else { continue };
            let Some(started) = task.end.started_unix_micros else { continue };
            if task.end.cause() != Cause::Exited {
                continue;
            }
            // An agent asks systemd itself, when it is stopped.
            if !has_agent && *is_shutdown.get_or_insert_with(shutdown::is_under_way) {
                task.end.set_cause(Cause::Shutdown);
                continue;
            }
            let runtime = Duration::from_micros(clock::now().as_micros().saturating_sub(started));
            self.unconfirmed
                .insert(*key, now + shutdown::wait_after(&task.end, runtime, has_agent));
        }
    }

    /// When the task's exit can be believed, unless that is now.
    pub(super) fn unconfirmed_until(&mut self, key: Key, now: Instant) -> Option<Instant> {
        let until = *self.unconfirmed.get(&key)?;
        if until <= now {
            self.unconfirmed.remove(&key);
            return None;
        }
        Some(until)
    }

    /// The supervisor has been told to stop, so the latest exits were no ends of their own.
    pub(super) fn blame_shutdown(&mut self) {
        for key in std::mem::take(&mut self.unconfirmed).into_keys() {
            if let Some(task) = self.live.get_mut(&key) {
                task.end.set_cause(Cause::Shutdown);
            }
        }
    }
}
