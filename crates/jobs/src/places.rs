//! Where a task runs, which its events do not say.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_sdk::{Error, Operator, RefusalKind, Task, TaskId, TaskQuery, api};
use tokio::time::Instant;

use crate::machine::{FRAMEWORK, Place};

/// An agent may come back with other attributes.
const AGENTS_KEPT: Duration = Duration::from_secs(60);

pub struct Places {
    operator: Operator,
    /// Each agent's attribute `address`, by its id, and when the agents were listed.
    addresses: (BTreeMap<String, Option<String>>, Instant),
}

impl Places {
    pub fn new(operator: Operator) -> Self {
        Self { operator, addresses: (BTreeMap::new(), Instant::now()) }
    }

    /// `None` if the master has forgotten the task.
    pub async fn of(&mut self, task: &TaskId) -> Result<Option<Place>, Error> {
        match self.operator.task(task.as_str()).await {
            Err(why) if why.refusal_kind() == Some(RefusalKind::NotFound) => Ok(None),
            found => self.read(found?).await,
        }
    }

    /// Of all jobs' live tasks, by the ids that their events carry.
    pub async fn all(&mut self) -> Result<BTreeMap<TaskId, Place>, Error> {
        let (live, mut places) =
            (self.operator.tasks(TaskQuery::default().live_only()).await?, BTreeMap::new());
        for task in live.into_iter().filter(|it| it.framework_name.starts_with(FRAMEWORK)) {
            let id = task.id.parse().ok().map(|id| Task::first_id(&id));
            places.extend(id.zip(self.read(task).await?));
        }
        Ok(places)
    }

    async fn read(&mut self, task: api::TaskView) -> Result<Option<Place>, Error> {
        let resources = task.resources.and_then(|it| allot_sdk::Resources::try_from(it).ok());
        let Some((agent, resources)) = task.agent_id.parse().ok().zip(resources) else {
            return Ok(None);
        };
        let (known, listed_at) = &self.addresses;
        let is_known = known.contains_key(&task.agent_id) && listed_at.elapsed() < AGENTS_KEPT;
        if !is_known && !resources.ports().is_empty() {
            let agents = self.operator.agents().await?.into_iter().filter_map(|it| it.info);
            self.addresses = (
                agents.map(|mut it| (it.id, it.attributes.remove("address"))).collect(),
                Instant::now(),
            );
        }
        let address = self.addresses.0.get(&task.agent_id).cloned().flatten();
        Ok(Some(Place { agent, hostname: task.hostname, address, resources }))
    }
}
