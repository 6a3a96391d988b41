//! This master's membership of a Raft group: joining it, tracking who leads, and writing as the
//! leader.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allot_proto::store::Greeting;
use allot_store::{Batch, Entry, Sink, Store};
use openraft::{ChangeMembers, ServerState, SnapshotPolicy};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::bootstrap::{self, Decision, GREETING_TIMEOUT};
use super::catch_up::LastAttempt;
use super::log::Log;
use super::network::Network;
use super::state::State;
use super::wire::{self, RaftState};
use super::{Disk, LogId, NODE_KEY, Raft, chunks, election};
use crate::archive::Archive;
use crate::content::ContentStore;
use crate::{Config, Error, FORMAT};

const BOOTSTRAP_RETRY: Duration = Duration::from_millis(200);

pub(crate) struct Group {
    pub(super) node: u64,
    pub(super) network: Network,
    pub(super) content_network: Network,
    pub(super) content: Arc<ContentStore>,
    pub(super) election_timeout: Duration,
    pub(super) raft: OnceLock<Raft>,
    pub(super) peers: Vec<String>,
    /// Why this master is not in a group yet.
    pub(super) waiting: Mutex<String>,
    /// Held during a membership change, so that only one runs at a time.
    pub(super) changing: tokio::sync::Mutex<()>,
    /// When a majority last confirmed this master as leader. `None` until it has applied the
    /// entries of all earlier terms.
    pub(super) confirmed_as_leader: watch::Sender<Option<Instant>>,
    pub(super) last_catch_up: LastAttempt,
    storage: OnceLock<(Log, State)>,
    disk: Disk,
    token_cache: Arc<crate::access::TokenCache>,
    had_state: bool,
    pub(super) was_member: bool,
    checkpoint_entries: u64,
    heard_leader: Mutex<Option<Instant>>,
    status: watch::Sender<GroupStatus>,
}

/// What this member knows about the group's leadership.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct GroupStatus {
    /// The Raft term in which it leads, while a majority confirms that.
    pub leading_term: Option<u64>,
    /// The leader's address, if another member leads.
    pub leader: Option<String>,
    pub members: Vec<String>,
}

impl Group {
    /// `entries` is the whole content of the store.
    pub fn open(
        config: &Config,
        network: Network,
        store: Arc<Store>,
        entries: &[Entry],
        token_cache: Arc<crate::access::TokenCache>,
        (archive, content): (Option<Arc<Archive>>, Arc<ContentStore>),
        failures: mpsc::UnboundedSender<Error>,
    ) -> Result<(Arc<Self>, RaftState), Error> {
        let own = RaftState::read(entries).map_err(Error::damaged(&store))?;
        let node = own.node.unwrap_or_else(|| uuid::Uuid::new_v4().as_u64_pair().1);
        let mut batch = Batch::new();
        batch.put(NODE_KEY, node.encode_to_vec());
        Store::commit(&store, batch)?;
        let group = Self {
            node,
            content_network: network.apart(),
            content,
            network,
            election_timeout: config.election_timeout,
            raft: OnceLock::new(),
            peers: config.peers.clone(),
            waiting: Mutex::default(),
            changing: Default::default(),
            confirmed_as_leader: watch::Sender::default(),
            last_catch_up: LastAttempt::default(),
            storage: OnceLock::new(),
            disk: Disk { store, archive, failures },
            token_cache,
            had_state: entries.iter().any(|(key, _)| !key.starts_with(super::RAFT_PREFIX)),
            was_member: super::is_member(entries),
            checkpoint_entries: config.checkpoint_entries.max(1),
            heard_leader: Mutex::default(),
            status: watch::Sender::default(),
        };
        Ok((Arc::new(group), own))
    }

    /// Joins the group and takes part in it. Returns only on an error.
    pub async fn run(self: Arc<Self>, mut own: RaftState) -> Error {
        let outcome = async {
            if !self.was_member && self.await_bootstrap().await? {
                let entries = self.disk.run(Store::entries).await.map_err(internal)?;
                own = RaftState::read(&entries).map_err(Error::damaged(&self.disk.store))?;
            }
            let raft = self.start_raft(own).await?;
            let mut tasks = JoinSet::new();
            tasks.spawn(election::beat(self.clone(), raft.clone()));
            tasks.spawn(election::campaign(self.clone(), raft.clone()));
            tasks.spawn(self.clone().advise_until_admitted());
            if let Some(archive) = self.archive() {
                tasks.spawn(self.clone().fill_gaps(archive.clone()));
            }
            self.follow_metrics(&raft).await
        };
        let Err(error): Result<std::convert::Infallible, _> = outcome.await;
        error
    }

    async fn poll_peers(&self) -> Decision {
        let answers = self.network.greet_all(self.peers.iter(), GREETING_TIMEOUT).await;
        bootstrap::decide(&self.greeting(), &self.peers, &answers)
    }

    pub(super) fn wait_because(&self, why: String) {
        let mut waiting = self.waiting.lock();
        if *waiting != why {
            info!("{why}");
            *waiting = why;
        }
    }

    /// Returns whether this master created the group. If not, another master will contact it.
    async fn await_bootstrap(&self) -> Result<bool, Error> {
        loop {
            match self.poll_peers().await {
                Decision::Wait(why) => self.wait_because(why),
                Decision::Listen(_) => return Ok(false),
                Decision::Refuse(why) => return Err(Error::Peers(why)),
                Decision::Bootstrap(nodes) => {
                    info!("founding a group of {}", self.peers.join(", "));
                    self.disk
                        .commit(bootstrap::initial_batch(self.node, nodes))
                        .await
                        .map_err(internal)?;
                    return Ok(true);
                }
            }
            tokio::time::sleep(BOOTSTRAP_RETRY).await;
        }
    }

    async fn advise_until_admitted(self: Arc<Self>) {
        while self.last_log().is_none() {
            match self.poll_peers().await {
                Decision::Wait(why) | Decision::Listen(why) | Decision::Refuse(why) => {
                    self.wait_because(why)
                }
                Decision::Bootstrap(_) => self.wait_because(
                    "the group's founder has lost its data directory; restart this master".into(),
                ),
            }
            tokio::time::sleep(5 * BOOTSTRAP_RETRY).await;
        }
    }

    async fn start_raft(&self, own: RaftState) -> Result<Raft, Error> {
        let millis = self.election_timeout.as_millis() as u64;
        let config = openraft::Config {
            // openraft uses the heartbeat interval as the timeout of an append, and the maximum
            // election timeout as the leader's lease.
            heartbeat_interval: millis * 8 / 10,
            election_timeout_min: millis * 9 / 10,
            election_timeout_max: millis,
            enable_heartbeat: false,
            enable_elect: false,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(self.checkpoint_entries),
            max_in_snapshot_log_to_keep: self.checkpoint_entries / 2,
            ..Default::default()
        };
        let config = Arc::new(config.validate().map_err(internal)?);
        let state = State::new(self.disk.clone(), own.checkpoint.clone(), self.token_cache.clone());
        let (log, state) = self
            .storage
            .get_or_init(|| (Log::new(self.disk.clone(), state.clone(), own), state))
            .clone();
        let raft = Raft::new(self.node, config, self.network.clone(), log, state)
            .await
            .map_err(internal)?;
        Ok(self.raft.get_or_init(|| raft).clone())
    }

    async fn follow_metrics(&self, raft: &Raft) -> Result<std::convert::Infallible, Error> {
        let mut metrics = raft.metrics();
        let mut acknowledged = None;
        // 1.1 election timeouts would be enough. The rest is a margin for a busy machine.
        let lease = self.election_timeout * 3 / 2;
        loop {
            // Raft reports nothing while it is stuck on the disk, and the lease must still run out.
            let changed = tokio::time::timeout(self.election_timeout / 4, metrics.changed()).await;
            let now = metrics.borrow_and_update();
            now.running_state.clone().map_err(internal)?;
            if let Ok(changed) = changed {
                changed.map_err(internal)?;
                let since =
                    now.millis_since_quorum_ack.filter(|_| now.state == ServerState::Leader);
                acknowledged =
                    since.and_then(|it| Instant::now().checked_sub(Duration::from_millis(it)));
            }
            let is_applied =
                now.last_applied.is_some_and(|it| it.leader_id.term == now.current_term);
            self.confirmed_as_leader.send_replace(acknowledged.filter(|_| is_applied));
            let members = now.membership_config.membership();
            let leader = now.current_leader.filter(|&it| it != self.node && self.hears_leader());
            let status = GroupStatus {
                leading_term: acknowledged
                    .filter(|at| at.elapsed() < lease)
                    .map(|_| now.current_term),
                leader: leader.and_then(|it| members.get_node(&it)).map(|it| it.addr.clone()),
                members: members.nodes().map(|(_, it)| it.addr.clone()).collect(),
            };
            if status.members != self.status.borrow().members {
                self.check_peers(&status.members);
            }
            self.status.send_if_modified(|old| std::mem::replace(old, status) != *old);
        }
    }

    /// Warns if `--peers` lacks a member. After a lost disk, only that flag keeps this master from
    /// creating a separate cluster.
    fn check_peers(&self, members: &[String]) {
        if members.iter().any(|it| !self.peers.contains(it)) {
            warn!(
                "set --peers to {}, in case this master ever loses its data directory",
                members.join(",")
            );
        }
    }

    pub fn status(&self) -> watch::Receiver<GroupStatus> {
        self.status.subscribe()
    }

    /// The address under which the group knows this member.
    pub fn address(&self) -> Option<String> {
        let metrics = self.raft.get()?.metrics();
        let membership = metrics.borrow().membership_config.clone();
        membership.membership().get_node(&self.node).map(|it| it.addr.clone())
    }

    pub fn archive(&self) -> Option<&Arc<Archive>> {
        self.disk.archive.as_ref()
    }

    pub(super) fn state(&self) -> Option<&State> {
        self.storage.get().map(|(_, state)| state)
    }

    pub(super) fn log(&self) -> Option<&Log> {
        self.storage.get().map(|(log, _)| log)
    }

    pub(super) fn last_log(&self) -> Option<LogId> {
        self.log()?.last()
    }

    pub(super) fn note_leader(&self) {
        *self.heard_leader.lock() = Some(Instant::now());
    }

    pub(super) fn heard_leader(&self) -> Option<Instant> {
        *self.heard_leader.lock()
    }

    pub(super) fn hears_leader(&self) -> bool {
        self.heard_leader().is_some_and(|at| at.elapsed() < self.election_timeout)
    }

    pub(super) fn greeting(&self) -> Greeting {
        let last_log = self.last_log();
        let is_leader = self.status.borrow().leading_term.is_some();
        let membership = self.raft.get().map(|it| it.metrics().borrow().membership_config.clone());
        Greeting {
            node: self.node,
            version: env!("CARGO_PKG_VERSION").into(),
            format: FORMAT.version,
            is_member: self.was_member || last_log.is_some(),
            has_state: self.had_state,
            has_leader: is_leader || self.hears_leader(),
            is_leader,
            last_log: last_log.map(wire::write_id),
            members: membership.iter().flat_map(|it| it.nodes()).map(|(&node, _)| node).collect(),
            secrets_key_ids: self.network.keyring.ids(),
            archive_position: self.archive().map(|it| it.position()),
            content_fingerprint: Some(self.content.fingerprint()),
        }
    }

    /// A handle for writing as the leader, valid while this member leads in `term`.
    pub fn term(self: &Arc<Self>, term: u64) -> RaftTerm {
        RaftTerm { group: self.clone(), term, runtime: tokio::runtime::Handle::current() }
    }

    pub async fn shutdown(&self) {
        self.status.send_modify(|it| it.leading_term = None);
        if let Some(raft) = self.raft.get() {
            let _ = raft.shutdown().await;
        }
    }
}

fn internal(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("replication failed ({error})"))
}

/// One Raft term in which this master leads. It is over for good after the first failed write.
#[derive(Clone)]
pub(crate) struct RaftTerm {
    group: Arc<Group>,
    term: u64,
    runtime: tokio::runtime::Handle,
}

/// This member no longer leads.
#[derive(Debug)]
pub(crate) struct LostLeadership;

impl RaftTerm {
    pub async fn ended(&self) {
        let _ = self.group.status().wait_for(|it| it.leading_term != Some(self.term)).await;
    }

    /// Returns once a majority has synced the batch. After an error, the batch may still take
    /// effect.
    async fn write(&self, batch: Batch) -> Result<(), LostLeadership> {
        let raft = self.group.raft.get().ok_or(LostLeadership)?;
        for part in chunks::split(batch, self.term) {
            tokio::select! {
                biased;
                () = self.ended() => return Err(LostLeadership),
                written = raft.client_write(part) => written.ok().filter(|it| it.data).ok_or(LostLeadership)?,
            };
        }
        Ok(())
    }

    /// All records, including every write that has been acknowledged or still could be.
    pub async fn records(&self) -> Result<Vec<Entry>, LostLeadership> {
        self.write(Batch::new()).await?;
        self.group.state().ok_or(LostLeadership)?.records().await.map_err(|_| LostLeadership)
    }

    /// Completes a membership change that an earlier leader left half done.
    pub async fn finish_change(&self) {
        let Some(raft) = self.group.raft.get() else { return };
        let _turn = self.group.changing.lock().await;
        let membership = raft.metrics().borrow().membership_config.clone();
        if membership.membership().get_joint_config().len() > 1 {
            let _ = raft.change_membership(ChangeMembers::AddVoterIds([].into()), false).await;
        }
    }
}

impl Sink for RaftTerm {
    fn commit(&mut self, batch: Batch) -> Result<(), allot_store::Error> {
        let deposed =
            |LostLeadership| allot_store::Error::Writer("this master no longer leads".into());
        self.runtime.block_on(self.write(batch)).map_err(deposed)
    }
}
