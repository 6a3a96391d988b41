//! Reservations: parts of one agent that only a role and its sub-roles may use.
//!
//! No task is marked as running on a reservation. What a role holds on the agent simply counts
//! against its reservation first, and the rest of that is idle and kept from other roles.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use allot_model::records::{Record, RecordKey, ReservationRecord};
use allot_model::{
    AgentId, Invalid, Quantities, Refusal, RefusalKind, Resources, RoleName, check_reservations,
};

use crate::Core;
use crate::agents::Agent;
use crate::offers::Offer;
use crate::table::{AccountKey, AgentKey};

pub(crate) type DynamicReservations = BTreeMap<AgentId, BTreeMap<RoleName, ReservationRecord>>;

/// All that one role has reserved on an agent that is counted.
pub(crate) struct Reserved {
    pub role: AccountKey,
    /// With every port and device named.
    pub resources: Resources,
    pub idle: Quantities,
}

impl Core {
    pub(crate) fn reserve(
        &mut self,
        agent: &str,
        role: RoleName,
        resources: Resources,
    ) -> Result<AgentId, Refusal> {
        if resources.is_empty() {
            return Err(
                Invalid::new("a reservation needs some resource; unreserve removes one").into()
            );
        }
        let agent = self.agent_named(agent)?;
        let info = self.agents.rows[agent].info.clone();
        let others = self.dynamic_on(&info.id).filter(|other| other.role != role);
        let all =
            info.reservations.iter().chain(others.map(|other| (&other.role, &other.resources)));
        check_reservations(&info.resources, all.chain([(&role, &resources)]))?;
        let old = self
            .dynamic_on(&info.id)
            .find(|old| old.role == role)
            .map(|old| old.resources.amounts());
        self.check_limits_allow(
            &role,
            &resources.amounts().beyond(old.unwrap_or(&Quantities::default())),
        )?;
        let record = ReservationRecord {
            agent: info.id.clone(),
            hostname: info.hostname.clone(),
            role,
            resources,
        };
        if self.dynamic_on(&info.id).all(|old| *old != record) {
            self.gate.put(Record::Reservation(record.clone()));
            self.add_dynamic(record);
            self.rescind_where(|_, _, on| on == agent, "a reservation on its agent changed");
            self.reapply_reservations(agent);
        }
        Ok(info.id.clone())
    }

    pub(super) fn check_limits_allow(
        &self,
        role: &RoleName,
        more: &Quantities,
    ) -> Result<(), Refusal> {
        let roles = std::iter::successors(Some(role.clone()), RoleName::parent);
        for account in
            roles.filter_map(|role| Some(&self.accounts[*self.accounts.roles.get(&role)?]))
        {
            let total = more.map(|name, amount| amount.saturating_add(account.reserved.get(name)));
            if let Some((name, limit)) = account.settings.limit.exceeded_by(&total) {
                let (total, limit) =
                    (name.format_rounded(total.get(name)), name.format_rounded(limit));
                let message = format!(
                    "role {} would have {name}:{total} reserved, which is above its limit of {limit}; raise the limit first",
                    account.role
                );
                return Err(Refusal::new(RefusalKind::Conflict, message));
            }
        }
        Ok(())
    }

    /// The agent need not be known any more.
    pub(crate) fn unreserve(&mut self, agent: &str, role: &RoleName) -> Result<AgentId, Refusal> {
        let known = self.agent_named(agent).map(|key| self.agents.rows[key].info.clone());
        let absent = || {
            let mut ids = self.accounts[*self.accounts.roles.get(role)?].dynamic_on.iter();
            ids.find(|id| {
                id.as_str() == agent || self.dynamic[*id][role].hostname.as_str() == agent
            })
        };
        let has_one = |id: &&AgentId| self.dynamic_on(id).any(|record| record.role == *role);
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
        if self.dynamic.get_mut(&id).is_some_and(|all| all.remove(role).is_some() && all.is_empty())
        {
            self.dynamic.remove(&id);
        }
        self.gate.delete(RecordKey::Reservation(id.clone(), role.clone()));
        let account = self.accounts.roles[role];
        self.accounts.pins(account).1.remove(&id);
        self.close_account(account);
        if let Some(&agent) = self.agents.by_id.get(&id) {
            // What was offered out of the reservation may now be past the role's allowance.
            self.rescind_where(|_, _, on| on == agent, "a reservation on its agent changed");
            self.reapply_reservations(agent);
        }
        Ok(id)
    }

    pub(crate) fn dynamic_on(
        &self,
        agent: &AgentId,
    ) -> impl Iterator<Item = &ReservationRecord> + use<'_> {
        self.dynamic.get(agent).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn add_dynamic(&mut self, record: ReservationRecord) {
        let account = self.accounts.open_role(&record.role);
        self.accounts.pins(account).1.insert(record.agent.clone());
        self.dynamic.entry(record.agent.clone()).or_default().insert(record.role.clone(), record);
    }

    pub(crate) fn reapply_reservations(&mut self, agent: AgentKey) {
        if self.agents.rows[agent].counted {
            self.lift_reservations(agent);
            self.apply_reservations(agent);
            self.agent_freed(agent);
        }
    }

    /// Where the agent has come back with too little, the dynamic reservations go short.
    pub(crate) fn apply_reservations(&mut self, agent: AgentKey) {
        let info = self.agents.rows[agent].info.clone();
        let dynamic = self.dynamic_on(&info.id).map(|record| (&record.role, &record.resources));
        let all: Vec<_> = info.reservations.iter().chain(dynamic).collect();
        if all.is_empty() {
            return;
        }
        let named = all.iter().map(|&(role, it)| (role, it.named()));
        let counted = all.iter().map(|&(role, it)| (role, it.lacking(&it.named())));
        let (mut left, mut by_role) = (info.resources.clone(), BTreeMap::<_, Resources>::new());
        for (role, part) in named.chain(counted) {
            let got = left.pick_up_to(&part);
            left -= &got;
            // A sub-role sorts after its parent, and must draw on its own reservation first.
            *by_role.entry(Reverse(role.clone())).or_default() += &got;
        }
        for (Reverse(role), resources) in by_role {
            let role = self.accounts.open_role(&role);
            self.accounts.pins(role).0.insert(agent);
            self.accounts.count_reservation(role, resources.amounts(), true);
            self.agents.rows[agent].reserved.push(Reserved {
                role,
                resources,
                idle: Quantities::default(),
            });
            self.quota_freed(role);
        }
    }

    pub(crate) fn lift_reservations(&mut self, agent: AgentKey) {
        for reserved in std::mem::take(&mut self.agents.rows[agent].reserved) {
            self.accounts.recount_idle(reserved.role, &reserved.idle, &Quantities::default());
            self.quota_freed(reserved.role);
            self.accounts.pins(reserved.role).0.remove(&agent);
            self.accounts.count_reservation(reserved.role, reserved.resources.amounts(), false);
            self.close_account(reserved.role);
        }
    }

    /// What would be idle of each of the agent's reservations if some offers were returned.
    pub(crate) fn idle_reservations(
        &self,
        agent: &Agent,
        returned: impl Fn(&Offer) -> bool,
    ) -> Vec<Quantities> {
        let tasks = agent.allocations.values().filter_map(|it| Some((it.member?, &it.booked)));
        let offers = self
            .offers_on(agent)
            .filter(|(_, it)| !returned(it))
            .map(|(_, it)| (it.member, &it.resources));
        let earmark = agent.earmark.iter().map(|it| (it.member, &it.gathered.resources));
        self.idle_beside(agent, tasks.chain(offers).chain(earmark))
    }

    /// What is idle of each of the agent's reservations when these members hold this much.
    pub(crate) fn idle_beside<'a>(
        &self,
        agent: &Agent,
        holders: impl Iterator<Item = (AccountKey, &'a Resources)>,
    ) -> Vec<Quantities> {
        let mut idle: Vec<_> =
            agent.reserved.iter().map(|it| it.resources.amounts().clone()).collect();
        if idle.is_empty() {
            return idle;
        }
        for (member, held) in holders {
            let mut rest = held.amounts().clone();
            for (reserved, idle) in agent.reserved.iter().zip(&mut idle) {
                if self.accounts.is_within(member, reserved.role) {
                    let drawn = rest.least(idle);
                    rest -= &drawn;
                    *idle -= &drawn;
                }
            }
        }
        idle
    }

    /// Brings the sums that depend on idle reservations up to date.
    pub(crate) fn count_idle_reservations(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        let idle = if row.reserved.is_empty() {
            Vec::new()
        } else {
            self.idle_reservations(row, |_| false)
        };
        let row = &mut self.agents.rows[agent];
        let mut spare =
            if row.is_open() { row.free.amounts().clone() } else { Quantities::default() };
        for (reserved, idle) in row.reserved.iter_mut().zip(idle) {
            spare = spare.beyond(&idle);
            if reserved.idle != idle {
                self.accounts.recount_idle(reserved.role, &reserved.idle, &idle);
                reserved.idle = idle;
            }
        }
        self.totals.spare -= &row.spare;
        self.totals.spare += &spare;
        row.spare = spare;
    }
}
