//! The agent's Mesos tasks as Mesos sees them: each command or executor is a container with a
//! sandbox.

use allot_agent::gateway::{AgentHandle, GatewayRecord, TaskTable, TaskView};
use allot_model::{AgentId, Resources, TaskId};
use serde::Serialize;

use crate::http::Failure;
use crate::translate::resources;
use crate::wire::TaskState;
use crate::wire::v0::{Flat, Value};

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

#[derive(Serialize)]
pub struct Task {
    pub id: String,
    name: String,
    framework_id: String,
    executor_id: String,
    slave_id: String,
    state: TaskState,
    resources: Flat,
}

/// An agent shows a set of devices as their number, where the master lists their names.
pub fn flat(all: &Resources) -> Flat {
    let mut flat = resources::flat(all);
    for name in all.devices().keys() {
        let count = resources::scalar(name, all.amounts().get(name));
        flat.insert(name.to_string(), Value::Number(count));
    }
    flat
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
    fn of(agent: &AgentId, view: TaskView) -> Option<Self> {
        let gateway = view.record.gateway.as_ref()?;
        // Mesos leaves `executor_id` empty for a command that is its own executor.
        let is_own = view.record.in_executor.is_none() && gateway.executor_id == gateway.task_id;
        Some(Self {
            id: gateway.task_id.clone(),
            name: gateway.name.clone(),
            framework_id: gateway.framework.clone(),
            executor_id: if is_own { String::new() } else { gateway.executor_id.clone() },
            slave_id: agent.to_string(),
            resources: flat(&view.record.resources),
            state: match (view.kill_requested, view.record.started) {
                (true, _) => TaskState::TaskKilling,
                (false, true) => TaskState::TaskRunning,
                (false, false) => TaskState::TaskStaging,
            },
        })
    }
}

impl Container {
    fn of(agent: &AgentId, table: &TaskTable, view: TaskView) -> Option<Self> {
        let members = || table.tasks_in(view.id).chain([view]);
        let tasks = members().filter(|it| it.executor.is_none());
        Some(Self {
            sandbox: Sandbox::of(view).filter(|it| !it.has_ended)?,
            is_executor: view.executor.is_some(),
            description: view.record.gateway.as_ref()?.annotation.clone(),
            resources: resources::sum(members().map(|it| &it.record.resources)),
            tasks: tasks.filter_map(|it| Task::of(agent, it)).collect(),
        })
    }
}

pub async fn containers(agent: &AgentHandle) -> Result<Vec<Container>, Failure> {
    let id = agent.info().id.clone();
    let found = agent.with_state(move |state| {
        let table = state.table();
        table.tasks().filter_map(|task| Container::of(&id, table, task)).collect()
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
