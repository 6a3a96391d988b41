//! The agent's port: how many connections it takes, and for how long.
//!
//! Only an executor keeps its connection, which may then be idle for ever. Anyone else gets one
//! answer.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Api, Peer};

/// Two for each executor that an agent may have, and some to spare.
const LOCAL_CONNECTIONS: usize = 640;
const REMOTE_CONNECTIONS: usize = 128;
const HEAD_BYTES: usize = 64 * 1024;
const HEAD_PATIENCE: Duration = Duration::from_secs(10);
/// For a whole answer, which may be a download.
const ANSWER_PATIENCE: Duration = Duration::from_secs(600);
/// Being out of descriptors fails every accept at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Marks the answer to an executor that has proved who it is.
#[derive(Clone)]
pub struct ForExecutor;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Silent,
    Asked,
    Executor,
}

pub async fn run(listener: TcpListener, api: Arc<Api>) {
    let [local, remote] =
        [LOCAL_CONNECTIONS, REMOTE_CONNECTIONS].map(|most| Arc::new(Semaphore::new(most)));
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = connections.join_next() => continue,
            () = api.agent.stopped() => return,
        };
        let Ok((stream, from)) = accepted else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(peer) = stream.local_addr().map(|to| Peer::new(from, to)) else { continue };
        let places = if peer.is_local() { &local } else { &remote };
        if let Ok(place) = places.clone().try_acquire_owned() {
            let api = api.clone();
            connections.spawn(async move {
                converse(stream, peer, api).await;
                drop(place);
            });
        }
    }
}

async fn converse(stream: TcpStream, peer: Peer, api: Arc<Api>) {
    let _ = stream.set_nodelay(true);
    let (stage, mut reached) = watch::channel(Stage::Silent);
    let peer = Arc::new(peer);
    let routes = Router::new().fallback(move |request: Request| async move {
        stage.send_modify(|stage| *stage = Stage::Asked.max(*stage));
        let response = api.serve(&peer, request).await.into_response();
        if response.extensions().get::<ForExecutor>().is_some() {
            stage.send_replace(Stage::Executor);
        }
        let stays = *stage.borrow() == Stage::Executor;
        finish(response, stays)
    });
    let mut server = auto::Builder::new(TokioExecutor::new()).http1_only();
    server.http1().max_buf_size(HEAD_BYTES);
    let overdue = async {
        for (stage, patience) in [(Stage::Asked, HEAD_PATIENCE), (Stage::Executor, ANSWER_PATIENCE)]
        {
            if timeout(patience, reached.wait_for(|it| *it >= stage)).await.is_err() {
                return;
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        _ = server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)) => {}
        () = overdue => {}
    }
}

fn finish(mut response: Response, stays: bool) -> Response {
    if response.status() == StatusCode::UNAUTHORIZED {
        // Some HTTP clients send their password only when they are asked for it.
        let challenge = HeaderValue::from_static("Basic realm=\"Allot\"");
        response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
    }
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if !stays {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
