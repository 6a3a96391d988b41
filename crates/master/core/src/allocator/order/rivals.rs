//! Finds the demands that compete with one that may be first only because of the progress floor.

use super::{FairQueue, in_set};
use crate::allocator::FitFilter;
use crate::share::Rank;
use crate::state::{Accounts, DominantSet};
use crate::table::{AccountKey, DemandId};

pub(crate) struct Rival {
    pub demand: DemandId,
    /// The dominant rank of the rival's side. A *side* is the account just below where two paths
    /// part, and `overtaker` is the side of the demand that is about to be served.
    pub rank: Rank,
    pub overtaker: AccountKey,
    pub overtaker_rank: Rank,
}

impl FairQueue {
    /// Whether `is_harmed` is true of a rival that passes the fit filter. It examines the first
    /// `most` rivals at each level and for each dominant resource. Call `reindex` first.
    pub fn any_rival(
        &self,
        demand: DemandId,
        (fit_filter, most): (&FitFilter, usize),
        accounts: &Accounts,
        is_harmed: impl Fn(Rival) -> bool,
    ) -> bool {
        self.overtakers(demand, accounts).any(|(overtaker, overtaker_rank)| {
            let mut dominants =
                accounts[overtaker].parent.into_iter().flat_map(|it| &self.nodes[it].children);
            dominants.any(|(dominant, sorted)| {
                let mut left = most;
                let all = sorted.by_dominant_share.passing(fit_filter);
                all.filter(|it| it.2 != overtaker).take(most).any(|(rank, _, side)| {
                    let test =
                        |demand| is_harmed(Rival { demand, rank, overtaker, overtaker_rank });
                    self.any_beneath(side, 1 << dominant, fit_filter, &mut left, &test)
                })
            })
        })
    }

    /// Whether the floor may be what puts the demand ahead of another. Call `reindex` first.
    pub fn may_overtake(&self, demand: DemandId, accounts: &Accounts) -> bool {
        self.overtakers(demand, accounts).next().is_some()
    }

    /// The accounts above the demand that the floor may have moved ahead, each with its dominant
    /// rank.
    fn overtakers(
        &self,
        demand: DemandId,
        accounts: &Accounts,
    ) -> impl Iterator<Item = (AccountKey, Rank)> {
        self.entries[demand].into_iter().flat_map(move |entry| {
            accounts.chain(entry.member).filter_map(move |account| {
                let own = self.nodes[account]
                    .sort_keys
                    .iter()
                    .find(|it| it.dominant == entry.dominant)?;
                (own.resource_rank < own.dominant_rank).then_some((account, own.dominant_rank))
            })
        })
    }

    fn any_beneath(
        &self,
        at: AccountKey,
        dominants: DominantSet,
        fit_filter: &FitFilter,
        left: &mut usize,
        test: &impl Fn(DemandId) -> bool,
    ) -> bool {
        let node = &self.nodes[at];
        let demands = in_set(&node.demands, dominants).flat_map(|(_, it)| it.passing(fit_filter));
        for (_, _, demand) in demands.take(*left) {
            *left -= 1;
            if test(demand) {
                return true;
            }
        }
        let sorted = in_set(&node.children, dominants).map(|(_, it)| &it.by_dominant_share);
        let children = sorted.flat_map(|it| it.passing(fit_filter)).map(|(_, _, child)| child);
        let mut children = node.unranked.into_iter().chain(children).take(*left);
        children.any(|child| self.any_beneath(child, dominants, fit_filter, left, test))
    }
}
