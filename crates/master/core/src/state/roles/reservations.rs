//! Reservations: parts of one agent that only a role and its sub-roles may use.
//!
//! No task is marked as running on a reservation. Whatever a role holds on the agent counts against
//! its reservation first. The rest of the reservation is *idle*, and is kept from other roles.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use allot_model::records::{Record, RecordKey, ReservationRecord};
use allot_model::{AgentId, Quantities, Resources, RoleName};

use crate::state::{Agent, Offer, State};
use crate::table::{AccountKey, AgentKey};

pub(crate) type DynamicReservations = BTreeMap<AgentId, BTreeMap<RoleName, ReservationRecord>>;

/// All that one role has reserved on an agent that is counted.
pub(crate) struct Reserved {
    pub role: AccountKey,
    /// With every port and device named.
    pub resources: Resources,
    pub idle: Quantities,
}

impl State {
    /// Adds or replaces a role's dynamic reservation on the agent.
    pub fn put_reservation(&mut self, agent: AgentKey, record: ReservationRecord) {
        if self.dynamic_reservations_on(&record.agent).all(|old| *old != record) {
            self.gate.put(Record::Reservation(record.clone()));
            self.add_dynamic(record);
            self.reservations_changed(agent);
        }
    }

    pub fn remove_reservation(&mut self, id: &AgentId, role: &RoleName) {
        if self.dynamic.get_mut(id).is_some_and(|all| all.remove(role).is_some() && all.is_empty())
        {
            self.dynamic.remove(id);
        }
        self.gate.delete(RecordKey::Reservation(id.clone(), role.clone()));
        let account = self.accounts.roles[role];
        self.accounts.pins(account).1.remove(id);
        self.accounts.close(account);
        if let Some(&agent) = self.agents.by_id.get(id) {
            self.reservations_changed(agent);
        }
    }

    /// The agent's offers may include what is now reserved, or exceed a quota without a
    /// reservation.
    fn reservations_changed(&mut self, agent: AgentKey) {
        self.rescind_where(|_, _, on| on == agent, "a reservation on its agent changed");
        self.reapply_reservations(agent);
    }

    pub fn dynamic_reservations_on(
        &self,
        agent: &AgentId,
    ) -> impl Iterator<Item = &ReservationRecord> + use<'_> {
        self.dynamic.get(agent).into_iter().flat_map(BTreeMap::values)
    }

    pub(in crate::state) fn add_dynamic(&mut self, record: ReservationRecord) {
        let account = self.accounts.open_role(&record.role);
        self.accounts.pins(account).1.insert(record.agent.clone());
        self.dynamic.entry(record.agent.clone()).or_default().insert(record.role.clone(), record);
    }

    pub(in crate::state) fn reapply_reservations(&mut self, agent: AgentKey) {
        if self.agents.rows[agent].counted {
            self.lift_reservations(agent);
            self.apply_reservations(agent);
            self.agent_freed(agent);
        }
    }

    /// If the agent has come back with too little, the dynamic reservations get less than they ask.
    pub(in crate::state) fn apply_reservations(&mut self, agent: AgentKey) {
        let info = self.agents.rows[agent].info.clone();
        let dynamic =
            self.dynamic_reservations_on(&info.id).map(|record| (&record.role, &record.resources));
        let all: Vec<_> = info.reservations.iter().chain(dynamic).collect();
        if all.is_empty() {
            return;
        }
        let named = all.iter().map(|&(role, it)| (role, it.named()));
        let counted = all.iter().map(|&(role, it)| (role, it.lacking(&it.named())));
        let mut left = info.resources.clone();
        let mut by_role = BTreeMap::<_, Resources>::new();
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

    pub(in crate::state) fn lift_reservations(&mut self, agent: AgentKey) {
        for reserved in std::mem::take(&mut self.agents.rows[agent].reserved) {
            self.accounts.recount_idle(reserved.role, &reserved.idle, &Quantities::default());
            self.quota_freed(reserved.role);
            self.accounts.pins(reserved.role).0.remove(&agent);
            self.accounts.count_reservation(reserved.role, reserved.resources.amounts(), false);
            self.close_account(reserved.role);
        }
    }

    /// What would be idle of each of the agent's reservations if some offers were returned.
    pub fn idle_reservations(
        &self,
        agent: &Agent,
        returned: impl Fn(&Offer) -> bool,
    ) -> Vec<Quantities> {
        let tasks = agent.allocations.values().filter_map(|it| Some((it.member?, &it.booked)));
        let offers = self
            .offers_on(agent)
            .filter(|(_, it)| !returned(it))
            .map(|(_, it)| (it.member, &it.resources));
        let earmark = agent.claimed.iter().map(|it| (it.member, &it.gathered.resources));
        self.idle_beside(agent, tasks.chain(offers).chain(earmark))
    }

    /// What is idle of each of the agent's reservations when these members hold this much, beside
    /// its volumes.
    pub fn idle_beside<'a>(
        &self,
        agent: &Agent,
        holders: impl Iterator<Item = (AccountKey, &'a Resources)>,
    ) -> Vec<Quantities> {
        let mut idle: Vec<_> =
            agent.reserved.iter().map(|it| it.resources.amounts().clone()).collect();
        if idle.is_empty() {
            return idle;
        }
        let volumes = agent.volumes.values().map(|it| (it.role, it.booked.amounts().clone()));
        for (member, mut rest) in
            volumes.chain(holders.map(|(it, held)| (it, held.amounts().clone())))
        {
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
    pub(in crate::state) fn count_idle_reservations(&mut self, agent: AgentKey) {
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
