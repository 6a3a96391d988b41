//! What a server of the Mesos API needs of an agent, in the agent's own terms.
//!
//! Ids of frameworks, executors and tasks are that API's. Descriptions and the data of updates are
//! bytes that the agent only carries.

mod executors;
mod files;
mod setting;
mod tokens;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use allot_model::agent::AgentInfo;
use allot_model::{Quantities, Resources, TaskId};
use allot_proto::Dialer;
use allot_proto::v1::TaskUsage;
use tokio::sync::{Semaphore, mpsc, oneshot};

pub use self::executors::{Caller, Event, Proof, Subscription, Update};
pub use self::files::{Entry, Piece};
pub(crate) use self::setting::{Setting, listen};
use crate::browse::Browser;
use crate::data_dir::DataDir;
use crate::executors::{Hub, Input};
use crate::ledger::Ledger;
use crate::link::Session;
use crate::usage;

/// Reads of files and meters that run at once. Others wait.
const BUSY_READS: usize = 4;

/// A way into a running agent.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    info: AgentInfo,
    dir: DataDir,
    inlet: mpsc::Sender<Input>,
    browser: Browser,
    reads: Arc<Semaphore>,
    sessions: AtomicU64,
    tokens: tokens::Tokens,
}

/// Why a call is not carried out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Denial {
    /// No live executor has these ids.
    UnknownExecutor,
    /// The proof is not that executor's, or the token is not good.
    Impostor,
    /// The executor must subscribe first.
    NotSubscribed,
    /// There is no such file.
    NotFound(String),
    /// The file is not for the task's user to read.
    Forbidden(String),
    /// The path leaves the sandbox, or leads to what is not read.
    Invalid(String),
    /// It may work later.
    Unavailable(String),
}

/// The directory of a command or an executor.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Sandbox {
    /// Allot's id of the command or executor.
    pub id: TaskId,
    pub framework: String,
    pub executor: String,
    /// Who launched it, in a cluster that has credentials.
    pub principal: Option<String>,
    /// Of its processes.
    pub uid: u32,
    pub has_ended: bool,
}

/// A live command or executor.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Container {
    pub sandbox: Sandbox,
    pub is_executor: bool,
    /// As it came with the launch. It may hold an environment.
    pub description: Vec<u8>,
    /// With its tasks' and its overhead.
    pub resources: Resources,
    /// A command is its own one task.
    pub tasks: Vec<Task>,
}

/// A live task.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Task {
    pub id: String,
    pub name: String,
    pub resources: Resources,
    pub has_started: bool,
    /// It is being killed.
    pub is_doomed: bool,
}

/// Of all the agent's tasks, native ones too. Ends count from the agent's start.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Counts {
    pub is_registered: bool,
    pub used: Quantities,
    pub staging: u64,
    pub running: u64,
    pub finished: u64,
    pub failed: u64,
    pub killed: u64,
    pub lost: u64,
    pub executors_unsubscribed: u64,
    pub executors_subscribed: u64,
    pub executors_ending: u64,
    pub executors_ended: u64,
}

/// What a visit may use. It runs in the agent's loop, and must not block.
pub(crate) struct Desk<'a> {
    pub hub: &'a mut Hub,
    pub ledger: &'a mut Ledger,
    pub master: Option<&'a Session>,
}

pub(crate) type Visit = Box<dyn FnOnce(Desk) + Send>;

impl Gateway {
    pub(crate) fn new(
        info: AgentInfo,
        dir: DataDir,
        inlet: mpsc::Sender<Input>,
        browser: Browser,
        dialer: Arc<Dialer>,
    ) -> Self {
        // The native socket numbers its streams from zero.
        let (sessions, reads) = (AtomicU64::new(1 << 63), Semaphore::new(BUSY_READS).into());
        let tokens = tokens::Tokens::new(dialer);
        Self(Arc::new(Shared { info, dir, inlet, browser, reads, sessions, tokens }))
    }

    /// What the agent tells the master of itself.
    pub fn info(&self) -> &AgentInfo {
        &self.0.info
    }

    /// The agent's data directory.
    pub fn data_dir(&self) -> &Path {
        self.0.dir.root()
    }

    /// Where a sandbox is.
    pub fn path_of(&self, sandbox: &Sandbox) -> PathBuf {
        self.0.dir.sandbox(sandbox.id.as_str())
    }

    /// Resolves when the agent has stopped.
    pub async fn stopped(&self) {
        self.0.inlet.closed().await;
    }

    /// The live commands and executors.
    pub async fn containers(&self) -> Result<Vec<Container>, Denial> {
        let found = self.visit(|desk| desk.ledger.mesos_containers()).await?;
        Ok(found.into_iter().map(|(container, _)| container).collect())
    }

    /// Those that run, with what they use.
    pub async fn usage(&self) -> Result<Vec<(Container, TaskUsage)>, Denial> {
        let found = self.visit(|desk| desk.ledger.mesos_containers()).await?;
        let running = found.into_iter().filter_map(|(it, subject)| Some((it, subject?)));
        let (containers, subjects): (Vec<_>, Vec<_>) = running.unzip();
        let usage = self.off_loop(|| usage::read(subjects)).await?;
        Ok(containers.into_iter().zip(usage.tasks).collect())
    }

    /// Those of ended tasks first, oldest first.
    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>, Denial> {
        self.visit(|desk| desk.ledger.mesos_sandboxes()).await
    }

    /// The agent's figures.
    pub async fn counts(&self) -> Result<Counts, Denial> {
        self.visit(|desk| Counts { is_registered: desk.master.is_some(), ..desk.ledger.counts() })
            .await
    }

    async fn visit<T: Send + 'static>(
        &self,
        work: impl FnOnce(Desk) -> T + Send + 'static,
    ) -> Result<T, Denial> {
        let (reply, answer) = oneshot::channel();
        let visit: Visit = Box::new(move |desk| drop(reply.send(work(desk))));
        let _ = self.0.inlet.send(Input::Visit(visit)).await;
        answer.await.map_err(|_| Denial::Unavailable("the agent is stopping".into()))
    }

    async fn off_loop<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Denial> {
        let turn = self.0.reads.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
        done.map_err(|why| Denial::Unavailable(why.to_string()))
    }
}
