//! Demand: the program's own declarations, and sending them to the master together with the demand
//! of the submitted tasks.
//!
//! A count here never includes a launch in flight. The master lowers its own count for each launch
//! that it accepts. So a count is sent only when it changes for another reason, and always after
//! the accepts that it leaves out.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::mem;

use allot_model::scheduler::{Call, Offer};
use allot_model::{Demand, DemandKey, Invalid, RoleName, limits};

use super::State;
use super::queues::Queues;
use crate::Event;
use crate::requirements::KEY_PREFIX;

/// The program may declare half of the demands that the master allows. Submitted tasks get the
/// rest.
const MAX_DEMANDS: usize = limits::DEMANDS_PER_FRAMEWORK / 2;

pub(super) struct Demands {
    declared: HashMap<DemandKey, Declared>,
    pub(super) queues: Queues,
    /// The keys that must be declared to the master again.
    changed: BTreeSet<DemandKey>,
}

struct Declared {
    demand: Demand,
    /// Launches that the master may still drop. While there are any, the demand is kept even if its
    /// count is zero.
    in_flight: u64,
}

impl Demands {
    pub(super) fn new(first_role: RoleName) -> Self {
        Self { declared: HashMap::new(), queues: Queues::new(first_role), changed: BTreeSet::new() }
    }

    /// The program's demand with this key, unless its count is zero.
    pub(super) fn declared(&self, key: &DemandKey) -> Option<&Demand> {
        Some(&self.declared.get(key)?.demand).filter(|demand| demand.count > 0)
    }

    /// Whether the program's demand wants tasks, or would if its launches in flight were dropped.
    pub(super) fn may_want(&self, key: &DemandKey) -> bool {
        self.declared.contains_key(key)
    }

    pub(super) fn none_declared(&self) -> bool {
        self.declared.values().all(|declared| declared.demand.count == 0)
    }

    /// Counts a launch against one of the program's demands. Returns false if there is no such
    /// demand, or if its count is already zero.
    pub(super) fn lower(&mut self, key: &DemandKey) -> bool {
        let Some(declared) = self.declared.get_mut(key).filter(|d| d.demand.count > 0) else {
            return false;
        };
        declared.demand.count -= 1;
        declared.in_flight += 1;
        true
    }

    /// Ends a launch that [`lower`](Self::lower) counted. With `still_wanted`, the count rises
    /// again.
    pub(super) fn finish_launch(&mut self, key: &DemandKey, still_wanted: bool) {
        let Some(declared) = self.declared.get_mut(key) else { return };
        declared.in_flight = declared.in_flight.saturating_sub(1);
        if still_wanted {
            declared.demand.count = (declared.demand.count + 1).min(limits::DEMAND_COUNT);
        } else if declared.demand.count == 0 && declared.in_flight == 0 {
            self.declared.remove(key);
        }
    }

    pub(super) fn redeclare(&mut self, key: DemandKey) {
        self.changed.insert(key);
    }

    pub(super) fn redeclare_all(&mut self) {
        self.changed = self.declared.keys().chain(self.queues.declared()).cloned().collect();
    }

    /// The demand that the master should have under `key`. A count of zero withdraws it.
    fn current(&mut self, key: DemandKey) -> Demand {
        match self.declared.get(&key) {
            Some(declared) => declared.demand.clone(),
            None => self.queues.demand(key),
        }
    }
}

impl State {
    pub fn declare(&mut self, demand: Demand) -> Result<(), Invalid> {
        demand.validate()?;
        self.check_role(demand.role.as_ref())?;
        let key = demand.key.clone();
        if key.as_str().starts_with(KEY_PREFIX) {
            let why = format!("keys that start with {KEY_PREFIX:?} are reserved for the SDK");
            return Err(Invalid::value("demand key", key.as_str(), why));
        }
        let declared = &mut self.demands.declared;
        if demand.count == 0 {
            declared.remove(&key);
        } else if let Some(declared) = declared.get_mut(&key) {
            declared.demand = demand;
        } else {
            Invalid::unless_within("demands", declared.len() + 1, MAX_DEMANDS)?;
            declared.insert(key.clone(), Declared { demand, in_flight: 0 });
        }
        self.demands.redeclare(key);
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

    pub fn has_changed_demand(&self) -> bool {
        let Demands { changed, queues, .. } = &self.demands;
        self.connected
            && self.shutdown.is_none()
            && !(changed.is_empty() && queues.changed.is_empty())
    }

    /// Whether more kinds of task are queued than can be declared at once.
    pub fn needs_rotation(&self) -> bool {
        self.connected && self.shutdown.is_none() && self.demands.queues.has_deferred()
    }

    pub fn rotate_kinds(&mut self) {
        self.demands.queues.rotate();
    }

    /// Queues a `Declare` call for each demand that has changed.
    pub fn declare_changed_demand(&mut self) {
        let mut changed = mem::take(&mut self.demands.changed);
        changed.append(&mut self.demands.queues.changed);
        let mut demands: Vec<_> =
            changed.into_iter().map(|key| self.demands.current(key)).collect();
        // Withdrawals go first, to stay within the master's limit on demands. The rest go by
        // priority, because the master makes offers as each demand arrives.
        demands.sort_by_key(|demand| (demand.count > 0, Reverse(demand.priority)));
        for demand in demands {
            self.call(Call::Declare(demand));
        }
        let kinds = mem::take(&mut self.demands.queues.new);
        self.return_unseen_offers_for(&kinds);
    }

    /// Declares the offer's kinds again at once, if their user or their avoided agents have
    /// changed.
    pub(super) fn declare_new_preferences(&mut self, offer: &Offer) {
        for (key, _) in &offer.slots {
            if self.demands.queues.has_new_preferences(key) {
                let demand = self.demands.queues.demand(key.clone());
                self.call(Call::Declare(demand));
            }
        }
    }

    pub(super) fn on_demand_refused(&mut self, key: DemandKey, message: String) {
        if let Some(tasks) = self.demands.queues.remove(&key) {
            for first in tasks {
                let mut next = Some(first);
                while let Some(id) = next {
                    next = self.advance_array(&id);
                    self.refuse_task(id, &message);
                }
            }
        } else if self.demands.declared.remove(&key).is_some() {
            self.emit(Event::DemandRefused { key: key.clone(), message });
        } else {
            return;
        }
        // Withdraws any earlier demand that the master still has under this key.
        self.demands.redeclare(key);
    }
}
