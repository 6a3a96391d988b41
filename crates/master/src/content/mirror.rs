//! Makes each member's content like the leader's, so that new and lagging members catch up.
//!
//! What only a member has is copied to the leader if it is needed, and otherwise removed. Members
//! never decide that by themselves, because only the leader has a core.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tonic::Status;
use tracing::warn;

use super::{ContentKeeper, Key};
use crate::replication::{ContentPeer, Group};

const POLL: Duration = Duration::from_secs(2);
/// A difference that one round has not ended, such as a lease, is looked at again after this long.
const RETRY_AFTER: Duration = Duration::from_secs(30);

impl ContentKeeper {
    pub(super) async fn mirror_while_leading(self, group: Arc<Group>) {
        // By address: both fingerprints before the last round, and when that was.
        let mut tried = HashMap::<String, ([u64; 2], Instant)>::new();
        while !self.engine.is_stopping() {
            tokio::time::sleep(POLL).await;
            tried.retain(|_, (_, at)| at.elapsed() < RETRY_AFTER);
            for (peer, theirs) in group.content_fingerprints().await {
                let both = [self.store.fingerprint(), theirs];
                if both[0] == theirs || tried.get(&peer.address).is_some_and(|it| it.0 == both) {
                    continue;
                }
                if let Err(why) = self.mirror(&peer).await
                    && !self.engine.is_stopping()
                {
                    warn!("the content of {} is behind: {}", peer.address, why.message());
                }
                tried.insert(peer.address, (both, Instant::now()));
            }
        }
    }

    async fn mirror(&self, peer: &ContentPeer) -> Result<(), Status> {
        let theirs = peer.list(Vec::new()).await?;
        peer.remove(self.copy_needed(peer, &theirs).await?).await?;
        let own = self.store.list().into_keys();
        let mut lacking = Vec::from_iter(own.filter(|key| !theirs.contains(key)));
        // One that does not fit the member's disk then holds up no smaller one.
        lacking.sort_by_key(|key| key.id.size);
        for key in lacking {
            peer.hold(&key).await?;
        }
        Ok(())
    }

    /// Copies what is needed of `theirs` and missing here. Returns the rest of what is missing.
    pub(super) async fn copy_needed(
        &self,
        peer: &ContentPeer,
        theirs: &BTreeSet<Key>,
    ) -> Result<Vec<Key>, Status> {
        let mut lacking = Vec::from_iter(theirs.iter().filter(|key| !self.store.has(key)).cloned());
        let needed = self.needed(lacking.clone()).await?;
        lacking.retain(|key| !needed.contains(key));
        for key in needed {
            peer.copy(key).await?;
        }
        Ok(lacking)
    }

    /// Fails while the member at this address holds needed content that too few others have.
    pub async fn check_removal(&self, address: &str) -> Result<(), Status> {
        let Some(group) = &self.group else { return Ok(()) };
        let own = BTreeSet::from_iter(self.store.list().into_keys());
        let mut peers = group.content_peers();
        let staying = peers.len();
        let (leaving, mut lists) = match peers.iter().position(|it| it.address == address) {
            Some(at) => (peers.remove(at).list(Vec::new()).await.unwrap_or_default(), vec![own]),
            None if group.address().as_deref() == Some(address) => (own, Vec::new()),
            None => return Ok(()),
        };
        let needed = self.needed(leaving.into_iter().collect()).await?;
        if needed.is_empty() {
            return Ok(());
        }
        for peer in peers {
            lists.extend(peer.list(Vec::new()).await);
        }
        let copies = lists.len().min(staying / 2 + 1);
        if needed.iter().all(|key| lists.iter().filter(|it| it.contains(key)).count() >= copies) {
            return Ok(());
        }
        Err(Status::unavailable(format!(
            "{address} holds files of tasks or jobs that the other masters are still copying; try \
             again in a minute, and if this lasts, see the leader's log"
        )))
    }
}
