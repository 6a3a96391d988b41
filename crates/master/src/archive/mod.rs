//! Keeps this master's archive in step with the cluster's records.
//!
//! ```text
//! core ─happenings─▶ recorder ─pages, in the commit─▶ store or Raft ─▶ inbox ─▶ keeper ─▶ SQLite
//!                       │ live tasks                                                       │
//!                       └───────────────────────────▶ queries ◀────────────────────────────┘
//! ```
//!
//! Only the leader has a recorder. A page is stored with the changes that it describes, so a crash
//! keeps both or neither. Every master applies each page once, and the recorder deletes it when
//! they have. Nothing on the left of the inbox waits for anything on its right.

mod entries;
mod inbox;
mod keeper;
mod live;
mod outbox;
mod queries;
mod recorder;
mod restored;
mod tails;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use allot_store::{Batch, Entry, Sink};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{RwLock, oneshot, watch};
use tonic::Status;

pub use self::entries::NoteChange;
use self::inbox::Inbox;
pub(crate) use self::keeper::{Frozen, Keeper};
pub(crate) use self::outbox::{first_in, is_key};
pub use self::queries::History;
pub(crate) use self::queries::{QUERIES_OF_ONE, Term};
pub(crate) use self::recorder::{Flush, Recorder};
pub(crate) use self::restored::note_restore;
pub(crate) use self::tails::fetch_tails;
use crate::engine_handle::stopping;

/// The archive's file in a data directory. `state` is locked, and only its owner can read it.
pub(crate) fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("state/archive.sqlite")
}

/// How far the archive is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    /// The number of the first entry that it lacks.
    pub position: u64,
    /// The records no longer have that entry, so it must come from another member.
    pub has_gap: bool,
    pub bytes: u64,
    /// How many entries it has had to do without, since this process started.
    pub skipped: u64,
}

/// What the keeper is asked to do, besides applying pages.
enum Order {
    Freeze(oneshot::Sender<Result<Arc<Frozen>, Status>>),
    /// Use the copy at [`Archive::incoming_path`] from now on.
    Replace(oneshot::Sender<()>),
    /// Give up on the entries in the gap.
    Skip(oneshot::Sender<()>),
}

/// The handle on this master's archive. It outlives leader terms.
#[derive(Default)]
pub(crate) struct Archive {
    path: PathBuf,
    inbox: Mutex<Inbox>,
    has_work: Condvar,
    progress: watch::Sender<Progress>,
    /// Readers share this, so that the file is not replaced under them.
    file_lock: Arc<RwLock<()>>,
    frozen: Mutex<Weak<Frozen>>,
    /// The other members' archives have the entries before this one.
    position_of_others: AtomicU64,
}

impl Archive {
    /// Takes note of a committed write to the cluster's records.
    pub fn observe(&self, key: &[u8], value: Option<&[u8]>) {
        if let Some(value) = value.filter(|_| is_key(key))
            && self.inbox.lock().add(key, value)
        {
            self.has_work.notify_one();
        }
    }

    pub fn observe_all(&self, records: &[Entry]) {
        records.iter().for_each(|(key, value)| self.observe(key, Some(value)));
    }

    /// Wraps `sink`, so that the archive observes each commit.
    pub fn wrap_sink(self: Arc<Self>, sink: impl Sink) -> impl Sink {
        ObservedSink(self, sink)
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    pub fn position(&self) -> u64 {
        self.progress.borrow().position
    }

    /// The size of the pages that it has yet to apply.
    pub fn pending_bytes(&self) -> usize {
        self.inbox.lock().bytes
    }

    pub fn set_position_of_others(&self, position: u64) {
        self.position_of_others.store(position, Ordering::Relaxed);
    }

    /// No member and no backup in progress needs the pages before this entry.
    fn needed_from(&self) -> u64 {
        // In this order, because the position may rise right after a freeze.
        let position = self.position().min(self.position_of_others.load(Ordering::Relaxed));
        self.frozen.lock().upgrade().map_or(position, |frozen| frozen.position.min(position))
    }

    /// Waits until every page that has been committed is applied.
    async fn catch_up(&self) {
        let wanted = {
            let mut inbox = self.inbox.lock();
            inbox.is_hurried |= inbox.bytes != 0;
            inbox.wanted_position
        };
        self.has_work.notify_one();
        let _ = self.progress().wait_for(|it| it.position >= wanted).await;
    }

    async fn order<T>(&self, order: impl FnOnce(oneshot::Sender<T>) -> Order) -> Result<T, Status> {
        let (reply, replied) = oneshot::channel();
        {
            let mut inbox = self.inbox.lock();
            if inbox.is_stopping {
                return Err(stopping());
            }
            inbox.orders.push(order(reply));
        }
        self.has_work.notify_one();
        replied.await.map_err(|_| stopping())
    }

    /// The file at one moment, to be copied.
    pub async fn freeze(&self) -> Result<Arc<Frozen>, Status> {
        self.order(Order::Freeze).await?
    }

    /// Where a copy of another member's archive is written.
    pub fn incoming_path(&self) -> PathBuf {
        self.path.with_extension("incoming")
    }

    /// Replaces the file with the one at [`Self::incoming_path`].
    pub async fn replace(&self) -> Result<(), Status> {
        self.order(Order::Replace).await
    }

    pub async fn skip_gap(&self) -> Result<(), Status> {
        self.order(Order::Skip).await
    }
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Archive({})", self.path.display())
    }
}

struct ObservedSink<S>(Arc<Archive>, S);

impl<S: Sink> Sink for ObservedSink<S> {
    fn commit(&mut self, batch: Batch) -> Result<(), allot_store::Error> {
        let mut own = Batch::new();
        for (key, value) in batch.writes().filter(|(key, _)| is_key(key)) {
            value.into_iter().for_each(|value| own.put(key, value));
        }
        self.1.commit(batch)?;
        own.writes().for_each(|(key, value)| self.0.observe(key, value));
        Ok(())
    }
}
