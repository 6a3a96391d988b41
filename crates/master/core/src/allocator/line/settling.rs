//! Files each account that has changed under its new rank.

use super::{Filing, Filings, Line, Sorted, in_lanes, of_lane};
use crate::accounts::Accounts;
use crate::allocator::rank::{Basis, Lane, Rank, each_lane, rank};
use crate::allocator::sieve::Need;
use crate::table::AccountKey;

impl Line {
    /// Brings the order up to date. Until then, changes only leave marks.
    pub fn settle(&mut self, accounts: &Accounts, basis: &Basis) {
        self.settle_beneath(accounts.root, accounts, basis);
    }

    fn settle_beneath(&mut self, parent: AccountKey, accounts: &Accounts, basis: &Basis) {
        if self.nodes[parent].stale_children.is_empty() {
            return;
        }
        let mut stale = std::mem::take(&mut self.nodes[parent].stale_children);
        let mut active = self.nodes[parent].active_children;
        for &child in &stale {
            self.settle_beneath(child, accounts, basis);
            let node = &mut self.nodes[child];
            active = active + usize::from(node.is_active()) - usize::from(node.counted);
            (node.stale, node.counted) = (false, node.is_active());
        }
        self.nodes[parent].active_children = active;
        if active > 1 {
            stale.extend(self.nodes[parent].unranked.take());
        }
        for &child in &stale {
            self.file(parent, child, accounts, basis);
        }
        stale.clear();
        let node = &self.nodes[parent];
        let filled = node.children.iter().filter(|it| !it.1.by_lane_share.is_empty());
        let lanes = match node.unranked {
            Some(alone) => self.nodes[alone].lanes,
            None => filled.map(|it| 1 << it.0).sum(),
        };
        let node = &mut self.nodes[parent];
        (node.lanes, node.stale_children) = (lanes, stale);
    }

    fn file(&mut self, parent: AccountKey, child: AccountKey, accounts: &Accounts, basis: &Basis) {
        let is_active = self.nodes[child].is_active();
        let siblings = &mut self.nodes[parent];
        let is_alone = siblings.active_children == 1 && is_active;
        if is_alone && siblings.unranked == Some(child) {
            return;
        }
        siblings.unranked =
            if is_alone { Some(child) } else { siblings.unranked.filter(|&c| c != child) };

        let (account, is_ranked) = (&accounts[child], is_active && !is_alone);
        let mut filings = Filings::new();
        if is_ranked {
            let dominant = basis.dominant(&account.held, account.weight());
            filings.extend(each_lane(self.nodes[child].lanes).map(|lane| {
                let resource = basis.resource(lane);
                let share = resource
                    .map(|(name, total)| rank(account.held.get(name), *total, account.weight()));
                Filing {
                    lane,
                    lane_rank: share.unwrap_or(Rank::MAX),
                    dominant_rank: dominant,
                    last_served: account.last_served,
                    account: child,
                    need: self.need(child, lane),
                }
            }));
        }
        if filings == self.nodes[child].filings {
            return;
        }
        let old = std::mem::take(&mut self.nodes[child].filings);
        let siblings = &mut self.nodes[parent].children;
        for gone in old.iter().filter(|old| filings.iter().all(|new| new.lane != old.lane)) {
            let sorted = of_lane(siblings, gone.lane);
            sorted.by_lane_share.remove(gone.lane_share());
            sorted.by_dominant_share.remove(gone.dominant_share());
        }
        for new in &filings {
            let Sorted { by_lane_share, by_dominant_share } = of_lane(siblings, new.lane);
            if let Some(old) = old.iter().find(|old| old.lane == new.lane) {
                by_lane_share.replace(old.lane_share(), new.lane_share(), new.need);
                by_dominant_share.replace(old.dominant_share(), new.dominant_share(), new.need);
            } else {
                by_lane_share.insert(new.lane_share(), new.need);
                by_dominant_share.insert(new.dominant_share(), new.need);
            }
        }
        self.nodes[child].filings = filings;
    }

    /// The least that the account's wants in one lane need.
    pub(super) fn need(&self, key: AccountKey, lane: Lane) -> Need {
        let node = &self.nodes[key];
        if let Some(alone) = node.unranked {
            return self.need(alone, lane);
        }
        let wants = in_lanes(&node.wants, 1 << lane).map(|it| it.1.need());
        let children = in_lanes(&node.children, 1 << lane).map(|it| it.1.by_lane_share.need());
        wants.chain(children).fold(Need::OF_NOBODY, Need::or)
    }
}
