//! The queued tasks of one kind, and the choice of which one to launch on an agent.
//!
//! All tasks of a kind share one demand, even retries that avoid different agents. The master is
//! told only the agents that every queued task avoids. When another agent is offered, a task that
//! avoids it lets the next task go first.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use allot_model::{AgentId, TaskId};

use crate::Task;

/// A task skips at most this many offers of agents that it avoids. Without a limit, a stream of new
/// tasks would starve it on a cluster with one agent.
const MAX_SKIPS: u32 = 64;

/// A task's position in its queue: the number of its submission, then its order within its array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(u64, u64);

impl Position {
    pub(super) fn of(submission: u64) -> Self {
        Self(submission, 0)
    }

    pub(super) fn next(self) -> Self {
        Self(self.0, self.1 + 1)
    }
}

struct Waiting {
    id: TaskId,
    /// How many tasks of its array wait behind it.
    followers: u64,
    user: Option<Arc<str>>,
    avoid: Box<[AgentId]>,
    skips: u32,
}

/// The part of a kind's demand that depends on which tasks are queued.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Preferences {
    /// The first task's user. The tasks of a kind rarely differ in this.
    pub(super) user: Option<Arc<str>>,
    pub(super) avoid: Vec<AgentId>,
}

/// How far the queue has been scanned for one offer.
pub(super) struct Cursor {
    next: Position,
    /// Every task avoids the agent, but the master has offered it anyway, having found no other.
    is_last_resort: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    tasks: BTreeMap<Position, Waiting>,
    /// The sum of the tasks' `followers`.
    followers: u64,
    /// How many of the tasks avoid each agent.
    avoiders: HashMap<AgentId, usize>,
    /// What the master was last told.
    declared: Preferences,
}

impl Queue {
    pub(super) fn len(&self) -> u64 {
        self.tasks.len() as u64 + self.followers
    }

    pub(super) fn into_ids(self) -> Vec<TaskId> {
        self.tasks.into_values().map(|task| task.id).collect()
    }

    pub(super) fn insert(&mut self, position: Position, id: TaskId, task: &Task) {
        for agent in &task.avoid {
            *self.avoiders.entry(agent.clone()).or_default() += 1;
        }
        let user = task.common.requirements.user.clone();
        let avoid = task.avoid[..].into();
        self.tasks.insert(position, Waiting { id, followers: 0, user, avoid, skips: 0 });
    }

    pub(super) fn set_followers(&mut self, position: Position, followers: u64) {
        if let Some(task) = self.tasks.get_mut(&position) {
            self.followers = self.followers - task.followers + followers;
            task.followers = followers;
        }
    }

    pub(super) fn remove(&mut self, position: Position) {
        let Some(task) = self.tasks.remove(&position) else { return };
        self.followers -= task.followers;
        for agent in &task.avoid {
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

    fn preferences(&self) -> Preferences {
        let Some((_, first)) = self.tasks.first_key_value() else { return Preferences::default() };
        let avoid = first.avoid.iter().filter(|agent| self.all_avoid(agent)).cloned().collect();
        Preferences { user: first.user.clone(), avoid }
    }

    pub(super) fn has_new_preferences(&self) -> bool {
        self.preferences() != self.declared
    }

    /// Returns the present preferences, and records that the caller sends them to the master.
    pub(super) fn declare_preferences(&mut self) -> Preferences {
        self.declared = self.preferences();
        self.declared.clone()
    }

    pub(super) fn cursor(&self, agent: &AgentId) -> Cursor {
        Cursor { next: Position::default(), is_last_resort: self.all_avoid(agent) }
    }

    /// The position and id of the next task to launch on the agent.
    pub(super) fn next_for(
        &mut self,
        agent: &AgentId,
        cursor: &mut Cursor,
    ) -> Option<(Position, TaskId)> {
        for (&position, task) in self.tasks.range_mut(cursor.next..) {
            if task.user != self.declared.user {
                return None;
            }
            cursor.next = position.next();
            if cursor.is_last_resort || task.skips == MAX_SKIPS || !task.avoid.contains(agent) {
                return Some((position, task.id.clone()));
            }
            task.skips += 1;
        }
        None
    }
}
