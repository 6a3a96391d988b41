//! Response streams that follow the core, for `WatchEvents` and `WatchAgents`.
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
pub(super) type Stream<T> = ReceiverStream<Result<T, Status>>;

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
