//! Wraps an HTTP body so that a layer can watch or change its frames.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use http_body::{Frame, SizeHint};

type Polled = Poll<Option<Result<Frame<Bytes>, axum::Error>>>;

/// A body whose frames come from `poll`, which is given the original to read from. What `poll`
/// captures, such as a permit, lives as long as the body.
pub(crate) fn intercept<F>(body: Body, poll: F) -> Body
where
    F: FnMut(Pin<&mut Body>, &mut Context<'_>) -> Polled + Send + Unpin + 'static,
{
    Body::new(Intercepted { body, poll })
}

struct Intercepted<F> {
    body: Body,
    poll: F,
}

impl<F: FnMut(Pin<&mut Body>, &mut Context<'_>) -> Polled + Unpin> HttpBody for Intercepted<F> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Self { body, poll } = self.get_mut();
        poll(Pin::new(body), cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
