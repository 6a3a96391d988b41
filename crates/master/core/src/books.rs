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
    pub used: Quantities,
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

impl Core {
    pub(crate) fn book_promise(
        &mut self,
        kind: Promise,
        agent: AgentKey,
        member: AccountKey,
        taken: &Resources,
    ) {
        self.agents.rows[agent].free -= taken;
        self.totals.free -= taken.amounts();
        self.post_promise(kind, agent, member, |sum| *sum += taken.amounts());
    }

    /// The caller says what has come free, unless this is only a trial.
    pub(crate) fn unbook_promise(
        &mut self,
        kind: Promise,
        agent: AgentKey,
        member: AccountKey,
        given: &Resources,
    ) {
        self.agents.rows[agent].free += given;
        self.totals.free += given.amounts();
        self.post_promise(kind, agent, member, |sum| *sum -= given.amounts());
    }

    fn post_promise(
        &mut self,
        kind: Promise,
        agent: AgentKey,
        member: AccountKey,
        change: impl Fn(&mut Quantities),
    ) {
        match kind {
            Promise::Offer => {
                change(&mut self.agents.rows[agent].offered);
                change(&mut self.totals.offered);
            }
            Promise::Earmark => change(&mut self.totals.earmarked),
        }
        self.accounts.post(member, |account| {
            change(&mut account.held);
            if kind == Promise::Earmark {
                change(&mut account.earmarked);
            }
        });
        self.holdings_changed(member);
        self.agent_changed(agent);
    }

    /// Sets resources aside for a task. It has no member if the master has given it up.
    pub(crate) fn hold(
        &mut self,
        agent: AgentKey,
        task: TaskId,
        member: Option<AccountKey>,
        needs: Resources,
    ) {
        let mut holding = Holding { member, needs, booked: Resources::default() };
        if self.agents.rows[agent].counted {
            self.book_holding(agent, &mut holding);
        }
        self.agents.rows[agent].holdings.insert(task, holding);
        self.agent_changed(agent);
    }

    pub(crate) fn release(&mut self, agent: AgentKey, task: &TaskId) {
        let Some(mut holding) = self.agents.rows[agent].holdings.remove(task) else { return };
        self.unbook_holding(agent, &mut holding);
        if self.agents.rows[agent].overbooked {
            // What has come free belongs first to the tasks that run without it.
            self.for_each_holding(agent, Self::unbook_holding);
            self.agents.rows[agent].overbooked = false;
            self.for_each_holding(agent, Self::book_holding);
        }
        self.agent_grew(agent);
    }

    fn book_holding(&mut self, agent: AgentKey, holding: &mut Holding) {
        let row = &mut self.agents.rows[agent];
        holding.booked = row.free.pick_up_to(&holding.needs);
        row.overbooked |= !holding.needs.fits_within(&holding.booked);
        let amounts = holding.booked.amounts();
        row.free -= &holding.booked;
        row.used += amounts;
        self.totals.free -= amounts;
        self.totals.used += amounts;
        if let Some(member) = holding.member {
            self.accounts.post(member, |account| {
                account.used += amounts;
                account.held += amounts;
            });
            self.holdings_changed(member);
        }
    }

    fn unbook_holding(&mut self, agent: AgentKey, holding: &mut Holding) {
        let booked = std::mem::take(&mut holding.booked);
        let amounts = booked.amounts();
        let row = &mut self.agents.rows[agent];
        row.free += &booked;
        row.used -= amounts;
        self.totals.free += amounts;
        self.totals.used -= amounts;
        if let Some(member) = holding.member {
            self.accounts.post(member, |account| {
                account.used -= amounts;
                account.held -= amounts;
            });
            self.wake_throttled(member);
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
