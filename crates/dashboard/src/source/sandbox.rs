//! Who may read a task's output and files. The rules are those of `allot logs` and `allot cp`.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{Grant, TaskId, TokenKind};
use allot_sdk::{Operator, api};
use axum::http::StatusCode;

use super::Source;
use crate::request::PageError;

/// Short, because the rest of the page is useful without the agent's answer.
const AGENT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn in_time<T>(
    asking: impl Future<Output = Result<T, PageError>>,
) -> Result<T, PageError> {
    let late =
        |_| PageError::new(StatusCode::SERVICE_UNAVAILABLE, "the agent did not answer in time");
    tokio::time::timeout(AGENT_TIMEOUT, asking).await.map_err(late)?
}

/// One viewer's access to one task's sandbox.
pub struct Sandbox {
    source: Arc<Source>,
    grant: Option<Arc<Grant>>,
    pub task: TaskId,
}

impl Source {
    pub fn sandbox(self: &Arc<Self>, grant: Option<Arc<Grant>>, task: TaskId) -> Sandbox {
        Sandbox { source: self.clone(), grant, task }
    }
}

/// Whether this kind of token reads any files.
fn may_read_files(grant: Option<&Grant>) -> bool {
    grant.is_none_or(|it| matches!(it.kind, TokenKind::Admin | TokenKind::Framework))
}

impl Sandbox {
    /// A framework's token reads only its own tasks, also once they are archived. Check this before
    /// each read, because another principal's task may take the id in between.
    pub(super) async fn check_owner(&self) -> Result<(), PageError> {
        if let Some(grant) = self.grant.as_ref().filter(|it| it.kind == TokenKind::Framework) {
            self.source.leader.check_sandbox(grant, &self.task).await?;
        }
        Ok(())
    }

    /// Refuses a viewer who may not read the task's output.
    pub(super) async fn operator(&self) -> Result<&Operator, PageError> {
        self.check_owner().await?;
        Ok(self.source.operator().await?)
    }

    /// Up to 1 MiB of a file, or 1,000 entries of a directory.
    pub async fn read_file(
        &self,
        path: &str,
        offset: u64,
    ) -> Result<api::ReadFileResponse, PageError> {
        if !may_read_files(self.grant.as_deref()) {
            let why = "a read-only token may not read a task's files; sign in as its owner or as \
                       an admin";
            return Err(PageError::new(StatusCode::FORBIDDEN, why));
        }
        let read = self.operator().await?.read_file(&self.task, path, offset).await;
        // The agent refuses a link or a special file as a conflict.
        read.map_err(PageError::from).map_err(|problem| match problem.status {
            StatusCode::CONFLICT => PageError::bad_url(problem.message),
            _ => problem,
        })
    }
}
