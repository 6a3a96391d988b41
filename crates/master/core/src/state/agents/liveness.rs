//! An agent's life cycle: connected, disconnected, unreachable after `--agent-timeout` of silence,
//! and lost after `--lost-after`. `handlers::registration` describes how an agent comes back.

use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{AgentInfo, Condition, Order};
use allot_model::records::{Record, RecordKey};
use allot_model::scheduler::WAIT_FOR_AGENT_LABEL;
use allot_model::{InstanceId, Outcome, Reason, Refusal, RefusalKind, TaskEvent, TaskId};

use crate::io::{Message, SessionId};
use crate::state::{Peer, State, StateChange, Timer};
use crate::table::AgentKey;

impl State {
    /// Adds the agent or updates its description, and closes any old connection. If the description
    /// has changed, the agent is taken out of the cluster's totals, and the caller must put it back
    /// with `count_agent`. Nothing is stored if nothing has changed.
    pub fn update_agent_info(&mut self, info: AgentInfo) -> AgentKey {
        let info = Arc::new(info);
        let Some(&agent) = self.agents.by_id.get(&info.id) else {
            self.gate.put(Record::Agent(info.clone()));
            return self.agents.add(info, self.now);
        };
        if let Some(old) = self.agents.rows[agent].session {
            let message = format!("agent {} has registered over another connection", info.id);
            // Registrations can arrive out of order, so the agent may in fact be using the
            // connection that is closed here. `Busy` tells it to connect again.
            self.close_session(old, Refusal::new(RefusalKind::Busy, message));
        }
        if self.agents.rows[agent].info != info {
            self.uncount_agent(agent);
            self.clear_location(agent);
            let row = &mut self.agents.rows[agent];
            row.location = self.agents.domains.move_in(agent, &info);
            self.agents.known_total -= row.info.resources.amounts();
            self.agents.known_total += info.resources.amounts();
            row.info = info.clone();
            self.gate.put(Record::Agent(info));
            self.recount_tasks_on(agent);
            if !self.agents.rows[agent].volumes.is_empty() {
                self.review_all_volume_demands();
            }
        }
        agent
    }

    /// Records that the agent is connected on `session`. `instance` identifies the agent's process,
    /// and changes when that restarts.
    pub fn connect_agent(&mut self, agent: AgentKey, session: SessionId, instance: InstanceId) {
        let heartbeat_interval = self.settings.heartbeat_interval();
        let row = &mut self.agents.rows[agent];
        row.session = Some(session);
        row.instance = Some(instance);
        row.last_heard = self.now;
        // Forget the missing tasks and the orphans from the last registration.
        // `handlers::registration` works both out again from the agent's new list of tasks. An
        // *allocation* is one live task's resources on the agent. An orphan, which is a task that
        // the master does not know, has an allocation with no member.
        row.missing.clear();
        row.is_lost = false;
        let must_reregister = std::mem::take(&mut row.must_reregister);
        self.forget_orphans(agent);
        if must_reregister {
            // After the master has started or been paused, all agents register at once. Others may
            // still be queued behind this one, and must not time out because the master is busy.
            self.pause_agent_timeouts(heartbeat_interval);
        }
        self.remove_from_losses(agent);
        self.agents.connected += 1;
        // A master that has just started *awaits* each stored agent, until that agent registers or
        // becomes unreachable.
        self.agents.set_awaited(agent, false);
        self.sessions.insert(session, Peer::Agent(agent));
        self.timers.set(Timer::Silence(agent), self.now + self.settings.agent_timeout);
        let registered = Order::Registered {
            cluster: self.cluster.clone(),
            epoch: self.epoch,
            heartbeat_interval,
        };
        self.gate.send(Message::Agent(session, registered));
    }

    /// Does not move the silence timer, which checks `last_heard` when it fires.
    pub fn heard_from(&mut self, agent: AgentKey) {
        self.agents.rows[agent].last_heard = self.now;
    }

    pub fn mark_missing(&mut self, agent: AgentKey, task: TaskId) {
        self.agents.rows[agent].missing.push(task);
    }

    pub fn take_missing(&mut self, agent: AgentKey) -> Vec<TaskId> {
        std::mem::take(&mut self.agents.rows[agent].missing)
    }

    fn clear_location(&mut self, agent: AgentKey) {
        let location = std::mem::take(&mut self.agents.rows[agent].location);
        self.agents.domains.move_out(agent, &location);
        self.record(StateChange::AgentMoved(agent));
    }

    pub(in crate::state) fn disconnect_agent(&mut self, agent: AgentKey) {
        self.agents.rows[agent].session = None;
        self.agents.connected -= 1;
        // With `trust_connections`, the simulator sends no heartbeats, and a connected agent counts
        // as alive. Its silence therefore begins only now.
        if self.settings.simulation.trust_connections {
            self.agents.rows[agent].last_heard = self.now;
            self.timers.set(Timer::Silence(agent), self.now + self.settings.agent_timeout);
        }
        self.log_agent(agent, "disconnected", "");
        self.withdraw_from_offer(agent, "its agent disconnected");
        self.set_condition(agent, Condition::default());
        self.set_images(agent, Default::default());
        self.review_awaited_volumes();
    }

    pub fn withdraw_from_offer(&mut self, agent: AgentKey, reason: &str) {
        for offer in self.agents.rows[agent].offers.values().copied().collect::<Vec<_>>() {
            self.rescind(offer, reason);
        }
        self.drop_claim_on(agent);
    }

    pub fn set_condition(&mut self, agent: AgentKey, mut condition: Condition) {
        let row = &mut self.agents.rows[agent];
        // Capping it at what the agent has keeps the sum from overflowing.
        condition.measured_overhead =
            condition.measured_overhead.least(row.info.resources.amounts());
        self.agents.measured_overhead -= &row.condition.measured_overhead;
        self.agents.measured_overhead += &condition.measured_overhead;
        let was_aside = row.condition.set_aside.is_some();
        let is_aside = condition.set_aside.is_some();
        let why = condition.set_aside.as_ref().filter(|_| !was_aside).map(|why| format!(": {why}"));
        row.condition = condition;
        why.into_iter().for_each(|why| self.log_agent(agent, "set_aside", &why));
        self.agents.set_aside = self.agents.set_aside + u64::from(is_aside) - u64::from(was_aside);
        if is_aside {
            self.withdraw_from_offer(agent, "its agent is set aside");
        }
        if was_aside && !is_aside { self.agent_freed(agent) } else { self.agent_changed(agent) }
    }

    pub fn check_silence(&mut self, agent: AgentKey) {
        let row = &self.agents.rows[agent];
        // A simulated agent that sends no heartbeats is alive for as long as it is connected.
        if self.settings.simulation.trust_connections && row.session.is_some() {
            return;
        }
        let due = |timeout| (row.last_heard + timeout).max(self.agents.timeouts_paused_until);
        let unreachable_at = due(self.settings.agent_timeout);
        let lost_at = due(self.settings.lost_after);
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

    /// For the next `span`, no agent becomes unreachable or lost.
    pub(in crate::state) fn pause_agent_timeouts(&mut self, span: Duration) {
        self.agents.timeouts_paused_until = self.agents.timeouts_paused_until.max(self.now + span);
    }

    fn mark_unreachable(&mut self, agent: AgentKey) {
        let silence = format!("silent for {:?}", self.settings.agent_timeout);
        if let Some(session) = self.agents.rows[agent].session {
            self.close_session(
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
        let tasks = self.agents.rows[agent].live_tasks().filter(|id| !self.waits_for_agent(id));
        for id in tasks.cloned().collect::<Vec<_>>() {
            self.advance(&id, TaskEvent::Ended(Outcome::Lost), Reason::AgentLost, &message);
        }
        self.log_agent(agent, "lost", "");
        let row = &mut self.agents.rows[agent];
        if row.volumes.is_empty() && row.live_tasks().next().is_none() {
            self.remove_agent(agent);
        } else {
            row.is_lost = true;
            self.abandon_revocation(agent, "its agent is lost");
            self.remove_from_losses(agent);
        }
        // A master that was restored from a backup adopts unknown tasks for a while. That period
        // must end now, or it could later adopt a task that has been reported lost.
        self.end_adoption();
    }

    /// See [`WAIT_FOR_AGENT_LABEL`]. Nothing waits for the task of a framework that is removed.
    fn waits_for_agent(&self, id: &TaskId) -> bool {
        let task = &self.tasks.rows[id];
        task.record.spec.labels.contains_key(WAIT_FOR_AGENT_LABEL)
            && task.framework.is_some_and(|it| !self.frameworks.rows[it].record.removed)
    }

    /// The agent must be out of the cluster's totals (`uncount_agent`), and have no live tasks.
    pub(super) fn remove_agent(&mut self, agent: AgentKey) {
        self.abandon_revocation(agent, "its agent is gone");
        self.timers.cancel(Timer::Silence(agent));
        self.remove_from_losses(agent);
        self.timers.cancel(Timer::Drain(agent));
        self.clear_filters_and_penalties(agent);
        self.forget_orphans(agent);
        let had_volumes = !self.agents.rows[agent].volumes.is_empty();
        self.abandon_volumes(agent);
        self.clear_location(agent);
        let row = self.agents.rows.remove(agent);
        self.agents.note_removal(&row);
        self.agents.by_id.remove(&row.info.id);
        self.agents.known_total -= row.info.resources.amounts();
        self.gate.delete(RecordKey::Agent(row.info.id.clone()));
        if had_volumes || self.is_adopting() {
            self.review_all_volume_demands();
        }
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
