//! Stopping the tasks when the agent is stopped because its machine is shutting down.
//!
//! The agent stays to report their ends, so that they can run elsewhere at once.

use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::Driver;
use crate::host::clock;
use crate::host::process::Handle;
use crate::runtime::supervisor::shutdown;

const REASON: &str = "the machine is shutting down";
/// Within the 90 seconds that systemd allows. The supervisor sees longer grace periods through,
/// and the next agent reports those ends.
const PATIENCE: Duration = Duration::from_secs(60);

impl Driver {
    /// Called when the agent is told to stop. Returns until when it is to stay, or `None` if the
    /// machine stays up, and the tasks with it.
    pub(super) async fn begin_shutdown(&mut self) -> Option<Instant> {
        if self.parts.hello.embedded || self.greeting || !self.parts.ledger.has_live_tasks() {
            return None;
        }
        let supervisor = Handle::open(self.parts.housekeeper.supervisor?)?;
        if !spawn_blocking(shutdown::is_under_way).await.ok()? {
            return None;
        }
        self.parts.conditions.set_aside("shutdown", Some(REASON.into()));
        // Before any end, or the master would offer this agent for the task's next attempt.
        self.report_condition();
        supervisor.signal(Signal::SIGTERM);
        Some(Instant::now() + PATIENCE)
    }

    /// Returns whether there is nothing left to stay for.
    pub(super) fn continue_shutdown(&mut self) -> bool {
        let ledger = &mut self.parts.ledger;
        ledger.drop_waiting_launches(clock::now(), REASON);
        !ledger.has_live_tasks()
            && (self.session.is_none() || ledger.unacknowledged().next().is_none())
    }
}
