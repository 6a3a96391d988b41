//! Decides when to search for victims: once a demand has waited long enough, and after that only
//! when something has changed. Searches happen in *rounds* of a bounded size.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use allot_model::{RevocationMode, RoleName, Time};

use super::course::{begin, log_victims};
use super::rate_limit::RateLimits;
use super::victims::{Blocker, NoPlan, VictimSearch, plan};
use crate::state::{ClaimKind, DemandEntry, State, Timer, WaitChange};
use crate::table::{AgentKey, DemandId};
use crate::{fit, share};

/// The time between rounds on a cluster that keeps changing.
const ROUND_INTERVAL: Duration = Duration::from_secs(1);

const SEARCHES_PER_ROUND: usize = 16;

/// The least time between rounds while more claimants are due than one round can take.
const BUSY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Revoker {
    /// Demands that have waited long enough, each with the value of `changes` at its last search.
    claimants: BTreeMap<DemandId, u64>,
    /// Counts changes to the cluster, and searches.
    changes: u64,
    /// A claimant that was last searched for before this is due another search.
    changed_at: u64,
    /// Whether the timer for the next round is set.
    round_is_due: bool,
    /// A new claimant starts no round before this, because the last round left others waiting.
    next_round_after: Time,
    rate_limits: RateLimits,
}

/// One round of searches.
#[derive(Default)]
pub(crate) struct SearchRound {
    due: VecDeque<DemandId>,
    searches: usize,
    /// Whether some claimant is left for the next round.
    is_unfinished: bool,
}

/// When the demand becomes a claimant. The notice comes first, so that the kill is at
/// `--revoke-after`.
pub(crate) fn eligible_at(state: &State, demand: &DemandEntry) -> Time {
    let wait = state.settings().revoke_after.saturating_sub(state.settings().notice());
    let suspension = state.framework(demand.framework).suspension;
    (demand.unserved_since + wait).max(suspension.map(|it| it.0).unwrap_or_default())
}

impl Revoker {
    /// Reads what has changed in the state.
    pub fn catch_up(&mut self, state: &mut State) {
        while let Some((demand, change)) = state.next_wait_change() {
            match change {
                WaitChange::Ended => {
                    self.claimants.remove(&demand);
                    state.cancel_timer(Timer::RevokeAfter(demand));
                }
                // Its timer is still set, and checks again when it fires.
                WaitChange::Restarted if !self.claimants.contains_key(&demand) => {}
                WaitChange::Began | WaitChange::Restarted => self.review_claimant(state, demand),
            }
        }
        if state.take_cluster_changed() && !self.claimants.is_empty() {
            self.changed_at = self.next_change();
            self.search_again_soon(state);
        }
    }

    fn next_change(&mut self) -> u64 {
        self.changes += 1;
        self.changes
    }

    /// Makes the demand a claimant, or sets a timer for when it will be one.
    pub fn review_claimant(&mut self, state: &mut State, key: DemandId) {
        let Some(demand) = state.demands().waiting(key) else { return };
        let at = eligible_at(state, demand);
        if state.now() < at {
            self.claimants.remove(&key);
            state.set_timer(Timer::RevokeAfter(key), at);
        } else {
            self.claimants.insert(key, 0);
            self.changed_at = self.next_change();
            self.round_is_due = true;
            state.set_timer(Timer::VictimSearch, state.now().max(self.next_round_after));
        }
    }

    fn search_again_soon(&mut self, state: &mut State) {
        if !std::mem::replace(&mut self.round_is_due, true) {
            state.set_timer(Timer::VictimSearch, state.now() + ROUND_INTERVAL);
        }
    }

    /// Chooses the claimants of this round, and orders them by their `position` in the fair queue.
    /// It runs after allocation, so none of them fits anywhere.
    pub fn begin_round(
        &mut self,
        state: &State,
        position: impl Fn(DemandId) -> u64,
    ) -> SearchRound {
        self.round_is_due = false;
        if state.revocations().mode == RevocationMode::Off {
            return SearchRound::default();
        }
        let mut by_tenant = BTreeMap::<_, Vec<_>>::new();
        for (&demand, &searched) in self.claimants.iter().filter(|it| *it.1 < self.changed_at) {
            by_tenant.entry(tenant_role(state, demand)).or_default().push((searched, demand));
        }
        let count: usize = by_tenant.values().map(Vec::len).sum();
        if count > SEARCHES_PER_ROUND {
            self.next_round_after = state.now() + BUSY_INTERVAL;
        }
        let mut due = self.rate_limits.choose(by_tenant, SEARCHES_PER_ROUND, state.now());
        due.sort_by_cached_key(|&demand| position(demand));
        SearchRound { is_unfinished: due.len() < count, due: due.into(), searches: 0 }
    }

    /// Searches for the round's next claimant. Returns false when the round is over.
    pub fn search_next(&mut self, state: &mut State, round: &mut SearchRound) -> bool {
        if round.searches < 2 * SEARCHES_PER_ROUND
            && let Some(demand) = round.due.pop_front()
        {
            round.searches += 1;
            if !self.rate_limits.has_budget(tenant_role(state, demand), state.now()) {
                round.is_unfinished = true;
            } else if self.search_for(state, demand) {
                round.due.push_back(demand);
            }
            return true;
        }
        if round.is_unfinished || !round.due.is_empty() {
            self.search_again_soon(state);
        }
        false
    }

    /// Returns whether a revocation has begun.
    fn search_for(&mut self, state: &mut State, key: DemandId) -> bool {
        let searched = self.next_change();
        let Some(last_search) = self.claimants.get_mut(&key) else { return false };
        *last_search = searched;
        let demand = state.demand(key);
        // With `max_per`, two revocations at once could both be for the last task that a rack may
        // have. Tasks with volumes all go to one agent.
        let is_single = demand.constraints.caps().next().is_some() || demand.volumes.is_some();
        let most = if is_single { 1 } else { demand.unserved() };
        if state.claims().of(demand, ClaimKind::Revocation).len() as u64 >= most {
            return false;
        }
        let is_on = state.revocations().mode == RevocationMode::On;
        if is_on && let Some(agent) = earmark_on_guarantee(state, key) {
            state.withdraw_from_offer(agent, "its resources are claimed by a guarantee");
            state.open_claim(key, &[agent], ClaimKind::Earmark);
            return false;
        }
        match plan(state, demand, state.now()) {
            Ok(plan) if is_on => {
                let cost = Duration::from_secs(plan.victims.len() as u64)
                    / state.settings().revoke_rate.max(1);
                self.rate_limits.spend(tenant_role(state, key), cost, state.now());
                // It may need more, so it is due another search even if nothing changes.
                self.claimants.insert(key, 0);
                begin(state, key, plan);
                return true;
            }
            Ok(plan) => {
                log_victims(state, key, &plan.victims, "would_revoke", "would lose");
                state.restart_wait(key);
            }
            Err(NoPlan { blocker, matures_at, overrides_at }) => {
                let is_temporary =
                    matches!(blocker, Blocker::AlreadyFreeing | Blocker::IdleExecutorIsNext);
                let soon = is_temporary.then(|| state.now() + Duration::from_secs(30));
                let overrides_at = overrides_at.map(|at| at.max(state.now() + ROUND_INTERVAL));
                if let Some(at) = [matures_at.or(soon), overrides_at].into_iter().flatten().min() {
                    state.set_timer(Timer::RevokeAfter(key), at);
                }
            }
        }
        false
    }
}

fn tenant_role(state: &State, demand: DemandId) -> &RoleName {
    &state.account(state.demand(demand).tenant).role
}

/// An agent on which only another demand's earmark keeps a guaranteed task of `key` from starting.
fn earmark_on_guarantee(state: &State, key: DemandId) -> Option<AgentKey> {
    if !share::is_guaranteed(state, key) {
        return None;
    }
    let demand = state.demand(key);
    let search = VictimSearch::new(state, demand, None, state.now());
    let earmarks = state
        .claims()
        .iter()
        .map(|(_, claim)| claim)
        .filter(|it| it.kind == ClaimKind::Earmark && !share::is_guaranteed(state, it.demand));
    earmarks.flat_map(|claim| claim.parts.iter().copied()).find(|&agent| {
        let row = state.agent(agent);
        fit::could_start_on(state, demand, row)
            && search.lacking(row, &BTreeSet::new(), true).is_empty()
    })
}
