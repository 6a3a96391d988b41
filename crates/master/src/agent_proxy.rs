//! Forwards reads, execs and input to one agent over its stream, and matches the answers.
//!
//! Each agent connection has its own table of requests, so only the agent that was asked can
//! answer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allot_proto::v1::{self, relayed_request::Request, relayed_response::Response};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tonic::{Code, Status};

use crate::send_queue::SendQueue;
use crate::sessions::ToAgent;

const WAITING_READS: usize = 4096;
/// Twice as long as an agent may wait for new output before it answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// Only this many large requests are in the agent's queue at once, so that a launch never waits
/// behind much input.
const QUEUED_LARGE_REQUESTS: usize = 2;
const LARGE_BYTES: usize = 4096;

pub(crate) struct AgentProxy {
    large_requests: Arc<Semaphore>,
    pub(crate) send_queue: Arc<SendQueue<ToAgent>>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    waiting: HashMap<u64, oneshot::Sender<Option<Response>>>,
    next_id: u64,
    closed: bool,
}

/// Removes a request from the table when dropped, also if the caller is cancelled.
struct Row<'a>(&'a AgentProxy, u64);

impl Drop for Row<'_> {
    fn drop(&mut self) {
        self.0.table.lock().waiting.remove(&self.1);
    }
}

pub(crate) fn disconnected() -> Status {
    Status::unavailable("the agent has disconnected; try again when it is back")
}

/// The status for an error from the agent, or for an answer of the wrong kind.
pub(crate) fn failure(response: Option<Response>) -> Status {
    match response {
        Some(Response::Error(error)) => match Code::from(error.code) {
            Code::Ok => Status::unknown(error.message),
            code => Status::new(code, error.message),
        },
        _ => Status::internal("the agent gave an answer of an unknown kind"),
    }
}

impl AgentProxy {
    pub(crate) fn new(send_queue: Arc<SendQueue<ToAgent>>) -> Arc<Self> {
        let large_requests = Semaphore::new(QUEUED_LARGE_REQUESTS).into();
        Arc::new(Self { large_requests, send_queue, table: Mutex::default() })
    }

    /// Sends a request to the agent, and waits for its answer.
    pub(crate) async fn ask(&self, request: Request) -> Result<Option<Response>, Status> {
        let (reply, replied) = oneshot::channel();
        let row = self.enter(reply)?;
        let answer = async {
            let is_large = request.encoded_len() > LARGE_BYTES;
            let turn = if is_large {
                self.large_requests.clone().acquire_owned().await.ok()
            } else {
                None
            };
            let request = v1::RelayedRequest { id: row.1, request: Some(request) };
            self.send_queue.push(ToAgent::Request(request, turn));
            replied.await
        };
        match tokio::time::timeout(ANSWER_TIMEOUT, answer).await {
            Ok(answer) => answer.map_err(|_| disconnected()),
            Err(_) => Err(Status::unavailable(format!(
                "the agent did not answer within {ANSWER_TIMEOUT:?}; try again"
            ))),
        }
    }

    /// Sends a request that gets no answer.
    pub(crate) fn tell(&self, request: Request) {
        let request = v1::RelayedRequest { id: u64::MAX, request: Some(request) };
        self.send_queue.push(ToAgent::Request(request, None));
    }

    fn enter(&self, reply: oneshot::Sender<Option<Response>>) -> Result<Row<'_>, Status> {
        let mut table = self.table.lock();
        if table.closed {
            return Err(disconnected());
        }
        if table.waiting.len() >= WAITING_READS {
            return Err(Status::unavailable(format!(
                "{WAITING_READS} reads are already waiting for the agent; try again later"
            )));
        }
        let id = table.next_id;
        table.next_id += 1;
        table.waiting.insert(id, reply);
        Ok(Row(self, id))
    }

    /// Delivers an answer, or drops it if its caller has gone.
    pub(crate) fn answer(&self, response: v1::RelayedResponse) {
        if let Some(reply) = self.table.lock().waiting.remove(&response.id) {
            let _ = reply.send(response.response);
        }
    }

    /// Ends the agent's stream, and fails every read that waits for it.
    pub(crate) fn close(&self, error: Option<Status>) {
        self.send_queue.close(error);
        *self.table.lock() = Table { closed: true, ..Table::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_reads_are_bounded_and_one_that_leaves_makes_room() {
        let (send_queue, _orders) = SendQueue::new();
        let proxy = AgentProxy::new(send_queue);
        let enter = || proxy.enter(oneshot::channel().0);
        let mut rows: Vec<_> = (0..WAITING_READS).map(|_| enter().unwrap()).collect();
        assert!(enter().is_err_and(|status| status.message().contains("already waiting")));
        rows.pop();
        assert!(enter().is_ok());
    }
}
