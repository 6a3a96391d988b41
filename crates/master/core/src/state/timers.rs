//! Every deadline of the core, in order. The code that removes an object also cancels its timers.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::Time;
use foldhash::HashMap;

use super::State;
use super::claims::ClaimId;
use crate::table::{AccountKey, AgentKey, DemandId, FrameworkKey, RowKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Timer {
    /// The agent may have been silent too long.
    Silence(AgentKey),
    /// Agents that have been silent too long may be declared lost.
    Losses,
    /// A restored master may have heard from all its agents.
    Reconciliation,
    /// A restored master may stop adopting unknown tasks.
    Adoption,
    /// The framework has stayed away too long.
    Failover(FrameworkKey),
    /// The offer's hold or its lease may be over.
    Offer(u64),
    /// The demand may have waited long enough for an earmark.
    Overdue(DemandId),
    /// The framework's penalty on the agent ends.
    Penalty(AgentKey, FrameworkKey),
    /// One of a member's filters on an agent runs out.
    Filters(AgentKey, AccountKey),
    /// An update may have gone unacknowledged for too long.
    Resend,
    /// The demand may have waited long enough for a revocation.
    RevokeAfter(DemandId),
    /// It is time to look for victims.
    VictimSearch,
    /// The revocation's notice is over, or a stored revocation has not been resumed in time.
    Revocation(AgentKey),
    /// The drain's start or deadline has come.
    Drain(AgentKey),
    /// What the demand avoids may have changed.
    Avoidance(DemandId),
    /// The tenant has the progress floor again.
    Floor(AccountKey),
    /// The demands that gave way to a rival have the progress floor again.
    Contest,
    /// The agent's earmark may have stalled, or may have stopped being stalled.
    Stall(AgentKey),
    /// The claim's `start_by` has come.
    StartBy(ClaimId),
}

impl Timer {
    /// Orders the timers that are due at one moment: by kind, as they are listed, and then by key.
    fn order(self) -> (u8, u64) {
        let pair = |high: usize, low: usize| (high as u64) << 32 | low as u64;
        match self {
            Self::Silence(agent) => (0, pair(0, agent.row())),
            Self::Losses => (1, 0),
            Self::Reconciliation => (2, 0),
            Self::Adoption => (3, 0),
            Self::Failover(framework) => (4, pair(0, framework.row())),
            Self::Offer(number) => (5, number),
            Self::Overdue(demand) => (6, pair(0, demand.row())),
            Self::Penalty(agent, framework) => (7, pair(agent.row(), framework.row())),
            Self::Filters(agent, member) => (8, pair(agent.row(), member.row())),
            Self::Resend => (9, 0),
            Self::RevokeAfter(demand) => (10, pair(0, demand.row())),
            Self::VictimSearch => (11, 0),
            Self::Revocation(agent) => (12, pair(0, agent.row())),
            Self::Drain(agent) => (13, pair(0, agent.row())),
            Self::Avoidance(demand) => (14, pair(0, demand.row())),
            Self::Floor(tenant) => (15, pair(0, tenant.row())),
            Self::Contest => (16, 0),
            Self::Stall(agent) => (17, pair(0, agent.row())),
            Self::StartBy(claim) => (18, claim.0),
        }
    }

    /// Two numbers are much quicker to compare than a time and a timer.
    fn sort_key(self, at: Time) -> SortKey {
        let (kind, key) = self.order();
        (u128::from(at.as_micros()) << 8 | u128::from(kind), key)
    }
}

type SortKey = (u128, u64);

#[derive(Default)]
struct Queue {
    order: BTreeMap<SortKey, (Time, Timer)>,
    due: HashMap<Timer, Time>,
}

/// The agents' timers are many and seldom change, so they have a queue of their own.
#[derive(Default)]
pub(crate) struct Timers([Queue; 2]);

fn queue_of(timer: Timer) -> usize {
    usize::from(matches!(timer, Timer::Silence(_)))
}

impl Timers {
    /// Replaces the timer's deadline, if it had one.
    pub fn set(&mut self, timer: Timer, at: Time) {
        let queue = &mut self.0[queue_of(timer)];
        if let Some(old) = queue.due.insert(timer, at) {
            queue.order.remove(&timer.sort_key(old));
        }
        queue.order.insert(timer.sort_key(at), (at, timer));
    }

    pub fn cancel(&mut self, timer: Timer) {
        let queue = &mut self.0[queue_of(timer)];
        if let Some(at) = queue.due.remove(&timer) {
            queue.order.remove(&timer.sort_key(at));
        }
    }

    pub fn postpone(&mut self, span: Duration, applies: impl Fn(&Timer) -> bool) {
        let all = self.0.iter().flat_map(|queue| queue.order.values());
        for (at, timer) in all.filter(|(_, timer)| applies(timer)).copied().collect::<Vec<_>>() {
            self.set(timer, at + span);
        }
    }

    pub fn is_set(&self, timer: Timer) -> bool {
        self.0[queue_of(timer)].due.contains_key(&timer)
    }

    fn first(&self) -> Option<(Time, Timer)> {
        let firsts = self.0.iter().filter_map(|queue| queue.order.first_key_value());
        firsts.min_by_key(|first| first.0).map(|first| *first.1)
    }
}

impl State {
    pub fn set_timer(&mut self, timer: Timer, at: Time) {
        self.timers.set(timer, at);
    }

    pub fn cancel_timer(&mut self, timer: Timer) {
        self.timers.cancel(timer);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|(at, _)| at)
    }

    pub fn pop_due_timer(&mut self) -> Option<Timer> {
        let (_, timer) = self.timers.first().filter(|&(at, _)| at <= self.now)?;
        self.timers.cancel(timer);
        Some(timer)
    }
}
