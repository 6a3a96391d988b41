//! Moves resources between free, offered, earmarked and used, keeping the agent, the accounts and the
//! cluster's totals in step. No other module changes any of those sums.

use allot_model::{Quantities, Resources, TaskId};

use crate::Core;
use crate::agents::Allocation;
use crate::table::{AccountKey, AgentKey};

/// Sums over the agents that are counted, which is all but the unreachable.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    pub total: Quantities,
    /// With the overhead.
    pub used: Quantities,
    pub overhead: Quantities,
    pub overcommitted: Quantities,
    pub offered: Quantities,
    pub earmarked: Quantities,
    pub free: Quantities,
    /// What is free, connected and not reserved: all that can go to meet a guarantee.
    pub spare: Quantities,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Booking {
    Offer,
    Earmark,
}

/// Resources of one agent that somebody is given.
#[derive(Clone, Default)]
pub(crate) struct Slice {
    pub resources: Resources,
    /// The part that is executor overhead and counts toward no quota.
    pub uncharged: Quantities,
}

impl From<Resources> for Slice {
    fn from(resources: Resources) -> Self {
        Self { resources, uncharged: Quantities::default() }
    }
}

impl Slice {
    /// Some of these resources. The overhead is the first part to be met.
    pub fn part(&self, resources: Resources) -> Self {
        Self { uncharged: self.uncharged.least(resources.amounts()), resources }
    }
}

/// Most parts are empty, and then the sum need not even be fetched.
#[inline(always)]
fn post(sum: &mut Quantities, part: &Quantities, added: bool) {
    match (part.is_empty(), added) {
        (true, _) => {}
        (false, true) => *sum += part,
        (false, false) => *sum -= part,
    }
}

impl Core {
    pub(crate) fn book(
        &mut self,
        kind: Booking,
        agent: AgentKey,
        member: AccountKey,
        taken: &Slice,
    ) {
        self.agents.rows[agent].free -= &taken.resources;
        self.totals.free -= taken.resources.amounts();
        self.post_booking(kind, agent, member, taken, true);
    }

    /// The caller says what has come free, unless this is only a trial.
    pub(crate) fn unbook(
        &mut self,
        kind: Booking,
        agent: AgentKey,
        member: AccountKey,
        given: &Slice,
    ) {
        self.agents.rows[agent].free += &given.resources;
        self.totals.free += given.resources.amounts();
        self.post_booking(kind, agent, member, given, false);
    }

    fn post_booking(
        &mut self,
        kind: Booking,
        agent: AgentKey,
        member: AccountKey,
        slice: &Slice,
        added: bool,
    ) {
        let post = |sum: &mut Quantities, part: &Quantities| post(sum, part, added);
        let change = |sum: &mut Quantities| post(sum, slice.resources.amounts());
        match kind {
            Booking::Offer => {
                change(&mut self.agents.rows[agent].offered);
                change(&mut self.totals.offered);
            }
            Booking::Earmark => change(&mut self.totals.earmarked),
        }
        self.accounts.post_booking(member, |account| {
            change(&mut account.held);
            post(&mut account.uncharged, &slice.uncharged);
            if kind == Booking::Earmark {
                change(&mut account.earmarked);
            }
        });
        self.account_changed(member);
        self.agent_changed(agent);
    }

    /// Sets resources aside for a task.
    pub(crate) fn add_allocation(
        &mut self,
        agent: AgentKey,
        task: TaskId,
        mut allocation: Allocation,
    ) {
        if self.agents.rows[agent].counted {
            self.book_allocation(agent, &mut allocation);
        }
        self.agents.rows[agent].allocations.insert(task, Box::new(allocation));
        self.agent_changed(agent);
    }

    pub(crate) fn release(&mut self, agent: AgentKey, task: &TaskId) {
        let Some(mut allocation) = self.agents.rows[agent].allocations.remove(task) else { return };
        if self.agents.rows[agent].counted {
            self.unbook_allocation(agent, &mut allocation);
        }
        if self.agents.rows[agent].overbooked {
            // What has come free belongs first to the tasks that run without it.
            self.for_each_allocation(agent, Self::unbook_allocation);
            self.agents.rows[agent].overbooked = false;
            self.for_each_allocation(agent, Self::book_allocation);
        }
        self.agent_freed(agent);
    }

    /// The task is being killed.
    pub(crate) fn mark_terminating(&mut self, agent: AgentKey, task: &TaskId) {
        if self.tasks.rows[task].is_terminating(&self.settings)
            && let Some(allocation) = self.agents.rows[agent].allocations.get_mut(task)
            && let Some(member) = allocation.member.filter(|_| !allocation.terminating)
        {
            allocation.terminating = true;
            self.accounts
                .post(member, |account| account.terminating += allocation.booked.amounts());
        }
    }

    fn book_allocation(&mut self, agent: AgentKey, allocation: &mut Allocation) {
        let row = &mut self.agents.rows[agent];
        allocation.booked = row.free.pick_up_to(&allocation.needs);
        row.overbooked |= !allocation.needs.fits_within(&allocation.booked);
        row.free -= &allocation.booked;
        self.totals.free -= allocation.booked.amounts();
        self.post_allocation(agent, allocation, true);
        allocation
            .member
            .into_iter()
            .for_each(|it| self.accounts.count_task(it, agent, allocation, true));
    }

    fn unbook_allocation(&mut self, agent: AgentKey, allocation: &mut Allocation) {
        self.agents.rows[agent].free += &allocation.booked;
        self.totals.free += allocation.booked.amounts();
        self.post_allocation(agent, allocation, false);
        allocation.booked = Resources::default();
        if let Some(member) = allocation.member {
            self.accounts.count_task(member, agent, allocation, false);
            self.quota_freed(member);
        }
    }

    fn post_allocation(&mut self, agent: AgentKey, allocation: &Allocation, added: bool) {
        let post = |sum: &mut Quantities, part: &Quantities| post(sum, part, added);
        let (amounts, overhead, uncharged) =
            (allocation.booked.amounts(), allocation.booked_overhead(), allocation.uncharged());
        let row = &mut self.agents.rows[agent];
        post(&mut row.used, amounts);
        post(&mut row.overhead, &overhead);
        post(&mut row.overcommitted, &allocation.overcommitted);
        post(&mut self.totals.overcommitted, &allocation.overcommitted);
        post(&mut self.totals.used, amounts);
        post(&mut self.totals.overhead, &overhead);
        if let Some(member) = allocation.member {
            self.accounts.post(member, |account| {
                post(&mut account.used, amounts);
                post(&mut account.held, amounts);
                if allocation.terminating {
                    post(&mut account.terminating, amounts);
                }
                post(&mut account.overhead, &overhead);
                post(&mut account.uncharged, &uncharged);
                post(&mut account.uncharged_in_use, &uncharged);
            });
            self.account_changed(member);
        }
    }

    fn for_each_allocation(
        &mut self,
        agent: AgentKey,
        act: fn(&mut Self, AgentKey, &mut Allocation),
    ) {
        let mut allocations = std::mem::take(&mut self.agents.rows[agent].allocations);
        allocations.values_mut().for_each(|allocation| act(self, agent, allocation));
        self.agents.rows[agent].allocations = allocations;
    }

    /// Adds an agent's resources to the cluster's, and charges its tasks.
    pub(crate) fn count_agent(&mut self, agent: AgentKey) {
        let row = &mut self.agents.rows[agent];
        row.counted = true;
        row.free = row.info.resources.clone();
        self.totals.total += row.free.amounts();
        self.totals.free += row.free.amounts();
        self.for_each_allocation(agent, Self::book_allocation);
        self.apply_reservations(agent);
        self.agent_freed(agent);
    }

    /// The reverse, for an agent that has no connection and so no offers or earmark.
    pub(crate) fn uncount_agent(&mut self, agent: AgentKey) {
        if !self.agents.rows[agent].counted {
            return;
        }
        self.lift_reservations(agent);
        self.for_each_allocation(agent, Self::unbook_allocation);
        let row = &mut self.agents.rows[agent];
        row.counted = false;
        row.overbooked = false;
        let all = std::mem::take(&mut row.free);
        self.totals.total -= all.amounts();
        self.totals.free -= all.amounts();
        self.agent_changed(agent);
    }
}
