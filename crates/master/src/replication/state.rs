//! The replicated records: those in the store, under the writes applied since its checkpoint.
//!
//! Applying costs no disk, since the log is durable already, and a record that comes and goes
//! between two checkpoints never reaches the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use allot_proto::store as stored;
use allot_store::{Batch, Entry, Store};
use openraft::storage::RaftStateMachine;
use openraft::{BasicNode, EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta};
use prost::Message;
use tokio::sync::Mutex;

use super::wire::Checkpoint;
use super::{CHECKPOINT_KEY, Disk, LogEntry, LogId, StorageResult, StoredMembership, Types};
use crate::access::Keyring;

#[derive(Clone)]
pub struct State(Arc<Shared>);

struct Shared {
    disk: Disk,
    /// Kept in step with what is applied.
    keyring: Arc<Keyring>,
    /// Held while the store's records change or are read. Taken before `recent`.
    stored: Mutex<Checkpoint>,
    recent: Mutex<Recent>,
    recent_bytes: AtomicUsize,
}

struct Recent {
    up_to: Checkpoint,
    writes: Batch,
}

/// The leader's is read only when a follower needs it.
pub enum SnapshotData {
    Stored(State),
    Received(Vec<Entry>),
}

/// `None` if the entry is void, because its core had lost the lead by then.
fn valid_writes(entry: &LogEntry) -> Option<&[stored::Write]> {
    let EntryPayload::Normal(changes) = &entry.payload else { return Some(&[]) };
    (changes.term == entry.log_id.leader_id.term).then_some(&changes.writes)
}

/// False if the entry is void.
pub(super) fn add_writes(entry: LogEntry, batch: &mut Batch) -> bool {
    let is_valid = valid_writes(&entry).is_some();
    let EntryPayload::Normal(changes) = entry.payload else { return is_valid };
    for write in changes.writes.into_iter().filter(|_| is_valid) {
        match write.value {
            Some(value) => batch.put(write.key, value),
            None => batch.delete(write.key),
        }
    }
    is_valid
}

pub(super) fn overlaid(mut records: Vec<Entry>, writes: &Batch) -> Vec<Entry> {
    let writes: BTreeMap<_, _> = writes.writes().collect();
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

fn read(store: &Store) -> Result<Vec<Entry>, allot_store::Error> {
    store.entries().map(super::without_own)
}

impl State {
    pub(super) fn new(disk: Disk, checkpoint: Checkpoint, keyring: Arc<Keyring>) -> Self {
        let recent = Mutex::new(Recent { up_to: checkpoint.clone(), writes: Batch::new() });
        Self(Arc::new(Shared {
            disk,
            keyring,
            stored: checkpoint.into(),
            recent,
            recent_bytes: 0.into(),
        }))
    }

    /// What the next checkpoint would write.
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
        let (checkpoint, mut batch) = (recent.up_to.clone(), std::mem::take(&mut recent.writes));
        self.0.recent_bytes.store(0, Ordering::Relaxed);
        drop(recent);
        put_checkpoint(&checkpoint, &mut batch);
        self.0.disk.commit(batch).await?;
        *stored = checkpoint;
        Ok(snapshot(&stored, SnapshotData::Stored(self.clone())))
    }
}

impl RaftStateMachine<Types> for State {
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> StorageResult<(Option<LogId>, StoredMembership)> {
        let Checkpoint { applied, membership } = self.0.recent.lock().await.up_to.clone();
        Ok((applied, membership))
    }

    async fn apply<I>(&mut self, entries: I) -> StorageResult<Vec<bool>>
    where
        I: IntoIterator<Item = LogEntry, IntoIter: Send> + Send,
    {
        let Recent { up_to, writes } = &mut *self.0.recent.lock().await;
        let apply = |entry: LogEntry| {
            up_to.applied = Some(entry.log_id);
            if let EntryPayload::Membership(membership) = &entry.payload {
                up_to.membership = StoredMembership::new(up_to.applied, membership.clone());
            }
            let own = valid_writes(&entry).unwrap_or_default();
            own.iter().for_each(|it| self.0.keyring.observe(&it.key, it.value.as_deref()));
            add_writes(entry, writes)
        };
        let answers = entries.into_iter().map(apply).collect();
        self.0.recent_bytes.store(writes.bytes(), Ordering::Relaxed);
        Ok(answers)
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> StorageResult<Box<SnapshotData>> {
        Ok(Box::new(SnapshotData::Received(Vec::new())))
    }

    /// One batch, so that a crash leaves either the old records or the new.
    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta<u64, BasicNode>,
        data: Box<SnapshotData>,
    ) -> StorageResult<()> {
        let records = match *data {
            SnapshotData::Received(records) => records,
            SnapshotData::Stored(other) => other.latest_snapshot().await?.1,
        };
        let mut stored = self.0.stored.lock().await;
        self.0.keyring.reset(&records);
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
        *self.0.recent.lock().await = Recent { up_to: checkpoint.clone(), writes: Batch::new() };
        self.0.recent_bytes.store(0, Ordering::Relaxed);
        *stored = checkpoint;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> StorageResult<Option<Snapshot<Types>>> {
        let stored = self.0.stored.lock().await;
        Ok(stored.applied.map(|_| snapshot(&stored, SnapshotData::Stored(self.clone()))))
    }
}
