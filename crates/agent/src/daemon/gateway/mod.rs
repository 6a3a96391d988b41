//! What a server of the Mesos API needs of an agent, in the agent's own terms.
//!
//! Ids of frameworks, executors and tasks are that API's. Descriptions and the data of updates are
//! bytes that the agent only carries.

mod callers;
mod executors;
mod files;
mod listen;
mod tokens;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use allot_model::agent::AgentInfo;
use allot_proto::Dialer;
use allot_proto::v1::TaskUsage;
use tokio::sync::{Semaphore, mpsc, oneshot};

pub(crate) use self::callers::Callers;
pub use self::executors::Subscription;
pub use self::files::{Entry, Piece};
pub(crate) use self::listen::listen;
use crate::daemon::executors::{Hub, Input};
use crate::daemon::link::Session;
use crate::runtime::usage;
use crate::sandbox::browse::Browser;
use crate::sandbox::data_dir::DataDir;
pub use crate::tasks::gateway_types::{
    Caller, Container, Counts, Denial, Event, Proof, Sandbox, Task, Update,
};
use crate::tasks::ledger::Ledger;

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
    callers: Callers,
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
        callers: Callers,
    ) -> Self {
        // The native socket numbers its streams from zero.
        let (sessions, reads) = (AtomicU64::new(1 << 63), Semaphore::new(BUSY_READS).into());
        let tokens = tokens::Tokens::new(dialer);
        Self(Arc::new(Shared { info, dir, inlet, browser, reads, sessions, tokens, callers }))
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
