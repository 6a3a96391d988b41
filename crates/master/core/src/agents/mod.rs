//! The agents that the master knows, and what each holds.

mod attributes;
mod changes;
mod credentials;
mod liveness;
mod losses;
mod maintenance;
mod registration;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::agent::{AgentInfo, Condition, Order};
use allot_model::records::TaskRecord;
use allot_model::{
    AgentId, InstanceId, Maintenance, OverheadPolicy, Quantities, Resources, TaskId, TaskKind, Time,
};

pub(crate) use self::attributes::{AttributeIndex, Location, attributes_of};
use self::changes::Changes;
use self::credentials::Credentials;
use self::losses::Losses;
use crate::allocator::Earmark;
use crate::offers::OfferFilters;
use crate::roles::Reserved;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, FrameworkKey, Table};
use crate::views::AgentState;
use crate::{Core, Message, SessionId};

pub(crate) struct Agent {
    pub info: Arc<AgentInfo>,
    pub location: Location,

    pub session: Option<SessionId>,
    /// The process at the other end of the session.
    pub instance: Option<InstanceId>,
    pub condition: Condition,
    /// By an operator, or by a drain that has begun.
    pub cordoned: bool,
    /// A stored revocation here waits for its claimant to come back.
    pub awaits_claimant: bool,
    pub last_heard: Time,
    /// Read from storage, and neither back nor given up yet.
    pub awaited: bool,
    /// It has not registered since the master started, or was paused for long.
    pub expected: bool,
    /// Whether its resources are in the cluster's totals. If not, its sums below are all zero.
    pub counted: bool,
    /// Its tasks need more than it has, because it came back with less.
    pub overbooked: bool,
    pub free: Resources,
    /// With the overhead.
    pub used: Quantities,
    pub overhead: Quantities,
    /// Overhead that takes no capacity.
    pub overcommitted: Quantities,
    /// Those that can take tasks. No set is empty.
    pub executors: BTreeMap<FrameworkKey, BTreeSet<TaskId>>,
    pub offered: Quantities,
    /// The part of `offered` whose hold is over.
    pub rescindable: Quantities,
    /// The tasks that its offers are for.
    pub slots: u64,
    /// Its part of the cluster's spare resources.
    pub spare: Quantities,
    pub earmark: Option<Box<Earmark>>,
    /// Each sub-role's comes before its parent's.
    pub reserved: Vec<Reserved>,
    /// The number of its latest change.
    change: u64,
    /// Boxed, so that the ids lie close together.
    pub allocations: SmallMap<TaskId, Box<Allocation>>,
    /// The tasks that its registration lacked, which end with its next report.
    pub missing: Vec<TaskId>,
    /// The one offer that each member may have here.
    pub offers: SmallMap<AccountKey, u64>,
    pub offer_filters: BTreeMap<AccountKey, OfferFilters>,
    /// Until when each is offered only what nobody else wants here, with no hold.
    pub penalties: BTreeMap<FrameworkKey, Time>,
    /// Who last accepted little of an open offer here, when, and since when it had held that.
    pub partly_accepted: Option<(FrameworkKey, Time, Time)>,
}

/// The resources of one task that has not ended.
pub(crate) struct Allocation {
    /// `None` for a stray: a task that the master has given up, which is being killed.
    pub member: Option<AccountKey>,
    /// With the overhead.
    pub needs: Resources,
    /// As it was at the launch, whatever the settings are now.
    pub overhead: Quantities,
    /// In place of `overhead`, if the task overcommits its overhead.
    pub overcommitted: Quantities,
    pub policy: OverheadPolicy,
    pub priority: i32,
    /// See [`at_risk_since`].
    pub at_risk_since: Option<Time>,
    pub in_executor: bool,
    /// Whether it is being killed.
    pub terminating: bool,
    /// What was taken from the agent's free pool for it: `needs`, unless the agent is overbooked.
    pub booked: Resources,
}

/// Since when a task has made progress that revoking it would lose. An executor makes none itself.
pub(crate) fn at_risk_since(record: &TaskRecord) -> Option<Time> {
    let is_at_risk = !record.spec.checkpoints && record.spec.kind != TaskKind::Executor;
    is_at_risk.then_some(record.launched_at)
}

impl Allocation {
    pub fn of(record: &TaskRecord, member: AccountKey) -> Self {
        let (mut needs, policy) = (record.resources.clone(), record.overhead_policy);
        let (overhead, overcommitted) = if record.spec.policy().overcommits_overhead {
            (Quantities::default(), record.overhead.clone())
        } else {
            (record.overhead.clone(), Quantities::default())
        };
        needs += &policy.added(&overhead).into();
        Self {
            member: Some(member),
            needs,
            overhead,
            overcommitted,
            policy,
            priority: record.priority,
            at_risk_since: at_risk_since(record),
            in_executor: record.spec.executor().is_some(),
            terminating: false,
            booked: Resources::default(),
        }
    }

    pub fn orphan(needs: Resources) -> Self {
        let (overhead, overcommitted, policy, booked) = Default::default();
        Self {
            member: None,
            needs,
            overhead,
            overcommitted,
            policy,
            priority: 0,
            at_risk_since: None,
            in_executor: false,
            terminating: false,
            booked,
        }
    }

    pub fn booked_overhead(&self) -> Quantities {
        self.overhead.least(self.booked.amounts())
    }

    /// The part of what is booked that counts toward no quota.
    pub fn uncharged(&self) -> Quantities {
        if self.policy == OverheadPolicy::Uncharged {
            self.booked_overhead()
        } else {
            Quantities::default()
        }
    }
}

impl Agent {
    /// Whether it may be offered.
    pub fn is_open(&self) -> bool {
        self.session.is_some()
            && self.condition.set_aside.is_none()
            && !self.cordoned
            && !self.awaits_claimant
    }

    pub fn state(&self) -> AgentState {
        match (self.session, self.counted) {
            (Some(_), _) => AgentState::Connected,
            (None, true) => AgentState::Disconnected,
            (None, false) => AgentState::Unreachable,
        }
    }

    /// When the framework ceases to be last here, if it is.
    pub fn penalised_until(&self, framework: FrameworkKey) -> Option<Time> {
        self.penalties.get(&framework).copied()
    }

    /// The tasks that the master answers for.
    pub fn live_tasks(&self) -> impl Iterator<Item = &TaskId> {
        self.allocations
            .iter()
            .filter(|(_, allocation)| allocation.member.is_some())
            .map(|(id, _)| id)
    }
}

#[derive(Default)]
pub(crate) struct Agents {
    pub rows: Table<AgentKey, Agent>,
    pub by_id: BTreeMap<AgentId, AgentKey>,
    pub domains: AttributeIndex,
    pub changes: Changes,
    pub connected: u64,
    pub awaited: u64,
    /// None is judged for its silence before this, because that may be the master's doing.
    pub grace_until: Time,
    pub losses: Losses,
    pub set_aside: u64,
    /// It outlives the agent's absence, however long.
    pub maintenance: BTreeMap<AgentId, Maintenance>,
    pub credentials: Credentials,
    /// The sum over the connected agents.
    pub measured_overhead: Quantities,
    /// The resources of all, counted or not. As long as this sum does not overflow, none does.
    pub known_total: Quantities,
}

impl Agents {
    /// Adds an agent that has no connection and is not counted.
    pub fn add(&mut self, info: Arc<AgentInfo>, now: Time) -> AgentKey {
        self.known_total += info.resources.amounts();
        let id = info.id.clone();
        let key = self.rows.insert(Agent {
            location: self.domains.move_in(self.rows.next_key(), &info),
            info,
            session: None,
            instance: None,
            condition: Condition::default(),
            overhead: Quantities::default(),
            overcommitted: Quantities::default(),
            executors: BTreeMap::new(),
            cordoned: false,
            awaits_claimant: false,
            last_heard: now,
            awaited: false,
            expected: false,
            counted: false,
            overbooked: false,
            free: Resources::default(),
            used: Quantities::default(),
            offered: Quantities::default(),
            rescindable: Quantities::default(),
            slots: 0,
            spare: Quantities::default(),
            earmark: None,
            reserved: Vec::new(),
            change: 0,
            allocations: SmallMap::default(),
            missing: Vec::new(),
            offers: SmallMap::default(),
            offer_filters: BTreeMap::new(),
            penalties: BTreeMap::new(),
            partly_accepted: None,
        });
        self.by_id.insert(id, key);
        key
    }

    pub fn set_awaited(&mut self, agent: AgentKey, awaited: bool) {
        let was = std::mem::replace(&mut self.rows[agent].awaited, awaited);
        self.awaited = self.awaited + u64::from(awaited) - u64::from(was);
    }
}

impl Core {
    /// An order that finds no connection is made up for when the agent registers again.
    pub(crate) fn order_when_durable(&mut self, agent: AgentKey, order: Order) {
        if let Some(session) = self.agents.rows[agent].session {
            self.gate.send_when_durable(Message::Agent(session, order));
        }
    }
}
