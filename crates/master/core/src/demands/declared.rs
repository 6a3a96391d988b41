//! Declared demand: set absolutely by the framework, and lowered by its launches.

use std::time::Duration;

use allot_model::{Demand, DemandKey, Invalid, RoleName, limits};

use crate::Core;
use crate::agents::Agent;
use crate::offers::Offer;
use crate::table::{AgentKey, DemandId, FrameworkKey};
use crate::timers::Timer;

impl Core {
    pub(crate) fn declare(
        &mut self,
        framework: FrameworkKey,
        mut spec: Demand,
    ) -> Result<(), Invalid> {
        spec.validate()?;
        let row = &self.frameworks.rows[framework];
        let old = row.demands.get(&spec.key).copied();
        if spec.count == 0 {
            old.into_iter().for_each(|demand| self.withdraw(demand));
            return Ok(());
        }
        if !self.overcommits(framework) {
            self.check_above_overhead(&spec)?;
        }
        if spec.in_executors || self.overcommits(framework) {
            // An executor has its own user, and the Mesos API names one only with each task.
            spec.user = None;
        } else {
            self.check_user(framework, &mut spec.user).map_err(Invalid::new)?;
        }
        let role = self.own_role(framework, spec.role.take())?;
        spec.role = Some(role.clone());
        let Some(demand) = old else {
            Invalid::unless_within(
                "demands",
                row.demands.len() + 1,
                limits::DEMANDS_PER_FRAMEWORK,
            )?;
            self.add_demand(framework, &role, spec);
            return Ok(());
        };
        let count = std::mem::replace(&mut spec.count, self.demands.rows[demand].spec.count);
        let avoid =
            std::mem::replace(&mut spec.avoid, self.demands.rows[demand].spec.avoid.clone());
        if spec == self.demands.rows[demand].spec {
            self.restate(demand, count);
            if avoid != spec.avoid {
                self.set_avoided_agents(demand, avoid);
            }
        } else {
            self.withdraw(demand);
            spec.count = count;
            spec.avoid = avoid;
            self.add_demand(framework, &role, spec);
        }
        Ok(())
    }

    /// Waiting would be of no use if every agent refused the tasks.
    fn check_above_overhead(&self, spec: &Demand) -> Result<(), Invalid> {
        let mut agents = self.agents.rows.iter().map(|(_, agent)| agent);
        let is_below =
            |agent: &Agent| !spec.in_executors && self.is_below_overhead(&spec.shape, agent);
        match agents.next() {
            Some(first) if is_below(first) && agents.all(is_below) => Err(Invalid::new(format!(
                "{} is below the executor overhead on every agent ({} on {}), and the overhead policy is minimum; ask for at least that",
                spec.shape, first.info.overhead, first.info.hostname
            ))),
            _ => Ok(()),
        }
    }

    fn add_demand(&mut self, framework: FrameworkKey, role: &RoleName, spec: Demand) {
        let (member, key) = (self.member(framework, role), spec.key.clone());
        self.demands.tasks += spec.count;
        let mut demand = self.new_demand(framework, member, spec);
        demand.arrivals.add(self.now, demand.spec.count);
        let demand = self.demands.rows.insert(demand);
        self.frameworks.rows[framework].demands.insert(key, demand);
        self.recount_placed(demand);
        self.review_avoidance(demand);
        self.review_demand(demand);
    }

    /// A launch has been accepted under this key. Returns how long its task has waited.
    pub(crate) fn lower_demand(
        &mut self,
        framework: FrameworkKey,
        key: &DemandKey,
    ) -> Option<Duration> {
        let demand = *self.frameworks.rows[framework].demands.get(key)?;
        let row = &mut self.demands.rows[demand];
        row.since = self.now;
        let (declared, count) = (row.arrivals.take_oldest(), row.spec.count - 1);
        self.set_count(demand, count);
        declared.map(|at| self.now.since(at))
    }

    pub(super) fn withdraw(&mut self, demand: DemandId) {
        self.restate(demand, 0);
    }

    /// Lowering a demand is a way to hand offers back, and must not be a cheaper one than a decline.
    fn restate(&mut self, demand: DemandId, count: u64) {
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
        let (framework, old) = (row.framework, std::mem::replace(&mut row.spec.count, count));
        self.demands.tasks = self.demands.tasks + count - old;
        let rescinded = self.rescind_surplus(demand);
        self.review_demand(demand);
        if count < old {
            self.drop_surplus_revocations(demand);
        }
        self.note_cluster_change();
        if count == 0 {
            let row = self.demands.rows.remove(demand);
            self.timers.cancel(Timer::Avoidance(demand));
            row.constraints.named().for_each(|domain| self.agents.domains.release(domain));
            self.frameworks.rows[framework].demands.remove(&row.spec.key);
        } else if count > old {
            self.retry_filters(demand);
        }
        rescinded
    }

    /// An offer for more tasks may get past a filter.
    fn retry_filters(&mut self, demand: DemandId) {
        if !self.frameworks.rows[self.demands.rows[demand].framework].offer_filters.is_empty() {
            self.search_again(demand);
        }
    }

    /// No demand, no offers. The newest go, since their accepts are the least likely to be on
    /// their way.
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
        let reason = "the demand that it was for has fallen";
        surplus_offers.into_iter().map(|number| self.rescind(number, reason)).collect()
    }

    /// Slots for the demand have been offered on the agent, or have come back.
    pub(crate) fn count_slots(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        slots: u64,
        offered: bool,
    ) {
        let (row, host) = (&mut self.demands.rows[demand], &mut self.agents.rows[agent]);
        if offered {
            (row.offered, host.slots) = (row.offered + slots, host.slots + slots);
        } else {
            (row.offered, host.slots) = (row.offered - slots, host.slots - slots);
        }
        self.count_placed(demand, agent, slots, offered);
        self.review_demand(demand);
        if !offered {
            self.retry_filters(demand);
        }
    }
}
