//! The fair queue: finds the waiting demand with the lowest rank, in one walk down the tree of
//! accounts.
//!
//! Under the progress floor, an account's rank depends on which resource dominates the task (see
//! `crate::share`). So for each dominant resource, each account keeps its children sorted twice: by
//! their share of that resource, and by their dominant share. A change only marks an account as
//! stale, and [`FairQueue::reindex`] sorts it again before the next walk.
//!
//! An account ranks by the plain sum of all that is beneath it, so dividing work among more
//! sub-roles or frameworks does not change its rank.

mod chunked_list;
pub(super) mod floor;
mod next;
mod reindex;
mod rivals;

use std::cmp::Reverse;

use smallvec::SmallVec;

use self::chunked_list::ChunkedList;
use super::MinNeed;
use crate::share::{self, DominantResource, Rank};
use crate::state::{Accounts, DominantSet};
use crate::table::{AccountKey, Column, DemandId};

/// What decides a demand's position in the queue.
#[derive(Clone, Copy)]
pub(crate) struct QueueEntry {
    pub member: AccountKey,
    pub dominant: DominantResource,
    pub priority: i32,
    pub last_served: u64,
    /// What the fit filter tests.
    pub need: MinNeed,
}

type DemandOrder = (Reverse<i32>, u64, DemandId);

impl QueueEntry {
    fn order(&self, demand: DemandId) -> DemandOrder {
        (Reverse(self.priority), self.last_served, demand)
    }
}

/// A rank, then the turn number at which the account was last served. The lowest goes first.
type RankOrder = (Rank, u64, AccountKey);

#[derive(Default)]
struct Sorted {
    by_resource_share: ChunkedList<RankOrder>,
    by_dominant_share: ChunkedList<RankOrder>,
}

/// What an account is sorted by among its siblings, for one dominant resource.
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
    fn order(&self, floor: Rank) -> RankOrder {
        let rank = share::effective_rank(self.resource_rank, self.dominant_rank, floor);
        (rank, self.last_served, self.account)
    }

    fn resource_share(&self) -> RankOrder {
        (self.resource_rank, self.last_served, self.account)
    }

    fn dominant_share(&self) -> RankOrder {
        (self.dominant_rank, self.last_served, self.account)
    }
}

type SortKeys = SmallVec<[SortKey; 2]>;

/// There is usually one dominant resource, which is stored inline to save a cache miss.
type ByDominant<T> = SmallVec<[(DominantResource, T); 1]>;

/// The queue's data for one account. The fields that a walk reads come first, in one cache line.
#[derive(Default)]
#[repr(C, align(64))]
struct Node {
    /// The dominant resources of the demands that wait beneath it.
    dominants: DominantSet,
    /// The only child with waiting demands, if there is just one. It needs no rank.
    unranked: Option<AccountKey>,
    active_children: usize,
    /// Whether it is among its parent's `active_children`.
    is_counted_active: bool,
    /// Whether it is among its parent's `stale_children`.
    stale: bool,
    stale_children: SmallVec<[AccountKey; 2]>,
    sort_keys: SortKeys,
    /// For a member: its waiting demands.
    demands: ByDominant<ChunkedList<DemandOrder>>,
    /// For any other account: its children that have waiting demands.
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
    /// Demands that keep their positions, but get no more turns in this round.
    skipped: Column<bool>,
    /// The number of the current *scan*. A scan is a series of walks down the tree, and remembers
    /// which demands could not have a turn, so that later walks skip them. `begin_scan` starts a
    /// new one whenever such a demand may have become able to have a turn.
    scan: u64,
    /// Remembers failed searches, so that a scan does not repeat them. For each account, it has the
    /// number of the last scan that found no demand beneath the account, and the dominant resources
    /// for which that scan looked.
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

    /// Adds the demand, or replaces its entry.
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

    /// Moves a demand that has just been served behind others of equal priority.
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

    /// Call this when a demand that could not have a turn before may have one now.
    pub fn begin_scan(&mut self) {
        self.scan += 1;
    }

    /// Notes that the account, and so each account above it, may rank differently.
    pub fn touch(&mut self, account: AccountKey, accounts: &Accounts) {
        if self.nodes[accounts.root].active_children != 0
            && let Some(is_counted_active) =
                accounts.chain(account).find(|&key| self.nodes[key].is_counted_active)
        {
            self.mark_stale(is_counted_active, accounts);
        }
    }

    fn mark_stale(&mut self, account: AccountKey, accounts: &Accounts) {
        for key in accounts.chain(account) {
            // If this account is stale already, so are all above it.
            let Some(parent) = accounts[key].parent.filter(|_| !self.nodes[key].stale) else {
                return;
            };
            self.nodes[key].stale = true;
            self.nodes[parent].stale_children.push(key);
        }
    }

    /// Whether the sorted lists agree with the entries and sort keys.
    pub fn is_consistent(&self, accounts: &Accounts) -> bool {
        accounts.iter().all(|(key, account)| {
            let node = &self.nodes[key];
            let has_right_entry =
                |&(dominant, ref demands): &(DominantResource, ChunkedList<DemandOrder>)| {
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
                let holds_just =
                    |chunked_list: &ChunkedList<RankOrder>, order: fn(&SortKey) -> RankOrder| {
                        let mut expected: Vec<_> =
                            sort_keys.clone().map(|it| (order(it), it.need)).collect();
                        expected.sort_by_key(|it| it.0);
                        chunked_list.is_consistent() && chunked_list.entries().eq(expected)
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
