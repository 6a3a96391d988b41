//! Shares as integers, and the capacity that they are fractions of.

use allot_model::{Quantities, ResourceName};

/// A share divided by a weight, in units of 2^-64. Equal fractions give equal ranks.
pub(crate) type Rank = u64;

/// The resource that dominates a shape, as its place among the cluster's resources.
pub(crate) type DominantResource = u8;

/// A set of lanes, one bit for each.
pub(crate) type DominantSet = u64;

/// For a demand with no shape, which ranks by dominant shares alone.
pub(crate) const NO_DOMINANT: DominantResource = 63;

/// Ranks are worked out anew when capacity has moved by more than one part in this many. So one
/// agent joining thousands does not cost a visit to every demand.
const DRIFT: u64 = 256;

/// Weights are in thousandths, so the limit is met only by the whole cluster at the least weight.
pub(crate) fn rank(amount: u64, total: u64, weight: u64) -> Rank {
    if amount == 0 {
        return 0;
    }
    let rank = (u128::from(amount) << 64).checked_div(u128::from(total) * u128::from(weight));
    rank.map_or(0, |rank| Rank::try_from(rank).unwrap_or(Rank::MAX))
}

/// A share that may be far above one, in units of 2^-64.
pub(crate) fn fraction(amount: u64, total: u64) -> u128 {
    (u128::from(amount) << 64).checked_div(total.into()).unwrap_or(0)
}

pub(crate) fn each_dominant(mut dominants: DominantSet) -> impl Iterator<Item = DominantResource> {
    std::iter::from_fn(move || {
        let dominant = (dominants != 0).then(|| dominants.trailing_zeros() as DominantResource)?;
        dominants &= dominants - 1;
        Some(dominant)
    })
}

/// The largest fraction of any one resource, for showing.
pub(crate) fn dominant_share(amounts: &Quantities, total: &Quantities) -> f64 {
    let shares = amounts.iter().map(|(name, amount)| fraction(amount, total.get(name)));
    shares.max().unwrap_or(0) as f64 / 2f64.powi(64)
}

/// The capacity that ranks are measured against.
#[derive(Default)]
pub(crate) struct RankBasis {
    totals: Vec<(ResourceName, u64)>,
    /// Whether the progress floor applies.
    pub has_floor: bool,
}

impl RankBasis {
    pub fn of(total: &Quantities, has_floor: bool) -> Self {
        let totals = total.iter().map(|(name, amount)| (name.clone(), amount)).collect();
        Self { totals, has_floor }
    }

    pub fn is_close_to(&self, total: &Quantities) -> bool {
        total.iter().count() == self.totals.len()
            && self.totals.iter().all(|(name, old)| old.abs_diff(total.get(name)) <= old / DRIFT)
    }

    pub fn resource(&self, dominant: DominantResource) -> Option<&(ResourceName, u64)> {
        self.totals.get(usize::from(dominant)).filter(|_| dominant != NO_DOMINANT)
    }

    pub fn total_of(&self, name: &ResourceName) -> u64 {
        self.totals.iter().find(|it| it.0 == *name).map_or(0, |it| it.1)
    }

    pub fn dominant_resource(&self, shape: &Quantities) -> DominantResource {
        let ranks = self.totals.iter().map(|(name, total)| fraction(shape.get(name), *total));
        let top =
            ranks.enumerate().filter(|&(_, rank)| rank != 0).rev().max_by_key(|&(_, rank)| rank);
        top.map_or(NO_DOMINANT, |(dominant, _)| {
            dominant.min(NO_DOMINANT.into()) as DominantResource
        })
    }

    /// The weighted dominant share.
    pub fn dominant_rank(&self, held: &Quantities, weight: u64) -> Rank {
        let ranks = self.totals.iter().map(|(name, total)| rank(held.get(name), *total, weight));
        ranks.max().unwrap_or(0)
    }
}
