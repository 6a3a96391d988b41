//! What the results of health checks do to a task: status updates, and in the end a kill.
//!
//! Each change of health uses up a sequence number, so its update is sent only after it is stored.
//! Otherwise a restarted agent could give the same number to the task's end, and the master would
//! ignore that end as a repeat.

use allot_model::{Outcome, Reason, TaskId, TaskState, TaskStatus, Time};

use super::{Task, TaskRecord, TaskTable};
use crate::formats::Request;

/// The unacknowledged updates that one task keeps. Beyond this, the oldest are dropped.
const MAX_UPDATES: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum HealthResult {
    Healthy,
    Unhealthy(String),
    /// The check has failed too many times in a row.
    Fatal(String),
}

/// How many of a task's health updates have reached the disk.
#[derive(Clone, Copy, Default)]
pub(super) struct HealthProgress {
    stored: u64,
    /// What `stored` will be after the running commit.
    committing: u64,
    committing_fatal: bool,
}

impl HealthProgress {
    pub fn recover(record: &TaskRecord) -> Self {
        let stored = record.health.as_ref().map_or(0, |health| health.updates);
        Self { stored, committing: stored, committing_fatal: false }
    }

    pub fn begin_commit(&mut self, record: &TaskRecord) {
        if let Some(health) = &record.health {
            self.committing = health.updates;
            self.committing_fatal = health.fatal.is_some();
        }
    }

    /// False only for a health update that is not stored yet. Update 1 is the task's start.
    pub fn may_send(&self, status: &TaskStatus) -> bool {
        status.state != TaskState::Running
            || status.healthy.is_none()
            || status.sequence <= 1 + self.stored
    }
}

impl Task {
    /// Adds what the health check knows to the update for the task's start or end.
    pub(super) fn add_health(&mut self, status: &mut TaskStatus) {
        let Some(health) = &mut self.record.health else { return };
        if !status.state.is_ended() {
            health.started_unix_micros = status.time.as_micros();
            return;
        }
        status.sequence += health.updates;
        status.healthy = health.healthy;
        if let Some(why) = &health.fatal
            && status.state == TaskState::Ended(Outcome::Killed)
        {
            status.state = TaskState::Ended(Outcome::Failed);
            status.reason = Some(Reason::Unhealthy);
            status.message = why.clone();
        }
        // It contains the task's environment, which may hold secrets.
        self.record.health = None;
        self.record.unacknowledged.retain(|status| self.health.may_send(status));
    }
}

impl TaskTable {
    pub fn on_health_result(&mut self, now: Time, id: TaskId, result: HealthResult) {
        let Some(task) = self.tasks.get_mut(&id).filter(|task| !task.kill_requested) else {
            return;
        };
        let TaskRecord { health: Some(health), unacknowledged, .. } = &mut task.record else {
            return;
        };
        let (healthy, message) = match result {
            HealthResult::Healthy => (true, "its health check passes".into()),
            HealthResult::Unhealthy(why) => (false, format!("its health check fails: {why}")),
            HealthResult::Fatal(why) => (false, health.fatal.insert(why).clone()),
        };
        if health.healthy.replace(healthy) != Some(healthy) {
            health.updates += 1;
            let mut status =
                TaskStatus::new(id.clone(), 1 + health.updates, TaskState::Running, now);
            status.healthy = Some(healthy);
            unacknowledged.push(status.with_message(message));
            if unacknowledged.len() > MAX_UPDATES {
                // The first one may be the task's start, which must be kept.
                unacknowledged.remove(1);
            }
        }
        self.commits.changed.insert(id);
    }

    /// Sends the health updates that the last commit stored, and kills the task if one was fatal.
    pub(super) fn health_committed(&mut self, id: &TaskId) {
        let Some(task) = self.tasks.get_mut(id).filter(|it| it.record.health.is_some()) else {
            return;
        };
        let before = task.health;
        task.health.stored = before.committing;
        let updates = task.record.unacknowledged.iter();
        let released = updates.filter(|it| !before.may_send(it) && task.health.may_send(it));
        self.effects.updates.extend(released.cloned());
        if before.committing_fatal && !std::mem::replace(&mut task.kill_requested, true) {
            self.request(Request::Kill(id.to_string()));
        }
    }
}
