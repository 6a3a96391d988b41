//! Reading what has happened in the cluster: a page at a time, or as a stream that resumes itself.

use std::sync::Arc;
use std::time::Duration;

use allot_model::limits;
use allot_proto::Backoff;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::{Response, Status, Streaming};

use super::{Client, Operator, READ_TIMEOUT};
use crate::dial::{self, Dialer, Leader};
use crate::{Error, api};

impl Operator {
    /// One page of the events after the one with this id, or with `None` of the oldest that the
    /// master keeps. Until a page is `caught_up`, ask again after its `cursor`.
    pub async fn events(&self, after: Option<&str>) -> Result<api::EventBatch, Error> {
        let send = |mut client: Client, request| async move {
            let first = client.watch_events(request).await?.into_inner().message().await?;
            first.map(Response::new).ok_or_else(|| Status::cancelled("it closed the connection"))
        };
        let after = after.unwrap_or_default().into();
        self.call(READ_TIMEOUT, api::WatchEventsRequest { after, follow: false }, send).await
    }

    /// Follows the events after the one with this id, or with `None` from the oldest that the
    /// master keeps. It connects at its first [`next`](EventWatch::next).
    pub fn watch_events(&self, after: Option<&str>) -> EventWatch {
        EventWatch {
            dialer: self.0.dialer.clone(),
            stream: None,
            cursor: after.unwrap_or_default().into(),
            patience: Duration::from_secs(600),
            backoff: Backoff::gentle(),
            failing_since: None,
            dial_at: Instant::now(),
        }
    }
}

/// Follows the cluster's events, across broken connections and restarts of the master. Made by
/// [`Operator::watch_events`].
///
/// ```no_run
/// # async fn example(operator: allot_sdk::Operator) -> Result<(), allot_sdk::Error> {
/// let mut watch = operator.watch_events(None);
/// loop {
///     let batch = watch.next().await?;
///     if batch.missed {
///         println!("some events were missed");
///     }
///     for event in batch.events {
///         println!("{:?}", event.message);
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct EventWatch {
    dialer: Arc<Dialer>,
    /// On a connection of its own, so that a watch that nobody reads holds up no other call.
    stream: Option<(Streaming<api::EventBatch>, Leader)>,
    cursor: String,
    patience: Duration,
    backoff: Backoff,
    failing_since: Option<Instant>,
    dial_at: Instant,
}

impl EventWatch {
    /// Sets how long [`next`](Self::next) keeps trying while no master leads. The default is 10
    /// minutes.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Waits for events, and returns them oldest first, each once.
    ///
    /// `missed` is set if some may have been lost just before these: the reader fell too far
    /// behind, or the master restarted. The first batch on each connection may be empty.
    ///
    /// After an error or a cancellation, calling again goes on where it stopped.
    pub async fn next(&mut self) -> Result<api::EventBatch, Error> {
        loop {
            match self.read().await {
                Ok(batch) => {
                    self.failing_since = None;
                    self.backoff.reset();
                    self.cursor.clone_from(&batch.cursor);
                    return Ok(batch);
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

    async fn read(&mut self) -> Result<api::EventBatch, Error> {
        let masters = self.dialer.given();
        let failed = |status| Error::from_status(masters, &status);
        let (stream, _) = match &mut self.stream {
            Some(stream) => stream,
            none => {
                sleep_until(self.dial_at).await;
                let leader = dial::leader(&self.dialer).await?;
                let mut client =
                    Client::new(leader.channel()).max_decoding_message_size(limits::WIRE_BYTES);
                let request = api::WatchEventsRequest { after: self.cursor.clone(), follow: true };
                let opened = timeout(READ_TIMEOUT, client.watch_events(request))
                    .await
                    .map_err(|_| Error::unreachable(masters, "it does not answer"))?;
                none.insert((opened.map_err(failed)?.into_inner(), leader))
            }
        };
        let batch = stream.message().await.map_err(failed)?;
        batch.ok_or_else(|| Error::unreachable(masters, "it closed the connection"))
    }
}
