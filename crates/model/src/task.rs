//! What a framework asks an agent to run.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Enforcement, Invalid, Resources, TaskId, limits};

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
}

impl Command {
    /// A command that runs `argv` in the sandbox as the default user.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    fn texts(&self) -> impl Iterator<Item = &String> {
        let env = self.env.iter().flat_map(|(name, value)| [name, value]);
        self.argv.iter().chain(env).chain(&self.cwd).chain(&self.user)
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.argv.first().is_none_or(String::is_empty) {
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
        }
    }

    /// The bytes of text in the task, counting eight more for each string to cover its framing.
    pub fn text_bytes(&self) -> usize {
        let labels = self.labels.iter().flat_map(|(name, value)| [name, value]);
        self.command.texts().chain(labels).chain([&self.name]).map(|text| text.len() + 8).sum()
    }

    /// Checks that the task could be started, and that it is within the limits.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.resources.check_request()?;
        self.command.validate()?;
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
