//! A gateway's handle on the running agent. It sends work to the agent's loop, or to a thread.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_model::TaskId;
use allot_model::agent::AgentInfo;
use allot_proto::Dialer;
use allot_proto::v1::TaskUsage;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::AgentState;
use super::tokens::Tokens;
use crate::daemon::executors::Input;
use crate::daemon::launch::Launcher;
use crate::daemon::usage_reads::processes_of;
use crate::runtime::usage::{self, TaskProcesses};
use crate::sandbox::browse::Browser;
use crate::sandbox::data_dir::DataDir;

/// Reads of files and of `/proc` that run at one time. Others wait.
const PARALLEL_READS: usize = 4;

/// Why the agent did not do what a gateway asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HandleError {
    /// The token is unknown, expired or revoked.
    BadToken,
    /// There is no such file.
    NotFound(String),
    /// The task's user may not read the file.
    Forbidden(String),
    /// The path leaves the sandbox, or leads to the wrong kind of file.
    Invalid(String),
    /// The same call may work later.
    Unavailable(String),
}

/// A cheap, cloneable handle on a running agent.
#[derive(Clone)]
pub struct AgentHandle(pub(super) Arc<Shared>);

pub(super) struct Shared {
    info: AgentInfo,
    pub dir: DataDir,
    task_uids: Vec<u32>,
    inputs: mpsc::Sender<Input>,
    pub browser: Browser,
    reads: Arc<Semaphore>,
    pub tokens: Tokens,
}

/// Work that runs in the agent's loop.
pub(crate) type Job = Box<dyn FnOnce(AgentState) + Send>;

impl AgentHandle {
    pub(crate) fn new(
        info: AgentInfo,
        launcher: &Launcher,
        inputs: mpsc::Sender<Input>,
        browser: Browser,
        dialer: Arc<Dialer>,
    ) -> Self {
        Self(Arc::new(Shared {
            info,
            dir: launcher.dir.clone(),
            task_uids: launcher.users.uids().collect(),
            inputs,
            browser,
            reads: Semaphore::new(PARALLEL_READS).into(),
            tokens: Tokens::new(dialer),
        }))
    }

    /// What the agent tells the master about itself.
    pub fn info(&self) -> &AgentInfo {
        &self.0.info
    }

    /// The agent's data directory.
    pub fn data_dir(&self) -> &Path {
        self.0.dir.root()
    }

    /// The path of a task's sandbox.
    pub fn sandbox_path(&self, task: &TaskId) -> PathBuf {
        self.0.dir.sandbox(task.as_str())
    }

    /// The Unix users that tasks could run as when the agent started. Root is never added later.
    pub fn task_uids(&self) -> &[u32] {
        &self.0.task_uids
    }

    /// Resolves when the agent has stopped.
    pub async fn stopped(&self) {
        self.0.inputs.closed().await;
    }

    /// Runs `work` in the agent's loop, where it has the state to itself. It must not block.
    pub async fn with_state<T: Send + 'static>(
        &self,
        work: impl FnOnce(AgentState) -> T + Send + 'static,
    ) -> Result<T, HandleError> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(move |state| drop(reply.send(work(state))));
        let _ = self.0.inputs.send(Input::Gateway(job)).await;
        answer.await.map_err(|_| HandleError::Unavailable("the agent is stopping".into()))
    }

    /// Measures what these tasks use. Those that are not running are left out.
    pub async fn usage(&self, tasks: Vec<TaskId>) -> Result<Vec<TaskUsage>, HandleError> {
        let processes = self.processes(tasks).await?;
        self.blocking(|| usage::read(processes).tasks).await
    }

    /// The first of these tasks in which a process has the socket with this inode open.
    pub async fn socket_owner(
        &self,
        tasks: Vec<TaskId>,
        inode: u64,
    ) -> Result<Option<TaskId>, HandleError> {
        let mut processes = self.processes(tasks).await?.into_iter();
        self.blocking(move || processes.find(|it| it.have_socket(inode)).map(|it| it.id)).await
    }

    async fn processes(&self, tasks: Vec<TaskId>) -> Result<Vec<TaskProcesses>, HandleError> {
        self.with_state(move |state| {
            let found = tasks.iter().filter_map(|id| state.table.task(id.as_str()));
            let running = found.filter(|it| it.record.command_pid.is_some() && !it.record.ended);
            running.map(|it| processes_of(it.id, it.record)).collect()
        })
        .await
    }

    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, HandleError> {
        let permit = self.0.reads.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || (work(), permit).0).await;
        done.map_err(|why| HandleError::Unavailable(why.to_string()))
    }
}
