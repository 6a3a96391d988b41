//! The agents that the master knows, and what each holds.

mod changes;
mod liveness;
mod registration;

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::agent::{AgentInfo, Order};
use allot_model::{AgentId, Quantities, Resources, TaskId, Time};

use self::changes::Changes;
use crate::allocator::Earmark;
use crate::offers::Standing;
use crate::roles::Reserved;
use crate::table::{AccountKey, AgentKey, Table};
use crate::views::AgentState;
use crate::{Core, Message, SessionId};

pub(crate) struct Agent {
    pub info: Arc<AgentInfo>,
    /// Only an agent with a session is offered.
    pub session: Option<SessionId>,
    pub last_heard: Time,
    /// Read from storage, and neither back nor given up yet.
    pub awaited: bool,
    /// Whether its resources are in the cluster's totals. If not, its sums below are all zero.
    pub counted: bool,
    /// Its tasks need more than it has, because it came back with less.
    pub overbooked: bool,
    pub free: Resources,
    pub used: Quantities,
    pub offered: Quantities,
    /// The part of `offered` whose hold is over.
    pub ripe: Quantities,
    /// The tasks that its offers are for.
    pub slots: u64,
    /// Its part of the cluster's spare resources.
    pub spare: Quantities,
    pub earmark: Option<Earmark>,
    /// Each sub-role's comes before its parent's.
    pub reserved: Vec<Reserved>,
    /// The number of its latest change.
    change: u64,
    pub holdings: BTreeMap<TaskId, Holding>,
    /// The one offer that each member may have here.
    pub offers: BTreeMap<AccountKey, u64>,
    pub standings: BTreeMap<AccountKey, Standing>,
}

/// The resources of one task that has not ended.
pub(crate) struct Holding {
    /// `None` for a stray: a task that the master has given up, which is being killed.
    pub member: Option<AccountKey>,
    pub needs: Resources,
    /// What was taken from the agent's free pool for it: `needs`, unless the agent is overbooked.
    pub booked: Resources,
}

impl Agent {
    pub fn state(&self) -> AgentState {
        match (self.session, self.counted) {
            (Some(_), _) => AgentState::Connected,
            (None, true) => AgentState::Disconnected,
            (None, false) => AgentState::Unreachable,
        }
    }

    /// When the member ceases to be last here, if it is.
    pub fn last_until(&self, member: AccountKey) -> Option<Time> {
        self.standings.get(&member)?.last_until
    }

    /// The tasks that the master answers for.
    pub fn live_tasks(&self) -> impl Iterator<Item = &TaskId> {
        self.holdings.iter().filter(|(_, holding)| holding.member.is_some()).map(|(id, _)| id)
    }
}

#[derive(Default)]
pub(crate) struct Agents {
    pub rows: Table<AgentKey, Agent>,
    pub by_id: BTreeMap<AgentId, AgentKey>,
    pub changes: Changes,
    pub connected: u64,
    pub awaited: u64,
    /// The resources of all, counted or not. As long as this sum does not overflow, none does.
    pub known_total: Quantities,
}

impl Agents {
    /// Adds an agent that has no connection and is not counted.
    pub fn add(&mut self, info: Arc<AgentInfo>, now: Time) -> AgentKey {
        self.known_total += info.resources.amounts();
        let id = info.id.clone();
        let key = self.rows.insert(Agent {
            info,
            session: None,
            last_heard: now,
            awaited: false,
            counted: false,
            overbooked: false,
            free: Resources::default(),
            used: Quantities::default(),
            offered: Quantities::default(),
            ripe: Quantities::default(),
            slots: 0,
            spare: Quantities::default(),
            earmark: None,
            reserved: Vec::new(),
            change: 0,
            holdings: BTreeMap::new(),
            offers: BTreeMap::new(),
            standings: BTreeMap::new(),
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
            self.out.send_when_durable(Message::Agent(session, order));
        }
    }
}
