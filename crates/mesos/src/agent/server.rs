//! Accepts connections on the agent's Mesos port. An executor's connection stays open, however
//! idle. Any other closes after one answer.

use std::sync::Arc;
use std::time::Duration;

use allot_proto::connections::{Connection, Connections};
use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Api, Peer};

/// Enough for all the executors of a full agent, and for readers and unauthenticated peers.
const CONNECTIONS: usize = 3072;
const HEAD_BYTES: usize = 64 * 1024;
/// When the process is out of descriptors, every accept fails at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub async fn run(listener: TcpListener, api: Arc<Api>) {
    let connections = Connections::new(CONNECTIONS);
    let mut served = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = served.join_next() => continue,
            () = api.agent.stopped() => return,
        };
        let Ok((stream, from)) = accepted else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let permit = connections.admit(from.ip()).await;
        let conversation = Box::pin(converse(stream, permit.connection(), api.clone()));
        served.spawn(permit.keep(conversation));
    }
}

async fn converse(stream: TcpStream, connection: Connection, api: Arc<Api>) {
    let _ = stream.set_nodelay(true);
    let Ok(peer) = Peer::of(&stream, connection).await.map(Arc::new) else { return };
    let stream = TokioIo::new(peer.connection.meter_in_turns(stream));
    let routes = Router::new().fallback(move |request: Request| async move {
        finish(api.serve(&peer, request).await.into_response(), &peer)
    });
    let mut server = auto::Builder::new(TokioExecutor::new()).http1_only();
    server.http1().max_buf_size(HEAD_BYTES);
    let _ = server.serve_connection(stream, TowerToHyperService::new(routes)).await;
}

fn finish(mut response: Response, peer: &Peer) -> Response {
    if response.status() == StatusCode::UNAUTHORIZED && peer.is_loopback {
        // Some HTTP clients send their password only when they are asked for it.
        let challenge = HeaderValue::from_static("Basic realm=\"Allot\"");
        response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
    }
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if !peer.is_executors() {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
