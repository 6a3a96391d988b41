//! What waits for the keeper: committed pages, and orders.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Order;
use super::outbox::{OUTBOX_BYTES, marked_first, page_at};

/// One transaction applies about this much.
const TRANSACTION_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    /// By the number of their first entry.
    pages: BTreeMap<u64, Arc<[u8]>>,
    pub bytes: usize,
    /// Entries before this one will not arrive any more.
    first_expected: u64,
    /// An archive at this position, or beyond, has every page that has arrived.
    pub wanted_position: u64,
    /// A reader waits for the pages.
    pub is_hurried: bool,
    pub orders: Vec<Order>,
    pub is_stopping: bool,
}

impl Inbox {
    /// Takes a page or the marker. Returns whether to wake the keeper.
    pub fn add(&mut self, key: &[u8], value: &[u8]) -> bool {
        let was_empty = self.pages.is_empty();
        if let Some(first) = page_at(key) {
            self.wanted_position = self.wanted_position.max(first + 1);
            self.bytes += value.len();
            self.bytes -= self.pages.insert(first, value.into()).map_or(0, |old| old.len());
        } else if let Some(first) = marked_first(key, value) {
            self.wanted_position = self.wanted_position.max(first);
            self.first_expected = self.first_expected.max(first);
        }
        // The outbox has the same limit, so it has lost these pages too.
        while self.bytes > 2 * OUTBOX_BYTES && self.drop_first() {}
        was_empty
    }

    fn drop_first(&mut self) -> bool {
        self.pages.pop_first().map(|(_, page)| self.bytes -= page.len()).is_some()
    }

    pub fn drop_before(&mut self, position: u64) {
        while self.pages.keys().next().is_some_and(|&it| it < position) && self.drop_first() {}
    }

    /// The pages to apply next, if one begins at `position`.
    pub fn pages_from(&self, position: u64) -> Vec<Arc<[u8]>> {
        let mut bytes = 0;
        let pages = self.pages.range(position..).map(|(_, page)| page.clone());
        let fits = |page: &Arc<[u8]>| {
            bytes += page.len();
            bytes - page.len() < TRANSACTION_BYTES
        };
        if self.has_page_at(position) { pages.take_while(fits).collect() } else { Vec::new() }
    }

    pub fn has_page_at(&self, position: u64) -> bool {
        self.pages.contains_key(&position)
    }

    /// If the entry at `position` will never arrive, the next one that is here or will.
    pub fn end_of_gap(&self, position: u64) -> Option<u64> {
        let next = self.pages.range(position..).next().map_or(u64::MAX, |(&first, _)| first);
        Some(next.min(self.first_expected)).filter(|&end| end > position)
    }
}
