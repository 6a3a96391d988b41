//! Lets the agent's background tasks ask the supervisor about a task, by way of the driver.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{mpsc, oneshot};
use tonic::Code;

use crate::formats::call::Kind;
use crate::formats::{Answer, Call, Request};
use crate::sandbox::browse::Refused;

type Queued = (Call, oneshot::Sender<Answer>);

/// The queue needs no limit, because each caller waits for its answer.
#[derive(Clone)]
pub(crate) struct Caller {
    queue: mpsc::UnboundedSender<Queued>,
    next_number: Arc<AtomicU64>,
}

impl Caller {
    /// The call is queued at once, and is made even if the future is dropped.
    pub fn call(
        &self,
        task: &str,
        kind: Kind,
    ) -> impl Future<Output = Result<Answer, Refused>> + use<> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let (reply, answer) = oneshot::channel();
        let _ = self.queue.send((Call { number, task: task.into(), kind: Some(kind) }, reply));
        async {
            match answer.await {
                Ok(Answer { error: Some(why), .. }) => Err((Code::FailedPrecondition, why)),
                Ok(answer) => Ok(answer),
                Err(_) => Err((
                    Code::Unavailable,
                    "the agent's supervisor is restarting; try again".into(),
                )),
            }
        }
    }
}

/// The driver's side: the calls to send, and those that await their answers.
pub(crate) struct Calls {
    pub caller: Caller,
    queue: mpsc::UnboundedReceiver<Queued>,
    waiting: HashMap<u64, oneshot::Sender<Answer>>,
    /// False for a supervisor of an earlier release, which would ignore a call. Calls then wait
    /// for its upgrade.
    pub are_answered: bool,
}

impl Calls {
    pub fn new() -> Self {
        let (sender, queue) = mpsc::unbounded_channel();
        let caller = Caller { queue: sender, next_number: Arc::default() };
        Self { caller, queue, waiting: HashMap::new(), are_answered: false }
    }

    /// The next request for the supervisor. Safe to cancel.
    pub async fn next(&mut self) -> Option<Request> {
        let (call, reply) = self.queue.recv().await?;
        self.waiting.insert(call.number, reply);
        Some(Request::Call(call))
    }

    pub fn on_answer(&mut self, answer: Answer) {
        if let Some(reply) = self.waiting.remove(&answer.number) {
            let _ = reply.send(answer);
        }
    }

    /// Fails the calls that the lost supervisor has not answered.
    pub fn supervisor_disconnected(&mut self) {
        self.waiting.clear();
        self.are_answered = false;
    }
}
