//! The operator's reads that the master passes on to an agent: output, files and usage.

use allot_model::{AgentId, TaskId};
use allot_proto::v1 as api;

use super::{Client, Operator};
use crate::{Error, OutputReader};

impl Operator {
    /// Reads a task's output from the start: what it has written so far or, with `follow`, all
    /// that it writes until it ends.
    pub fn output(&self, task: &TaskId, follow: bool) -> OutputReader {
        OutputReader::new(self.clone(), task, follow)
    }

    /// Tells a task with [backpressure](crate::Task::backpressure) that its reader is still there,
    /// so that it keeps waiting for it.
    pub async fn keep_reading(&self, task: &TaskId) -> Result<(), Error> {
        let request = api::ReadOutputRequest {
            task_id: task.to_string(),
            tail_bytes: Some(0),
            backpressure: true,
            ..Default::default()
        };
        self.read_output(request).await.map(drop)
    }

    /// Reads part of a file, or part of a directory's entries, in a task's sandbox. `path` is
    /// relative to the sandbox, and symbolic links are never followed. Until the answer has `last`
    /// set, call again with `offset` increased by the bytes or entries received.
    pub async fn read_file(
        &self,
        task: &TaskId,
        path: &str,
        offset: u64,
    ) -> Result<api::ReadFileResponse, Error> {
        let request = api::ReadFileRequest {
            task_id: task.to_string(),
            path: path.into(),
            offset,
            ..Default::default()
        };
        self.wait(rpc!(Client::read_file, request)).await
    }

    /// The present resource usage of one agent's live tasks. While the agent is disconnected, the
    /// call is refused as busy.
    pub async fn usage(&self, agent: &AgentId) -> Result<api::ReadUsageResponse, Error> {
        let request = api::ReadUsageRequest { agent_id: agent.to_string() };
        self.wait(rpc!(Client::read_usage, request)).await
    }

    pub(crate) async fn read_output(
        &self,
        request: api::ReadOutputRequest,
    ) -> Result<api::ReadOutputResponse, Error> {
        self.wait(rpc!(Client::read_output, request)).await
    }
}
