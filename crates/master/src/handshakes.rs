//! From accepted sockets to TLS connections, without letting slow peers hold up the rest.

use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_stream::{Stream, StreamExt};
use tonic::Code;
use tonic::transport::server::{Connected, TcpConnectInfo};
use tracing::debug;

use crate::layers;
use crate::tls::Tls;

const MOST_AT_ONCE: usize = 512;
const PATIENCE: Duration = Duration::from_secs(10);
/// With no room for another, the oldest handshake is dropped once it has had this long.
const PATIENCE_WHEN_FULL: Duration = Duration::from_secs(1);
/// The first byte of a TLS handshake.
const HANDSHAKE_RECORD: u8 = 22;

/// Sends on each connection whose handshake succeeds.
pub(crate) async fn run(
    sockets: impl Stream<Item = io::Result<TcpStream>>,
    tls: &Tls,
    done: mpsc::Sender<io::Result<Secured>>,
) {
    let (mut sockets, mut running) = (pin!(sockets), JoinSet::new());
    let mut by_age = VecDeque::<(Instant, AbortHandle)>::new();
    while let Some(socket) = sockets.next().await {
        let Ok(socket) = socket else { continue };
        while running.try_join_next().is_some() {}
        by_age.retain(|(_, task)| !task.is_finished());
        if let Some((began, oldest)) = by_age.front().filter(|_| running.len() >= MOST_AT_ONCE)
            && timeout_at(*began + PATIENCE_WHEN_FULL, running.join_next()).await.is_err()
        {
            oldest.abort();
            running.join_next().await;
        }
        let (acceptor, done) = (tls.acceptor(), done.clone());
        let task = running.spawn(async move {
            match timeout(PATIENCE, shake(socket, acceptor))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(stream) => drop(done.send(Ok(stream)).await),
                Err(why) => debug!("no TLS handshake: {why}"),
            }
        });
        by_age.push_back((Instant::now(), task));
    }
}

async fn shake(socket: TcpStream, acceptor: TlsAcceptor) -> io::Result<Secured> {
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 || first == [HANDSHAKE_RECORD] {
        return acceptor.accept(socket).await.map(Secured);
    }
    // Told in its own protocol, or all that it would see is a broken connection.
    let refuse = Router::new().fallback(async |headers: HeaderMap| {
        let why = "this master speaks only TLS, and needs a token; set ALLOT_TOKEN or give --token-file, and for HTTP use https://";
        layers::refuse(&headers, Code::Unauthenticated, StatusCode::BAD_REQUEST, why)
    });
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http1().keep_alive(false);
    let _ = server.serve_connection(TokioIo::new(socket), TowerToHyperService::new(refuse)).await;
    Err(io::Error::other("the peer does not speak TLS"))
}

/// A TLS connection that gives tonic its addresses as a plain one does.
pub(crate) struct Secured(TlsStream<TcpStream>);

impl Connected for Secured {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.0.get_ref().0.connect_info()
    }
}

impl AsyncRead for Secured {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Secured {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
