//! The scheduler's side of custom executors: describing them and their tasks, and messages.

use allot_model::{ResourceName, Resources, TaskId, TaskKind};

use crate::{Error, Framework, Offer, Task};

/// Who is to run a task.
#[derive(Clone, Debug, Default)]
pub(crate) struct Runner {
    pub(crate) is_executor: bool,
    /// For a task in an executor.
    pub(crate) data: Option<std::sync::Arc<[u8]>>,
    pub(crate) executor: Option<TaskId>,
}

impl Runner {
    /// The task's own id stands in for its executor, which is settled at the launch.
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
    /// [`Executor`](crate::Executor), and runs the framework's tasks
    /// [in itself](Self::in_executor). It is submitted, launched and killed like any task, and
    /// holds its own resources until it ends.
    pub fn executor(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::command(argv).change(|common| common.runner.is_executor = true)
    }

    /// A task that one of the framework's executors runs. `data`, up to 256 KiB, tells it what to
    /// do. The task brings 1 cpu and no memory, unless given other [resources](Self::resources).
    ///
    /// A submitted one waits for room on an agent where the framework has an executor. If there are
    /// several, they take turns. It fails as invalid if it is given what only a process has: an
    /// environment, a directory, a user, files, a health check or a CPU cap.
    pub fn in_executor(data: impl Into<Vec<u8>>) -> Self {
        let one_cpu = Resources::default().with_amount(&ResourceName::Cpus, 1000);
        Self::command(Vec::<String>::new()).resources(one_cpu).change(|common| {
            common.requirements.in_executors = true;
            common.runner.data = Some(data.into().into());
        })
    }

    /// Chooses the executor of a task that runs [in one](Self::in_executor), for
    /// [`Offer::launch`]. It is among [`Offer::executors`], or comes earlier in the same launch.
    /// A submitted task that names its executor fails as invalid.
    pub fn on_executor(self, executor: TaskId) -> Self {
        self.change(|common| common.runner.executor = Some(executor))
    }
}

impl Offer {
    /// The framework's executors on this agent that can take tasks, by the ids that
    /// [`submit`](Framework::submit) or [`launch`](Self::launch) returned.
    pub fn executors(&self) -> Vec<TaskId> {
        self.read(|offer| offer.executors.iter().map(crate::state::first_attempt_id).collect())
    }
}

impl Framework {
    /// Sends up to 64 KiB to one of the framework's executors, which gets it at most once. It is
    /// lost if the executor has not been launched or has ended, or the master or agent is away.
    ///
    /// Fails, as [transient](Error::is_transient), while 1,024 messages wait to be sent.
    pub fn send_message(&self, executor: &TaskId, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        let data = data.into();
        self.shared.change(|state| state.send_message(executor, data))
    }
}
