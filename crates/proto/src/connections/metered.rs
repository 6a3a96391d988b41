//! Limits how much is read from a socket until its peer is authenticated.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Enough for a TLS handshake and the largest request headers.
const ANONYMOUS_BYTES: usize = 128 * 1024;

type Lifted = Pin<Box<dyn Future<Output = ()> + Send>>;

/// At the limit, reading waits instead of failing: the server may be about to authenticate a call
/// whose body has already filled the limit.
pub struct Metered<S> {
    stream: S,
    /// The bytes that are left, and what lifts the limit.
    limit: Option<(usize, Lifted)>,
}

impl<S> Metered<S> {
    pub(super) fn new(stream: S, lifted: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { stream, limit: Some((ANONYMOUS_BYTES, Box::pin(lifted))) }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some((0, lifted)) = &mut self.limit {
            ready!(lifted.as_mut().poll(cx));
            self.limit = None;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        if let Some((left, _)) = &mut self.limit {
            *left = left.saturating_sub(buffer.filled().len() - before);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
