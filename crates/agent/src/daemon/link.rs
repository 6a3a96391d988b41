//! The connection to the leading master: dials, registers, sends heartbeats, and receives orders.
//!
//! It runs as its own tokio task, so that heartbeats never wait for the agent's main loop, the
//! *driver* (`daemon::driver`).

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use allot_model::agent::{Order, Register, Report};
use allot_model::scheduler::ExecutorMessage;
use allot_model::{ClusterId, Epoch, RefusalKind, limits};
use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::{self, agent_order, agent_report};
use allot_proto::{Backoff, Dialer, FindLeaderError, Leader, refusal_of, root_cause};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, timeout};
use tokio_stream::Stream;
use tonic::{Status, Streaming};
use tracing::{debug, info, warn};

use crate::Error;
use crate::daemon::credential::{Credential, DialError};
use crate::daemon::executors::message_cost;

/// A master that has just started may have many agents to admit.
const REGISTRATION: Duration = Duration::from_secs(30);
const SILENT_INTERVALS: u32 = 3;
/// A warning is not logged again while it is among this many recent ones.
const RECENT_WARNINGS: usize = 16;
/// The most bytes of executors' messages that may wait to be sent to the master.
const MESSAGE_BYTES: usize = 16 * 1024 * 1024;

/// The driver's queues to the master. They last as long as one connection.
pub(crate) struct Session {
    /// Status updates, executors' messages, and refusals of relayed reads. The channel needs no
    /// limit of its own: each task has few updates, messages are limited by `message_budget`, and
    /// the master limits how many reads it relays at once.
    pub reports: mpsc::UnboundedSender<v1::AgentReport>,
    /// Answers to *relayed reads*: clients' requests for a task's output, files or usage, which the
    /// master forwards to the agent.
    pub answers: mpsc::Sender<v1::RelayedResponse>,
    /// What is left of [`MESSAGE_BYTES`].
    message_budget: Arc<Semaphore>,
}

impl Session {
    /// Queues an executor's message in order with the updates. Drops it if the queue is full.
    pub fn pass_on(&self, message: ExecutorMessage) {
        if let Ok(space) = self.message_budget.try_acquire_many(message_cost(message.data.len())) {
            space.forget();
            let _ = self.reports.send(Report::Message(message).into());
        }
    }
}

pub(crate) enum Event {
    Dialled(oneshot::Sender<Register>),
    /// A master has accepted the agent. The driver replies with an error to reject that master.
    Registered {
        cluster: ClusterId,
        epoch: Epoch,
        /// That master's address, and then those that the agent was given.
        addresses: Vec<String>,
        session: Session,
        reply: oneshot::Sender<Result<(), String>>,
    },
    /// The addresses of the cluster's masters have changed.
    Masters(Vec<String>),
    Order(Order),
    Request(v1::RelayedRequest),
}

enum Disconnect {
    Retry(String),
    Stop(Error),
}

impl From<Status> for Disconnect {
    fn from(status: Status) -> Self {
        let cause = std::error::Error::source(&status).map(root_cause);
        let message = cause.unwrap_or_else(|| status.message().escape_debug().to_string());
        match refusal_of(&status) {
            Some(refusal) if refusal.kind == RefusalKind::Gone => Self::Stop(Error::Gone(message)),
            _ => Self::Retry(message),
        }
    }
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn retry(why: impl ToString) -> Disconnect {
    Disconnect::Retry(why.to_string())
}

/// Returns only when the agent must stop.
pub(crate) async fn run(
    dialer: Arc<Dialer>,
    credential: Credential,
    events: mpsc::Sender<Event>,
) -> Error {
    tokio::select! {
        never = report_members(dialer.members(), events.clone()) => match never {},
        error = Link { dialer, credential, events, backoff: Backoff::gentle(), recent_warnings: VecDeque::new() }.run() => error,
    }
}

async fn report_members(
    mut members: watch::Receiver<Vec<String>>,
    events: mpsc::Sender<Event>,
) -> Infallible {
    while members.changed().await.is_ok() {
        let now = members.borrow_and_update().clone();
        let _ = events.send(Event::Masters(now)).await;
    }
    std::future::pending().await
}

struct Link {
    dialer: Arc<Dialer>,
    credential: Credential,
    events: mpsc::Sender<Event>,
    backoff: Backoff,
    /// The warnings logged since the last registration.
    recent_warnings: VecDeque<String>,
}

impl Link {
    async fn run(mut self) -> Error {
        loop {
            let given = self.dialer.given().clone();
            let dialled = match self.credential.dial(&self.dialer).await {
                Ok(leader) => Ok(leader),
                Err(DialError::NoLeader(error)) => Err(error),
                Err(DialError::Fatal(error)) => return error,
            };
            let warning = match dialled {
                Ok(mut leader) => match self.session(&mut leader).await {
                    Err(Disconnect::Stop(error)) => return error,
                    Err(Disconnect::Retry(why)) => {
                        self.dialer.pass_over(&leader);
                        format!("no link to the master at {}: {why}", leader.address())
                    }
                },
                Err(FindLeaderError::Unreachable { cause }) => {
                    format!("no link to the master at {given}: {}", cause.escape_debug())
                }
                Err(FindLeaderError::Untrusted { cause }) => {
                    format!("no link to a master: {}", printable(&cause))
                }
                Err(FindLeaderError::Refused(refusal)) => {
                    format!(
                        "the master at {given} refuses this agent: {}",
                        printable(&refusal.message)
                    )
                }
                Err(FindLeaderError::NoLeader { cause, .. }) => {
                    format!("the masters at {given} have no leader: {}", cause.escape_debug())
                }
            };
            if self.recent_warnings.contains(&warning) {
                debug!("{warning}");
            } else {
                warn!("{warning}; tasks go on, and the agent keeps trying");
                self.recent_warnings.truncate(RECENT_WARNINGS - 1);
                self.recent_warnings.push_front(warning);
            }
            tokio::time::sleep(self.backoff.next_delay()).await;
        }
    }

    async fn session(&mut self, leader: &mut Leader) -> Result<Infallible, Disconnect> {
        let mut client =
            AgentLinkClient::new(leader.channel()).max_decoding_message_size(limits::WIRE_BYTES);
        let (heartbeats, heartbeats_out) = mpsc::channel(1);
        let (reports, reports_out) = mpsc::unbounded_channel();
        let (answers, answers_out) = mpsc::channel(2);
        let mut register = v1::Register::from(self.ask(Event::Dialled).await?);
        if self.dialer.credentials().has_token() {
            register.key = self.credential.key().into();
        }
        let report = Some(agent_report::Report::Register(register));
        reports.send(v1::AgentReport { report }).map_err(retry)?;

        let message_budget = Arc::new(Semaphore::new(MESSAGE_BYTES));
        let outgoing = Outgoing {
            heartbeats: heartbeats_out,
            reports: reports_out,
            answers: answers_out,
            message_budget: message_budget.clone(),
        };
        let response = timeout(REGISTRATION, client.session(outgoing)).await;
        let mut orders = response.map_err(|_| retry("it does not answer"))??.into_inner();
        let first = next(&mut orders, REGISTRATION).await?.try_into().map_err(retry)?;
        let Order::Registered { cluster, epoch, heartbeat_interval } = first else {
            return Err(retry("it sent an order before registering the agent"));
        };
        let session = Session { reports, answers, message_budget };
        let joined = cluster.clone();
        let addresses = [&[leader.address().into()], self.dialer.given().addresses()].concat();
        self.ask(|reply| Event::Registered { cluster, epoch, addresses, session, reply })
            .await?
            .map_err(retry)?;
        // The driver has now checked that this master leads the agent's own cluster. Only then may
        // the dialer take (`adopt`) this master's list of masters in place of the one that it
        // knows. Otherwise a master of another cluster could redirect the agent.
        self.dialer.adopt(leader);
        self.credential.set_cluster(&joined);
        let address = leader.address();
        info!("registered with the master at {address} (cluster {joined}, epoch {epoch})");
        self.backoff.reset();
        self.recent_warnings.clear();

        tokio::select! {
            never = send_heartbeats(heartbeats, heartbeat_interval) => match never {},
            disconnect = self.receive_orders(orders, heartbeat_interval.saturating_mul(SILENT_INTERVALS)) => disconnect,
        }
    }

    async fn receive_orders(
        &self,
        mut orders: Streaming<v1::AgentOrder>,
        max_silence: Duration,
    ) -> Result<Infallible, Disconnect> {
        loop {
            let event = match next(&mut orders, max_silence).await?.order {
                // An order from a newer release decodes as `None`.
                None | Some(agent_order::Order::Heartbeat(_)) => continue,
                Some(agent_order::Order::Request(request)) => Event::Request(request),
                order => Event::Order(v1::AgentOrder { order }.try_into().map_err(retry)?),
            };
            self.events.send(event).await.map_err(retry)?;
        }
    }

    async fn ask<T>(
        &self,
        event: impl FnOnce(oneshot::Sender<T>) -> Event,
    ) -> Result<T, Disconnect> {
        let (reply, answer) = oneshot::channel();
        self.events.send(event(reply)).await.map_err(retry)?;
        answer.await.map_err(retry)
    }
}

async fn next(
    orders: &mut Streaming<v1::AgentOrder>,
    max_silence: Duration,
) -> Result<v1::AgentOrder, Disconnect> {
    let order =
        timeout(max_silence, orders.message()).await.map_err(|_| retry("it has fallen silent"))?;
    order?.ok_or_else(|| retry("it closed the connection"))
}

async fn send_heartbeats(heartbeats: mpsc::Sender<()>, interval: Duration) -> Infallible {
    let mut ticks = tokio::time::interval(interval.max(Duration::from_millis(1)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        // If a heartbeat is still queued, a second one is not needed.
        let _ = heartbeats.try_send(());
    }
}

/// The stream to the master. Heartbeats go first, then updates, then answers to reads.
struct Outgoing {
    heartbeats: mpsc::Receiver<()>,
    reports: mpsc::UnboundedReceiver<v1::AgentReport>,
    answers: mpsc::Receiver<v1::RelayedResponse>,
    message_budget: Arc<Semaphore>,
}

impl Stream for Outgoing {
    type Item = v1::AgentReport;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Poll::Ready(heartbeat) = self.heartbeats.poll_recv(context) {
            return Poll::Ready(heartbeat.map(|()| Report::Heartbeat.into()));
        }
        if let Poll::Ready(report) = self.reports.poll_recv(context) {
            if let Some(v1::AgentReport { report: Some(agent_report::Report::Message(it)) }) =
                &report
            {
                self.message_budget.add_permits(message_cost(it.data.len()) as usize);
            }
            return Poll::Ready(report);
        }
        self.answers.poll_recv(context).map(|answer| answer.map(report_of))
    }
}

pub(crate) fn report_of(answer: v1::RelayedResponse) -> v1::AgentReport {
    v1::AgentReport { report: Some(agent_report::Report::Response(answer)) }
}

#[cfg(test)]
mod tests {
    use allot_model::Refusal;
    use allot_proto::status_of;

    use super::*;

    #[test]
    fn only_the_masters_marker_means_gone() {
        let disconnect = |kind| Disconnect::from(status_of(Refusal::new(kind, "marked as gone")));
        assert!(matches!(disconnect(RefusalKind::Gone), Disconnect::Stop(Error::Gone(_))));
        assert!(matches!(disconnect(RefusalKind::NotFound), Disconnect::Retry(_)));
    }
}
