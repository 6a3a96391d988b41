//! The agent's Mesos tasks as Mesos sees them: each command or executor is a container with a sandbox.

use allot_agent::gateway::{AgentHandle, GatewayRecord, TaskTable, TaskView};
use allot_model::{Resources, TaskId};

use crate::http::Failure;
use crate::wire::TaskState;

/// The directory of a command or an executor.
#[derive(Clone)]
pub struct Sandbox {
    /// Allot's id for the command or executor.
    pub id: TaskId,
    pub framework: String,
    pub executor: String,
    /// Who launched it, in a cluster with credentials.
    pub principal: Option<String>,
    pub has_ended: bool,
}

/// A live command or executor.
pub struct Container {
    pub sandbox: Sandbox,
    pub is_executor: bool,
    /// An encoded `Description`. It may contain an environment.
    pub description: Vec<u8>,
    /// Including its tasks' resources and its overhead.
    pub resources: Resources,
    /// A command has itself as its only task.
    pub tasks: Vec<Task>,
}

pub struct Task {
    pub id: String,
    pub name: String,
    pub resources: Resources,
    pub state: TaskState,
}

impl Sandbox {
    fn new(id: &TaskId, record: &GatewayRecord, has_ended: bool) -> Self {
        Self {
            id: id.clone(),
            framework: record.framework.clone(),
            executor: record.executor_id.clone(),
            principal: record.principal.clone(),
            has_ended,
        }
    }

    fn of(TaskView { id, record, .. }: TaskView) -> Option<Self> {
        let gateway = record.gateway.as_ref().filter(|_| record.in_executor.is_none())?;
        Some(Self::new(id, gateway, record.ended))
    }
}

impl Task {
    fn of(view: TaskView) -> Option<Self> {
        let gateway = view.record.gateway.as_ref()?;
        Some(Self {
            id: gateway.task_id.clone(),
            name: gateway.name.clone(),
            resources: view.record.resources.clone(),
            state: match (view.kill_requested, view.record.started) {
                (true, _) => TaskState::TaskKilling,
                (false, true) => TaskState::TaskRunning,
                (false, false) => TaskState::TaskStaging,
            },
        })
    }
}

impl Container {
    fn of(table: &TaskTable, view: TaskView) -> Option<Self> {
        let mut container = Self {
            sandbox: Sandbox::of(view).filter(|it| !it.has_ended)?,
            is_executor: view.executor.is_some(),
            description: view.record.gateway.as_ref()?.annotation.clone(),
            resources: view.record.resources.clone(),
            tasks: table.tasks_in(view.id).filter_map(Task::of).collect(),
        };
        container.tasks.iter().for_each(|task| container.resources += &task.resources);
        if !container.is_executor {
            container.tasks.extend(Task::of(view));
        }
        Some(container)
    }
}

pub async fn containers(agent: &AgentHandle) -> Result<Vec<Container>, Failure> {
    let found = agent.with_state(|state| {
        let table = state.table();
        table.tasks().filter_map(|task| Container::of(table, task)).collect()
    });
    Ok(found.await?)
}

/// The sandboxes of ended tasks come first, oldest first.
pub async fn sandboxes(agent: &AgentHandle) -> Result<Vec<Sandbox>, Failure> {
    let found = agent.with_state(|state| {
        let table = state.table();
        let retired = table.retired.gateway_records().map(|(id, it)| Sandbox::new(id, it, true));
        let mut all: Vec<_> = retired.chain(table.tasks().filter_map(Sandbox::of)).collect();
        all.sort_by_key(|it| !it.has_ended);
        all
    });
    Ok(found.await?)
}
