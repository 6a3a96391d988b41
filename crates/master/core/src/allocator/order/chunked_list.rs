//! A sorted list that is split into short chunks. Each chunk knows the least that its entries need,
//! so a search can skip a whole chunk whose demands cannot use what has come free.

use std::cell::Cell;

use smallvec::SmallVec;

use crate::allocator::{FitFilter, MinNeed};

/// A chunk with more entries than this is halved.
const CHUNK: usize = 24;

/// A number that no scan has.
const NEVER: u64 = u64::MAX;

struct Chunk<K> {
    entries: Vec<(K, MinNeed)>,
    /// No entry of this chunk is above this key, and every entry of the next chunk is.
    top: K,
    need: MinNeed,
    /// The scan that found no usable entry in this chunk.
    exhausted_in: Cell<u64>,
}

fn need_of<K>(entries: &[(K, MinNeed)]) -> MinNeed {
    entries.iter().fold(MinNeed::NONE, |need, entry| need.or(entry.1))
}

impl<K: Copy> Chunk<K> {
    fn of(entries: Vec<(K, MinNeed)>) -> Self {
        let top = entries[entries.len() - 1].0;
        Self { need: need_of(&entries), entries, top, exhausted_in: Cell::new(NEVER) }
    }
}

/// No chunk is empty, unless it is the only one.
pub(crate) struct ChunkedList<K> {
    chunks: SmallVec<[Chunk<K>; 1]>,
    /// The buffer of an emptied chunk, kept for the next chunk that is split.
    spare: Vec<(K, MinNeed)>,
}

impl<K> Default for ChunkedList<K> {
    fn default() -> Self {
        Self { chunks: SmallVec::new(), spare: Vec::new() }
    }
}

/// What a search of the list looks for.
pub(crate) struct Scan<'a> {
    pub fit_filter: &'a FitFilter,
    /// While this stays the same, a chunk in which no entry was usable is not examined again.
    pub number: u64,
}

impl<K: Copy + Ord> ChunkedList<K> {
    pub fn is_empty(&self) -> bool {
        self.chunks.first().is_none_or(|chunk| chunk.entries.is_empty())
    }

    pub fn need(&self) -> MinNeed {
        self.chunks.iter().fold(MinNeed::NONE, |need, chunk| need.or(chunk.need))
    }

    pub fn entries(&self) -> impl Iterator<Item = (K, MinNeed)> {
        self.chunks.iter().flat_map(|chunk| chunk.entries.iter().copied())
    }

    /// The entries that pass the fit filter, in order.
    pub fn passing(&self, fit_filter: &FitFilter) -> impl Iterator<Item = K> {
        let chunks = self.chunks.iter().filter(|chunk| fit_filter.passes(&chunk.need));
        chunks
            .flat_map(|chunk| &chunk.entries)
            .filter(|entry| fit_filter.passes(&entry.1))
            .map(|entry| entry.0)
    }

    pub fn insert(&mut self, key: K, need: MinNeed) {
        let Some(last) = self.chunks.len().checked_sub(1) else {
            self.chunks.push(Chunk::of(vec![(key, need)]));
            return;
        };
        let at = self.chunks[..last].partition_point(|chunk| chunk.top < key);
        let chunk = &mut self.chunks[at];
        chunk.entries.insert(chunk.entries.partition_point(|entry| entry.0 < key), (key, need));
        chunk.top = chunk.top.max(key);
        chunk.need = chunk.need.or(need);
        chunk.exhausted_in.set(NEVER);
        if chunk.entries.len() > CHUNK {
            self.spare.reserve_exact(CHUNK + 1);
            self.spare.extend(chunk.entries.drain(CHUNK / 2..));
            let upper = Chunk::of(std::mem::take(&mut self.spare));
            *chunk = Chunk::of(std::mem::take(&mut chunk.entries));
            self.chunks.insert(at + 1, upper);
        }
    }

    /// Removes `old` and inserts `new`. This is cheaper if the entry stays in its chunk.
    pub fn replace(&mut self, old: K, new: K, need: MinNeed) {
        let last = self.chunks.len() - 1;
        let at = self.chunks[..last].partition_point(|chunk| chunk.top < old);
        let stays = (at == last || new <= self.chunks[at].top)
            && (at == 0 || self.chunks[at - 1].top < new);
        let chunk = &mut self.chunks[at];
        let from = chunk.entries.partition_point(|entry| entry.0 < old);
        if !stays || chunk.entries[from].1 != need {
            self.remove(old);
            return self.insert(new, need);
        }
        let to = chunk.entries.partition_point(|entry| entry.0 < new);
        if to > from {
            chunk.entries.copy_within(from + 1..to, from);
            chunk.entries[to - 1] = (new, need);
        } else {
            chunk.entries.copy_within(to..from, to + 1);
            chunk.entries[to] = (new, need);
        }
        chunk.top = chunk.top.max(new);
    }

    pub fn remove(&mut self, key: K) {
        let at = self.chunks.partition_point(|chunk| chunk.top < key);
        let entries = &mut self.chunks[at].entries;
        entries.remove(entries.partition_point(|entry| entry.0 < key));
        let left = entries.len();
        if self.chunks.get(at + 1).is_some_and(|next| left + next.entries.len() <= CHUNK / 2) {
            let mut next = self.chunks.remove(at + 1);
            self.chunks[at].entries.append(&mut next.entries);
            self.chunks[at].top = next.top;
            self.spare = next.entries;
            self.chunks[at].exhausted_in.set(NEVER);
        } else if left == 0 && self.chunks.len() > 1 {
            self.spare = self.chunks.remove(at).entries;
            return;
        }
        self.chunks[at].need = need_of(&self.chunks[at].entries);
    }

    /// The first entry before `limit` that passes the fit filter and both tests. An entry that
    /// fails `has_turn` must fail it for the rest of the scan.
    pub fn first(
        &self,
        scan: &Scan,
        limit: Option<K>,
        has_turn: impl Fn(&K) -> bool,
        is_wanted: impl Fn(&K) -> bool,
    ) -> Option<K> {
        let is_early = |key: &K| limit.is_none_or(|limit| *key < limit);
        for chunk in &self.chunks {
            if chunk.exhausted_in.get() != scan.number && scan.fit_filter.passes(&chunk.need) {
                let passing = chunk.entries.iter().filter(|entry| scan.fit_filter.passes(&entry.1));
                let mut eligible = passing.map(|entry| entry.0).filter(&has_turn).peekable();
                if eligible.peek().is_none() {
                    chunk.exhausted_in.set(scan.number);
                } else if let Some(key) = eligible.find(&is_wanted) {
                    return Some(key).filter(is_early);
                }
            }
            is_early(&chunk.top).then_some(())?;
        }
        None
    }

    pub fn is_consistent(&self) -> bool {
        let is_apart =
            |pair: &[Chunk<K>]| pair[1].entries.first().is_some_and(|it| pair[0].top < it.0);
        let is_summed = |chunk: &Chunk<K>| {
            chunk.need == need_of(&chunk.entries)
                && chunk.entries.last().map_or(self.chunks.len() == 1, |last| last.0 <= chunk.top)
        };
        self.entries().is_sorted_by(|a, b| a.0 < b.0)
            && self.chunks.windows(2).all(is_apart)
            && self.chunks.iter().all(is_summed)
    }
}
