//! Retired tasks: those whose end the master has acknowledged, and whose files are still on disk.
//!
//! They have no record. A restarted agent finds them by their sandboxes. Their ids are refused, so
//! no task gets the files of another. Housekeeping decides when they go, and bounds their number.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use allot_model::TaskId;

use crate::formats::GatewayRecord;

/// How many of them can still be found under the names that a gateway gave them.
const MAX_GATEWAY_RECORDS: usize = 1000;

#[derive(Default)]
pub struct RetiredTasks {
    /// Each task with its tenant, if that is known.
    tenants: HashMap<TaskId, Option<Arc<str>>>,
    /// Retired since the last call of `take_new`.
    new: Vec<(TaskId, Option<Arc<str>>)>,
    /// Oldest first.
    gateway_records: VecDeque<(TaskId, Box<GatewayRecord>)>,
}

impl RetiredTasks {
    /// Adds a task that was retired before the agent started.
    pub fn insert(&mut self, id: TaskId, tenant: Option<Arc<str>>) {
        self.tenants.insert(id, tenant);
    }

    /// Adds a task that has only now been acknowledged.
    pub(super) fn retire(
        &mut self,
        id: TaskId,
        tenant: Option<Arc<str>>,
        gateway: Option<Box<GatewayRecord>>,
    ) {
        // This launch was refused for its id. The files are those of the earlier task.
        if self.contains(id.as_str()) {
            return;
        }
        if let Some(mut gateway) = gateway {
            gateway.annotation = Vec::new();
            if self.gateway_records.len() == MAX_GATEWAY_RECORDS {
                self.gateway_records.pop_front();
            }
            self.gateway_records.push_back((id.clone(), gateway));
        }
        self.new.push((id.clone(), tenant.clone()));
        self.insert(id, tenant);
    }

    pub fn contains(&self, id: &str) -> bool {
        self.tenants.contains_key(id)
    }

    /// `None` unless the task is retired.
    pub(super) fn tenant(&self, id: &str) -> Option<&Option<Arc<str>>> {
        self.tenants.get(id)
    }

    /// The newly retired tasks, each with its tenant.
    pub fn take_new(&mut self) -> Vec<(TaskId, Option<Arc<str>>)> {
        std::mem::take(&mut self.new)
    }

    /// Forgets tasks whose files have been removed.
    pub fn remove(&mut self, tasks: &[TaskId]) {
        for id in tasks {
            self.tenants.remove(id);
        }
        if !tasks.is_empty() {
            self.gateway_records.retain(|(id, _)| self.tenants.contains_key(id));
        }
    }

    /// The latest ones that came through a gateway, oldest first, without their annotations.
    pub fn gateway_records(&self) -> impl Iterator<Item = (&TaskId, &GatewayRecord)> {
        self.gateway_records.iter().map(|(id, record)| (id, &**record))
    }
}
