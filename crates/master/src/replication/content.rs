//! The calls with which the leader finds, spreads and removes content among the members.
//!
//! They have connections of their own, so that no append waits behind a file.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allot_proto::store::replication_client::ReplicationClient;
use allot_proto::store::{
    Addressee, ContentKey, ContentKeys, CopyContentRequest, HoldContentRequest,
};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::copies::{self, PART_TIMEOUT};
use super::network::cause;
use super::{Group, Network};
use crate::FORMAT;
use crate::content::{ContentStore, Key, on_disk};

const LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// The member may have to copy a gibibyte.
const HOLD_TIMEOUT: Duration = Duration::from_secs(600);
pub(super) const KEYS_PER_MESSAGE: usize = 5000;

/// How many members must lack an item before it counts as missing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    /// Enough to find all that was acknowledged, unless a member has lost its disk since.
    Majority,
    /// All that answer.
    All,
}

/// Another member, as a holder of content.
#[derive(Clone)]
pub(crate) struct ContentPeer {
    pub address: String,
    node: u64,
    own_address: String,
    network: Network,
    store: Arc<ContentStore>,
}

pub(super) fn write_key(key: &Key) -> ContentKey {
    ContentKey { owner: key.owner_name().into(), content: Some(key.id.into()) }
}

pub(super) fn read_key(key: Option<ContentKey>) -> Result<Key, Status> {
    let key = key.and_then(|it| Key::named(&it.owner, it.content?.try_into().ok()?));
    key.ok_or_else(|| Status::invalid_argument("the name of the content is malformed"))
}

pub(super) fn write_keys(keys: &[Key]) -> ContentKeys {
    ContentKeys { keys: keys.iter().map(write_key).collect() }
}

pub(super) fn read_keys(keys: ContentKeys) -> Result<Vec<Key>, Status> {
    keys.keys.into_iter().map(Some).map(read_key).collect()
}

impl ContentPeer {
    /// The caller's own client must not take this for a fault of its connection, or of its request.
    fn failed(&self, status: Status) -> Status {
        let why = match status.code() {
            Code::Unimplemented => "its release of Allot stores no content; upgrade it".into(),
            _ => cause(&status),
        };
        Status::unavailable(format!("{}: {why}", self.address))
    }

    /// Those of these items that it has, or with none named, all that it has.
    pub async fn list(&self, among: Vec<Key>) -> Result<BTreeSet<Key>, Status> {
        let request = write_keys(&among);
        let list = async |mut client: ReplicationClient<_>| client.list_content(request).await;
        let mut pages = match self.network.call(&self.address, LIST_TIMEOUT, list).await {
            Err(status) if status.code() == Code::Unimplemented => return Ok(BTreeSet::new()),
            pages => pages.map_err(|it| self.failed(it))?,
        };
        let mut keys = BTreeSet::new();
        loop {
            let silence = |_| Err(Status::deadline_exceeded("it has fallen silent"));
            match timeout(LIST_TIMEOUT, pages.message()).await.unwrap_or_else(silence) {
                Ok(Some(page)) => keys.extend(read_keys(page)?),
                Ok(None) => return Ok(keys),
                Err(status) => return Err(self.failed(status)),
            }
        }
    }

    /// Returns once it has the item on disk, and leased. It copies the item from this master.
    pub async fn hold(&self, key: &Key) -> Result<(), Status> {
        let request = HoldContentRequest {
            to: Some(Addressee { node: self.node, format: FORMAT.version }),
            key: Some(write_key(key)),
            from: self.own_address.clone(),
        };
        let hold = async |mut client: ReplicationClient<_>| client.hold_content(request).await;
        let answer = self.network.call(&self.address, HOLD_TIMEOUT, hold).await;
        answer.map(drop).map_err(|it| self.failed(it))
    }

    /// It keeps those that are leased.
    pub async fn remove(&self, keys: Vec<Key>) -> Result<(), Status> {
        for some in keys.chunks(KEYS_PER_MESSAGE) {
            let request = write_keys(some);
            let remove =
                async |mut client: ReplicationClient<_>| client.remove_content(request).await;
            let answer = self.network.call(&self.address, HOLD_TIMEOUT, remove).await;
            answer.map_err(|it| self.failed(it))?;
        }
        Ok(())
    }

    /// Copies the item to this master. It goes on if its caller is cancelled.
    pub async fn copy(&self, key: Key) -> Result<(), Status> {
        let copied = tokio::spawn(self.clone().copy_once(key)).await;
        copied.unwrap_or_else(|why| Err(Status::internal(why.to_string())))
    }

    async fn copy_once(self, key: Key) -> Result<(), Status> {
        let _turn = self.store.turn_to_copy(&key).lock_owned().await;
        if self.store.has(&key) {
            return Ok(());
        }
        let request = CopyContentRequest { key: Some(write_key(&key)) };
        let store = self.store.clone();
        let draft = on_disk(move || store.begin(key)).await?;
        let copy = async |mut client: ReplicationClient<_>| client.copy_content(request).await;
        let parts = self.network.call(&self.address, PART_TIMEOUT, copy).await;
        let parts = parts.map_err(|it| self.failed(it))?;
        let draft = copies::receive(parts, draft).await.map_err(|it| self.failed(it))?;
        on_disk(move || draft.finish()).await.map_err(|it| self.failed(it))
    }
}

impl Group {
    pub(super) fn content_peer(&self, node: u64, address: String) -> ContentPeer {
        ContentPeer {
            address,
            node,
            own_address: self.address().unwrap_or_default(),
            network: self.content_network.clone(),
            store: self.content.clone(),
        }
    }

    /// All members but this one.
    pub fn content_peers(&self) -> Vec<ContentPeer> {
        let membership = self.membership();
        let others = membership.nodes().filter(|(node, _)| **node != self.node);
        others.map(|(&node, at)| self.content_peer(node, at.addr.clone())).collect()
    }

    /// The members that answer and store content, each with the fingerprint of what it has.
    pub async fn content_fingerprints(&self) -> Vec<(ContentPeer, u64)> {
        let greetings = self.greet_members(&self.membership()).await;
        let with_fingerprint = |peer: ContentPeer| {
            let (_, greeting) = greetings.iter().find(|(node, _)| *node == peer.node)?;
            let greeting = greeting.as_ref().ok().filter(|it| it.node == peer.node)?;
            Some((peer, greeting.content_fingerprint?))
        };
        self.content_peers().into_iter().filter_map(with_fingerprint).collect()
    }

    /// While the members change, it takes a majority of the old voters and one of the new.
    fn is_majority(&self, nodes: &BTreeSet<u64>) -> bool {
        let membership = self.membership();
        let mut sets = membership.get_joint_config().iter();
        sets.all(|voters| 2 * voters.intersection(nodes).count() > voters.len())
    }

    /// Returns once a majority, with this master, has the item on disk and leased.
    pub async fn replicate_content(&self, key: &Key) -> Result<(), Status> {
        let hold = |peer: ContentPeer| {
            let key = key.clone();
            async move { peer.hold(&key).await.map(|()| peer.node) }
        };
        let mut answers = JoinSet::from_iter(self.content_peers().into_iter().map(hold));
        let mut holders = BTreeSet::from([self.node]);
        let mut failures = Vec::new();
        while !self.is_majority(&holders) {
            match answers.join_next().await {
                Some(Ok(Ok(node))) => _ = holders.insert(node),
                Some(Ok(Err(why))) => failures.push(why.message().to_string()),
                Some(Err(why)) => failures.push(why.to_string()),
                None => {
                    let why = failures.join("; ");
                    let why = format!("no majority of the masters could store the files: {why}");
                    return Err(Status::unavailable(why));
                }
            }
        }
        Ok(())
    }

    /// Copies those of the items that another member has. It fails unless the rest is missing.
    pub async fn gather_content(&self, keys: Vec<Key>, search: Search) -> Result<(), Status> {
        let ask = |peer: ContentPeer| {
            let keys = keys.clone();
            async move { (peer.list(keys).await, peer) }
        };
        let mut answers = JoinSet::from_iter(self.content_peers().into_iter().map(ask));
        let mut answered = BTreeSet::from([self.node]);
        let mut outcome = Ok(());
        while let Some(answer) = answers.join_next().await {
            let Ok((Ok(held), peer)) = answer else { continue };
            for key in held {
                outcome = peer.copy(key).await.and(outcome);
            }
            answered.insert(peer.node);
            if keys.iter().all(|key| self.content.has(key)) {
                return Ok(());
            }
            if search == Search::Majority && outcome.is_ok() && self.is_majority(&answered) {
                break;
            }
        }
        if !self.is_majority(&answered) {
            return Err(Status::unavailable("too few masters answer to find the files"));
        }
        outcome
    }
}
