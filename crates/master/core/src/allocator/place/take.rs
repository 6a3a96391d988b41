//! Picks the exact resources for a task on its agent, and rescinds the offers that are in the way.

use std::borrow::Cow;

use allot_model::Resources;

use crate::fit;
use crate::state::{Allotment, DemandEntry, Offer, State};
use crate::table::{AgentKey, DemandId};

/// Picks the exact resources for `allotment`, after rescinding as few offers as that takes.
pub(crate) fn take_resources(
    state: &mut State,
    demand: DemandId,
    agent: AgentKey,
    allotment: &Allotment,
) -> Allotment {
    let request = &allotment.resources;
    while let Some(number) = offer_in_the_way(state, state.demand(demand), agent, allotment) {
        state.rescind_unused(number, "its hold is over, and another framework wants it");
    }
    let member = state.demand(demand).member;
    if !state.agent(agent).reserved.is_empty() {
        // If the task uses a parent role's reservation, that can meet part of its own role's
        // guarantee. Less must then be kept free for the guarantee, so demands that it blocked are
        // tried again.
        state.quota_freed(member);
    }
    let row = state.agent(agent);
    let pool = fit::usable_on(state, member, row, None).pool;
    let pool = state.demand(demand).preferred_pool(row, &pool, request).map_or(pool, Cow::Owned);
    // Take the role's reserved ports and devices first, which leaves the rest for other roles.
    let mut picked = Resources::default();
    for reserved in row.reserved.iter().filter(|it| state.is_within(member, it.role)) {
        picked +=
            &pool.pick_up_to(&reserved.resources.named()).pick_up_to(&request.lacking(&picked));
    }
    if picked.is_empty() {
        return allotment.narrowed_to(pool.pick_up_to(request));
    }
    picked += &pool.without(&picked).pick_up_to(&request.lacking(&picked));
    allotment.narrowed_to(picked)
}

fn offer_in_the_way(
    state: &State,
    demand: &DemandEntry,
    agent: AgentKey,
    allotment: &Allotment,
) -> Option<u64> {
    let request = &allotment.resources;
    let agent = Some(state.agent(agent)).filter(|agent| !agent.rescindable.is_empty())?;
    let usable = fit::usable_on(state, demand.member, agent, None);
    let lacking = request.lacking(&usable.pool.pick_up_to(request));
    if lacking.is_empty()
        && usable.blocking(&fit::quota_of(state, demand.member), allotment).is_none()
    {
        return None;
    }
    let rescindable = state.offers_on(agent).filter(|(_, offer)| fit::may_rescind(demand, offer));
    let usefulness = |offer: &Offer| {
        (!lacking.fits_within(&offer.resources), offer.resources.pick_up_to(&lacking).is_empty())
    };
    rescindable.min_by_key(|&(number, offer)| (usefulness(offer), number)).map(|(number, _)| number)
}
