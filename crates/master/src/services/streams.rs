//! Response streams that follow the core, for `WatchEvents` and `WatchAgents`, and of files.
//!
//! Each stream reads from the core only when its client has taken the last message, so a slow
//! client costs the master at most one page.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

/// How long a stream that has caught up waits before it reads again.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) type Sender<T> = mpsc::Sender<Result<T, Status>>;
pub(crate) type Stream<T> = ReceiverStream<Result<T, Status>>;

/// Runs `feed` until it returns or the client disconnects. `None` if `slots` are all in use.
pub(super) fn open<T: Send + 'static, F: Future<Output = Result<(), Status>> + Send + 'static>(
    slots: &Arc<Semaphore>,
    feed: impl FnOnce(Sender<T>) -> F,
) -> Option<Stream<T>> {
    let slot = slots.clone().try_acquire_owned().ok()?;
    let (sender, receiver) = mpsc::channel(1);
    let feed = feed(sender.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            fed = feed => if let Err(status) = fed {
                drop(sender.send(Err(status)).await);
            },
        }
        drop(slot);
    });
    Some(ReceiverStream::new(receiver))
}

/// Sends the parts of a file, whose reading may block. A client that stalls is cut off, because the
/// archive's log grows while the file is held.
pub(crate) fn of_parts<T: Send + 'static>(
    parts: impl Iterator<Item = std::io::Result<Vec<u8>>> + Send + 'static,
    message: impl Fn(Vec<u8>) -> T + Send + 'static,
) -> Stream<T> {
    const STALLED: Duration = Duration::from_secs(60);
    let (sender, receiver) = mpsc::channel(2);
    tokio::spawn(async move {
        let mut rest = parts;
        loop {
            let read = tokio::task::spawn_blocking(move || (rest.next(), rest)).await;
            let Ok((Some(part), parts)) = read else { return };
            rest = parts;
            let part = part.map(&message).map_err(Status::from);
            if sender.send_timeout(part, STALLED).await.is_err() {
                return;
            }
        }
    });
    ReceiverStream::new(receiver)
}
