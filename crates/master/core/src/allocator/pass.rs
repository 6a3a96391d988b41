//! One pass of allocation: serves the first want in line that fits, one task at a time, until none
//! does.
//!
//! A pass is made of rounds, because a rescind can free something for a demand that was already
//! tried. Wants are served where they are last only once no round has anything left to give.

use std::collections::BTreeMap;

use allot_model::Time;

use super::Allocator;
use super::fit_filter::{ALWAYS, FitFilter, OVERDUE};
use super::freed::{EFFORT_OF_A_MISFIT, EFFORT_OF_A_PLACEMENT};
use super::rank::RankBasis;
use super::search::{Candidate, Scope, Search, Shortlist};
use crate::small_map::SmallMap;
use crate::table::{AgentKey, DemandId};
use crate::{Core, Placement};

/// Agents with a reservation for the demand's role that each search tries first.
const RESERVED_TRIED: usize = 4;

#[derive(Default)]
struct Round {
    even_if_penalised: bool,
    shortlists: BTreeMap<DemandId, Shortlist>,
    /// They fit nowhere, and have no more turns in this round.
    skipped: Vec<DemandId>,
    /// Overdue wants whose turn has come and gone, in the order of the line.
    passed_over: Vec<DemandId>,
    /// Wants that fit only where they are last, and whether that was on an agent that had not grown.
    penalised: BTreeMap<DemandId, bool>,
}

impl Core {
    pub(crate) fn allocate(&mut self) {
        let (mut penalised, mut newly_freed) = (BTreeMap::<DemandId, bool>::new(), Vec::new());
        while !self.allocator.waiting.is_empty() {
            self.notice_met_guarantees();
            let mut round = Round::default();
            if !self.allocator.newly_freed.is_empty() || !self.allocator.unsearched.is_empty() {
                self.refresh_basis();
                self.gather_all();
                let freed = self.allocator.take_newly_freed();
                self.run_round(&freed, &mut round);
                newly_freed =
                    if newly_freed.is_empty() { freed } else { [newly_freed, freed].concat() };
            } else if !penalised.is_empty() {
                round.even_if_penalised = true;
                penalised.retain(|demand, _| self.allocator.waiting.contains(demand));
                self.allocator
                    .unsearched
                    .extend(penalised.iter().filter(|(_, all)| **all).map(|(w, _)| w));
                self.add_freed(&std::mem::take(&mut newly_freed));
                self.serve_among(std::mem::take(&mut penalised).into_keys().collect(), &mut round);
            } else {
                break;
            }
            self.allocator.freed.clear(&self.agents);
            self.allocator.hints.clear();
            for (demand, all) in round.penalised {
                *penalised.entry(demand).or_default() |= all;
            }
        }
        self.allocator.take_newly_freed();
        self.allocator.queue.reindex(&self.accounts, &self.allocator.basis);
    }

    fn add_freed(&mut self, agents: &[AgentKey]) {
        for &agent in agents {
            if let Some(available) = self.allocator.free_index.available(agent) {
                self.allocator.freed.add(agent, available, &self.agents);
            }
        }
    }

    fn run_round(&mut self, freed: &[AgentKey], round: &mut Round) {
        self.add_freed(freed);
        self.grow_open_offers_later(freed);
        self.serve_freed(round);
        let rest = &self.allocator.unsearched;
        let rest = rest.iter().chain(self.allocator.growable.keys()).copied();
        let rest = rest.filter(|&demand| self.allocator.queue.has(demand)).collect();
        self.serve_among(rest, round);
        for &demand in &round.skipped {
            self.allocator.queue.set_skipped(demand, false);
            if self.allocator.overdue.contains(&demand) {
                self.note_failed_turn(demand);
            }
        }
        self.allocator.growable.clear();
    }

    /// An open offer can grow by less than its minimum, which the shelves would not turn up.
    fn grow_open_offers_later(&mut self, freed: &[AgentKey]) {
        for &agent in freed.iter().filter(|&&agent| self.allocator.freed.free_index.has(agent)) {
            for number in self.agents.rows[agent].offers.values() {
                let offer = &self.offers.rows[number];
                if let Some(&demand) = self.frameworks.rows[offer.framework].open.get(&offer.member)
                {
                    self.allocator.growable.entry(demand).or_default().push(agent);
                }
            }
        }
    }

    fn refresh_basis(&mut self) {
        if !self.allocator.basis.is_close_to(&self.totals.total) {
            self.allocator.basis =
                RankBasis::of(&self.totals.total, self.settings.protections.progress_floor);
            for demand in self.allocator.waiting.clone() {
                self.requeue(demand);
            }
        }
    }

    /// Whether a fresh agent may have the least that any demand needs.
    fn is_anything_freed(&self) -> bool {
        let least = |counts: &SmallMap<u64, usize>| counts.keys().next().copied().unwrap_or(0);
        let Allocator { freed, least_cpus, least_mem, .. } = &self.allocator;
        freed.fit_filter.may_hold(least(least_cpus), least(least_mem))
    }

    /// Hands out what has come free, in the order of the whole line.
    fn serve_freed(&mut self, round: &mut Round) {
        if !self.is_anything_freed() {
            return;
        }
        for demand in self.allocator.unsearched.iter().copied().collect::<Vec<_>>() {
            self.update_need(demand);
        }
        self.allocator.queue.begin_scan();
        while self.is_anything_freed() {
            let overdue = if self.may_add_earmark() { OVERDUE } else { 0 };
            let Allocator { queue, basis, freed, .. } = &mut self.allocator;
            queue.reindex(&self.accounts, basis);
            let forced = ALWAYS | overdue;
            if std::mem::replace(&mut freed.fit_filter.forced, forced) != forced {
                queue.begin_scan();
            }
            let Some(demand) = queue.first(&freed.fit_filter, &self.accounts, basis) else { break };
            if self.take_turn(demand, round) {
                self.allocator.freed.spend(EFFORT_OF_A_PLACEMENT);
            } else {
                self.allocator.queue.set_skipped(demand, true);
                self.allocator.freed.spend(EFFORT_OF_A_MISFIT);
                round.skipped.push(demand);
            }
        }
    }

    /// No want outside `demands` fits anywhere, so only those of them that fit need ranking.
    fn serve_among(&mut self, mut demands: Vec<DemandId>, round: &mut Round) {
        demands.retain(|&demand| {
            self.find_candidate(demand, round).is_some() || self.may_reclaim_quota(demand, round)
        });
        if demands.is_empty() {
            return;
        }
        if !round.even_if_penalised {
            let overdue = self.allocator.overdue.iter().copied();
            demands.extend(overdue.filter(|&demand| {
                self.allocator.queue.has(demand) && self.may_earmark_for(demand)
            }));
        }
        for demand in demands {
            let entry = self.entry(demand);
            self.allocator.contenders.enter(demand, entry, &self.accounts);
        }
        loop {
            let Allocator { contenders, basis, .. } = &mut self.allocator;
            contenders.reindex(&self.accounts, basis);
            let Some(demand) = contenders.first(&FitFilter::OPEN, &self.accounts, basis) else {
                return;
            };
            if !self.take_turn(demand, round) {
                self.allocator.contenders.leave(demand, &self.accounts);
            }
        }
    }

    fn may_reclaim_quota(&self, demand: DemandId, round: &Round) -> bool {
        let row = &self.demands.rows[demand];
        let has_reclaimable = !self.offers.rescindable.is_empty() || !row.earmarks.is_empty();
        has_reclaimable
            && !round.even_if_penalised
            && self.quota(row.member).blocking(row.spec.shape.amounts()).is_some()
    }

    /// Serves the demand once, unless it must yield to a rival, or this would pass over a demand that is
    /// due an earmark. False if the demand fits nowhere.
    fn take_turn(&mut self, demand: DemandId, round: &mut Round) -> bool {
        let candidate = self.find_candidate(demand, round).or_else(|| {
            let row = Some(&self.demands.rows[demand])
                .filter(|_| self.may_reclaim_quota(demand, round))?;
            let blocker = self.quota(row.member).blocking(row.spec.shape.amounts())?.account;
            self.reclaim_quota(demand, blocker)
        });
        let Some(candidate) = candidate else {
            round.passed_over.extend(self.may_earmark_for(demand).then_some(demand));
            return false;
        };
        if self.yields_contested_resource(demand, candidate.agent) {
            return true;
        }
        let member = self.demands.rows[demand].member;
        let passed =
            round.passed_over.iter().position(|&it| self.would_pass_over(it, member, &candidate));
        // What a guarantee lends is not for an earmark to keep from its owner.
        match passed.filter(|_| self.demands.rows[demand].open || !self.is_guaranteed(demand)) {
            Some(at) => {
                self.add_earmark(round.passed_over.remove(at), candidate.agent);
                self.review_stall(candidate.agent);
            }
            None => {
                self.restart_wait(demand);
                let agent = candidate.agent;
                self.serve(demand, candidate, self.now);
                self.update_hint(demand, agent);
            }
        }
        true
    }

    /// Takes the floor from the demand for a moment, if that is not to earn it this turn.
    fn yields_contested_resource(&mut self, demand: DemandId, agent: AgentKey) -> bool {
        let Allocator { queue, contenders, basis, .. } = &self.allocator;
        let queue = if contenders.has(demand) { contenders } else { queue };
        let yields = basis.has_floor && self.is_contested(queue, demand, agent);
        if yields {
            self.lose_contest(demand);
        }
        yields
    }

    fn find_candidate(&mut self, key: DemandId, round: &mut Round) -> Option<Candidate> {
        let (allocator, demand) = (&self.allocator, &self.demands.rows[key]);
        let is_new = allocator.unsearched.contains(&key);
        let shape = demand.spec.shape.amounts();
        if !is_new
            && !demand.open
            && !allocator.freed.fit_filter.may_hold(shape.cpu_millis(), shape.mem_bytes())
        {
            return None;
        }
        let scope = if is_new { Scope::All } else { Scope::Freed };
        self.prepare_search(key, scope);
        let (allocator, demand) = (&self.allocator, &self.demands.rows[key]);
        let quota = self.quota(demand.member);
        let is_blocked = quota.blocking(demand.spec.shape.amounts()).is_some();
        let search = Search::new(self, demand, &quota, round.even_if_penalised);
        let reserved = self
            .accounts
            .chain(demand.member)
            .flat_map(|role| &self.accounts[role].reserved_on)
            .copied();
        let candidate = if is_blocked {
            search.sample(reserved)
        } else {
            let also: Vec<_> = reserved
                .filter(|&agent| allocator.free_index.has(agent))
                .take(RESERVED_TRIED)
                .collect();
            let hinted = allocator.hints.agent_of(key).filter(|_| also.is_empty());
            if let Some(candidate) =
                hinted.and_then(|it| search.candidate(it)).filter(|it| !it.fit.reclaims)
            {
                return Some(candidate);
            }
            let mut unlisted = Shortlist::default();
            let shortlist = round.shortlists.get_mut(&key).unwrap_or(&mut unlisted);
            let candidate = search.among(scope, &also, shortlist).or_else(|| {
                // Only now, and only if it has not been tried there.
                let framework = &self.frameworks.rows[demand.framework];
                let everywhere = framework
                    .offers
                    .iter()
                    .filter(|_| demand.open && (is_new || round.even_if_penalised));
                let here = allocator.growable.get(&key).into_iter().flatten().rev().copied();
                search.sample(here.chain(everywhere.map(|number| self.offers.rows[number].agent)))
            });
            if !unlisted.is_empty() {
                round.shortlists.insert(key, unlisted);
            }
            candidate
        };
        let search = search.even_if_avoided();
        let candidate = candidate.or_else(|| search.among_avoided());
        if candidate.is_none() {
            if search.fits_where_penalised.get() {
                *round.penalised.entry(key).or_default() |= is_new;
            }
            if is_blocked || search.met_quota.get() {
                self.block_on_quota(key, &quota);
            }
            if self.allocator.unsearched.remove(&key) {
                self.update_need(key);
            }
        }
        candidate
    }

    pub(super) fn serve(&mut self, demand: DemandId, candidate: Candidate, held_since: Time) {
        let (turn, agent) = (self.allocator.next_turn(), candidate.agent);
        let row = &mut self.demands.rows[demand];
        (row.last_served, row.earmarks_tried) = (turn, 0);
        let (framework, member) = (row.framework, row.member);
        self.accounts.mark_served(member, turn);
        self.send_to_back(demand, turn);
        self.note_progress(demand);
        let slice = self.take_resources(demand, agent, &candidate.fit.request);
        if self.settings.trace_placements {
            let row = &self.demands.rows[demand];
            self.gate.trace(Placement {
                framework: self.frameworks.rows[framework].record.id.clone(),
                role: self.accounts[member].role.clone(),
                demand: (!row.open).then(|| row.spec.key.clone()),
                agent: self.agents.rows[agent].info.id.clone(),
                resources: slice.resources.clone(),
            });
        }
        let dominants = self.allocator.queue.entry(demand).map_or(0, |it| 1 << it.dominant);
        self.grant(demand, agent, &slice, candidate.fit.slots, held_since).dominants |= dominants;
        self.note_served(demand, agent, &slice.resources);
        self.drop_needless_earmarks(demand);
        if candidate.fit.slots == 0 && !self.agents.rows[agent].free.is_empty() {
            // A quota may have cut the open offer, which then grows when that loosens.
            self.block_on_quota(demand, &self.quota(member));
        }
        let has_filters = self.agents.rows[agent]
            .offer_filters
            .get(&member)
            .is_some_and(|it| !it.filters.is_empty());
        let takes_open =
            candidate.fit.slots != 0 && self.frameworks.rows[framework].open.contains_key(&member);
        if has_filters || takes_open {
            // Now that the member has an offer there, its other demands may be able to join it.
            self.agent_freed(agent);
        }
    }
}
