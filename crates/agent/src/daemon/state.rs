//! The agent's store: its identity, its credential, a record for each task, and the principal that
//! each Unix user has run tasks for.
//!
//! `proto/allot/agent/store.proto` defines the values.

use std::path::Path;

use allot_model::{AgentId, ClusterId, Epoch, Invalid, TaskId};
use allot_proto::Token;
use allot_store::{Batch, Format, Store};
use prost::Message;

use crate::Error;
use crate::daemon::launch::user_principals::{self, UserPrincipals};
use crate::formats::{DirLocation, StoredIdentity};
use crate::tasks::TaskRecord;

const FORMAT: Format = Format { kind: "agent", version: 1 };
const IDENTITY: &str = "identity";
pub(super) const LOCATION: &str = "place";
const CREDENTIAL: &str = "credential";
const TASK_PREFIX: &str = "task/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub agent: AgentId,
    /// The secret from which the id is derived.
    pub key: Vec<u8>,
    /// The cluster that the agent has joined, and the highest epoch that it has seen there.
    pub membership: Option<(ClusterId, Epoch)>,
    /// The addresses of that cluster's masters, as last heard.
    pub masters: Vec<String>,
}

impl Identity {
    /// A new identity that belongs to no cluster yet.
    pub fn generate() -> Result<Self, Invalid> {
        let key = allot_proto::new_agent_key();
        Ok(Self {
            agent: allot_proto::agent_id_of(&key).parse()?,
            key,
            membership: None,
            masters: Vec::new(),
        })
    }

    /// Accepts or rejects a master. Returns whether the identity has changed and must be stored.
    pub fn join(&mut self, cluster: ClusterId, epoch: Epoch) -> Result<bool, String> {
        match &self.membership {
            Some((own, _)) if *own != cluster => Err(format!(
                "it leads cluster {cluster}, and this agent belongs to cluster {own}; correct \
                 --master, or move the agent by giving it an empty --data-dir"
            )),
            Some((_, seen)) if *seen > epoch => Err(format!(
                "its epoch {epoch} is older than epoch {seen}, which this agent has seen: it has \
                 been deposed, or runs on an old copy of its data"
            )),
            Some((_, seen)) if *seen == epoch => Ok(false),
            _ => {
                self.membership = Some((cluster, epoch));
                Ok(true)
            }
        }
    }
}

pub(crate) struct State {
    pub store: Store,
    pub identity: Identity,
    /// Where the directory was when it was last used.
    pub location: DirLocation,
    pub tasks: Vec<(TaskId, TaskRecord)>,
    /// The principal that each Unix user has run tasks for. Without containment, the agent can keep
    /// a user for that one principal, so that no other can read the files that its tasks left.
    pub user_principals: UserPrincipals,
}

impl State {
    /// Reads every record. A new directory is given a new identity.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let store = Store::open(dir, FORMAT)?;
        let mut identity = None;
        let mut tasks = Vec::new();
        let mut location = DirLocation::of(dir)?;
        let mut users = UserPrincipals::default();
        for (key, value) in store.entries()? {
            let key = String::from_utf8_lossy(&key);
            let read = match key.strip_prefix(TASK_PREFIX) {
                Some(id) => read_task(id, &value).map(|task| tasks.push(task)),
                None if key == IDENTITY => read_identity(&value).map(|read| identity = Some(read)),
                None if key == LOCATION => decode(&value).map(|read| location = read),
                None => key.strip_prefix(user_principals::KEY_PREFIX).map_or(Ok(()), |user| {
                    users.known.insert(user.into(), String::from_utf8_lossy(&value).parse()?);
                    Ok(())
                }),
            };
            read.map_err(|why| allot_store::Error::Damaged {
                path: dir.into(),
                detail: format!("record {key:?}: {why}"),
            })?;
        }
        let identity = match identity {
            Some(identity) => identity,
            None => {
                let identity = Identity::generate()?;
                let mut batch = Batch::new();
                put_identity(&mut batch, &identity);
                batch.put(LOCATION, location.encode_to_vec());
                store.commit(batch)?;
                identity
            }
        };
        Ok(Self { store, identity, location, tasks, user_principals: users })
    }
}

pub(crate) fn put_identity(batch: &mut Batch, identity: &Identity) {
    let (cluster, epoch) = identity.membership.clone().unzip();
    let stored = StoredIdentity {
        agent_id: identity.agent.to_string(),
        cluster_id: cluster.map(|cluster| cluster.to_string()),
        epoch: epoch.unwrap_or_default().0,
        masters: identity.masters.clone(),
        key: identity.key.clone(),
    };
    batch.put(IDENTITY, stored.encode_to_vec());
}

/// The credential that the agent got for its join token. If it is unreadable, the agent asks again.
pub(crate) fn credential(store: &Store) -> Result<Option<Token>, Error> {
    let entry = store.entries_where(|key| key == CREDENTIAL.as_bytes())?.pop();
    Ok(entry.and_then(|(_, text)| String::from_utf8_lossy(&text).parse().ok()))
}

pub(crate) fn put_credential(credential: &Token) -> Batch {
    let mut batch = Batch::new();
    batch.put(CREDENTIAL, credential.reveal());
    batch
}

/// `None` removes the task.
pub(crate) fn put_task(batch: &mut Batch, id: &TaskId, record: Option<TaskRecord>) {
    let key = format!("{TASK_PREFIX}{id}");
    match record {
        Some(record) => batch.put(key, record.encode()),
        None => batch.delete(key),
    }
}

fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Invalid> {
    M::decode(bytes).map_err(|error| Invalid::new(error.to_string()))
}

fn read_identity(bytes: &[u8]) -> Result<Identity, Invalid> {
    let stored: StoredIdentity = decode(bytes)?;
    let cluster = stored.cluster_id.map(|id| id.parse()).transpose()?;
    Ok(Identity {
        agent: stored.agent_id.parse()?,
        membership: cluster.zip(Some(Epoch(stored.epoch))),
        masters: stored.masters,
        key: stored.key,
    })
}

fn read_task(id: &str, bytes: &[u8]) -> Result<(TaskId, TaskRecord), Invalid> {
    Ok((id.parse()?, TaskRecord::decode(bytes)?))
}

#[cfg(test)]
mod tests {
    use allot_model::{TaskState, TaskStatus, Time};

    use super::*;

    #[test]
    fn another_cluster_and_an_older_epoch_are_refused() {
        let mut identity = Identity::generate().unwrap();
        let mut join = |cluster: &str, epoch| identity.join(cluster.parse().unwrap(), Epoch(epoch));
        assert_eq!([join("c", 2), join("c", 2), join("c", 3)], [Ok(true), Ok(false), Ok(true)]);
        assert!(join("c", 2).unwrap_err().contains("older than epoch 3"));
        assert!(join("other", 9).unwrap_err().contains("belongs to cluster c"));
        assert_eq!(join("c", 3), Ok(false));
    }

    #[test]
    fn identity_membership_and_updates_are_there_after_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let State { store, mut identity, .. } = State::open(dir.path()).unwrap();
        identity.membership = Some(("c".parse().unwrap(), Epoch(7)));
        let id: TaskId = "t".parse().unwrap();
        let record = TaskRecord {
            resources: "cpus:1;ports:[80]".parse().unwrap(),
            started: true,
            assignment: [1, 2].into(),
            unacknowledged: vec![TaskStatus::new(
                id.clone(),
                1,
                TaskState::Running,
                Time::default(),
            )],
            ..TaskRecord::default()
        };
        let mut batch = Batch::new();
        put_identity(&mut batch, &identity);
        put_task(&mut batch, &id, Some(record.clone()));
        store.commit(batch).unwrap();
        drop(store);

        let state = State::open(dir.path()).unwrap();
        assert_eq!((state.identity, state.tasks), (identity, vec![(id, record)]));
    }
}
