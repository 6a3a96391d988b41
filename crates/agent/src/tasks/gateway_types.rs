//! What the task table and a server of the Mesos API tell each other.

use std::time::Duration;

use allot_model::{Outcome, Quantities, Resources, TaskId};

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

/// Why a caller is to be believed.
#[derive(Clone)]
pub enum Proof {
    /// From `MESOS_EXECUTOR_AUTHENTICATION_TOKEN`.
    Secret(String),
    /// The user of this machine who has made the connection. Root may speak for any executor.
    User(u32),
    /// A process of the executor with this id has the connection open.
    Process(TaskId),
}

/// Who a call says that it is from.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Caller {
    pub framework: String,
    pub executor: String,
    pub proof: Proof,
}

/// What an executor says of one of its tasks.
#[allow(missing_docs)]
pub struct Update {
    pub task: String,
    /// The same in a repeat.
    pub tag: [u8; 16],
    /// `None` while the task runs.
    pub outcome: Option<Outcome>,
    pub message: String,
    /// For the framework. At most [`allot_model::limits::STATUS_DATA_BYTES`].
    pub data: Option<Vec<u8>>,
}

/// What an executor is told.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Event {
    /// The tasks of a group follow each other closely. `group` is empty outside one.
    Launch {
        group: String,
        description: Vec<u8>,
    },
    /// `grace` replaces the task's own.
    Kill {
        task: String,
        grace: Option<Duration>,
    },
    /// The update is on the agent's disk, or is of no use.
    Acknowledged {
        task: String,
        tag: [u8; 16],
    },
    Message(Vec<u8>),
    Shutdown,
}
