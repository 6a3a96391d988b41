//! Gathers resources for claims, and offers them when a claim is complete. A claim gathers in the
//! same way whether it is an earmark or belongs to a revocation.

mod earmarks;
mod stalls;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use self::stalls::{Stall, beyond_share};
use super::place::Search;
use super::{Allocator, take_resources};
use crate::fit;
use crate::small_map::SmallMap;
use crate::state::{Allotment, Claim, ClaimId, ClaimKind, ClaimPart, State};
use crate::table::{AccountKey, AgentKey, DemandId};

/// The most earmarks that one demand may have. If it gets another, it loses its oldest.
const EARMARKS_PER_DEMAND: usize = 2;

#[derive(Default)]
pub(crate) struct ClaimTracker {
    /// Claims that have been opened, and have not gathered yet.
    pub new: VecDeque<ClaimId>,
    /// Claims that may be able to gather more, or may have become useless.
    pub dirty: BTreeSet<ClaimId>,
    stalls: BTreeMap<ClaimId, Stall>,
    /// Declared demands that have waited long enough for an earmark.
    pub overdue: BTreeSet<DemandId>,
    /// How many demands have claims, and how many of those are overdue again.
    claiming: usize,
    stalled: usize,
    /// For each tenant, how many of its demands have claims, and how many are overdue.
    claiming_by_tenant: SmallMap<AccountKey, usize>,
    overdue_by_tenant: SmallMap<AccountKey, usize>,
}

/// How much a claim has gathered on one of its agents.
enum Gathered {
    Enough,
    /// With the account whose quota is in the way, if one is.
    TooLittle(Option<AccountKey>),
    /// The demand can no longer run on the agent.
    Useless,
}

impl Allocator {
    pub(super) fn claim_opened(&mut self, state: &mut State, demand: DemandId, id: ClaimId) {
        self.claims.new.push_back(id);
        self.claims.dirty.insert(id);
        self.waits[demand].claims_tried += 1;
        self.count_claim(state, demand, true);
    }

    pub(super) fn claim_ended(&mut self, state: &mut State, demand: DemandId, id: ClaimId) {
        self.claims.dirty.remove(&id);
        self.claims.stalls.remove(&id);
        self.count_claim(state, demand, false);
    }

    fn count_claim(&mut self, state: &mut State, demand: DemandId, added: bool) {
        let was_overdue = self.set_overdue(state, demand, false);
        let wait = &mut self.waits[demand];
        let had_claims = wait.claims != 0;
        wait.claims = if added { wait.claims + 1 } else { wait.claims - 1 };
        wait.progress_at = state.now();
        if had_claims != (wait.claims != 0) {
            self.claims.claiming =
                if added { self.claims.claiming + 1 } else { self.claims.claiming - 1 };
            self.claims.claiming_by_tenant.tally(wait.tenant, added);
        }
        if was_overdue {
            self.review_overdue(state, demand);
        }
    }

    pub(super) fn start_new_claims(&mut self, state: &mut State) {
        while let Some(id) = self.claims.new.pop_front() {
            let Some(claim) = state.claims().get(id) else { continue };
            let mut older = state.claims().of(state.demand(claim.demand), ClaimKind::Earmark);
            older.retain(|&other| other < id);
            if older.len() == EARMARKS_PER_DEMAND {
                state.drop_claim(older[0]);
            }
            self.gather(state, id);
        }
    }

    /// Lets each claim take what it lacks, the oldest first, before any other demand is served.
    pub(super) fn gather_all(&mut self, state: &mut State) {
        let mut from = ClaimId(0);
        while let Some(&id) = self.claims.dirty.range(from..).next() {
            if !state.claims().get(id).is_some_and(|claim| depends_on_other_agents(state, claim)) {
                self.claims.dirty.remove(&id);
            }
            self.gather(state, id);
            from = ClaimId(id.0 + 1);
        }
    }

    fn gather(&mut self, state: &mut State, id: ClaimId) {
        self.apply_changes(state);
        let Some(claim) = state.claims().get(id).cloned() else { return };
        let mut is_complete = true;
        for &agent in &claim.parts {
            match self.gather_part(state, agent) {
                Gathered::Enough => continue,
                Gathered::TooLittle(None) => {}
                Gathered::TooLittle(Some(quota)) => break_quota_deadlock(state, id, &claim, quota),
                Gathered::Useless => state.drop_claim(id),
            }
            is_complete = false;
        }
        if is_complete {
            self.hand_over(state, id, &claim);
        }
        self.apply_changes(state);
    }

    fn gather_part(&mut self, state: &mut State, agent: AgentKey) -> Gathered {
        let row = state.agent(agent);
        let Some(part) = &row.claimed else { return Gathered::Useless };
        let ClaimPart { claim, demand: key, member, .. } = **part;
        let demand = state.demand(key);
        let quota = fit::quota_of(state, member);
        if fit::check_eligible(state, demand, row).is_err()
            || !quota.could_ever_admit(&demand.ranking_shape)
        {
            return Gathered::Useless;
        }
        let needs = fit::task_needs(state, demand, row);
        let lacking = Allotment {
            resources: needs.resources.lacking(&part.gathered.resources),
            uncharged: needs.uncharged.beyond(&part.gathered.uncharged),
        };
        let usable =
            fit::usable_on(state, member, row, Some(&|offer| fit::may_rescind(demand, offer)));
        let mut more =
            usable.cut(&quota, lacking.narrowed_to(usable.pool.pick_up_to(&lacking.resources)));
        let blocker = usable.blocking(&quota, &lacking).map(|bound| quota.0[bound].account);
        let is_enough = lacking.resources.fits_within(&more.resources);
        if !is_enough && self.claims.stalls.get(&claim).is_some_and(|it| it.capped_at.is_some()) {
            more = more.narrowed_to(more.resources.without(&beyond_share(
                state,
                demand,
                &more.resources,
            )));
        }
        if !more.resources.is_empty() {
            let more = take_resources(state, key, agent, &more);
            state.add_to_claim(agent, &more);
            self.claims.stalls.entry(claim).and_modify(|it| it.grew_at = state.now());
            self.note_progress(state, key);
        }
        if is_enough { Gathered::Enough } else { Gathered::TooLittle(blocker) }
    }

    /// Ends a complete claim, and offers each of its agents to its demand before anyone else.
    fn hand_over(&mut self, state: &mut State, id: ClaimId, claim: &Claim) {
        let from_revocation = state.has_signalled(id);
        if claim.kind == ClaimKind::Earmark {
            state.restart_wait(claim.demand);
        }
        state.end_claim(id, Ok(()));
        state.drop_earmarks_of(claim.demand);
        self.apply_changes(state);
        for &agent in &claim.parts {
            let Some(demand) = state.demands().waiting(claim.demand) else { return };
            let member = demand.member;
            let quota = fit::quota_of(state, member);
            let search = Search::new(state, &self.index, demand, &quota, false).even_if_avoided();
            if let Some(candidate) = search.candidate(agent) {
                self.serve(state, claim.demand, candidate, claim.since);
                if from_revocation {
                    state.mark_from_revocation(agent, member);
                }
            }
        }
    }

    pub(super) fn are_claims_consistent(&self, state: &State) -> bool {
        let tracker = &self.claims;
        let claiming: BTreeSet<_> = state.claims().iter().map(|(_, claim)| claim.demand).collect();
        let is_tally = |tally: &SmallMap<AccountKey, usize>, demands: &BTreeSet<DemandId>| {
            let mut expected = SmallMap::default();
            demands.iter().for_each(|&demand| expected.tally(state.demand(demand).tenant, true));
            tally.iter().eq(expected.iter())
        };
        tracker.claiming == claiming.len()
            && tracker.stalled == claiming.intersection(&tracker.overdue).count()
            && is_tally(&tracker.claiming_by_tenant, &claiming)
            && is_tally(&tracker.overdue_by_tenant, &tracker.overdue)
            && tracker
                .dirty
                .iter()
                .chain(tracker.stalls.keys())
                .all(|&id| state.claims().get(id).is_some())
            && state.claims().iter().all(|(id, claim)| {
                tracker.dirty.contains(&id) || !depends_on_other_agents(state, claim)
            })
    }
}

/// Whether a change on any agent can affect the claim, through a quota or a `max_per` constraint.
fn depends_on_other_agents(state: &State, claim: &Claim) -> bool {
    let demand = state.demand(claim.demand);
    fit::has_quota(state, demand.member) || demand.constraints.caps().next().is_some()
}

/// Called when the limit or guarantee of the account `quota` stops a claim from growing. Two claims
/// that each have half of a role's limit would wait for each other for ever, so this ends the
/// younger earmarks within that account.
///
/// There is one exception. If the claim is an earmark and its demand also has a younger one, the
/// claim itself is ended: the demand got the younger earmark because this one had stalled.
fn break_quota_deadlock(state: &mut State, id: ClaimId, claim: &Claim, quota: AccountKey) {
    let younger =
        state.claims().iter().filter(|(other, it)| *other > id && it.kind == ClaimKind::Earmark);
    for (other, demand) in younger.map(|(other, it)| (other, it.demand)).collect::<Vec<_>>() {
        if claim.kind == ClaimKind::Earmark && demand == claim.demand {
            return state.drop_claim(id);
        } else if state.is_within(state.demand(demand).member, quota) {
            state.drop_claim(other);
        }
    }
}
