//! Encodes the master's records and the cluster's identity as keys and bytes, and decodes them.

use std::path::Path;

use allot_model::records::{Change, Record, RecordKey};
use allot_model::{ClusterId, Epoch, SecretRecord};
use allot_proto::store as stored;
use allot_store::{Batch, Entry, Format};
use prost::Message;

use crate::Error;

/// The format of a master's data directory.
pub const FORMAT: Format = Format { kind: "master", version: 1 };

pub(crate) const TOKEN_PREFIX: &str = "token/";
pub(crate) const CLUSTER_KEY: &[u8] = b"cluster";

pub(crate) struct Recovered {
    pub(crate) cluster: ClusterId,
    /// One above the stored epoch. It must be stored before any client sees it.
    pub(crate) epoch: Epoch,
    pub(crate) records: Vec<Record>,
}

/// Decodes all entries. A damaged record is an error, and is never skipped.
pub(crate) fn recover(entries: Vec<Entry>, dir: &Path) -> Result<Recovered, Error> {
    let damaged = |detail| Error::Damaged { dir: dir.into(), detail };
    let mut identity = None;
    let mut records = Vec::new();
    for (key, value) in entries {
        let read = if key == CLUSTER_KEY {
            decode_identity(&value).map(|found| identity = Some(found))
        } else if crate::archive::is_key(&key) {
            continue;
        } else {
            decode_record(&key, &value).map(|record| records.push(record))
        };
        read.map_err(|why| damaged(format!("record \"{}\": {why}", key.escape_ascii())))?;
    }
    let (cluster, epoch) = match identity {
        Some(identity) => identity,
        None if records.is_empty() => {
            (uuid::Uuid::new_v4().to_string().parse().expect("a UUID is a valid id"), Epoch(1))
        }
        None => return Err(damaged("it holds records, but no cluster id".into())),
    };
    Ok(Recovered { cluster, epoch, records })
}

pub(crate) fn identity(cluster: &ClusterId, epoch: Epoch) -> Batch {
    let mut batch = Batch::new();
    let value = stored::Cluster { id: cluster.to_string(), epoch: epoch.0 };
    batch.put(CLUSTER_KEY, value.encode_to_vec());
    batch
}

pub(crate) fn encode(change: Change, batch: &mut Batch) {
    match change {
        Change::Put(record) => {
            batch.put(key_of(&record.key()), stored::Record::from(record).encode_to_vec());
        }
        Change::Delete(key) => batch.delete(key_of(&key)),
    }
}

fn key_of(key: &RecordKey) -> String {
    match key {
        RecordKey::Agent(id) => format!("agent/{id}"),
        RecordKey::Framework(id) => format!("framework/{id}"),
        RecordKey::Task(id) => ["task/", id.as_str()].concat(),
        RecordKey::Progress(id) => ["progress/", id.as_str()].concat(),
        RecordKey::Note(framework, key) => format!("note/{framework}/{key}"),
        RecordKey::Token(id) => format!("{TOKEN_PREFIX}{id}"),
        RecordKey::Secret(owner, name) => {
            format!("secret/{}", SecretRecord::path(owner.as_ref(), name))
        }
        RecordKey::Volume(id) => format!("volume/{id}"),
        RecordKey::Role(role) => format!("role/{role}"),
        RecordKey::Revocation(agent) => format!("revocation/{agent}"),
        RecordKey::Maintenance(agent) => format!("maintenance/{agent}"),
        RecordKey::RevocationMode => "revocation-mode".into(),
        RecordKey::Restore => "restore".into(),
        // An agent's id holds no slash, so no two pairs share a key.
        RecordKey::Reservation(agent, role) => format!("reservation/{agent}/{role}"),
    }
}

type Unreadable = Box<dyn std::error::Error>;

/// The cluster's id, and the epoch that follows the stored one.
fn decode_identity(value: &[u8]) -> Result<(ClusterId, Epoch), Unreadable> {
    let found = stored::Cluster::decode(value)?;
    Ok((found.id.parse()?, Epoch(found.epoch.checked_add(1).ok_or("the epoch cannot rise")?)))
}

pub(crate) fn decode_record(key: &[u8], value: &[u8]) -> Result<Record, Unreadable> {
    let record = Record::try_from(stored::Record::decode(value)?)?;
    let expected = key_of(&record.key());
    if expected.as_bytes() != key {
        return Err(format!("it describes {expected}").into());
    }
    Ok(record)
}
