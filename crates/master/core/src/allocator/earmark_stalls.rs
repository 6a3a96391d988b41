//! An earmark may wait for a task that never ends, and must not idle its agent meanwhile at another
//! tenant's cost. So one that has stalled is held to its tenant's share, until the tasks that were
//! in its way have ended. Then it gathers in full again, and is given longer before it counts as
//! stalled, so that it outlasts tasks of any length in the end.
//!
//! A tenant decides how long its own tasks run, so an earmark that waits for those gets no such time.

use std::time::Duration;

use allot_model::{ResourceName, Resources, TaskId, Time};

use super::earmarks::Earmark;
use super::floor::equal_split;
use crate::Core;
use crate::accounting::Booking;
use crate::agents::Agent;
use crate::demands::DemandEntry;
use crate::table::{AccountKey, AgentKey};
use crate::timers::Timer;

const LEAST_BETWEEN_REVIEWS: Duration = Duration::from_secs(1);

pub(super) struct Stall {
    /// When the earmark last gained something, or began to gather in full.
    pub grew_at: Time,
    /// It has stalled once it has gained nothing for this long.
    timeout: Duration,
    /// Since when it is held to its tenant's share.
    held_at: Option<Time>,
}

impl Stall {
    pub fn new(now: Time, earmark_after: Duration) -> Self {
        Self { grew_at: now, timeout: earmark_after.saturating_mul(2), held_at: None }
    }
}

impl Core {
    /// Runs from when a plain earmark is made until it is dropped.
    pub(crate) fn review_stall(&mut self, agent: AgentKey) {
        let (row, now) = (&self.agents.rows[agent], self.now);
        let Some(earmark) = &row.earmark else { return };
        let demand = &self.demands.rows[earmark.demand];
        let Stall { mut grew_at, mut timeout, mut held_at } = earmark.stall;
        let is_exempt =
            self.revoker.by_agent.contains_key(&agent) || self.is_guaranteed(earmark.demand);
        let was_held = held_at.is_some();
        if let Some(at) = held_at {
            let is_old = |id: &TaskId, _| {
                self.tasks.rows.get(id).is_some_and(|it| it.record.launched_at <= at)
            };
            if is_exempt || !self.is_blocked_by(demand, row, is_old) {
                timeout = timeout.max(now.since(at)).saturating_mul(2);
                (grew_at, held_at) = (now, None);
            }
        }
        if held_at.is_none() && !is_exempt {
            let is_own = |_: &TaskId, member| self.accounts.is_within(member, demand.tenant);
            let has_stalled =
                now.since(grew_at) >= timeout || self.is_blocked_by(demand, row, is_own);
            held_at = (has_stalled && self.keeps_a_rival_waiting(earmark, row)).then_some(now);
        }
        if let Some(earmark) = &mut self.agents.rows[agent].earmark {
            earmark.stall = Stall { grew_at, timeout, held_at };
        }
        let pause = self.settings.earmark_after.max(LEAST_BETWEEN_REVIEWS);
        self.timers.set(Timer::Stall(agent), now + pause);
        if was_held || held_at.is_some() {
            self.release_beyond_share(agent);
            self.gather(agent);
        }
    }

    /// Whether the chosen tasks alone leave too little of the agent for the demand.
    fn is_blocked_by(
        &self,
        demand: &DemandEntry,
        agent: &Agent,
        is_chosen: impl Fn(&TaskId, AccountKey) -> bool,
    ) -> bool {
        let mut taken = Resources::default();
        for (id, allocation) in agent.allocations.iter() {
            if allocation.member.is_some_and(|member| is_chosen(id, member)) {
                taken += &allocation.booked;
            }
        }
        let left = self.capacity_for(demand.member, agent).without(&taken);
        !self.needs(demand, agent).resources.fits_within(&left)
    }

    /// Whether another tenant could start a task on the agent, were it not for the earmark.
    fn keeps_a_rival_waiting(&self, earmark: &Earmark, agent: &Agent) -> bool {
        let tenant = self.demands.rows[earmark.demand].tenant;
        let mut idle = agent.free.clone();
        idle += &earmark.gathered.resources;
        self.allocator.waiting.iter().map(|&it| &self.demands.rows[it]).any(|rival| {
            !self.accounts.is_within(rival.member, tenant)
                && self.needs(rival, agent).resources.fits_within(&idle)
                && self.could_start_on(rival, agent)
                && self.quota(rival.member).blocking(&rival.profile).is_none()
        })
    }

    /// The account's weighted part of a resource, with what the others leave of theirs.
    fn portion(&self, account: AccountKey, name: &ResourceName) -> u64 {
        let row = &self.accounts[account];
        let Some(parent) = row.parent else { return self.totals.total.get(name) };
        let whole = self.portion(parent, name);
        // Ranks are rounded down.
        let split = u128::from(equal_split(&self.accounts[parent], name, whole)) + 1;
        let part = (split * u128::from(row.weight())).saturating_mul(whole.into()) >> 64;
        whole.min(part as u64)
    }

    /// By how much a held earmark's tenant would exceed its share, if it had `more` as well.
    pub(super) fn beyond_share(&self, earmark: &Earmark, more: &Resources) -> Resources {
        if earmark.stall.held_at.is_none() {
            return Resources::default();
        }
        let demand = &self.demands.rows[earmark.demand];
        let excess = demand.profile.map(|name, _| {
            let held = self.accounts[demand.tenant].held.get(name);
            let all = held.saturating_add(more.amounts().get(name));
            all.saturating_sub(self.portion(demand.tenant, name))
        });
        excess.into()
    }

    fn release_beyond_share(&mut self, agent: AgentKey) {
        let Some(earmark) = &self.agents.rows[agent].earmark else { return };
        let (member, gathered) = (earmark.member, earmark.gathered.clone());
        let excess = self.beyond_share(earmark, &Resources::default());
        let kept = gathered.part(gathered.resources.without(&excess));
        if kept.resources == gathered.resources {
            return;
        }
        self.unbook(Booking::Earmark, agent, member, &gathered);
        self.book(Booking::Earmark, agent, member, &kept);
        if let Some(earmark) = &mut self.agents.rows[agent].earmark {
            earmark.gathered = kept;
        }
        self.came_free(agent, member);
    }
}
