//! After a restore: when the tasks ended that were live in the backup, and that no agent has now.
//!
//! They may have ended at any time since the backup. Charging them up to the restore could bill
//! days of resources that they never held, so they count up to the backup.

use std::collections::HashSet;

use allot_core::views::{ClusterEvent, TaskView};
use allot_model::records::{Record, RestorePhase};
use allot_model::{Hostname, Outcome, Reason, TaskState, Time};
use allot_store::{Batch, Entry};
use prost::Message;

const SAVED_AT_KEY: &str = "archive/restored";

/// Stores when the backup was saved that is being restored.
pub(crate) fn note_restore(saved_at: Time, batch: &mut Batch) {
    batch.put(SAVED_AT_KEY, saved_at.as_micros().encode_to_vec());
}

#[derive(Default)]
pub(super) struct Restored {
    /// Zero if the cluster was never restored.
    saved_at: Time,
    /// The agents that have not connected since the restore.
    silent: HashSet<Hostname>,
}

impl Restored {
    pub fn read(stored: &[Entry]) -> Self {
        let value = stored.iter().find(|(key, _)| key == SAVED_AT_KEY.as_bytes());
        let micros = value.and_then(|(_, value)| u64::decode(&**value).ok());
        Self { saved_at: Time::from_micros(micros.unwrap_or(0)), silent: HashSet::new() }
    }

    pub fn await_agents(&mut self, records: &[Record]) {
        let is_open =
            |it: &Record| matches!(it, Record::Restore(it) if it.phase != RestorePhase::Over);
        if records.iter().any(is_open) {
            self.silent.extend(records.iter().filter_map(|record| match record {
                Record::Agent(agent) => Some(agent.hostname.clone()),
                _ => None,
            }));
        }
    }

    pub fn observe(&mut self, event: &ClusterEvent) {
        if let Some(hostname) = event.hostname.as_ref().filter(|_| event.what == "connected") {
            self.silent.remove(hostname);
        }
    }

    /// Moves the task's end back to the backup, if nothing is known of it since.
    pub fn correct(&self, task: &mut TaskView) {
        let is_unknown = task.status.reason == Some(Reason::MasterRestored)
            || self.silent.contains(&task.record.hostname);
        let is_lost = task.status.state == TaskState::Ended(Outcome::Lost);
        if is_lost && is_unknown && task.record.launched_at <= self.saved_at {
            task.status.time = task.status.time.min(self.saved_at);
        }
    }
}
