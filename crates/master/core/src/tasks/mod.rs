//! The tasks that the master knows: the live ones, and a bounded history of the rest.

mod defaults;
mod executors;
mod kill;
mod launch;
mod reconcile;
mod resends;
mod updates;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::Order;
use allot_model::records::{Progress, Record, RecordKey, TaskRecord};
use allot_model::{TaskId, TaskKind, TaskState, TaskStatus};
use foldhash::HashMap;

use self::resends::Resends;
use crate::agents::Allocation;
use crate::table::{AgentKey, FrameworkKey};
use crate::{Core, Settings};

pub(crate) struct Task {
    pub record: Arc<TaskRecord>,
    pub progress: Progress,
    /// The count of changes at which its latest status is durable.
    pub durable_at: u64,
    /// Until it has ended.
    pub agent: Option<AgentKey>,
    /// Until it is history.
    pub framework: Option<FrameworkKey>,
    /// Its number among the resends, while an update of it is out.
    pub resend: Option<u64>,
}

impl Task {
    /// A task that is staging, and tied to nothing yet.
    pub fn new(record: Arc<TaskRecord>) -> Self {
        let id = record.spec.id.clone();
        let progress = Progress {
            latest: TaskStatus::new(id, 0, TaskState::Staging, record.launched_at),
            unacknowledged: VecDeque::new(),
            kill: None,
            kill_grace: None,
            relayed: 0,
            started_at: None,
        };
        Self { record, progress, durable_at: 0, agent: None, framework: None, resend: None }
    }

    pub fn state(&self) -> TaskState {
        self.progress.latest.state
    }

    /// The time between its SIGTERM and its SIGKILL.
    pub fn grace(&self) -> Duration {
        self.progress.kill_grace.unwrap_or(self.record.spec.grace)
    }

    /// Whether it is being killed, with no more grace than a victim would get. With more, it still
    /// counts as staying, and can be revoked.
    pub fn is_terminating(&self, settings: &Settings) -> bool {
        self.progress.kill.is_some() && self.grace() <= settings.max_revoke_grace
    }

    /// What tells its agent to kill it.
    pub fn kill_order(&self) -> Order {
        let task = self.record.spec.id.clone();
        match self.progress.kill_grace {
            Some(grace) => Order::KillWithin { task, grace },
            None => Order::Kill(task),
        }
    }

    /// Whether it has ended and nobody is still to be told.
    pub fn is_fully_acknowledged(&self) -> bool {
        self.state().is_ended() && self.progress.unacknowledged.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Tasks {
    /// Its order differs from run to run, so whatever walks the tasks goes by `ids`.
    pub rows: HashMap<TaskId, Box<Task>>,
    pub ids: BTreeMap<TaskId, ()>,
    pub by_name: BTreeMap<String, BTreeSet<TaskId>>,
    /// Settled tasks, oldest first.
    pub history: VecDeque<TaskId>,
    pub live: u64,
    pub resends: Resends,
}

impl Tasks {
    pub fn get_mut(&mut self, id: &TaskId) -> &mut Task {
        self.rows.get_mut(id).expect("an id is forgotten when its task is removed")
    }

    pub fn add(&mut self, task: Task) {
        let spec = &task.record.spec;
        if let Some(ids) = self.by_name.get_mut(&spec.name) {
            ids.insert(spec.id.clone());
        } else if !spec.name.is_empty() {
            self.by_name.insert(spec.name.clone(), [spec.id.clone()].into());
        }
        self.ids.insert(spec.id.clone(), ());
        self.rows.insert(spec.id.clone(), Box::new(task));
    }

    fn remove(&mut self, id: &TaskId) {
        let Some(task) = self.rows.remove(id) else { return };
        self.ids.remove(id);
        let name = &task.record.spec.name;
        if self.by_name.get_mut(name).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
            self.by_name.remove(name);
        }
    }
}

impl Core {
    /// Ties a task that is not settled to its framework and, if it is alive, to its agent.
    pub(crate) fn track(
        &mut self,
        mut task: Task,
        framework: FrameworkKey,
        agent: Option<AgentKey>,
    ) {
        let id = task.record.spec.id.clone();
        task.framework = Some(framework);
        task.agent = agent;
        if let Some(agent) = agent {
            let member = self.member(framework, &task.record.role);
            self.add_allocation(
                agent,
                id.clone(),
                Allocation {
                    terminating: task.is_terminating(&self.settings),
                    ..Allocation::of(&task.record, member)
                },
            );
            self.count_task(framework, task.record.demand.as_ref(), agent, true);
            self.note_launch(framework, member, task.record.resources.amounts());
            self.count_live_task(framework, true);
        }
        self.frameworks.rows[framework].tasks.insert(id.clone());
        let executor_on = agent.filter(|_| task.record.spec.kind == TaskKind::Executor);
        self.tasks.add(task);
        executor_on.into_iter().for_each(|agent| self.review_executor(&id, framework, agent));
    }

    /// Moves a task to history if it is settled.
    fn retire_if_acknowledged(&mut self, id: &TaskId) {
        let task = self.tasks.get_mut(id);
        let settled = task.is_fully_acknowledged();
        let Some(framework) = task.framework.take_if(|_| settled) else { return };
        if task.record.spec.has_inputs() {
            Arc::make_mut(&mut task.record).spec.drop_inputs();
            self.gate.put(Record::Task(task.record.clone()));
        }
        self.frameworks.rows[framework].tasks.remove(id);
        self.tasks.history.push_back(id.clone());
        self.trim_history();
    }

    pub(crate) fn trim_history(&mut self) {
        while self.tasks.history.len() > self.settings.task_history
            && let Some(id) = self.tasks.history.pop_front()
        {
            self.tasks.remove(&id);
            self.gate.delete(RecordKey::Progress(id.clone()));
            self.gate.delete(RecordKey::Task(id));
        }
    }
}
