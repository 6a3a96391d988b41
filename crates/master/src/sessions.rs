//! The engine's table of open sessions, and the messages that frameworks and agents are sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;

use allot_core::SessionId;
use allot_model::agent::Order;
use allot_model::scheduler::{Event, Finding, Verdict};
use allot_proto::v1;
use prost::Message as _;
use tonic::Status;

use crate::agent_proxy::AgentProxy;
use crate::engine_handle;
use crate::secrets::PendingLaunch;
use crate::send_queue::{Outgoing, SendQueue};

/// The estimated size of a message, or of an item in one, without its strings.
const ITEM_BYTES: usize = 256;

/// One session. Dropping it ends the stream, so no stream outlives the engine.
pub(crate) enum OpenSession {
    Framework(Arc<SendQueue<Event>>),
    Agent(Arc<AgentProxy>),
}

impl OpenSession {
    fn close(&self, error: Option<Status>) {
        match self {
            Self::Framework(send_queue) => send_queue.close(error),
            Self::Agent(proxy) => proxy.close(error),
        }
    }
}

impl Drop for OpenSession {
    fn drop(&mut self) {
        self.close(Some(engine_handle::stopping()));
    }
}

#[derive(Default)]
pub(crate) struct Sessions {
    sessions: HashMap<SessionId, OpenSession>,
    /// The connections that have new messages since the last flush.
    waiting: Vec<Waker>,
}

impl Drop for Sessions {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Sessions {
    pub(crate) fn open(&mut self, session: SessionId, open_session: OpenSession) {
        self.sessions.insert(session, open_session);
    }

    pub(crate) fn is_open(&self, session: SessionId) -> bool {
        self.sessions.contains_key(&session)
    }

    pub(crate) fn close(&mut self, session: SessionId, error: Option<Status>) {
        if let Some(open_session) = self.sessions.remove(&session) {
            open_session.close(error);
        }
    }

    pub(crate) fn send_to_framework(&mut self, session: SessionId, event: Event) {
        if let Some(OpenSession::Framework(send_queue)) = self.sessions.get(&session) {
            self.waiting.extend(send_queue.push_quietly(event));
        }
    }

    pub(crate) fn send_to_agent(&mut self, session: SessionId, message: ToAgent) {
        if let Some(OpenSession::Agent(proxy)) = self.sessions.get(&session) {
            self.waiting.extend(proxy.send_queue.push_quietly(message));
        }
    }

    /// Wakes the connections. Doing so once per turn lets each write all its messages at once.
    pub(crate) fn flush(&mut self) {
        self.waiting.drain(..).for_each(Waker::wake);
    }

    /// How many messages are queued for frameworks and for agents.
    pub(crate) fn queued(&self) -> [(&'static str, usize); 2] {
        let mut frameworks = 0;
        let mut agents = 0;
        for open_session in self.sessions.values() {
            match open_session {
                OpenSession::Framework(send_queue) => frameworks += send_queue.queued(),
                OpenSession::Agent(proxy) => agents += proxy.send_queue.queued(),
            }
        }
        [("to_frameworks", frameworks), ("to_agents", agents)]
    }

    pub(crate) fn proxy(&self, session: SessionId) -> Option<&Arc<AgentProxy>> {
        match self.sessions.get(&session)? {
            OpenSession::Agent(proxy) => Some(proxy),
            OpenSession::Framework(_) => None,
        }
    }
}

impl Outgoing for Event {
    type Wire = v1::SchedulerEvent;
    /// Enough for 100,000 of the largest updates, which may all be resent when a framework
    /// subscribes.
    const QUEUE_BYTES: usize = 256 << 20;

    fn bytes(&self) -> usize {
        let verdict = |verdict: &Verdict| match verdict {
            Verdict::Accepted => 0,
            Verdict::Dropped(why) | Verdict::Invalid(why) => why.len(),
        };
        let finding = |finding: &Finding| match finding {
            Finding::Known(status) => status.message.len(),
            Finding::Gone | Finding::GoneByOperator | Finding::Unreachable | Finding::Unknown => 0,
        };
        ITEM_BYTES
            + match self {
                Self::Offer(offer) => {
                    ITEM_BYTES + size_of_val(&offer.slots[..]) + size_of_val(&offer.executors[..])
                }
                Self::Launched { results, .. } => {
                    results.iter().map(|result| ITEM_BYTES + verdict(&result.verdict)).sum()
                }
                Self::Reconciled { answers, .. } => {
                    answers.iter().map(|answer| ITEM_BYTES + finding(&answer.finding)).sum()
                }
                Self::Update(status) => status.message.len() + status.data_bytes(),
                Self::Rescinded { message: text, .. }
                | Self::DemandRefused { message: text, .. } => text.len(),
                Self::Message(message) => message.data.len(),
                Self::Subscribed(it) => it.notes.values().map(|note| note.len()).sum(),
                Self::Revocation(it) => {
                    it.tasks.len() * ITEM_BYTES
                        + it.message.len()
                        + it.refusal.as_ref().map_or(0, String::len)
                }
                Self::Swapped { .. } | Self::TornDown | Self::Heartbeat => 0,
            }
    }

    fn is_expendable(&self) -> bool {
        matches!(self, Self::Message(_))
    }

    fn admits(&self) -> bool {
        matches!(self, Self::Subscribed(_))
    }

    fn heartbeat() -> Option<Self> {
        Some(Self::Heartbeat)
    }

    fn into_wire(self) -> Self::Wire {
        self.into()
    }
}

pub(crate) enum ToAgent {
    /// Any order but a launch.
    Order(Order),
    Launch(PendingLaunch),
    /// The permit is held until the connection takes the request.
    Request(v1::RelayedRequest, Option<tokio::sync::OwnedSemaphorePermit>),
}

impl Outgoing for ToAgent {
    type Wire = v1::AgentOrder;
    /// Enough for the largest launch, times the most tasks that an agent may have.
    const QUEUE_BYTES: usize = 4 << 30;

    fn bytes(&self) -> usize {
        match self {
            Self::Launch(PendingLaunch { assignment, .. }) => {
                2 * ITEM_BYTES + assignment.task.text_bytes() + assignment.task.payload_bytes()
            }
            Self::Order(Order::Message(message)) => ITEM_BYTES + message.data.len(),
            Self::Request(request, _) => ITEM_BYTES + request.encoded_len(),
            Self::Order(_) => ITEM_BYTES,
        }
    }

    fn is_expendable(&self) -> bool {
        matches!(self, Self::Order(Order::Message(_)))
    }

    fn admits(&self) -> bool {
        matches!(self, Self::Order(Order::Registered { .. }))
    }

    /// None is needed, because the core answers each of the agent's heartbeats.
    fn heartbeat() -> Option<Self> {
        None
    }

    fn into_wire(self) -> Self::Wire {
        match self {
            Self::Order(order) => order.into(),
            Self::Launch(launch) => launch.into_order().into(),
            Self::Request(request, permit) => {
                drop(permit);
                v1::AgentOrder { order: Some(v1::agent_order::Order::Request(request)) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use allot_model::scheduler::ExecutorMessage;
    use allot_model::{TaskState, TaskStatus, Time, limits};

    use super::*;

    #[test]
    fn a_flood_of_executor_messages_is_dropped_and_leaves_room_for_what_matters() {
        use std::task::{Context, Poll};
        use tokio_stream::Stream;

        let (send_queue, stream) = SendQueue::new();
        let data = vec![0; limits::EXECUTOR_MESSAGE_BYTES];
        let flood = Event::QUEUE_BYTES / data.len() + 1;
        let message = Event::Message(ExecutorMessage { executor: "e".parse().unwrap(), data });
        (0..flood).for_each(|_| send_queue.push(message.clone()));
        send_queue.push(Event::TornDown);
        send_queue.close(None);

        let mut stream = std::pin::pin!(stream);
        let next = || match stream.as_mut().poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => event.map(Result::unwrap),
            Poll::Pending => panic!("a closed stream does not wait"),
        };
        let sent: Vec<_> = std::iter::from_fn(next).take(flood).collect();
        assert_eq!((sent.len(), sent.last()), (257, Some(&Event::TornDown.into())));
    }

    #[test]
    fn a_frameworks_queue_holds_a_hundred_thousand_of_the_longest_updates() {
        let status = TaskStatus::new("t".parse().unwrap(), 1, TaskState::Running, Time::default());
        let update = Event::Update(status.with_message("x".repeat(limits::MESSAGE_BYTES)));
        assert!(100_000 * update.bytes() <= Event::QUEUE_BYTES);
    }
}
