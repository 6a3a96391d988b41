//! One connection to the socket for executors. Any task can make one, so it stays open only while
//! an executor is subscribed on it.

use std::future::pending;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use allot_proto::connections::{Class, Connection, Holder, Metered, Permit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::mpsc::WeakSender;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::transport::server::Connected;

use super::Queued;

/// One for its subscription, and one for the subscription that it has just replaced.
const EXECUTORS_CONNECTIONS: usize = 2;
const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Fails every read and write once its connection must close.
pub(super) struct Socket {
    stream: Metered<UnixStream>,
    subscriptions: Subscriptions,
    /// Owns the connection's place, and ends when that is lost.
    kept: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

/// Those of one connection, as each of its requests has them.
#[derive(Clone)]
pub(super) struct Subscriptions {
    connection: Connection,
    latest: watch::Sender<Option<WeakSender<Queued>>>,
}

impl Subscriptions {
    /// Keeps the connection open, if there is room, until the agent has hung up on `stream`.
    pub fn keep_for(&self, executor: String, stream: WeakSender<Queued>) {
        self.latest.send_replace(Some(stream));
        let holder = Holder { class: Class::Worker, name: executor, most: EXECUTORS_CONNECTIONS };
        if self.connection.hold(&holder) != Ok(true) {
            return;
        }
        let Self { connection, latest } = self.clone();
        // Not when the stream ends: a peer that does not read can put that off for ever.
        let hung_up = async move {
            while latest.borrow().as_ref().is_some_and(|it| it.strong_count() > 0) {
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::spawn(async move { connection.release_at(hung_up).await });
    }
}

impl Socket {
    pub fn new(stream: UnixStream, place: Permit) -> Self {
        let connection = place.connection();
        let stream = connection.meter_in_turns(stream);
        let subscriptions = Subscriptions { connection, latest: watch::Sender::new(None) };
        Self { stream, subscriptions, kept: Some(Box::pin(place.keep(pending()))) }
    }

    fn open(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut Metered<UnixStream>>> {
        if self.kept.as_mut().is_some_and(|it| it.as_mut().poll(context).is_pending()) {
            return Ok(Pin::new(&mut self.stream));
        }
        self.kept = None;
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Connected for Socket {
    type ConnectInfo = Subscriptions;

    fn connect_info(&self) -> Subscriptions {
        self.subscriptions.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.open(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.open(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
