//! Reads for the shell's store of content: what may still need some, and who may read it.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use allot_model::{AgentId, ContentId, FrameworkId, Principal, Refusal, RefusalKind, TaskId};

use super::Cluster;

const TASKS_PER_PAGE: usize = 2000;

/// One page of what keeps content for a framework.
#[derive(Default)]
pub struct ContentUsers {
    /// The values of its notes, on the first page.
    pub notes: Vec<Arc<[u8]>>,
    /// The content of its tasks.
    pub content: BTreeSet<ContentId>,
    /// The task after which the next page starts, if there may be one.
    pub next: Option<TaskId>,
}

impl Cluster {
    /// The frameworks of these owners, each with its owner.
    pub fn frameworks_of(
        &self,
        owners: &BTreeSet<Option<Principal>>,
    ) -> Vec<(FrameworkId, Option<Principal>)> {
        let keys = self.state.frameworks().by_id.values();
        let records = keys.map(|&key| &self.state.framework(key).record);
        let owned = records.filter(|it| owners.contains(&it.principal));
        owned.map(|it| (it.id.clone(), it.principal.clone())).collect()
    }

    pub fn content_users(&self, framework: &FrameworkId, after: Option<&TaskId>) -> ContentUsers {
        let mut users = ContentUsers::default();
        let Some(&key) = self.state.frameworks().by_id.get(framework) else { return users };
        let row = self.state.framework(key);
        if after.is_none() {
            users.notes.extend(row.notes.values().cloned());
        }
        let mut ids = row.tasks.range::<TaskId, _>((after.map_or(Unbounded, Excluded), Unbounded));
        for id in ids.by_ref().take(TASKS_PER_PAGE) {
            let task = self.state.tasks().get(id);
            users.content.extend(task.into_iter().flat_map(|it| it.record.spec.content()));
            users.next = Some(id.clone());
        }
        if ids.next().is_none() {
            users.next = None;
        }
        users
    }

    /// The owner of a live task that names this content, and is on `agent` if that is given. The
    /// refusal does not say which of these is false.
    pub fn owner_of_content(
        &self,
        task: &TaskId,
        agent: Option<&AgentId>,
        content: ContentId,
    ) -> Result<Option<Principal>, Refusal> {
        let found = self.state.tasks().get(task).filter(|it| {
            !it.state().is_ended()
                && agent.is_none_or(|agent| *agent == it.record.agent)
                && it.record.spec.content().any(|id| id == content)
        });
        found.map(|it| it.record.principal.clone()).ok_or_else(|| {
            let why = format!("this agent has no live task {task} with that content");
            Refusal::new(RefusalKind::Denied, why)
        })
    }
}
