//! One pass of allocation: serves the first want in line that fits, one task at a time, until none
//! does.
//!
//! A pass is made of rounds, because a rescind can free something for a want that was already
//! tried. Wants are served where they are last only once no round has anything left to give.

use std::collections::BTreeMap;

use allot_model::Time;

use super::Allocator;
use super::fresh::{EFFORT_OF_A_MISS, EFFORT_OF_A_PLACEMENT};
use super::rank::Basis;
use super::search::{Scope, Search, Shortlist, Spot};
use super::sieve::{ALWAYS, OVERDUE, Sieve};
use crate::small_map::SmallMap;
use crate::table::{AgentKey, WantKey};
use crate::{Core, Placement};

/// Agents with a reservation for the want's role that each search tries first.
const RESERVED_TRIED: usize = 4;

#[derive(Default)]
struct Round {
    even_if_last: bool,
    shortlists: BTreeMap<WantKey, Shortlist>,
    /// They fit nowhere, and have no more turns in this round.
    benched: Vec<WantKey>,
    /// Overdue wants whose turn has come and gone, in the order of the line.
    overlooked: Vec<WantKey>,
    /// Wants that fit only where they are last, and whether that was on an agent that had not grown.
    last_resort: BTreeMap<WantKey, bool>,
}

impl Core {
    pub(crate) fn allocate(&mut self) {
        let (mut last_resort, mut grown) = (BTreeMap::<WantKey, bool>::new(), Vec::new());
        while !self.allocator.waiting.is_empty() {
            self.notice_met_guarantees();
            let mut round = Round::default();
            if !self.allocator.grown.is_empty() || !self.allocator.unsearched.is_empty() {
                self.refresh_basis();
                self.gather_all();
                let fresh = self.allocator.take_grown();
                self.run_round(&fresh, &mut round);
                grown = if grown.is_empty() { fresh } else { [grown, fresh].concat() };
            } else if !last_resort.is_empty() {
                round.even_if_last = true;
                last_resort.retain(|want, _| self.allocator.waiting.contains(want));
                self.allocator
                    .unsearched
                    .extend(last_resort.iter().filter(|(_, all)| **all).map(|(w, _)| w));
                self.stock_fresh(&std::mem::take(&mut grown));
                self.serve_among(
                    std::mem::take(&mut last_resort).into_keys().collect(),
                    &mut round,
                );
            } else {
                break;
            }
            self.allocator.fresh.clear(&self.agents);
            self.allocator.plans.clear();
            for (want, all) in round.last_resort {
                *last_resort.entry(want).or_default() |= all;
            }
        }
        self.allocator.take_grown();
        self.allocator.line.settle(&self.accounts, &self.allocator.basis);
    }

    fn stock_fresh(&mut self, agents: &[AgentKey]) {
        for &agent in agents {
            if let Some(stock) = self.allocator.shelves.stock(agent) {
                self.allocator.fresh.add(agent, stock, &self.agents);
            }
        }
    }

    fn run_round(&mut self, fresh: &[AgentKey], round: &mut Round) {
        self.stock_fresh(fresh);
        self.grow_open_offers_later(fresh);
        self.walk_line(round);
        let rest = &self.allocator.unsearched;
        let rest = rest.iter().chain(self.allocator.growable.keys()).copied();
        let rest = rest.filter(|&want| self.allocator.line.has(want)).collect();
        self.serve_among(rest, round);
        for &want in &round.benched {
            self.allocator.line.bench(want, false);
            if self.allocator.overdue.contains(&want) {
                self.note_fruitless_turn(want);
            }
        }
        self.allocator.growable.clear();
    }

    /// An open offer can grow by less than its minimum, which the shelves would not turn up.
    fn grow_open_offers_later(&mut self, fresh: &[AgentKey]) {
        for &agent in fresh.iter().filter(|&&agent| self.allocator.fresh.shelves.has(agent)) {
            for number in self.agents.rows[agent].offers.values() {
                let offer = &self.offers.rows[number];
                if let Some(&want) = self.frameworks.rows[offer.framework].open.get(&offer.member) {
                    self.allocator.growable.entry(want).or_default().push(agent);
                }
            }
        }
    }

    fn refresh_basis(&mut self) {
        if !self.allocator.basis.is_close_to(&self.totals.total) {
            self.allocator.basis =
                Basis::of(&self.totals.total, self.settings.protections.progress_floor);
            for want in self.allocator.waiting.clone() {
                self.reenter_line(want);
            }
        }
    }

    /// Whether a fresh agent may have the least that any want needs.
    fn is_anything_fresh(&self) -> bool {
        let least = |counts: &SmallMap<u64, usize>| counts.keys().next().copied().unwrap_or(0);
        let Allocator { fresh, least_cpus, least_mem, .. } = &self.allocator;
        fresh.sieve.may_hold(least(least_cpus), least(least_mem))
    }

    /// Hands out what has come free, in the order of the whole line.
    fn walk_line(&mut self, round: &mut Round) {
        if !self.is_anything_fresh() {
            return;
        }
        for want in self.allocator.unsearched.iter().copied().collect::<Vec<_>>() {
            self.update_need(want);
        }
        self.allocator.line.begin_sweep();
        while self.is_anything_fresh() {
            let overdue = if self.has_place_for_earmark() { OVERDUE } else { 0 };
            let Allocator { line, basis, fresh, .. } = &mut self.allocator;
            line.settle(&self.accounts, basis);
            let forced = ALWAYS | overdue;
            if std::mem::replace(&mut fresh.sieve.forced, forced) != forced {
                line.begin_sweep();
            }
            let Some(want) = line.first(&fresh.sieve, &self.accounts, basis) else { break };
            if self.take_turn(want, round) {
                self.allocator.fresh.spend(EFFORT_OF_A_PLACEMENT);
            } else {
                self.allocator.line.bench(want, true);
                self.allocator.fresh.spend(EFFORT_OF_A_MISS);
                round.benched.push(want);
            }
        }
    }

    /// No want outside `wants` fits anywhere, so only those of them that fit need ranking.
    fn serve_among(&mut self, mut wants: Vec<WantKey>, round: &mut Round) {
        wants.retain(|&want| {
            self.find_spot(want, round).is_some() || self.may_reclaim_allowance(want, round)
        });
        if wants.is_empty() {
            return;
        }
        if !round.even_if_last {
            let overdue = self.allocator.overdue.iter().copied();
            wants.extend(
                overdue.filter(|&want| self.allocator.line.has(want) && self.may_earmark_for(want)),
            );
        }
        for want in wants {
            let ticket = self.ticket(want);
            self.allocator.contenders.enter(want, ticket, &self.accounts);
        }
        loop {
            let Allocator { contenders, basis, .. } = &mut self.allocator;
            contenders.settle(&self.accounts, basis);
            let Some(want) = contenders.first(&Sieve::OPEN, &self.accounts, basis) else {
                return;
            };
            if !self.take_turn(want, round) {
                self.allocator.contenders.leave(want, &self.accounts);
            }
        }
    }

    fn may_reclaim_allowance(&self, want: WantKey, round: &Round) -> bool {
        let row = &self.wants.rows[want];
        let has_claims = !self.offers.ripe.is_empty() || !row.earmarks.is_empty();
        has_claims
            && !round.even_if_last
            && self.allowance(row.member).blocking(row.demand.shape.amounts()).is_some()
    }

    /// Serves the want once, unless it must yield to a rival, or this would pass over a want that is
    /// due an earmark. False if the want fits nowhere.
    fn take_turn(&mut self, want: WantKey, round: &mut Round) -> bool {
        let spot = self.find_spot(want, round).or_else(|| {
            let row =
                Some(&self.wants.rows[want]).filter(|_| self.may_reclaim_allowance(want, round))?;
            let blocker = self.allowance(row.member).blocking(row.demand.shape.amounts())?.account;
            self.reclaim_allowance(want, blocker)
        });
        let Some(spot) = spot else {
            round.overlooked.extend(self.may_earmark_for(want).then_some(want));
            return false;
        };
        if self.yields_contested_resource(want, spot.agent) {
            return true;
        }
        let member = self.wants.rows[want].member;
        let passed =
            round.overlooked.iter().position(|&it| self.would_pass_over(it, member, &spot));
        // What a guarantee lends is not for an earmark to keep from its owner.
        match passed.filter(|_| self.wants.rows[want].open || !self.is_guaranteed(want)) {
            Some(at) => {
                self.add_earmark(round.overlooked.remove(at), spot.agent);
                self.review_stall(spot.agent);
            }
            None => {
                self.restart_claim(want);
                let agent = spot.agent;
                self.serve(want, spot, self.now);
                self.plan_on(want, agent);
            }
        }
        true
    }

    /// Takes the floor from the want for a moment, if that is not to earn it this turn.
    fn yields_contested_resource(&mut self, want: WantKey, agent: AgentKey) -> bool {
        let Allocator { line, contenders, basis, .. } = &self.allocator;
        let line = if contenders.has(want) { contenders } else { line };
        let yields = basis.has_floor && self.is_contested(line, want, agent);
        if yields {
            self.lose_contest(want);
        }
        yields
    }

    fn find_spot(&mut self, key: WantKey, round: &mut Round) -> Option<Spot> {
        let (allocator, want) = (&self.allocator, &self.wants.rows[key]);
        let is_new = allocator.unsearched.contains(&key);
        let shape = want.demand.shape.amounts();
        if !is_new
            && !want.open
            && !allocator.fresh.sieve.may_hold(shape.cpu_millis(), shape.mem_bytes())
        {
            return None;
        }
        let scope = if is_new { Scope::All } else { Scope::Fresh };
        self.prepare_search(key, scope);
        let (allocator, want) = (&self.allocator, &self.wants.rows[key]);
        let allowance = self.allowance(want.member);
        let is_blocked = allowance.blocking(want.demand.shape.amounts()).is_some();
        let search = Search::new(self, want, &allowance, round.even_if_last);
        let reserved = self
            .accounts
            .chain(want.member)
            .flat_map(|role| &self.accounts[role].reserved_on)
            .copied();
        let spot = if is_blocked {
            search.sample(reserved)
        } else {
            let also: Vec<_> = reserved
                .filter(|&agent| allocator.shelves.has(agent))
                .take(RESERVED_TRIED)
                .collect();
            let planned = allocator.plans.agent_of(key).filter(|_| also.is_empty());
            if let Some(spot) = planned.and_then(|it| search.spot(it)).filter(|it| !it.fit.reclaims)
            {
                return Some(spot);
            }
            let mut unlisted = Shortlist::default();
            let shortlist = round.shortlists.get_mut(&key).unwrap_or(&mut unlisted);
            let spot = search.among(scope, &also, shortlist).or_else(|| {
                // Only now, and only if it has not been tried there.
                let framework = &self.frameworks.rows[want.framework];
                let everywhere =
                    framework.offers.iter().filter(|_| want.open && (is_new || round.even_if_last));
                let here = allocator.growable.get(&key).into_iter().flatten().rev().copied();
                search.sample(here.chain(everywhere.map(|number| self.offers.rows[number].agent)))
            });
            if !unlisted.is_empty() {
                round.shortlists.insert(key, unlisted);
            }
            spot
        };
        let search = search.even_if_avoided();
        let spot = spot.or_else(|| search.among_avoided());
        if spot.is_none() {
            if search.fits_where_last.get() {
                *round.last_resort.entry(key).or_default() |= is_new;
            }
            if is_blocked || search.met_quota.get() {
                self.throttle(key, &allowance);
            }
            if self.allocator.unsearched.remove(&key) {
                self.update_need(key);
            }
        }
        spot
    }

    pub(super) fn serve(&mut self, want: WantKey, spot: Spot, held_since: Time) {
        let (turn, agent) = (self.allocator.next_turn(), spot.agent);
        let row = &mut self.wants.rows[want];
        (row.last_served, row.earmarks_tried) = (turn, 0);
        let (framework, member) = (row.framework, row.member);
        self.accounts.mark_served(member, turn);
        self.send_to_back(want, turn);
        self.note_progress(want);
        let piece = self.make_room(want, agent, &spot.fit.request);
        if self.settings.trace_placements {
            let row = &self.wants.rows[want];
            self.out.trace(Placement {
                framework: self.frameworks.rows[framework].record.id.clone(),
                role: self.accounts[member].role.clone(),
                demand: (!row.open).then(|| row.demand.key.clone()),
                agent: self.agents.rows[agent].info.id.clone(),
                resources: piece.resources.clone(),
            });
        }
        let lanes = self.allocator.line.ticket(want).map_or(0, |it| 1 << it.lane);
        self.grant(want, agent, &piece, spot.fit.slots, held_since).lanes |= lanes;
        self.note_served(want, agent, &piece.resources);
        self.drop_needless_earmarks(want);
        if spot.fit.slots == 0 && !self.agents.rows[agent].free.is_empty() {
            // A quota may have cut the open offer, which then grows when that loosens.
            self.throttle(want, &self.allowance(member));
        }
        let has_filters =
            self.agents.rows[agent].standings.get(&member).is_some_and(|it| !it.filters.is_empty());
        let takes_open =
            spot.fit.slots != 0 && self.frameworks.rows[framework].open.contains_key(&member);
        if has_filters || takes_open {
            // Now that the member has an offer there, its other wants may be able to join it.
            self.agent_grew(agent);
        }
    }
}
