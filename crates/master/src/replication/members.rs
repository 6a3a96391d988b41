//! Lists, adds and removes the members of a group, without putting its majority at risk.

use std::sync::Arc;
use std::time::Duration;

use allot_proto::store::Greeting;
use allot_proto::v1::{MasterState, MasterView};
use openraft::{BasicNode, ChangeMembers};
use tonic::Status;

use super::bootstrap::GREETING_TIMEOUT;
use super::network::cause;
use super::{Group, Membership, Raft};
use crate::FORMAT;

/// The most members in a group. More would only make each write slower.
pub(crate) const MEMBERS: usize = 9;
const CATCH_UP: Duration = Duration::from_secs(900);
/// A learner gets its vote once it is within this many entries, so that it delays no write.
const CLOSE_ENOUGH: u64 = 50;

pub(super) const REPLACED: &str = "it has lost the member's data directory, and is kept out; \
    'allot masters remove' it, then 'allot masters add' it";

const OTHER_KEY: &str = "its secrets.key differs from the leader's, so secrets would stop working \
    if it led; give both the same file";

/// Whether each member can decrypt what the other encrypts. One that names no key is not compared.
fn can_share_secrets(own: &[String], other: &[String]) -> bool {
    own.first().zip(other.first()).is_none_or(|(a, b)| other.contains(a) && own.contains(b))
}

fn refuse<T>(why: impl Into<String>) -> Result<T, Status> {
    Err(Status::failed_precondition(why))
}

fn interrupted(error: impl std::fmt::Display) -> Status {
    tracing::debug!("a change of members failed: {error}");
    allot_proto::cut_short("the leader changed meanwhile; see 'allot masters', and try again")
}

impl Group {
    pub(super) fn membership(&self) -> Membership {
        let metrics = self.raft.get().map(Raft::metrics);
        metrics.map(|it| it.borrow().membership_config.membership().clone()).unwrap_or_default()
    }

    pub(super) async fn greet_members(
        &self,
        membership: &Membership,
    ) -> Vec<(u64, Result<Greeting, Status>)> {
        let addresses = membership.nodes().map(|(_, it)| &it.addr);
        let answers = self.network.greet_all(addresses, GREETING_TIMEOUT).await;
        membership.nodes().map(|(&node, _)| node).zip(answers).collect()
    }

    /// Lists the members, or the `--peers` if this master is not in a group yet.
    pub async fn list(&self) -> Vec<MasterView> {
        let membership = self.membership();
        let mut listed: Vec<_> =
            membership.nodes().map(|(&node, it)| (Some(node), &it.addr)).collect();
        if listed.is_empty() {
            listed = self.peers.iter().map(|peer| (None, peer)).collect();
        }
        listed.sort_by_key(|&(_, address)| address);
        let answers = self.network.greet_all(listed.iter().map(|it| it.1), GREETING_TIMEOUT).await;
        let end = |it: &Greeting| it.last_log.map_or((0, 0), |id| (id.term, id.index));
        let best = answers.iter().flatten().map(end).max().unwrap_or_default();
        // A deposed leader's log may be longer than the newest log, and still counts as behind.
        let lag = |it: &Greeting| best.1.saturating_sub(end(it).1).max(u64::from(end(it) != best));
        let own_keys = self.network.keyring.ids();
        let view =
            |((node, address), answer): ((Option<u64>, &String), Result<Greeting, Status>)| {
                let (state, problem) = match &answer {
                    Err(why) => (MasterState::Unreachable, cause(why)),
                    Ok(it) if node.is_some_and(|node| node != it.node) => {
                        (MasterState::Replaced, REPLACED.into())
                    }
                    Ok(it) if it.format != FORMAT.version => (
                        MasterState::Unreachable,
                        "it runs a release with another stored format".into(),
                    ),
                    Ok(it) if it.is_leader => (MasterState::Leader, String::new()),
                    Ok(it) if node.is_none() && !it.is_member => {
                        let why = self.waiting.lock();
                        (
                            MasterState::Waiting,
                            if it.node == self.node { why.clone() } else { String::new() },
                        )
                    }
                    Ok(it) if membership.learner_ids().any(|node| node == it.node) => (
                        MasterState::Learner,
                        "it has no vote until 'allot masters add' has completed".into(),
                    ),
                    Ok(it)
                        if it.has_leader && !can_share_secrets(&own_keys, &it.secrets_key_ids) =>
                    {
                        (MasterState::Follower, OTHER_KEY.into())
                    }
                    Ok(it) if it.has_leader => (MasterState::Follower, String::new()),
                    Ok(_) => (MasterState::Follower, "it hears from no leader".into()),
                };
                let takes_part = matches!(
                    state,
                    MasterState::Leader | MasterState::Follower | MasterState::Learner
                );
                MasterView {
                    address: address.clone(),
                    state: state.into(),
                    lag: answer.as_ref().ok().filter(|_| takes_part).map(lag),
                    version: answer.map(|it| it.version).unwrap_or_default(),
                    problem,
                }
            };
        listed.into_iter().zip(answers).map(view).collect()
    }

    /// Adds or removes a member. It continues if the caller disconnects, because after a half-done
    /// change every write needs a majority of both the old and the new members.
    pub async fn change(self: Arc<Self>, address: String, adds: bool) -> Result<(), Status> {
        let change = async move {
            // Wait a little: a new leader may be completing its predecessor's change.
            let turn = tokio::time::timeout(3 * GREETING_TIMEOUT, self.changing.lock());
            let Ok(_turn) = turn.await else {
                return refuse("another change of members is under way; see 'allot masters'");
            };
            let raft = self.raft.get().ok_or_else(|| interrupted("Raft is not running"))?;
            if adds { self.add(raft, &address).await } else { self.remove(raft, &address).await }
        };
        tokio::spawn(change).await.map_err(interrupted)?
    }

    async fn add(&self, raft: &Raft, address: &str) -> Result<(), Status> {
        let membership = self.membership();
        let newcomer = self.network.greet(address, 3 * GREETING_TIMEOUT).await.or_else(|why| {
            refuse(format!(
                "{address} does not answer ({}); start it with --peers and an empty data directory",
                cause(&why)
            ))
        })?;
        let node = newcomer.node;
        let known = membership.get_node(&newcomer.node);
        if let Some(known) = known.filter(|it| it.addr != address) {
            return refuse(format!("{address} is the member {}", known.addr));
        } else if known.is_none() {
            if membership.nodes().any(|(_, it)| it.addr == address) {
                return refuse(format!("{address} is a member already, but {REPLACED}"));
            } else if newcomer.is_member || newcomer.has_state {
                return refuse(format!(
                    "{address} holds a cluster's state; start it with an empty data directory"
                ));
            } else if newcomer.format != FORMAT.version {
                return refuse(format!("{address} runs a release with another stored format"));
            } else if newcomer.archive_position.is_none() && self.archive().is_some() {
                return refuse(format!("{address} cannot keep an archive; upgrade it first"));
            } else if membership.nodes().count() >= MEMBERS {
                return refuse(format!("the group has its limit of {MEMBERS} members"));
            }
            raft.add_learner(node, BasicNode::new(address), false).await.map_err(interrupted)?;
        }
        self.await_catch_up(raft, node, address).await?;
        raft.change_membership(ChangeMembers::AddVoterIds([node].into()), false)
            .await
            .map_err(interrupted)?;
        Ok(())
    }

    async fn await_catch_up(&self, raft: &Raft, node: u64, address: &str) -> Result<(), Status> {
        let began = std::time::Instant::now();
        loop {
            let metrics = raft.metrics().borrow().clone();
            let progress = metrics.replication.ok_or_else(|| interrupted("it no longer leads"))?;
            let matched = progress.get(&node).copied().flatten();
            if matched
                .is_some_and(|it| it.index + CLOSE_ENOUGH >= metrics.last_log_index.unwrap_or(0))
            {
                return Ok(());
            }
            let answer = self.network.greet(address, 10 * GREETING_TIMEOUT).await;
            if began.elapsed() > CATCH_UP || !answer.is_ok_and(|it| it.node == node) {
                return refuse(format!(
                    "{address} has not caught up, and has no vote; add it again, or remove it"
                ));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn remove(&self, raft: &Raft, address: &str) -> Result<(), Status> {
        let membership = self.membership();
        let Some((&node, _)) = membership.nodes().find(|(_, it)| it.addr == address) else {
            let all: Vec<_> = membership.nodes().map(|(_, it)| &*it.addr).collect();
            return Err(Status::not_found(format!(
                "{address} is no member; the members are {}",
                all.join(", ")
            )));
        };
        let others: Vec<_> = membership.voter_ids().filter(|&it| it != node).collect();
        let answers = self.greet_members(&membership).await;
        let is_healthy = |(node, it): &&(u64, Result<Greeting, Status>)| {
            others.contains(node) && it.as_ref().is_ok_and(|it| it.node == *node && it.has_leader)
        };
        let healthy = answers.iter().filter(is_healthy).count();
        let change = if membership.learner_ids().any(|it| it == node) {
            ChangeMembers::RemoveNodes([node].into())
        } else if others.is_empty() {
            return refuse(format!("{address} is the only member"));
        } else if 2 * healthy <= others.len() {
            return refuse(format!(
                "without {address}, only {healthy} of {} members would be working, which is no \
                 majority; \
                 first bring back or remove those that are not",
                others.len()
            ));
        } else {
            ChangeMembers::RemoveVoters([node].into())
        };
        raft.change_membership(change, false).await.map_err(interrupted)?;
        Ok(())
    }
}
