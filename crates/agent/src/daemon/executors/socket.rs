//! The Unix socket on which native executors call the gRPC service of `executor.proto`.
//!
//! Any task can connect, so a connection stays open only while an executor is subscribed on it.

use std::fs::{self, File, Permissions};
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::pin::Pin;
use std::time::Duration;

use allot_proto::connections::{Class, Connection, Connections, Holder};
use allot_proto::v1::executor_call::Call;
use allot_proto::v1::executor_event::{Acknowledged, Event, Kill, Subscribed};
use allot_proto::v1::executor_link_server::{ExecutorLink, ExecutorLinkServer};
use allot_proto::v1::{ExecutorCall, ExecutorEvent};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::WeakSender;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::{Input, QUEUED_EVENTS, Queued, next_session};
use crate::host::procfs::fd_path;
use crate::host::users::CurrentUsers;
use crate::sandbox::data_dir::DataDir;
use crate::tasks::{self, MAX_EXECUTORS};

/// Two for each executor, and one more for a connection that has not authenticated yet.
const CONNECTIONS: usize = 3 * MAX_EXECUTORS;
const STREAMS_PER_CONNECTION: u32 = 4;
/// Large enough for a subscription that names every task that an agent may have.
const CALL_BYTES: usize = 4 * 1024 * 1024;
const FIRST_CALL: Duration = Duration::from_secs(10);
/// When the process is out of descriptors, every accept fails at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// One for an executor's subscription, and one for the subscription that it has just replaced.
const CONNECTIONS_PER_EXECUTOR: usize = 2;
const POLL_INTERVAL: Duration = Duration::from_secs(10);

pub(super) fn listen(dir: &DataDir) -> io::Result<UnixListener> {
    // The store's lock admits one agent at a time, so an existing socket belongs to a dead agent.
    let _ = fs::remove_file(dir.executor_socket());
    // A socket's path is limited to 107 bytes. This one is short wherever the directory is.
    let home = File::open(dir.executors())?;
    let listener = UnixListener::bind(fd_path(&home).join("socket"))?;
    fs::set_permissions(dir.executor_socket(), Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Accepts connections from task users and the agent's own. Dropping the future closes them all.
pub(super) async fn serve(
    listener: UnixListener,
    users: CurrentUsers,
    inputs: mpsc::Sender<Input>,
) {
    let may_connect =
        |uid| uid == nix::unistd::geteuid().as_raw() || users.borrow().with_uid(uid).is_some();
    let connections = Connections::new(CONNECTIONS);
    let mut served = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while served.try_join_next().is_some() {}
        if stream.peer_cred().is_ok_and(|peer| may_connect(peer.uid())) {
            let permit = connections.admit(Ipv4Addr::LOCALHOST.into()).await;
            let serve = Box::pin(serve_connection(stream, permit.connection(), inputs.clone()));
            served.spawn(permit.keep(serve));
        }
    }
}

async fn serve_connection(stream: UnixStream, connection: Connection, inputs: mpsc::Sender<Input>) {
    let stream = TokioIo::new(connection.meter_in_turns(stream));
    let service = Service { inputs, connection, latest: watch::Sender::new(None) };
    let service = ExecutorLinkServer::new(service).max_decoding_message_size(CALL_BYTES);
    let mut server = auto::Builder::new(TokioExecutor::new()).http2_only();
    server.http2().max_concurrent_streams(STREAMS_PER_CONNECTION);
    let _ = server.serve_connection(stream, TowerToHyperService::new(service)).await;
}

/// Serves one connection.
#[derive(Clone)]
struct Service {
    inputs: mpsc::Sender<Input>,
    connection: Connection,
    /// The event queue of the latest subscription on this connection.
    latest: watch::Sender<Option<WeakSender<Queued>>>,
}

impl Service {
    /// Keeps the connection open, if the limits allow, until the agent drops the sender of
    /// `events`.
    fn keep_open_for(&self, executor: String, events: WeakSender<Queued>) {
        self.latest.send_replace(Some(events));
        let holder =
            Holder { class: Class::Worker, name: executor, most: CONNECTIONS_PER_EXECUTOR };
        if self.connection.hold(&holder) != Ok(true) {
            return;
        }
        let Self { connection, latest, .. } = self.clone();
        // Waiting for the stream to end would not do: a peer that does not read can delay that.
        let closed = async move {
            while latest.borrow().as_ref().is_some_and(|it| it.strong_count() > 0) {
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::spawn(async move { connection.release_at(closed).await });
    }
}

#[tonic::async_trait]
impl ExecutorLink for Service {
    type SessionStream = Pin<Box<dyn Stream<Item = Result<ExecutorEvent, Status>> + Send>>;

    async fn session(
        &self,
        request: Request<Streaming<ExecutorCall>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let service = self.clone();
        let (claim, mut claimed) = oneshot::channel();
        let mut calls = request.into_inner();
        let inputs = self.inputs.clone();
        let session = next_session();
        let (events, events_out) = mpsc::channel::<Queued>(QUEUED_EVENTS);
        // Read in the background, because a client may wait for the headers before it sends.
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
            // The first event shows that the executor has authenticated.
            if queued.is_ok()
                && let Ok((executor, stream)) = claimed.try_recv()
            {
                service.keep_open_for(executor, stream);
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
