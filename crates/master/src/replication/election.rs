//! Times heartbeats and elections, with openraft's own timers turned off, to add a pre-vote.
//!
//! Without one, a partitioned member raises its term and deposes a healthy leader when it returns.
//! Here a member starts an election only after a majority has said that it has no leader either.

use std::sync::Arc;
use std::time::Instant;

use openraft::ServerState;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{Group, Raft, wire};

/// A checkpoint is made once this much has been applied since the last.
const CHECKPOINT_BYTES: usize = 4 << 20;

/// Sends heartbeats and triggers checkpoints. Returns only if Raft has stopped.
pub async fn beat(group: Arc<Group>, raft: Raft) {
    let mut beats = interval(group.election_timeout / 8);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        beats.tick().await;
        if group.state().is_some_and(|it| it.recent_bytes() > CHECKPOINT_BYTES) {
            let _ = raft.trigger().snapshot().await;
        }
        // Only a leader sends a heartbeat, but the call makes every member refresh its metrics.
        if raft.trigger().heartbeat().await.is_err() {
            return;
        }
    }
}

pub async fn campaign(group: Arc<Group>, raft: Raft) {
    let timeout = group.election_timeout;
    loop {
        let jitter = timeout.mul_f32(0.02 + fastrand::f32() / 4.0);
        let due =
            group.heard_leader().map(|at| (at + timeout).saturating_duration_since(Instant::now()));
        sleep(due.unwrap_or_default() + jitter).await;
        if !group.hears_leader() && would_win(&group, &raft).await && !group.hears_leader() {
            let _ = raft.trigger().elect().await;
            // Give the voters time to sync their votes to disk.
            sleep(timeout.mul_f32(0.25 + fastrand::f32() / 2.0)).await;
        }
    }
}

/// The pre-vote: whether a majority has no leader, and no log newer than this member's.
async fn would_win(group: &Group, raft: &Raft) -> bool {
    let metrics = raft.metrics().borrow().clone();
    let membership = metrics.membership_config.membership();
    if metrics.state == ServerState::Leader || membership.voter_ids().all(|it| it != group.node) {
        return false;
    }
    let own_log = group.last_log();
    let addresses = membership.nodes().map(|(_, it)| &it.addr);
    let mut answers = group.network.greet_each(addresses, group.election_timeout / 2);
    let mut backers = std::collections::BTreeSet::from([group.node]);
    loop {
        let mut sets = membership.get_joint_config().iter();
        if sets.all(|voters| 2 * voters.intersection(&backers).count() > voters.len()) {
            return true;
        }
        match answers.join_next().await {
            Some(Ok((_, Ok(it))))
                if !it.has_leader && it.last_log.map(wire::read_id) <= own_log =>
            {
                backers.insert(it.node);
            }
            Some(Ok((_, Ok(it)))) if it.has_leader && !it.members.contains(&group.node) => {
                group.wait_because("this master has been removed from its group; stop it".into());
            }
            Some(_) => {}
            None => return false,
        }
    }
}
