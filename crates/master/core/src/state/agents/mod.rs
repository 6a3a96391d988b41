//! The agents that the master knows, and what runs on each.

pub(super) mod attributes;
mod credentials;
mod images;
mod liveness;
mod losses;
pub(super) mod maintenance;
pub(super) mod unix_users;
mod watch_log;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use allot_model::agent::{AgentInfo, Condition};
use allot_model::{
    AgentId, InstanceId, Maintenance, Quantities, Resources, TaskId, Time, VolumeId,
};

use self::attributes::{AttributeIndex, Location};
use self::credentials::Credentials;
use self::images::ImageIndex;
use self::losses::Losses;
use self::watch_log::AgentLog;
use super::accounting::{Allocation, Closed};
use super::claims::ClaimPart;
use super::{OfferFilters, Reserved, VolumeBooking};
use crate::io::SessionId;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, FrameworkKey, Table};
use crate::views::AgentState;

pub(crate) struct Agent {
    pub info: Arc<AgentInfo>,
    pub location: Location,

    pub session: Option<SessionId>,
    /// Identifies the agent's process. It changes when that restarts.
    pub instance: Option<InstanceId>,
    /// What it reports of its health, and of its measured overhead.
    pub condition: Condition,
    /// The images that it has reported. Empty while it is not connected.
    pub images: BTreeSet<allot_model::ImageKey>,
    /// Closed to new tasks, by an operator or by a drain that has begun.
    pub cordoned: bool,
    /// A stored revocation here waits for its claimant to come back.
    pub awaits_claimant: bool,
    pub last_heard: Time,
    /// It was read from storage, and has neither registered nor become unreachable since.
    pub awaited: bool,
    /// It has not registered since the master started, or since a long pause of the master.
    pub must_reregister: bool,
    /// Whether its resources are in the cluster's totals. If not, its sums below are all zero.
    pub counted: bool,
    /// It has been declared lost, and is remembered only for its volumes, or for tasks that wait
    /// for it.
    pub is_lost: bool,
    /// Its tasks need more than it has, because it came back with less.
    pub overbooked: bool,
    pub free: Resources,
    /// Includes the overhead.
    pub used: Quantities,
    pub overhead: Quantities,
    /// Overhead that takes no capacity.
    pub overcommitted: Quantities,
    /// Each framework's executors that can take tasks. No set is empty.
    pub executors: BTreeMap<FrameworkKey, BTreeSet<TaskId>>,
    pub offered: Quantities,
    /// The part of `offered` whose hold is over.
    pub rescindable: Quantities,
    /// How many tasks its offers are for.
    pub slots: u64,
    /// What is free and not reserved, or nothing unless the agent is open.
    pub spare: Quantities,
    /// What is free, or nothing unless the agent is closed.
    pub closed: Closed,
    /// Its part of a claim. An agent is in at most one claim.
    pub claimed: Option<Box<ClaimPart>>,
    /// A sub-role's reservation comes before its parent's.
    pub reserved: Vec<Reserved>,
    pub volumes: BTreeMap<VolumeId, VolumeBooking>,
    /// The number of its latest change.
    change: u64,
    /// Its live tasks. The values are boxed, so that searching the ids touches little memory.
    pub allocations: SmallMap<TaskId, Box<Allocation>>,
    /// The tasks that its registration lacked, which end with its next report.
    pub missing: Vec<TaskId>,
    /// The one offer that each member may have here.
    pub offers: SmallMap<AccountKey, u64>,
    pub offer_filters: BTreeMap<AccountKey, OfferFilters>,
    /// The frameworks that are penalised here, and until when.
    pub penalties: BTreeMap<FrameworkKey, Time>,
    /// The framework that last accepted less than half of an open offer here, when it did so, and
    /// when that offer's hold began.
    pub partly_accepted: Option<(FrameworkKey, Time, Time)>,
}

impl Agent {
    /// Whether it takes no tasks, because it is not connected, set aside, cordoned or drained. An
    /// agent that a new leader still awaits is not closed, or every share would jump at a failover.
    pub fn is_closed(&self) -> bool {
        (self.session.is_none() && !self.awaited)
            || self.condition.set_aside.is_some()
            || self.cordoned
    }

    /// Whether its resources may be offered.
    pub fn is_open(&self) -> bool {
        self.session.is_some() && !self.is_closed() && !self.awaits_claimant
    }

    /// Whether it has anything to offer: free resources, or offers that may be rescinded.
    pub fn has_available(&self) -> bool {
        self.is_open() && !(self.free.amounts().is_empty() && self.rescindable.is_empty())
    }

    pub fn state(&self) -> AgentState {
        match (self.session, self.counted) {
            (Some(_), _) => AgentState::Connected,
            (None, true) => AgentState::Disconnected,
            (None, false) => AgentState::Unreachable,
        }
    }

    /// When the framework's penalty here ends, if it has one.
    pub fn penalised_until(&self, framework: FrameworkKey) -> Option<Time> {
        self.penalties.get(&framework).copied()
    }

    /// The tasks that the master knows of, which excludes orphans.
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
    pub changes: AgentLog,
    pub connected: u64,
    pub awaited: u64,
    /// No agent becomes unreachable or lost before this, since its silence may be the master's
    /// fault.
    pub timeouts_paused_until: Time,
    pub losses: Losses,
    pub images: ImageIndex,
    pub set_aside: u64,
    /// An entry stays even after its agent has been forgotten.
    pub maintenance: BTreeMap<AgentId, Maintenance>,
    pub credentials: Credentials,
    /// The sum over the connected agents.
    pub measured_overhead: Quantities,
    /// The resources of all agents, counted or not. If this sum does not overflow, no sum does.
    pub known_total: Quantities,
}

impl Deref for Agents {
    type Target = Table<AgentKey, Agent>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl Agents {
    pub fn with_id(&self, id: &AgentId) -> Option<&Agent> {
        self.by_id.get(id).map(|&key| &self.rows[key])
    }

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
            images: BTreeSet::new(),
            overhead: Quantities::default(),
            overcommitted: Quantities::default(),
            executors: BTreeMap::new(),
            cordoned: false,
            awaits_claimant: false,
            last_heard: now,
            awaited: false,
            must_reregister: false,
            counted: false,
            overbooked: false,
            is_lost: false,
            volumes: BTreeMap::new(),
            free: Resources::default(),
            used: Quantities::default(),
            offered: Quantities::default(),
            rescindable: Quantities::default(),
            slots: 0,
            spare: Quantities::default(),
            closed: Closed::default(),
            claimed: None,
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
