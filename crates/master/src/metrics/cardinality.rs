//! Limits how many series a label with user-chosen values can have. The rest are merged into one.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

pub(super) const ROLES: usize = 256;
pub(super) const FRAMEWORKS: usize = 256;
pub(super) const AGENTS: usize = 512;
pub(super) const RESOURCES: usize = 64;

/// The label value of the merged series. It cannot clash, because no name may contain a bracket.
pub(super) const OTHER: &str = "(other)";

/// Counters by name. Once `limit` names exist, new names are counted under [`OTHER`].
#[derive(Clone, Debug)]
pub(super) struct Series<K, V> {
    limit: usize,
    /// How long a series is kept after its role or framework has gone.
    linger: Duration,
    /// Each counter, with the time at which a scrape first found its owner gone.
    named: BTreeMap<K, (V, Option<Instant>)>,
    other: V,
}

impl<K: Ord + std::borrow::Borrow<str>, V: Default> Series<K, V> {
    pub(super) fn new(limit: usize, linger: Duration) -> Self {
        Self { limit, linger, named: BTreeMap::new(), other: V::default() }
    }

    pub(super) fn of(&mut self, name: K) -> &mut V {
        let is_full = self.named.len() >= self.limit;
        match self.named.entry(name) {
            Entry::Vacant(_) if is_full => &mut self.other,
            entry => {
                let (value, gone_since) = entry.or_default();
                *gone_since = None;
                value
            }
        }
    }

    /// Drops the series whose owners have gone: after `linger`, or at once if the limit is reached.
    pub(super) fn sweep(&mut self, now: Instant, is_present: impl Fn(&K) -> bool) {
        let linger = if self.named.len() >= self.limit { Duration::ZERO } else { self.linger };
        self.named.retain(|name, (_, gone_since)| {
            *gone_since = (!is_present(name)).then(|| gone_since.unwrap_or(now));
            gone_since.is_none_or(|since| now.duration_since(since) < linger)
        });
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &V)> {
        let named = self.named.iter().map(|(name, (value, _))| (name.borrow(), value));
        named.chain([(OTHER, &self.other)])
    }
}

/// The gauges for one set of labels. Several can be merged into one.
pub(super) trait Fold: Default {
    fn absorb(&mut self, other: Self);
}

/// Merges rows with the same name, keeps the `limit` rows that rank lowest, and merges the rest
/// into one row without a name. Ties go by name, so the same rows are kept from scrape to scrape.
pub(super) fn fold<K: Ord, V: Fold, R: Ord>(
    rows: impl IntoIterator<Item = (K, V)>,
    limit: usize,
    rank: impl Fn(&K, &V) -> R,
    mut before_folding: impl FnMut(&K, &mut V),
) -> Vec<(Option<K>, V)> {
    let mut by_name = BTreeMap::<K, V>::new();
    for (name, row) in rows {
        by_name.entry(name).or_default().absorb(row);
    }
    let mut rows = Vec::from_iter(by_name);
    let mut other = None::<V>;
    if rows.len() > limit {
        rows.sort_by_cached_key(|(name, row)| rank(name, row));
        for (name, mut row) in rows.drain(limit..) {
            before_folding(&name, &mut row);
            other.get_or_insert_default().absorb(row);
        }
    }
    let named = rows.into_iter().map(|(name, row)| (Some(name), row));
    named.chain(other.map(|row| (None, row))).collect()
}
