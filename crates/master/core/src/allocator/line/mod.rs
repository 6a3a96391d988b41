//! The line: which want is next, by weighted, hierarchical DRF with the progress floor.
//!
//! A rank belongs to a want, at every level of the tree of accounts. It is the account's dominant
//! share, unless the account holds less than its equal split of the resource that dominates the
//! want's shape (its lane); then it is the share of that resource. Each account keeps its children
//! sorted both ways for each lane, so the next want is found in one walk down the tree.
//!
//! An account ranks by the plain sum of all beneath it, so no way of dividing it changes its rank.
//! The floor is what keeps one sub-role's plenty of one resource from starving a sibling of another.

mod rivals;
mod settling;
mod turns;

use std::cmp::Reverse;

use smallvec::SmallVec;

pub(super) use self::rivals::Rival;
use super::rank::{Lane, Lanes, Rank};
use super::ranking::Ranking;
use super::sieve::Need;
use crate::accounts::Accounts;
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
            let Some(parent) = accounts[key].parent.filter(|_| !self.nodes[key].stale) else {
                return;
            };
            self.nodes[key].stale = true;
            self.nodes[parent].stale_children.push(key);
        }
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
