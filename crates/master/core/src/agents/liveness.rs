//! What silence means: disconnected at once, unreachable after a while, and at last lost.

use std::time::Duration;

use allot_model::agent::{Condition, Order};
use allot_model::records::RecordKey;
use allot_model::{Outcome, Reason, Refusal, RefusalKind, TaskEvent};

use crate::table::AgentKey;
use crate::timers::Timer;
use crate::{Core, Message, SessionId};

impl Core {
    /// The timer is left alone, and looks at `last_heard` when it fires.
    pub(crate) fn answer_heartbeat(&mut self, agent: AgentKey, session: SessionId) {
        self.agents.rows[agent].last_heard = self.now;
        self.gate.send(Message::Agent(session, Order::Heartbeat));
    }

    pub(crate) fn disconnect_agent(&mut self, agent: AgentKey) {
        self.agents.rows[agent].session = None;
        self.agents.connected -= 1;
        if self.settings.trust_connections {
            self.agents.rows[agent].last_heard = self.now;
            self.timers.set(Timer::Silence(agent), self.now + self.settings.agent_timeout);
        }
        self.log_agent(agent, "disconnected", "");
        self.withdraw_from_offer(agent, "its agent disconnected");
        self.set_condition(agent, Condition::default());
    }

    pub(crate) fn withdraw_from_offer(&mut self, agent: AgentKey, reason: &str) {
        for offer in self.agents.rows[agent].offers.values().copied().collect::<Vec<_>>() {
            self.rescind(offer, reason);
        }
        self.drop_earmark(agent);
    }

    pub(crate) fn set_condition(&mut self, agent: AgentKey, mut condition: Condition) {
        let row = &mut self.agents.rows[agent];
        // Held to what the agent has, the sum cannot overflow.
        condition.measured_overhead =
            condition.measured_overhead.least(row.info.resources.amounts());
        self.agents.measured_overhead -= &row.condition.measured_overhead;
        self.agents.measured_overhead += &condition.measured_overhead;
        let (was_aside, is_aside) =
            (row.condition.set_aside.is_some(), condition.set_aside.is_some());
        let why = condition.set_aside.as_ref().filter(|_| !was_aside).map(|why| format!(": {why}"));
        row.condition = condition;
        why.into_iter().for_each(|why| self.log_agent(agent, "set_aside", &why));
        self.agents.set_aside = self.agents.set_aside + u64::from(is_aside) - u64::from(was_aside);
        if is_aside {
            self.withdraw_from_offer(agent, "its agent is set aside");
        }
        if was_aside && !is_aside { self.agent_freed(agent) } else { self.agent_changed(agent) }
    }

    pub(crate) fn check_silence(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        if self.settings.trust_connections && row.session.is_some() {
            return;
        }
        let due = |timeout| (row.last_heard + timeout).max(self.agents.grace_until);
        let (unreachable_at, lost_at) =
            (due(self.settings.agent_timeout), due(self.settings.lost_after));
        if row.counted && self.now < unreachable_at {
            self.timers.set(Timer::Silence(agent), unreachable_at);
        } else if row.counted {
            self.mark_unreachable(agent);
            self.timers.set(Timer::Silence(agent), lost_at);
        } else if self.now < lost_at {
            self.timers.set(Timer::Silence(agent), lost_at);
        } else {
            self.queue_loss(agent);
        }
    }

    pub(crate) fn extend_agent_grace(&mut self, span: Duration) {
        self.agents.grace_until = self.agents.grace_until.max(self.now + span);
    }

    fn mark_unreachable(&mut self, agent: AgentKey) {
        let silence = format!("silent for {:?}", self.settings.agent_timeout);
        if let Some(session) = self.agents.rows[agent].session {
            self.close(
                session,
                Refusal::new(RefusalKind::Busy, format!("the agent was {silence}")),
            );
        }
        self.log_agent(agent, "unreachable", "");
        self.agents.set_awaited(agent, false);
        self.uncount_agent(agent);
        let message = format!("agent {} has been {silence}", self.agents.rows[agent].info.hostname);
        self.advance_all_on(agent, TaskEvent::AgentSilent, Reason::AgentUnreachable, &message);
    }

    pub(super) fn forget_agent(&mut self, agent: AgentKey) {
        let hostname = &self.agents.rows[agent].info.hostname;
        let message = format!("agent {hostname} was silent for {:?}", self.settings.lost_after);
        self.advance_all_on(agent, TaskEvent::Ended(Outcome::Lost), Reason::AgentLost, &message);
        self.log_agent(agent, "lost", "");
        self.remove_agent(agent);
        self.end_adoption();
    }

    /// The agent is not counted, and has no tasks.
    pub(super) fn remove_agent(&mut self, agent: AgentKey) {
        self.abandon_revocation(agent, "its agent is gone");
        self.timers.cancel(Timer::Silence(agent));
        self.remove_from_losses(agent);
        self.timers.cancel(Timer::Drain(agent));
        self.clear_filters_and_penalties(agent);
        self.clear_location(agent);
        let row = self.agents.rows.remove(agent);
        self.agents.note_removal(&row);
        self.agents.by_id.remove(&row.info.id);
        self.agents.known_total -= row.info.resources.amounts();
        self.gate.delete(RecordKey::Agent(row.info.id.clone()));
    }

    pub(super) fn advance_all_on(
        &mut self,
        agent: AgentKey,
        event: TaskEvent,
        reason: Reason,
        message: &str,
    ) {
        for id in self.agents.rows[agent].live_tasks().cloned().collect::<Vec<_>>() {
            self.advance(&id, event, reason, message);
        }
    }
}
