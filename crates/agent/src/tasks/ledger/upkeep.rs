//! What the ledger tells housekeeping and the meter of its tasks, and what it hears back from them
//! and from a shutdown.

use std::mem::take;

use allot_model::{Outcome, Reason, TaskId, Time};

use super::{Ledger, never_started};
use crate::tasks::state::TaskRecord;

impl Ledger {
    /// The tasks that have processes of their own.
    pub fn running(&self) -> impl Iterator<Item = (&TaskId, &TaskRecord)> {
        let records = self.tasks.iter().map(|(id, task)| (id, &task.record));
        records.filter(|(_, record)| record.leader.is_some() && !record.ended)
    }

    /// What each of them may hold in its sandbox, or zero. An executor has its tasks' disk too.
    pub fn disk_limits(&self) -> Vec<(TaskId, u64)> {
        let limit = |(id, record): (&TaskId, &TaskRecord)| {
            let host = self.executors.live.get(id).filter(|_| record.terms.disk_bytes > 0);
            let guests = host.into_iter().flat_map(|host| host.guests.keys());
            let lent = guests.filter_map(|id| self.tasks.get(id));
            let lent = lent.map(|guest| guest.record.resources.amounts().disk_bytes());
            let most =
                record.mesos.as_ref().filter(|_| host.is_some()).map(|it| it.most_disk_bytes);
            let lent = lent.fold(0, u64::saturating_add).max(most.unwrap_or(0));
            (id.clone(), record.terms.disk_bytes.saturating_add(lent))
        };
        self.running().map(limit).collect()
    }

    /// Gives up the launches that no supervisor has, so that they go to another agent.
    pub fn drop_waiting_launches(&mut self, now: Time, why: &str) {
        let waiting =
            self.tasks.iter_mut().filter_map(|(id, it)| it.launch.take().map(|_| id.clone()));
        for id in waiting.collect::<Vec<_>>() {
            self.report(never_started(id, Outcome::Dropped, now).because(Reason::AgentFault, why));
        }
    }

    /// The oldest first.
    pub fn retired(&self) -> Vec<TaskId> {
        self.retired.iter().cloned().collect()
    }

    pub fn take_newly_retired(&mut self) -> Vec<TaskId> {
        take(&mut self.newly_retired)
    }

    /// These tasks' files are gone.
    pub fn collected(&mut self, tasks: &[TaskId]) {
        if tasks.iter().filter(|id| self.retired_ids.remove(*id)).count() > 0 {
            self.retired.retain(|id| self.retired_ids.contains(id));
        }
    }
}
