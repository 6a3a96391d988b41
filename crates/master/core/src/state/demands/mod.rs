//! What frameworks ask for. There is one *demand entry* for each declared demand, and one for each
//! role in which a framework takes open offers.
//!
//! An entry is *waiting* while some of its tasks are not on offer. The allocator serves waiting
//! entries.

mod arrivals;
pub(super) mod avoided;
mod constraints;
mod declared;
pub(super) mod failures;
mod open;

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::{Demand, Quantities, Time};

use self::arrivals::Arrivals;
use self::avoided::Avoidance;
use self::constraints::Constraints;
use super::changes::{StateChange, WaitChange};
use super::claims::ClaimId;
use super::timers::Timer;
use super::{State, VolumeNeeds, disk};
use crate::table::{AccountKey, DemandId, FrameworkKey, Table};

/// The most tasks of one demand that are on offer at once, which bounds the work of one run.
const SLOTS_ON_OFFER: u64 = 50_000;

pub(crate) struct DemandEntry {
    pub framework: FrameworkKey,
    /// The framework's account in the demand's role.
    pub member: AccountKey,
    /// See `state::roles`.
    pub tenant: AccountKey,
    /// As it was declared. For open offers, the shape is their minimum and the count stays at one.
    pub spec: Demand,
    /// Whether this stands for open offers, and not for a declared demand.
    pub open: bool,
    /// Open offers with the default minimum need some memory, unless an executor is on the agent.
    pub needs_some_mem: bool,
    /// What each task is offered of the resources that a declared shape leaves out.
    pub defaults: Quantities,
    /// `spec.shape` plus `defaults` and new volumes, which is what one task really takes.
    /// Ranks use it, and so does
    /// the check of whether a quota could ever admit a task. For open offers, it is the shape of
    /// the member's last task.
    pub ranking_shape: Quantities,
    /// Whether it counts among those that divide the resources of its shape for the progress
    /// floor. Open offers count only while the framework uses them.
    pub active: bool,
    /// How many of its tasks are on offer. This never exceeds the demand's count.
    pub offered: u64,
    pub constraints: Constraints,
    /// `None` if its tasks mount no volume.
    pub volumes: Option<Box<VolumeNeeds>>,
    /// `None` while it avoids nothing.
    pub avoidance: Option<Box<Avoidance>>,
    /// When each waiting task was declared. Empty for open offers.
    pub arrivals: Arrivals,
    /// Whether some of its tasks are not on offer, and its framework is subscribed.
    pub waiting: bool,
    /// When it was declared, or last had a launch.
    pub since: Time,
    /// Of a member's demands with equal priority, the one served longer ago goes first.
    pub last_served: u64,

    /// When it began to wait, or was last served other than by a revocation.
    pub unserved_since: Time,
    /// Its claims, the oldest first.
    pub claims: Vec<ClaimId>,
}

impl DemandEntry {
    pub fn unserved(&self) -> u64 {
        self.spec.count.min(SLOTS_ON_OFFER).saturating_sub(self.offered)
    }

    /// When the oldest of its waiting tasks was declared. For open offers, the last launch.
    pub fn waiting_since(&self) -> Time {
        self.arrivals.oldest().unwrap_or(self.since)
    }
}

#[derive(Default)]
pub(crate) struct Demands {
    pub rows: Table<DemandId, DemandEntry>,
    /// The sum of the declared counts.
    pub tasks: u64,
    /// The tenants for which the progress floor is suspended.
    pub floor_suspended: BTreeSet<AccountKey>,
    /// Counts up to order the demands and accounts by when they were last served.
    turns: u64,
}

impl Demands {
    pub fn iter(&self) -> impl Iterator<Item = (DemandId, &DemandEntry)> {
        self.rows.iter()
    }

    /// The entry, if it still exists and is waiting.
    pub fn waiting(&self, key: DemandId) -> Option<&DemandEntry> {
        self.rows.get(key).filter(|it| it.waiting)
    }

    fn next_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }
}
impl State {
    fn defaults_and_ranking_shape(
        &self,
        member: AccountKey,
        spec: &Demand,
    ) -> (Quantities, Quantities) {
        let mut ranking_shape = spec.shape.amounts().clone();
        if spec.in_executors {
            return (Quantities::default(), ranking_shape);
        }
        let defaults = self.defaults_for(member, &spec.shape);
        ranking_shape += &defaults;
        (defaults, ranking_shape)
    }

    /// Recomputes the defaults of the demands beneath a role whose limit has changed.
    pub(super) fn review_defaults(&mut self, role: AccountKey) {
        let declared = self.demands.iter().filter(|(_, it)| !it.open);
        let within = declared.filter(|(_, it)| self.accounts.is_within(it.member, role));
        for key in within.map(|(key, _)| key).collect::<Vec<_>>() {
            // A limit on disk also changes how much of an agent new volumes may take.
            if self.review_shape(key) || self.demands.rows[key].volumes.is_some() {
                self.retry_demand(key);
            }
        }
    }

    /// Recomputes a declared demand's defaults and ranking shape. Returns whether they changed.
    pub(super) fn review_shape(&mut self, key: DemandId) -> bool {
        let demand = &self.demands.rows[key];
        let (defaults, mut ranking_shape) =
            self.defaults_and_ranking_shape(demand.member, &demand.spec);
        ranking_shape += disk(demand.new_volume_disk()).amounts();
        if ranking_shape == demand.ranking_shape && defaults == demand.defaults {
            return false;
        }
        self.drop_claims_of(key);
        self.change_ranking_shape(key, ranking_shape.clone(), true);
        let demand = &mut self.demands.rows[key];
        demand.defaults = defaults;
        demand.ranking_shape = ranking_shape;
        true
    }

    fn new_demand(
        &mut self,
        framework: FrameworkKey,
        member: AccountKey,
        spec: Demand,
    ) -> DemandEntry {
        let (defaults, ranking_shape) = self.defaults_and_ranking_shape(member, &spec);
        DemandEntry {
            framework,
            member,
            tenant: self.tenant_of(framework, member),
            defaults,
            open: false,
            needs_some_mem: false,
            ranking_shape,
            active: true,
            constraints: Constraints::new(&spec.constraints, &mut self.agents.domains),
            avoidance: None,
            volumes: self.volume_needs(framework, &spec),
            spec,
            offered: 0,
            arrivals: Arrivals::default(),
            waiting: false,
            since: self.now,
            last_served: self.demands.next_turn(),
            unserved_since: self.now,
            claims: Vec::new(),
        }
    }

    pub fn demands_of(&self, framework: FrameworkKey) -> Vec<DemandId> {
        let row = &self.frameworks.rows[framework];
        row.demands.values().chain(row.open.values()).copied().collect()
    }

    pub(super) fn review_demands_of(&mut self, framework: FrameworkKey) {
        self.demands_of(framework).into_iter().for_each(|demand| self.review_demand(demand));
    }

    pub(super) fn withdraw_demands_of(&mut self, framework: FrameworkKey) {
        for demand in self.demands_of(framework) {
            if self.demands.rows[demand].open {
                self.stop_open_offers(demand)
            } else {
                self.withdraw_demand(demand)
            }
        }
    }

    /// Makes the demand waiting or not, as its counts now require.
    fn review_demand(&mut self, demand: DemandId) {
        let row = &mut self.demands.rows[demand];
        let waiting = row.unserved() != 0 && self.frameworks.rows[row.framework].is_subscribed;
        if std::mem::replace(&mut row.waiting, waiting) == waiting {
            return;
        }
        if waiting {
            if !row.open {
                row.unserved_since = self.now;
                self.changes.waits.push_back((demand, WaitChange::Began));
            }
            self.record(StateChange::Queued(demand));
        } else {
            self.drop_claims_of(demand);
            self.changes.waits.push_back((demand, WaitChange::Ended));
            self.record(StateChange::Dequeued(demand));
        }
        self.count_waiting_for(demand, waiting);
    }

    fn count_waiting_for(&mut self, demand: DemandId, added: bool) {
        let row = &self.demands.rows[demand];
        if row.active {
            let ones = row.ranking_shape.map(|_, _| 1);
            self.accounts.post(row.member, |account| {
                if added { account.waiting_for += &ones } else { account.waiting_for -= &ones }
            });
        }
    }

    /// Changes the shape by which a waiting demand is ranked, and whether it is active.
    fn change_ranking_shape(&mut self, demand: DemandId, ranking_shape: Quantities, active: bool) {
        let row = &self.demands.rows[demand];
        if row.waiting && (row.ranking_shape != ranking_shape || row.active != active) {
            self.count_waiting_for(demand, false);
            self.demands.rows[demand].ranking_shape = ranking_shape;
            self.demands.rows[demand].active = active;
            self.count_waiting_for(demand, true);
            self.record(StateChange::Reranked(demand));
        }
    }

    /// Puts the demand and its accounts behind others of equal rank. Returns the turn's number.
    pub fn mark_served(&mut self, demand: DemandId) -> u64 {
        let turn = self.demands.next_turn();
        self.demands.rows[demand].last_served = turn;
        self.accounts.mark_served(self.demands.rows[demand].member, turn);
        turn
    }

    /// The demand was served without a revocation, so its wait for one starts again.
    pub fn restart_wait(&mut self, demand: DemandId) {
        self.demands.rows[demand].unserved_since = self.now;
        self.changes.waits.push_back((demand, WaitChange::Restarted));
    }

    /// Whether the progress floor applies to the demand's tenant.
    pub fn has_floor(&self, demand: &DemandEntry) -> bool {
        !self.demands.floor_suspended.contains(&demand.tenant)
    }

    pub fn suspend_floor(&mut self, tenant: AccountKey, span: Duration) {
        self.timers.set(Timer::Floor(tenant), self.now + span);
        if self.demands.floor_suspended.insert(tenant) {
            self.record(StateChange::Floor(tenant));
        }
    }

    pub fn restore_floor(&mut self, tenant: AccountKey) {
        self.demands.floor_suspended.remove(&tenant);
        self.changes.cluster_changed = true;
        self.record(StateChange::Floor(tenant));
    }
}
