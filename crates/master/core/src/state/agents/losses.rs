//! Decides when agents that have been silent too long are declared lost.
//!
//! Agents with tasks are lost at a limited rate. While most agents are silent none is lost, because
//! the likelier cause is that the master itself is cut off.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::Time;

use super::Agent;
use crate::state::{State, Timer};
use crate::table::AgentKey;

/// This many agents with tasks may be lost at once. After that, one is lost in each `PACE`.
const BURST: u32 = 10;

const PACE: Duration = Duration::from_secs(1);

/// Losses are put on hold only if at least this many agents are silent. Fewer may really be dead.
const FEWEST_TO_DOUBT: usize = 3;

#[derive(Default)]
pub(crate) struct Losses {
    pub overdue: BTreeSet<AgentKey>,
    pub is_on_hold: bool,
    /// When the token bucket for losses is full again.
    paid_until: Time,
}

impl Losses {
    pub fn on_hold(&self) -> u64 {
        if self.is_on_hold { self.overdue.len() as u64 } else { 0 }
    }
}

impl State {
    pub(super) fn queue_loss(&mut self, agent: AgentKey) {
        self.agents.losses.overdue.insert(agent);
        self.review_losses_in(Duration::ZERO);
    }

    /// The agent is back or gone, so a hold on losses may end too.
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

    pub fn declare_losses(&mut self) {
        self.review_hold_on_losses();
        if self.agents.losses.is_on_hold || self.agents.losses.overdue.is_empty() {
            return;
        }
        if self.now < self.agents.timeouts_paused_until {
            return self.timers.set(Timer::Losses, self.agents.timeouts_paused_until);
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
            !self.settings.simulation.trust_connections && self.now.since(row.last_heard) > 2 * beat
        };
        let mut silent = 0;
        let mut has_tasks_at_risk = self.is_adopting();
        let mut may_yet_speak = false;
        let rows = || self.agents.rows.iter().map(|(_, it)| it).filter(|it| !it.is_lost);
        for row in rows().filter(|it| it.session.is_none() || is_late(it)) {
            silent += 1;
            has_tasks_at_risk |= row.live_tasks().next().is_some();
            may_yet_speak |= row.session.is_some();
        }
        let known = rows().count();
        let is_on_hold = silent >= FEWEST_TO_DOUBT
            && 2 * silent > known
            && has_tasks_at_risk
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
                // Give the other agents time to come back.
                self.pause_agent_timeouts(self.settings.agent_timeout);
                let message = format!(
                    "{silent} of {known} agents are silent, and agents can be declared lost again"
                );
                self.log_master("losses_resumed", message);
            }
            _ => {}
        }
    }
}
