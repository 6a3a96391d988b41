//! Walks down the settled line to the want whose turn it is.

use std::cmp::Reverse;

use super::{Line, Order, Ticket, WantOrder, in_lanes};
use crate::accounts::{Accounts, Level};
use crate::allocator::floor;
use crate::allocator::rank::{Basis, Lane, Lanes, Rank};
use crate::allocator::ranking::Sweep;
use crate::allocator::sieve::Sieve;
use crate::table::{AccountKey, WantKey};

impl Line {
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
}

fn equal_split(parent: AccountKey, lane: Lane, accounts: &Accounts, basis: &Basis) -> Rank {
    let resource = basis.resource(lane).filter(|_| basis.has_floor);
    resource.map_or(0, |(name, total)| floor::equal_split(&accounts[parent], name, *total))
}
