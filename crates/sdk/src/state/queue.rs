//! The waiting tasks of one kind, and which of them goes to an agent.
//!
//! Retries share their kind's one demand, however many there are. The master is told the agents
//! that all the waiting tasks avoid. On any other agent, a task that avoids it lets the next go first.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use allot_model::{AgentId, TaskId};

use crate::Task;

/// A task lets others go first on this many offers. So it gets its turn on a cluster of one agent.
const MOST_PASSES: u32 = 64;

struct Waiting {
    id: TaskId,
    user: Option<Arc<str>>,
    avoid: Box<[AgentId]>,
    passes: u32,
}

/// The part of a kind's demand that depends on which tasks wait.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Terms {
    /// That of the first task. Few kinds have more than one.
    pub(super) user: Option<Arc<str>>,
    pub(super) avoid: Vec<AgentId>,
}

/// How far the tasks have been gone through for one offer.
pub(super) struct Cursor {
    next: u64,
    /// Every task avoids the agent, and the master has offered it all the same.
    is_last_resort: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    /// By the number that each got when it was submitted.
    tasks: BTreeMap<u64, Waiting>,
    /// How many of the tasks avoid each agent.
    avoiders: HashMap<AgentId, usize>,
    /// As the master was last told.
    stated: Terms,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn into_ids(self) -> Vec<TaskId> {
        self.tasks.into_values().map(|task| task.id).collect()
    }

    pub(super) fn insert(&mut self, number: u64, id: TaskId, task: &Task) {
        for agent in &task.avoid {
            *self.avoiders.entry(agent.clone()).or_default() += 1;
        }
        let user = task.common.needs.user.clone();
        self.tasks.insert(number, Waiting { id, user, avoid: task.avoid[..].into(), passes: 0 });
    }

    pub(super) fn remove(&mut self, number: u64) {
        for agent in self.tasks.remove(&number).iter().flat_map(|task| &task.avoid) {
            if let Some(count) = self.avoiders.get_mut(agent) {
                *count -= 1;
                if *count == 0 {
                    self.avoiders.remove(agent);
                }
            }
        }
    }

    fn all_avoid(&self, agent: &AgentId) -> bool {
        self.avoiders.get(agent) == Some(&self.tasks.len())
    }

    fn terms(&self) -> Terms {
        let Some((_, first)) = self.tasks.first_key_value() else { return Terms::default() };
        let avoid = first.avoid.iter().filter(|agent| self.all_avoid(agent)).cloned().collect();
        Terms { user: first.user.clone(), avoid }
    }

    pub(super) fn has_new_terms(&self) -> bool {
        self.terms() != self.stated
    }

    /// The terms as they are now, which the caller is to tell the master.
    pub(super) fn state_terms(&mut self) -> Terms {
        self.stated = self.terms();
        self.stated.clone()
    }

    pub(super) fn cursor(&self, agent: &AgentId) -> Cursor {
        Cursor { next: 0, is_last_resort: self.all_avoid(agent) }
    }

    /// The number and id of the next task to launch on the agent.
    pub(super) fn next_for(
        &mut self,
        agent: &AgentId,
        cursor: &mut Cursor,
    ) -> Option<(u64, TaskId)> {
        for (&number, task) in self.tasks.range_mut(cursor.next..) {
            if task.user != self.stated.user {
                return None;
            }
            cursor.next = number + 1;
            if cursor.is_last_resort || task.passes == MOST_PASSES || !task.avoid.contains(agent) {
                return Some((number, task.id.clone()));
            }
            task.passes += 1;
        }
        None
    }
}
