//! Keeps two principals from running as one Unix user on an agent that cannot contain tasks. The
//! agent would refuse the second principal's task, so that task waits for another agent instead.

use allot_model::{Principal, TaskSpec};

use crate::state::{Agent, DemandEntry, State, user_on};
use crate::table::FrameworkKey;

fn principal_of(state: &State, framework: FrameworkKey) -> Option<&Principal> {
    state.framework(framework).record.principal.as_ref()
}

/// The Unix user of the demand's tasks. If it names none, this assumes the token's default.
pub(crate) fn user_of<'a>(state: &'a State, demand: &'a DemandEntry, agent: &'a Agent) -> &'a str {
    let grant = state.framework(demand.framework).grant.as_ref();
    let default = || grant?.task_users.first().map(String::as_str);
    user_on(&agent.info, demand.spec.user.as_deref().or_else(default))
}

/// The principal that owns the user on the agent, unless that is the framework's own.
pub(crate) fn other_owner<'a>(
    state: &State,
    framework: FrameworkKey,
    agent: &'a Agent,
    user: &str,
) -> Option<&'a Principal> {
    let own = principal_of(state, framework)?;
    agent.info.containment.user_principals.get(user).filter(|&owner| owner != own)
}

/// Whether the demand's user belongs to another principal on the agent, or is on offer to one.
#[inline]
pub(super) fn is_user_taken(state: &State, demand: &DemandEntry, agent: &Agent) -> bool {
    let containment = &agent.info.containment;
    if !containment.one_principal_per_user || demand.spec.in_executors {
        return false;
    }
    let Some(own) = principal_of(state, demand.framework) else { return false };
    let user = user_of(state, demand, agent);
    if let Some(owner) = containment.user_principals.get(user) {
        return owner != own;
    }
    let offers = state.offers_on(agent).map(|(_, it)| it).filter(|it| !it.rescindable);
    let offered = offers.flat_map(|offer| {
        let open = state.framework(offer.framework).open.get(&offer.member);
        offer.slots.keys().chain(open.filter(|_| offer.open))
    });
    offered.chain(agent.claimed.as_ref().map(|it| &it.demand)).any(|&other| {
        let other = state.demand(other);
        principal_of(state, other.framework).is_some_and(|it| it != own)
            && user_of(state, other, agent) == user
    })
}

/// Why the agent would refuse the task, if it would.
pub(crate) fn user_conflict(
    state: &State,
    framework: FrameworkKey,
    agent: &Agent,
    task: &TaskSpec,
) -> Option<String> {
    let info = &agent.info;
    if !info.containment.one_principal_per_user || task.executor().is_some() {
        return None;
    }
    let user = user_on(info, task.command.user.as_deref());
    let owner = other_owner(state, framework, agent, user)?;
    Some(format!(
        "{} cannot contain tasks, and its user {user:?} belongs to {owner}",
        info.hostname
    ))
}
