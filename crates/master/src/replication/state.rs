//! The Raft state machine: the records in the store, overlaid with the writes since the last
//! checkpoint.
//!
//! Applying an entry does not touch the disk, because the log is already durable. A record that is
//! created and deleted between two checkpoints never reaches the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use allot_proto::store as stored;
use allot_store::{Batch, Entry, Store};
use openraft::storage::RaftStateMachine;
use openraft::{BasicNode, EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta};
use prost::Message;
use tokio::sync::{Mutex, watch};

use super::chunks::{Reassembly, add_writes};
use super::wire::Checkpoint;
use super::{CHECKPOINT_KEY, Disk, LogEntry, LogId, StorageResult, StoredMembership, Types};
use crate::access::TokenCache;

#[derive(Clone)]
pub struct State(Arc<Shared>);

struct Shared {
    disk: Disk,
    /// Updated as entries are applied.
    token_cache: Arc<TokenCache>,
    /// Locked while the store's records are read or changed. Lock it before `recent`.
    stored: Mutex<Checkpoint>,
    recent: Mutex<Recent>,
    recent_bytes: AtomicUsize,
    /// The checkpoint's last entry, and how many received snapshots are waiting to be stored.
    progress: watch::Sender<(Option<LogId>, usize)>,
}

struct Recent {
    applied: Checkpoint,
    /// The point in the log that `writes` reflect. It is never between the parts of one commit.
    whole: Checkpoint,
    writes: Batch,
    assembly: Reassembly,
}

impl Recent {
    fn at(checkpoint: &Checkpoint) -> Self {
        let applied = checkpoint.clone();
        let whole = checkpoint.clone();
        Self { applied, whole, writes: Batch::new(), assembly: Reassembly::default() }
    }
}

/// Counts a received snapshot as waiting to be stored, until it is dropped.
pub struct Arriving(State);

impl Drop for Arriving {
    fn drop(&mut self) {
        self.0.0.progress.send_modify(|it| it.1 -= 1);
    }
}

/// A snapshot. The leader reads its records only when a follower needs them.
pub enum SnapshotData {
    Stored(State),
    Received(Vec<Entry>, Arriving),
}

pub(super) fn overlaid(mut records: Vec<Entry>, writes: &Batch) -> Vec<Entry> {
    let writes = BTreeMap::from_iter(writes.last_writes());
    records.retain(|(key, _)| !writes.contains_key(&**key));
    records.extend(writes.into_iter().filter_map(|(key, it)| Some((key.into(), it?.into()))));
    records.sort_by(|left, right| left.0.cmp(&right.0));
    records
}

pub(super) fn put_checkpoint(checkpoint: &Checkpoint, batch: &mut Batch) {
    batch.put(CHECKPOINT_KEY, stored::Checkpoint::from(checkpoint).encode_to_vec());
}

pub(super) fn snapshot(checkpoint: &Checkpoint, data: SnapshotData) -> Snapshot<Types> {
    let meta = SnapshotMeta {
        last_log_id: checkpoint.applied,
        last_membership: checkpoint.membership.clone(),
        snapshot_id: checkpoint.applied.map(|id| id.to_string()).unwrap_or_default(),
    };
    Snapshot { meta, snapshot: Box::new(data) }
}

/// The cluster's records. The caller must have locked `stored`, so that they match the checkpoint.
fn read(store: &Store) -> Result<Vec<Entry>, allot_store::Error> {
    store.entries_where(|key| !key.starts_with(super::RAFT_PREFIX))
}

impl State {
    pub(super) fn new(disk: Disk, checkpoint: Checkpoint, token_cache: Arc<TokenCache>) -> Self {
        let recent = Recent::at(&checkpoint).into();
        let progress = watch::Sender::new((checkpoint.applied, 0));
        Self(Arc::new(Shared {
            disk,
            token_cache,
            stored: checkpoint.into(),
            recent,
            recent_bytes: 0.into(),
            progress,
        }))
    }

    pub fn received(&self, records: Vec<Entry>) -> SnapshotData {
        self.0.progress.send_modify(|it| it.1 += 1);
        SnapshotData::Received(records, Arriving(self.clone()))
    }

    /// Waits until the snapshot that replaces the log up to `id` is stored. openraft purges the log
    /// as soon as it has asked for the install, and a crash in between would lose both.
    pub async fn covers(&self, id: LogId) {
        let mut progress = self.0.progress.subscribe();
        let _ = progress.wait_for(|&(stored, arriving)| stored >= Some(id) || arriving == 0).await;
    }

    /// The size of what the next checkpoint would write.
    pub fn recent_bytes(&self) -> usize {
        self.0.recent_bytes.load(Ordering::Relaxed)
    }

    /// All records, with everything that has been applied.
    pub async fn records(&self) -> StorageResult<Vec<Entry>> {
        let _unchanging = self.0.stored.lock().await;
        let writes = self.0.recent.lock().await.writes.clone();
        self.0.disk.run(move |store| Ok(overlaid(read(store)?, &writes))).await
    }

    pub async fn latest_snapshot(&self) -> StorageResult<(Checkpoint, Vec<Entry>)> {
        let checkpoint = self.0.stored.lock().await;
        Ok((checkpoint.clone(), self.0.disk.run(read).await?))
    }
}

impl RaftSnapshotBuilder<Types> for State {
    async fn build_snapshot(&mut self) -> StorageResult<Snapshot<Types>> {
        let mut stored = self.0.stored.lock().await;
        let mut recent = self.0.recent.lock().await;
        let checkpoint = recent.whole.clone();
        let mut batch = std::mem::take(&mut recent.writes);
        self.0.recent_bytes.store(0, Ordering::Relaxed);
        drop(recent);
        put_checkpoint(&checkpoint, &mut batch);
        self.0.disk.commit(batch).await?;
        self.0.progress.send_modify(|it| it.0 = checkpoint.applied);
        *stored = checkpoint;
        Ok(snapshot(&stored, SnapshotData::Stored(self.clone())))
    }
}

impl RaftStateMachine<Types> for State {
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> StorageResult<(Option<LogId>, StoredMembership)> {
        let Checkpoint { applied, membership } = self.0.recent.lock().await.applied.clone();
        Ok((applied, membership))
    }

    async fn apply<I>(&mut self, entries: I) -> StorageResult<Vec<bool>>
    where
        I: IntoIterator<Item = LogEntry, IntoIter: Send> + Send,
    {
        let Recent { applied, whole, writes, assembly } = &mut *self.0.recent.lock().await;
        let apply = |entry: LogEntry| {
            applied.applied = Some(entry.log_id);
            if let EntryPayload::Membership(membership) = &entry.payload {
                applied.membership = StoredMembership::new(applied.applied, membership.clone());
            }
            let taken = assembly.take(entry);
            for stored::Write { key, value } in taken.iter().flatten() {
                self.0.token_cache.observe(key, value.as_deref());
                self.0.disk.archive.iter().for_each(|it| it.observe(key, value.as_deref()));
            }
            if assembly.is_empty() {
                whole.clone_from(applied);
            }
            taken.map(|it| add_writes(it, writes)).is_some()
        };
        let answers = entries.into_iter().map(apply).collect();
        self.0.recent_bytes.store(writes.bytes(), Ordering::Relaxed);
        Ok(answers)
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> StorageResult<Box<SnapshotData>> {
        Ok(Box::new(self.received(Vec::new())))
    }

    /// Uses one batch, so that a crash leaves either the old records or the new.
    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta<u64, BasicNode>,
        data: Box<SnapshotData>,
    ) -> StorageResult<()> {
        let (records, _arriving) = match *data {
            SnapshotData::Received(records, arriving) => (records, Some(arriving)),
            SnapshotData::Stored(other) => (other.latest_snapshot().await?.1, None),
        };
        let mut stored = self.0.stored.lock().await;
        self.0.token_cache.reset(&records);
        self.0.disk.archive.iter().for_each(|it| it.observe_all(&records));
        let checkpoint =
            Checkpoint { applied: meta.last_log_id, membership: meta.last_membership.clone() };
        let mut batch = Batch::new();
        put_checkpoint(&checkpoint, &mut batch);
        let replace = move |store: &Store| {
            let mut old = BTreeMap::from_iter(read(store)?);
            for (key, value) in records {
                if old.remove(&key).as_ref() != Some(&value) {
                    batch.put(key, value);
                }
            }
            old.into_keys().for_each(|key| batch.delete(key));
            store.commit(batch)
        };
        self.0.disk.run(replace).await?;
        *self.0.recent.lock().await = Recent::at(&checkpoint);
        self.0.recent_bytes.store(0, Ordering::Relaxed);
        self.0.progress.send_modify(|it| it.0 = checkpoint.applied);
        *stored = checkpoint;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> StorageResult<Option<Snapshot<Types>>> {
        let stored = self.0.stored.lock().await;
        Ok(stored.applied.map(|_| snapshot(&stored, SnapshotData::Stored(self.clone()))))
    }
}
