//! Splits a commit into log entries, called parts, and reassembles it.
//!
//! An append that times out is resent from its start, so a large entry would never cross a slow
//! link. A commit in parts is still applied completely or not at all.

use allot_proto::store::{Changes, Write};
use allot_store::Batch;
use openraft::EntryPayload;

use super::LogEntry;

/// A part, or a request to a follower, is full at this size.
pub const PART_BYTES: usize = 256 << 10;

/// Returns at least one part.
pub fn split(batch: Batch, term: u64) -> Vec<Changes> {
    let mut parts = Vec::new();
    let mut part = Changes { term, ..Default::default() };
    let mut bytes = 0;
    for (key, value) in batch.last_writes() {
        if bytes >= PART_BYTES {
            let next = Changes { term, follows_a_part: true, ..Default::default() };
            parts.push(Changes { precedes_a_part: true, ..std::mem::replace(&mut part, next) });
            bytes = 0;
        }
        bytes += key.len() + value.map_or(0, <[u8]>::len);
        part.writes.push(Write { key: key.into(), value: value.map(Vec::from) });
    }
    parts.push(part);
    parts
}

/// The parts of a commit whose last has yet to come.
#[derive(Default)]
pub struct Reassembly(Vec<Write>);

impl Reassembly {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The writes that this entry completes. `None` if the entry must be ignored, because the core
    /// that made it had already lost the leadership.
    pub fn take(&mut self, entry: LogEntry) -> Option<Vec<Write>> {
        let mut changes = match entry.payload {
            EntryPayload::Normal(it) if it.term != entry.log_id.leader_id.term => return None,
            EntryPayload::Normal(it) if !it.writes.is_empty() => it,
            // A new leader's first entry. It discards any commit that the last leader left
            // unfinished.
            EntryPayload::Blank => Changes::default(),
            _ => return Some(Vec::new()),
        };
        if !changes.follows_a_part {
            self.0.clear();
        }
        self.0.append(&mut changes.writes);
        Some(if changes.precedes_a_part { Vec::new() } else { std::mem::take(&mut self.0) })
    }
}

pub fn add_writes(writes: Vec<Write>, batch: &mut Batch) {
    for write in writes {
        match write.value {
            Some(value) => batch.put(write.key, value),
            None => batch.delete(write.key),
        }
    }
}
