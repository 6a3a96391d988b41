//! Rank: who is furthest below their fair share. The allocator serves the lowest rank first, and
//! revocation takes from a higher rank for a lower one. Both use this one definition.
//!
//! An account's *share* of a resource is what it holds, divided by the cluster's total and by its
//! weight. Its rank is normally its *dominant share*, the largest of those shares. That is dominant
//! resource fairness (DRF). The total leaves out what is free on closed agents, which nobody can
//! be given (`Totals::in_service`).
//!
//! The *progress floor* is the one exception. If a task mainly needs a resource of which the
//! account holds less than an equal split, then for that task the account ranks by its share of
//! that resource. Suppose that A holds 80% of the memory and 5% of the cpus, and B holds 60% of the
//! cpus. For a CPU-heavy task A ranks at 5%, and goes before B. For a memory-heavy task it ranks at
//! 80%. Without the floor, A would never get the cpus that it needs in order to use its memory.

mod outlook;

use allot_model::{Quantities, ResourceName};

pub(crate) use self::outlook::{AccountSums, Outlook, is_guaranteed};
use crate::state::{Account, DominantSet, State};

/// A share divided by a weight, in units of 2^-64. Equal fractions give equal ranks.
pub(crate) type Rank = u64;

/// The resource that dominates a shape, as its position among the cluster's resources.
pub(crate) type DominantResource = u8;

/// For a demand with no shape, which ranks by dominant shares alone.
pub(crate) const NO_DOMINANT: DominantResource = 63;

/// Ranks are recomputed when a total has moved by more than one part in this many. So one agent
/// that joins thousands does not cost a visit to every demand.
const DRIFT: u64 = 256;

/// The share `amount / total`, divided by `weight`, which is in thousandths.
///
/// A result too large for a `Rank` becomes `Rank::MAX`. That happens only to an account that holds
/// all of a resource and has the lowest possible weight, 0.001.
pub(crate) fn rank(amount: u64, total: u64, weight: u64) -> Rank {
    if amount == 0 {
        return 0;
    }
    let rank = (u128::from(amount) << 64).checked_div(u128::from(total) * u128::from(weight));
    rank.map_or(0, |rank| Rank::try_from(rank).unwrap_or(Rank::MAX))
}

/// A share that may be far above one, in units of 2^-64.
pub(crate) fn fraction(amount: u64, total: u64) -> u128 {
    if amount == 0 {
        return 0;
    }
    (u128::from(amount) << 64).checked_div(total.into()).unwrap_or(0)
}

pub(crate) fn each_dominant(mut dominants: DominantSet) -> impl Iterator<Item = DominantResource> {
    std::iter::from_fn(move || {
        let dominant = (dominants != 0).then(|| dominants.trailing_zeros() as DominantResource)?;
        dominants &= dominants - 1;
        Some(dominant)
    })
}

/// The dominant share of the resources that are in service.
pub(crate) fn share_of(state: &State, amounts: &Quantities) -> f64 {
    dominant_share(amounts, &state.totals().in_service())
}

/// The largest fraction of any one resource, without a weight.
pub(crate) fn dominant_share(amounts: &Quantities, total: &Quantities) -> f64 {
    let shares = amounts.iter().map(|(name, amount)| fraction(amount, total.get(name)));
    shares.max().unwrap_or(0) as f64 / 2f64.powi(64)
}

/// The rank below which a child of `parent` has less than an equal split of a resource, by weight.
///
/// What satisfied children leave unused is split among those that wait for more. For example, four
/// children split 100 cpus at 25 each. If two of them use 10 cpus in all and want no more, the
/// other two split the remaining 90 at 45 each.
pub(crate) fn equal_split(parent: &Account, name: &ResourceName, total: u64) -> Rank {
    let left = total.saturating_sub(parent.children_satisfied_use.get(name));
    let of_all = rank(1, 1, parent.children_active_weight.get(name));
    of_all.max(rank(left, total, parent.children_waiting_weight.get(name)))
}

/// Applies the progress floor: the share of the task's dominant resource if that is below `floor`,
/// and otherwise the account's dominant share.
pub(crate) fn effective_rank(resource_rank: Rank, dominant_rank: Rank, floor: Rank) -> Rank {
    if resource_rank < floor { resource_rank } else { dominant_rank }
}

/// The cluster's totals, against which ranks are measured.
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

    /// The resource's name and total.
    pub fn resource(&self, dominant: DominantResource) -> Option<&(ResourceName, u64)> {
        self.totals.get(usize::from(dominant)).filter(|_| dominant != NO_DOMINANT)
    }

    pub fn total_of(&self, name: &ResourceName) -> u64 {
        self.totals.iter().find(|it| it.0 == *name).map_or(0, |it| it.1)
    }

    /// The resource of which the shape takes the largest fraction. The first one wins a tie.
    pub fn dominant_resource(&self, shape: &Quantities) -> DominantResource {
        let fractions = self.totals.iter().map(|(name, total)| fraction(shape.get(name), *total));
        let top = fractions.enumerate().filter(|it| it.1 != 0).rev().max_by_key(|it| it.1);
        top.map_or(NO_DOMINANT, |(at, _)| at.min(NO_DOMINANT.into()) as DominantResource)
    }

    /// The weighted dominant share.
    pub fn dominant_rank(&self, held: &Quantities, weight: u64) -> Rank {
        let ranks = self.totals.iter().map(|(name, total)| rank(held.get(name), *total, weight));
        ranks.max().unwrap_or(0)
    }

    /// The weighted share of one resource.
    pub fn resource_rank(
        &self,
        held: &Quantities,
        weight: u64,
        resource: DominantResource,
    ) -> Rank {
        self.resource(resource)
            .map_or(Rank::MAX, |(name, total)| rank(held.get(name), *total, weight))
    }

    /// The progress floor in one resource, for the children of `parent`.
    pub fn floor(&self, parent: &Account, resource: DominantResource) -> Rank {
        let resource = self.resource(resource).filter(|_| self.has_floor);
        resource.map_or(0, |(name, total)| equal_split(parent, name, *total))
    }

    /// The rank of a child of `parent` that holds `held`, for a task of this shape. The fair queue
    /// stores the three parts of this separately, so that it need not recompute them.
    pub fn rank_for(
        &self,
        parent: &Account,
        held: &Quantities,
        weight: u64,
        shape: &Quantities,
    ) -> Rank {
        let resource = self.dominant_resource(shape);
        effective_rank(
            self.resource_rank(held, weight, resource),
            self.dominant_rank(held, weight),
            self.floor(parent, resource),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: u64 = 1000;

    fn amounts(text: &str) -> Quantities {
        text.parse().unwrap()
    }

    fn basis(has_floor: bool) -> RankBasis {
        RankBasis::of(&amounts("cpus:100;mem:100GiB"), has_floor)
    }

    fn percent(share: u64) -> Rank {
        rank(share, 100, ONE)
    }

    /// A parent with this many children of weight one, which all wait for cpus and memory.
    fn parent_of(children: u64) -> Account {
        let mut parent = Account::default();
        parent.children_active_weight = amounts("cpus:1;mem:1").map(|_, _| children * ONE);
        parent.children_waiting_weight = parent.children_active_weight.clone();
        parent
    }

    #[test]
    fn equal_fractions_rank_equally_and_a_weight_divides_the_share() {
        assert_eq!(rank(1, 3, ONE), rank(3000, 9000, ONE));
        assert_eq!(rank(2, 3, 2 * ONE), rank(1, 3, ONE));
        assert!(rank(1_000_000, 3_000_001, ONE) < rank(1, 3, ONE));
        assert_eq!(rank(5, 0, ONE), 0, "a resource that the cluster lacks does not count");
        assert_eq!(rank(7, 7, 1), Rank::MAX);
    }

    #[test]
    fn the_dominant_resource_is_the_largest_fraction_and_the_first_of_equals() {
        let basis = basis(true);
        let name = |shape| basis.resource(basis.dominant_resource(&amounts(shape))).map(|it| &it.0);
        assert_eq!(name("cpus:1;mem:2GiB"), Some(&ResourceName::Mem));
        assert_eq!(name("cpus:2;mem:2GiB"), Some(&ResourceName::Cpus));
        assert_eq!(name("gpus:1"), None);
        assert_eq!(basis.dominant_rank(&amounts("cpus:5;mem:80GiB"), ONE), percent(80));
    }

    #[test]
    fn the_floor_helps_only_tasks_that_mainly_need_the_resource_that_is_short() {
        let rank = |has_floor, held, shape| {
            basis(has_floor).rank_for(&parent_of(2), &amounts(held), ONE, &amounts(shape))
        };
        assert_eq!(rank(true, "cpus:5;mem:80GiB", "cpus:4;mem:1GiB"), percent(5));
        assert_eq!(rank(true, "cpus:5;mem:80GiB", "cpus:1;mem:4GiB"), percent(80));
        assert_eq!(rank(false, "cpus:5;mem:80GiB", "cpus:4;mem:1GiB"), percent(80));
        assert_eq!(rank(true, "cpus:49;mem:80GiB", "cpus:4"), percent(49));
        assert_eq!(rank(true, "cpus:50;mem:80GiB", "cpus:4"), percent(80), "it has its half");
    }

    #[test]
    fn waiting_children_divide_what_satisfied_ones_leave() {
        let mut parent = parent_of(4);
        assert_eq!(equal_split(&parent, &ResourceName::Cpus, 100_000), percent(25));
        // Two of the four use ten cpus between them, and ask for no more.
        parent.children_waiting_weight = parent_of(2).children_waiting_weight;
        parent.children_satisfied_use = amounts("cpus:10");
        assert_eq!(equal_split(&parent, &ResourceName::Cpus, 100_000), percent(45));
    }

    #[test]
    fn a_basis_lasts_until_a_total_drifts_or_a_resource_is_added() {
        assert!(basis(true).is_close_to(&amounts("cpus:100.3;mem:100GiB")));
        assert!(!basis(true).is_close_to(&amounts("cpus:101;mem:100GiB")));
        assert!(!basis(true).is_close_to(&amounts("cpus:100;mem:100GiB;gpus:1")));
    }
}
