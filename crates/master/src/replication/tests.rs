//! The log and the state on a real store.

use std::sync::Arc;

use allot_proto::store::{Changes, Write};
use allot_store::Store;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::{StoreBuilder, Suite, log_id};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use tempfile::TempDir;

use super::chunks::{PART_BYTES, split};
use super::log::Log;
use super::state::State;
use super::wire::{Checkpoint, RaftState, log_key};
use super::{Disk, LogEntry, StorageResult, Types, records_of};

fn open(dir: &TempDir) -> (Arc<Store>, Log, State) {
    let store = Arc::new(Store::open(dir, crate::FORMAT).unwrap());
    let own = RaftState::read(&store.entries().unwrap()).unwrap();
    let disk = Disk {
        store: store.clone(),
        archive: None,
        failures: tokio::sync::mpsc::unbounded_channel().0,
    };
    let state = State::new(disk.clone(), own.checkpoint.clone(), Arc::default());
    (store, Log::new(disk, state.clone(), own), state)
}

struct Fresh;

impl StoreBuilder<Types, Log, State, TempDir> for Fresh {
    async fn build(&self) -> StorageResult<(TempDir, Log, State)> {
        let dir = tempfile::tempdir().unwrap();
        let (_, log, state) = open(&dir);
        Ok((dir, log, state))
    }
}

#[test]
fn openrafts_storage_suite_passes() {
    Suite::test_all(Fresh).unwrap();
}

/// Logged in term 2, by a core that began in `term`.
fn entry(index: u64, term: u64, key: &str, value: Option<&str>) -> LogEntry {
    let writes = vec![Write { key: key.into(), value: value.map(Into::into) }];
    LogEntry {
        log_id: log_id(2, 7, index),
        payload: EntryPayload::Normal(Changes { term, writes, ..Default::default() }),
    }
}

#[tokio::test]
async fn records_are_the_checkpoint_and_the_log_after_it_without_a_deposed_cores_writes() {
    let dir = tempfile::tempdir().unwrap();
    let entries = [
        entry(0, 2, "a", Some("old")),
        entry(1, 2, "b", Some("gone")),
        entry(2, 2, "a", Some("new")),
        entry(3, 2, "b", None),
        entry(4, 1, "a", Some("stale")),
    ];
    let wanted = [(b"a".to_vec(), b"new".to_vec())];
    let (store, mut log, mut state) = open(&dir);
    log.blocking_append(entries.clone()).await.unwrap();
    state.apply(entries[..2].to_vec()).await.unwrap();
    state.build_snapshot().await.unwrap();
    log.purge(entries[0].log_id).await.unwrap();
    assert_eq!(state.apply(entries[2..].to_vec()).await.unwrap(), [true, true, false]);
    assert_eq!(state.records().await.unwrap(), wanted);

    drop((store, log, state));
    let (store, log, mut state) = open(&dir);
    assert_eq!(state.applied_state().await.unwrap().0, Some(entries[1].log_id));
    assert_eq!(log.last(), Some(entries[4].log_id));
    assert_eq!(records_of(&store).unwrap(), wanted);

    let mut hole = allot_store::Batch::new();
    hole.delete(log_key(3));
    store.commit(hole).unwrap();
    assert!(records_of(&store).unwrap_err().to_string().contains("entry 3 of the log is missing"));
}

#[tokio::test]
async fn a_commit_in_parts_counts_all_or_not_at_all_across_a_checkpoint_and_a_restart() {
    let commit = |name: &str| {
        let mut batch = allot_store::Batch::new();
        (0..3).for_each(|number| batch.put(format!("{name}{number}"), vec![0; PART_BYTES]));
        split(batch, 2)
    };
    let (abandoned, whole, barrier) = (commit("a"), commit("b"), split(Default::default(), 2));
    let parts = [&abandoned[..2], &whole[..2], &barrier, &whole[2..]].concat().into_iter().zip(0..);
    let entry = |(part, index)| LogEntry {
        log_id: log_id(2, 7, index),
        payload: EntryPayload::Normal(part),
    };
    let entries: Vec<_> = parts.map(entry).collect();

    let dir = tempfile::tempdir().unwrap();
    let (store, mut log, mut state) = open(&dir);
    log.blocking_append(entries.clone()).await.unwrap();
    state.apply(entries[..5].to_vec()).await.unwrap();
    state.build_snapshot().await.unwrap();
    assert_eq!(state.records().await.unwrap(), []);
    drop((store, log, state));
    let keys = records_of(&open(&dir).0).unwrap().into_iter().map(|it| it.0);
    assert_eq!(Vec::from_iter(keys), [b"b0", b"b1", b"b2"]);
}

#[tokio::test]
async fn the_log_is_not_purged_before_the_snapshot_that_replaces_it_is_stored() {
    let dir = tempfile::tempdir().unwrap();
    let (store, mut log, mut state) = open(&dir);
    let (id, data) = (log_id(2, 7, 9), state.received(vec![(b"a".into(), b"1".into())]));
    let snapshot =
        super::state::snapshot(&Checkpoint { applied: Some(id), ..Default::default() }, data);
    let mut purge = Box::pin(log.purge(id));
    assert!(tokio::time::timeout(std::time::Duration::from_millis(100), &mut purge).await.is_err());
    assert_eq!(store.entries().unwrap(), []);
    state.install_snapshot(&snapshot.meta, snapshot.snapshot).await.unwrap();
    purge.await.unwrap();
    assert_eq!(RaftState::read(&store.entries().unwrap()).unwrap().purged, Some(id));
}
