//! Which content is still needed: that which one of its owner's tasks names, or whose SHA-256 is
//! spelt out in a note of one of its owner's frameworks.
//!
//! A run and a job keep their encoded task in a note. So they keep its content for exactly as long
//! as they exist, with no second list that could fall out of step.

use std::collections::{BTreeSet, HashMap};

use allot_model::ContentId;
use allot_model::records::Record;
use allot_store::Entry;
use tokio::sync::oneshot;
use tonic::Status;

use super::{ContentKeeper, Key, Owner, on_disk};
use crate::engine_handle::{EngineMessage, stopping};
use crate::storage::decode_record;

/// Moves items from `unseen` to `needed` as it comes across them.
struct Marker {
    unseen: HashMap<(Owner, [u8; 32]), Vec<Key>>,
    needed: BTreeSet<Key>,
}

impl Marker {
    fn new(among: impl IntoIterator<Item = Key>) -> Self {
        let mut unseen = HashMap::<_, Vec<_>>::new();
        for key in among {
            unseen.entry((key.owner.clone(), key.id.sha256)).or_default().push(key);
        }
        Self { unseen, needed: BTreeSet::new() }
    }

    fn mark(&mut self, owner: &Owner, checksums: impl Iterator<Item = [u8; 32]>) {
        for sha256 in checksums {
            self.needed.extend(self.unseen.remove(&(owner.clone(), sha256)).unwrap_or_default());
        }
    }
}

impl ContentKeeper {
    /// Those of these items that are needed. The rest will not be needed again after a crash.
    pub(super) async fn needed(&self, among: Vec<Key>) -> Result<BTreeSet<Key>, Status> {
        if among.is_empty() {
            return Ok(BTreeSet::new());
        }
        let owners = BTreeSet::from_iter(among.iter().map(|key| key.owner.clone()));
        let frameworks = self.engine.read(move |at| Ok(at.core.frameworks_of(&owners))).await?;
        let mut marker = Marker::new(among);
        for (framework, owner) in frameworks {
            let mut after = None;
            loop {
                let id = framework.clone();
                let read =
                    self.engine.read(move |at| Ok(at.core.content_users(&id, after.as_ref())));
                let users = read.await?;
                let owner = owner.clone();
                marker.mark(&owner, users.content.iter().map(|id| id.sha256));
                // The notes may hold megabytes.
                let search = move || {
                    let notes = users.notes.iter();
                    marker.mark(&owner, notes.flat_map(|note| ContentId::mentioned_in(note)));
                    Ok(marker)
                };
                marker = on_disk(search).await?;
                after = users.next;
                if after.is_none() {
                    break;
                }
            }
        }
        // The core may have removed a job, and that may not be stored yet.
        let (reply, stored) = oneshot::channel();
        self.engine.send(EngineMessage::Flush(reply), 0).await?;
        stored.await.map_err(|_| stopping())?;
        Ok(marker.needed)
    }
}

/// Those of these items that a master would need if it started from `entries`.
pub(crate) fn needed_by_records(
    among: impl IntoIterator<Item = Key>,
    entries: &[Entry],
) -> BTreeSet<Key> {
    let mut marker = Marker::new(among);
    if marker.unseen.is_empty() {
        return marker.needed;
    }
    let records = || entries.iter().filter_map(|(key, value)| decode_record(key, value).ok());
    let owners: HashMap<_, _> = records()
        .filter_map(|record| match record {
            Record::Framework(framework) => Some((framework.id, framework.principal)),
            _ => None,
        })
        .collect();
    for record in records() {
        match record {
            Record::Task(it) => marker.mark(&it.principal, it.spec.content().map(|id| id.sha256)),
            Record::Note(framework, _, note) => {
                if let Some(owner) = owners.get(&framework) {
                    marker.mark(owner, ContentId::mentioned_in(&note));
                }
            }
            _ => {}
        }
    }
    marker.needed
}
