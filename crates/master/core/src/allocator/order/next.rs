//! Walks down the fair queue to the demand whose turn it is.

use std::cmp::Reverse;

use super::chunked_list::Scan;
use super::{DemandOrder, FairQueue, QueueEntry, RankOrder, in_set};
use crate::allocator::FitFilter;
use crate::share::{DominantResource, RankBasis};
use crate::state::{Accounts, DominantSet, Level};
use crate::table::{AccountKey, DemandId};

impl FairQueue {
    /// The first demand that passes the fit filter and is not skipped. Call `reindex` first.
    pub fn first(
        &mut self,
        fit_filter: &FitFilter,
        accounts: &Accounts,
        basis: &RankBasis,
    ) -> Option<DemandId> {
        let scan = Scan { fit_filter, number: self.scan };
        self.first_beneath(accounts.root, DominantSet::MAX, &scan, accounts, basis)
    }

    fn first_beneath(
        &mut self,
        mut at: AccountKey,
        dominants: DominantSet,
        scan: &Scan,
        accounts: &Accounts,
        basis: &RankBasis,
    ) -> Option<DemandId> {
        while let Some(alone) = self.nodes[at].unranked {
            at = alone;
        }
        if accounts[at].level == Level::Member {
            let has_turn = |order: &DemandOrder| !self.skipped[order.2];
            let firsts = in_set(&self.nodes[at].demands, dominants)
                .filter_map(|(_, demands)| demands.first(scan, None, has_turn, |_| true));
            return firsts.min().map(|(_, _, demand)| demand);
        }
        loop {
            // `earned` is the set of dominant resources for which the child ranks first. Only its
            // demands with one of those may take this turn.
            let (child, earned) = self.first_child(at, dominants, scan, accounts, basis)?;
            if let Some(demand) = self.first_beneath(child, earned, scan, accounts, basis) {
                return Some(demand);
            }
            self.exhausted[child] = (self.scan, self.exhausted_set(child) | earned);
        }
    }

    fn exhausted_set(&self, account: AccountKey) -> DominantSet {
        let (scan, dominants) = self.exhausted[account];
        if scan == self.scan { dominants } else { 0 }
    }

    /// Returns the child with the lowest rank, and the dominant resources for which it has that
    /// lead.
    ///
    /// Under the progress floor, a child has a separate rank for each dominant resource. One that
    /// holds much memory and few cpus may rank first for CPU-heavy tasks only. The set then has
    /// only cpus, and the child may not use the turn for a memory-heavy task.
    fn first_child(
        &self,
        parent: AccountKey,
        dominants: DominantSet,
        scan: &Scan,
        accounts: &Accounts,
        basis: &RankBasis,
    ) -> Option<(AccountKey, DominantSet)> {
        let node = &self.nodes[parent];
        let floor_in = |dominant| basis.floor(&accounts[parent], dominant);
        let best_except = |except: Option<AccountKey>| {
            let mut best = None;
            let other = |order: &RankOrder| Some(order.2) != except;
            for (dominant, sorted) in in_set(&node.children, dominants & node.dominants) {
                // A child can have a turn unless this scan has already searched it in vain.
                let has_turn =
                    |order: &RankOrder| self.exhausted_set(order.2) & (1 << dominant) == 0;
                best = sorted.by_dominant_share.first(scan, best, has_turn, other).or(best);
                // If `best` is still `None`, no child has a demand with this dominant resource.
                let floor =
                    best.and_then(|_| sorted.by_resource_share.first(scan, best, has_turn, other));
                best = floor.filter(|order| order.0 < floor_in(dominant)).or(best);
            }
            best
        };
        let best @ (_, _, winner) = best_except(None)?;
        let sort_keys = &self.nodes[winner].sort_keys;
        let is_ahead_in_all = sort_keys.len() == 1 || sort_keys[0].dominant_share() == best;
        let runner_up = (!is_ahead_in_all).then(|| best_except(Some(winner))).flatten();
        let ahead = sort_keys.iter().filter(|sort_key| {
            runner_up.is_none_or(|other| {
                sort_key.dominant_share() < other
                    || (sort_key.resource_share() < other
                        && sort_key.order(floor_in(sort_key.dominant)) < other)
            })
        });
        Some((
            winner,
            dominants & ahead.map(|sort_key| 1 << sort_key.dominant).sum::<DominantSet>(),
        ))
    }

    /// How many of `others` are ahead of the demand. `None` if the demand is not in the queue.
    pub fn count_ahead(
        &self,
        demand: DemandId,
        others: impl Iterator<Item = DemandId>,
        accounts: &Accounts,
        basis: &RankBasis,
    ) -> Option<usize> {
        let order = |account: AccountKey, dominant: DominantResource| {
            let sort_key = self.nodes[account]
                .sort_keys
                .iter()
                .find(|sort_key| sort_key.dominant == dominant)?;
            Some(sort_key.order(basis.floor(&accounts[accounts[account].parent?], dominant)))
        };
        let own = self.entries[demand]?;
        let chain: Vec<_> = accounts.chain(own.member).collect();
        let is_ahead = |other: DemandId| {
            let theirs = self.entries[other]?;
            if theirs.member == own.member {
                let order = |entry: QueueEntry| (Reverse(entry.priority), entry.last_served);
                return Some(order(theirs) < order(own));
            }
            let (their_side, at) = accounts.chain(theirs.member).find_map(|account| {
                Some((
                    account,
                    chain.iter().position(|&key| Some(key) == accounts[account].parent)?,
                ))
            })?;
            Some(order(their_side, theirs.dominant)? < order(chain[at - 1], own.dominant)?)
        };
        Some(others.filter(|&other| is_ahead(other) == Some(true)).count())
    }
}
