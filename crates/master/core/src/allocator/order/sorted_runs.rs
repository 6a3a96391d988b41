//! A sorted list that is split into short *runs*. Each run knows the least that its entries need,
//! so a search can skip a whole run whose demands cannot use what has come free.

use std::cell::Cell;

use smallvec::SmallVec;

use crate::allocator::{FitFilter, MinNeed};

/// A run with more entries than this is halved.
const RUN: usize = 24;

/// A number that no scan has.
const NEVER: u64 = u64::MAX;

struct Run<K> {
    entries: Vec<(K, MinNeed)>,
    /// No entry of this run is above this key, and every entry of the next run is.
    top: K,
    need: MinNeed,
    /// The scan that found no usable entry in this run.
    exhausted_in: Cell<u64>,
}

fn need_of<K>(entries: &[(K, MinNeed)]) -> MinNeed {
    entries.iter().fold(MinNeed::NONE, |need, entry| need.or(entry.1))
}

impl<K: Copy> Run<K> {
    fn of(entries: Vec<(K, MinNeed)>) -> Self {
        let top = entries[entries.len() - 1].0;
        Self { need: need_of(&entries), entries, top, exhausted_in: Cell::new(NEVER) }
    }
}

/// No run is empty, unless it is the only one.
pub(crate) struct SortedRuns<K> {
    runs: SmallVec<[Run<K>; 1]>,
    /// The buffer of an emptied run, kept for the next run that is split.
    spare: Vec<(K, MinNeed)>,
}

impl<K> Default for SortedRuns<K> {
    fn default() -> Self {
        Self { runs: SmallVec::new(), spare: Vec::new() }
    }
}

/// What a search of the list looks for.
pub(crate) struct Scan<'a> {
    pub fit_filter: &'a FitFilter,
    /// While this stays the same, a run in which no entry was usable is not examined again.
    pub number: u64,
}

impl<K: Copy + Ord> SortedRuns<K> {
    pub fn is_empty(&self) -> bool {
        self.runs.first().is_none_or(|run| run.entries.is_empty())
    }

    pub fn need(&self) -> MinNeed {
        self.runs.iter().fold(MinNeed::NONE, |need, run| need.or(run.need))
    }

    pub fn entries(&self) -> impl Iterator<Item = (K, MinNeed)> {
        self.runs.iter().flat_map(|run| run.entries.iter().copied())
    }

    /// The entries that pass the filter, in order.
    pub fn passing(&self, fit_filter: &FitFilter) -> impl Iterator<Item = K> {
        let runs = self.runs.iter().filter(|run| fit_filter.passes(&run.need));
        runs.flat_map(|run| &run.entries)
            .filter(|entry| fit_filter.passes(&entry.1))
            .map(|entry| entry.0)
    }

    pub fn insert(&mut self, key: K, need: MinNeed) {
        let Some(last) = self.runs.len().checked_sub(1) else {
            self.runs.push(Run::of(vec![(key, need)]));
            return;
        };
        let at = self.runs[..last].partition_point(|run| run.top < key);
        let run = &mut self.runs[at];
        run.entries.insert(run.entries.partition_point(|entry| entry.0 < key), (key, need));
        run.top = run.top.max(key);
        run.need = run.need.or(need);
        run.exhausted_in.set(NEVER);
        if run.entries.len() > RUN {
            self.spare.reserve_exact(RUN + 1);
            self.spare.extend(run.entries.drain(RUN / 2..));
            let upper = Run::of(std::mem::take(&mut self.spare));
            *run = Run::of(std::mem::take(&mut run.entries));
            self.runs.insert(at + 1, upper);
        }
    }

    /// Removes `old` and inserts `new`. This is cheaper if the entry stays in its run.
    pub fn replace(&mut self, old: K, new: K, need: MinNeed) {
        let last = self.runs.len() - 1;
        let at = self.runs[..last].partition_point(|run| run.top < old);
        let stays =
            (at == last || new <= self.runs[at].top) && (at == 0 || self.runs[at - 1].top < new);
        let run = &mut self.runs[at];
        let from = run.entries.partition_point(|entry| entry.0 < old);
        if !stays || run.entries[from].1 != need {
            self.remove(old);
            return self.insert(new, need);
        }
        let to = run.entries.partition_point(|entry| entry.0 < new);
        if to > from {
            run.entries.copy_within(from + 1..to, from);
            run.entries[to - 1] = (new, need);
        } else {
            run.entries.copy_within(to..from, to + 1);
            run.entries[to] = (new, need);
        }
        run.top = run.top.max(new);
    }

    pub fn remove(&mut self, key: K) {
        let at = self.runs.partition_point(|run| run.top < key);
        let entries = &mut self.runs[at].entries;
        entries.remove(entries.partition_point(|entry| entry.0 < key));
        let left = entries.len();
        if self.runs.get(at + 1).is_some_and(|next| left + next.entries.len() <= RUN / 2) {
            let mut next = self.runs.remove(at + 1);
            self.runs[at].entries.append(&mut next.entries);
            self.runs[at].top = next.top;
            self.spare = next.entries;
            self.runs[at].exhausted_in.set(NEVER);
        } else if left == 0 && self.runs.len() > 1 {
            self.spare = self.runs.remove(at).entries;
            return;
        }
        self.runs[at].need = need_of(&self.runs[at].entries);
    }

    /// The first entry before `limit` that passes the filter and both tests. An entry that fails
    /// `has_turn` must fail it for the rest of the scan.
    pub fn first(
        &self,
        scan: &Scan,
        limit: Option<K>,
        has_turn: impl Fn(&K) -> bool,
        is_wanted: impl Fn(&K) -> bool,
    ) -> Option<K> {
        let is_early = |key: &K| limit.is_none_or(|limit| *key < limit);
        for run in &self.runs {
            if run.exhausted_in.get() != scan.number && scan.fit_filter.passes(&run.need) {
                let passing = run.entries.iter().filter(|entry| scan.fit_filter.passes(&entry.1));
                let mut eligible = passing.map(|entry| entry.0).filter(&has_turn).peekable();
                if eligible.peek().is_none() {
                    run.exhausted_in.set(scan.number);
                } else if let Some(key) = eligible.find(&is_wanted) {
                    return Some(key).filter(is_early);
                }
            }
            is_early(&run.top).then_some(())?;
        }
        None
    }

    pub fn is_consistent(&self) -> bool {
        let is_apart =
            |pair: &[Run<K>]| pair[1].entries.first().is_some_and(|it| pair[0].top < it.0);
        let is_summed = |run: &Run<K>| {
            run.need == need_of(&run.entries)
                && run.entries.last().map_or(self.runs.len() == 1, |last| last.0 <= run.top)
        };
        self.entries().is_sorted_by(|a, b| a.0 < b.0)
            && self.runs.windows(2).all(is_apart)
            && self.runs.iter().all(is_summed)
    }
}
