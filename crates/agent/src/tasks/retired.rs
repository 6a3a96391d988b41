//! Retired tasks: those whose end the master has acknowledged, and whose files are still on disk.
//!
//! They have no record. A restarted agent finds them by their sandboxes. Their ids are refused.

use std::collections::{HashSet, VecDeque};

use allot_model::TaskId;

use crate::formats::GatewayRecord;

pub(super) const MAX_RETIRED: usize = 10_000;
/// How many of them can still be found under the names that a gateway gave them.
const MAX_GATEWAY_RECORDS: usize = 1000;

#[derive(Default)]
pub struct RetiredTasks {
    /// Oldest first.
    order: VecDeque<TaskId>,
    ids: HashSet<TaskId>,
    /// Retired since the last call of `take_new`.
    new: Vec<TaskId>,
    /// Oldest first.
    gateway_records: VecDeque<(TaskId, Box<GatewayRecord>)>,
}

impl RetiredTasks {
    /// Returns the oldest task if it has to make way. Its files must then be removed.
    pub(super) fn insert(&mut self, id: TaskId) -> Option<TaskId> {
        if self.ids.insert(id.clone()) {
            self.order.push_back(id);
        }
        if self.order.len() <= MAX_RETIRED {
            return None;
        }
        let oldest = self.order.pop_front()?;
        self.ids.remove(&oldest);
        Some(oldest)
    }

    /// As `insert`, for a task that has only now been acknowledged.
    pub(super) fn retire(
        &mut self,
        id: TaskId,
        gateway: Option<Box<GatewayRecord>>,
    ) -> Option<TaskId> {
        if let Some(mut gateway) = gateway {
            gateway.annotation = Vec::new();
            if self.gateway_records.len() == MAX_GATEWAY_RECORDS {
                self.gateway_records.pop_front();
            }
            self.gateway_records.push_back((id.clone(), gateway));
        }
        self.new.push(id.clone());
        self.insert(id)
    }

    pub fn contains(&self, id: &str) -> bool {
        self.ids.contains(id)
    }

    pub fn oldest_first(&self) -> Vec<TaskId> {
        self.order.iter().cloned().collect()
    }

    pub fn take_new(&mut self) -> Vec<TaskId> {
        std::mem::take(&mut self.new)
    }

    /// Forgets tasks whose files have been removed.
    pub fn remove(&mut self, tasks: &[TaskId]) {
        if tasks.iter().filter(|id| self.ids.remove(*id)).count() > 0 {
            self.order.retain(|id| self.ids.contains(id));
        }
    }

    /// The latest ones that came through a gateway, oldest first, without their annotations.
    pub fn gateway_records(&self) -> impl Iterator<Item = (&TaskId, &GatewayRecord)> {
        let kept = self.gateway_records.iter().filter(|(id, _)| self.ids.contains(id));
        kept.map(|(id, record)| (id, &**record))
    }
}
