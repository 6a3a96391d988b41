//! Maps one framework's tasks and executors between their Mesos ids and Allot's, from the launch
//! until the end is acknowledged. All of it can be rebuilt from the core's records.

use std::collections::{BTreeSet, HashMap};

use allot_master::extension::Leader;
use allot_model::{AgentId, FrameworkName, Refusal, TaskId, TaskKind, TaskSpec};

use crate::translate::status::Names;
use crate::translate::task::executor_info;
use crate::wire::ExecutorInfo;

#[derive(Default)]
pub struct Tasks {
    rows: HashMap<TaskId, TrackedTask>,
    /// Allot's ids for each Mesos task id, the latest last. A Mesos id may be reused before the end
    /// of its previous use is acknowledged.
    by_task_id: HashMap<String, Vec<TaskId>>,
    /// The custom executors that are alive.
    executors: HashMap<(AgentId, String), TaskId>,
    groups: HashMap<String, BTreeSet<TaskId>>,
}

pub struct TrackedTask {
    pub names: Names,
    pub resources: allot_model::Resources,
    /// Set for a custom executor.
    pub executor: Option<Box<ExecutorInfo>>,
    pub is_command: bool,
    pub group: String,
    pub has_ended: bool,
    /// The sequence number of the update for the task's end, once that has been sent.
    pub last_sequence: Option<u64>,
}

impl Tasks {
    pub async fn load(leader: &Leader, framework: &FrameworkName) -> Result<Self, Refusal> {
        let mut all = Vec::new();
        let mut after = None;
        loop {
            let framework = framework.clone();
            let page = leader
                .read(move |core, _| Ok(core.tracked_tasks(framework.as_str(), after.as_ref())))
                .await?;
            let Some(last) = page.last() else { break };
            after = Some(last.record.spec.id.clone());
            all.extend(page);
        }
        all.sort_by_key(|it| it.record.launched_at);
        let mut tasks = Self::default();
        for task in all {
            tasks.add(&task.record.spec, task.record.agent.clone());
            if task.status.state.is_ended() {
                tasks.end(&task.record.spec.id);
            }
        }
        Ok(tasks)
    }

    pub fn add(&mut self, spec: &TaskSpec, agent: AgentId) {
        let names = Names::new(spec, agent);
        let id = spec.id.clone();
        let group = spec.gateway.as_ref().map(|it| it.group.clone()).unwrap_or_default();
        let executor = (spec.kind == TaskKind::Executor).then(|| Box::new(executor_info(spec)));
        if executor.is_some() {
            self.executors.insert((names.agent.clone(), names.executor.clone()), id.clone());
        } else {
            self.by_task_id.entry(names.task.clone()).or_default().push(id.clone());
        }
        if !group.is_empty() {
            self.groups.entry(group.clone()).or_default().insert(id.clone());
        }
        let task = TrackedTask {
            names,
            resources: spec.resources.clone(),
            executor,
            is_command: spec.kind == TaskKind::Command,
            group,
            has_ended: false,
            last_sequence: None,
        };
        self.rows.insert(id, task);
    }

    pub fn get(&self, id: &TaskId) -> Option<&TrackedTask> {
        self.rows.get(id)
    }

    pub fn live(&self) -> impl Iterator<Item = (&TaskId, &TrackedTask)> {
        self.rows.iter().filter(|(_, it)| !it.has_ended)
    }

    /// Each use of a task id that is still tracked, the latest first.
    pub fn uses_of(&self, task_id: &str) -> impl Iterator<Item = (&TaskId, &TrackedTask)> {
        let ids = self.by_task_id.get(task_id).into_iter().flatten().rev();
        ids.filter_map(|id| self.rows.get_key_value(id))
    }

    pub fn executor(&self, agent: &AgentId, executor_id: &str) -> Option<(&TaskId, &TrackedTask)> {
        self.rows.get_key_value(self.executors.get(&(agent.clone(), executor_id.into()))?)
    }

    /// The group's tasks that are alive.
    pub fn members(&self, group: &str) -> Vec<TaskId> {
        self.groups.get(group).into_iter().flatten().cloned().collect()
    }

    pub fn end(&mut self, id: &TaskId) -> Option<&mut TrackedTask> {
        let task = self.rows.get_mut(id)?;
        task.has_ended = true;
        let key = (task.names.agent.clone(), task.names.executor.clone());
        if self.executors.get(&key) == Some(id) {
            self.executors.remove(&key);
        }
        if self.groups.get_mut(&task.group).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
            self.groups.remove(&task.group);
        }
        Some(task)
    }

    pub fn remove(&mut self, id: &TaskId) -> Option<TrackedTask> {
        self.end(id);
        let task = self.rows.remove(id)?;
        if let Some(ids) = self.by_task_id.get_mut(&task.names.task) {
            ids.retain(|it| it != id);
            if ids.is_empty() {
                self.by_task_id.remove(&task.names.task);
            }
        }
        Some(task)
    }
}
