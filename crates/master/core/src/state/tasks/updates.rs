//! Status updates. Each goes from the agent into storage, and from there to the framework. A task's
//! updates are sent one at a time, in order, and each is repeated until it is acknowledged.

use allot_model::agent::Order;
use allot_model::records::Record;
use allot_model::scheduler::Event;
use allot_model::{
    Outcome, Reason, Refusal, RefusalKind, Step, TaskEvent, TaskId, TaskState, TaskStatus, limits,
    transition,
};

use crate::figures::Observation;
use crate::io::Happening;
use crate::state::State;
use crate::table::{AgentKey, FrameworkKey};

/// The most updates queued for one task. Only a flapping agent or health check makes more. Then the
/// oldest pair that has not been sent is dropped.
const QUEUED_UPDATES: usize = 16;

impl State {
    /// Takes an agent's update, and acknowledges it once it is stored.
    pub fn record_update(&mut self, agent: AgentKey, status: TaskStatus) -> Result<(), Refusal> {
        let event = match status.state {
            TaskState::Running => TaskEvent::Started,
            TaskState::Ended(outcome) => TaskEvent::Ended(outcome),
            other => {
                let message =
                    format!("an agent may report a task only as running or ended, not {other}");
                return Err(Refusal::new(RefusalKind::Invalid, message));
            }
        };
        let task = status.task.clone();
        let sequence = status.sequence;
        let row = &mut self.agents.rows[agent];
        row.last_heard = self.now;
        match row.allocations.get(&task).map(|allocation| allocation.member) {
            Some(Some(_)) => self.apply_report(event, status),
            Some(None) if status.state.is_ended() => self.release_allocation(agent, &task),
            // Late, repeated, or about a task that is not this agent's to report.
            Some(None) | None => {}
        }
        self.order_when_durable(agent, Order::Acknowledge { task, sequence });
        Ok(())
    }

    fn apply_report(&mut self, event: TaskEvent, mut status: TaskStatus) {
        let id = status.task.clone();
        let task = self.tasks.get_mut(&id);
        status.data.take_if(|data| data.len() > limits::STATUS_DATA_BYTES);
        let is_relayed = status.data.is_some() && event == TaskEvent::Started;
        if is_relayed {
            if status.sequence <= task.progress.relayed {
                return;
            }
            task.progress.relayed = status.sequence;
        }
        let is_first_start = event == TaskEvent::Started && task.progress.started_at.is_none();
        if is_first_start {
            task.progress.started_at = Some(status.time);
            let took = self.now.since(task.record.launched_at);
            self.gate.observe(Observation::Started { took });
        }
        if let Some(reason) =
            task.progress.kill.filter(|it| it.is_revocation() && status.state.is_ended())
        {
            let why = Some(&task.progress.latest).filter(|it| it.reason == Some(reason));
            let usual = if reason == Reason::Drained { "its agent was drained" } else { "revoked" };
            status = status.because(reason, why.map_or(usual, |it| &it.message));
            status.state = TaskState::Ended(Outcome::Revoked);
        } else if event == TaskEvent::Ended(Outcome::Killed) {
            // The agent does not know who asked.
            status.reason = task.progress.kill.or(status.reason);
        }
        let makes_volumes = is_first_start && !task.record.spec.mounts.is_empty();
        let is_new_health = task.state() == status.state
            && task.progress.latest.healthy != status.healthy
            && status.healthy.is_some();
        let step = transition(task.state(), event);
        if makes_volumes {
            self.mark_volumes_made(&id);
        }
        match step {
            Step::MoveTo(_) => self.set_status(status),
            Step::Stay if is_relayed => self.relay(status),
            Step::Stay if is_new_health => self.set_status(status),
            Step::Stay if is_first_start => self.store_progress(&id),
            Step::Stay => {}
        }
    }

    /// Applies an event that the master itself has concluded. Returns whether the task's state
    /// changed.
    pub fn advance(
        &mut self,
        id: &TaskId,
        event: TaskEvent,
        reason: Reason,
        message: &str,
    ) -> bool {
        let Step::MoveTo(state) = transition(self.tasks.rows[id].state(), event) else {
            return false;
        };
        let mut status = TaskStatus::new(id.clone(), 0, state, self.now).because(reason, message);
        status.healthy = self.tasks.rows[id].progress.latest.healthy.filter(|_| !state.is_ended());
        self.set_status(status);
        true
    }

    /// Numbers an update and queues it for the framework. Returns whether it is the next to go.
    fn queue_update(&mut self, status: &mut TaskStatus) -> bool {
        let id = &status.task;
        let floor = self.restore.map_or(0, |_| self.sequence_floor(&self.tasks.rows[id].record));
        let task = self.tasks.get_mut(id);
        let framework = task.framework.expect("a task in history does not move");
        status.sequence = task.progress.latest.sequence.max(floor) + 1;
        let queue = &mut task.progress.unacknowledged;
        if !self.frameworks.rows[framework].record.removed {
            if task.progress.relayed == 0 && queue.len() >= QUEUED_UPDATES {
                queue.drain(1..3);
            }
            queue.reserve_exact(1);
            queue.push_back(status.clone());
            // Keep the first, which has been sent, and the last, which is the current state.
            while queue.len() > 2 && TaskStatus::are_too_many(queue.iter()) {
                queue.remove(1);
            }
        }
        // The data is only for the framework, so only the queued copy keeps it.
        status.data = None;
        queue.len() == 1
    }

    /// Passes on what a custom executor says of a task whose state stays as it is.
    fn relay(&mut self, mut status: TaskStatus) {
        let id = status.task.clone();
        status.state = self.tasks.rows[&id].state();
        let is_next = self.queue_update(&mut status);
        let latest = &mut self.tasks.get_mut(&id).progress.latest;
        latest.sequence = status.sequence;
        // In any other state, the message says why the task is being killed.
        if latest.state == TaskState::Running {
            latest.message = status.message;
        }
        self.store_progress(&id);
        self.tasks.get_mut(&id).durable_at = self.gate.written();
        if is_next {
            self.send_update(&id);
        }
    }

    fn set_status(&mut self, mut status: TaskStatus) {
        let id = status.task.clone();
        let is_next = self.queue_update(&mut status);
        let is_revoked = status.state == TaskState::Ended(Outcome::Revoked);
        let lost_since = if is_revoked { self.at_risk_since(&id) } else { None };
        let task = self.tasks.get_mut(&id);
        let framework = task.framework.expect("a task in history does not move");
        let freed_on = task.agent.take_if(|_| status.state.is_ended());
        self.event_log.add_update(self.now, &task.record, &status);
        if let TaskState::Ended(outcome) = status.state {
            self.gate.observe(Observation::Ended {
                outcome,
                reason: status.reason,
                lost: self.now.since(lost_since.unwrap_or(self.now)),
                amounts: task.record.resources.amounts().clone(),
            });
        }
        task.progress.latest = status;
        if self.settings.has_archive {
            let is_lost_work = lost_since.is_some();
            self.gate.report(Happening::Updated { task: (&*task).into(), is_lost_work });
        }
        self.gate.put(Record::Progress(Box::new(task.progress.clone())));
        task.durable_at = self.gate.written();
        let is_fully_acknowledged = task.is_fully_acknowledged();
        if let Some(agent) = freed_on {
            let key = task.record.demand.clone();
            self.release_allocation(agent, &id);
            self.review_executor(&id, framework, agent);
            self.count_task(framework, key.as_ref(), agent, false);
            self.count_live_task(framework, false);
            self.note_end(framework, agent, &id);
            self.restart_failover_timeout(framework);
        }
        if is_next {
            self.send_update(&id);
        }
        if is_fully_acknowledged {
            self.retire_if_acknowledged(&id);
        }
        self.forget_framework_if_done(framework);
    }

    pub(super) fn store_progress(&mut self, id: &TaskId) {
        self.gate.put(Record::Progress(Box::new(self.tasks.rows[id].progress.clone())));
    }

    /// Sends the task's oldest unacknowledged update, if it has one and its framework is there.
    pub(in crate::state) fn send_update(&mut self, id: &TaskId) {
        let task = &self.tasks.rows[id];
        if let (Some(framework), Some(status)) =
            (task.framework, task.progress.unacknowledged.front())
            && self.frameworks.rows[framework].is_subscribed
        {
            let durable_at = task.durable_at;
            self.tell_after(durable_at, framework, Event::Update(status.clone()));
            if !self.gate.is_durable(durable_at) {
                // This update waits for everything written so far, and the next must not overtake
                // it.
                self.tasks.get_mut(id).durable_at = self.gate.written();
            }
            self.plan_resend(id);
        }
    }

    pub fn acknowledge(&mut self, framework: FrameworkKey, id: &TaskId, sequence: u64) {
        let Some(task) = self.tasks.rows.get_mut(id) else { return };
        let queue = &mut task.progress.unacknowledged;
        if task.framework == Some(framework)
            && queue.front().is_some_and(|s| s.sequence == sequence)
        {
            queue.pop_front();
            queue.shrink_to_fit();
            self.after_acknowledgement(id);
        }
    }

    /// Drops the updates of a task whose framework has been removed.
    pub(in crate::state) fn discard_updates(&mut self, id: &TaskId) {
        if !std::mem::take(&mut self.tasks.get_mut(id).progress.unacknowledged).is_empty() {
            self.after_acknowledgement(id);
        }
    }

    fn after_acknowledgement(&mut self, id: &TaskId) {
        self.cancel_resend(id);
        self.store_progress(id);
        self.send_update(id);
        self.retire_if_acknowledged(id);
    }

    /// Records that a task runs, when the report of its start was lost with a restored master's
    /// records.
    pub fn assume_started(&mut self, id: &TaskId) {
        let task = self.tasks.get_mut(id);
        task.progress.started_at = Some(task.record.launched_at);
        let message = "the restored master has found it running";
        if !self.advance(id, TaskEvent::Started, Reason::MasterRestored, message) {
            self.store_progress(id);
        }
    }
}
