//! The outbox: the pages of entries that are among the cluster's records.

use std::collections::VecDeque;

use allot_model::{Epoch, Time};
use allot_proto::store::{self as stored, ArchiveEntry, ArchivePage};
use allot_store::{Batch, Entry};
use prost::Message;

/// A cluster that has this record keeps an archive.
const MARKER_KEY: &str = "archive";
const PAGE_PREFIX: &str = "archive/";
/// A page is closed at this size.
const PAGE_BYTES: usize = 256 << 10;
/// Beyond this size the oldest pages are deleted, even if an archive still lacks them.
pub(super) const OUTBOX_BYTES: usize = 256 << 20;
/// One commit deletes at most this many pages, so that it delays no launch.
const DELETES_AT_ONCE: usize = 64;

pub(crate) fn is_key(key: &[u8]) -> bool {
    key == MARKER_KEY.as_bytes() || key.starts_with(PAGE_PREFIX.as_bytes())
}

fn page_key(first: u64) -> String {
    format!("{PAGE_PREFIX}{first:020}")
}

/// The number of the first entry of the page with this key.
pub(super) fn page_at(key: &[u8]) -> Option<u64> {
    str::from_utf8(key).ok()?.strip_prefix(PAGE_PREFIX)?.parse().ok()
}

/// The number of the outbox's first entry, if this record is the marker.
pub(super) fn marked_first(key: &[u8], value: &[u8]) -> Option<u64> {
    let marker = (key == MARKER_KEY.as_bytes()).then(|| stored::Outbox::decode(value));
    Some(marker?.ok()?.first)
}

/// The number of the first entry in these records. `None` if the cluster has no archive.
pub(crate) fn first_in(records: &[Entry]) -> Option<u64> {
    records.iter().find_map(|(key, value)| marked_first(key, value))
}

pub(super) struct Outbox {
    /// Each page's first number and size.
    pages: VecDeque<(u64, usize)>,
    bytes: usize,
    next: u64,
}

impl Outbox {
    /// An outbox for a cluster that has none. `next` is the number of its first entry.
    pub fn create(next: u64, batch: &mut Batch) -> Self {
        let outbox = Self { pages: VecDeque::new(), bytes: 0, next };
        outbox.put_marker(batch);
        outbox
    }

    /// The outbox in `records`, which are sorted by key.
    pub fn read(records: &[Entry]) -> Result<Option<Self>, String> {
        let Some(first) = first_in(records) else { return Ok(None) };
        let mut outbox = Self { pages: VecDeque::new(), bytes: 0, next: first };
        for (key, value) in records.iter().filter(|(key, _)| page_at(key).is_some()) {
            let page = ArchivePage::decode(&**value).ok().filter(|it| it.first == outbox.next);
            let unreadable = || format!("record \"{}\" is not the next page", key.escape_ascii());
            outbox.count(page.ok_or_else(unreadable)?.entries.len(), value.len());
        }
        Ok(Some(outbox))
    }

    /// The number that the next entry gets.
    pub fn next(&self) -> u64 {
        self.next
    }

    fn count(&mut self, entries: usize, bytes: usize) {
        self.pages.push_back((self.next, bytes));
        self.next += entries as u64;
        self.bytes += bytes;
    }

    fn put_marker(&self, batch: &mut Batch) {
        let first = self.pages.front().map_or(self.next, |page| page.0);
        batch.put(MARKER_KEY, stored::Outbox { first }.encode_to_vec());
    }

    pub fn add(&mut self, entries: Vec<ArchiveEntry>, epoch: Epoch, now: Time, batch: &mut Batch) {
        let mut entries = entries.into_iter();
        while entries.len() != 0 {
            let mut page = ArchivePage {
                first: self.next,
                epoch: epoch.0,
                time_unix_micros: now.as_micros(),
                entries: Vec::new(),
            };
            let mut bytes = 0;
            while bytes < PAGE_BYTES
                && let Some(entry) = entries.next()
            {
                bytes += entry.encoded_len();
                page.entries.push(entry);
            }
            let value = page.encode_to_vec();
            batch.put(page_key(page.first), &value);
            self.count(page.entries.len(), value.len());
        }
    }

    /// Deletes pages whose entries all come before `needed_from`.
    pub fn trim(&mut self, needed_from: u64, batch: &mut Batch) {
        let mut deleted = 0;
        while let Some(&(first, bytes)) = self.pages.front() {
            let end = self.pages.get(1).map_or(self.next, |page| page.0);
            if self.bytes <= OUTBOX_BYTES && (end > needed_from || deleted >= DELETES_AT_ONCE) {
                break;
            }
            batch.delete(page_key(first));
            self.pages.pop_front();
            self.bytes -= bytes;
            deleted += 1;
        }
        if deleted != 0 {
            self.put_marker(batch);
        }
    }
}
