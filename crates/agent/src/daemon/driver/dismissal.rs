//! Ending every task, once an operator has marked the agent as gone.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::warn;

use super::{Driver, finish};
use crate::Error;
use crate::host::clock;

/// The supervisor sees a kill through by itself, so a long grace period or a task that cannot be
/// killed need not hold up the agent's exit.
const PATIENCE: Duration = Duration::from_secs(60);

impl Driver {
    /// Returns whether the ledger is still fit to be saved.
    pub(super) async fn end_all_tasks(&mut self, stop: oneshot::Receiver<()>) -> bool {
        warn!("an operator has marked this agent as gone; killing its tasks");
        self.session = None;
        self.parts.ledger.kill_all(clock::now());
        let ended = tokio::select! {
            ended = timeout(PATIENCE, self.await_ends()) => ended.ok(),
            _ = stop => None,
        };
        match &ended {
            Some(Ok(())) => {}
            Some(Err(error)) => warn!("tasks may be left: {error}"),
            None => warn!("some tasks have yet to exit, and are left to the supervisor to kill"),
        }
        ended.is_none_or(|result| result.is_ok())
    }

    async fn await_ends(&mut self) -> Result<(), Error> {
        while self.parts.ledger.has_live_tasks() {
            self.act();
            tokio::select! {
                notices = self.supervisor.exchange() => self.on_notices(notices).await?,
                inputs = self.executors.inputs() => {
                    inputs.into_iter().for_each(|input| self.on_executor_input(input));
                }
                result = finish(&mut self.commit) => result.map(|()| self.parts.ledger.committed())?,
            }
        }
        Ok(())
    }
}
