//! What the findings of health checks do to the ledger's tasks.
//!
//! A verdict takes an update's number, so it is sent only once it is stored. Otherwise the next
//! agent could give the same number to the task's end, and the master would take that for a repeat.

use allot_model::{Outcome, Reason, TaskId, TaskState, TaskStatus, Time};

use super::{Ledger, Task};
use crate::runtime::health::Finding;
use crate::runtime::supervisor::wire::Request;
use crate::tasks::state::TaskRecord;

/// Of one task, while no master acknowledges them. The oldest give way.
const KEPT_UPDATES: usize = 16;

/// How far a task's verdicts have come towards the disk.
#[derive(Clone, Copy, Default)]
pub(super) struct Verdicts {
    stored: u64,
    storing: u64,
    storing_fatal: bool,
}

impl Verdicts {
    pub fn recovered(record: &TaskRecord) -> Self {
        let stored = record.health.as_ref().map_or(0, |health| health.verdicts);
        Self { stored, storing: stored, storing_fatal: false }
    }

    pub fn may_send(&self, status: &TaskStatus) -> bool {
        status.state != TaskState::Running
            || status.healthy.is_none()
            || status.sequence <= 1 + self.stored
    }
}

impl Task {
    pub(super) fn begin_storing_verdicts(&mut self) {
        if let Some(health) = &self.record.health {
            self.verdicts.storing = health.verdicts;
            self.verdicts.storing_fatal = health.fatal.is_some();
        }
    }

    /// Adds what the health check knows to an update that is about to be reported.
    pub(super) fn add_health(&mut self, status: &mut TaskStatus) {
        let Some(health) = &mut self.record.health else { return };
        if !status.state.is_ended() {
            health.started_unix_micros = status.time.as_micros();
            return;
        }
        status.sequence += health.verdicts;
        status.healthy = health.healthy;
        if let Some(why) = &health.fatal
            && status.state == TaskState::Ended(Outcome::Killed)
        {
            (status.state, status.reason) =
                (TaskState::Ended(Outcome::Failed), Some(Reason::Unhealthy));
            status.message = why.clone();
        }
        // It holds the task's environment.
        self.record.health = None;
        let verdicts = self.verdicts;
        self.record.unacknowledged.retain(|status| verdicts.may_send(status));
    }
}

impl Ledger {
    /// The running tasks that have a health check.
    pub fn checked(&self) -> impl Iterator<Item = (&TaskId, &TaskRecord)> {
        self.tasks.keys().filter_map(|id| Some((id, self.checked_record(id)?)))
    }

    pub fn checked_record(&self, id: &TaskId) -> Option<&TaskRecord> {
        let record = &self.tasks.get(id)?.record;
        (record.started && record.health.is_some()).then_some(record)
    }

    pub fn found(&mut self, now: Time, id: TaskId, finding: Finding) {
        let Some(task) = self.tasks.get_mut(&id).filter(|task| !task.doomed) else { return };
        let TaskRecord { health: Some(health), unacknowledged, .. } = &mut task.record else {
            return;
        };
        let (healthy, message) = match finding {
            Finding::Healthy => (true, "its health check passes".into()),
            Finding::Unhealthy(why) => (false, format!("its health check fails: {why}")),
            Finding::Fatal(why) => (false, health.fatal.insert(why).clone()),
        };
        if health.healthy.replace(healthy) != Some(healthy) {
            health.verdicts += 1;
            let mut status =
                TaskStatus::new(id.clone(), 1 + health.verdicts, TaskState::Running, now);
            status.healthy = Some(healthy);
            unacknowledged.push(status.with_message(message));
            if unacknowledged.len() > KEPT_UPDATES {
                // The first may be the start.
                unacknowledged.remove(1);
            }
        }
        self.changed.insert(id);
    }

    /// Sends the verdicts of the last commit, and kills the task if one was fatal.
    pub(super) fn verdicts_stored(&mut self, id: &TaskId) {
        let Some(task) = self.tasks.get_mut(id).filter(|it| it.record.health.is_some()) else {
            return;
        };
        let before = task.verdicts;
        task.verdicts.stored = before.storing;
        let updates = task.record.unacknowledged.iter();
        let released = updates.filter(|it| !before.may_send(it) && task.verdicts.may_send(it));
        self.effects.updates.extend(released.cloned());
        if before.storing_fatal && !std::mem::replace(&mut task.doomed, true) {
            self.request(Request::Kill(id.to_string()));
        }
    }
}
