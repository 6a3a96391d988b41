//! The Unix socket that executors connect to: who may connect, and reading their calls.

use std::fs::{self, File, Permissions};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use allot_proto::connections::Connections;
use allot_proto::v1::executor_call::Call;
use allot_proto::v1::executor_event::{Acknowledged, Event, Kill, Subscribed};
use allot_proto::v1::executor_link_server::{ExecutorLink, ExecutorLinkServer};
use allot_proto::v1::{ExecutorCall, ExecutorEvent};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};
use tracing::warn;

use super::connection::{Socket, Subscriptions};
use super::{Input, QUEUED_EVENTS, Queued};
use crate::Error;
use crate::sandbox::data_dir::DataDir;
use crate::tasks::{self, MAX_EXECUTORS};

/// Two for each executor, with room for newcomers.
const CONNECTIONS: usize = 3 * MAX_EXECUTORS;
const STREAMS_PER_CONNECTION: u32 = 4;
/// Holds a subscription that names every task that an agent may have.
const CALL_BYTES: usize = 4 * 1024 * 1024;
const FIRST_CALL: Duration = Duration::from_secs(10);
/// Being out of descriptors fails every accept at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves processes of the users in `uids`, for as long as `jobs` lives.
pub(super) fn serve(
    dir: &DataDir,
    uids: Vec<u32>,
    inputs: mpsc::Sender<Input>,
    jobs: &mut JoinSet<()>,
) -> Result<(), Error> {
    let listener =
        listen(dir).map_err(Error::io("listen for executors at", &dir.executor_socket()))?;
    let (admitted, incoming) = mpsc::channel(1);
    jobs.spawn(admit(listener, uids, admitted));
    let service = ExecutorLinkServer::new(Service { inputs, sessions: AtomicU64::new(0) })
        .max_decoding_message_size(CALL_BYTES);
    let server = Server::builder()
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .serve_with_incoming(service, ReceiverStream::new(incoming).map(Ok::<_, io::Error>));
    jobs.spawn(async move {
        if let Err(error) = server.await {
            warn!("the socket for executors is no longer served: {error}");
        }
    });
    Ok(())
}

fn listen(dir: &DataDir) -> io::Result<UnixListener> {
    // The lock on the store admits one agent at a time, so a socket that is here is a dead one's.
    let _ = fs::remove_file(dir.executor_socket());
    // The path of a socket may have 107 bytes. This one is short wherever the directory is.
    let home = File::open(dir.executors())?;
    let listener = UnixListener::bind(format!("/proc/self/fd/{}/socket", home.as_raw_fd()))?;
    fs::set_permissions(dir.executor_socket(), Permissions::from_mode(0o666))?;
    Ok(listener)
}

async fn admit(listener: UnixListener, uids: Vec<u32>, admitted: mpsc::Sender<Socket>) {
    let connections = Connections::new(CONNECTIONS);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if stream.peer_cred().is_ok_and(|peer| uids.contains(&peer.uid())) {
            let place = connections.admit(Ipv4Addr::LOCALHOST.into()).await;
            if admitted.send(Socket::new(stream, place)).await.is_err() {
                return;
            }
        }
    }
}

struct Service {
    inputs: mpsc::Sender<Input>,
    sessions: AtomicU64,
}

#[tonic::async_trait]
impl ExecutorLink for Service {
    type SessionStream = Pin<Box<dyn Stream<Item = Result<ExecutorEvent, Status>> + Send>>;

    async fn session(
        &self,
        request: Request<Streaming<ExecutorCall>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let subscriptions = request.extensions().get::<Subscriptions>().cloned();
        let subscriptions =
            subscriptions.ok_or_else(|| Status::internal("it has no connection"))?;
        let (claim, mut claimed) = oneshot::channel();
        let mut calls = request.into_inner();
        let inputs = self.inputs.clone();
        let session = self.sessions.fetch_add(1, Ordering::Relaxed);
        let (events, events_out) = mpsc::channel::<Queued>(QUEUED_EVENTS);
        // Apart from this call, since a client may wait for the headers before it sends anything.
        tokio::spawn(async move {
            let first = timeout(FIRST_CALL, calls.message()).await;
            let Ok(Ok(Some(ExecutorCall { call: Some(Call::Subscribe(subscribe)) }))) = first
            else {
                let why = "send Subscribe first, within 10 seconds and 4 MiB";
                return drop(events.try_send(Err(Status::invalid_argument(why))));
            };
            let _ = claim.send((subscribe.executor_id.clone(), events.downgrade()));
            let _ = inputs.send(Input::Subscribe { session, subscribe, events }).await;
            let error = loop {
                match calls.message().await {
                    Ok(Some(ExecutorCall { call: Some(call) })) => {
                        if inputs.send(Input::Call { session, call }).await.is_err() {
                            return;
                        }
                    }
                    Ok(Some(_)) => {}
                    Ok(None) => break None,
                    Err(status) => break Some(status),
                }
            };
            let _ = inputs.send(Input::Left { session, error }).await;
        });
        let events = ReceiverStream::new(events_out).map(move |queued| {
            // Only an executor that has shown its secret is sent an event.
            if queued.is_ok()
                && let Ok((executor, stream)) = claimed.try_recv()
            {
                subscriptions.keep_for(executor, stream);
            }
            queued.map(|(event, _space)| to_message(event))
        });
        Ok(Response::new(Box::pin(events)))
    }
}

fn to_message(event: tasks::ExecutorEvent) -> ExecutorEvent {
    let event = match event {
        tasks::ExecutorEvent::Subscribed => Event::Subscribed(Subscribed {}),
        tasks::ExecutorEvent::Launch { launch, .. } => Event::Launch(*launch),
        tasks::ExecutorEvent::Kill { task, grace, .. } => {
            Event::Kill(Kill { task_id: task, grace_millis: grace.as_millis() as u64 })
        }
        tasks::ExecutorEvent::Acknowledged { task, .. } => {
            Event::Acknowledged(Acknowledged { task_id: task })
        }
        tasks::ExecutorEvent::Message(data) => Event::Message(data),
        // The native policy never asks for this.
        tasks::ExecutorEvent::Shutdown => return ExecutorEvent::default(),
    };
    ExecutorEvent { event: Some(event) }
}
