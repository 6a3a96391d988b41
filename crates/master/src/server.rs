//! The one port: its socket, and its routes for gRPC and HTTP.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use allot_core::Settings;
use allot_model::limits::WIRE_BYTES;
use allot_proto::v1::agent_link_server::{self, AgentLinkServer};
use allot_proto::v1::operator_server::{self, OperatorServer};
use allot_proto::v1::scheduler_server::{self, SchedulerServer};
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use tokio::net::{TcpListener, TcpSocket};
use tokio_stream::StreamExt;
use tonic::Code;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tracing::warn;

use crate::inbox::Inbox;
use crate::metrics::{self, Metrics};
use crate::services::{AgentLinkService, OperatorService, SchedulerService};
use crate::{Error, layers};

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
    metrics: Arc<Metrics>,
    leader: String,
    settings: &Settings,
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

    let heartbeat_interval = settings.heartbeat_interval();
    let scheduler = SchedulerService { inbox: inbox.clone(), heartbeat_interval };
    let agent_link = AgentLinkService { inbox: inbox.clone(), heartbeat_interval };
    let operator = OperatorService::new(inbox.clone(), leader, settings.clone());
    let grpc = Routes::new(health)
        .add_service(reflection().build_v1().map_err(bug)?)
        .add_service(reflection().build_v1alpha().map_err(bug)?)
        .add_service(SchedulerServer::new(scheduler).max_decoding_message_size(WIRE_BYTES))
        .add_service(AgentLinkServer::new(agent_link).max_decoding_message_size(WIRE_BYTES))
        .add_service(
            OperatorServer::new(operator).max_decoding_message_size(OPERATOR_REQUEST_BYTES),
        );
    let metrics_page = metrics::route(metrics, inbox.clone(), metrics::CORE_PATIENCE);
    let health_page = axum::routing::get(health_page).with_state(inbox);
    let routes = grpc
        .into_axum_router()
        .route("/health", health_page)
        .route("/metrics", metrics_page)
        .fallback(not_found);
    Ok(layers::wrap(routes, layers::CALLS))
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

/// Answers through the core's thread, so a core that is stuck shows as a check that times out.
async fn health_page(State(inbox): State<Inbox>) -> (StatusCode, &'static str) {
    match inbox.read(|_| Ok(())).await {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    }
}

async fn not_found(headers: HeaderMap) -> Response {
    let why = "this master has no such path";
    layers::refuse(&headers, Code::Unimplemented, StatusCode::NOT_FOUND, why)
}
