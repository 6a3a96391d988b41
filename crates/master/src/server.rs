//! The master's one port: accepts connections, does the TLS handshake, and serves HTTP/1 and
//! HTTP/2.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use allot_proto::connections::{Connection, Connections};
use allot_proto::{PeerSocket, UserIds};
use axum::Router;
use axum::http::{HeaderMap, Request, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tonic::Status;
use tonic::transport::server::{Connected, TcpConnectInfo, TcpIncoming};
use tower::ServiceExt;
use tracing::{debug, warn};

use crate::access::ClientConnection;
use crate::tls::Tls;
use crate::{Error, layers};

/// After a restart every agent dials at once. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: u32 = 4096;
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// HTTP/1 has no pings, so TCP keepalive detects dead clients.
const PROBE_AFTER: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);
const HEAD_BYTES: usize = 64 * 1024;
/// The first byte of a TLS handshake.
const HANDSHAKE_RECORD: u8 = 22;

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

pub(crate) struct Server {
    tls: Option<Arc<Tls>>,
    users: UserIds,
    routes: Router,
    /// Not tonic's server, which always closes an HTTP/1 connection after 30 idle seconds. pymesos
    /// then loses its next call, which may be a launch.
    http: auto::Builder<TokioExecutor>,
}

/// The state of one connection, apart from its socket.
struct ConnectionContext {
    connection: Connection,
    addresses: TcpConnectInfo,
    stopping: watch::Receiver<()>,
}

impl Server {
    pub(crate) fn new(tls: Option<Arc<Tls>>, users: UserIds, routes: Router) -> Arc<Self> {
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().header_read_timeout(None).max_buf_size(HEAD_BYTES);
        http.http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(None)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        Arc::new(Self { tls, users, routes, http })
    }

    /// Stops listening at `stop`, and returns when the last connection has closed.
    pub(crate) async fn run(
        self: Arc<Self>,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) {
        let (stopping, _) = watch::channel(());
        let follow_renewals = async {
            match &self.tls {
                Some(tls) => tls.clone().follow().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = stop => {}
            never = self.accept(listener, &stopping) => match never {},
            never = follow_renewals => match never {},
        }
        stopping.send_replace(());
        stopping.closed().await;
    }

    async fn accept(
        self: &Arc<Self>,
        listener: TcpListener,
        stopping: &watch::Sender<()>,
    ) -> Infallible {
        let connections = Connections::new(usize::MAX);
        let mut incoming =
            TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(PROBE_AFTER));
        loop {
            let socket = match incoming.next().await {
                Some(Ok(socket)) => socket,
                Some(Err(error)) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Some(Err(error)) => {
                    // An immediate retry would spin for as long as file descriptors are short.
                    warn!("cannot accept a connection: {error}; check the limit on open files");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
                None => pending().await,
            };
            let addresses = socket.connect_info();
            let Some(from) = addresses.remote_addr() else { continue };
            let place = connections.admit(from.ip()).await;
            let connection = place.connection();
            let stopping = stopping.subscribe();
            let context = ConnectionContext { connection, addresses, stopping };
            // Boxed, or the task would reserve memory for this future twice.
            tokio::spawn(place.keep(Box::pin(self.clone().handshake(socket, context))));
        }
    }

    async fn handshake(self: Arc<Self>, socket: TcpStream, mut context: ConnectionContext) {
        let Some(tls) = &self.tls else {
            let user_refusal = match self.check_local_user(&socket).await {
                Ok(user_refusal) => user_refusal,
                Err(why) => return debug!("cannot find the user behind a connection: {why}"),
            };
            let socket = context.connection.meter(socket);
            return self.serve(socket, self.routes.clone(), user_refusal, context).await;
        };
        let mut first = [0];
        tokio::select! {
            _ = socket.peek(&mut first) => {}
            _ = context.stopping.changed() => return,
        }
        let socket = context.connection.meter(socket);
        if first != [HANDSHAKE_RECORD] {
            return self.serve(socket, only_tls(), None, context).await;
        }
        match Box::pin(tls.acceptor().accept(socket)).await {
            Ok(secured) => self.serve(Box::new(secured), self.routes.clone(), None, context).await,
            Err(why) => debug!("no TLS handshake: {why}"),
        }
    }

    async fn check_local_user(&self, socket: &TcpStream) -> io::Result<Option<String>> {
        if self.users.is_everyone() {
            return Ok(None);
        }
        Ok(self.users.denial("this master", PeerSocket::of(socket).await?.open()))
    }

    async fn serve(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        routes: Router,
        user_refusal: Option<String>,
        ConnectionContext { connection, addresses, mut stopping }: ConnectionContext,
    ) {
        let remote = ClientConnection::new(connection.clone(), user_refusal);
        let counted = connection.clone();
        let service = routes.map_request(move |mut request: Request<_>| {
            request.extensions_mut().insert(addresses.clone());
            request.extensions_mut().insert(remote.clone());
            request
        });
        let service = service.map_response(move |response| {
            counted.count_answer();
            response
        });
        let io = TokioIo::new(socket);
        let service = TowerToHyperService::new(service);
        let mut served = Box::pin(self.http.serve_connection(io, service).into_owned());
        tokio::select! {
            _ = &mut served => return,
            _ = stopping.changed() => {}
            () = connection.expired() => {}
        }
        served.as_mut().graceful_shutdown();
        let _ = served.await;
    }
}

/// Routes that tell a plaintext client to use TLS. It would otherwise see only a broken connection.
fn only_tls() -> Router {
    Router::new().fallback(async |headers: HeaderMap| {
        let why = "this master speaks only TLS, and needs a token; set ALLOT_TOKEN or give \
                   --token-file, and for HTTP use https://";
        let mut response = layers::refuse(&headers, Status::unauthenticated(why));
        // A 401 would invite the client to send its token in the clear.
        if response.status() == StatusCode::UNAUTHORIZED {
            *response.status_mut() = StatusCode::BAD_REQUEST;
        }
        response
    })
}
