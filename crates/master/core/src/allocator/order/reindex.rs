//! Sorts each account that has changed under its new rank.

use super::{FairQueue, SortKey, SortKeys, Sorted, in_set, of_dominant};
use crate::allocator::MinNeed;
use crate::share::{DominantResource, RankBasis, each_dominant};
use crate::state::Accounts;
use crate::table::AccountKey;

impl FairQueue {
    /// Sorts the stale accounts again, from the bottom up.
    pub fn reindex(&mut self, accounts: &Accounts, basis: &RankBasis) {
        self.reindex_beneath(accounts.root, accounts, basis);
    }

    fn reindex_beneath(&mut self, parent: AccountKey, accounts: &Accounts, basis: &RankBasis) {
        if self.nodes[parent].stale_children.is_empty() {
            return;
        }
        let mut stale = std::mem::take(&mut self.nodes[parent].stale_children);
        let mut active = self.nodes[parent].active_children;
        for &child in &stale {
            self.reindex_beneath(child, accounts, basis);
            let node = &mut self.nodes[child];
            active = active + usize::from(node.is_active()) - usize::from(node.is_counted_active);
            node.stale = false;
            node.is_counted_active = node.is_active();
        }
        self.nodes[parent].active_children = active;
        if active > 1 {
            stale.extend(self.nodes[parent].unranked.take());
        }
        for &child in &stale {
            self.reindex_child(parent, child, accounts, basis);
        }
        stale.clear();
        let node = &self.nodes[parent];
        let filled = node.children.iter().filter(|it| !it.1.by_resource_share.is_empty());
        let dominants = match node.unranked {
            Some(alone) => self.nodes[alone].dominants,
            None => filled.map(|it| 1 << it.0).sum(),
        };
        let node = &mut self.nodes[parent];
        node.dominants = dominants;
        node.stale_children = stale;
    }

    fn reindex_child(
        &mut self,
        parent: AccountKey,
        child: AccountKey,
        accounts: &Accounts,
        basis: &RankBasis,
    ) {
        let is_active = self.nodes[child].is_active();
        let siblings = &mut self.nodes[parent];
        let is_alone = siblings.active_children == 1 && is_active;
        if is_alone && siblings.unranked == Some(child) {
            return;
        }
        siblings.unranked =
            if is_alone { Some(child) } else { siblings.unranked.filter(|&c| c != child) };

        let account = &accounts[child];
        let mut sort_keys = SortKeys::new();
        if is_active && !is_alone {
            let dominant_rank = basis.dominant_rank(&account.held, account.weight());
            sort_keys.extend(each_dominant(self.nodes[child].dominants).map(|dominant| SortKey {
                dominant,
                resource_rank: basis.resource_rank(&account.held, account.weight(), dominant),
                dominant_rank,
                last_served: account.last_served,
                account: child,
                need: self.need(child, dominant),
            }));
        }
        if sort_keys == self.nodes[child].sort_keys {
            return;
        }
        let old = std::mem::take(&mut self.nodes[child].sort_keys);
        let siblings = &mut self.nodes[parent].children;
        for gone in
            old.iter().filter(|old| sort_keys.iter().all(|new| new.dominant != old.dominant))
        {
            let sorted = of_dominant(siblings, gone.dominant);
            sorted.by_resource_share.remove(gone.resource_share());
            sorted.by_dominant_share.remove(gone.dominant_share());
        }
        for new in &sort_keys {
            let Sorted { by_resource_share, by_dominant_share } =
                of_dominant(siblings, new.dominant);
            if let Some(old) = old.iter().find(|old| old.dominant == new.dominant) {
                by_resource_share.replace(old.resource_share(), new.resource_share(), new.need);
                by_dominant_share.replace(old.dominant_share(), new.dominant_share(), new.need);
            } else {
                by_resource_share.insert(new.resource_share(), new.need);
                by_dominant_share.insert(new.dominant_share(), new.need);
            }
        }
        self.nodes[child].sort_keys = sort_keys;
    }

    /// The least that any demand beneath the account needs, among those with this dominant
    /// resource.
    pub(super) fn need(&self, key: AccountKey, dominant: DominantResource) -> MinNeed {
        let node = &self.nodes[key];
        if let Some(alone) = node.unranked {
            return self.need(alone, dominant);
        }
        let demands = in_set(&node.demands, 1 << dominant).map(|it| it.1.need());
        let children =
            in_set(&node.children, 1 << dominant).map(|it| it.1.by_resource_share.need());
        demands.chain(children).fold(MinNeed::NONE, MinNeed::or)
    }
}
