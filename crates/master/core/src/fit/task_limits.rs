//! Limits that keep one tenant from using up an agent's task slots, executors or ports.
//!
//! Slots and executors count toward no share, so fairness does not ration them. One task may not
//! have all the ports, because revocation never takes a tenant's only task.

use allot_model::limits::TASKS_PER_AGENT;
use allot_model::{ResourceName, Resources};

use super::usable::capacity_for;
use crate::state::{Agent, State};
use crate::table::AccountKey;

/// The last slots of an agent go only to tenants with fewer than `FEW_TASKS` tasks there.
const KEPT_SLOTS: u64 = 1000;

const FEW_TASKS: u64 = 100;

/// The most executors of one tenant on one agent. An agent runs 256 in all.
pub(crate) const EXECUTORS_PER_TENANT: usize = 128;

/// If an agent has this many unreserved ports, one task must leave a tenth of them. A smaller range
/// may be meant for a single service.
const MANY_PORTS: u64 = 100;

/// The most ports that one task may have on the agent, if the shape has more and would fit.
#[inline]
pub(crate) fn exceeded_port_limit(
    state: &State,
    member: AccountKey,
    shape: &Resources,
    agent: &Agent,
) -> Option<u64> {
    let ports = |it: &Resources| it.amounts().get(&ResourceName::Ports);
    let asked = Some(ports(shape)).filter(|&it| it > MANY_PORTS - MANY_PORTS / 10)?;
    let unreserved = ports(&capacity_for(state, state.root(), agent));
    let usable = ports(&capacity_for(state, member, agent));
    let most = usable.saturating_sub(unreserved / 10);
    (unreserved >= MANY_PORTS && most < asked && asked <= usable).then_some(most)
}

/// How many ports an agent needs, for one task to have this many.
pub(crate) fn ports_for_one_task_of(ports: u64) -> u64 {
    if ports < MANY_PORTS { ports } else { ports + ports.div_ceil(9) }
}

/// How many more tasks the tenant may be given on the agent, beyond those on offer.
#[inline]
pub(crate) fn task_slots_left(state: &State, tenant: AccountKey, agent: &Agent) -> u64 {
    let taken = agent.allocations.len() as u64 + agent.slots;
    let free = (TASKS_PER_AGENT as u64).saturating_sub(taken);
    if free > KEPT_SLOTS {
        return free - KEPT_SLOTS;
    }
    let is_own = |member| state.is_within(member, tenant);
    let tasks = agent.allocations.values().filter(|it| it.member.is_some_and(is_own));
    let offers = state.offers_on(agent).filter(|(_, it)| is_own(it.member));
    let slots: u64 = offers.flat_map(|(_, it)| it.slots.values()).sum();
    free.min(FEW_TASKS.saturating_sub(tasks.take(FEW_TASKS as usize).count() as u64 + slots))
}

pub(crate) fn may_add_executor(state: &State, tenant: AccountKey, agent: &Agent) -> bool {
    let members =
        agent.executors.values().flatten().filter_map(|id| agent.allocations.get(id)?.member);
    members.filter(|&it| state.is_within(it, tenant)).count() < EXECUTORS_PER_TENANT
}
