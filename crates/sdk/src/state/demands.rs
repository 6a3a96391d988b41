//! Demand: what the program declared, and the queues of submitted tasks that stand for more.
//!
//! A count here never includes a launch in flight. The master lowers its own count for each launch
//! that it accepts, so a count is sent only when it changes in some other way, and always after
//! the accepts that it leaves out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use allot_model::scheduler::Call;
use allot_model::{Demand, DemandKey, Invalid, Resources, RoleName, TaskId, limits};

use super::State;
use crate::Event;
use crate::task::Needs;

const QUEUE_KEY_PREFIX: &str = "submit.";
/// The program and the queues each get half of what the master allows.
const MOST: usize = limits::DEMANDS_PER_FRAMEWORK / 2;

#[derive(Default)]
pub(super) struct Demands {
    declared: HashMap<DemandKey, Declared>,
    /// None is empty.
    queues: HashMap<DemandKey, Queue>,
    keys: HashMap<Needs, DemandKey>,
    queues_made: u64,
    /// The queues past the limit, which the master has not been told of, best first.
    parked: BTreeMap<Rank, DemandKey>,
    /// The keys whose count the master may have wrong.
    changed: BTreeSet<DemandKey>,
}

type Rank = (Reverse<i32>, u64);

struct Declared {
    demand: Demand,
    /// Launches that may yet be handed back. They keep a demand whose count has fallen to zero.
    in_flight: u64,
}

struct Queue {
    needs: Needs,
    rank: Rank,
    /// By the number that each got when it was submitted.
    tasks: BTreeMap<u64, TaskId>,
}

impl Demands {
    pub(super) fn enqueue(&mut self, needs: &Needs, number: u64, id: TaskId) {
        let key = self.keys.get(needs).cloned().unwrap_or_else(|| self.add_queue(needs));
        let queue = self.queues.get_mut(&key).expect("each key has its queue");
        queue.tasks.insert(number, id);
        if !self.parked.contains_key(&queue.rank) {
            self.changed.insert(key);
        }
    }

    fn add_queue(&mut self, needs: &Needs) -> DemandKey {
        self.queues_made += 1;
        let key = format!("{QUEUE_KEY_PREFIX}{}", self.queues_made);
        let key: DemandKey = key.parse().expect("a word and a number make a valid key");
        let rank = (Reverse(needs.priority), self.queues_made);
        if self.queues.len() - self.parked.len() >= MOST {
            self.parked.insert(rank, key.clone());
        }
        self.keys.insert(needs.clone(), key.clone());
        let queue = Queue { needs: needs.clone(), rank, tasks: BTreeMap::new() };
        self.queues.insert(key.clone(), queue);
        key
    }

    /// Takes out a task that is not to be launched after all.
    pub(super) fn dequeue(&mut self, needs: &Needs, number: u64) {
        let Some(key) = self.keys.get(needs).cloned() else { return };
        self.take(&key, number);
        self.restate(key);
    }

    /// The number and id of the first in one queue, and what it needs.
    pub(super) fn first(&self, key: &DemandKey) -> Option<(u64, &TaskId, &Resources)> {
        let queue = self.queues.get(key)?;
        let (&number, id) = queue.tasks.first_key_value()?;
        Some((number, id, &queue.needs.resources))
    }

    /// Takes a task out of its queue, to launch it.
    pub(super) fn take(&mut self, key: &DemandKey, number: u64) {
        let Some(queue) = self.queues.get_mut(key) else { return };
        queue.tasks.remove(&number);
        if queue.tasks.is_empty() {
            self.remove_queue(key);
        }
    }

    fn remove_queue(&mut self, key: &DemandKey) -> Option<Queue> {
        let queue = self.queues.remove(key)?;
        self.keys.remove(&queue.needs);
        if self.parked.remove(&queue.rank).is_none()
            && let Some((_, next)) = self.parked.pop_first()
        {
            // Should the last launches be dropped, the master would count both against its limit.
            self.changed.extend([key.clone(), next]);
        }
        Some(queue)
    }

    /// The shape of a demand of the program's that still wants tasks.
    pub(super) fn declared_shape(&self, key: &DemandKey) -> Option<&Resources> {
        let demand = &self.declared.get(key)?.demand;
        (demand.count > 0).then_some(&demand.shape)
    }

    pub(super) fn none_declared(&self) -> bool {
        self.declared.values().all(|declared| declared.demand.count == 0)
    }

    /// Counts a launch against a demand of the program's. False if there is nothing to lower.
    pub(super) fn lower(&mut self, key: &DemandKey) -> bool {
        let Some(declared) = self.declared.get_mut(key).filter(|d| d.demand.count > 0) else {
            return false;
        };
        declared.demand.count -= 1;
        declared.in_flight += 1;
        true
    }

    /// A launch that [`lower`](Self::lower) counted has its answer.
    pub(super) fn settle(&mut self, key: &DemandKey, still_wanted: bool) {
        let Some(declared) = self.declared.get_mut(key) else { return };
        declared.in_flight = declared.in_flight.saturating_sub(1);
        if still_wanted {
            declared.demand.count = (declared.demand.count + 1).min(limits::DEMAND_COUNT);
            self.changed.insert(key.clone());
        } else if declared.demand.count == 0 && declared.in_flight == 0 {
            self.declared.remove(key);
        }
    }

    pub(super) fn restate(&mut self, key: DemandKey) {
        self.changed.insert(key);
    }

    pub(super) fn restate_all(&mut self) {
        self.changed = self.declared.keys().chain(self.queues.keys()).cloned().collect();
    }

    /// What the master should hold under `key`, unless that is not for it to know yet.
    fn current(&self, key: DemandKey) -> Option<Demand> {
        if let Some(declared) = self.declared.get(&key) {
            return Some(declared.demand.clone());
        }
        let Some(Queue { needs, rank, tasks }) = self.queues.get(&key) else {
            return Some(Demand::new(key, Resources::default(), 0));
        };
        let mut demand = Demand::new(key, needs.resources.clone(), tasks.len() as u64);
        demand.role.clone_from(&needs.role);
        demand.priority = needs.priority;
        demand.requires = needs.requires;
        (!self.parked.contains_key(rank)).then_some(demand)
    }
}

impl State {
    pub(crate) fn declare(&mut self, demand: Demand) -> Result<(), Invalid> {
        demand.validate()?;
        self.check_role(demand.role.as_ref())?;
        let key = demand.key.clone();
        if key.as_str().starts_with(QUEUE_KEY_PREFIX) {
            let why = format!("keys that start with {QUEUE_KEY_PREFIX:?} are the SDK's own");
            return Err(Invalid::value("demand key", key.as_str(), why));
        }
        let declared = &mut self.demands.declared;
        if demand.count == 0 {
            declared.remove(&key);
        } else if let Some(declared) = declared.get_mut(&key) {
            declared.demand = demand;
        } else {
            Invalid::unless_within("demands", declared.len() + 1, MOST)?;
            declared.insert(key.clone(), Declared { demand, in_flight: 0 });
        }
        self.demands.restate(key);
        Ok(())
    }

    pub(super) fn check_role(&self, role: Option<&RoleName>) -> Result<(), Invalid> {
        match role.filter(|role| !self.info.roles.contains(role)) {
            None => Ok(()),
            Some(role) => Err(Invalid::new(format!(
                "framework {} does not have the role {role}; add it with FrameworkBuilder::role",
                self.info.name
            ))),
        }
    }

    pub(crate) fn has_demand_to_state(&self) -> bool {
        self.connected && self.goodbye.is_none() && !self.demands.changed.is_empty()
    }

    /// Makes a call for each demand that has changed.
    pub(crate) fn state_demand(&mut self) {
        let changed = mem::take(&mut self.demands.changed);
        let mut demands: Vec<_> =
            changed.into_iter().filter_map(|key| self.demands.current(key)).collect();
        // Withdrawals make room under the master's limit. Then the highest priority goes first,
        // because the master makes offers as each demand arrives.
        demands.sort_by_key(|demand| (demand.count > 0, Reverse(demand.priority)));
        for demand in demands {
            self.call(Call::Declare(demand));
        }
    }

    pub(super) fn demand_refused(&mut self, key: DemandKey, reason: String) {
        if let Some(queue) = self.demands.remove_queue(&key) {
            for id in queue.tasks.into_values() {
                self.refuse_task(id, &reason);
            }
        } else if self.demands.declared.remove(&key).is_some() {
            self.tell(Event::DemandRefused { key: key.clone(), reason });
        } else {
            return;
        }
        // An earlier demand under this key would otherwise stand.
        self.demands.restate(key);
    }
}
