//! The scheduler's side of custom executors: describing them and their tasks, and messages.

use allot_model::{ResourceName, Resources, TaskId, TaskKind};

use crate::{Error, Framework, Offer, Task};

/// Whether a task is a command, an executor, or a task that runs in an executor.
#[derive(Clone, Debug, Default)]
pub(crate) struct Runner {
    pub(crate) is_executor: bool,
    /// Set for a task that runs in an executor.
    pub(crate) data: Option<std::sync::Arc<[u8]>>,
    pub(crate) executor: Option<TaskId>,
}

impl Runner {
    /// The executor is chosen at launch. Until then the task's own id is a placeholder for it.
    pub(crate) fn kind(&self, id: &TaskId) -> TaskKind {
        match self.data.clone() {
            Some(data) => TaskKind::InExecutor { executor: id.clone(), data },
            None if self.is_executor => TaskKind::Executor,
            None => TaskKind::Command,
        }
    }
}

impl Task {
    /// A custom executor: a [command](Self::command) that connects as an
    /// [`Executor`](crate::Executor), and runs the framework's [tasks](Self::in_executor) inside
    /// its own process. It is submitted, launched and killed like any task, and holds its own
    /// resources until it ends.
    pub fn executor(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::command(argv).change(|common| common.runner.is_executor = true)
    }

    /// A task that runs inside one of the framework's executors. `data`, up to 256 KiB, tells the
    /// executor what to do. The task adds 1 cpu and no memory to the executor, unless you set other
    /// [resources](Self::resources).
    ///
    /// A submitted task waits for free resources on an agent where the framework has an executor.
    /// Several executors on one agent are used in rotation. The task fails as invalid if it has a
    /// setting that only a process can have: an environment, a directory, a user, files, a health
    /// check or a CPU cap.
    pub fn in_executor(data: impl Into<Vec<u8>>) -> Self {
        let one_cpu = Resources::default().with_amount(&ResourceName::Cpus, 1000);
        Self::command(Vec::<String>::new()).resources(one_cpu).change(|common| {
            common.requirements.in_executors = true;
            common.runner.data = Some(data.into().into());
        })
    }

    /// Chooses the executor for a task that runs [in one](Self::in_executor), when you pass it to
    /// [`Offer::launch`]. The executor must be in [`Offer::executors`], or come earlier in the same
    /// launch. A submitted task that names its executor fails as invalid.
    pub fn on_executor(self, executor: TaskId) -> Self {
        self.change(|common| common.runner.executor = Some(executor))
    }
}

impl Offer {
    /// The framework's executors on this agent that can take tasks, by the ids that
    /// [`submit`](Framework::submit) or [`launch`](Self::launch) returned.
    pub fn executors(&self) -> Vec<TaskId> {
        self.read(|offer| offer.executors.iter().map(Task::first_id).collect())
    }
}

impl Framework {
    /// Sends up to 64 KiB to one of the framework's executors, which receives it at most once. The
    /// message is lost if the executor is not running, or if the master or the agent is
    /// disconnected.
    ///
    /// Fails with a [transient](Error::is_transient) error while 1,024 messages are waiting to be
    /// sent.
    pub fn send_message(&self, executor: &TaskId, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        let data = data.into();
        self.shared.change(|state| state.send_message(executor, data))
    }
}
