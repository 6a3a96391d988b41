//! An executor's connection to its agent, on the background thread: it dials the agent's socket,
//! reconnects, and carries calls and events.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Invalid, Refusal, RefusalKind, TaskId};
use allot_proto::v1::ExecutorCall;
use allot_proto::v1::executor_call::{Call, Subscribe};
use allot_proto::v1::executor_event::Event;
use allot_proto::v1::executor_link_client::ExecutorLinkClient;
use allot_proto::{Backoff, root_cause};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use super::mailbox::Mailbox;
use crate::Error;
use crate::background::Background;

pub(super) const SECRET: &str = "ALLOT_EXECUTOR_SECRET";
const CALLS_IN_TRANSIT: usize = 64;
/// Dialling a local socket is cheap, and a restarted agent waits only a limited time for its
/// executors.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Address {
    pub executor: TaskId,
    secret: String,
    /// Reaches the socket through `_directory`'s descriptor, to stay within the 107 bytes of a
    /// socket path.
    endpoint: Endpoint,
    _directory: File,
}

impl Address {
    pub fn from_environment() -> Result<Self, Error> {
        let variable = |name| {
            std::env::var(name).map_err(|_| {
                Invalid::new(format!("{name} is not set; launch this program with Task::executor"))
            })
        };
        let secret = variable(SECRET)?;
        let socket = variable("ALLOT_EXECUTOR_SOCKET")?;
        let unusable = |why: String| Invalid::value("ALLOT_EXECUTOR_SOCKET", &socket, why);
        let mut path = PathBuf::from(&socket);
        let name = path.file_name().unwrap_or_default().display().to_string();
        path.pop();
        let directory = File::open(path).map_err(|error| {
            unusable(format!("{error}; the task's user must be able to reach the agent's data"))
        })?;
        let endpoint = format!("unix:///proc/self/fd/{}/{name}", directory.as_raw_fd());
        let endpoint = Endpoint::from_shared(endpoint).map_err(|why| unusable(why.to_string()))?;
        let executor = variable("ALLOT_TASK_ID")?.parse()?;
        Ok(Self { executor, secret, endpoint, _directory: directory })
    }
}

enum Disconnect {
    Retry(String),
    Stop(Error),
}

impl From<Status> for Disconnect {
    fn from(status: Status) -> Self {
        let kind = match status.code() {
            Code::Unauthenticated => RefusalKind::NotFound,
            Code::Aborted => RefusalKind::Superseded,
            Code::PermissionDenied | Code::InvalidArgument => RefusalKind::Invalid,
            _ => return Self::Retry(status.message().into()),
        };
        Self::Stop(Refusal::new(kind, status.message()).into())
    }
}

pub(super) fn start(address: Address, mailbox: Arc<Mailbox>) -> Result<Background, Error> {
    let shared = mailbox.clone();
    let on_end = move |result: Result<(), Error>| {
        let gone = || Invalid::new("the Executor has been dropped or finished").into();
        shared.change(|state| state.stopped = Some(result.err().unwrap_or_else(gone)));
    };
    Background::spawn(async move { run(&address, &mailbox).await }, on_end)
}

async fn run(address: &Address, mailbox: &Mailbox) -> Result<(), Error> {
    let mut backoff = Backoff::new();
    loop {
        match session(address, mailbox, &mut backoff).await {
            Ok(()) => return Ok(()),
            Err(Disconnect::Stop(error)) => return Err(error),
            Err(Disconnect::Retry(why)) => tracing::debug!("no connection to the agent: {why}"),
        }
        tokio::time::sleep(backoff.next_delay().min(LONGEST_PAUSE)).await;
    }
}

/// Runs one connection. It returns `Ok` only when the program has finished.
async fn session(
    address: &Address,
    mailbox: &Mailbox,
    backoff: &mut Backoff,
) -> Result<(), Disconnect> {
    let channel = address.endpoint.connect().await;
    let mut client =
        ExecutorLinkClient::new(channel.map_err(|e| Disconnect::Retry(root_cause(&e)))?);
    let (sender, calls) = mpsc::channel(CALLS_IN_TRANSIT);
    let subscribe = Subscribe {
        executor_id: address.executor.to_string(),
        secret: address.secret.clone(),
        task_ids: mailbox.lock().resubscribe(),
    };
    let subscribe = ExecutorCall { call: Some(Call::Subscribe(subscribe)) };
    sender.try_send(subscribe).expect("the channel is new");
    let mut events = client.session(ReceiverStream::new(calls)).await?.into_inner();

    let mut sender = Some(sender);
    loop {
        if mailbox.lock().is_finished() {
            // Close the sending half. The agent closes its own once it has read everything.
            sender = None;
        }
        let has_calls = mailbox.lock().has_calls();
        let capacity = async { sender.as_ref()?.reserve().await.ok() };
        tokio::select! {
            Some(permit) = capacity, if has_calls => {
                if let Some(call) = mailbox.lock().next_call() {
                    permit.send(ExecutorCall { call: Some(call) });
                }
            }
            message = events.message() => match message?.map(|message| message.event) {
                Some(Some(event)) => {
                    if matches!(event, Event::Subscribed(_)) {
                        backoff.reset();
                    }
                    mailbox.change(|state| state.receive(event)).map_err(|why| {
                        Disconnect::Stop(Error::Internal(format!("the agent sent a bad event: {why}")))
                    })?;
                }
                // A kind of event that a newer agent has added.
                Some(None) => {}
                None if sender.is_none() => return Ok(()),
                None => return Err(Disconnect::Retry("it closed the connection".into())),
            },
            () = mailbox.wake_link.notified() => {}
        }
    }
}
