//! The queue of messages for one framework or agent. Pushing never blocks; a client that falls too
//! far behind is disconnected.
//!
//! Messages are converted to protobuf only when the connection takes them, off the engine's thread.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_stream::Stream;
use tonic::Status;

/// An empty queue shrinks to this capacity, to free the memory of a burst.
const KEPT_SLOTS: usize = 4;
/// Expendable messages are dropped while this much is queued, so that a flood of them neither
/// disconnects the client nor delays its other messages for long.
const EXPENDABLE_BYTES: usize = 16 << 20;

pub(crate) trait Outgoing: Send + Sized + 'static {
    type Wire;
    /// The queue's limit. It must exceed the largest burst that the core can send to a healthy
    /// client.
    const QUEUE_BYTES: usize;

    /// Roughly the memory that this message holds.
    fn bytes(&self) -> usize;
    /// Whether this message is delivered at most once, and so may be dropped.
    fn is_expendable(&self) -> bool {
        false
    }
    /// Whether this message confirms the client's subscription or registration.
    fn admits(&self) -> bool;
    /// The message that shows that an idle connection is alive, if the master sends one.
    fn heartbeat() -> Option<Self>;
    fn into_wire(self) -> Self::Wire;
}

pub(crate) struct SendQueue<T> {
    state: Mutex<State<T>>,
    /// Notified when the client is admitted, and when the stream is closed.
    changed: Notify,
}

struct State<T> {
    queue: VecDeque<T>,
    bytes: usize,
    taken: u64,
    admitted: bool,
    closed: bool,
    error: Option<Status>,
    reader: Option<Waker>,
}

/// A snapshot of a queue's state.
pub(crate) struct QueueStatus {
    pub(crate) admitted: bool,
    pub(crate) closed: bool,
    pub(crate) is_empty: bool,
    /// How many messages the connection has taken so far.
    pub(crate) taken: u64,
}

impl<T: Outgoing> SendQueue<T> {
    pub(crate) fn new() -> (Arc<Self>, SendStream<T>) {
        let state = State {
            queue: VecDeque::new(),
            bytes: 0,
            taken: 0,
            admitted: false,
            closed: false,
            error: None,
            reader: None,
        };
        let send_queue = Arc::new(Self { state: Mutex::new(state), changed: Notify::new() });
        (send_queue.clone(), SendStream { send_queue, ended: false })
    }

    /// Queues a message, or disconnects the client if the queue is full.
    pub(crate) fn push(&self, message: T) {
        self.push_quietly(message).into_iter().for_each(Waker::wake);
    }

    /// As [`push`](Self::push), but leaves it to the caller to wake a connection that waits.
    #[must_use]
    pub(crate) fn push_quietly(&self, message: T) -> Option<Waker> {
        let mut state = self.state.lock();
        if state.closed || message.is_expendable() && state.bytes >= EXPENDABLE_BYTES {
            return None;
        }
        if state.bytes + message.bytes() > T::QUEUE_BYTES {
            drop(state);
            let mib = T::QUEUE_BYTES >> 20;
            self.cut_off(Some(not_reading(&format!("{mib} MiB of messages are waiting"))));
            return None;
        }
        if message.admits() {
            state.admitted = true;
            self.changed.notify_one();
        }
        state.bytes += message.bytes();
        state.queue.push_back(message);
        state.reader.take()
    }

    /// Ends the stream after the queued messages. Later calls have no effect.
    pub(crate) fn close(&self, error: Option<Status>) {
        let mut state = self.state.lock();
        if !state.closed {
            state.closed = true;
            state.error = error;
            self.changed.notify_one();
            wake_reader(state);
        }
    }

    /// Ends the stream and discards the queue. The core resends what matters on reconnection.
    pub(crate) fn cut_off(&self, error: Option<Status>) {
        let mut state = self.state.lock();
        let discarded = std::mem::take(&mut state.queue);
        state.bytes = 0;
        // If messages were discarded, the stream must not end as a success.
        if !state.closed || state.error.is_none() && !discarded.is_empty() {
            state.error = error;
        }
        state.closed = true;
        self.changed.notify_one();
        wake_reader(state);
    }

    pub(crate) fn status(&self) -> QueueStatus {
        let State { admitted, closed, taken, ref queue, .. } = *self.state.lock();
        QueueStatus { admitted, closed, is_empty: queue.is_empty(), taken }
    }

    pub(crate) fn queued(&self) -> usize {
        self.state.lock().queue.len()
    }

    pub(crate) fn error(&self) -> Option<Status> {
        self.state.lock().error.clone()
    }

    /// Returns when the client is admitted or the stream is closed. Only one task may wait.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }
}

fn wake_reader<T>(mut state: MutexGuard<'_, State<T>>) {
    let reader = state.reader.take();
    drop(state);
    if let Some(reader) = reader {
        reader.wake();
    }
}

pub(crate) fn not_reading(sign: &str) -> Status {
    Status::resource_exhausted(format!(
        "disconnected for not reading: {sign}; read the stream at all times, and connect again"
    ))
}

/// The connection's end of a send queue. Dropping it closes the queue.
pub(crate) struct SendStream<T: Outgoing> {
    send_queue: Arc<SendQueue<T>>,
    ended: bool,
}

impl<T: Outgoing> Stream for SendStream<T> {
    type Item = Result<T::Wire, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_message(cx).map_ok(T::into_wire)
    }
}

impl<T: Outgoing> SendStream<T> {
    pub(crate) fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T, Status>>> {
        let Self { send_queue, ended } = self;
        let mut state = send_queue.state.lock();
        if let Some(message) = state.queue.pop_front() {
            state.bytes -= message.bytes();
            state.taken += 1;
            Poll::Ready(Some(Ok(message)))
        } else if state.closed {
            Poll::Ready(state.error.clone().filter(|_| !std::mem::replace(ended, true)).map(Err))
        } else {
            state.queue.shrink_to(KEPT_SLOTS);
            state.reader = Some(cx.waker().clone());
            Poll::Pending
        }
    }
}

impl<T: Outgoing> Drop for SendStream<T> {
    fn drop(&mut self) {
        self.send_queue.cut_off(None);
    }
}

#[cfg(test)]
mod tests {
    use tokio_stream::StreamExt;
    use tonic::Code;

    use super::*;

    impl Outgoing for usize {
        type Wire = usize;
        const QUEUE_BYTES: usize = 10;

        fn bytes(&self) -> usize {
            *self
        }

        fn admits(&self) -> bool {
            false
        }

        fn heartbeat() -> Option<Self> {
            None
        }

        fn into_wire(self) -> usize {
            self
        }
    }

    async fn rest(stream: SendStream<usize>) -> Vec<Result<usize, Code>> {
        stream.map(|item| item.map_err(|status| status.code())).take(10).collect().await
    }

    #[tokio::test]
    async fn a_close_follows_what_was_queued_and_nothing_follows_it() {
        let (send_queue, stream) = SendQueue::new();
        send_queue.push(1);
        send_queue.close(Some(Status::aborted("fenced")));
        send_queue.push(2);
        send_queue.close(None);
        assert_eq!(rest(stream).await, [Ok(1), Err(Code::Aborted)]);
    }

    #[tokio::test]
    async fn reading_makes_room_and_overflowing_cuts_the_peer_off() {
        let (send_queue, mut stream) = SendQueue::new();
        for _ in 0..3 {
            send_queue.push(10);
            assert_eq!(stream.next().await.unwrap().unwrap(), 10);
        }
        send_queue.push(10);
        send_queue.push(1);
        assert_eq!(rest(stream).await, [Err(Code::ResourceExhausted)]);
    }
}
