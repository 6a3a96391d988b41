//! Answers the master's requests for the resource usage of running tasks.

use std::collections::HashMap;
use std::sync::Arc;

use allot_model::TaskId;
use allot_proto::v1::RelayedResponse;
use allot_proto::v1::relayed_response::Response;
use tokio::sync::{Semaphore, mpsc};
use tonic::Code;

use crate::runtime::usage::{TaskProcesses, read};
use crate::tasks::{TaskRecord, TaskTable};

const READS: usize = 4;

pub(crate) struct UsageReads(Arc<Semaphore>);

impl UsageReads {
    pub fn new() -> Self {
        Self(Semaphore::new(READS).into())
    }

    /// Sends the answer on `answers` in the background. An error is the answer, to be sent at once.
    pub fn begin(
        &self,
        id: u64,
        table: &TaskTable,
        sandbox_sizes: &HashMap<TaskId, u64>,
        answers: mpsc::Sender<RelayedResponse>,
    ) -> Result<(), (Code, String)> {
        let permit = self.0.clone().try_acquire_owned().map_err(|_| {
            (Code::Unavailable, format!("the agent is serving {READS} reads of usage; try again"))
        })?;
        let tasks = Vec::from_iter(table.running().map(|(id, record)| TaskProcesses {
            disk_bytes: sandbox_sizes.get(id).copied(),
            ..processes_of(id, record)
        }));
        tokio::spawn(async move {
            if let Ok(usage) = tokio::task::spawn_blocking(|| read(tasks)).await {
                let response = Some(Response::ReadUsage(usage));
                let _ = answers.send(RelayedResponse { id, response }).await;
            }
            drop(permit);
        });
        Ok(())
    }
}

pub(crate) fn processes_of(id: &TaskId, record: &TaskRecord) -> TaskProcesses {
    let cgroups = record.cgroups.clone();
    TaskProcesses { id: id.clone(), cgroups, command_pid: record.command_pid, disk_bytes: None }
}
