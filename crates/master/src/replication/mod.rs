//! Replicates the cluster's records across a group of masters with Raft. Only this module uses
//! openraft.
//!
//! A log entry is a batch of the core's writes, as keys and bytes. The records in the store reflect
//! the log up to a checkpoint, so they also serve as the Raft snapshot.

mod archives;
mod bootstrap;
mod catch_up;
mod chunks;
mod content;
mod copies;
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

pub(crate) use self::content::{ContentPeer, Search};
pub(crate) use self::group::{Group, GroupStatus, RaftTerm};
pub(crate) use self::members::MEMBERS;
pub(crate) use self::network::Network;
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

/// The prefix of this member's own Raft keys. All other keys are the cluster's records.
const RAFT_PREFIX: &[u8] = b"raft/";
const NODE_KEY: &[u8] = b"raft/node";
const VOTE_KEY: &[u8] = b"raft/vote";
const PURGED_KEY: &[u8] = b"raft/purged";
const CHECKPOINT_KEY: &[u8] = b"raft/checkpoint";
const LOG_PREFIX: &[u8] = b"raft/log/";

/// Whether the data directory with these entries has been in a group.
pub(crate) fn is_member(entries: &[Entry]) -> bool {
    entries.iter().any(|(key, _)| key.starts_with(RAFT_PREFIX) && key != NODE_KEY)
}

pub(crate) fn without_raft_keys(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.retain(|(key, _)| !key.starts_with(RAFT_PREFIX));
    entries
}

/// The cluster's records in a stopped master's store. For a member of a group this applies its
/// whole log, even the last entries, which may never have been acknowledged.
pub(crate) fn records_of(store: &Store) -> Result<Vec<Entry>, crate::Error> {
    let entries = store.entries()?;
    let own = wire::RaftState::read(&entries).map_err(crate::Error::damaged(store))?;
    let applied = own.checkpoint.applied.map(|id| id.index);
    let mut writes = allot_store::Batch::new();
    let mut assembly = chunks::Reassembly::default();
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

/// The store, as the Raft log and state machine use it. Errors also go to `failures`, because
/// openraft passes on only its own description of them.
#[derive(Clone)]
struct Disk {
    store: std::sync::Arc<Store>,
    archive: Option<std::sync::Arc<crate::archive::Archive>>,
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
