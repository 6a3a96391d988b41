//! A subscription's endless HTTP response, in RecordIO format. Writing never waits for the reader.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{http, json};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
const HEARTBEAT: &[u8] = b"20\n{\"type\":\"HEARTBEAT\"}";
/// Some clients deliver an event only when the next record starts, so a heartbeat follows each
/// burst of events after this long.
const NUDGE_AFTER: Duration = Duration::from_millis(2);
/// The stream is closed once this many bytes are unread, or nothing has been read for `TIMEOUT`.
const QUEUE_BYTES: usize = 64 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The writing end. Dropping it ends the response after what was sent.
pub struct EventStream {
    queue: mpsc::UnboundedSender<Bytes>,
    sent: usize,
    taken: Arc<AtomicUsize>,
    /// When the reader last made progress or was up to date, and how many bytes it had read by
    /// then.
    progress: (Instant, usize),
    next_heartbeat: Instant,
    has_overflowed: bool,
}

impl EventStream {
    pub fn open() -> (Self, Response) {
        let (queue, queued) = mpsc::unbounded_channel::<Bytes>();
        let taken = Arc::new(AtomicUsize::new(0));
        let now = Instant::now();
        let count = taken.clone();
        let body = Body::from_stream(UnboundedReceiverStream::new(queued).map(move |record| {
            count.fetch_add(record.len(), Relaxed);
            Ok::<_, Infallible>(record)
        }));
        let records = Self {
            queue,
            sent: 0,
            taken,
            progress: (now, 0),
            next_heartbeat: now + HEARTBEAT_INTERVAL,
            has_overflowed: false,
        };
        (records, ([(header::CONTENT_TYPE, http::JSON)], body).into_response())
    }

    pub fn send(&mut self, event: &impl Serialize) {
        let text = json::write(event);
        self.push([format!("{}\n", text.len()).into_bytes(), text].concat().into());
        self.next_heartbeat = self.next_heartbeat.min(Instant::now() + NUDGE_AFTER);
    }

    /// Sends the last event, which no heartbeat may follow.
    pub fn end_with(mut self, event: &impl Serialize) {
        self.send(event);
    }

    /// The bytes that wait for the reader.
    pub fn backlog(&self) -> usize {
        self.sent - self.taken.load(Relaxed)
    }

    fn push(&mut self, record: Bytes) {
        self.has_overflowed |= self.sent - self.taken.load(Relaxed) > QUEUE_BYTES;
        if !self.has_overflowed {
            self.sent += record.len();
            let _ = self.queue.send(record);
        }
    }

    /// Sends heartbeats until the reader has left or is too slow, and returns why. Safe to cancel.
    pub async fn keep_alive(&mut self) -> &'static str {
        loop {
            let now = Instant::now();
            let taken = self.taken.load(Relaxed);
            if taken == self.sent || taken != self.progress.1 {
                self.progress = (now, taken);
            }
            if self.has_overflowed || now - self.progress.0 > TIMEOUT {
                return "it does not read its stream";
            }
            tokio::select! {
                () = self.queue.closed() => return "it has closed its stream",
                () = sleep_until(self.next_heartbeat) => {}
            }
            self.push(Bytes::from_static(HEARTBEAT));
            self.next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
        }
    }
}
