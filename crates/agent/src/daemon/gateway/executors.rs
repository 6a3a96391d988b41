//! What a gateway can do for its executors: subscribe them, and pass on their updates and messages.

use allot_model::TaskId;
use allot_model::scheduler::ExecutorMessage;
use tokio::sync::mpsc;

use super::{ExecutorEvent, GatewayUpdate, HandleError, TaskTable};
use crate::daemon::executors::{ExecutorStreams, Input, QUEUED_EVENTS, Queued, next_session};
use crate::daemon::link::Session;
use crate::host::clock;

/// The agent's state, lent to [`AgentHandle::with_state`](super::AgentHandle::with_state). The
/// gateway must authenticate an executor before it acts in that executor's name.
pub struct AgentState<'a> {
    pub(crate) streams: &'a mut ExecutorStreams,
    pub(crate) table: &'a mut TaskTable,
    pub(crate) master: Option<&'a Session>,
}

impl AgentState<'_> {
    /// The agent's tasks and executors.
    pub fn table(&self) -> &TaskTable {
        self.table
    }

    /// Whether the agent is registered with a master.
    pub fn is_registered(&self) -> bool {
        self.master.is_some()
    }

    /// Replaces the executor's stream. `held` are Allot's ids of the tasks that the executor has.
    pub fn subscribe(&mut self, executor: TaskId, held: &[String]) -> Subscription {
        let session = next_session();
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        self.streams.attach(self.table, session, executor, held, sender);
        Subscription { session, events, inputs: self.streams.sender() }
    }

    /// Each update is acknowledged on the executor's stream once it is stored.
    pub fn report(
        &mut self,
        executor: &TaskId,
        updates: Vec<GatewayUpdate>,
    ) -> Result<(), HandleError> {
        if !self.table.on_gateway_updates(clock::now(), executor, updates) {
            let why = "too many updates wait for the agent's disk";
            return Err(HandleError::Unavailable(why.into()));
        }
        Ok(())
    }

    /// Sends a message to the executor's framework. It is dropped if there is no master.
    pub fn send_message(&self, executor: TaskId, data: Vec<u8>) {
        if let Some(master) = self.master {
            master.pass_on(ExecutorMessage { executor, data });
        }
    }
}

/// The events for one executor. Dropping it unsubscribes the executor.
pub struct Subscription {
    session: u64,
    events: mpsc::Receiver<Queued>,
    inputs: mpsc::Sender<Input>,
}

impl Subscription {
    /// `None` once the executor has ended or subscribed again. Safe to cancel.
    pub async fn next(&mut self) -> Option<ExecutorEvent> {
        Some(self.events.recv().await?.ok()?.0)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let inputs = self.inputs.clone();
        let left = Input::Left { session: self.session, error: None };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { drop(inputs.send(left).await) });
        }
    }
}
