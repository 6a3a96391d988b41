//! What a framework asks an agent to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::{
    Enforcement, File, GatewayTask, HealthCheck, Invalid, Resources, TaskId, TaskPolicy, limits,
};

/// A program and the setting in which it starts. No shell is involved.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// The program, then its arguments. A program without a `/` is looked up in the task's `PATH`.
    pub argv: Vec<String>,
    /// Added to the few variables that the agent sets.
    pub env: BTreeMap<String, String>,
    /// The working directory. The default is the sandbox, where a relative path also starts.
    pub cwd: Option<String>,
    /// One of the agent's permitted users. The default is its first.
    pub user: Option<String>,
    /// What is executed in place of the first word of `argv`, which the program then only sees as
    /// its name.
    pub program: Option<String>,
}

impl Command {
    /// A command that runs `argv` in the sandbox as the default user.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    fn texts(&self) -> impl Iterator<Item = &String> {
        let env = self.env.iter().flat_map(|(name, value)| [name, value]);
        self.argv.iter().chain(env).chain(&self.cwd).chain(&self.user).chain(&self.program)
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.argv.is_empty() || self.program.as_ref().unwrap_or(&self.argv[0]).is_empty() {
            return Err(Invalid::new("the command is empty; name a program to run"));
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(Invalid::value("variable name", name, "it is empty or holds '='"));
        }
        if self.texts().any(|text| text.contains('\0')) {
            return Err(Invalid::new("the command or its environment holds a NUL byte"));
        }
        Ok(())
    }
}

/// Who runs a task.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskKind {
    /// The agent runs its command.
    #[default]
    Command,
    /// The agent runs its command, which is a custom executor: it holds its own resources for as
    /// long as it lives, and runs the framework's tasks of the next kind.
    Executor,
    /// A custom executor runs it, and has its resources for that long. It has no command, files or
    /// health check of its own.
    InExecutor {
        /// The executor's task. It is alive, on the same agent and of the same framework.
        executor: TaskId,
        /// Tells the executor what to do.
        data: Arc<[u8]>,
    },
}

/// Everything that describes one task.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskSpec {
    /// Unique in the cluster.
    pub id: TaskId,
    /// For people. It may be empty, and need not be unique.
    pub name: String,
    /// What the task needs. Ports and devices given by count are picked from the offer.
    pub resources: Resources,
    /// What to run.
    pub command: Command,
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// The task is refused on an agent that does not enforce these limits.
    pub requires: Enforcement,
    /// The framework's own notes, shown in listings.
    pub labels: BTreeMap<String, String>,
    /// Who runs it.
    pub kind: TaskKind,
    /// Whether its cpus are a hard cap, and not only a weight.
    pub cpu_cap: bool,
    /// After running this long it is killed, and has failed.
    pub time_limit: Option<Duration>,
    /// Whether it loses little if it is stopped and run again. It may then be revoked for a fair
    /// share however long it has run. On an executor, this covers its tasks.
    pub checkpoints: bool,
    /// Whether it waits for the reader of its output, as it would on a pipe.
    pub backpressure: bool,
    /// How the agent tells whether it is well.
    pub health: Option<Box<HealthCheck>>,
    /// Put into its sandbox before it starts, in order.
    pub files: Vec<File>,
    /// Set if a gateway submitted it on behalf of another API.
    #[doc(hidden)]
    pub gateway: Option<Box<GatewayTask>>,
}

impl TaskSpec {
    /// The grace period of a task that states none.
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

    /// A task with no name, labels or required limits.
    pub fn new(id: TaskId, resources: Resources, command: Command) -> Self {
        Self {
            id,
            name: String::new(),
            resources,
            command,
            grace: Self::DEFAULT_GRACE,
            requires: Enforcement::default(),
            labels: BTreeMap::new(),
            kind: TaskKind::Command,
            cpu_cap: false,
            time_limit: None,
            checkpoints: false,
            backpressure: false,
            health: None,
            files: Vec::new(),
            gateway: None,
        }
    }

    /// The bytes of text in the task, counting eight more for each string to cover its framing.
    #[doc(hidden)]
    pub fn text_bytes(&self) -> usize {
        let labels = self.labels.iter().flat_map(|(name, value)| [name, value]);
        let features = self
            .files
            .iter()
            .flat_map(File::texts)
            .chain(self.health.iter().flat_map(|it| it.texts()));
        let texts = self.command.texts().chain(labels).chain([&self.name]).chain(features);
        texts.map(|text| text.len() + 8).sum()
    }

    /// The bytes of file content and executor data that travel with the task.
    #[doc(hidden)]
    pub fn payload_bytes(&self) -> usize {
        let data = if let TaskKind::InExecutor { data, .. } = &self.kind { data.len() } else { 0 };
        let annotation = self.gateway.as_ref().map_or(0, |it| it.annotation.len());
        data + annotation + self.files.iter().map(|file| file.content().len()).sum::<usize>()
    }

    /// The options that its gateway has set, if it has one.
    #[doc(hidden)]
    pub fn policy(&self) -> TaskPolicy {
        self.gateway.as_ref().map(|it| it.policy).unwrap_or_default()
    }

    /// The custom executor that runs it, if one does.
    pub fn executor(&self) -> Option<&TaskId> {
        if let TaskKind::InExecutor { executor, .. } = &self.kind { Some(executor) } else { None }
    }

    /// Whether it holds anything that only its start needs.
    #[doc(hidden)]
    pub fn has_inputs(&self) -> bool {
        !self.command.env.is_empty() || !self.files.is_empty() || self.payload_bytes() != 0
    }

    /// Drops what only its start needs, which is both its bulk and where secrets are.
    #[doc(hidden)]
    pub fn drop_inputs(&mut self) {
        self.command.env.clear();
        self.files.clear();
        self.gateway.iter_mut().for_each(|it| it.annotation = Arc::default());
        if let TaskKind::InExecutor { data, .. } = &mut self.kind {
            *data = Arc::default();
        }
    }

    fn validate_features(&self) -> Result<(), Invalid> {
        if self.executor().is_none() {
            self.command.validate()?;
        } else if self.command != Command::default()
            || !self.files.is_empty()
            || self.health.is_some()
            || self.cpu_cap
        {
            return Err(Invalid::new(
                "a task in an executor has no command, files, health check or CPU cap; give them to the executor",
            ));
        }
        if self.cpu_cap && self.resources.amounts().cpu_millis() < 10 {
            return Err(Invalid::new("a CPU cap needs at least 0.01 cpus"));
        }
        if self.time_limit.is_some_and(|limit| limit.as_millis() == 0 || limit > limits::TIMEOUT) {
            return Err(Invalid::new("a time limit is from 1ms to a year"));
        }
        self.health.iter().try_for_each(|health| health.validate(&self.resources))?;
        Invalid::unless_within("files", self.files.len(), limits::FILES)?;
        self.files.iter().try_for_each(File::validate)?;
        Invalid::unless_within(
            "bytes sent along with the task",
            self.payload_bytes(),
            limits::PAYLOAD_BYTES,
        )
    }

    /// Checks that the task could be started, and that it is within the limits.
    pub fn validate(&self) -> Result<(), Invalid> {
        let is_empty_executor = self.kind == TaskKind::Executor && self.resources.is_empty();
        if !(is_empty_executor && self.policy().allows_empty_executor) {
            self.resources.check_request()?;
        }
        self.validate_features()?;
        if self.name.len() > limits::NAME_BYTES || self.name.contains(char::is_control) {
            let why = format!("use up to {} bytes, and no control character", limits::NAME_BYTES);
            return Err(Invalid::value("task name", &self.name, why));
        }
        if self.grace > limits::GRACE {
            return Err(Invalid::new("the grace period is longer than the limit of 24 hours"));
        }
        let what = "bytes in the task's command, environment and labels";
        Invalid::unless_within(what, self.text_bytes(), limits::TASK_BYTES)
    }
}
