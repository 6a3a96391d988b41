//! The tasks that the master knows: all live tasks, and a bounded history of those that have ended.

mod history;
mod kill;
mod resends;
mod sizing;
mod updates;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{Assignment, Order, Origin};
use allot_model::records::{Progress, Record, RecordKey, TaskRecord};
use allot_model::{Outcome, Reason, TaskEvent, TaskId, TaskKind, TaskState, TaskStatus, Time};
use foldhash::HashMap;

use self::history::History;
use self::resends::Resends;
use super::State;
use super::accounting::{Allocation, at_risk_since};
use crate::figures::Observation;
use crate::io::Happening;
use crate::settings::Settings;
use crate::table::{AgentKey, FrameworkKey};

pub(crate) struct Task {
    pub record: Arc<TaskRecord>,
    pub progress: Progress,
    /// The count of changes at which its latest status is durable.
    pub durable_at: u64,
    /// `None` once it has ended.
    pub agent: Option<AgentKey>,
    /// `None` once it is in the history.
    pub framework: Option<FrameworkKey>,
    /// Its number in the queue of resends, while one of its updates awaits acknowledgement.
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

    /// Whether it is being killed, with no more grace than a victim would get. A task with a longer
    /// grace period counts as staying, and can still be revoked.
    pub fn is_terminating(&self, settings: &Settings) -> bool {
        self.progress.kill.is_some() && self.grace() <= settings.max_revoke_grace
    }

    /// The order that tells its agent to kill it.
    pub fn kill_order(&self) -> Order {
        let task = self.record.spec.id.clone();
        match self.progress.kill_grace {
            Some(grace) => Order::KillWithin { task, grace },
            None => Order::Kill(task),
        }
    }

    /// Whether it has ended, and its framework has acknowledged every update.
    pub fn is_fully_acknowledged(&self) -> bool {
        self.state().is_ended() && self.progress.unacknowledged.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Tasks {
    /// Its order differs from run to run, so iterate over `ids` instead.
    pub rows: HashMap<TaskId, Box<Task>>,
    pub ids: BTreeMap<TaskId, ()>,
    pub by_name: BTreeMap<String, BTreeSet<TaskId>>,
    /// Tasks that have ended and are fully acknowledged.
    pub history: History,
    pub live: u64,
    pub resends: Resends,
}

impl Tasks {
    pub fn get(&self, id: &TaskId) -> Option<&Task> {
        self.rows.get(id).map(Box::as_ref)
    }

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

impl State {
    /// Stores a new task as staging, and books its resources on the agent.
    pub fn add_task(&mut self, framework: FrameworkKey, agent: AgentKey, record: Arc<TaskRecord>) {
        self.gate.put(Record::Task(record.clone()));
        if self.settings.has_archive {
            self.gate.report(Happening::Launched(record.clone()));
        }
        let task = Task { durable_at: self.gate.written(), ..Task::new(record) };
        self.track(task, framework, Some(agent));
    }

    pub fn start_task(
        &mut self,
        framework: FrameworkKey,
        agent: AgentKey,
        record: Arc<TaskRecord>,
    ) {
        let id = &record.spec.id;
        self.assign_user(agent, &record);
        self.add_task(framework, agent, record.clone());
        self.lift_suspension(framework);
        let waited = record.demand.as_ref().and_then(|key| self.lower_demand(framework, key));
        self.gate.observe(Observation::Launched { role: record.role.clone(), waited });
        if self.take_early_kill(framework, id) {
            let killed = TaskEvent::Ended(Outcome::Killed);
            self.advance(id, killed, Reason::KilledByFramework, "killed before it started");
        } else {
            self.send_launch(agent, id);
        }
    }

    pub fn send_launch(&mut self, agent: AgentKey, id: &TaskId) {
        let Task { record, framework, .. } = &*self.tasks.rows[id];
        let origin = framework.map(|framework| Origin {
            framework: record.framework.clone(),
            principal: record.principal.clone(),
            failover_timeout: self.frameworks.rows[framework].record.info.failover_timeout,
            role: record.role.clone(),
            offer: record.offer,
            demand: record.demand.clone(),
            priority: record.priority,
            overhead: record.overhead.clone(),
            overhead_policy: record.overhead_policy,
            launched_at: record.launched_at,
        });
        let assignment = Assignment {
            task: record.spec.clone(),
            framework: record.framework_name.clone(),
            resources: record.resources.clone(),
            overhead: if record.spec.policy().overcommits_overhead {
                record.overhead.clone()
            } else {
                record.overhead_policy.added(&record.overhead)
            },
            origin: origin.map(Box::new),
            secrets: Default::default(),
            volumes: self.volumes_of(record),
        };
        self.order_when_durable(agent, Order::Launch(Box::new(assignment)));
    }

    /// Links a task that is not in the history to its framework and, if it is alive, to its agent.
    pub(super) fn track(
        &mut self,
        mut task: Task,
        framework: FrameworkKey,
        agent: Option<AgentKey>,
    ) {
        let id = task.record.spec.id.clone();
        task.framework = Some(framework);
        task.agent = agent;
        if let Some(agent) = agent {
            let member = self.open_member(framework, &task.record.role);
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

    /// Lists the task as an executor for as long as it can take tasks.
    fn review_executor(&mut self, id: &TaskId, framework: FrameworkKey, agent: AgentKey) {
        let task = &self.tasks.rows[id];
        if task.record.spec.kind != TaskKind::Executor {
            return;
        }
        let executors = &mut self.agents.rows[agent].executors;
        if task.agent.is_some() && task.progress.kill.is_none() {
            executors.entry(framework).or_default().insert(id.clone());
        } else if executors.get_mut(&framework).is_some_and(|ids| ids.remove(id) && ids.is_empty())
        {
            executors.remove(&framework);
        }
        self.agent_freed(agent);
    }

    /// Like [`at_risk_since`], but an executor that checkpoints also covers its tasks.
    pub fn at_risk_since(&self, id: &TaskId) -> Option<Time> {
        let record = &self.tasks.rows[id].record;
        let executor = record.spec.executor().and_then(|id| self.tasks.rows.get(id));
        let is_covered = executor.is_some_and(|it| it.record.spec.checkpoints);
        at_risk_since(record).filter(|_| !is_covered)
    }

    /// Moves a task to the history, if it has ended and is fully acknowledged.
    fn retire_if_acknowledged(&mut self, id: &TaskId) {
        let task = self.tasks.get_mut(id);
        let is_done = task.is_fully_acknowledged();
        let Some(framework) = task.framework.take_if(|_| is_done) else { return };
        if task.record.spec.has_inputs() {
            Arc::make_mut(&mut task.record).spec.drop_inputs();
            self.gate.put(Record::Task(task.record.clone()));
        }
        self.frameworks.rows[framework].tasks.remove(id);
        self.tasks.history.push(&self.tasks.rows[id].record);
        self.trim_history();
    }

    pub(super) fn trim_history(&mut self) {
        while self.tasks.history.len() > self.settings.task_history
            && let Some(id) = self.tasks.history.pop()
        {
            self.tasks.remove(&id);
            self.gate.delete(RecordKey::Progress(id.clone()));
            self.gate.delete(RecordKey::Task(id));
        }
    }
}
