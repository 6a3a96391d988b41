//! The stream behind `WatchEvents`.

use allot_core::views::EventBatch;
use allot_proto::v1;
use tokio::time::timeout;
use tonic::Status;

use super::streams::{POLL_INTERVAL, Sender};
use super::views;
use crate::archive::History;
use crate::engine_handle::{EngineHandle, stopping};

/// The most concurrent readers. With the agent watchers, they leave a quarter of the read quota
/// free.
pub(super) const READERS: usize = crate::engine_handle::READS / 4;
/// Even with the longest texts, this many stay below the size that clients accept.
const EVENTS_PER_MESSAGE: usize = 250;

/// A follower notices within this time that the leader term has ended.
const CHECK_EVERY: std::time::Duration = std::time::Duration::from_millis(250);

fn left<T>(_: T) -> Status {
    Status::cancelled("the reader has left")
}

pub(super) async fn feed(
    engine: EngineHandle,
    stream: Sender<v1::EventBatch>,
    mut request: v1::WatchEventsRequest,
) -> Result<(), Status> {
    let Ok(history) = History::of(&engine) else {
        return feed_from_core(engine, stream, request.after, request.follow).await;
    };
    let mut is_first = true;
    loop {
        let slot = stream.reserve().await.map_err(left)?;
        let asked = request.clone();
        let query = move |it: &allot_archive::Snapshot| Ok((it.events(&asked)?, it.position()));
        let (batch, position) =
            if is_first { history.read(query).await } else { history.read_as_it_is(query).await }?;
        request.after.clone_from(&batch.cursor);
        let caught_up = batch.caught_up;
        // A full page may be followed by an empty one, which tells the reader that it has all.
        slot.send(Ok(batch));
        is_first = false;
        if caught_up && !request.follow {
            return Ok(());
        }
        while caught_up && timeout(CHECK_EVERY, history.has_entry(position)).await.is_err() {
            if engine.is_stopping() {
                return Err(stopping());
            }
        }
    }
}

/// For a cluster that has no archive.
async fn feed_from_core(
    engine: EngineHandle,
    stream: Sender<v1::EventBatch>,
    mut after: String,
    follow: bool,
) -> Result<(), Status> {
    // Always send a first batch. Without its cursor, the reader could not detect a restart.
    let mut is_first = true;
    loop {
        drop(stream.reserve().await.map_err(left)?);
        let EventBatch { mut missed, events, caught_up, cursor } =
            engine.read(move |at| at.core.events_after(&after)).await?;
        after = cursor;
        let mut rest = events.into_iter();
        while std::mem::take(&mut is_first) || missed || rest.len() > 0 {
            let events: Vec<_> = rest.by_ref().take(EVENTS_PER_MESSAGE).map(views::event).collect();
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
