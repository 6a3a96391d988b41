//! One task as a framework launches it: a template, with an id and who runs it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::{Command, GatewayTask, Invalid, Resources, TaskId, TaskPolicy, TaskTemplate, limits};

/// Who runs a task.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskKind {
    /// The agent runs its command.
    #[default]
    Command,
    /// The agent runs its command, which is a custom executor. That holds its own resources for as
    /// long as it lives, and runs the framework's [`InExecutor`](Self::InExecutor) tasks.
    Executor,
    /// A custom executor runs it. Its resources are added to the executor's limits until it ends.
    /// It has no command, files or health check of its own.
    InExecutor {
        /// The executor's task. It is alive, on the same agent and of the same framework.
        executor: TaskId,
        /// Tells the executor what to do.
        data: Arc<[u8]>,
    },
}

/// Everything that describes one task. It dereferences to its template, so `spec.command` is
/// `spec.template.command`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskSpec {
    /// Unique in the cluster.
    pub id: TaskId,
    /// Shown in listings. It may be empty, and need not be unique.
    pub name: String,
    /// Who runs it.
    pub kind: TaskKind,
    /// What it runs, what it needs and how it is supervised.
    pub template: TaskTemplate,
    /// Set if a gateway submitted it on behalf of another API.
    #[doc(hidden)]
    pub gateway: Option<Box<GatewayTask>>,
}

impl Deref for TaskSpec {
    type Target = TaskTemplate;

    #[inline]
    fn deref(&self) -> &TaskTemplate {
        &self.template
    }
}

impl DerefMut for TaskSpec {
    #[inline]
    fn deref_mut(&mut self) -> &mut TaskTemplate {
        &mut self.template
    }
}

impl TaskSpec {
    /// The grace period of a task that states none.
    pub const DEFAULT_GRACE: std::time::Duration = TaskTemplate::DEFAULT_GRACE;

    /// A task with no name, and with every option at its default.
    pub fn new(id: TaskId, resources: Resources, command: Command) -> Self {
        Self::from_template(id, TaskTemplate::new(resources, command))
    }

    /// A task with no name, which the agent runs as a command.
    pub fn from_template(id: TaskId, template: TaskTemplate) -> Self {
        Self { id, name: String::new(), kind: TaskKind::Command, template, gateway: None }
    }

    /// The bytes of text in the task, counting eight more for each string to cover its framing.
    #[doc(hidden)]
    pub fn text_bytes(&self) -> usize {
        self.template.text_bytes() + self.name.len() + 8
    }

    /// The bytes of file content and executor data that travel with the task.
    #[doc(hidden)]
    pub fn payload_bytes(&self) -> usize {
        let data = if let TaskKind::InExecutor { data, .. } = &self.kind { data.len() } else { 0 };
        let annotation = self.gateway.as_ref().map_or(0, |it| it.annotation.len());
        data + annotation + self.template.payload_bytes()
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

    /// Whether [`drop_inputs`](Self::drop_inputs) would drop anything.
    #[doc(hidden)]
    pub fn has_inputs(&self) -> bool {
        self.template.has_inputs() || self.payload_bytes() != 0
    }

    /// Drops what is needed only to start the task. Those fields are large, and may hold secrets.
    #[doc(hidden)]
    pub fn drop_inputs(&mut self) {
        self.template.drop_inputs();
        self.gateway.iter_mut().for_each(|it| it.annotation = Arc::default());
        if let TaskKind::InExecutor { data, .. } = &mut self.kind {
            *data = Arc::default();
        }
    }

    /// Checks that the task could be started, and that it is within the limits.
    pub fn validate(&self) -> Result<(), Invalid> {
        let is_empty_executor = self.kind == TaskKind::Executor && self.resources.is_empty();
        if !(is_empty_executor && self.policy().allows_empty_executor) {
            self.resources.check_request()?;
        }
        self.template.validate_options(self.executor().is_none())?;
        if self.name.len() > limits::NAME_BYTES || self.name.contains(char::is_control) {
            let why = format!("use up to {} bytes, and no control character", limits::NAME_BYTES);
            return Err(Invalid::value("task name", &self.name, why));
        }
        self.template.check_size(self.text_bytes(), self.payload_bytes())
    }
}
