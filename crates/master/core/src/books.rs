//! Moves resources between free, offered, earmarked and used, keeping the agent, the accounts and the
//! cluster's totals in step. No other module changes any of those sums.

use allot_model::{Quantities, Resources, TaskId};

use crate::Core;
use crate::agents::Holding;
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
pub(crate) enum Promise {
    Offer,
    Earmark,
}

/// Resources of one agent that somebody is given.
#[derive(Clone, Default)]
pub(crate) struct Piece {
    pub resources: Resources,
    /// The part that is executor overhead and counts toward no quota.
    pub waived: Quantities,
}

impl From<Resources> for Piece {
    fn from(resources: Resources) -> Self {
        Self { resources, waived: Quantities::default() }
    }
}

impl Piece {
    /// Some of these resources. The overhead is the first part to be met.
    pub fn part(&self, resources: Resources) -> Self {
        Self { waived: self.waived.least(resources.amounts()), resources }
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
    pub(crate) fn book_promise(
        &mut self,
        kind: Promise,
        agent: AgentKey,
        member: AccountKey,
        taken: &Piece,
    ) {
        self.agents.rows[agent].free -= &taken.resources;
        self.totals.free -= taken.resources.amounts();
        self.post_promise(kind, agent, member, taken, true);
    }

    /// The caller says what has come free, unless this is only a trial.
    pub(crate) fn unbook_promise(
        &mut self,
        kind: Promise,
        agent: AgentKey,
        member: AccountKey,
        given: &Piece,
    ) {
        self.agents.rows[agent].free += &given.resources;
        self.totals.free += given.resources.amounts();
        self.post_promise(kind, agent, member, given, false);
    }

    fn post_promise(
        &mut self,
        kind: Promise,
        agent: AgentKey,
        member: AccountKey,
        piece: &Piece,
        added: bool,
    ) {
        let post = |sum: &mut Quantities, part: &Quantities| post(sum, part, added);
        let change = |sum: &mut Quantities| post(sum, piece.resources.amounts());
        match kind {
            Promise::Offer => {
                change(&mut self.agents.rows[agent].offered);
                change(&mut self.totals.offered);
            }
            Promise::Earmark => change(&mut self.totals.earmarked),
        }
        self.accounts.post_promise(member, |account| {
            change(&mut account.held);
            post(&mut account.waived, &piece.waived);
            if kind == Promise::Earmark {
                change(&mut account.earmarked);
            }
        });
        self.holdings_changed(member);
        self.agent_changed(agent);
    }

    /// Sets resources aside for a task.
    pub(crate) fn hold(&mut self, agent: AgentKey, task: TaskId, mut holding: Holding) {
        if self.agents.rows[agent].counted {
            self.book_holding(agent, &mut holding);
        }
        self.agents.rows[agent].holdings.insert(task, Box::new(holding));
        self.agent_changed(agent);
    }

    pub(crate) fn release(&mut self, agent: AgentKey, task: &TaskId) {
        let Some(mut holding) = self.agents.rows[agent].holdings.remove(task) else { return };
        if self.agents.rows[agent].counted {
            self.unbook_holding(agent, &mut holding);
        }
        if self.agents.rows[agent].overbooked {
            // What has come free belongs first to the tasks that run without it.
            self.for_each_holding(agent, Self::unbook_holding);
            self.agents.rows[agent].overbooked = false;
            self.for_each_holding(agent, Self::book_holding);
        }
        self.agent_grew(agent);
    }

    /// The task is being killed.
    pub(crate) fn mark_leaving(&mut self, agent: AgentKey, task: &TaskId) {
        if self.tasks.rows[task].is_leaving(&self.settings)
            && let Some(holding) = self.agents.rows[agent].holdings.get_mut(task)
            && let Some(member) = holding.member.filter(|_| !holding.leaving)
        {
            holding.leaving = true;
            self.accounts.post(member, |account| account.leaving += holding.booked.amounts());
        }
    }

    fn book_holding(&mut self, agent: AgentKey, holding: &mut Holding) {
        let row = &mut self.agents.rows[agent];
        holding.booked = row.free.pick_up_to(&holding.needs);
        row.overbooked |= !holding.needs.fits_within(&holding.booked);
        row.free -= &holding.booked;
        self.totals.free -= holding.booked.amounts();
        self.post_holding(agent, holding, true);
        holding
            .member
            .into_iter()
            .for_each(|it| self.accounts.count_task(it, agent, holding, true));
    }

    fn unbook_holding(&mut self, agent: AgentKey, holding: &mut Holding) {
        self.agents.rows[agent].free += &holding.booked;
        self.totals.free += holding.booked.amounts();
        self.post_holding(agent, holding, false);
        holding.booked = Resources::default();
        if let Some(member) = holding.member {
            self.accounts.count_task(member, agent, holding, false);
            self.wake_throttled(member);
        }
    }

    fn post_holding(&mut self, agent: AgentKey, holding: &Holding, added: bool) {
        let post = |sum: &mut Quantities, part: &Quantities| post(sum, part, added);
        let (amounts, overhead, waived) =
            (holding.booked.amounts(), holding.booked_overhead(), holding.waived());
        let row = &mut self.agents.rows[agent];
        post(&mut row.used, amounts);
        post(&mut row.overhead, &overhead);
        post(&mut row.overcommitted, &holding.overcommitted);
        post(&mut self.totals.overcommitted, &holding.overcommitted);
        post(&mut self.totals.used, amounts);
        post(&mut self.totals.overhead, &overhead);
        if let Some(member) = holding.member {
            self.accounts.post(member, |account| {
                post(&mut account.used, amounts);
                post(&mut account.held, amounts);
                if holding.leaving {
                    post(&mut account.leaving, amounts);
                }
                post(&mut account.overhead, &overhead);
                post(&mut account.waived, &waived);
                post(&mut account.waived_in_use, &waived);
            });
            self.holdings_changed(member);
        }
    }

    fn for_each_holding(&mut self, agent: AgentKey, act: fn(&mut Self, AgentKey, &mut Holding)) {
        let mut holdings = std::mem::take(&mut self.agents.rows[agent].holdings);
        holdings.values_mut().for_each(|holding| act(self, agent, holding));
        self.agents.rows[agent].holdings = holdings;
    }

    /// Adds an agent's resources to the cluster's, and charges its tasks.
    pub(crate) fn count_agent(&mut self, agent: AgentKey) {
        let row = &mut self.agents.rows[agent];
        row.counted = true;
        row.free = row.info.resources.clone();
        self.totals.total += row.free.amounts();
        self.totals.free += row.free.amounts();
        self.for_each_holding(agent, Self::book_holding);
        self.apply_reservations(agent);
        self.agent_grew(agent);
    }

    /// The reverse, for an agent that has no connection and so no offers or earmark.
    pub(crate) fn uncount_agent(&mut self, agent: AgentKey) {
        if !self.agents.rows[agent].counted {
            return;
        }
        self.lift_reservations(agent);
        self.for_each_holding(agent, Self::unbook_holding);
        let row = &mut self.agents.rows[agent];
        row.counted = false;
        row.overbooked = false;
        let all = std::mem::take(&mut row.free);
        self.totals.total -= all.amounts();
        self.totals.free -= all.amounts();
        self.agent_changed(agent);
    }
}
