//! The misfits that no wait would end.
//!
//! [`check_eligible`](super::check_eligible) stops at its first misfit, which may be one that
//! passes by itself. An explanation needs all of those that do not.

use super::{
    Misfit, VolumeMisfit, check_volumes, exceeded_port_limit, is_below_overhead, other_owner,
    user_of,
};
use crate::state::{Agent, DemandEntry, State};

/// The demand's constraints that the agent violates, however few tasks run anywhere, by index.
pub(crate) fn violated_constraints(
    demand: &DemandEntry,
    agent: &Agent,
) -> impl Iterator<Item = usize> {
    let violated = demand.constraints.violated(&agent.location, 1);
    violated.filter(|&index| !demand.spec.constraints[index].counts_tasks())
}

/// All but the constraints and the size of the task.
pub(crate) fn lasting_misfits(
    state: &State,
    demand: &DemandEntry,
    agent: &Agent,
) -> impl Iterator<Item = Misfit> + use<> {
    let spec = &demand.spec;
    let info = &agent.info;
    let volumes = demand.volumes.as_ref().and_then(|needs| {
        check_volumes(state, &needs.owner, demand.member, &needs.availability, agent).err()
    });
    let is_permitted = info.permits(spec.user.as_deref());
    let is_user_owned = is_permitted
        && info.containment.one_principal_per_user
        && !spec.in_executors
        && other_owner(state, demand.framework, agent, user_of(state, demand, agent)).is_some();
    let lacks_executor = spec.in_executors && !agent.executors.contains_key(&demand.framework);
    let most_ports = exceeded_port_limit(state, demand.member, &spec.shape, agent);
    let misfits = [
        volumes.filter(|&it| it != VolumeMisfit::Waits).map(Misfit::Volume),
        (!spec.requires.missing_from(info.enforces).is_empty()).then_some(Misfit::Unenforced),
        (!spec.needs.missing_from(info.features).is_empty()).then_some(Misfit::Unsupported),
        (!is_permitted).then_some(Misfit::User),
        lacks_executor.then_some(Misfit::NoExecutor),
        is_below_overhead(state, demand, agent).then_some(Misfit::BelowOverhead),
        most_ports.filter(|_| !demand.open).map(Misfit::Ports),
        is_user_owned.then_some(Misfit::UserTaken),
    ];
    misfits.into_iter().flatten()
}
