//! Every deadline of the core, in order. Whoever removes an object cancels its timers.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use allot_model::{TaskId, Time};

use crate::table::{AccountKey, AgentKey, FrameworkKey, WantKey};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    /// The agent may have been silent too long.
    Silence(AgentKey),
    /// Agents that have been silent too long may be declared lost.
    Losses,
    /// A restored master may have heard from all its agents.
    Stock,
    /// A restored master may have believed latecomers for long enough.
    Adoption,
    /// The framework has stayed away too long.
    Failover(FrameworkKey),
    /// The offer's hold or its lease may be over.
    Offer(u64),
    /// The want may have waited long enough for an earmark.
    Overdue(WantKey),
    /// The framework ceases to be last on the agent.
    Penalty(AgentKey, FrameworkKey),
    /// One of a member's filters on an agent runs out.
    Standing(AgentKey, AccountKey),
    /// An update is still not acknowledged.
    Resend(TaskId),
    /// The want may have a claim on revocation now.
    Claim(WantKey),
    /// It is time to look for victims.
    Look,
    /// The notice is over, or the revocation has taken too long.
    Revocation(AgentKey),
    /// The drain's start or deadline has come.
    Drain(AgentKey),
}

#[derive(Default)]
pub(crate) struct Timers {
    queue: BTreeSet<(Time, Timer)>,
    due: HashMap<Timer, Time>,
}

impl Timers {
    /// Replaces the timer's deadline, if it had one.
    pub fn set(&mut self, timer: Timer, at: Time) {
        if let Some(old) = self.due.insert(timer.clone(), at) {
            self.queue.remove(&(old, timer.clone()));
        }
        self.queue.insert((at, timer));
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(at) = self.due.remove(&timer) {
            self.queue.remove(&(at, timer));
        }
    }

    pub fn postpone(&mut self, span: Duration, applies: impl Fn(&Timer) -> bool) {
        let chosen = self.queue.iter().filter(|(_, timer)| applies(timer));
        for (at, timer) in chosen.cloned().collect::<Vec<_>>() {
            self.set(timer, at + span);
        }
    }

    pub fn is_set(&self, timer: &Timer) -> bool {
        self.due.contains_key(timer)
    }

    pub fn next(&self) -> Option<Time> {
        self.queue.first().map(|&(at, _)| at)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Timer> {
        self.next().filter(|&at| at <= now)?;
        let (_, timer) = self.queue.pop_first()?;
        self.due.remove(&timer);
        Some(timer)
    }
}
