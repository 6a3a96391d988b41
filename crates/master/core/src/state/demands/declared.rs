//! The count of a declared demand. The framework sets it, and each launch lowers it by one.

use std::time::Duration;

use allot_model::{Demand, DemandKey, RoleName};

use crate::state::{Offer, State, Timer};
use crate::table::{AgentKey, DemandId, FrameworkKey};

impl State {
    pub fn add_demand(
        &mut self,
        framework: FrameworkKey,
        role: &RoleName,
        spec: Demand,
    ) -> DemandId {
        let member = self.open_member(framework, role);
        let key = spec.key.clone();
        self.demands.tasks += spec.count;
        let mut demand = self.new_demand(framework, member, spec);
        demand.arrivals.add(self.now, demand.spec.count);
        let demand = self.demands.rows.insert(demand);
        self.frameworks.rows[framework].demands.insert(key, demand);
        self.recount_placed(demand);
        self.link_volumes(demand, true);
        self.review_demand(demand);
        demand
    }

    /// Lowers the demand for a launch under this key. Returns how long that task has waited.
    pub(in crate::state) fn lower_demand(
        &mut self,
        framework: FrameworkKey,
        key: &DemandKey,
    ) -> Option<Duration> {
        let demand = *self.frameworks.rows[framework].demands.get(key)?;
        let row = &mut self.demands.rows[demand];
        row.since = self.now;
        let declared = row.arrivals.take_oldest();
        let count = row.spec.count - 1;
        self.set_count(demand, count);
        declared.map(|at| self.now.since(at))
    }

    pub fn withdraw_demand(&mut self, demand: DemandId) {
        self.restate_count(demand, 0);
    }

    /// Lowering a demand hands its offers back, so it has the same penalty as a decline.
    pub fn restate_count(&mut self, demand: DemandId, count: u64) {
        let row = &mut self.demands.rows[demand];
        match count.checked_sub(row.spec.count) {
            Some(0) => {}
            Some(more) => row.arrivals.add(self.now, more),
            None => row.arrivals.drop_newest(row.spec.count - count),
        }
        self.set_count(demand, count).iter().for_each(|unused| self.penalise(unused));
    }

    /// Returns the offers that were rescinded for it.
    fn set_count(&mut self, demand: DemandId, count: u64) -> Vec<Offer> {
        let row = &mut self.demands.rows[demand];
        let old = std::mem::replace(&mut row.spec.count, count);
        self.demands.tasks = self.demands.tasks + count - old;
        let rescinded = self.rescind_surplus(demand);
        self.review_demand(demand);
        if count < old {
            self.drop_surplus_revocations(demand);
        }
        self.changes.cluster_changed = true;
        if count == 0 {
            self.link_volumes(demand, false);
            let row = self.demands.rows.remove(demand);
            self.timers.cancel(Timer::Avoidance(demand));
            row.constraints.named().for_each(|domain| self.agents.domains.release(domain));
            self.frameworks.rows[row.framework].demands.remove(&row.spec.key);
        } else if count > old {
            self.retry_filters(demand);
        }
        rescinded
    }

    /// An offer for more tasks may get past a filter.
    fn retry_filters(&mut self, demand: DemandId) {
        if !self.frameworks.rows[self.demands.rows[demand].framework].offer_filters.is_empty() {
            self.retry_demand(demand);
        }
    }

    /// Rescinds the offers beyond the demand's count. The newest go first, since an accept is least
    /// likely to be on its way for those.
    fn rescind_surplus(&mut self, demand: DemandId) -> Vec<Offer> {
        let row = &self.demands.rows[demand];
        let mut surplus = row.offered.saturating_sub(row.spec.count);
        let mut surplus_offers = Vec::new();
        for number in self.frameworks.rows[row.framework].offers.iter().rev() {
            if surplus == 0 {
                break;
            }
            if let Some(&slots) = self.offers.rows[number].slots.get(&demand) {
                surplus = surplus.saturating_sub(slots);
                surplus_offers.push(*number);
            }
        }
        let reason = "the demand that it was for has been lowered";
        surplus_offers.into_iter().map(|number| self.rescind(number, reason)).collect()
    }

    /// Counts tasks of the demand that have been offered on the agent, or whose offer has ended.
    pub(in crate::state) fn count_slots(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        slots: u64,
        offered: bool,
    ) {
        for count in [&mut self.demands.rows[demand].offered, &mut self.agents.rows[agent].slots] {
            *count = if offered { *count + slots } else { *count - slots };
        }
        self.count_placed(demand, agent, slots, offered);
        self.review_demand(demand);
        self.count_volume_slots(demand, slots, offered);
        if !offered {
            self.retry_filters(demand);
        }
    }
}
