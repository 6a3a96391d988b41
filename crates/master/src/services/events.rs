//! The stream behind `WatchEvents`.

use allot_core::views::{ClusterEvent, EventBatch};
use allot_proto::v1;
use tonic::Status;

use super::streams::{POLL_INTERVAL, Sender};
use crate::engine_handle::EngineHandle;

/// The most concurrent readers. With the agent watchers, they leave a quarter of the read quota
/// free.
pub(super) const READERS: usize = crate::engine_handle::READS / 4;
/// Even with the longest texts, this many stay below the size that clients accept.
const EVENTS_PER_MESSAGE: usize = 250;

pub(super) async fn feed(
    engine: EngineHandle,
    stream: Sender<v1::EventBatch>,
    mut after: String,
    follow: bool,
) -> Result<(), Status> {
    let left = |_| Status::cancelled("the reader has left");
    // Always send a first batch. Without its cursor, the reader could not detect a restart.
    let mut is_first = true;
    loop {
        drop(stream.reserve().await.map_err(left)?);
        let EventBatch { mut missed, events, caught_up, cursor } =
            engine.read(move |at| at.core.events_after(&after)).await?;
        after = cursor;
        let mut rest = events.into_iter();
        while std::mem::take(&mut is_first) || missed || rest.len() > 0 {
            let events: Vec<_> = rest.by_ref().take(EVENTS_PER_MESSAGE).map(message).collect();
            let batch = v1::EventBatch {
                missed: std::mem::take(&mut missed),
                cursor: events.last().map_or(&after, |event| &event.id).clone(),
                caught_up: caught_up && rest.len() == 0,
                events,
            };
            stream.reserve().await.map_err(left)?.send(Ok(batch));
        }
        match (caught_up, follow) {
            (true, true) => tokio::time::sleep(POLL_INTERVAL).await,
            (true, false) => return Ok(()),
            (false, _) => {}
        }
    }
}

fn message(event: ClusterEvent) -> v1::ClusterEvent {
    fn text(name: Option<impl ToString>) -> String {
        name.map(|name| name.to_string()).unwrap_or_default()
    }
    v1::ClusterEvent {
        id: event.id,
        time_unix_micros: event.time.as_micros(),
        kind: event.subject.into(),
        what: event.what,
        hostname: text(event.hostname),
        framework_name: text(event.framework),
        task_id: text(event.task),
        reason: allot_proto::write_reason(event.reason),
        claimant: text(event.claimant),
        message: event.message,
        principal: text(event.principal),
    }
}
