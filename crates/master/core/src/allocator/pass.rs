//! One pass of allocation: serves the first want in line that fits, one task at a time, until none
//! does.

use std::collections::BTreeMap;

use super::rank::Basis;
use super::search::{Shortlist, Spot};
use crate::Core;
use crate::table::WantKey;

#[derive(Default)]
struct Pass {
    shortlists: BTreeMap<WantKey, Shortlist>,
    /// Taken out of the line because they fit nowhere, and put back at the end.
    parked: Vec<WantKey>,
}

impl Core {
    pub(crate) fn allocate(&mut self) {
        if self.allocator.waiting.is_empty() {
            return self.allocator.grown.clear();
        }
        while !self.allocator.grown.is_empty() || !self.allocator.unsearched.is_empty() {
            self.run_pass();
        }
        self.send_new_offers();
    }

    fn run_pass(&mut self) {
        self.refresh_basis();
        for agent in std::mem::take(&mut self.allocator.grown) {
            self.allocator.fresh.copy(agent, &self.allocator.shelves);
        }
        let mut pass = Pass::default();
        let rest = if self.walk_line(&mut pass) {
            &self.allocator.unsearched
        } else {
            &self.allocator.waiting
        };
        let rest: Vec<_> =
            rest.iter().copied().filter(|&want| self.allocator.line.has(want)).collect();
        self.serve_among(&rest, &mut pass);
        for want in pass.parked {
            let ticket = self.ticket(want);
            self.allocator.line.enter(want, ticket, &self.accounts);
        }
        self.allocator.fresh.clear();
    }

    fn refresh_basis(&mut self) {
        if self.allocator.basis.is_close_to(&self.totals.total) {
            return;
        }
        self.allocator.basis = Basis::of(&self.totals.total);
        for want in self.allocator.waiting.clone() {
            let ticket = self.ticket(want);
            self.allocator.line.enter(want, ticket, &self.accounts);
        }
    }

    /// Hands out what has come free, in the order of the whole line. Gives up, and says so, once
    /// so many wants have not fitted that trying all of them is cheaper than ranking each.
    fn walk_line(&mut self, pass: &mut Pass) -> bool {
        let least = |counts: &BTreeMap<u64, usize>| counts.keys().next().copied().unwrap_or(0);
        loop {
            let allocator = &mut self.allocator;
            if !allocator.fresh.may_hold(least(&allocator.least_cpus), least(&allocator.least_mem))
            {
                return true;
            }
            if pass.parked.len() > 8 + allocator.waiting.len() / 32 {
                return false;
            }
            allocator.basis.exhausted = allocator.basis.lacking_in(&self.totals.free);
            let Some(want) = allocator.line.first(&self.accounts, &allocator.basis) else {
                return true;
            };
            match self.find_spot(want, pass) {
                Some(spot) => self.serve(want, spot),
                None => {
                    self.allocator.line.leave(want, &self.accounts);
                    pass.parked.push(want);
                }
            }
        }
    }

    /// No want outside `wants` fits anywhere, so only those of them that fit need ranking.
    fn serve_among(&mut self, wants: &[WantKey], pass: &mut Pass) {
        for &want in wants {
            if self.find_spot(want, pass).is_some() {
                let ticket = self.ticket(want);
                self.allocator.contenders.enter(want, ticket, &self.accounts);
            }
        }
        loop {
            let allocator = &mut self.allocator;
            allocator.basis.exhausted = allocator.basis.lacking_in(&self.totals.free);
            let Some(want) = allocator.contenders.first(&self.accounts, &allocator.basis) else {
                return;
            };
            match self.find_spot(want, pass) {
                Some(spot) => self.serve(want, spot),
                None => self.allocator.contenders.leave(want, &self.accounts),
            }
        }
    }

    fn find_spot(&mut self, want: WantKey, pass: &mut Pass) -> Option<Spot> {
        let allocator = &self.allocator;
        let shelves = if allocator.unsearched.contains(&want) {
            &allocator.shelves
        } else {
            &allocator.fresh
        };
        let spot =
            self.search(&self.wants.rows[want], shelves, pass.shortlists.entry(want).or_default());
        if spot.is_none() {
            self.allocator.unsearched.remove(&want);
        }
        spot
    }

    fn serve(&mut self, want: WantKey, spot: Spot) {
        let turn = self.allocator.next_turn();
        self.wants.rows[want].last_served = turn;
        self.accounts.mark_served(self.wants.rows[want].member, turn);
        let ticket = self.ticket(want);
        for line in [&mut self.allocator.line, &mut self.allocator.contenders] {
            if line.has(want) {
                line.enter(want, ticket, &self.accounts);
            }
        }
        let agent = &self.agents.rows[spot.agent];
        let had_filters = agent.standings.contains_key(&ticket.member);
        let resources = agent.free.pick_up_to(&spot.fit.request);
        self.grant(want, spot.agent, &resources, spot.fit.slots);
        if had_filters {
            // With the offer past the filter, the member's other wants may join it.
            self.agent_grew(spot.agent);
        }
    }
}
