//! The line: which want is next, by weighted, hierarchical DRF with the progress floor.
//!
//! A rank belongs to a want, at every level of the tree of accounts. It is the account's dominant
//! share, unless the account holds less than its equal split of the resource that dominates the
//! want's shape (its lane); then it is the share of that resource. Each account keeps its children
//! sorted both ways for each lane, so the next want is found in one walk down the tree.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use allot_model::Quantities;

use super::rank::{Basis, Lane, Lanes, Rank, rank};
use crate::accounts::{Accounts, Level};
use crate::table::{AccountKey, Column, WantKey};

/// What places a want in line.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub member: AccountKey,
    pub lane: Lane,
    pub priority: i32,
    pub last_served: u64,
}

type WantOrder = (Reverse<i32>, u64, WantKey);

/// A rank, then the turn at which the account was last served.
type Order = (Rank, u64, AccountKey);

#[derive(Default)]
struct Sorted {
    by_lane_share: BTreeSet<Order>,
    by_dominant_share: BTreeSet<Order>,
}

/// What an account is sorted under in its parent, for one lane.
struct Filing {
    lane: Lane,
    lane_share: Order,
    dominant_share: Order,
}

#[derive(Default)]
struct Node {
    /// For a member. No set is empty.
    wants: BTreeMap<Lane, BTreeSet<WantOrder>>,
    /// For the other levels: the children that have wants in line. No set is empty.
    children: BTreeMap<Lane, Sorted>,
    active_children: usize,
    /// A child that is alone in line, and so has been filed without working out its rank.
    unranked: Option<AccountKey>,
    filings: Vec<Filing>,
    /// Whether it is among its parent's `stale_children`.
    stale: bool,
    stale_children: Vec<AccountKey>,
    /// For a role with sub-roles: what it counts as holding, until something beneath it changes.
    scaled: Option<Quantities>,
}

impl Node {
    fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.wants.keys().chain(self.children.keys()).copied()
    }

    fn is_active(&self) -> bool {
        self.lanes().next().is_some()
    }
}

#[derive(Default)]
pub(crate) struct Line {
    nodes: Column<Node>,
    tickets: Column<Option<Ticket>>,
    /// The filed roles that have sub-roles, whose ranks depend on what is exhausted.
    parents: BTreeSet<AccountKey>,
    exhausted: Lanes,
}

impl Line {
    pub fn has(&self, want: WantKey) -> bool {
        self.tickets[want].is_some()
    }

    /// Replaces the want's ticket, if it had one.
    pub fn enter(&mut self, want: WantKey, ticket: Ticket, accounts: &Accounts) {
        self.leave(want, accounts);
        self.tickets[want] = Some(ticket);
        let wants = self.nodes[ticket.member].wants.entry(ticket.lane).or_default();
        wants.insert((Reverse(ticket.priority), ticket.last_served, want));
        self.mark_stale(ticket.member, accounts);
    }

    pub fn leave(&mut self, want: WantKey, accounts: &Accounts) {
        let Some(ticket) = self.tickets[want].take() else { return };
        let lanes = &mut self.nodes[ticket.member].wants;
        let order = (Reverse(ticket.priority), ticket.last_served, want);
        if lanes.get_mut(&ticket.lane).is_some_and(|wants| wants.remove(&order) && wants.is_empty())
        {
            lanes.remove(&ticket.lane);
        }
        self.mark_stale(ticket.member, accounts);
    }

    /// The account, and so each above it, may rank differently.
    pub fn touch(&mut self, account: AccountKey, accounts: &Accounts) {
        if let Some(filed) =
            accounts.chain(account).find(|&key| !self.nodes[key].filings.is_empty())
        {
            self.mark_stale(filed, accounts);
        }
    }

    fn mark_stale(&mut self, account: AccountKey, accounts: &Accounts) {
        for key in accounts.chain(account) {
            self.nodes[key].scaled = None;
            self.mark_for_filing(key, accounts);
        }
    }

    fn mark_for_filing(&mut self, key: AccountKey, accounts: &Accounts) {
        if let Some(parent) = accounts[key].parent
            && !std::mem::replace(&mut self.nodes[key].stale, true)
        {
            self.nodes[parent].stale_children.push(key);
        }
    }

    /// Brings the order up to date. Until then, changes only leave marks.
    pub fn settle(&mut self, accounts: &Accounts, basis: &Basis) {
        if std::mem::replace(&mut self.exhausted, basis.exhausted) != basis.exhausted {
            // The accounts above one of these are among them too.
            for role in self.parents.iter().copied().collect::<Vec<_>>() {
                self.mark_for_filing(role, accounts);
            }
        }
        self.settle_beneath(accounts.root, accounts, basis);
    }

    fn settle_beneath(&mut self, parent: AccountKey, accounts: &Accounts, basis: &Basis) {
        if self.nodes[parent].stale_children.is_empty() {
            return;
        }
        let mut stale = std::mem::take(&mut self.nodes[parent].stale_children);
        for &child in &stale {
            self.nodes[child].stale = false;
            self.settle_beneath(child, accounts, basis);
        }
        let count =
            |test: fn(&Node) -> bool| stale.iter().filter(|&&c| test(&self.nodes[c])).count();
        let active = self.nodes[parent].active_children + count(Node::is_active)
            - count(|node| !node.filings.is_empty());
        self.nodes[parent].active_children = active;
        if active > 1 {
            stale.extend(self.nodes[parent].unranked.take());
        }
        for child in stale.drain(..) {
            self.file(parent, child, accounts, basis);
        }
        self.nodes[parent].stale_children = stale;
    }

    fn file(&mut self, parent: AccountKey, child: AccountKey, accounts: &Accounts, basis: &Basis) {
        let is_alone = self.nodes[parent].active_children == 1 && self.nodes[child].is_active();
        let node = &self.nodes[child];
        if is_alone
            && self.nodes[parent].unranked == Some(child)
            && node.lanes().eq(node.filings.iter().map(|filing| filing.lane))
        {
            return;
        }
        let mut filings = std::mem::take(&mut self.nodes[child].filings);
        let siblings = &mut self.nodes[parent];
        for filing in filings.drain(..) {
            let sorted = siblings.children.entry(filing.lane).or_default();
            sorted.by_lane_share.remove(&filing.lane_share);
            sorted.by_dominant_share.remove(&filing.dominant_share);
            if sorted.by_lane_share.is_empty() {
                siblings.children.remove(&filing.lane);
            }
        }
        siblings.unranked =
            if is_alone { Some(child) } else { siblings.unranked.filter(|&c| c != child) };

        let account = &accounts[child];
        let is_active = self.nodes[child].is_active();
        if is_active && account.has_sub_roles() {
            self.parents.insert(child);
        } else {
            self.parents.remove(&child);
        }
        let dominant =
            if is_active && !is_alone { self.dominant(child, accounts, basis) } else { 0 };
        filings.extend(self.nodes[child].lanes().map(|lane| {
            let resource = basis.resource(lane);
            let share = resource
                .map(|(name, total)| rank(account.held.get(name), *total, account.weight()));
            Filing {
                lane,
                lane_share: (share.unwrap_or(Rank::MAX), account.last_served, child),
                dominant_share: (dominant, account.last_served, child),
            }
        }));
        for filing in &filings {
            let sorted = self.nodes[parent].children.entry(filing.lane).or_default();
            sorted.by_lane_share.insert(filing.lane_share);
            sorted.by_dominant_share.insert(filing.dominant_share);
        }
        self.nodes[child].filings = filings;
    }

    fn dominant(&mut self, key: AccountKey, accounts: &Accounts, basis: &Basis) -> Rank {
        let except = if accounts[key].has_sub_roles() { basis.exhausted } else { 0 };
        basis.dominant(&self.counted_holding(key, accounts, basis), accounts[key].weight(), except)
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
            return scaled.clone();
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
        self.nodes[key].scaled = Some(sum.clone());
        sum
    }

    pub fn first(&mut self, accounts: &Accounts, basis: &Basis) -> Option<WantKey> {
        self.settle(accounts, basis);
        let (mut at, mut lanes) = (accounts.root, Lanes::MAX);
        while accounts[at].level != Level::Member {
            (at, lanes) = self.first_child(at, lanes, accounts, basis)?;
        }
        let earned = self.nodes[at].wants.iter().filter(|&(lane, _)| lanes & (1 << lane) != 0);
        earned.filter_map(|(_, wants)| wants.first()).min().map(|&(_, _, want)| want)
    }

    /// The first child, and the lanes in which it is ahead of all the others. A rank earns only the
    /// shapes that it was worked out for.
    fn first_child(
        &self,
        parent: AccountKey,
        lanes: Lanes,
        accounts: &Accounts,
        basis: &Basis,
    ) -> Option<(AccountKey, Lanes)> {
        let node = &self.nodes[parent];
        if let Some(alone) = node.unranked {
            return Some((alone, lanes));
        }
        let split = |lane| equal_split(parent, lane, accounts, basis);
        let best_except = |except: Option<AccountKey>| {
            let other = |order: &&Order| Some(order.2) != except;
            (node.children.iter().filter(|&(lane, _)| lanes & (1 << lane) != 0))
                .flat_map(|(&lane, sorted)| {
                    let floor =
                        sorted.by_lane_share.iter().find(other).filter(|o| o.0 < split(lane));
                    floor.into_iter().chain(sorted.by_dominant_share.iter().find(other))
                })
                .min()
        };
        let &(_, _, winner) = best_except(None)?;
        let filings = &self.nodes[winner].filings;
        let runner_up = (filings.len() > 1).then(|| best_except(Some(winner))).flatten();
        let ahead = filings.iter().filter(|filing| {
            runner_up.is_none_or(|other| {
                filing.dominant_share < *other
                    || (filing.lane_share < *other && filing.lane_share.0 < split(filing.lane))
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
            let floor = Some(filing.lane_share).filter(|share| share.0 < split);
            floor.into_iter().chain([filing.dominant_share]).min()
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
}

/// The rank below which a child of `parent` holds less than its weighted part of a resource.
fn equal_split(parent: AccountKey, lane: Lane, accounts: &Accounts, basis: &Basis) -> Rank {
    let stakes = basis.resource(lane).map(|(name, _)| accounts[parent].children_stakes.get(name));
    rank(1, 1, stakes.filter(|_| basis.has_floor).unwrap_or(0))
}
