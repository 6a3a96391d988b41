//! The life of a task that runs in a custom executor.
//!
//! A task is delivered to its executor once, after its record is stored and the executor's cgroup
//! has grown for it. The executor is told to forget the task's end only after that end is stored.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use allot_model::agent::Assignment;
use allot_model::{Outcome, Reason, Resources, TaskId, TaskKind, TaskState, TaskStatus, Time};
use allot_proto::v1::executor_event::Launch;

use super::executors::{Devices, Executor};
use super::{ExecutorEvent, Rejection, TaskTable, check_task};
use crate::formats::{InExecutorRecord, Limits};

/// An executor that misses a task's grace period is killed with all its tasks, so it always gets
/// some time to answer.
const MIN_GRACE: Duration = Duration::from_secs(1);
const MAX_ENDED_TASKS: usize = 10_000;

/// Whether the executor's cgroup has grown for a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Capacity {
    Needed,
    Resizing,
    Ready,
}

pub(super) struct ExecutorTask {
    /// Until it is delivered. A restarted agent cannot know, and assumes that it was.
    launch: Option<Box<Launch>>,
    cpu_millis: u64,
    mem_bytes: u64,
    pub disk_bytes: u64,
    pub devices: Devices,
    pub capacity: Capacity,
    time_limit: Option<Duration>,
    delivered_at: Option<Time>,
    pub grace: Duration,
    /// The grace period that came with the master's kill, if one did.
    requested_grace: Option<Duration>,
    pub kill_requested: bool,
    /// Whether a kill has been sent on the executor's current stream.
    pub is_kill_sent: bool,
    /// When the executor must have stopped the task.
    pub kill_deadline: Option<Time>,
}

impl ExecutorTask {
    pub fn new(
        record: &InExecutorRecord,
        resources: &Resources,
        launch: Option<Box<Launch>>,
    ) -> Self {
        Self {
            capacity: if launch.is_some() { Capacity::Needed } else { Capacity::Ready },
            launch,
            cpu_millis: resources.amounts().cpu_millis(),
            mem_bytes: resources.amounts().mem_bytes(),
            disk_bytes: resources.amounts().disk_bytes(),
            devices: resources.devices().clone(),
            time_limit: record.time_limit_millis.map(Duration::from_millis),
            delivered_at: record.delivered_unix_micros.map(Time::from_micros),
            grace: Duration::from_millis(record.grace_millis).max(MIN_GRACE),
            requested_grace: None,
            kill_requested: false,
            is_kill_sent: false,
            kill_deadline: None,
        }
    }

    pub fn is_delivered(&self) -> bool {
        self.launch.is_none()
    }

    pub fn add_to(&self, mut limits: Limits) -> Limits {
        limits.cpu_millis = limits.cpu_millis.saturating_add(self.cpu_millis);
        limits.mem_bytes = limits.mem_bytes.map(|bytes| bytes.saturating_add(self.mem_bytes));
        limits
    }

    /// A new grace period makes the kill be sent again.
    pub fn set_grace(&mut self, grace: Duration) {
        self.is_kill_sent &= self.requested_grace.replace(grace) == Some(grace);
        self.grace = grace.max(MIN_GRACE);
    }

    pub fn time_limit_at(&self) -> Option<Time> {
        Some(self.delivered_at? + self.time_limit?)
    }

    /// Whether its time limit, and not the master, is the reason to stop it.
    pub fn is_over_time(&self, now: Time) -> bool {
        !self.kill_requested && self.time_limit_at().is_some_and(|at| at <= now)
    }
}

/// The latest tasks that ended in executors. Their ids are refused.
#[derive(Default)]
pub(super) struct EndedTasks {
    executor_of: HashMap<TaskId, TaskId>,
    /// Oldest first.
    order: VecDeque<TaskId>,
    /// For each end that is not stored yet, the executor that waits for its acknowledgement.
    unacknowledged: HashMap<TaskId, TaskId>,
}

impl EndedTasks {
    fn insert(&mut self, id: TaskId, executor: TaskId) {
        if self.executor_of.insert(id.clone(), executor).is_none() {
            self.order.push_back(id);
        }
        if self.order.len() > MAX_ENDED_TASKS
            && let Some(oldest) = self.order.pop_front()
        {
            self.executor_of.remove(&oldest);
        }
    }
}

impl TaskTable {
    pub(super) fn launch_in_executor(&mut self, now: Time, assignment: Assignment) {
        let Assignment { task, resources, .. } = assignment;
        let TaskKind::InExecutor { executor, data } = &task.kind else { return };
        let checked = self.check_admission(&task.id).and_then(|()| {
            if self.executor_of(task.id.as_str()).is_some() {
                return Err(Rejection::reused_id());
            }
            check_task(&task, self.config.enforces)?;
            self.check_takes_tasks(executor)
        });
        let record = InExecutorRecord {
            executor: executor.to_string(),
            grace_millis: task.grace.as_millis() as u64,
            time_limit_millis: task.time_limit.map(|limit| limit.as_millis() as u64),
            delivered_unix_micros: None,
        };
        let launch = Launch {
            task_id: task.id.to_string(),
            name: task.name.clone(),
            resources: Some(resources.clone().into()),
            data: task.gateway.as_ref().map_or(data, |it| &it.annotation).to_vec(),
            labels: task.labels.clone(),
        };
        let entry = ExecutorTask::new(&record, &resources, Some(Box::new(launch)));
        self.insert(&task.id, resources).record.in_executor = Some(record);
        if let Err(Rejection { outcome, reason, message, .. }) = checked {
            self.end_executor_task(now, task.id.clone(), outcome, Some(reason), message);
        } else if let Some(executor) = self.executors.live.get_mut(executor) {
            executor.tasks.insert(task.id.clone(), entry);
            self.commits.launch_waits = true;
        }
    }

    fn check_takes_tasks(&self, executor: &TaskId) -> Result<(), Rejection> {
        let view = self.task(executor.as_str()).and_then(|task| task.executor);
        if view.is_some_and(|view| !view.is_stopping) {
            return Ok(());
        }
        let why = match self.executors.end_message(executor) {
            Some(cause) => format!("its executor {executor} has ended: {cause}"),
            None => format!("its executor {executor} has ended, or is being killed"),
        };
        Err(Rejection::new(Outcome::Dropped, Reason::ExecutorEnded, why))
    }

    /// The executor that a task runs in, or recently ran in.
    pub fn executor_of(&self, id: &str) -> Option<&str> {
        match self.tasks.get(id) {
            Some(task) => task.record.in_executor.as_ref().map(|it| it.executor.as_str()),
            None => self.executors.ended_tasks.executor_of.get(id).map(TaskId::as_str),
        }
    }

    pub(super) fn executor_task_mut(&mut self, id: &TaskId) -> Option<&mut ExecutorTask> {
        let executor = &self.tasks.get(id)?.record.in_executor.as_ref()?.executor;
        self.executors.live.get_mut(executor.as_str())?.tasks.get_mut(id)
    }

    /// Returns false unless the task is alive and in an executor. The next tick sends the kill.
    pub(super) fn kill_in_executor(&mut self, now: Time, id: &TaskId) -> bool {
        let Some(task) = self.executor_task_mut(id) else { return false };
        task.kill_requested = true;
        if !task.is_delivered() {
            let why = "killed before it started".into();
            self.end_executor_task(now, id.clone(), Outcome::Killed, None, why);
        }
        true
    }

    /// The gateway groups that cannot be delivered, because one of their tasks is not ready.
    pub(super) fn unready_groups(&self, executor: &Executor) -> HashSet<String> {
        let undelivered = executor.tasks.iter().filter(|(_, entry)| !entry.is_delivered());
        let groups = undelivered.filter_map(|(id, entry)| {
            let task = self.tasks.get(id)?;
            let group = &task.record.gateway.as_ref()?.group;
            let is_ready = task.is_stored && entry.capacity == Capacity::Ready;
            (!is_ready && !group.is_empty()).then(|| group.clone())
        });
        groups.collect()
    }

    /// Sends a subscribed executor the task's launch or kill, if either is due.
    pub(super) fn tick_executor_task(
        &mut self,
        now: Time,
        executor: &TaskId,
        id: &TaskId,
        entry: &mut ExecutorTask,
        unready_groups: &HashSet<String>,
    ) {
        if entry.delivered_at.is_none() {
            let Some(task) = self.tasks.get_mut(id) else { return };
            let group = task.record.gateway.as_ref().map(|it| it.group.clone()).unwrap_or_default();
            let is_ready = task.is_stored && entry.capacity == Capacity::Ready;
            if !is_ready || unready_groups.contains(&group) {
                return;
            }
            entry.delivered_at = Some(now);
            if let Some(record) = &mut task.record.in_executor
                && entry.time_limit.is_some()
            {
                record.delivered_unix_micros = Some(now.as_micros());
                self.commits.changed.insert(id.clone());
            }
            if let Some(launch) = entry.launch.take() {
                self.send_to_executor(executor, ExecutorEvent::Launch { launch, group });
            }
        }
        if (entry.kill_requested || entry.is_over_time(now)) && !entry.is_kill_sent {
            entry.is_kill_sent = true;
            let deadline = now + entry.grace;
            entry.kill_deadline = Some(entry.kill_deadline.map_or(deadline, |at| at.min(deadline)));
            let gateway = self.tasks.get(id).and_then(|task| task.record.gateway.as_ref());
            let kill = ExecutorEvent::Kill {
                task: gateway.map_or_else(|| id.to_string(), |it| it.task_id.clone()),
                grace: entry.grace,
                requested_grace: entry.requested_grace,
            };
            self.send_to_executor(executor, kill);
        }
    }

    /// A native executor reports the state of a task. Fails if the task was not delivered to it.
    pub fn on_executor_update(
        &mut self,
        now: Time,
        executor: &TaskId,
        id: TaskId,
        state: TaskState,
        message: String,
    ) -> Result<(), String> {
        if let Some(task) = self.task(id.as_str()) {
            let record = task.record;
            let is_own = self.executor_of(id.as_str()) == Some(executor.as_str());
            if !is_own || !(task.is_delivered || record.ended) {
                return Err(format!("task {id} was not handed to executor {executor}"));
            }
            if !record.ended {
                if !record.started {
                    self.report(TaskStatus::new(id.clone(), 1, TaskState::Running, now));
                }
                if state.is_ended() {
                    let status = TaskStatus::new(id.clone(), 2, state, now).with_message(message);
                    self.on_reported_end(status);
                }
            }
        }
        if state.is_ended() {
            self.executors.ended_tasks.unacknowledged.insert(id.clone(), executor.clone());
            if !self.commits.is_pending(&id) {
                self.acknowledge_end_to_executor(&id);
            }
        }
        Ok(())
    }

    /// The executor says that the task has ended. One that it killed for its time limit has failed.
    pub(super) fn on_reported_end(&mut self, mut status: TaskStatus) {
        let entry = self.executor_task_mut(&status.task);
        if status.state == TaskState::Ended(Outcome::Killed)
            && entry.is_some_and(|entry| entry.is_over_time(status.time))
        {
            status.state = TaskState::Ended(Outcome::Failed);
            let why = "it ran past its time limit, and its executor stopped it";
            status = status.because(Reason::TimeLimit, why);
        }
        self.close_executor_task(status);
    }

    /// Call this once the task's end is stored.
    pub(super) fn acknowledge_end_to_executor(&mut self, id: &TaskId) {
        if let Some(executor) = self.executors.ended_tasks.unacknowledged.remove(id) {
            let event = ExecutorEvent::Acknowledged { task: id.to_string(), tag: Vec::new() };
            self.send_to_executor(&executor, event);
        }
    }

    /// The executor has subscribed, and does not have a task that it may have been sent.
    pub(super) fn end_missing_task(&mut self, now: Time, id: TaskId) {
        let (outcome, why) = if self.tasks.get(&id).is_some_and(|task| task.record.started) {
            (Outcome::Lost, "its executor subscribed again, and no longer has it")
        } else {
            (Outcome::Dropped, "the stream to its executor broke before it was handed over")
        };
        self.end_executor_task(now, id, outcome, None, why.into());
    }

    /// Ends a task on the agent's own decision.
    pub(super) fn end_executor_task(
        &mut self,
        now: Time,
        id: TaskId,
        outcome: Outcome,
        reason: Option<Reason>,
        message: String,
    ) {
        // Always update 2. The master may have a start, update 1, that a crash made the agent
        // forget.
        let mut status =
            TaskStatus::new(id, 2, TaskState::Ended(outcome), now).with_message(message);
        status.reason = reason;
        self.close_executor_task(status);
    }

    fn close_executor_task(&mut self, mut status: TaskStatus) {
        let executor = self.executor_of(status.task.as_str());
        let Some(executor) = executor.and_then(|it| it.parse::<TaskId>().ok()) else { return };
        if let Some(executor) = self.executors.live.get_mut(&executor) {
            executor.tasks.remove(&status.task);
        }
        self.executors.ended_tasks.insert(status.task.clone(), executor);
        status.output_bytes = Some(0);
        self.report(status);
    }
}
