//! The one port: its socket, and the server on it.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::{Connected, TcpIncoming};
use tower::ServiceExt;
use tracing::warn;

use crate::tls::Tls;
use crate::{Error, handshakes};

/// After a restart every agent dials at once. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: u32 = 4096;
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// HTTP/1 has no pings, so the kernel finds the peers that are gone.
const PROBE_AFTER: Duration = Duration::from_secs(60);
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

/// Stops listening at `stop`, and returns when the last connection has closed.
pub(crate) async fn serve(
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
    routes: Router,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let incoming =
        TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(PROBE_AFTER));
    let incoming = incoming.then(|accepted| async {
        // Trying again at once would spin for as long as descriptors are short.
        if let Err(error) = &accepted
            && error.kind() != io::ErrorKind::ConnectionAborted
        {
            warn!("cannot accept a connection: {error}; check the limit on open files");
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
        accepted
    });
    match tls {
        None => serve_each(incoming, routes, stop).await,
        Some(tls) => {
            let (done, secured) = mpsc::channel(1);
            tokio::select! {
                () = serve_each(ReceiverStream::new(secured), routes, stop) => {}
                () = handshakes::run(incoming, &tls, done) => {}
                never = tls.clone().follow() => match never {},
            }
        }
    }
    Ok(())
}

/// tonic's server would close an HTTP/1 connection that has been idle for 30 s, and has no setting
/// for that. pymesos then loses its next call, which may be a launch.
async fn serve_each<Io>(
    connections: impl Stream<Item = io::Result<Io>>,
    routes: Router,
    stop: impl Future<Output = ()>,
) where
    Io: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
{
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http1().header_read_timeout(None);
    server
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(None)
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
    let (stopping, _) = watch::channel(());
    let (mut connections, mut stop) = (Box::pin(connections), pin!(stop));
    while let Some(connection) = tokio::select! {
        () = &mut stop => None,
        next = connections.next() => next,
    } {
        let Ok(connection) = connection else { continue };
        let peer = connection.connect_info();
        let service = routes.clone().map_request(move |mut request: Request<_>| {
            request.extensions_mut().insert(peer.clone());
            request
        });
        let (io, service) = (TokioIo::new(connection), TowerToHyperService::new(service));
        // Pinned inside the task, it would take its room there twice.
        let mut served = Box::pin(server.serve_connection(io, service).into_owned());
        let mut stopping = stopping.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                _ = &mut served => return,
                _ = stopping.changed() => served.as_mut().graceful_shutdown(),
            }
            let _ = served.await;
        });
    }
    drop(connections);
    stopping.send_replace(());
    stopping.closed().await;
}
