//! A commit as entries of the log, and back.
//!
//! An append that is not answered in time is sent again from its start, so on a slow link a large
//! entry would never arrive. A commit therefore goes in parts, and still counts all or not at all.

use allot_proto::store::{Changes, Write};
use allot_store::Batch;
use openraft::EntryPayload;

use super::LogEntry;

/// A part is closed once it holds this much, and so is a request to a follower.
pub const PART_BYTES: usize = 256 << 10;

/// At least one part.
pub fn split(batch: Batch, term: u64) -> Vec<Changes> {
    let (mut parts, mut part, mut bytes) = (Vec::new(), Changes { term, ..Default::default() }, 0);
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

    /// The writes that count from this entry on. `None` if it is void, because its core had lost
    /// the lead by then.
    pub fn take(&mut self, entry: LogEntry) -> Option<Vec<Write>> {
        let mut changes = match entry.payload {
            EntryPayload::Normal(it) if it.term != entry.log_id.leader_id.term => return None,
            EntryPayload::Normal(it) if !it.writes.is_empty() => it,
            // A new leader begins so, and what the last one left unfinished stays so.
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
