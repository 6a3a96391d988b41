//! The ended tasks that the core still lists. When there are too many, the tenant with the most
//! loses its oldest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use allot_model::records::TaskRecord;
use allot_model::{Principal, RoleName, TaskId};

/// A principal or, for tasks that have none, a role.
type Tenant = Result<Principal, RoleName>;

#[derive(Default)]
pub(crate) struct History {
    /// Each tenant's tasks with their places in line, the oldest first. No queue is empty.
    queues: BTreeMap<Tenant, VecDeque<(u64, TaskId)>>,
    /// The last is the tenant with the most tasks and, among equals, with the oldest.
    ranking: BTreeSet<(usize, Reverse<u64>, Tenant)>,
    added: u64,
    len: usize,
}

impl History {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, task: &TaskRecord) {
        self.added += 1;
        self.len += 1;
        let entry = (self.added, task.spec.id.clone());
        let tenant = task.principal.clone().ok_or_else(|| task.role.clone());
        self.change(tenant, |queue| queue.push_back(entry));
    }

    pub fn pop(&mut self) -> Option<TaskId> {
        let tenant = self.ranking.last()?.2.clone();
        self.len -= 1;
        self.change(tenant, VecDeque::pop_front).map(|(_, id)| id)
    }

    fn change<T>(
        &mut self,
        tenant: Tenant,
        change: impl FnOnce(&mut VecDeque<(u64, TaskId)>) -> T,
    ) -> T {
        let rank = |queue: &VecDeque<(u64, _)>| {
            queue.front().map(|oldest| (queue.len(), Reverse(oldest.0), tenant.clone()))
        };
        let queue = self.queues.entry(tenant.clone()).or_default();
        rank(queue).map(|old| self.ranking.remove(&old));
        let outcome = change(queue);
        match rank(queue) {
            Some(new) => _ = self.ranking.insert(new),
            None => _ = self.queues.remove(&tenant),
        }
        outcome
    }
}
