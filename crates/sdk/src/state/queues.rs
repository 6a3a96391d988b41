//! The queues of submitted tasks, one for each kind, and the choice of which kinds to declare.
//!
//! A kind is a set of tasks with equal [`Requirements`], and has one demand. The master limits the
//! number of demands. If there are more kinds than that, those with the highest priority and age
//! stay declared, so that they keep their position at the master and can get earmarks. The others
//! are declared in rotation, and are "deferred" in between.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use allot_model::{Demand, DemandKey, Resources, RoleName, TaskId, limits};

use super::queue::{Position, Queue};
use crate::Task;
use crate::requirements::Requirements;

/// Submitted tasks get half of the demands that the master allows. The program's own get the rest.
const MAX_DECLARED: usize = limits::DEMANDS_PER_FRAMEWORK / 2;
const ALWAYS_DECLARED: usize = MAX_DECLARED / 2;

/// Orders kinds by priority, and then by age.
type Rank = (Reverse<i32>, u64);

#[derive(Default)]
pub(super) struct Queues {
    first_role: RoleName,
    /// No queue is empty.
    queues: HashMap<DemandKey, Kind>,
    /// Caches the last key, since consecutive tasks are usually of the same kind.
    last_kind: Option<(Requirements, DemandKey)>,
    /// Numbers the kinds in the order in which they appeared.
    made: u64,
    /// Counts rotations.
    turn: u64,
    ranked: BTreeMap<Rank, DemandKey>,
    declared: BTreeSet<Rank>,
    /// Ordered by the rotation in which each was deferred.
    deferred: BTreeSet<(u64, Rank)>,
    /// The keys that must be declared to the master again.
    pub(super) changed: BTreeSet<DemandKey>,
    /// Those of `changed` that the master does not have yet.
    pub(super) new: BTreeSet<DemandKey>,
}

struct Kind {
    requirements: Requirements,
    rank: Rank,
    deferred_in: Option<u64>,
    tasks: Queue,
}

impl Queues {
    pub(super) fn new(first_role: RoleName) -> Self {
        Self { first_role, ..Self::default() }
    }

    fn key(&mut self, requirements: &Requirements) -> DemandKey {
        self.last_kind.take_if(|(last, _)| last != requirements);
        self.last_kind
            .get_or_insert_with(|| (requirements.clone(), requirements.key(&self.first_role)))
            .1
            .clone()
    }

    pub(super) fn enqueue(&mut self, task: &Task, position: Position, id: TaskId) {
        let requirements = &task.common.requirements;
        let key = self.key(requirements);
        let queue = self.queues.entry(key.clone()).or_insert_with(|| {
            self.made += 1;
            let rank = (Reverse(requirements.priority), self.made);
            self.ranked.insert(rank, key.clone());
            self.deferred.insert((self.turn, rank));
            Kind {
                requirements: requirements.clone(),
                rank,
                deferred_in: Some(self.turn),
                tasks: Queue::default(),
            }
        });
        queue.tasks.insert(position, id, task);
        if queue.deferred_in.is_none() {
            self.changed.insert(key);
        }
        self.fill();
    }

    /// Sets how many tasks of its array wait behind the task at `position`.
    pub(super) fn set_followers(
        &mut self,
        requirements: &Requirements,
        position: Position,
        followers: u64,
    ) {
        let key = self.key(requirements);
        let Some(queue) = self.queues.get_mut(&key) else { return };
        queue.tasks.set_followers(position, followers);
        if queue.deferred_in.is_none() {
            self.changed.insert(key);
        }
    }

    /// Queues the next task of an array. It was already counted, so the demand does not change.
    pub(super) fn enqueue_follower(
        &mut self,
        task: &Task,
        position: Position,
        id: &TaskId,
        followers: u64,
    ) {
        let key = self.key(&task.common.requirements);
        if let Some(queue) = self.tasks(&key) {
            queue.insert(position, id.clone(), task);
            queue.set_followers(position, followers);
        }
    }

    /// Removes a task that was killed or withdrawn, which lowers the demand.
    pub(super) fn dequeue(&mut self, requirements: &Requirements, position: Position) {
        let key = self.key(requirements);
        self.take(&key, position);
        self.changed.insert(key);
    }

    pub(super) fn tasks(&mut self, key: &DemandKey) -> Option<&mut Queue> {
        Some(&mut self.queues.get_mut(key)?.tasks)
    }

    /// Whether the kind is declared, but with an outdated user or list of avoided agents.
    pub(super) fn has_new_preferences(&self, key: &DemandKey) -> bool {
        self.queues
            .get(key)
            .is_some_and(|it| it.deferred_in.is_none() && it.tasks.has_new_preferences())
    }

    /// Removes a task in order to launch it. The master lowers its own count when it accepts the
    /// launch.
    pub(super) fn take(&mut self, key: &DemandKey, position: Position) {
        let Some(queue) = self.queues.get_mut(key) else { return };
        queue.tasks.remove(position);
        if queue.tasks.len() == 0 {
            self.remove(key);
        }
    }

    /// Removes a whole queue, and returns the ids of its tasks.
    pub(super) fn remove(&mut self, key: &DemandKey) -> Option<Vec<TaskId>> {
        let queue = self.queues.remove(key)?;
        self.ranked.remove(&queue.rank);
        self.declared.remove(&queue.rank);
        if let Some(turn) = queue.deferred_in {
            self.deferred.remove(&(turn, queue.rank));
        }
        // Withdraw the demand explicitly. If the last launches were dropped, the master would
        // otherwise count both this kind and its replacement against its limit.
        if self.has_deferred() {
            self.changed.insert(key.clone());
        }
        self.fill();
        Some(queue.tasks.into_ids())
    }

    pub(super) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Defers every declared kind but the best, and declares those that have been deferred longest.
    pub(super) fn rotate(&mut self) {
        self.turn += 1;
        let best: BTreeSet<_> = self.ranked.keys().take(ALWAYS_DECLARED).copied().collect();
        let before = self.declared.clone();
        before.difference(&best).for_each(|&rank| self.set_deferred(rank, Some(self.turn)));
        best.difference(&before).for_each(|&rank| self.set_deferred(rank, None));
        self.fill();
    }

    fn fill(&mut self) {
        while self.declared.len() < MAX_DECLARED
            && let Some(&(_, rank)) = self.deferred.first()
        {
            self.set_deferred(rank, None);
        }
    }

    fn set_deferred(&mut self, rank: Rank, deferred_in: Option<u64>) {
        let key = &self.ranked[&rank];
        let queue = self.queues.get_mut(key).expect("each rank has its queue");
        match std::mem::replace(&mut queue.deferred_in, deferred_in) {
            Some(turn) => self.deferred.remove(&(turn, rank)),
            None => self.declared.remove(&rank),
        };
        match deferred_in {
            Some(turn) => self.deferred.insert((turn, rank)),
            None => self.declared.insert(rank),
        };
        self.new.extend(deferred_in.is_none().then(|| key.clone()));
        self.changed.insert(key.clone());
    }

    pub(super) fn declared(&self) -> impl Iterator<Item = &DemandKey> {
        self.declared.iter().map(|rank| &self.ranked[rank])
    }

    /// The role and the requirements of a kind.
    pub(super) fn requirements(&self, key: &DemandKey) -> Option<(&RoleName, &Requirements)> {
        let requirements = &self.queues.get(key)?.requirements;
        Some((requirements.role.as_ref().unwrap_or(&self.first_role), requirements))
    }

    /// The demand that the master should have under `key`. Its count is zero if the kind is
    /// deferred or gone.
    pub(super) fn demand(&mut self, key: DemandKey) -> Demand {
        let Some(Kind { requirements, tasks, deferred_in: None, .. }) = self.queues.get_mut(&key)
        else {
            return Demand::new(key, Resources::default(), 0);
        };
        let mut demand =
            Demand::new(key, requirements.resources.clone(), tasks.len().min(limits::DEMAND_COUNT));
        demand.role.clone_from(&requirements.role);
        demand.priority = requirements.priority;
        demand.in_executors = requirements.in_executors;
        demand.requires = requirements.requires;
        demand.needs = requirements.needs;
        demand.image.clone_from(&requirements.image);
        demand.volumes.clone_from(&requirements.volumes);
        demand.constraints.clone_from(&requirements.constraints);
        let preferences = tasks.declare_preferences();
        demand.user = preferences.user.as_deref().map(Into::into);
        demand.avoid = preferences.avoid;
        demand.avoid_failing = true;
        demand.wait_for_other_agents = !requirements.never_waits;
        demand
    }
}
