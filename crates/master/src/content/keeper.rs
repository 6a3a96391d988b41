//! The leader's part in content, for one leader term: what clients and agents may ask of it.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allot_model::ContentId;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Status;

use super::eviction::Eviction;
use super::uploads::Uploads;
use super::{ContentStore, Key, Owner, on_disk};
use crate::Config;
use crate::engine_handle::{EngineHandle, stopping};
use crate::replication::{Group, Search};

/// How many agents may read one owner's content at a time. Each read holds a few parts in memory.
const READERS: usize = 32;
const READER_WAIT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(crate) struct ContentKeeper {
    pub(crate) store: Arc<ContentStore>,
    pub(super) group: Option<Arc<Group>>,
    pub(super) engine: EngineHandle,
    pub(super) quota: u64,
    pub(super) keep_for: Duration,
    /// The number of tokens bounds the map.
    pub(super) accounts: Arc<Mutex<HashMap<Owner, Arc<Account>>>>,
}

/// What one owner has in progress. Owners share nothing that one could hold up.
pub(super) struct Account {
    pub uploads: Uploads,
    /// Held from the check of the quota until the upload counts toward it.
    pub admission: tokio::sync::Mutex<()>,
    readers: Arc<Semaphore>,
}

impl ContentKeeper {
    pub fn new(
        config: &Config,
        store: Arc<ContentStore>,
        group: Option<Arc<Group>>,
        engine: EngineHandle,
    ) -> Self {
        let quota = config.content_quota;
        let keep_for = config.keep_content;
        Self { store, group, engine, quota, keep_for, accounts: Arc::default() }
    }

    /// Starts the work in the background, which ends with the term, or when the set is dropped.
    pub fn start(&self) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().sweep_while_leading());
        if let Some(group) = &self.group {
            tasks.spawn(self.clone().mirror_while_leading(group.clone()));
        }
        tasks
    }

    pub(super) fn account(&self, owner: &Owner) -> Arc<Account> {
        let new = || Account {
            uploads: Uploads::default(),
            admission: Default::default(),
            readers: Semaphore::new(READERS).into(),
        };
        self.accounts.lock().entry(owner.clone()).or_insert_with(|| new().into()).clone()
    }

    /// Returns what has yet to be uploaded, if that would fit. The rest is secured.
    pub async fn check(
        &self,
        owner: &Owner,
        wanted: BTreeSet<ContentId>,
    ) -> Result<Vec<ContentId>, Status> {
        let keys = Vec::from_iter(wanted.into_iter().map(|id| Key { owner: owner.clone(), id }));
        self.gather(&keys, Search::Majority).await?;
        let mut missing = Vec::new();
        for key in keys {
            if !self.secure(&key).await? {
                missing.push(key.id);
            }
        }
        if !missing.is_empty() {
            self.make_room(owner, &missing, Eviction::DryRun).await?;
        }
        Ok(missing)
    }

    /// Copies those of the items that this master lacks and another has.
    async fn gather(&self, keys: &[Key], search: Search) -> Result<(), Status> {
        let lacking = Vec::from_iter(keys.iter().filter(|key| !self.store.has(key)).cloned());
        match self.group.as_ref().filter(|_| !lacking.is_empty()) {
            Some(group) => group.gather_content(lacking, search).await.map_err(|it| self.blame(it)),
            None => Ok(()),
        }
    }

    /// Leases the item on a majority of the masters. Returns false if this master lacks it.
    pub(super) async fn secure(&self, key: &Key) -> Result<bool, Status> {
        let store = self.store.clone();
        let touched = key.clone();
        if !store.has(key) || !on_disk(move || store.touch(&touched, SystemTime::now())).await? {
            return Ok(false);
        }
        if let Some(group) = &self.group {
            group.replicate_content(key).await.map_err(|it| self.blame(it))?;
        }
        Ok(true)
    }

    /// A leader that has lost its majority sends the caller on to the next.
    fn blame(&self, status: Status) -> Status {
        if self.engine.is_stopping() { stopping() } else { status }
    }

    /// The item's bytes from `offset` on. The permit must be held while they are sent.
    pub async fn read(
        &self,
        key: Key,
        offset: u64,
    ) -> Result<(impl Iterator<Item = io::Result<Vec<u8>>> + use<>, OwnedSemaphorePermit), Status>
    {
        self.gather(std::slice::from_ref(&key), Search::All).await?;
        if !self.store.has(&key) {
            return Err(Status::not_found(
                "the masters do not have it: it was never uploaded, or has been removed since; \
                 send it again, as `allot job run` does",
            ));
        }
        let turn = timeout(READER_WAIT, self.account(&key.owner).readers.clone().acquire_owned());
        let turn = turn.await.ok().and_then(Result::ok).ok_or_else(|| {
            Status::resource_exhausted(format!("{READERS} agents are fetching this owner's files"))
        })?;
        Ok((self.store.parts(key, offset), turn))
    }

    /// For a backup: copies whatever is needed and only other members have.
    pub async fn catch_up(&self) -> Result<(), Status> {
        for peer in self.group.iter().flat_map(|group| group.content_peers()).collect::<Vec<_>>() {
            if let Ok(theirs) = peer.list(Vec::new()).await {
                self.copy_needed(&peer, &theirs).await?;
            }
        }
        Ok(())
    }
}
