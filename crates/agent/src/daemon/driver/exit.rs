//! The three ways in which the agent stops.
//!
//! - Normally it saves its state and exits, and its tasks keep running.
//! - If the host is shutting down, it stops the tasks and stays to report their ends, so that they
//!   can run elsewhere at once.
//! - If an operator has marked it as gone, it kills the tasks.

use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::Driver;
use crate::Error;
use crate::host::clock;
use crate::host::process::Handle;
use crate::runtime::supervisor::shutdown;

const SHUTDOWN_REASON: &str = "the machine is shutting down";
/// How long the agent waits for tasks to end. systemd allows it 90 seconds. The supervisor
/// completes slower kills by itself, and the next agent reports those ends.
const TASKS_TIMEOUT: Duration = Duration::from_secs(60);
/// A task that cannot be killed keeps its supervisor alive, and must not block the agent's exit.
const SUPERVISOR_EXIT_TIMEOUT: Duration = Duration::from_secs(10);

impl Driver {
    /// Called when the agent is told to stop. If the host is shutting down, this starts to stop the
    /// tasks, and returns the latest time at which to exit.
    pub(super) async fn begin_host_shutdown(&mut self) -> Option<Instant> {
        if self.components.hello.embedded
            || self.awaits_task_list
            || !(self.components.table.has_live_tasks() || self.components.images.has_launches())
        {
            return None;
        }
        let supervisor = Handle::open(self.components.housekeeper.supervisor?)?;
        if !spawn_blocking(shutdown::is_under_way).await.ok()? {
            return None;
        }
        self.components.conditions.set_aside("shutdown", Some(SHUTDOWN_REASON.into()));
        // This must precede any task's end, or the master would offer this agent for the retry.
        self.report_condition();
        supervisor.signal(Signal::SIGTERM);
        Some(Instant::now() + TASKS_TIMEOUT)
    }

    /// Returns true when every task has ended, and the master has been told or cannot be.
    pub(super) fn continue_host_shutdown(&mut self) -> bool {
        self.components.images.drop_launches(SHUTDOWN_REASON);
        self.apply_ready_orders();
        let table = &mut self.components.table;
        table.drop_pending_launches(clock::now(), SHUTDOWN_REASON);
        !table.has_live_tasks()
            && (self.session.is_none() || table.unacknowledged().next().is_none())
    }

    /// Returns whether the table can still be saved.
    pub(super) async fn kill_all_tasks(&mut self, stop: oneshot::Receiver<()>) -> bool {
        warn!("an operator has marked this agent as gone; killing its tasks");
        self.session = None;
        self.components.table.kill_all(clock::now());
        let ended = tokio::select! {
            ended = timeout(TASKS_TIMEOUT, self.await_ends()) => ended.ok(),
            _ = stop => None,
        };
        match &ended {
            Some(Ok(())) => {}
            Some(Err(error)) => warn!("some tasks may still be running: {error}"),
            None => {
                warn!("some tasks have not exited yet; the supervisor will finish killing them")
            }
        }
        ended.is_none_or(|result| result.is_ok())
    }

    async fn await_ends(&mut self) -> Result<(), Error> {
        while self.components.table.has_live_tasks() {
            self.apply_effects();
            tokio::select! {
                notices = self.supervisor.exchange() => self.on_notices(notices).await?,
                inputs = self.executors.inputs() => self.on_executor_inputs(inputs),
                result = self.components.committer.finished() => result.map(|()| self.components.table.committed())?,
            }
        }
        Ok(())
    }

    pub(super) async fn close(mut self, mut save: bool, store_has_failed: bool) {
        self.session = None;
        // Once for the running commit, and once for what has changed since it began.
        for _ in 0..2 {
            if save
                && !self.components.committer.is_running()
                && self.components.table.has_changes()
            {
                self.begin_commit();
            }
            if self.components.committer.is_running() {
                match self.components.committer.finished().await {
                    Ok(()) => self.components.table.committed(),
                    Err(error) => {
                        warn!("{error}");
                        save = false;
                    }
                }
            }
        }
        for request in self.components.table.effects.requests.drain(..) {
            self.supervisor.send(request);
        }
        let will_exit = self.components.hello.embedded || !self.components.table.has_live_tasks();
        let disconnect = async {
            self.supervisor.hang_up().await;
            if will_exit {
                self.supervisor.exited().await;
            }
        };
        if timeout(SUPERVISOR_EXIT_TIMEOUT, disconnect).await.is_err() {
            warn!("the supervisor is still busy, and is left to finish by itself");
        }
        if let Err(error) = crate::runtime::cgroups::leave_leaf() {
            warn!("{error}");
        }
        self.components.committer.close(store_has_failed);
    }
}
