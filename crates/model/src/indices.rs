//! A set of task indices, which stays small because they come in runs.

use std::collections::BTreeMap;
use std::ops::Range;

/// A set of task indices, kept as ranges.
// The end, exclusive, of each run by its start. No two runs touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indices(BTreeMap<u64, u64>);

impl Indices {
    /// The first index from `index` on that is not in the set.
    pub fn next_absent(&self, index: u64) -> u64 {
        self.0.range(..=index).next_back().map_or(index, |(_, &end)| end.max(index))
    }

    /// Whether `index` is in the set.
    pub fn contains(&self, index: u64) -> bool {
        self.next_absent(index) != index
    }

    /// Adds `index`.
    pub fn insert(&mut self, index: u64) {
        if self.contains(index) {
            return;
        }
        let end = self.0.remove(&(index + 1)).unwrap_or(index + 1);
        match self.0.range_mut(..index).next_back() {
            Some((_, before)) if *before == index => *before = end,
            _ => _ = self.0.insert(index, end),
        }
    }

    /// The runs of consecutive indices, ascending.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(&start, &end)| start..end)
    }

    /// The indices in `range` that are not in the set, ascending.
    pub fn gaps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut next = range.start;
        std::iter::from_fn(move || {
            let start = Some(self.next_absent(next)).filter(|&start| start < range.end)?;
            next = self.0.range(start..).next().map_or(range.end, |(&end, _)| end.min(range.end));
            Some(start..next)
        })
    }

    /// The indices that `other` lacks.
    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        Self(
            self.ranges().flat_map(|run| other.gaps(run)).map(|run| (run.start, run.end)).collect(),
        )
    }

    /// The indices in `range`.
    pub fn of(range: Range<u64>) -> Self {
        Self(Some((range.start, range.end)).filter(|_| !range.is_empty()).into_iter().collect())
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    /// The lengths of the gaps and the runs in turn, which are small numbers.
    pub fn to_lengths(&self) -> Vec<u64> {
        let mut last = 0;
        let edges = self.0.iter().flat_map(|(&start, &end)| [start, end]);
        edges.map(|edge| edge - std::mem::replace(&mut last, edge)).collect()
    }

    /// `None` unless they describe a set of indices below `limit`.
    pub fn from_lengths(lengths: &[u64], limit: u64) -> Option<Self> {
        let (mut ranges, mut end) = (BTreeMap::new(), 0u64);
        for pair in lengths.chunks(2) {
            let &[gap, run @ 1..=u64::MAX] = pair else { return None };
            let start = end.checked_add(gap).filter(|_| gap > 0 || ranges.is_empty())?;
            end = start.checked_add(run).filter(|&end| end <= limit)?;
            ranges.insert(start, end);
        }
        Some(Self(ranges))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_the_set_survives_its_encoding() {
        let mut set = Indices::default();
        [2, 0, 7, 1, 5, 1, 8].into_iter().for_each(|index| set.insert(index));
        assert_eq!(set.to_lengths(), [0, 3, 2, 1, 1, 2]);
        assert_eq!([0, 3, 5, 7].map(|index| set.next_absent(index)), [3, 3, 6, 9]);
        assert_eq!(set.count(), 6);
        assert_eq!(Indices::from_lengths(&set.to_lengths(), 9), Some(set));
        for bad in [&[0, 10][..], &[1], &[1, 0], &[0, 1, 0, 1], &[u64::MAX, 1]] {
            assert_eq!(Indices::from_lengths(bad, 9), None, "{bad:?}");
        }
    }
}
