//! The Raft log and the vote: each change is synced to the store, and reads come from memory.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;

use allot_store::Batch;
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::Mutex;
use prost::Message;

use super::chunks::PART_BYTES;
use super::state::State;
use super::wire::{self, RaftState};
use super::{Disk, LogEntry, LogId, PURGED_KEY, StorageResult, Types, VOTE_KEY, Vote};

#[derive(Clone)]
pub struct Log {
    disk: Disk,
    state: State,
    kept: Arc<Mutex<Kept>>,
}

struct Kept {
    vote: Option<Vote>,
    purged: Option<LogId>,
    entries: BTreeMap<u64, LogEntry>,
}

impl Log {
    pub(super) fn new(disk: Disk, state: State, own: RaftState) -> Self {
        let kept = Kept { vote: own.vote, purged: own.purged, entries: own.log };
        Self { disk, state, kept: Arc::new(Mutex::new(kept)) }
    }

    pub fn last(&self) -> Option<LogId> {
        let kept = self.kept.lock();
        kept.entries.last_key_value().map(|(_, entry)| entry.log_id).or(kept.purged)
    }

    /// The value of the latest write to `key` that is not a deletion.
    pub fn last_value(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.kept.lock().entries.values().rev().find_map(|entry| match &entry.payload {
            // Writes count only in an entry from the term in which they were made.
            EntryPayload::Normal(changes) if changes.term == entry.log_id.leader_id.term => {
                changes.writes.iter().find(|write| write.key == key)?.value.clone()
            }
            _ => None,
        })
    }

    fn removal(&self, range: impl RangeBounds<u64>) -> Batch {
        let mut batch = Batch::new();
        self.kept
            .lock()
            .entries
            .range(range)
            .for_each(|(&index, _)| batch.delete(wire::log_key(index)));
        batch
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + std::fmt::Debug + Send>(
        &mut self,
        range: R,
    ) -> StorageResult<Vec<LogEntry>> {
        let kept = self.kept.lock();
        let from = kept.entries.range((range.start_bound().cloned(), std::ops::Bound::Unbounded));
        Ok(from.take_while(|(index, _)| range.contains(*index)).map(|(_, it)| it.clone()).collect())
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> StorageResult<Vec<LogEntry>> {
        let kept = self.kept.lock();
        let mut bytes = 0;
        let entries = kept.entries.range(start..end.max(start)).map(|(_, entry)| entry);
        let fits = |entry: &&LogEntry| {
            let had_room = bytes < PART_BYTES;
            if let EntryPayload::Normal(changes) = &entry.payload {
                bytes += changes.encoded_len();
            }
            had_room
        };
        Ok(entries.take_while(fits).cloned().collect())
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> StorageResult<LogState<Types>> {
        let last_log_id = self.last();
        Ok(LogState { last_purged_log_id: self.kept.lock().purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> StorageResult<()> {
        let mut batch = Batch::new();
        batch.put(VOTE_KEY, wire::write_vote(*vote).encode_to_vec());
        self.disk.commit(batch).await?;
        self.kept.lock().vote = Some(*vote);
        Ok(())
    }

    async fn read_vote(&mut self) -> StorageResult<Option<Vote>> {
        Ok(self.kept.lock().vote)
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> StorageResult<()>
    where
        I: IntoIterator<Item = LogEntry, IntoIter: Send> + Send,
    {
        let entries = Vec::from_iter(entries);
        let mut batch = Batch::new();
        for entry in &entries {
            let bytes = wire::write_entry(entry.clone()).encode_to_vec();
            batch.put(wire::log_key(entry.log_id.index), bytes);
        }
        self.disk.commit(batch).await?;
        self.kept.lock().entries.extend(entries.into_iter().map(|it| (it.log_id.index, it)));
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId) -> StorageResult<()> {
        self.disk.commit(self.removal(from.index..)).await?;
        self.kept.lock().entries.split_off(&from.index);
        Ok(())
    }

    async fn purge(&mut self, up_to: LogId) -> StorageResult<()> {
        self.state.covers(up_to).await;
        let mut batch = self.removal(..=up_to.index);
        batch.put(PURGED_KEY, wire::write_id(up_to).encode_to_vec());
        self.disk.commit(batch).await?;
        let mut kept = self.kept.lock();
        kept.entries = kept.entries.split_off(&(up_to.index + 1));
        kept.purged = Some(up_to);
        Ok(())
    }
}
