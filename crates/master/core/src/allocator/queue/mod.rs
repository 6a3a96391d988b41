//! The line: which demand is next, by weighted, hierarchical DRF with the progress floor.
//!
//! A rank belongs to a demand, at every level of the tree of accounts. It is the account's dominant
//! share, unless the account holds less than its equal split of the resource that dominates the
//! want's shape (its lane); then it is the share of that resource. Each account keeps its children
//! sorted both ways for each lane, so the next want is found in one walk down the tree.
//!
//! An account ranks by the plain sum of all beneath it, so no way of dividing it changes its rank.
//! The floor is what keeps one sub-role's plenty of one resource from starving a sibling of another.

mod reindex;
mod rivals;
mod turns;

use std::cmp::Reverse;

use smallvec::SmallVec;

pub(super) use self::rivals::Rival;
use super::fit_filter::MinNeed;
use super::rank::{DominantResource, DominantSet, Rank};
use super::sorted_runs::SortedRuns;
use crate::accounts::Accounts;
use crate::table::{AccountKey, Column, DemandId};

/// What places a demand in line.
#[derive(Clone, Copy)]
pub(crate) struct QueueEntry {
    pub member: AccountKey,
    pub dominant: DominantResource,
    pub priority: i32,
    pub last_served: u64,
    pub need: MinNeed,
}

type DemandOrder = (Reverse<i32>, u64, DemandId);

impl QueueEntry {
    fn order(&self, demand: DemandId) -> DemandOrder {
        (Reverse(self.priority), self.last_served, demand)
    }
}

/// A rank, then the turn at which the account was last served.
type Order = (Rank, u64, AccountKey);

#[derive(Default)]
struct Sorted {
    by_resource_share: SortedRuns<Order>,
    by_dominant_share: SortedRuns<Order>,
}

/// What an account is sorted under in its parent, for one lane.
#[derive(Clone, Copy, PartialEq)]
struct SortKey {
    dominant: DominantResource,
    resource_rank: Rank,
    dominant_rank: Rank,
    last_served: u64,
    account: AccountKey,
    need: MinNeed,
}

impl SortKey {
    fn resource_share(&self) -> Order {
        (self.resource_rank, self.last_served, self.account)
    }

    fn dominant_share(&self) -> Order {
        (self.dominant_rank, self.last_served, self.account)
    }
}

type SortKeys = SmallVec<[SortKey; 2]>;

/// Mostly there is one lane, and then nothing more need be fetched to reach it.
type ByDominant<T> = SmallVec<[(DominantResource, T); 1]>;

/// The fields keep this order in memory, so that a walk past a node fetches only its start.
#[derive(Default)]
#[repr(C, align(64))]
struct Node {
    /// Those in which it has wants in line.
    dominants: DominantSet,
    /// A child that is alone in line, and so is neither ranked nor filed.
    unranked: Option<AccountKey>,
    active_children: usize,
    /// Whether it is among its parent's `active_children`.
    counted: bool,
    /// Whether it is among its parent's `stale_children`.
    stale: bool,
    stale_children: SmallVec<[AccountKey; 2]>,
    sort_keys: SortKeys,
    /// For a member.
    demands: ByDominant<SortedRuns<DemandOrder>>,
    /// For the other levels: the children that have wants in line.
    children: ByDominant<Sorted>,
}

impl Node {
    fn is_active(&self) -> bool {
        self.dominants != 0
    }
}

#[inline]
fn of_dominant<T: Default>(all: &mut ByDominant<T>, dominant: DominantResource) -> &mut T {
    let at = all.iter().position(|it| it.0 == dominant).unwrap_or_else(|| {
        all.reserve_exact(1);
        all.push((dominant, T::default()));
        all.len() - 1
    });
    &mut all[at].1
}

fn in_set<T>(
    all: &[(DominantResource, T)],
    dominants: DominantSet,
) -> impl Iterator<Item = (DominantResource, &T)> {
    all.iter().filter(move |it| dominants & (1 << it.0) != 0).map(|it| (it.0, &it.1))
}

#[derive(Default)]
pub(crate) struct FairQueue {
    nodes: Column<Node>,
    entries: Column<Option<QueueEntry>>,
    /// Wants that keep their places, and have no more turns until they are let back.
    skipped: Column<bool>,
    /// Rises whenever a demand may have a turn that could have none before.
    scan: u64,
    /// For each account: a sweep, and the lanes in which that has found nothing more beneath it.
    exhausted: Column<(u64, DominantSet)>,
}

impl FairQueue {
    pub fn entry(&self, demand: DemandId) -> Option<QueueEntry> {
        self.entries[demand]
    }

    /// Whether the demand may have a turn.
    pub fn has(&self, demand: DemandId) -> bool {
        self.entries[demand].is_some() && !self.skipped[demand]
    }

    /// Replaces the demand's ticket, if it had one.
    pub fn enter(&mut self, demand: DemandId, entry: QueueEntry, accounts: &Accounts) {
        let old = self.take_entry(demand);
        if old.is_none_or(|old| (old.dominant, old.need) != (entry.dominant, entry.need)) {
            self.begin_scan();
        }
        self.entries[demand] = Some(entry);
        let node = &mut self.nodes[entry.member];
        of_dominant(&mut node.demands, entry.dominant).insert(entry.order(demand), entry.need);
        node.dominants |= 1 << entry.dominant;
        self.mark_stale(entry.member, accounts);
    }

    /// The demand has been served at this turn.
    pub fn send_to_back(&mut self, demand: DemandId, last_served: u64, accounts: &Accounts) {
        let Some(old) = self.entries[demand] else { return };
        let new = QueueEntry { last_served, ..old };
        self.entries[demand] = Some(new);
        let demands = of_dominant(&mut self.nodes[old.member].demands, old.dominant);
        demands.replace(old.order(demand), new.order(demand), old.need);
        self.mark_stale(old.member, accounts);
    }

    pub fn leave(&mut self, demand: DemandId, accounts: &Accounts) {
        if let Some(entry) = self.take_entry(demand) {
            self.skipped[demand] = false;
            self.mark_stale(entry.member, accounts);
        }
    }

    fn take_entry(&mut self, demand: DemandId) -> Option<QueueEntry> {
        let entry = self.entries[demand].take()?;
        let node = &mut self.nodes[entry.member];
        let demands = of_dominant(&mut node.demands, entry.dominant);
        demands.remove(entry.order(demand));
        if demands.is_empty() {
            node.dominants &= !(1 << entry.dominant);
        }
        Some(entry)
    }

    pub fn set_skipped(&mut self, demand: DemandId, skipped: bool) {
        self.skipped[demand] = skipped;
    }

    /// Due when wants are let back from the bench, or the sieve lets more through.
    pub fn begin_scan(&mut self) {
        self.scan += 1;
    }

    /// The account, and so each above it, may rank differently.
    pub fn touch(&mut self, account: AccountKey, accounts: &Accounts) {
        if self.nodes[accounts.root].active_children != 0
            && let Some(counted) = accounts.chain(account).find(|&key| self.nodes[key].counted)
        {
            self.mark_stale(counted, accounts);
        }
    }

    fn mark_stale(&mut self, account: AccountKey, accounts: &Accounts) {
        for key in accounts.chain(account) {
            // Then so are all above it.
            let Some(parent) = accounts[key].parent.filter(|_| !self.nodes[key].stale) else {
                return;
            };
            self.nodes[key].stale = true;
            self.nodes[parent].stale_children.push(key);
        }
    }

    /// Whether each settled account is filed as it says, under the need of the demands beneath it.
    pub fn is_consistent(&self, accounts: &Accounts) -> bool {
        accounts.iter().all(|(key, account)| {
            let node = &self.nodes[key];
            let has_right_entry =
                |&(dominant, ref demands): &(DominantResource, SortedRuns<DemandOrder>)| {
                    demands.is_consistent()
                        && demands.entries().all(|(order, need)| {
                            self.entries[order.2].is_some_and(|it| {
                                (it.member, it.dominant, it.order(order.2), it.need)
                                    == (key, dominant, order, need)
                            }) && !self.skipped[order.2]
                        })
                };
            let is_indexed = |(dominant, sorted): &(DominantResource, Sorted)| {
                let sort_keys = account.children.iter().flat_map(|&it| &self.nodes[it].sort_keys);
                let sort_keys = sort_keys.filter(|it| it.dominant == *dominant);
                let holds_just = |sorted_runs: &SortedRuns<Order>, order: fn(&SortKey) -> Order| {
                    let mut due: Vec<_> =
                        sort_keys.clone().map(|it| (order(it), it.need)).collect();
                    due.sort_by_key(|it| it.0);
                    sorted_runs.is_consistent() && sorted_runs.entries().eq(due)
                };
                holds_just(&sorted.by_resource_share, |it| it.resource_share())
                    && holds_just(&sorted.by_dominant_share, |it| it.dominant_share())
            };
            node.demands.iter().all(has_right_entry)
                && node.children.iter().all(is_indexed)
                && (node.stale
                    || node.sort_keys.iter().all(|it| it.need == self.need(key, it.dominant)))
        })
    }
}
