//! Creates a new group. That happens once, and only when every master in `--peers` says that it is
//! not in a group yet.
//!
//! One master, the founder, writes a checkpoint that names all members. It sends that to the others
//! as a snapshot, with any state that it had as a single master.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_proto::store::Greeting;
use allot_store::Batch;
use openraft::{BasicNode, CommittedLeaderId};
use prost::Message;
use tonic::Status;

use super::network::cause;
use super::wire::{self, Checkpoint};
use super::{LogId, Membership, PURGED_KEY, StoredMembership, VOTE_KEY, Vote, state};
use crate::FORMAT;

pub const GREETING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// Ask again later, for this reason.
    Wait(String),
    /// Start Raft, and wait for the founder or the leader to make contact.
    Listen(String),
    Bootstrap(BTreeMap<u64, BasicNode>),
    /// `--peers` is wrong, and waiting would not help.
    Refuse(String),
}

/// Decides what a master outside any group does, from the answers of all `peers`, itself included.
pub fn decide(own: &Greeting, peers: &[String], answers: &[Result<Greeting, Status>]) -> Decision {
    let answered =
        || peers.iter().zip(answers).filter_map(|(peer, it)| Some((peer, it.as_ref().ok()?)));
    let own_address = answered().find(|(_, it)| it.node == own.node).map(|(peer, _)| peer);
    if let Some((peer, member)) = answered().find(|(_, it)| it.is_member && it.node != own.node) {
        let address = own_address.map_or("ADDR", |it| it);
        return match (own.has_state, member.members.contains(&own.node)) {
            (true, _) => Decision::Refuse(format!(
                "{peer} is in a group already, and this data directory holds a cluster of its own; \
                 give an empty data directory to the master that should join the other"
            )),
            (false, true) => Decision::Listen("waiting for the leader's records".into()),
            (false, false) => Decision::Listen(format!(
                "{peer} is in a group already; to join it, run 'allot masters add {address}', \
                 after \
                 'allot masters remove {address}' if this master has lost its data directory"
            )),
        };
    }
    if let Some((peer, Err(why))) = peers.iter().zip(answers).find(|(_, it)| it.is_err()) {
        let why = cause(why);
        return Decision::Wait(format!(
            "a new group needs all its members; waiting for {peer} ({why})"
        ));
    }
    let nodes: BTreeMap<_, _> =
        answered().map(|(peer, it)| (it.node, BasicNode::new(peer))).collect();
    let connection_limits: Vec<_> = answered().filter(|(_, it)| it.has_state).collect();
    if own_address.is_none() {
        Decision::Refuse("none of them is this master; list every member, this one included".into())
    } else if nodes.len() < peers.len() {
        Decision::Refuse(
            "two of them are the same master, or have copies of one data directory".into(),
        )
    } else if let Some((peer, _)) = answered().find(|(_, it)| it.format != FORMAT.version) {
        Decision::Refuse(format!("{peer} runs a release with another stored format"))
    } else if let [(one, _), (other, _), ..] = connection_limits[..] {
        Decision::Refuse(format!(
            "{one} and {other} both hold a cluster's state; start all but one with an empty data \
             directory"
        ))
    } else {
        let founder =
            connection_limits.first().copied().or_else(|| answered().min_by_key(|(_, it)| it.node));
        match founder {
            Some((peer, it)) if it.node != own.node => {
                Decision::Listen(format!("waiting for {peer} to found the group"))
            }
            _ => Decision::Bootstrap(nodes),
        }
    }
}

/// The writes that make this master the founder of a group of `nodes`.
pub fn initial_batch(founder: u64, nodes: BTreeMap<u64, BasicNode>) -> Batch {
    let id = LogId::new(CommittedLeaderId::new(1, founder), 1);
    let mut batch = Batch::new();
    let membership = Membership::new(vec![nodes.keys().copied().collect()], nodes);
    let membership = StoredMembership::new(Some(id), membership);
    state::put_checkpoint(&Checkpoint { applied: Some(id), membership }, &mut batch);
    batch.put(PURGED_KEY, wire::write_id(id).encode_to_vec());
    batch.put(VOTE_KEY, wire::write_vote(Vote::new(1, founder)).encode_to_vec());
    batch
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The decision of the first of three masters. `e` is empty, `s` has state, `m` is a member and
    /// `-` does not answer.
    fn decision(kinds: &str, nodes: [u64; 3]) -> String {
        let greeting = |(kind, node)| Greeting {
            node,
            format: FORMAT.version,
            is_member: kind == 'm',
            has_state: kind != 'e',
            ..Default::default()
        };
        let answer = |it: (char, u64)| {
            if it.0 == '-' { Err(Status::unavailable("down")) } else { Ok(greeting(it)) }
        };
        let answers: Vec<_> = kinds.chars().zip(nodes).map(answer).collect();
        let own = Greeting { node: 5, ..answers[0].clone().unwrap() };
        format!("{:?}", decide(&own, &["a", "b", "c"].map(String::from), &answers))
    }

    #[test]
    fn only_a_full_list_of_newcomers_founds_a_group_and_only_one_of_them_does() {
        for (kinds, nodes, wanted) in [
            ("eee", [5, 6, 7], "Bootstrap"),
            ("eee", [5, 4, 7], "Listen(\"waiting for b to found"),
            ("see", [5, 4, 3], "Bootstrap"),
            ("ees", [5, 6, 7], "Listen(\"waiting for c to found"),
            ("ee-", [5, 6, 7], "Wait(\"a new group needs all its members; waiting for c"),
            (
                "eem",
                [5, 6, 7],
                "Listen(\"c is in a group already; to join it, run 'allot masters add a'",
            ),
            ("s-m", [5, 6, 7], "Refuse(\"c is in a group already"),
            ("ses", [5, 6, 7], "Refuse(\"a and c both hold"),
            ("eee", [5, 6, 6], "Refuse(\"two of them are the same"),
            ("eee", [8, 6, 7], "Refuse(\"none of them is this master"),
        ] {
            let decision = decision(kinds, nodes);
            assert!(decision.starts_with(wanted), "{kinds} {nodes:?}: {decision}");
        }
    }
}
