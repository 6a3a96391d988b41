//! Converts openraft's types to protobuf and back, so that nothing stored or sent depends on its
//! version.

use std::collections::BTreeMap;

use allot_proto::store as wire;
use allot_store::Entry;
use openraft::{BasicNode, CommittedLeaderId, EntryPayload};
use prost::Message;

use super::{CHECKPOINT_KEY, LOG_PREFIX, NODE_KEY, PURGED_KEY, RAFT_PREFIX, VOTE_KEY};
use super::{LogEntry, LogId, Membership, StoredMembership, Vote};

pub fn write_id(id: LogId) -> wire::LogId {
    wire::LogId { term: id.leader_id.term, node: id.leader_id.node_id, index: id.index }
}

pub fn read_id(id: wire::LogId) -> LogId {
    LogId::new(CommittedLeaderId::new(id.term, id.node), id.index)
}

pub fn write_vote(vote: Vote) -> wire::Vote {
    let term = vote.leader_id.term;
    let node = vote.leader_id.node_id;
    wire::Vote { term, node, committed: vote.committed }
}

/// A missing vote is read as the lowest.
pub fn read_vote(vote: Option<wire::Vote>) -> Vote {
    let vote = vote.unwrap_or_default();
    Vote { committed: vote.committed, ..Vote::new(vote.term, vote.node) }
}

fn write_membership(membership: &Membership) -> wire::Membership {
    let voters = membership.get_joint_config().iter();
    wire::Membership {
        voters: voters
            .map(|it| wire::membership::Voters { nodes: it.iter().copied().collect() })
            .collect(),
        addresses: membership.nodes().map(|(&node, it)| (node, it.addr.clone())).collect(),
    }
}

fn read_membership(membership: wire::Membership) -> Membership {
    let voters = membership.voters.into_iter().map(|it| it.nodes.into_iter().collect()).collect();
    let nodes = membership.addresses.into_iter().map(|(node, addr)| (node, BasicNode { addr }));
    Membership::new(voters, nodes.collect::<BTreeMap<_, _>>())
}

pub fn write_entry(entry: LogEntry) -> wire::LogEntry {
    use wire::log_entry::Payload;
    let payload = match entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(changes) => Some(Payload::Changes(changes)),
        EntryPayload::Membership(it) => Some(Payload::Membership(write_membership(&it))),
    };
    wire::LogEntry { id: Some(write_id(entry.log_id)), payload }
}

pub fn read_entry(entry: wire::LogEntry) -> Result<LogEntry, &'static str> {
    use wire::log_entry::Payload;
    let payload = match entry.payload {
        None => EntryPayload::Blank,
        Some(Payload::Changes(changes)) => EntryPayload::Normal(changes),
        Some(Payload::Membership(it)) => EntryPayload::Membership(read_membership(it)),
    };
    Ok(LogEntry { log_id: read_id(entry.id.ok_or("an entry of the log has no id")?), payload })
}

/// The point in the log that a set of records reflects.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    pub applied: Option<LogId>,
    pub membership: StoredMembership,
}

impl From<&Checkpoint> for wire::Checkpoint {
    fn from(it: &Checkpoint) -> Self {
        Self {
            applied: it.applied.map(write_id),
            membership_id: it.membership.log_id().map(write_id),
            membership: Some(write_membership(it.membership.membership())),
        }
    }
}

impl From<wire::Checkpoint> for Checkpoint {
    fn from(it: wire::Checkpoint) -> Self {
        let membership = read_membership(it.membership.unwrap_or_default());
        let membership = StoredMembership::new(it.membership_id.map(read_id), membership);
        Self { applied: it.applied.map(read_id), membership }
    }
}

pub fn log_key(index: u64) -> Vec<u8> {
    [LOG_PREFIX, format!("{index:020}").as_bytes()].concat()
}

/// The Raft state that a member stores beside the cluster's records.
#[derive(Default)]
pub struct RaftState {
    pub node: Option<u64>,
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    pub checkpoint: Checkpoint,
    pub log: BTreeMap<u64, LogEntry>,
}

impl RaftState {
    /// The error says which record is damaged.
    pub fn read(entries: &[Entry]) -> Result<Self, String> {
        let mut own = Self::default();
        for (key, value) in entries.iter().filter(|(key, _)| key.starts_with(RAFT_PREFIX)) {
            own.take(key, value)
                .map_err(|why| format!("record \"{}\": {why}", key.escape_ascii()))?;
        }
        if own.purged > own.checkpoint.applied {
            return Err("the log begins after the checkpoint".into());
        }
        let first = own.purged.map_or(0, |id| id.index + 1);
        match own.log.keys().zip(first..).find(|&(&found, due)| found != due) {
            Some((_, due)) => Err(format!("entry {due} of the log is missing")),
            None => Ok(own),
        }
    }

    fn take(&mut self, key: &[u8], value: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
        match key {
            NODE_KEY => self.node = Some(u64::decode(value)?),
            VOTE_KEY => self.vote = Some(read_vote(Some(wire::Vote::decode(value)?))),
            PURGED_KEY => self.purged = Some(read_id(wire::LogId::decode(value)?)),
            CHECKPOINT_KEY => self.checkpoint = wire::Checkpoint::decode(value)?.into(),
            _ => {
                let entry = read_entry(wire::LogEntry::decode(value)?)?;
                if key != log_key(entry.log_id.index) {
                    return Err(format!("it holds entry {}", entry.log_id.index).into());
                }
                self.log.insert(entry.log_id.index, entry);
            }
        }
        Ok(())
    }
}
