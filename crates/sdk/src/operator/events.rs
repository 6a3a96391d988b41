//! Reads the cluster's event log, a page at a time or as a stream that resumes itself.

use std::time::Duration;

use allot_model::limits;
use allot_proto::v1 as api;
use tonic::{Response, Status};

use super::{Client, Operator};
use crate::Error;
use crate::resuming_stream::ResumingStream;

impl Operator {
    /// Returns one page of the events after the id `after`. With `None`, it starts at the oldest
    /// event that the master keeps. Until a page is `caught_up`, call again with its `cursor`.
    pub async fn events(&self, after: Option<&str>) -> Result<api::EventBatch, Error> {
        let after = after.unwrap_or_default().into();
        self.events_for(&api::WatchEventsRequest { after, ..Default::default() }).await
    }

    /// As [`events`](Self::events), with a filter or another start. `follow` is ignored.
    pub async fn events_for(
        &self,
        request: &api::WatchEventsRequest,
    ) -> Result<api::EventBatch, Error> {
        let send = |channel| async move {
            let mut client = Client::new(channel).max_decoding_message_size(limits::WIRE_BYTES);
            let request = api::WatchEventsRequest { follow: false, ..request.clone() };
            let first = client.watch_events(request).await?.into_inner().message().await?;
            first.map(Response::new).ok_or_else(|| Status::cancelled("it closed the connection"))
        };
        self.wait(send).await
    }

    /// Watches the events after the id `after`. With `None`, it starts at the oldest event that the
    /// master keeps. The watch connects on its first [`next`](EventWatch::next).
    pub fn watch_events(&self, after: Option<&str>) -> EventWatch {
        let after = after.unwrap_or_default().into();
        self.watch_events_for(api::WatchEventsRequest { after, ..Default::default() })
    }

    /// As [`watch_events`](Self::watch_events), with a filter or another start.
    pub fn watch_events_for(&self, request: api::WatchEventsRequest) -> EventWatch {
        let request = api::WatchEventsRequest { follow: true, ..request };
        EventWatch { stream: ResumingStream::new(self.0.dialer.clone()), request }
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
    stream: ResumingStream<api::EventBatch>,
    request: api::WatchEventsRequest,
}

impl EventWatch {
    /// Sets how long [`next`](Self::next) keeps trying while no master leads. The default is 10
    /// minutes.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.stream.patience = patience;
        self
    }

    /// Waits for events, and returns them oldest first, each once.
    ///
    /// `missed` is set if some may have been lost just before these: the archive has removed them,
    /// or the master was restored from a backup. A batch may be empty.
    ///
    /// After an error or a cancellation, calling again goes on where it stopped.
    pub async fn next(&mut self) -> Result<api::EventBatch, Error> {
        let request = &self.request;
        let open = |mut client: Client| async move { client.watch_events(request.clone()).await };
        let batch = self.stream.next(open).await?;
        self.stream.reset_backoff();
        self.request.after.clone_from(&batch.cursor);
        Ok(batch)
    }
}
