//! A set of task indices, stored as ranges so that millions of consecutive ones take little space.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::{Invalid, limits};

/// A set of task indices, kept as ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indices {
    /// Maps the start of each range to its exclusive end. No two ranges touch.
    runs: BTreeMap<u64, u64>,
    count: u64,
}

impl Indices {
    /// The most ranges that a user may choose.
    pub const CHOSEN_RANGES: usize = 10_000;

    /// The indices that a user has chosen, as each range's first and last index.
    pub fn chosen(ranges: impl ExactSizeIterator<Item = (u64, u64)>) -> Result<Self, Invalid> {
        Invalid::unless_within("ranges of indices", ranges.len(), Self::CHOSEN_RANGES)?;
        let mut set = Self::default();
        for (first, last) in ranges {
            if last < first {
                return Err(Invalid::new(format!("{first}-{last} is empty; write {last}-{first}")));
            }
            if last >= limits::DEMAND_COUNT {
                return Err(Invalid::new(format!("an index is below {}", limits::DEMAND_COUNT)));
            }
            set.insert_all(&Self::of(first..last + 1));
        }
        Ok(set)
    }

    fn of_runs(runs: BTreeMap<u64, u64>) -> Self {
        Self { count: runs.iter().map(|(start, end)| end - start).sum(), runs }
    }

    /// The first index from `index` on that is not in the set.
    pub fn next_absent(&self, index: u64) -> u64 {
        self.runs.range(..=index).next_back().map_or(index, |(_, &end)| end.max(index))
    }

    /// Whether `index` is in the set.
    pub fn contains(&self, index: u64) -> bool {
        self.next_absent(index) != index
    }

    /// Adds `index`.
    pub fn insert(&mut self, index: u64) {
        if !self.contains(index) {
            self.fill_gap(index..index + 1);
        }
    }

    /// Adds all of `other`.
    pub fn insert_all(&mut self, other: &Self) {
        for gap in other.without(self).ranges() {
            self.fill_gap(gap);
        }
    }

    /// Adds a range of which no index is in the set yet.
    fn fill_gap(&mut self, gap: Range<u64>) {
        self.count += gap.end - gap.start;
        let end = self.runs.remove(&gap.end).unwrap_or(gap.end);
        match self.runs.range_mut(..gap.start).next_back() {
            Some((_, before)) if *before == gap.start => *before = end,
            _ => _ = self.runs.insert(gap.start, end),
        }
    }

    /// Takes `index` out, and says whether it was in the set.
    pub fn remove(&mut self, index: u64) -> bool {
        let run = self.runs.range(..=index).next_back().filter(|&(_, &end)| index < end);
        let Some((&start, &end)) = run else { return false };
        self.runs.remove(&start);
        self.runs.extend([(start, index), (index + 1, end)].into_iter().filter(|it| it.0 < it.1));
        self.count -= 1;
        true
    }

    /// Takes the lowest index out.
    pub fn pop_first(&mut self) -> Option<u64> {
        self.first().inspect(|&index| _ = self.remove(index))
    }

    /// The runs of consecutive indices, ascending.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs.iter().map(|(&start, &end)| start..end)
    }

    /// The indices in `range` that are not in the set, ascending.
    pub fn gaps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut next = range.start;
        std::iter::from_fn(move || {
            let start = Some(self.next_absent(next)).filter(|&start| start < range.end)?;
            next =
                self.runs.range(start..).next().map_or(range.end, |(&end, _)| end.min(range.end));
            Some(start..next)
        })
    }

    /// The indices that `other` lacks.
    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        Self::of_runs(
            self.ranges().flat_map(|run| other.gaps(run)).map(|run| (run.start, run.end)).collect(),
        )
    }

    /// The indices in `range`.
    pub fn of(range: Range<u64>) -> Self {
        Self::of_runs(
            Some((range.start, range.end)).filter(|_| !range.is_empty()).into_iter().collect(),
        )
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// How many are below `limit`. The cost grows only with the runs that are not.
    pub fn count_below(&self, limit: u64) -> u64 {
        let above = self.runs.iter().rev().take_while(|&(_, &end)| end > limit);
        self.count - above.map(|(&start, end)| end - start.max(limit)).sum::<u64>()
    }

    /// The lowest index.
    pub fn first(&self) -> Option<u64> {
        self.runs.keys().next().copied()
    }

    /// One more than the highest index, or 0.
    pub fn end(&self) -> u64 {
        self.runs.values().next_back().copied().unwrap_or(0)
    }

    /// The stored form: the lengths of the gaps and the ranges, alternately. `{2, 3, 4, 9}` is `[2,
    /// 3, 4, 1]`.
    pub fn to_lengths(&self) -> Vec<u64> {
        let mut last = 0;
        let edges = self.runs.iter().flat_map(|(&start, &end)| [start, end]);
        edges.map(|edge| edge - std::mem::replace(&mut last, edge)).collect()
    }

    /// The reverse of [`to_lengths`](Self::to_lengths). `None` if the lengths are malformed, or an
    /// index would reach `limit`.
    pub fn from_lengths(lengths: &[u64], limit: u64) -> Option<Self> {
        let mut ranges = BTreeMap::new();
        let mut end = 0u64;
        for pair in lengths.chunks(2) {
            let &[gap, run @ 1..=u64::MAX] = pair else { return None };
            let start = end.checked_add(gap).filter(|_| gap > 0 || ranges.is_empty())?;
            end = start.checked_add(run).filter(|&end| end <= limit)?;
            ranges.insert(start, end);
        }
        Some(Self::of_runs(ranges))
    }
}

/// Reads `2,4-5`. Spaces may separate the ranges too.
impl FromStr for Indices {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let range = |word: &str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            first.parse().ok().zip(last.parse().ok())
        };
        let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|it| !it.is_empty());
        match words.map(range).collect::<Option<Vec<_>>>() {
            Some(ranges) if !ranges.is_empty() => Self::chosen(ranges.into_iter()),
            _ => Err(Invalid::value("indices", text, "write numbers and ranges, such as 2,4-5")),
        }
    }
}

impl fmt::Display for Indices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.ranges().map(|it| crate::display::range(it.start, it.end - 1));
        f.pad(&Vec::from_iter(ranges).join(","))
    }
}

impl FromIterator<u64> for Indices {
    fn from_iter<I: IntoIterator<Item = u64>>(indices: I) -> Self {
        let mut set = Self::default();
        indices.into_iter().for_each(|index| set.insert(index));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_change_agrees_with_a_plain_set() {
        let of_bits = |bits: u64| Indices::from_iter((0..6).filter(|at| bits >> at & 1 == 1));
        for (bits, other) in (0..64).flat_map(|bits| (0..64).map(move |other| (bits, other))) {
            let mut set = of_bits(bits);
            set.insert_all(&of_bits(other));
            assert_eq!(set, of_bits(bits | other));
            assert_eq!(set.without(&of_bits(other)), of_bits(bits & !other));

            let (mut set, index) = (of_bits(bits), other % 7);
            assert_eq!(set.count_below(index), u64::from((bits % (1 << index)).count_ones()));
            assert_eq!(set.remove(index), bits >> index & 1 == 1);
            assert_eq!(set, of_bits(bits & !(1 << index)));
        }
    }

    #[test]
    fn a_list_as_people_type_it_reads_like_a_clean_one() {
        for text in ["2,4-6", " 4-5, 2 ,5-6,", "2 4\r\n5\n6"] {
            assert_eq!(text.parse::<Indices>().unwrap().to_string(), "2,4-6");
        }
        for text in ["", "a", "1-", "-1", "5-4", "1 - 3", "0-15:4", "18446744073709551615"] {
            assert!(text.parse::<Indices>().is_err(), "{text}");
        }
    }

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
