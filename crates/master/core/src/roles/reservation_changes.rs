//! Reservations that grow and shrink by parts, as the Mesos API makes them.

use std::collections::BTreeMap;

use allot_model::{
    AgentId, Quantities, Refusal, RefusalKind, Resources, RoleName, check_reservations,
};

use crate::Core;
use crate::extension::ReservationChange;

/// The dynamic reservations that an agent has, and those that it is to have, by role.
pub(crate) struct Plan {
    before: BTreeMap<RoleName, Resources>,
    after: BTreeMap<RoleName, Resources>,
}

impl Core {
    pub(crate) fn change_reservations(
        &mut self,
        agent: &AgentId,
        changes: &[ReservationChange],
    ) -> Result<(), Refusal> {
        let plan = self.plan_reservations(agent, changes)?;
        self.apply_reservation_plan(agent, plan)
    }

    pub(crate) fn plan_reservations(
        &self,
        agent: &AgentId,
        changes: &[ReservationChange],
    ) -> Result<Plan, Refusal> {
        let host = &self.agents.rows[self.agent_named(agent.as_str())?];
        let conflict = |message| Err(Refusal::new(RefusalKind::Conflict, message));
        let before: BTreeMap<_, _> =
            self.dynamic_on(agent).map(|it| (it.role.clone(), it.resources.clone())).collect();
        let mut unused = host.free.clone();
        self.offers_on(host).for_each(|(_, offer)| unused += &offer.resources);
        let mut spare = unused.clone();
        host.reserved.iter().for_each(|it| spare = spare.without(&it.resources.named()));
        for idle in self.idle_reservations(host, |_| true) {
            let is_counted = |name: &_| unused.named_amount(name) == 0;
            spare =
                spare.without(&idle.map(|name, it| if is_counted(name) { it } else { 0 }).into());
        }
        let (mut after, hostname) = (before.clone(), &host.info.hostname);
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
                        "{hostname} has {spare:#} free and unreserved, which does not hold {resources}"
                    ));
                }
                (false, None) => {
                    return conflict(format!(
                        "the dynamic reservation of {role} on {hostname} does not hold {resources}"
                    ));
                }
            }
        }
        let kept = after.iter().filter(|(_, it)| !it.is_empty());
        check_reservations(&host.info.resources, host.info.reservations.iter().chain(kept))?;
        for (role, resources) in &after {
            let old = before.get(role).map_or_else(Quantities::default, |it| it.amounts().clone());
            self.check_limits_allow(role, &resources.amounts().beyond(&old))?;
        }
        Ok(Plan { before, after })
    }

    pub(crate) fn apply_reservation_plan(
        &mut self,
        agent: &AgentId,
        Plan { before, mut after }: Plan,
    ) -> Result<(), Refusal> {
        after.retain(|role, resources| before.get(role) != Some(resources));
        // First, because one role may be given what another gives up.
        for role in after.keys().filter(|role| before.contains_key(*role)) {
            self.unreserve(agent.as_str(), role)?;
        }
        for (role, resources) in after.into_iter().filter(|(_, it)| !it.is_empty()) {
            self.reserve(agent.as_str(), role, resources)?;
        }
        Ok(())
    }
}
