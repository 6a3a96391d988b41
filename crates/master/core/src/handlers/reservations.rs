//! Dynamic reservations. An operator sets or removes a role's whole reservation on an agent, and an
//! extension may add to it or take from it in parts.

use std::collections::BTreeMap;

use allot_model::records::ReservationRecord;
use allot_model::{
    AgentId, Invalid, Quantities, Refusal, RefusalKind, Resources, RoleName, check_reservations,
};

use crate::extension::ReservationChange;
use crate::reads::agent_named;
use crate::state::State;

pub(super) fn reserve(
    state: &mut State,
    agent: &str,
    role: RoleName,
    resources: Resources,
) -> Result<AgentId, Refusal> {
    if resources.is_empty() {
        return Err(
            Invalid::new("a reservation cannot be empty; use unreserve to remove one").into()
        );
    }
    let agent = agent_named(state, agent)?;
    let info = state.agent(agent).info.clone();
    let others = state.dynamic_reservations_on(&info.id).filter(|other| other.role != role);
    let all = info.reservations.iter().chain(others.map(|other| (&other.role, &other.resources)));
    check_reservations(&info.resources, all.chain([(&role, &resources)]))?;
    let old = state
        .dynamic_reservations_on(&info.id)
        .find(|old| old.role == role)
        .map(|old| old.resources.amounts());
    check_limits_allow(
        state,
        &role,
        &resources.amounts().beyond(old.unwrap_or(&Quantities::default())),
    )?;
    let record = ReservationRecord {
        agent: info.id.clone(),
        hostname: info.hostname.clone(),
        role,
        resources,
    };
    state.put_reservation(agent, record);
    Ok(info.id.clone())
}

fn check_limits_allow(state: &State, role: &RoleName, more: &Quantities) -> Result<(), Refusal> {
    let roles = std::iter::successors(Some(role.clone()), RoleName::parent);
    for account in roles.filter_map(|role| Some(state.account(*state.accounts().roles.get(&role)?)))
    {
        let total = more.map(|name, amount| amount.saturating_add(account.reserved.get(name)));
        if let Some((name, limit)) = account.settings.limit.exceeded_by(&total) {
            let total = name.format_rounded(total.get(name));
            let limit = name.format_rounded(limit);
            let message = format!(
                "role {} would have {name}:{total} reserved, which is above its limit of {limit}; \
                 raise the limit first",
                account.role
            );
            return Err(Refusal::new(RefusalKind::Conflict, message));
        }
    }
    Ok(())
}

/// Also works for an agent that has been forgotten.
pub(super) fn unreserve(
    state: &mut State,
    agent: &str,
    role: &RoleName,
) -> Result<AgentId, Refusal> {
    let known = agent_named(state, agent).map(|key| state.agent(key).info.clone());
    let absent = || {
        let mut ids = state.account(*state.accounts().roles.get(role)?).dynamic_on.iter();
        ids.find(|id| id.as_str() == agent || state.dynamic()[*id][role].hostname.as_str() == agent)
    };
    let has_one =
        |id: &&AgentId| state.dynamic_reservations_on(id).any(|record| record.role == *role);
    let Some(id) =
        known.as_ref().ok().map(|info| &info.id).filter(has_one).or_else(absent).cloned()
    else {
        let info = known?;
        if info.reservations.contains_key(role) {
            let message = format!(
                "role {role} has only a static reservation on {agent}; change the agent's resources"
            );
            return Err(Refusal::new(RefusalKind::Conflict, message));
        }
        let message = format!("role {role} has no reservation on {}", info.hostname);
        return Err(Refusal::new(RefusalKind::NotFound, message));
    };
    state.remove_reservation(&id, role);
    Ok(id)
}

/// The dynamic reservations that an agent has, and those that it is to have, by role.
pub(crate) struct ReservationPlan {
    before: BTreeMap<RoleName, Resources>,
    after: BTreeMap<RoleName, Resources>,
}

pub(super) fn change_reservations(
    state: &mut State,
    agent: &AgentId,
    changes: &[ReservationChange],
) -> Result<(), Refusal> {
    let plan = plan_reservations(state, agent, changes)?;
    apply_reservation_plan(state, agent, plan)
}

pub(super) fn plan_reservations(
    state: &State,
    agent: &AgentId,
    changes: &[ReservationChange],
) -> Result<ReservationPlan, Refusal> {
    let host = state.agent(agent_named(state, agent.as_str())?);
    let conflict = |message| Err(Refusal::new(RefusalKind::Conflict, message));
    let before: BTreeMap<_, _> = state
        .dynamic_reservations_on(agent)
        .map(|it| (it.role.clone(), it.resources.clone()))
        .collect();
    let mut unused = host.free.clone();
    state.offers_on(host).for_each(|(_, offer)| unused += &offer.resources);
    let mut spare = unused.clone();
    host.reserved.iter().for_each(|it| spare = spare.without(&it.resources.named()));
    for idle in state.idle_reservations(host, |_| true) {
        let is_counted = |name: &_| unused.named_amount(name) == 0;
        spare = spare.without(&idle.map(|name, it| if is_counted(name) { it } else { 0 }).into());
    }
    let mut after = before.clone();
    let hostname = &host.info.hostname;
    for ReservationChange { role, resources, adds } in changes {
        let held = after.entry(role.clone()).or_default();
        match (adds, if *adds { &spare } else { &*held }.pick(resources)) {
            (true, Some(part)) => {
                spare -= &part;
                *held += &part;
            }
            (false, Some(part)) => {
                *held -= &part;
                spare += &unused.without(&spare).pick_up_to(&part);
            }
            (true, None) => {
                return conflict(format!(
                    "{hostname} has {spare:#} free and unreserved, which is not enough for {resources}"
                ));
            }
            (false, None) => {
                return conflict(format!(
                    "the dynamic reservation of {role} on {hostname} does not include {resources}"
                ));
            }
        }
    }
    let kept = after.iter().filter(|(_, it)| !it.is_empty());
    check_reservations(&host.info.resources, host.info.reservations.iter().chain(kept))?;
    for (role, resources) in &after {
        let old = before.get(role).map_or_else(Quantities::default, |it| it.amounts().clone());
        check_limits_allow(state, role, &resources.amounts().beyond(&old))?;
    }
    Ok(ReservationPlan { before, after })
}

pub(super) fn apply_reservation_plan(
    state: &mut State,
    agent: &AgentId,
    ReservationPlan { before, mut after }: ReservationPlan,
) -> Result<(), Refusal> {
    after.retain(|role, resources| before.get(role) != Some(resources));
    // Remove before adding, because one role may be given what another gives up.
    for role in after.keys().filter(|role| before.contains_key(*role)) {
        unreserve(state, agent.as_str(), role)?;
    }
    for (role, resources) in after.into_iter().filter(|(_, it)| !it.is_empty()) {
        reserve(state, agent.as_str(), role, resources)?;
    }
    Ok(())
}
