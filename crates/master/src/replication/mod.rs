//! A group of masters that keep the same records, by Raft. Only this module knows openraft.
//!
//! The log's entries are the core's group commits, as keys and bytes. The records in the store
//! stand for the log up to a checkpoint, and so are also the snapshot.

mod bootstrap;
mod catch_up;
mod chunks;
mod election;
mod group;
mod log;
mod members;
mod network;
mod service;
mod state;
#[cfg(test)]
mod tests;
mod wire;

use allot_proto::store::Changes;
use allot_store::{Entry, Store};
use openraft::BasicNode;

pub(crate) use self::group::{Group, GroupStatus, RaftTerm};
pub(crate) use self::members::MEMBERS;
pub(crate) use self::service::service;
use self::state::SnapshotData;

openraft::declare_raft_types!(
    pub(crate) Types: D = Changes, R = bool, NodeId = u64, Node = BasicNode,
    SnapshotData = SnapshotData
);

type Raft = openraft::Raft<Types>;
type LogEntry = openraft::Entry<Types>;
type LogId = openraft::LogId<u64>;
type Vote = openraft::Vote<u64>;
type Membership = openraft::Membership<u64, BasicNode>;
type StoredMembership = openraft::StoredMembership<u64, BasicNode>;
type StorageResult<T> = Result<T, openraft::StorageError<u64>>;

/// The keys that are one member's own. All others are the cluster's.
const RAFT_PREFIX: &[u8] = b"raft/";
const NODE_KEY: &[u8] = b"raft/node";
const VOTE_KEY: &[u8] = b"raft/vote";
const PURGED_KEY: &[u8] = b"raft/purged";
const CHECKPOINT_KEY: &[u8] = b"raft/checkpoint";
const LOG_PREFIX: &[u8] = b"raft/log/";

/// Whether the directory that holds these has been in a group.
pub(crate) fn is_member(entries: &[Entry]) -> bool {
    entries.iter().any(|(key, _)| key.starts_with(RAFT_PREFIX) && key != NODE_KEY)
}

pub(crate) fn without_raft_keys(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.retain(|(key, _)| !key.starts_with(RAFT_PREFIX));
    entries
}

/// The cluster's records in a stopped master's store. A member's include all of its log, whose
/// last entries may never have been acknowledged.
pub(crate) fn records_of(store: &Store) -> Result<Vec<Entry>, crate::Error> {
    let entries = store.entries()?;
    let own = wire::RaftState::read(&entries).map_err(crate::Error::damaged(store))?;
    let applied = own.checkpoint.applied.map(|id| id.index);
    let (mut writes, mut assembly) = (allot_store::Batch::new(), chunks::Reassembly::default());
    for entry in own.log.into_values().filter(|it| Some(it.log_id.index) > applied) {
        chunks::add_writes(assembly.take(entry).unwrap_or_default(), &mut writes);
    }
    Ok(state::overlaid(without_raft_keys(entries), &writes))
}

/// Runs a call to the store off the runtime's threads.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(call).await {
        Ok(answer) => answer,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and takes this task with it.
        Err(_) => std::future::pending().await,
    }
}

/// The store as the log and the state use it. It keeps the first error for the operator, since
/// openraft passes on only its own account of it.
#[derive(Clone)]
struct Disk {
    store: std::sync::Arc<Store>,
    failures: tokio::sync::mpsc::UnboundedSender<crate::Error>,
}

impl Disk {
    async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Store) -> Result<T, allot_store::Error> + Send + 'static,
    ) -> StorageResult<T> {
        let store = self.store.clone();
        blocking(move || call(&store)).await.map_err(|error| {
            let account = openraft::StorageIOError::write(&error).into();
            let _ = self.failures.send(crate::Error::WriteFailed(error));
            account
        })
    }

    async fn commit(&self, batch: allot_store::Batch) -> StorageResult<()> {
        self.run(|store| store.commit(batch)).await
    }
}
