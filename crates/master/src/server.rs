//! The one port: its routes, gRPC and HTTP, and the layer that every call passes through.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::limits::WIRE_BYTES;
use allot_proto::v1::agent_link_server::{self, AgentLinkServer};
use allot_proto::v1::operator_server::{self, OperatorServer};
use allot_proto::v1::scheduler_server::{self, SchedulerServer};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio_stream::StreamExt;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Status};
use tonic_health::ServingStatus;
use tracing::{Instrument, debug, debug_span, warn};

use crate::Error;
use crate::inbox::Inbox;
use crate::services::{AgentLinkService, OperatorService, SchedulerService};

/// Calls that may wait for their answer at once. A stream counts only until it is open.
pub(crate) const CALLS: usize = 16_384;
/// No request to the `Operator` service has more than a few names in it.
const OPERATOR_REQUEST_BYTES: usize = 64 * 1024;
/// After a restart every agent dials at once. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: u32 = 4096;
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

pub(crate) fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr), Error> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // The connections of the last run may still be in TIME_WAIT.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        let bound = listener.local_addr()?;
        Ok((listener, bound))
    };
    listen().map_err(|cause| Error::Listen { address, cause })
}

pub(crate) async fn routes(
    inbox: Inbox,
    leader: String,
    heartbeat_interval: Duration,
) -> Result<Router, Error> {
    let (reporter, health) = tonic_health::server::health_reporter();
    for service in [
        scheduler_server::SERVICE_NAME,
        agent_link_server::SERVICE_NAME,
        operator_server::SERVICE_NAME,
    ] {
        reporter.set_service_status(service, ServingStatus::Serving).await;
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(allot_proto::API_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let bug = |error| Error::Internal(format!("the API's descriptors are unreadable: {error}"));

    let scheduler = SchedulerService { inbox: inbox.clone(), heartbeat_interval };
    let agent_link = AgentLinkService { inbox: inbox.clone(), heartbeat_interval };
    let operator = OperatorService::new(inbox.clone(), leader);
    let grpc = Routes::new(health)
        .add_service(reflection().build_v1().map_err(bug)?)
        .add_service(reflection().build_v1alpha().map_err(bug)?)
        .add_service(SchedulerServer::new(scheduler).max_decoding_message_size(WIRE_BYTES))
        .add_service(AgentLinkServer::new(agent_link).max_decoding_message_size(WIRE_BYTES))
        .add_service(
            OperatorServer::new(operator).max_decoding_message_size(OPERATOR_REQUEST_BYTES),
        );
    Ok(grpc
        .into_axum_router()
        .route("/health", axum::routing::get(health_page).with_state(inbox))
        .fallback(not_found)
        .layer(middleware::from_fn_with_state(Arc::new(Semaphore::new(CALLS)), admit)))
}

/// Stops listening at `stop`, and returns when the last connection has closed.
pub(crate) async fn serve(
    listener: TcpListener,
    routes: Router,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true)).then(|accepted| async {
        // tonic would try again at once, and spin for as long as descriptors are short.
        if let Err(error) = &accepted
            && error.kind() != std::io::ErrorKind::ConnectionAborted
        {
            warn!("cannot accept a connection: {error}; check the limit on open files");
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
        accepted
    });
    Server::builder()
        .accept_http1(true)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .serve_with_incoming_shutdown(Routes::from(routes), incoming, stop)
        .await
        .map_err(|error| Error::Internal(format!("the server failed: {error}")))
}

/// Traces every call, and refuses at once those beyond [`CALLS`].
async fn admit(State(room): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    let Ok(_room) = room.try_acquire() else {
        let why = format!("the master is already serving {CALLS} calls; try again later");
        return refuse(&request, Code::Unavailable, StatusCode::SERVICE_UNAVAILABLE, &why);
    };
    let span = debug_span!("call", path = request.uri().path());
    let began = Instant::now();
    let response = next.run(request).instrument(span.clone()).await;
    let grpc = Status::from_header_map(response.headers()).map(|status| status.code());
    debug!(parent: &span, http = response.status().as_u16(), ?grpc, took = ?began.elapsed());
    response
}

/// Answers through the core's thread, so a core that is stuck shows as a check that times out.
async fn health_page(State(inbox): State<Inbox>) -> (StatusCode, &'static str) {
    match inbox.read(|_| Ok(())).await {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    }
}

async fn not_found(request: Request) -> Response {
    refuse(&request, Code::Unimplemented, StatusCode::NOT_FOUND, "this master has no such path")
}

/// A refusal in the protocol that the caller speaks.
fn refuse(request: &Request, grpc: Code, http: StatusCode, why: &str) -> Response {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    if content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc")) {
        Status::new(grpc, why).into_http()
    } else {
        (http, format!("{why}\n")).into_response()
    }
}
