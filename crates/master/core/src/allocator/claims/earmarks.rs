//! Decides when a demand gets an earmark: a claim on an agent, so that smaller tasks stop taking
//! each piece that comes free there.
//!
//! A demand is *overdue* once it has made no progress for `--earmark-after`. It gets an earmark
//! when a demand behind it in the queue is about to take resources on an agent where it could run.
//!
//! An earmark has no time limit, because a limit would starve the demand. If it stops growing, the
//! demand becomes overdue again and may get a second agent. After that, each new earmark replaces
//! the older one, and takes twice the wait. What has gathered lies idle, so only a few demands have
//! earmarks at one time, and those are shared among tenants.

use std::time::Duration;

use allot_model::Quantities;

use super::ClaimTracker;
use crate::allocator::{Allocator, Candidate, Wait};
use crate::fit::{self, QuotaBound};
use crate::state::{Agent, DemandEntry, State, Timer};
use crate::table::{AccountKey, DemandId};

/// With stalled claims included, the limit on demands with claims is this many times higher.
const STALLED_FACTOR: usize = 8;

/// How many demands may have claims that are still growing.
fn most_claiming(state: &State) -> usize {
    4 + state.agents().connected as usize / 100
}

impl ClaimTracker {
    /// Stalled claims do not count against `most`, so that they cannot block other demands.
    fn is_below_limit(&self, most: usize) -> bool {
        self.claiming - self.stalled < most && self.claiming < STALLED_FACTOR * most
    }

    /// A tenant's first earmark is allowed beyond the limit, for up to `most` tenants.
    fn allows_first_of(&self, tenant: AccountKey, most: usize) -> bool {
        self.claiming_by_tenant.len() < most && !self.claiming_by_tenant.contains_key(&tenant)
    }

    /// Whether some overdue demand may get its first earmark.
    pub fn may_add_any(&self, state: &State) -> bool {
        let most = most_claiming(state);
        self.is_below_limit(most)
            || (self.claiming_by_tenant.len() < most
                && self.overdue_by_tenant.keys().any(|&it| self.allows_first_of(it, most)))
    }

    pub fn may_earmark_for(&self, state: &State, key: DemandId) -> bool {
        let most = most_claiming(state);
        self.overdue.contains(&key)
            && (!state.demand(key).claims.is_empty()
                || self.is_below_limit(most)
                || self.allows_first_of(state.demand(key).tenant, most))
    }
}

impl Allocator {
    /// Returns whether that is a change.
    pub fn set_overdue(&mut self, state: &State, demand: DemandId, is_overdue: bool) -> bool {
        let ClaimTracker { overdue, overdue_by_tenant, stalled, .. } = &mut self.claims;
        let changed = if is_overdue { overdue.insert(demand) } else { overdue.remove(&demand) };
        if changed {
            overdue_by_tenant.tally(self.waits[demand].tenant, is_overdue);
            if self.waits[demand].claims != 0 {
                *stalled = if is_overdue { *stalled + 1 } else { *stalled - 1 };
            }
            self.update_need(state, demand);
        }
        changed
    }

    /// Starts the demand's wait for an earmark again.
    pub fn note_progress(&mut self, state: &mut State, demand: DemandId) {
        self.waits[demand].progress_at = state.now();
        if self.set_overdue(state, demand, false) {
            self.review_overdue(state, demand);
        }
    }

    /// Marks the demand as overdue, or sets a timer for when it will be. Progress does not move the
    /// timer, which checks again when it fires.
    pub fn review_overdue(&mut self, state: &mut State, demand: DemandId) {
        if !state.protections().earmarks {
            return;
        }
        let Wait { claims, claims_tried, progress_at, .. } = self.waits[demand];
        let doublings = if claims == 0 { 0 } else { claims_tried.min(16) };
        let due = progress_at + state.settings().earmark_after.saturating_mul(1 << doublings);
        if due <= state.now() && progress_at < state.now() {
            self.set_overdue(state, demand, true);
        } else {
            state
                .set_timer(Timer::Overdue(demand), due.max(state.now() + Duration::from_millis(1)));
        }
    }

    /// Whether giving `candidate` to the member `taker` would overtake the demand `key`, which is
    /// ahead in the queue, on an agent where that demand could start once enough is free.
    pub fn would_overtake(
        &self,
        state: &State,
        key: DemandId,
        taker: AccountKey,
        candidate: &Candidate,
    ) -> bool {
        let demand = state.demand(key);
        let agent = state.agent(candidate.agent);
        let shape = demand.spec.shape.amounts();
        let taken = candidate.fit.request.resources.amounts();
        let could_use_agent = agent.claimed.is_none()
            && self.claims.may_earmark_for(state, key)
            && !shape.least(taken).is_empty()
            && fit::could_start_on(state, demand, agent)
            && !self.has_earmarked_its_share(state, key, taker);
        could_use_agent && {
            // A demand that its quota blocks is overtaken only by those who share that quota.
            let quota = fit::quota_of(state, demand.member);
            let is_shared = |bound: &QuotaBound| {
                bound.headroom != 0
                    && taken.get(&bound.resource) != 0
                    && state.is_within(taker, bound.account)
            };
            quota.could_ever_admit(&demand.ranking_shape)
                && quota.blocking(shape).is_none_or(is_shared)
        }
    }

    /// Whether the demand must do without a new earmark, because its side has claimed enough
    /// already. `taker` is the member of another tenant that is about to get the resources.
    ///
    /// This counts the other claims of the demand's side as if they were complete. It returns true
    /// if that side would then rank behind the taker's side.
    ///
    /// A new claim is empty, and does not raise a rank. Without this check, a tenant with a share
    /// of 10% could earmark another 50% of the cluster ahead of a tenant with 20%.
    fn has_earmarked_its_share(&self, state: &State, key: DemandId, taker: AccountKey) -> bool {
        let DemandEntry { member, tenant, .. } = *state.demand(key);
        if !self.claims.claiming_by_tenant.contains_key(&tenant) || state.is_within(taker, tenant) {
            return false;
        }
        let side = |of, other| state.chain(of).take_while(|&it| !state.is_within(other, it)).last();
        let (Some(ours), Some(theirs)) = (side(member, taker), side(taker, member)) else {
            return false;
        };
        let mut lacking = Quantities::default();
        for row in state.claims().iter().flat_map(|it| &it.1.parts).map(|&it| state.agent(it)) {
            if let Some(part) = &row.claimed
                && part.demand != key
                && state.is_within(part.member, ours)
            {
                let needs = fit::task_needs(state, state.demand(part.demand), row).resources;
                lacking += &needs.amounts().beyond(part.gathered.resources.amounts());
            }
        }
        let rank = |side, mut more: Quantities| {
            more += &state.account(side).held;
            self.basis.dominant_rank(&more, state.account(side).weight())
        };
        !lacking.is_empty() && rank(ours, lacking) > rank(theirs, Quantities::default())
    }

    /// Counts a turn in which an overdue demand fitted nowhere.
    ///
    /// An overdue demand gets a turn in every round, which is wasted if the demand would not fit
    /// even on an empty agent. Such a demand stops being overdue, and its wait starts again.
    /// The check for that visits every agent, so a larger cluster runs it less often: once the
    /// failed turns exceed an eighth of the connected agents. With 800 agents, that is 101 turns.
    pub fn note_failed_turn(&mut self, state: &mut State, key: DemandId) {
        self.waits[key].failed_turns += 1;
        if self.waits[key].failed_turns <= state.agents().connected / 8 {
            return;
        }
        self.waits[key].failed_turns = 0;
        let demand = state.demand(key);
        let could_fit = |(_, agent): (_, &Agent)| {
            demand.spec.shape.fits_within(&agent.info.resources)
                && fit::check_eligible(state, demand, agent).is_ok()
        };
        if demand.claims.is_empty() && !state.agents().iter().any(could_fit) {
            self.note_progress(state, key);
        }
    }
}
