//! What frameworks want: each declared demand, and open offers in each role.
//!
//! Owns the counts, and tells the allocator when a demand begins or ceases to wait.

mod arrivals;
mod avoidance;
mod constraints;
mod declared;
mod failures;
mod open;

use allot_model::{Demand, Invalid, Quantities, RoleName, Time};

use self::arrivals::Arrivals;
use self::avoidance::Avoidance;
pub(crate) use self::constraints::Constraints;
pub(crate) use self::failures::FailureHistory;
use crate::Core;
use crate::table::{AccountKey, AgentKey, DemandId, FrameworkKey, Table};

/// The most tasks of one demand that are on offer at once, which bounds the work of one pass.
const SLOTS_ON_OFFER: u64 = 50_000;

pub(crate) struct DemandEntry {
    pub framework: FrameworkKey,
    pub member: AccountKey,
    /// See `tenants`.
    pub tenant: AccountKey,
    /// For open offers, the shape is their minimum and the count stays at one.
    pub spec: Demand,
    pub open: bool,
    /// For open offers with no minimum of their own: memory is needed except beside an executor.
    pub needs_some_mem: bool,
    /// What each task is offered of the resources that a declared shape leaves out.
    pub defaults: Quantities,
    /// The shape that ranks it. For open offers, that of the member's last task.
    pub profile: Quantities,
    /// Whether it has a stake in the resources of its profile. Open offers have one only while they
    /// are being used.
    pub active: bool,
    /// Slots on offer; never above the demand's count.
    pub offered: u64,
    pub constraints: Constraints,
    /// `None` while it avoids nothing.
    pub avoidance: Option<Box<Avoidance>>,
    /// Empty for open offers.
    pub arrivals: Arrivals,
    /// Whether it is in line.
    pub waiting: bool,
    /// When it was declared, or last had a launch.
    pub since: Time,
    /// Of a member's demands with equal priority, the one served longer ago goes first.
    pub last_served: u64,
    /// When it was last offered or gathered anything, or began to wait.
    pub progress_at: Time,
    /// When it began to wait, or was last served other than by a revocation.
    pub unserved_since: Time,
    /// The agents that gather for it, the oldest first.
    pub earmarks: Vec<AgentKey>,
    /// Earmarks made for it since it was last served.
    pub earmarks_tried: u32,
    /// Turns that it has had for nothing while overdue, since it was last seen to fit some agent.
    pub failed_turns: u64,
}

impl DemandEntry {
    pub fn unserved(&self) -> u64 {
        self.spec.count.min(SLOTS_ON_OFFER).saturating_sub(self.offered)
    }
}

#[derive(Default)]
pub(crate) struct Demands {
    pub rows: Table<DemandId, DemandEntry>,
    /// The sum of the declared counts.
    pub tasks: u64,
}

impl Core {
    /// The named role if it is one of the framework's, and its first if none is named.
    fn own_role(
        &self,
        framework: FrameworkKey,
        role: Option<RoleName>,
    ) -> Result<RoleName, Invalid> {
        let info = &self.frameworks.rows[framework].record.info;
        match role {
            None => Ok(info.roles.first().cloned().unwrap_or_default()),
            Some(role) if info.roles.contains(&role) => Ok(role),
            Some(role) => Err(Invalid::new(format!(
                "framework {} did not subscribe with the role {role}",
                info.name
            ))),
        }
    }

    fn defaults_and_profile(&self, member: AccountKey, spec: &Demand) -> (Quantities, Quantities) {
        let mut profile = spec.shape.amounts().clone();
        if spec.in_executors {
            return (Quantities::default(), profile);
        }
        let defaults = self.defaults_for(member, &spec.shape);
        profile += &defaults;
        (defaults, profile)
    }

    /// The role's limit has changed, and the defaults beneath it may have too.
    pub(crate) fn review_defaults(&mut self, role: AccountKey) {
        let declared = self.demands.rows.iter().filter(|(_, it)| !it.open);
        let within = declared.filter(|(_, it)| self.accounts.is_within(it.member, role));
        for key in within.map(|(key, _)| key).collect::<Vec<_>>() {
            let demand = &self.demands.rows[key];
            let (defaults, profile) = self.defaults_and_profile(demand.member, &demand.spec);
            if defaults != demand.defaults {
                self.drop_earmarks_of(key);
                self.change_profile(key, profile.clone(), true);
                let demand = &mut self.demands.rows[key];
                (demand.defaults, demand.profile) = (defaults, profile);
                self.search_again(key);
            }
        }
    }

    fn new_demand(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        spec: Demand,
    ) -> DemandEntry {
        let (defaults, profile) = self.defaults_and_profile(member, &spec);
        DemandEntry {
            framework,
            member,
            tenant: self.tenant_of(framework, member),
            defaults,
            open: false,
            needs_some_mem: false,
            profile,
            active: true,
            constraints: Constraints::new(&spec.constraints, &mut self.agents.domains),
            avoidance: None,
            spec,
            offered: 0,
            arrivals: Arrivals::default(),
            waiting: false,
            since: self.now,
            last_served: self.allocator.next_turn(),
            progress_at: self.now,
            unserved_since: self.now,
            earmarks: Vec::new(),
            earmarks_tried: 0,
            failed_turns: 0,
        }
    }

    /// Puts the demand in line or takes it out, as its counts now require.
    fn review_demand(&mut self, demand: DemandId) {
        let row = &mut self.demands.rows[demand];
        let waiting = row.unserved() != 0 && self.frameworks.rows[row.framework].is_subscribed;
        match (std::mem::replace(&mut row.waiting, waiting), waiting) {
            (false, true) => self.enqueue_demand(demand),
            (true, false) => self.dequeue_demand(demand),
            _ => {}
        }
    }

    pub(crate) fn demands_of(&self, framework: FrameworkKey) -> Vec<DemandId> {
        let row = &self.frameworks.rows[framework];
        row.demands.values().chain(row.open.values()).copied().collect()
    }

    pub(crate) fn review_demands_of(&mut self, framework: FrameworkKey) {
        self.demands_of(framework).into_iter().for_each(|demand| self.review_demand(demand));
    }

    pub(crate) fn withdraw_demands_of(&mut self, framework: FrameworkKey) {
        for demand in self.demands_of(framework) {
            if self.demands.rows[demand].open {
                self.stop_open_offers(demand)
            } else {
                self.withdraw(demand)
            }
        }
    }
}
