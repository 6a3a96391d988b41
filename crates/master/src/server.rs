//! The one port: its socket, and the server on it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tracing::warn;

use crate::tls::Tls;
use crate::{Error, handshakes};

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

/// Stops listening at `stop`, and returns when the last connection has closed.
pub(crate) async fn serve(
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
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
    let server = Server::builder()
        .accept_http1(true)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT));
    let routes = Routes::from(routes);
    let served = match tls {
        None => server.serve_with_incoming_shutdown(routes, incoming, stop).await,
        Some(tls) => {
            let (done, secured) = mpsc::channel(1);
            tokio::select! {
                served = server.serve_with_incoming_shutdown(routes, ReceiverStream::new(secured), stop) => served,
                () = handshakes::run(incoming, &tls, done) => Ok(()),
                never = tls.clone().follow() => match never {},
            }
        }
    };
    served.map_err(|error| Error::Internal(format!("the server failed: {error}")))
}
