//! Sets of ports, kept as ranges.

use std::ops::RangeInclusive;

/// A set of ports. Written like `[80,31000-32000]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ports {
    /// First and last of each range: ascending, and neither overlapping nor adjacent.
    ranges: Vec<(u16, u16)>,
}

impl Ports {
    pub(crate) const NONE: Self = Self { ranges: Vec::new() };

    /// The ranges, ascending.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = RangeInclusive<u16>> {
        self.ranges.iter().map(|&(first, last)| first..=last)
    }

    /// Each port, ascending.
    pub fn iter(&self) -> impl Iterator<Item = u16> {
        self.ranges().flatten()
    }

    /// The number of ports.
    pub fn count(&self) -> u64 {
        self.ranges.iter().map(|&(first, last)| u64::from(last - first) + 1).sum()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Whether `other` has every one of these ports.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.ranges.iter().all(|&(first, last)| {
            let at = other.ranges.partition_point(|&(_, end)| end < first);
            other.ranges.get(at).is_some_and(|&(start, end)| start <= first && last <= end)
        })
    }

    /// The ports in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    /// The ports that `other` lacks.
    pub fn difference(&self, other: &Self) -> Self {
        let mut ranges = Vec::new();
        for &(first, last) in &self.ranges {
            let mut next = Some(first);
            let from = other.ranges.partition_point(|&(_, end)| end < first);
            for &(start, end) in other.ranges[from..].iter().take_while(|cut| cut.0 <= last) {
                if let Some(next) = next.filter(|&next| next < start) {
                    ranges.push((next, start - 1));
                }
                next = end.checked_add(1);
            }
            if let Some(next) = next.filter(|&next| next <= last) {
                ranges.push((next, last));
            }
        }
        Self { ranges }
    }

    /// The ports in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        self.difference(&self.difference(other))
    }

    /// The lowest `count` ports, or all if there are fewer.
    #[doc(hidden)]
    pub fn lowest(&self, mut count: u64) -> Self {
        let mut ranges = Vec::new();
        for &(first, last) in &self.ranges {
            if count == 0 {
                break;
            }
            let span = u16::try_from(count - 1).unwrap_or(u16::MAX).min(last - first);
            ranges.push((first, first + span));
            count -= u64::from(span) + 1;
        }
        Self { ranges }
    }
}

impl FromIterator<RangeInclusive<u16>> for Ports {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let filled = ranges.into_iter().filter(|range| !range.is_empty());
        let mut ranges: Vec<_> = filled.map(RangeInclusive::into_inner).collect();
        ranges.sort();
        ranges.dedup_by(|later, earlier| {
            let touches = later.0 <= earlier.1.saturating_add(1);
            if touches {
                earlier.1 = earlier.1.max(later.1);
            }
            touches
        });
        Self { ranges }
    }
}
