//! Looks up a task's agent, address and ports, which its events do not contain.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_sdk::{Error, FrameworkId, Operator, RefusalKind, Task, TaskId, TaskQuery, api};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::scheduler::Placement;

/// An agent may restart with other attributes.
const ADDRESS_CACHE_TTL: Duration = Duration::from_secs(60);

/// Each agent's `address` attribute, by the agent's id.
type ByAgent = BTreeMap<String, Option<String>>;

/// A cache of the agents' addresses and the time at which it was filled. All owners share it.
#[derive(Default)]
pub struct Addresses(Mutex<Option<(ByAgent, Instant)>>);

/// Finds where tasks run.
pub struct PlacementLookup {
    pub(crate) operator: Operator,
    pub(crate) addresses: Arc<Addresses>,
}

impl PlacementLookup {
    /// A lookup with a cache of its own.
    pub fn new(operator: Operator) -> Self {
        Self { operator, addresses: Arc::default() }
    }

    /// `None` if the master has forgotten the task.
    pub async fn of(&self, task: &TaskId) -> Result<Option<Placement>, Error> {
        match self.operator.task(task.as_str()).await {
            Err(why) if why.refusal_kind() == Some(RefusalKind::NotFound) => Ok(None),
            found => self.placement_of(found?).await,
        }
    }

    /// The placements of a framework's live tasks, by the ids that their events carry.
    pub async fn all(&self, framework: &FrameworkId) -> Result<BTreeMap<TaskId, Placement>, Error> {
        let query = TaskQuery::default().framework(framework.as_str()).live_only();
        let mut placements = BTreeMap::new();
        for task in self.operator.tasks(query).await? {
            let id = task.id.parse().ok().map(|id| Task::first_id(&id));
            placements.extend(id.zip(self.placement_of(task).await?));
        }
        Ok(placements)
    }

    async fn placement_of(&self, task: api::TaskView) -> Result<Option<Placement>, Error> {
        let resources = task.resources.and_then(|it| allot_sdk::Resources::try_from(it).ok());
        let Some((agent, resources)) = task.agent_id.parse().ok().zip(resources) else {
            return Ok(None);
        };
        let has_ports = !resources.ports().is_empty();
        let address = if has_ports { self.address_of(&task.agent_id).await? } else { None };
        Ok(Some(Placement { agent, hostname: task.hostname, address, resources }))
    }

    async fn address_of(&self, agent: &str) -> Result<Option<String>, Error> {
        if let Some((known, listed_at)) = &*self.addresses.0.lock()
            && listed_at.elapsed() < ADDRESS_CACHE_TTL
            && let Some(address) = known.get(agent)
        {
            return Ok(address.clone());
        }
        let agents = self.operator.agents().await?.into_iter().filter_map(|it| it.info);
        let known: BTreeMap<_, _> =
            agents.map(|mut it| (it.id, it.attributes.remove("address"))).collect();
        let address = known.get(agent).cloned().flatten();
        *self.addresses.0.lock() = Some((known, Instant::now()));
        Ok(address)
    }
}
