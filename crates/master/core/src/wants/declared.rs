//! Declared demand: set absolutely by the framework, and lowered by its launches.

use std::time::Duration;

use allot_model::{Demand, DemandKey, Invalid, RoleName, limits};

use crate::Core;
use crate::agents::Agent;
use crate::offers::Offer;
use crate::table::{AgentKey, FrameworkKey, WantKey};
use crate::timers::Timer;

impl Core {
    pub(crate) fn declare(
        &mut self,
        framework: FrameworkKey,
        mut demand: Demand,
    ) -> Result<(), Invalid> {
        demand.validate()?;
        let row = &self.frameworks.rows[framework];
        let old = row.demands.get(&demand.key).copied();
        if demand.count == 0 {
            old.into_iter().for_each(|want| self.withdraw(want));
            return Ok(());
        }
        if !self.overcommits(framework) {
            self.check_above_overhead(&demand)?;
        }
        if demand.in_executors || self.overcommits(framework) {
            // An executor has its own user, and the Mesos API names one only with each task.
            demand.user = None;
        } else {
            self.check_user(framework, &mut demand.user).map_err(Invalid::new)?;
        }
        let role = self.own_role(framework, demand.role.take())?;
        demand.role = Some(role.clone());
        let Some(want) = old else {
            Invalid::unless_within(
                "demands",
                row.demands.len() + 1,
                limits::DEMANDS_PER_FRAMEWORK,
            )?;
            self.add_demand(framework, &role, demand);
            return Ok(());
        };
        let count = std::mem::replace(&mut demand.count, self.wants.rows[want].demand.count);
        let avoid =
            std::mem::replace(&mut demand.avoid, self.wants.rows[want].demand.avoid.clone());
        if demand == self.wants.rows[want].demand {
            self.restate(want, count);
            if avoid != demand.avoid {
                self.set_avoided_agents(want, avoid);
            }
        } else {
            self.withdraw(want);
            demand.count = count;
            demand.avoid = avoid;
            self.add_demand(framework, &role, demand);
        }
        Ok(())
    }

    /// Waiting would be of no use if every agent refused the tasks.
    fn check_above_overhead(&self, demand: &Demand) -> Result<(), Invalid> {
        let mut agents = self.agents.rows.iter().map(|(_, agent)| agent);
        let is_below =
            |agent: &Agent| !demand.in_executors && self.is_below_overhead(&demand.shape, agent);
        match agents.next() {
            Some(first) if is_below(first) && agents.all(is_below) => Err(Invalid::new(format!(
                "{} is below the executor overhead on every agent ({} on {}), and the overhead policy is minimum; ask for at least that",
                demand.shape, first.info.overhead, first.info.hostname
            ))),
            _ => Ok(()),
        }
    }

    fn add_demand(&mut self, framework: FrameworkKey, role: &RoleName, demand: Demand) {
        let (member, key) = (self.member(framework, role), demand.key.clone());
        self.wants.tasks += demand.count;
        let mut want = self.new_want(framework, member, demand);
        want.arrivals.add(self.now, want.demand.count);
        let want = self.wants.rows.insert(want);
        self.frameworks.rows[framework].demands.insert(key, want);
        self.recount_placed(want);
        self.review_avoidance(want);
        self.review_want(want);
    }

    /// A launch has been accepted under this key. Returns how long its task has waited.
    pub(crate) fn lower_demand(
        &mut self,
        framework: FrameworkKey,
        key: &DemandKey,
    ) -> Option<Duration> {
        let want = *self.frameworks.rows[framework].demands.get(key)?;
        let row = &mut self.wants.rows[want];
        row.since = self.now;
        let (declared, count) = (row.arrivals.take_oldest(), row.demand.count - 1);
        self.set_count(want, count);
        declared.map(|at| self.now.since(at))
    }

    pub(super) fn withdraw(&mut self, want: WantKey) {
        self.restate(want, 0);
    }

    /// Lowering a demand is a way to hand offers back, and must not be a cheaper one than a decline.
    fn restate(&mut self, want: WantKey, count: u64) {
        let row = &mut self.wants.rows[want];
        match count.checked_sub(row.demand.count) {
            Some(0) => {}
            Some(more) => row.arrivals.add(self.now, more),
            None => row.arrivals.drop_newest(row.demand.count - count),
        }
        self.set_count(want, count).iter().for_each(|unused| self.put_last(unused));
    }

    /// Returns the offers that were rescinded for it.
    fn set_count(&mut self, want: WantKey, count: u64) -> Vec<Offer> {
        let row = &mut self.wants.rows[want];
        let (framework, old) = (row.framework, std::mem::replace(&mut row.demand.count, count));
        self.wants.tasks = self.wants.tasks + count - old;
        let rescinded = self.rescind_surplus(want);
        self.review_want(want);
        if count < old {
            self.drop_surplus_revocations(want);
        }
        self.note_cluster_change();
        if count == 0 {
            let row = self.wants.rows.remove(want);
            self.timers.cancel(Timer::Avoidance(want));
            row.siting.named().for_each(|site| self.agents.sites.release(site));
            self.frameworks.rows[framework].demands.remove(&row.demand.key);
        } else if count > old {
            self.retry_filters(want);
        }
        rescinded
    }

    /// An offer for more tasks may get past a filter.
    fn retry_filters(&mut self, want: WantKey) {
        if !self.frameworks.rows[self.wants.rows[want].framework].standings.is_empty() {
            self.search_again(want);
        }
    }

    /// No demand, no offers. The newest go, since their accepts are the least likely to be on
    /// their way.
    fn rescind_surplus(&mut self, want: WantKey) -> Vec<Offer> {
        let row = &self.wants.rows[want];
        let mut surplus = row.offered.saturating_sub(row.demand.count);
        let mut doomed = Vec::new();
        for number in self.frameworks.rows[row.framework].offers.iter().rev() {
            if surplus == 0 {
                break;
            }
            if let Some(&slots) = self.offers.rows[number].slots.get(&want) {
                surplus = surplus.saturating_sub(slots);
                doomed.push(*number);
            }
        }
        let reason = "the demand that it was for has fallen";
        doomed.into_iter().map(|number| self.rescind(number, reason)).collect()
    }

    /// Slots for the want have been offered on the agent, or have come back.
    pub(crate) fn count_slots(
        &mut self,
        want: WantKey,
        agent: AgentKey,
        slots: u64,
        offered: bool,
    ) {
        let (row, host) = (&mut self.wants.rows[want], &mut self.agents.rows[agent]);
        if offered {
            (row.offered, host.slots) = (row.offered + slots, host.slots + slots);
        } else {
            (row.offered, host.slots) = (row.offered - slots, host.slots - slots);
        }
        self.count_placed(want, agent, slots, offered);
        self.review_want(want);
        if !offered {
            self.retry_filters(want);
        }
    }
}
