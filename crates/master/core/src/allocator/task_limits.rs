//! An agent's places for tasks and executors. They are in no share, so the last of them are kept
//! from a tenant that has many there already. Nor may one task have all its ports, since revocation
//! leaves a tenant its only task.

use allot_model::limits::TASKS_PER_AGENT;
use allot_model::{ResourceName, Resources};

use crate::Core;
use crate::agents::Agent;
use crate::table::AccountKey;

/// This many places go only to tenants with fewer than `FEW_TASKS` on the agent.
const KEPT_SLOTS: u64 = 1000;
const FEW_TASKS: u64 = 100;

/// Of one tenant on one agent, which takes 256 in all.
pub(crate) const EXECUTORS_PER_TENANT: usize = 128;

/// Of this many unreserved ports or more, one task leaves a tenth. Fewer may be one service's.
const MANY_PORTS: u64 = 100;

impl Core {
    /// The most ports that one task may have on the agent, if the shape has more and would fit.
    #[inline]
    pub(crate) fn exceeded_port_limit(
        &self,
        member: AccountKey,
        shape: &Resources,
        agent: &Agent,
    ) -> Option<u64> {
        let ports = |it: &Resources| it.amounts().get(&ResourceName::Ports);
        let asked = Some(ports(shape)).filter(|&it| it > MANY_PORTS - MANY_PORTS / 10)?;
        let unreserved = ports(&self.capacity_for(self.accounts.root, agent));
        let usable = ports(&self.capacity_for(member, agent));
        let most = usable.saturating_sub(unreserved / 10);
        (unreserved >= MANY_PORTS && most < asked && asked <= usable).then_some(most)
    }

    /// How many more tasks the tenant may be given on the agent, beyond those on offer.
    #[inline]
    pub(crate) fn task_slots_left(&self, tenant: AccountKey, agent: &Agent) -> u64 {
        let taken = agent.allocations.len() as u64 + agent.slots;
        let free = (TASKS_PER_AGENT as u64).saturating_sub(taken);
        if free > KEPT_SLOTS {
            return free - KEPT_SLOTS;
        }
        let is_own = |member| self.accounts.is_within(member, tenant);
        let tasks = agent.allocations.values().filter(|it| it.member.is_some_and(is_own));
        let offers = self.offers_on(agent).filter(|(_, it)| is_own(it.member));
        let slots: u64 = offers.flat_map(|(_, it)| it.slots.values()).sum();
        free.min(FEW_TASKS.saturating_sub(tasks.take(FEW_TASKS as usize).count() as u64 + slots))
    }

    pub(crate) fn may_add_executor(&self, tenant: AccountKey, agent: &Agent) -> bool {
        let members =
            agent.executors.values().flatten().filter_map(|id| agent.allocations.get(id)?.member);
        members.filter(|&it| self.accounts.is_within(it, tenant)).count() < EXECUTORS_PER_TENANT
    }
}
