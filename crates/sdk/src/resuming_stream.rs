//! A gRPC stream from the leader that is reopened whenever it breaks.

use std::sync::Arc;
use std::time::Duration;

use allot_model::limits;
use allot_proto::Backoff;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::Streaming;

use crate::Error;
use crate::dial::{self, Dialer, Leader};
use crate::operator::{Answer, Client};

const OPEN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct ResumingStream<M> {
    dialer: Arc<Dialer>,
    /// It has its own connection, so that a stream that nobody reads cannot block other calls.
    stream: Option<(Streaming<M>, Leader)>,
    /// How long `next` keeps trying.
    pub(crate) patience: Duration,
    backoff: Backoff,
    failing_since: Option<Instant>,
    dial_at: Instant,
}

impl<M> ResumingStream<M> {
    pub(crate) fn new(dialer: Arc<Dialer>) -> Self {
        Self {
            dialer,
            stream: None,
            patience: Duration::from_secs(600),
            backoff: Backoff::gentle(),
            failing_since: None,
            dial_at: Instant::now(),
        }
    }

    /// Call this when the reader has made progress, so that the next reconnection is quick.
    pub(crate) fn reset_backoff(&mut self) {
        self.backoff.reset();
    }

    /// The next message. `open` makes the call on each new connection. This is cancel safe.
    pub(crate) async fn next<F: Answer<Streaming<M>>>(
        &mut self,
        open: impl Fn(Client) -> F + Copy,
    ) -> Result<M, Error> {
        loop {
            match self.read(open).await {
                Ok(message) => {
                    self.failing_since = None;
                    return Ok(message);
                }
                Err(error) => {
                    self.stream = None;
                    self.dial_at = Instant::now() + self.backoff.next_delay();
                    let failing_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
                    if !error.is_transient() || failing_for >= self.patience {
                        self.failing_since = None;
                        return Err(error);
                    }
                }
            }
        }
    }

    async fn read<F: Answer<Streaming<M>>>(
        &mut self,
        open: impl Fn(Client) -> F,
    ) -> Result<M, Error> {
        let masters = self.dialer.given();
        let failed = |status| Error::from_status(masters, &status);
        let (stream, _) = match &mut self.stream {
            Some(stream) => stream,
            none => {
                sleep_until(self.dial_at).await;
                let leader = dial::leader(&self.dialer).await?;
                let client =
                    Client::new(leader.channel()).max_decoding_message_size(limits::WIRE_BYTES);
                let opened = timeout(OPEN_TIMEOUT, open(client))
                    .await
                    .map_err(|_| Error::unreachable(masters, "it does not answer"))?;
                none.insert((opened.map_err(failed)?.into_inner(), leader))
            }
        };
        let message = stream.message().await.map_err(failed)?;
        message.ok_or_else(|| Error::unreachable(masters, "it closed the connection"))
    }
}
