//! Keeps an earmark that has stopped growing from idling its agent at another tenant's cost.
//!
//! An earmark may be waiting for a task that never ends. So if it has stalled while another tenant
//! could use the agent, it is *capped*: it keeps only what fits within its tenant's share. When the
//! tasks that were in its way have ended, it gathers in full again and gets twice as long before it
//! counts as stalled. That way it outlasts tasks of any length in the end.
//!
//! A tenant decides how long its own tasks run, so an earmark that waits for those is capped at
//! once.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::{ResourceName, Resources, TaskId, Time};

use crate::allocator::Allocator;
use crate::fit;
use crate::share::{self, equal_split};
use crate::state::{Agent, ClaimPart, DemandEntry, State, Timer};
use crate::table::{AccountKey, AgentKey, DemandId};

const LEAST_BETWEEN_REVIEWS: Duration = Duration::from_secs(1);

pub(super) struct Stall {
    /// When the earmark last gained something, or began to gather in full.
    pub grew_at: Time,
    /// It has stalled once it has gained nothing for this long.
    timeout: Duration,
    pub capped_at: Option<Time>,
}

impl Allocator {
    /// Runs at intervals for as long as the agent has an earmark.
    pub fn review_stall(&mut self, state: &mut State, agent: AgentKey) {
        let row = state.agent(agent);
        let Some(part) = &row.claimed else { return };
        let demand = state.demand(part.demand);
        let claim = part.claim;
        let now = state.now();
        let earmark_after = state.settings().earmark_after;
        let fresh =
            Stall { grew_at: now, timeout: earmark_after.saturating_mul(2), capped_at: None };
        let stall = self.claims.stalls.entry(claim).or_insert(fresh);
        let is_exempt = share::is_guaranteed(state, part.demand);
        let was_capped = stall.capped_at.is_some();
        if let Some(at) = stall.capped_at {
            let is_old = |id: &TaskId, _| {
                state.tasks().get(id).is_some_and(|it| it.record.launched_at <= at)
            };
            if is_exempt || !is_blocked_by(state, demand, row, is_old) {
                let timeout = stall.timeout.max(now.since(at)).saturating_mul(2);
                *stall = Stall { grew_at: now, timeout, capped_at: None };
            }
        }
        if stall.capped_at.is_none() && !is_exempt {
            let is_own = |_: &TaskId, member| state.is_within(member, demand.tenant);
            let has_stalled = now.since(stall.grew_at) >= stall.timeout
                || is_blocked_by(state, demand, row, is_own);
            stall.capped_at = (has_stalled
                && keeps_a_rival_waiting(state, &self.waiting, part, row))
            .then_some(now);
        }
        let is_capped = stall.capped_at.is_some();
        if is_capped {
            let excess = beyond_share(state, demand, &Resources::default());
            let kept = part.gathered.narrowed_to(part.gathered.resources.without(&excess));
            if kept.resources != part.gathered.resources {
                state.shrink_claim(agent, kept);
            }
        }
        state.set_timer(Timer::Stall(agent), now + earmark_after.max(LEAST_BETWEEN_REVIEWS));
        if was_capped || is_capped {
            self.gather(state, claim);
        }
    }
}

/// Whether another tenant could start a task on the agent, if it were not for the earmark.
fn keeps_a_rival_waiting(
    state: &State,
    waiting: &BTreeSet<DemandId>,
    part: &ClaimPart,
    agent: &Agent,
) -> bool {
    let tenant = state.demand(part.demand).tenant;
    let mut idle = agent.free.clone();
    idle += &part.gathered.resources;
    waiting.iter().map(|&it| state.demand(it)).any(|rival| {
        !state.is_within(rival.member, tenant)
            && fit::task_needs(state, rival, agent).resources.fits_within(&idle)
            && fit::could_start_on(state, rival, agent)
            && fit::quota_of(state, rival.member).blocking(&rival.ranking_shape).is_none()
    })
}

/// By how much the demand's tenant would exceed its share, if it also had `more`.
pub(super) fn beyond_share(state: &State, demand: &DemandEntry, more: &Resources) -> Resources {
    let excess = demand.ranking_shape.map(|name, _| {
        let held = state.account(demand.tenant).held.get(name);
        let all = held.saturating_add(more.amounts().get(name));
        all.saturating_sub(portion(state, demand.tenant, name))
    });
    excess.into()
}

/// Whether the chosen tasks alone leave too little of the agent for the demand.
fn is_blocked_by(
    state: &State,
    demand: &DemandEntry,
    agent: &Agent,
    is_chosen: impl Fn(&TaskId, AccountKey) -> bool,
) -> bool {
    let mut taken = Resources::default();
    for (id, allocation) in agent.allocations.iter() {
        if allocation.member.is_some_and(|member| is_chosen(id, member)) {
            taken += &allocation.booked;
        }
    }
    let left = fit::capacity_for(state, demand.member, agent).without(&taken);
    !fit::task_needs(state, demand, agent).resources.fits_within(&left)
}

/// The account's weighted part of a resource, plus what the others leave unused of theirs.
fn portion(state: &State, account: AccountKey, name: &ResourceName) -> u64 {
    let row = state.account(account);
    let Some(parent) = row.parent else { return state.totals().in_service().get(name) };
    let whole = portion(state, parent, name);
    // Add one, because ranks are rounded down.
    let split = u128::from(equal_split(state.account(parent), name, whole)) + 1;
    let part = (split * u128::from(row.weight())).saturating_mul(whole.into()) >> 64;
    whole.min(part as u64)
}
