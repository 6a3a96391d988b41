//! A service's `shutdown_delay`: the time from unlisting an instance to sending it SIGTERM.
//!
//! Nothing is stored. A new leader finds the instance still running, decides again to stop it, and
//! waits for the whole delay.

use std::time::Duration;

use allot_sdk::{TaskId, Time};

use super::job::{Job, LiveTask};
use super::{Context, Effect};

impl LiveTask {
    /// Whether discovery lists it. One that the master is going to revoke is unlisted `delay` before
    /// that, or at once if the notice is shorter.
    pub fn is_listed(&self, now: Time, delay: Duration) -> bool {
        let is_signalled_soon = self.signals_at.values().any(|&at| at <= now + delay);
        self.is_serving() && (delay.is_zero() || !is_signalled_soon)
    }

    /// Unlists it now. It is killed after `delay`, or at once if no client can know of it.
    pub(super) fn stop(&mut self, context: &mut Context, id: &TaskId, delay: Duration) {
        self.is_stopping = true;
        if self.may_have_clients && !delay.is_zero() {
            self.kill_at = Some(context.now + delay);
        } else {
            context.effects.push(Effect::Kill(id.clone()));
        }
    }
}

impl Job {
    pub fn shutdown_delay(&self) -> Duration {
        self.spec().service().map_or(Duration::ZERO, |it| it.shutdown_delay)
    }

    /// Kills the instances whose delay is over, and asks to be woken for the next.
    pub(super) fn kill_after_delay(&mut self, context: &mut Context) {
        for (id, task) in &mut self.tasks {
            if task.kill_at.take_if(|at| *at <= context.now).is_some() {
                context.effects.push(Effect::Kill(id.clone()));
            }
        }
        if let Some(at) = self.tasks.values().filter_map(|it| it.kill_at).min() {
            self.wake_at(at);
        }
    }
}
