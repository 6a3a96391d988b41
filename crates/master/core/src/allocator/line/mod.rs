//! The line: which want is next, by weighted, hierarchical DRF with the progress floor.
//!
//! A rank belongs to a want, at every level of the tree of accounts. It is the account's dominant
//! share, unless the account holds less than its equal split of the resource that dominates the
//! want's shape (its lane); then it is the share of that resource. Each account keeps its children
//! sorted both ways for each lane, so the next want is found in one walk down the tree.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use allot_model::Quantities;
use smallvec::SmallVec;

use super::rank::{Basis, Lane, Lanes, Rank, rank};
use super::ranking::{Ranking, Sweep};
use super::sieve::{Need, Sieve};
use crate::accounts::{Accounts, Level};
use crate::table::{AccountKey, Column, WantKey};

/// What places a want in line.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub member: AccountKey,
    pub lane: Lane,
    pub priority: i32,
    pub last_served: u64,
    pub need: Need,
}

type WantOrder = (Reverse<i32>, u64, WantKey);

impl Ticket {
    fn order(&self, want: WantKey) -> WantOrder {
        (Reverse(self.priority), self.last_served, want)
    }
}

/// A rank, then the turn at which the account was last served.
type Order = (Rank, u64, AccountKey);

#[derive(Default)]
struct Sorted {
    by_lane_share: Ranking<Order>,
    by_dominant_share: Ranking<Order>,
}

/// What an account is sorted under in its parent, for one lane.
#[derive(Clone, Copy, PartialEq)]
struct Filing {
    lane: Lane,
    lane_rank: Rank,
    dominant_rank: Rank,
    last_served: u64,
    account: AccountKey,
    need: Need,
}

impl Filing {
    fn lane_share(&self) -> Order {
        (self.lane_rank, self.last_served, self.account)
    }

    fn dominant_share(&self) -> Order {
        (self.dominant_rank, self.last_served, self.account)
    }
}

type Filings = SmallVec<[Filing; 2]>;

/// Mostly there is one lane, and then nothing more need be fetched to reach it.
type ByLane<T> = SmallVec<[(Lane, T); 1]>;

/// The fields keep this order in memory, so that a walk past a node fetches only its start.
#[derive(Default)]
#[repr(C, align(64))]
struct Node {
    /// Those in which it has wants in line.
    lanes: Lanes,
    /// A child that is alone in line, and so is neither ranked nor filed.
    unranked: Option<AccountKey>,
    active_children: usize,
    /// Whether it is among its parent's `active_children`.
    counted: bool,
    /// Whether it is among its parent's `stale_children`.
    stale: bool,
    /// For a role with sub-roles: what it counts as holding, until something beneath it changes.
    scaled: Option<Box<Quantities>>,
    stale_children: SmallVec<[AccountKey; 2]>,
    filings: Filings,
    /// For a member.
    wants: ByLane<Ranking<WantOrder>>,
    /// For the other levels: the children that have wants in line.
    children: ByLane<Sorted>,
}

impl Node {
    fn is_active(&self) -> bool {
        self.lanes != 0
    }
}

fn each(mut lanes: Lanes) -> impl Iterator<Item = Lane> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| lanes.trailing_zeros() as Lane)?;
        lanes &= lanes - 1;
        Some(lane)
    })
}

#[inline]
fn of_lane<T: Default>(all: &mut ByLane<T>, lane: Lane) -> &mut T {
    let at = all.iter().position(|it| it.0 == lane).unwrap_or_else(|| {
        all.reserve_exact(1);
        all.push((lane, T::default()));
        all.len() - 1
    });
    &mut all[at].1
}

fn in_lanes<T>(all: &[(Lane, T)], lanes: Lanes) -> impl Iterator<Item = (Lane, &T)> {
    all.iter().filter(move |it| lanes & (1 << it.0) != 0).map(|it| (it.0, &it.1))
}

#[derive(Default)]
pub(crate) struct Line {
    nodes: Column<Node>,
    tickets: Column<Option<Ticket>>,
    /// Wants that keep their places, and have no more turns until they are let back.
    benched: Column<bool>,
    /// Rises whenever a want may have a turn that could have none before.
    sweep: u64,
    /// For each account: a sweep, and the lanes in which that has found nothing more beneath it.
    spent: Column<(u64, Lanes)>,
    /// The ranked roles that have sub-roles, whose ranks depend on what is exhausted.
    parents: BTreeSet<AccountKey>,
    exhausted: Lanes,
}

impl Line {
    pub fn ticket(&self, want: WantKey) -> Option<Ticket> {
        self.tickets[want]
    }

    /// Whether the want may have a turn.
    pub fn has(&self, want: WantKey) -> bool {
        self.tickets[want].is_some() && !self.benched[want]
    }

    /// Replaces the want's ticket, if it had one.
    pub fn enter(&mut self, want: WantKey, ticket: Ticket, accounts: &Accounts) {
        let old = self.take_ticket(want);
        if old.is_none_or(|old| (old.lane, old.need) != (ticket.lane, ticket.need)) {
            self.begin_sweep();
        }
        self.tickets[want] = Some(ticket);
        let node = &mut self.nodes[ticket.member];
        of_lane(&mut node.wants, ticket.lane).insert(ticket.order(want), ticket.need);
        node.lanes |= 1 << ticket.lane;
        self.mark_stale(ticket.member, accounts);
    }

    /// The want has been served at this turn.
    pub fn send_to_back(&mut self, want: WantKey, last_served: u64, accounts: &Accounts) {
        let Some(old) = self.tickets[want] else { return };
        let new = Ticket { last_served, ..old };
        self.tickets[want] = Some(new);
        let wants = of_lane(&mut self.nodes[old.member].wants, old.lane);
        wants.replace(old.order(want), new.order(want), old.need);
        self.mark_stale(old.member, accounts);
    }

    pub fn leave(&mut self, want: WantKey, accounts: &Accounts) {
        if let Some(ticket) = self.take_ticket(want) {
            self.benched[want] = false;
            self.mark_stale(ticket.member, accounts);
        }
    }

    fn take_ticket(&mut self, want: WantKey) -> Option<Ticket> {
        let ticket = self.tickets[want].take()?;
        let node = &mut self.nodes[ticket.member];
        let wants = of_lane(&mut node.wants, ticket.lane);
        wants.remove(ticket.order(want));
        if wants.is_empty() {
            node.lanes &= !(1 << ticket.lane);
        }
        Some(ticket)
    }

    /// Whether wants that fit nowhere may stay in line. They may not where they would count toward
    /// a parent role's rank as able to grow. The line must be settled.
    pub fn may_bench(&self) -> bool {
        self.parents.is_empty()
    }

    pub fn bench(&mut self, want: WantKey, benched: bool) {
        self.benched[want] = benched;
    }

    /// Due when wants are let back from the bench, or the sieve lets more through.
    pub fn begin_sweep(&mut self) {
        self.sweep += 1;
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
            if self.nodes[key].stale {
                return;
            }
            self.nodes[key].scaled = None;
            self.mark_for_filing(key, accounts);
        }
    }

    fn mark_for_filing(&mut self, key: AccountKey, accounts: &Accounts) {
        if !self.nodes[key].stale
            && let Some(parent) = accounts[key].parent
        {
            self.nodes[key].stale = true;
            self.nodes[parent].stale_children.push(key);
        }
    }

    /// Brings the order up to date. Until then, changes only leave marks.
    pub fn settle(&mut self, accounts: &Accounts, basis: &Basis) {
        if std::mem::replace(&mut self.exhausted, basis.exhausted) != basis.exhausted {
            for role in self.parents.iter().copied().collect::<Vec<_>>() {
                accounts.chain(role).for_each(|key| self.mark_for_filing(key, accounts));
            }
        }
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
        if is_ranked && account.has_sub_roles() {
            self.parents.insert(child);
        } else if !self.parents.is_empty() {
            self.parents.remove(&child);
        }
        let mut filings = Filings::new();
        if is_ranked {
            let dominant = self.dominant(child, accounts, basis);
            filings.extend(each(self.nodes[child].lanes).map(|lane| {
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
    fn need(&self, key: AccountKey, lane: Lane) -> Need {
        let node = &self.nodes[key];
        if let Some(alone) = node.unranked {
            return self.need(alone, lane);
        }
        let wants = in_lanes(&node.wants, 1 << lane).map(|it| it.1.need());
        let children = in_lanes(&node.children, 1 << lane).map(|it| it.1.by_lane_share.need());
        wants.chain(children).fold(Need::OF_NOBODY, Need::or)
    }

    fn dominant(&mut self, key: AccountKey, accounts: &Accounts, basis: &Basis) -> Rank {
        let account = &accounts[key];
        if !account.has_sub_roles() {
            return basis.dominant(&account.held, account.weight(), 0);
        }
        basis.dominant(
            &self.counted_holding(key, accounts, basis),
            account.weight(),
            basis.exhausted,
        )
    }

    /// Hierarchical DRF: the children that can still grow count only up to the lowest share among
    /// them. With a plain sum, one child's plenty would starve its sibling.
    fn counted_holding(
        &mut self,
        key: AccountKey,
        accounts: &Accounts,
        basis: &Basis,
    ) -> Quantities {
        if !accounts[key].has_sub_roles() || !self.nodes[key].is_active() {
            return accounts[key].held.clone();
        }
        if let Some(scaled) = &self.nodes[key].scaled {
            return Quantities::clone(scaled);
        }
        let children: Vec<_> = (accounts[key].children.iter())
            .map(|&child| {
                let held = self.counted_holding(child, accounts, basis);
                let can_grow = self.nodes[child].is_active();
                (can_grow.then(|| basis.dominant(&held, accounts[child].weight(), 0)), held)
            })
            .collect();
        let lowest = children.iter().filter_map(|&(share, _)| share).min().unwrap_or(0);
        let mut sum = Quantities::default();
        for (share, held) in children {
            sum += &match share.filter(|&share| share > lowest) {
                Some(share) => {
                    held.map(|_, it| (it as f64 * lowest as f64 / share as f64).round() as u64)
                }
                None => held,
            };
        }
        self.nodes[key].scaled = Some(Box::new(sum.clone()));
        sum
    }

    /// The first want that passes the sieve and is not benched. The line must be settled.
    pub fn first(&mut self, sieve: &Sieve, accounts: &Accounts, basis: &Basis) -> Option<WantKey> {
        let sweep = Sweep { sieve, number: self.sweep };
        self.first_beneath(accounts.root, Lanes::MAX, &sweep, accounts, basis)
    }

    fn first_beneath(
        &mut self,
        mut at: AccountKey,
        lanes: Lanes,
        sweep: &Sweep,
        accounts: &Accounts,
        basis: &Basis,
    ) -> Option<WantKey> {
        while let Some(alone) = self.nodes[at].unranked {
            at = alone;
        }
        if accounts[at].level == Level::Member {
            let is_alive = |order: &WantOrder| !self.benched[order.2];
            let firsts = in_lanes(&self.nodes[at].wants, lanes)
                .filter_map(|(_, wants)| wants.first(sweep, None, is_alive, |_| true));
            return firsts.min().map(|(_, _, want)| want);
        }
        loop {
            let (child, earned) = self.first_child(at, lanes, sweep, accounts, basis)?;
            if let Some(want) = self.first_beneath(child, earned, sweep, accounts, basis) {
                return Some(want);
            }
            self.spent[child] = (self.sweep, self.spent_lanes(child) | earned);
        }
    }

    fn spent_lanes(&self, account: AccountKey) -> Lanes {
        let (sweep, lanes) = self.spent[account];
        if sweep == self.sweep { lanes } else { 0 }
    }

    /// The first child, and the lanes in which it is ahead of all the others. A rank earns only the
    /// shapes that it was worked out for.
    fn first_child(
        &self,
        parent: AccountKey,
        lanes: Lanes,
        sweep: &Sweep,
        accounts: &Accounts,
        basis: &Basis,
    ) -> Option<(AccountKey, Lanes)> {
        let node = &self.nodes[parent];
        let split = |lane| equal_split(parent, lane, accounts, basis);
        let best_except = |except: Option<AccountKey>| {
            let (mut best, other) = (None, |order: &Order| Some(order.2) != except);
            for (lane, sorted) in in_lanes(&node.children, lanes & node.lanes) {
                let is_alive = |order: &Order| self.spent_lanes(order.2) & (1 << lane) == 0;
                best = sorted.by_dominant_share.first(sweep, best, is_alive, other).or(best);
                // Without a `best`, this lane has nobody at all.
                let floor =
                    best.and_then(|_| sorted.by_lane_share.first(sweep, best, is_alive, other));
                best = floor.filter(|order| order.0 < split(lane)).or(best);
            }
            best
        };
        let best @ (_, _, winner) = best_except(None)?;
        let filings = &self.nodes[winner].filings;
        let is_ahead_in_all = filings.len() == 1 || filings[0].dominant_share() == best;
        let runner_up = (!is_ahead_in_all).then(|| best_except(Some(winner))).flatten();
        let ahead = filings.iter().filter(|filing| {
            runner_up.is_none_or(|other| {
                filing.dominant_share() < other
                    || (filing.lane_share() < other && filing.lane_share().0 < split(filing.lane))
            })
        });
        Some((winner, lanes & ahead.map(|filing| 1 << filing.lane).sum::<Lanes>()))
    }

    /// How many of `others` are ahead of the want where their paths part, if it is in line.
    pub fn count_ahead(
        &self,
        want: WantKey,
        others: impl Iterator<Item = WantKey>,
        accounts: &Accounts,
        basis: &Basis,
    ) -> Option<usize> {
        let order = |account: AccountKey, lane: Lane| {
            let filing = self.nodes[account].filings.iter().find(|filing| filing.lane == lane)?;
            let split = equal_split(accounts[account].parent?, lane, accounts, basis);
            let floor = Some(filing.lane_share()).filter(|share| share.0 < split);
            floor.into_iter().chain([filing.dominant_share()]).min()
        };
        let own = self.tickets[want]?;
        let chain: Vec<_> = accounts.chain(own.member).collect();
        let is_ahead = |other: WantKey| {
            let theirs = self.tickets[other]?;
            if theirs.member == own.member {
                let order = |ticket: Ticket| (Reverse(ticket.priority), ticket.last_served);
                return Some(order(theirs) < order(own));
            }
            let (their_side, at) = accounts.chain(theirs.member).find_map(|account| {
                Some((
                    account,
                    chain.iter().position(|&key| Some(key) == accounts[account].parent)?,
                ))
            })?;
            Some(order(their_side, theirs.lane)? < order(chain[at - 1], own.lane)?)
        };
        Some(others.filter(|&other| is_ahead(other) == Some(true)).count())
    }

    /// Whether each settled account is filed as it says, under the need of the wants beneath it.
    pub fn is_sound(&self, accounts: &Accounts) -> bool {
        accounts.iter().all(|(key, account)| {
            let node = &self.nodes[key];
            let is_ticketed = |&(lane, ref wants): &(Lane, Ranking<WantOrder>)| {
                wants.is_sound()
                    && wants.entries().all(|(order, need)| {
                        self.tickets[order.2].is_some_and(|it| {
                            (it.member, it.lane, it.order(order.2), it.need)
                                == (key, lane, order, need)
                        }) && !self.benched[order.2]
                    })
            };
            let is_filed = |(lane, sorted): &(Lane, Sorted)| {
                let filings = account.children.iter().flat_map(|&it| &self.nodes[it].filings);
                let filings = filings.filter(|it| it.lane == *lane);
                let holds_just = |ranking: &Ranking<Order>, order: fn(&Filing) -> Order| {
                    let mut due: Vec<_> = filings.clone().map(|it| (order(it), it.need)).collect();
                    due.sort_by_key(|it| it.0);
                    ranking.is_sound() && ranking.entries().eq(due)
                };
                holds_just(&sorted.by_lane_share, |it| it.lane_share())
                    && holds_just(&sorted.by_dominant_share, |it| it.dominant_share())
            };
            node.wants.iter().all(is_ticketed)
                && node.children.iter().all(is_filed)
                && (node.stale || node.filings.iter().all(|it| it.need == self.need(key, it.lane)))
        })
    }
}

/// The rank below which a child of `parent` holds less than its weighted part of a resource.
fn equal_split(parent: AccountKey, lane: Lane, accounts: &Accounts, basis: &Basis) -> Rank {
    let stakes = basis.resource(lane).map(|(name, _)| accounts[parent].children_stakes.get(name));
    rank(1, 1, stakes.filter(|_| basis.has_floor).unwrap_or(0))
}
