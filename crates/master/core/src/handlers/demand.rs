//! What a framework asks for: declared demand, and open offers.

use std::collections::BTreeSet;

use allot_model::{Demand, Invalid, Quantities, ResourceName, Resources, RoleName, limits};

use super::access::check_user;
use super::volumes::check_demand_volumes;
use crate::avoidance;
use crate::state::{Agent, State};
use crate::table::{AccountKey, FrameworkKey};

pub(super) fn declare(
    state: &mut State,
    framework: FrameworkKey,
    mut spec: Demand,
) -> Result<(), Invalid> {
    spec.validate()?;
    let row = state.framework(framework);
    let old = row.demands.get(&spec.key).copied();
    if spec.count == 0 {
        old.into_iter().for_each(|demand| state.withdraw_demand(demand));
        return Ok(());
    }
    check_demand_volumes(state, framework, &mut spec)?;
    if !state.overcommits(framework) {
        check_above_overhead(state, &spec)?;
    }
    if spec.in_executors || state.overcommits(framework) {
        // An executor has its own user, and a gateway's framework names one only with each task.
        spec.user = None;
    } else {
        check_user(state, framework, &mut spec.user).map_err(Invalid::new)?;
    }
    let role = own_role(state, framework, spec.role.take())?;
    spec.role = Some(role.clone());
    let Some(demand) = old else {
        Invalid::unless_within("demands", row.demands.len() + 1, limits::DEMANDS_PER_FRAMEWORK)?;
        let demand = state.add_demand(framework, &role, spec);
        avoidance::review(state, demand);
        return Ok(());
    };
    let count = std::mem::replace(&mut spec.count, state.demand(demand).spec.count);
    let avoid = std::mem::replace(&mut spec.avoid, state.demand(demand).spec.avoid.clone());
    if spec == state.demand(demand).spec {
        state.restate_count(demand, count);
        if avoid != spec.avoid {
            avoidance::set_list(state, demand, avoid);
        }
    } else {
        state.withdraw_demand(demand);
        spec.count = count;
        spec.avoid = avoid;
        let demand = state.add_demand(framework, &role, spec);
        avoidance::review(state, demand);
    }
    Ok(())
}

/// Refuses a demand whose tasks every agent would refuse, since waiting would not help.
fn check_above_overhead(state: &State, spec: &Demand) -> Result<(), Invalid> {
    let mut agents = state.agents().iter().map(|(_, agent)| agent);
    let is_below =
        |agent: &Agent| !spec.in_executors && state.is_below_overhead(&spec.shape, agent);
    match agents.next() {
        Some(first) if is_below(first) && agents.all(is_below) => Err(Invalid::new(format!(
            "{} is below the executor overhead on every agent ({} on {}), and the overhead \
             policy is minimum; ask for at least that",
            spec.shape, first.info.overhead, first.info.hostname
        ))),
        _ => Ok(()),
    }
}

/// The named role if it is one of the framework's, and its first if none is named.
fn own_role(
    state: &State,
    framework: FrameworkKey,
    role: Option<RoleName>,
) -> Result<RoleName, Invalid> {
    let info = &state.framework(framework).record.info;
    match role {
        None => Ok(info.roles.first().cloned().unwrap_or_default()),
        Some(role) if info.roles.contains(&role) => Ok(role),
        Some(role) => Err(Invalid::new(format!(
            "framework {} did not subscribe with the role {role}",
            info.name
        ))),
    }
}

pub(super) fn members_in(
    state: &mut State,
    framework: FrameworkKey,
    roles: Vec<RoleName>,
) -> Result<BTreeSet<AccountKey>, Invalid> {
    let all = || state.framework(framework).record.info.roles.clone();
    let roles = if roles.is_empty() { all() } else { roles };
    let own = |role| own_role(state, framework, Some(role));
    let roles: Vec<_> = roles.into_iter().map(own).collect::<Result<_, _>>()?;
    Ok(roles.iter().map(|role| state.open_member(framework, role)).collect())
}

/// Starts open offers in these roles, or in all of the framework's, and clears their filters.
pub(super) fn revive(
    state: &mut State,
    framework: FrameworkKey,
    roles: Vec<RoleName>,
    minimum: Option<Quantities>,
) -> Result<(), Invalid> {
    let needs_some_mem = minimum.is_none();
    let usual = || [(ResourceName::Cpus, 10)].into_iter().collect();
    let minimum = Resources::from(minimum.unwrap_or_else(usual));
    minimum.check_request()?;
    let members = members_in(state, framework, roles)?;
    for &member in &members {
        let mut spec = Demand::new("open-offers".parse()?, minimum.clone(), 1);
        spec.role = Some(state.account(member).role.clone());
        // The member's declared demand goes first, or the open offer would take all its resources.
        spec.priority = i32::MIN;
        state.start_open_offers(framework, member, spec, needs_some_mem);
    }
    state.drop_filters(framework, |member| members.contains(&member));
    Ok(())
}
