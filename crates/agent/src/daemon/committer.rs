//! Writes batches to the agent's store on another thread, one at a time, and decides when.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use allot_store::{Batch, Store};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::Error;

/// How long a change that is not urgent waits, so that it can share a sync with others.
const BATCH_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Committer {
    store: Arc<Store>,
    running: Option<JoinHandle<Result<(), allot_store::Error>>>,
    /// When the oldest uncommitted change has waited long enough.
    deadline: Option<Instant>,
}

impl Committer {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, running: None, deadline: None }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Call this while there are changes. Returns whether to commit them now.
    pub fn is_due(&mut self, is_urgent: bool) -> bool {
        let now = Instant::now();
        let deadline = *self.deadline.get_or_insert(now + BATCH_DELAY);
        !self.is_running() && (is_urgent || deadline <= now)
    }

    /// When to call [`is_due`](Self::is_due) again.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| !self.is_running())
    }

    pub fn begin(&mut self, batch: Batch) {
        let store = self.store.clone();
        self.running = Some(tokio::task::spawn_blocking(move || store.commit(batch)));
        self.deadline = None;
    }

    /// Resolves when the running commit is durable, and never if there is none. Safe to cancel.
    pub async fn finished(&mut self) -> Result<(), Error> {
        let Some(running) = &mut self.running else { return pending().await };
        let result = running.await;
        self.running = None;
        Ok(result??)
    }

    /// Closes the store, unless its disk no longer takes writes. sled panics if its last sync
    /// fails, and that panic would hide the real error.
    pub fn close(self, has_failed: bool) {
        let sync = || std::fs::File::open(self.store.path())?.sync_all();
        if has_failed || sync().is_err() {
            std::mem::forget(self.store);
        }
    }
}
