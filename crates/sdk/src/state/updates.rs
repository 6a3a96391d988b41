//! Status updates and reconciliation.
//!
//! Each update is delivered to the program once, and acknowledged only after the program has
//! handled it. After a reconnection, the SDK asks the master about every launched task.

use std::cmp::Reverse;

use allot_model::scheduler::{Answer, Call, Finding, TaskRef};
use allot_model::{Outcome, Reason, RevocationId, TaskId, TaskState, TaskStatus, limits};

use super::tasks::{Origin, Stage, TrackedTask, local_end, next_attempt_id, split_attempt};
use super::{PendingEvent, State};
use crate::Event;
use crate::batch::{Decision, EndCause, RetryPolicy};

impl TrackedTask {
    /// Sets a submitted task up for its next attempt, if the retry policy gives it one.
    fn prepare_rerun(&mut self, cause: EndCause) -> bool {
        let Origin::Submitted { task, .. } = &self.origin else { return false };
        let decision = RetryPolicy::submitted(task.common.requeue).decide(self.attempts, cause);
        let Some(attempts) = decision.next_attempt().filter(|_| !self.kill_requested) else {
            return false;
        };
        let Some(next_id) = next_attempt_id(&self.attempt) else { return false };
        let avoid = self.agents_to_avoid(Outcome::Dropped);
        if let (Decision::Retry(_), Origin::Submitted { task, .. }) = (decision, &mut self.origin) {
            task.avoid = avoid;
        }
        self.attempts = attempts;
        self.attempt = next_id;
        self.last_status = None;
        self.delivered = (None, None);
        true
    }
}

impl State {
    pub(super) fn update(&mut self, status: TaskStatus) {
        if let Some(inherited) = &mut self.inherited {
            if inherited.get(&status.task).is_none_or(|known| known.sequence < status.sequence) {
                inherited.insert(status.task.clone(), status);
            }
            return;
        }
        let update = (status.task.clone(), status.sequence);
        if self.apply_status(status) {
            self.unacknowledged.insert(update);
        } else if !self.unacknowledged.contains(&update) {
            // Either the earlier acknowledgement was lost, or the SDK has handled the update
            // itself.
            self.acknowledge(update);
        }
    }

    /// Queues a status for the program, unless it is a repeat or the task is run again. Returns
    /// whether it was queued.
    ///
    /// Every task of the framework was either inherited or launched by this instance. So a task
    /// that is not in the table has ended and been handled, and no list of ended tasks is needed.
    fn apply_status(&mut self, status: TaskStatus) -> bool {
        let (id, _) = split_attempt(&status.task);
        let Some(tracked) = self.tasks.get_mut(&id) else { return false };
        let is_launched = matches!(tracked.stage, Stage::Launching(_) | Stage::Launched);
        let is_new = tracked.last_status.is_none_or(|(sequence, _)| sequence < status.sequence);
        if tracked.attempt != status.task || !is_launched || !(is_new || status.state.is_ended()) {
            return false;
        }
        if EndCause::of(&status).is_some_and(|cause| tracked.prepare_rerun(cause)) {
            self.drop_launch(id, status.message);
            return false;
        }
        tracked.last_status = Some((status.sequence, status.state));
        tracked.stage = if status.state.is_ended() { Stage::Ended } else { Stage::Launched };
        self.finish_launch(&id);
        self.pending_events.push_back(PendingEvent::Status(id, status));
        true
    }

    pub(super) fn deliver_status(&mut self, id: TaskId, status: TaskStatus) -> Event {
        self.current_update = Some((status.task.clone(), status.sequence));
        let Some(outcome) = status.state.outcome() else {
            return self.deliver_live_status(id, status);
        };
        let tracked = self.tasks.remove(&id);
        let avoid = tracked.map(|it| it.agents_to_avoid(outcome)).unwrap_or_default();
        Event::TaskEnded { id, outcome, status, avoid }
    }

    fn deliver_live_status(&mut self, id: TaskId, status: TaskStatus) -> Event {
        if let Some(TrackedTask { delivered: (state, health), .. }) = self.tasks.get_mut(&id) {
            let is_same_state = state.replace(status.state) == Some(status.state);
            if let Some(healthy) = status.healthy.filter(|&healthy| *health != Some(healthy)) {
                if is_same_state {
                    *health = Some(healthy);
                    return Event::HealthChanged { id, healthy, status };
                }
                // This update changes both state and health. It makes two events, and is
                // acknowledged after the second.
                self.current_update = None;
                self.pending_events.push_front(PendingEvent::Status(id.clone(), status.clone()));
            }
        }
        Event::TaskUpdated { id, status }
    }

    pub(super) fn acknowledge_current_update(&mut self) {
        if let Some(update) = self.current_update.take() {
            self.unacknowledged.remove(&update);
            self.acknowledge(update);
        }
    }

    fn acknowledge(&mut self, (task, sequence): (TaskId, u64)) {
        if sequence > 0 {
            self.call(Call::Acknowledge { task, sequence });
        }
    }

    pub fn reconcile(&mut self, ids: Vec<TaskId>) {
        let attempts: Vec<_> = ids.iter().map(|id| self.attempt_of(id)).collect();
        self.reconcile_requests.extend(attempts.iter().cloned());
        self.send_reconcile(attempts);
    }

    pub fn substitute(&mut self, revocation: RevocationId, ids: Vec<TaskId>) {
        let tasks = ids.iter().map(|id| self.attempt_of(id)).collect();
        self.call(Call::Substitute { revocation, tasks });
    }

    /// Asks about every launched task, because a master that has lost its data may not know them.
    pub(super) fn reconcile_launched_tasks(&mut self) {
        let launched = self.tasks.values().filter(|tracked| tracked.stage == Stage::Launched);
        self.unconfirmed = launched.map(|tracked| tracked.attempt.clone()).collect();
        self.repeat_reconciliation();
    }

    /// Asks again about the tasks that have no final answer, such as those whose agent is
    /// disconnected.
    pub(super) fn repeat_reconciliation(&mut self) {
        self.send_reconcile(self.unconfirmed.union(&self.reconcile_requests).cloned().collect());
    }

    fn send_reconcile(&mut self, attempts: Vec<TaskId>) {
        for batch in attempts.chunks(limits::TASKS_PER_CALL) {
            let references = batch.iter().map(|attempt| TaskRef {
                task: attempt.clone(),
                agent: self.tasks.get(&split_attempt(attempt).0).and_then(|t| t.agent.clone()),
            });
            self.call(Call::Reconcile(references.collect()));
        }
    }

    pub(super) fn on_reconciled(&mut self, answers: Vec<Answer>, last: bool) {
        for Answer { task, finding } in answers {
            if self.reconcile_requests.remove(&task) {
                let status = match &finding {
                    Finding::Known(status) => Some(status.clone()),
                    Finding::Gone
                    | Finding::GoneByOperator
                    | Finding::Unreachable
                    | Finding::Unknown => None,
                };
                self.emit(Event::Reconciled { id: split_attempt(&task).0, status });
            }
            // Only an accepted task can be lost. Any other may simply not have reached the master
            // yet.
            if self.unconfirmed.remove(&task) || self.inherited.is_some() {
                self.resolve(task, finding);
            }
        }
        if last {
            self.adopt_inherited_tasks();
        }
    }

    fn resolve(&mut self, attempt: TaskId, finding: Finding) {
        match finding {
            Finding::Known(status) if status.sequence > 0 || self.inherited.is_some() => {
                self.update(status);
            }
            Finding::Known(_) => {}
            Finding::Gone | Finding::Unknown => {
                let status = local_end(attempt, Outcome::Lost, self.clock.wall);
                self.apply_status(status.with_message("the master no longer knows the task"));
            }
            Finding::GoneByOperator => {
                let mut status = local_end(attempt, Outcome::Lost, self.clock.wall);
                status.reason = Some(Reason::AgentGone);
                self.apply_status(status.with_message("an operator has marked its agent as gone"));
            }
            Finding::Unreachable => {
                let (id, _) = split_attempt(&attempt);
                let Some(tracked) = self.tasks.get_mut(&id) else { return };
                let (sequence, state) = tracked.last_status.unwrap_or((0, TaskState::Staging));
                if tracked.stage == Stage::Launched && state != TaskState::Unreachable {
                    tracked.last_status = Some((sequence, TaskState::Unreachable));
                    let status = TaskStatus::new(
                        attempt.clone(),
                        0,
                        TaskState::Unreachable,
                        self.clock.wall,
                    )
                    .with_message(
                        "the master does not know the task, and its agent is disconnected",
                    );
                    self.pending_events.push_back(PendingEvent::Status(id, status));
                }
                self.unconfirmed.insert(attempt);
            }
        }
    }

    /// Adopts the tasks of an earlier instance. Of several attempts at one task, the last one
    /// counts.
    fn adopt_inherited_tasks(&mut self) {
        let Some(inherited) = self.inherited.take() else { return };
        let mut statuses: Vec<_> = inherited.into_values().collect();
        statuses.sort_by_cached_key(|status| Reverse(split_attempt(&status.task).1));
        for status in statuses {
            let tracked = TrackedTask::new(status.task.clone(), Origin::Launched, Stage::Launched);
            self.tasks.entry(split_attempt(&status.task).0).or_insert(tracked);
            self.update(status);
        }
    }
}
