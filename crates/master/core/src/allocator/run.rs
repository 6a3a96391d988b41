//! One run of allocation: serves the first demand in the queue that fits, one task at a time, until
//! none fits.
//!
//! A run has several *rounds*, because rescinding an offer can free something for a demand that has
//! already been tried. Penalised frameworks are served in a last round, after everyone else.

use std::collections::BTreeMap;

use allot_model::Time;

use super::place::{Candidate, Search, Shortlist};
use super::{
    ALWAYS_TRY, Allocator, EFFORT_OF_A_MISFIT, EFFORT_OF_A_PLACEMENT, FitFilter, OVERDUE, Scope,
    take_resources,
};
use crate::avoidance;
use crate::fit::{self, Fit};
use crate::io::Placement;
use crate::share::{self, RankBasis};
use crate::small_map::SmallMap;
use crate::state::{ClaimKind, DemandEntry, State};
use crate::table::{AccountKey, AgentKey, DemandId};

/// Each search first tries up to this many agents on which the demand's role has a reservation.
const RESERVED_TRIED: usize = 4;

#[derive(Default)]
struct Round {
    even_if_penalised: bool,
    shortlists: BTreeMap<DemandId, Shortlist>,
    /// For each demand that takes open offers, the freed agents on which it has an offer.
    growable: BTreeMap<DemandId, Vec<AgentKey>>,
    /// Demands that fit nowhere, and get no more turns in this round.
    skipped: Vec<DemandId>,
    /// Overdue demands that had their turn and did not fit, in the order of the queue.
    passed_over: Vec<DemandId>,
    /// Demands that fit only on agents where their framework is penalised, and so wait for the last
    /// round. The value is true if that round must search all agents for the demand, and false if
    /// the freed agents are enough.
    penalised: BTreeMap<DemandId, bool>,
}

impl Allocator {
    /// Makes offers until no waiting demand fits anywhere. Call `apply_changes_and_start_claims`
    /// first.
    pub fn run(&mut self, state: &mut State) {
        let mut penalised = BTreeMap::<DemandId, bool>::new();
        let mut all_freed = Vec::new();
        while !self.waiting.is_empty() {
            self.notice_met_guarantees(state);
            let mut round = Round::default();
            if state.has_newly_freed() || !self.unsearched.is_empty() {
                self.refresh_basis(state);
                self.gather_all(state);
                let freed = state.take_newly_freed();
                self.run_round(state, &freed, &mut round);
                all_freed = if all_freed.is_empty() { freed } else { [all_freed, freed].concat() };
            } else if !penalised.is_empty() {
                round.even_if_penalised = true;
                penalised.retain(|demand, _| self.waiting.contains(demand));
                self.unsearched.extend(penalised.iter().filter(|it| *it.1).map(|it| it.0));
                self.index.add_freed(state, &std::mem::take(&mut all_freed));
                let demands = std::mem::take(&mut penalised).into_keys().collect();
                self.serve_among(state, demands, &mut round);
            } else {
                break;
            }
            self.index.freed.clear(state.agents());
            self.index.hints.clear();
            for (demand, all) in round.penalised {
                *penalised.entry(demand).or_default() |= all;
            }
        }
        state.take_newly_freed();
        self.queue.reindex(state.accounts(), &self.basis);
    }

    fn refresh_basis(&mut self, state: &State) {
        let in_service = state.totals().in_service();
        if !self.basis.is_close_to(&in_service) {
            self.basis = RankBasis::of(&in_service, state.protections().progress_floor);
            for demand in self.waiting.clone() {
                self.update_entry(state, demand);
            }
        }
    }

    fn run_round(&mut self, state: &mut State, freed: &[AgentKey], round: &mut Round) {
        self.index.add_freed(state, freed);
        // A new open offer has a minimum size, but an existing one can grow by any amount. A search
        // of the free index finds only agents that have the minimum, so list the freed agents with
        // an existing offer separately.
        for &agent in freed.iter().filter(|&&it| self.index.freed.free_index.has(it)) {
            for (_, offer) in state.offers_on(state.agent(agent)) {
                if let Some(&demand) = state.framework(offer.framework).open.get(&offer.member) {
                    round.growable.entry(demand).or_default().push(agent);
                }
            }
        }
        self.serve_freed(state, round);
        let rest = self.unsearched.iter().chain(round.growable.keys()).copied();
        let rest = rest.filter(|&demand| self.queue.has(demand)).collect();
        self.serve_among(state, rest, round);
        for &demand in &round.skipped {
            self.queue.set_skipped(demand, false);
            if self.claims.overdue.contains(&demand) {
                self.note_failed_turn(state, demand);
            }
        }
    }

    /// Whether a freed agent may still have enough for the smallest waiting demand.
    fn is_anything_freed(&self) -> bool {
        let least = |counts: &SmallMap<u64, usize>| counts.keys().next().copied().unwrap_or(0);
        self.index.freed.fit_filter.may_have_room(least(&self.least_cpus), least(&self.least_mem))
    }

    /// Hands out what has come free, in the order of the whole queue.
    fn serve_freed(&mut self, state: &mut State, round: &mut Round) {
        if !self.is_anything_freed() {
            return;
        }
        for demand in self.unsearched.iter().copied().collect::<Vec<_>>() {
            self.update_need(state, demand);
        }
        self.queue.begin_scan();
        while self.is_anything_freed() {
            // Demands with these flags get a turn even if the fit filter says that they cannot fit.
            // An overdue demand needs that turn in order to get an earmark.
            let bypass_flags =
                if self.claims.may_add_any(state) { ALWAYS_TRY | OVERDUE } else { ALWAYS_TRY };
            let filter = &mut self.index.freed.fit_filter;
            self.queue.reindex(state.accounts(), &self.basis);
            if std::mem::replace(&mut filter.bypass_flags, bypass_flags) != bypass_flags {
                self.queue.begin_scan();
            }
            let Some(demand) = self.queue.first(filter, state.accounts(), &self.basis) else {
                break;
            };
            // *Effort* estimates the work done with an outdated fit filter. Once there has been
            // enough of it, `add_effort` rebuilds the filter.
            if self.take_turn(state, demand, round) {
                self.index.freed.add_effort(EFFORT_OF_A_PLACEMENT);
            } else {
                self.queue.set_skipped(demand, true);
                self.index.freed.add_effort(EFFORT_OF_A_MISFIT);
                round.skipped.push(demand);
            }
        }
    }

    /// Serves `demands` in fair order. No other demand fits anywhere, so no other needs ranking.
    fn serve_among(&mut self, state: &mut State, mut demands: Vec<DemandId>, round: &mut Round) {
        demands.retain(|&demand| {
            self.find_candidate(state, demand, round).is_some()
                || blocking_account(state, demand, round).is_some()
        });
        if demands.is_empty() {
            return;
        }
        if !round.even_if_penalised {
            let overdue = self.claims.overdue.iter().copied();
            demands.extend(
                overdue.filter(|&it| self.queue.has(it) && self.claims.may_earmark_for(state, it)),
            );
        }
        for demand in demands {
            self.fitting_queue.enter(demand, self.entry(state, demand), state.accounts());
        }
        loop {
            self.fitting_queue.reindex(state.accounts(), &self.basis);
            let Some(demand) =
                self.fitting_queue.first(&FitFilter::PASS_ALL, state.accounts(), &self.basis)
            else {
                return;
            };
            if !self.take_turn(state, demand, round) {
                self.fitting_queue.leave(demand, state.accounts());
            }
        }
    }

    /// Steps 3 to 5 of the walk-through in `allocator`. Returns false if the demand fits nowhere.
    fn take_turn(&mut self, state: &mut State, demand: DemandId, round: &mut Round) -> bool {
        let candidate = self.find_candidate(state, demand, round).or_else(|| {
            let blocker = blocking_account(state, demand, round)?;
            self.reclaim_quota(state, demand, blocker)
        });
        let Some(candidate) = candidate else {
            round.passed_over.extend(self.claims.may_earmark_for(state, demand).then_some(demand));
            return false;
        };
        let agent = candidate.agent;
        if self.yields_to_rival(state, demand, agent) {
            return true;
        }
        let DemandEntry { member, open, .. } = *state.demand(demand);
        let overtaken = round
            .passed_over
            .iter()
            .position(|&it| self.would_overtake(state, it, member, &candidate));
        // An earmark must not keep a guaranteed task from starting.
        if let Some(at) = overtaken.filter(|_| open || !share::is_guaranteed(state, demand)) {
            state.open_claim(round.passed_over.remove(at), &[agent], ClaimKind::Earmark);
            self.apply_changes_and_start_claims(state);
            self.review_stall(state, agent);
        } else {
            state.restart_wait(demand);
            self.serve(state, demand, candidate, state.now());
            self.index.update_hint(state, &self.waiting, demand, agent);
        }
        true
    }

    /// The best agent for the demand's next task, if it fits on any.
    fn find_candidate(
        &mut self,
        state: &State,
        key: DemandId,
        round: &mut Round,
    ) -> Option<Candidate> {
        let demand = state.demand(key);
        let is_new = self.unsearched.contains(&key);
        let shape = demand.spec.shape.amounts();
        if !is_new
            && !demand.open
            && !self.index.freed.fit_filter.may_have_room(shape.cpu_millis(), shape.mem_bytes())
        {
            return None;
        }
        let scope = if is_new { Scope::All } else { Scope::Freed };
        self.index.prepare_search(state, demand, scope);
        let index = &self.index;
        let quota = fit::quota_of(state, demand.member);
        let is_blocked = quota.blocking(shape).is_some();
        let search = Search::new(state, index, demand, &quota, round.even_if_penalised);
        let reserved =
            state.chain(demand.member).flat_map(|it| &state.account(it).reserved_on).copied();
        let volumes = demand.volumes.as_ref().map(|it| &it.availability);
        let candidate = if volumes.is_some_and(|it| it.wait.is_some()) {
            None
        } else if let Some(&(agent, _)) = volumes.and_then(|it| it.pinned.as_ref()) {
            search.candidate(agent)
        } else if is_blocked {
            // An idle reservation is already charged to the quota, so it can still be used.
            search.sample(reserved)
        } else {
            let mut also: Vec<_> =
                reserved.filter(|&it| index.free_index.has(it)).take(RESERVED_TRIED).collect();
            let hinted = index.hints.agent_of(key).filter(|_| also.is_empty());
            if let Some(candidate) = hinted.and_then(|it| search.candidate(it))
                && !candidate.fit.rescinds
            {
                return Some(candidate);
            }
            also.extend(search.image_holders());
            let mut unlisted = Shortlist::default();
            let shortlist = round.shortlists.get_mut(&key).unwrap_or(&mut unlisted);
            let candidate = search.among(scope, &also, shortlist).or_else(|| {
                // No agent has enough for a new open offer, but an existing one may be able to
                // grow.
                let freed = round.growable.get(&key).into_iter().flatten().rev().copied();
                let try_all = demand.open && (is_new || round.even_if_penalised);
                let offers = state.framework(demand.framework).offers.iter().filter(|_| try_all);
                search.sample(freed.chain(offers.map(|&number| state.offer(number).agent)))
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
            // `met_quota` means that a quota ruled out some agent during the search.
            if is_blocked || search.met_quota.get() {
                self.block_on_quota(key, &quota);
            }
            if self.unsearched.remove(&key) {
                self.update_need(state, key);
            }
        }
        candidate
    }

    /// Adds the candidate's resources to the offer that the demand's framework has on that agent.
    pub(super) fn serve(
        &mut self,
        state: &mut State,
        key: DemandId,
        candidate: Candidate,
        held_since: Time,
    ) {
        let Candidate { agent, fit: Fit { slots, request, .. }, .. } = candidate;
        let DemandEntry { framework, member, .. } = *state.demand(key);
        // `turn` is a sequence number. Among equals, the lowest was served longest ago.
        let turn = state.mark_served(key);
        self.queue.send_to_back(key, turn, state.accounts());
        self.fitting_queue.send_to_back(key, turn, state.accounts());
        self.waits[key].claims_tried = 0;
        self.note_progress(state, key);
        let allotment = take_resources(state, key, agent, &request);
        if state.settings().simulation.trace_placements {
            let demand = state.demand(key);
            state.trace(Placement {
                framework: state.framework(framework).record.id.clone(),
                role: state.account(member).role.clone(),
                demand: (!demand.open).then(|| demand.spec.key.clone()),
                agent: state.agent(agent).info.id.clone(),
                resources: allotment.resources.clone(),
            });
        }
        // The demand's dominant resource, as one bit of a `DominantSet`. The offer records it, so
        // that `review_floor` can compare it with the tasks that are launched.
        let ranked_by = self.queue.entry(key).map_or(0, |it| 1 << it.dominant);
        state.add_to_offer(key, agent, &allotment, slots, held_since, ranked_by);
        if state.note_served(key, agent, &allotment.resources) {
            // That was a trial task, to see whether an agent on which the demand's tasks kept
            // failing has recovered. Avoid the agent again now, or more tasks would follow it
            // there.
            avoidance::update(state, key);
        }
        if !state.demand(key).claims.is_empty() {
            state.drop_earmarks_of(key);
            state.drop_surplus_revocations(key);
        }
        self.apply_changes(state);
        let row = state.agent(agent);
        if slots == 0 && !row.free.is_empty() {
            // A quota may have cut the open offer short. It grows when that quota allows more.
            self.block_on_quota(key, &fit::quota_of(state, member));
        }
        if row.offer_filters.contains_key(&member)
            || (slots != 0 && state.framework(framework).open.contains_key(&member))
        {
            // This offer has grown, so another demand of the framework may now fit here by adding
            // to it. For example, a framework that declined 2 cpus here cannot be offered a single
            // cpu. But once it has an offer of 3 cpus, that cpu can be added. An open offer can
            // reach its minimum size in the same way. Marking the agent as freed makes the
            // allocator try those demands again.
            state.agent_freed(agent);
            self.apply_changes(state);
        }
    }
}

/// The account whose quota blocks the demand, if ending an offer or an earmark might change that.
fn blocking_account(state: &State, key: DemandId, round: &Round) -> Option<AccountKey> {
    let demand = state.demand(key);
    if round.even_if_penalised
        || (state.offers().rescindable.is_empty() && demand.claims.is_empty())
    {
        return None;
    }
    Some(fit::quota_of(state, demand.member).blocking(demand.spec.shape.amounts())?.account)
}
