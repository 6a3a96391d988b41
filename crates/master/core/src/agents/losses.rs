//! When the agents that have been silent too long are declared lost: at a bounded rate, and not
//! while most are silent, which says more about the master's network than about them.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::Time;

use super::Agent;
use crate::Core;
use crate::table::AgentKey;
use crate::timers::Timer;

/// So many agents with tasks may be lost at once, and then one in each `PACE`.
const BURST: u32 = 10;
const PACE: Duration = Duration::from_secs(1);
/// Fewer than this may well have died together, even if they were the whole cluster.
const FEWEST_TO_DOUBT: usize = 3;

#[derive(Default)]
pub(crate) struct Losses {
    pub overdue: BTreeSet<AgentKey>,
    pub is_on_hold: bool,
    /// When the losses so far would be over, had each taken `PACE`.
    paid_until: Time,
}

impl Losses {
    pub fn on_hold(&self) -> u64 {
        if self.is_on_hold { self.overdue.len() as u64 } else { 0 }
    }
}

impl Core {
    pub(super) fn queue_loss(&mut self, agent: AgentKey) {
        self.agents.losses.overdue.insert(agent);
        self.review_losses_in(Duration::ZERO);
    }

    /// The agent is back or gone, which may also end a hold.
    pub(super) fn remove_from_losses(&mut self, agent: AgentKey) {
        self.agents.losses.overdue.remove(&agent);
        if self.agents.losses.is_on_hold {
            self.review_losses_in(PACE);
        }
    }

    fn review_losses_in(&mut self, span: Duration) {
        if !self.timers.is_set(Timer::Losses) {
            self.timers.set(Timer::Losses, self.now + span);
        }
    }

    pub(crate) fn declare_losses(&mut self) {
        self.review_hold_on_losses();
        if self.agents.losses.is_on_hold || self.agents.losses.overdue.is_empty() {
            return;
        }
        if self.now < self.agents.grace_until {
            return self.timers.set(Timer::Losses, self.agents.grace_until);
        }
        for agent in self.agents.losses.overdue.clone() {
            if self.agents.rows[agent].live_tasks().next().is_some() {
                let paid_until = self.agents.losses.paid_until.max(self.now) + PACE;
                if paid_until > self.now + BURST * PACE {
                    self.review_losses_in(PACE);
                    continue;
                }
                self.agents.losses.paid_until = paid_until;
            }
            self.forget_agent(agent);
        }
    }

    fn review_hold_on_losses(&mut self) {
        let beat = self.settings.heartbeat_interval();
        let is_late = |row: &Agent| {
            !self.settings.trust_connections && self.now.since(row.last_heard) > 2 * beat
        };
        let (mut silent, mut is_work_at_stake, mut may_yet_speak) = (0, self.is_adopting(), false);
        for (_, row) in
            self.agents.rows.iter().filter(|(_, it)| it.session.is_none() || is_late(it))
        {
            silent += 1;
            is_work_at_stake |= row.live_tasks().next().is_some();
            may_yet_speak |= row.session.is_some();
        }
        let known = self.agents.rows.len();
        let is_on_hold = silent >= FEWEST_TO_DOUBT
            && 2 * silent > known
            && is_work_at_stake
            && !self.agents.losses.overdue.is_empty();
        if is_on_hold && may_yet_speak {
            self.review_losses_in(beat);
        }
        match (std::mem::replace(&mut self.agents.losses.is_on_hold, is_on_hold), is_on_hold) {
            (false, true) => self.log_master(
                "losses_on_hold",
                format!(
                    "{silent} of {known} agents are silent, so the master may be the one that is \
                     cut off, and declares none lost; `allot agent gone` gives up those that are dead"
                ),
            ),
            (true, false) => {
                // The rest may be on their way back.
                self.extend_agent_grace(self.settings.agent_timeout);
                let message = format!(
                    "{silent} of {known} agents are silent, and agents can be declared lost again"
                );
                self.log_master("losses_resumed", message);
            }
            _ => {}
        }
    }
}
