//! The life of a custom executor: its subscription, the size of its cgroup, and how it is stopped.
//!
//! An executor's cgroup grows and shrinks with its tasks. The agent kills an executor that does not
//! subscribe, does not stop a task when told to, or does not free the memory of an ended task.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::mem::{replace, take};
use std::time::Duration;

use allot_model::units::format_size_rounded;
use allot_model::{DeviceName, Outcome, Reason, ResourceName, TaskId, TaskState, TaskStatus, Time};
use allot_proto::v1::executor_event;
use tracing::warn;

use super::executor_tasks::{Capacity, EndedTasks, ExecutorTask};
use super::{Rejection, Task, TaskRecord, TaskTable};
use crate::formats::{ExecutorRecord, ForcedKill, Launch, Layout, Limits, Request};

/// Live executors on one agent.
pub const MAX_EXECUTORS: usize = 256;
const RESIZE_RETRY: Duration = Duration::from_millis(250);

pub(super) type Devices = BTreeMap<ResourceName, BTreeSet<DeviceName>>;

/// The rules that differ between executor protocols.
#[derive(Clone, Copy, Debug)]
pub struct ExecutorPolicy {
    /// The variable that tells an executor where to connect. Error messages name it.
    pub endpoint_variable: &'static str,
    /// If set, killing an executor first sends it [`ExecutorEvent::Shutdown`] and waits for its
    /// grace period. It then gets SIGTERM, and SIGKILL after this much longer.
    pub grace_after_shutdown: Option<Duration>,
    /// The executor has the executor timeout, on top of a task's grace period, to stop that task.
    pub tolerates_slow_kills: bool,
    /// When the executor runs out of memory, its tasks fail with that reason too.
    pub tasks_share_out_of_memory: bool,
    /// The executor's disk limit stays at its peak when its tasks end.
    pub disk_limit_never_shrinks: bool,
}

impl ExecutorPolicy {
    /// For executors that speak `executor.proto`.
    pub const NATIVE: Self = Self {
        endpoint_variable: "ALLOT_EXECUTOR_SOCKET",
        grace_after_shutdown: None,
        tolerates_slow_kills: false,
        tasks_share_out_of_memory: false,
        disk_limit_never_shrinks: false,
    };
}

/// What an executor is told, whichever protocol it speaks. Under a gateway, `task` is the id that
/// the gateway's API uses.
#[derive(Debug)]
pub enum ExecutorEvent {
    Subscribed,
    /// The tasks of one gateway group are sent one after another. `group` is empty outside a group.
    Launch {
        launch: Box<executor_event::Launch>,
        group: String,
    },
    Kill {
        task: String,
        grace: Duration,
        /// The grace period that came with the kill, if one did.
        requested_grace: Option<Duration>,
    },
    /// The executor may forget an update. `tag` is the gateway's id for it, and otherwise empty.
    Acknowledged {
        task: String,
        tag: Vec<u8>,
    },
    Message(Vec<u8>),
    Shutdown,
}

/// Work for the daemon, on behalf of the executor with this id.
pub enum ExecutorCommand {
    Send(TaskId, ExecutorEvent),
    /// Answer with [`TaskTable::resized`]. Until then the executor gets no other resize.
    Resize(TaskId, Box<Resize>),
    /// The executor has ended. Close its stream.
    Close(TaskId),
}

/// What an executor needs for itself and its current tasks.
#[derive(Clone)]
pub struct Resize {
    pub limits: Limits,
    /// Set if the cgroup's limits must change.
    pub cgroups: Option<Layout>,
    /// The executor's pid and all its devices, if the devices may have changed.
    pub devices: Option<(i32, Devices)>,
}

pub enum ResizeResult {
    Done,
    /// The memory limit could not be lowered, because the executor uses this many bytes.
    MemoryInUse(u64),
    Failed(String),
}

#[derive(Default)]
pub(super) struct Executors {
    pub live: BTreeMap<TaskId, Executor>,
    pub ended_tasks: EndedTasks,
    /// Why the latest executors ended or were refused, for tasks that arrive just too late.
    end_messages: VecDeque<(TaskId, String)>,
}

#[derive(Default)]
pub(super) struct Executor {
    /// Its live tasks.
    pub tasks: BTreeMap<TaskId, ExecutorTask>,
    pub is_subscribed: bool,
    pub has_subscribed: bool,
    pub shutdown: Option<Shutdown>,
    /// Since when it has been running without a subscription.
    unsubscribed_since: Option<Time>,
    /// The limits that its cgroup is known to have.
    limits: Option<Limits>,
    /// The devices that it is known to have.
    devices: Option<Devices>,
    resizing: Option<Resize>,
    retry_resize_at: Option<Time>,
    /// Since when it has used more memory than it is allocated, and how many bytes it uses.
    over_memory: Option<(Time, u64)>,
}

/// See [`ExecutorPolicy::grace_after_shutdown`].
pub(super) struct Shutdown {
    deadline: Time,
    /// Whether the event has been sent on the executor's current stream.
    is_sent: bool,
}

impl Executors {
    pub fn recover(tasks: &BTreeMap<TaskId, Task>) -> Self {
        let mut executors = Self::default();
        let live = || tasks.iter().filter(|(_, task)| !task.record.ended);
        for (id, _) in live().filter(|(_, task)| task.record.executor.is_some()) {
            executors.live.insert(id.clone(), Executor::default());
        }
        for (id, Task { record, .. }) in live() {
            if let Some(in_executor) = &record.in_executor
                && let Some(executor) = executors.live.get_mut(in_executor.executor.as_str())
            {
                let task = ExecutorTask::new(in_executor, &record.resources, None);
                executor.tasks.insert(id.clone(), task);
            }
        }
        executors
    }

    /// If the launch is of an executor, adds it and returns its record.
    pub fn admit(
        &mut self,
        id: &TaskId,
        launch: &Launch,
    ) -> Result<Option<ExecutorRecord>, Rejection> {
        let Some(secret) = launch.executor_secret.clone() else { return Ok(None) };
        if self.live.len() >= MAX_EXECUTORS {
            let why = format!("this agent has its limit of {MAX_EXECUTORS} executors");
            return Err(Rejection::agent_fault(why));
        }
        self.live.insert(id.clone(), Executor::default());
        let has_own_dev = launch.containment.as_ref().is_some_and(|it| it.has_own_dev);
        Ok(Some(ExecutorRecord { secret, limits: launch.limits, forced_kill: None, has_own_dev }))
    }

    pub fn remember_end(&mut self, status: &TaskStatus) {
        if self.end_messages.len() == MAX_EXECUTORS {
            self.end_messages.pop_front();
        }
        self.end_messages.push_back((status.task.clone(), status.message.clone()));
    }

    pub fn end_message(&self, executor: &TaskId) -> Option<&str> {
        self.end_messages.iter().rfind(|(id, _)| id == executor).map(|(_, why)| why.as_str())
    }
}

impl Executor {
    pub fn task_disk_bytes(&self) -> u64 {
        self.tasks.values().fold(0, |sum, task| sum.saturating_add(task.disk_bytes))
    }

    /// The executor's pid and the devices that it needs, unless it is known to have exactly those.
    fn changed_devices(&self, record: &TaskRecord) -> Option<(i32, Devices)> {
        let has_own_dev = record.executor.as_ref()?.has_own_dev;
        let command_pid = record.command_pid.filter(|_| has_own_dev)?;
        let mut devices = record.resources.devices().clone();
        for (kind, names) in self.tasks.values().flat_map(|task| &task.devices) {
            devices.entry(kind.clone()).or_default().extend(names.iter().cloned());
        }
        (self.devices.as_ref() != Some(&devices)).then_some((command_pid, devices))
    }

    /// Starts a resize if one is needed. A failed one is retried after a pause, or at once for a
    /// new task.
    fn begin_resize(&mut self, now: Time, record: &TaskRecord, limits: Limits) -> Option<Resize> {
        if self.resizing.is_some() {
            return None;
        }
        let cgroups = record.cgroups.as_ref().filter(|_| self.limits != Some(limits));
        let devices = self.changed_devices(record);
        let is_needed = cgroups.is_some() || devices.is_some();
        let mut is_due = self.retry_resize_at.is_none_or(|at| at <= now);
        for task in self.tasks.values_mut().filter(|task| task.capacity == Capacity::Needed) {
            task.capacity = if is_needed { Capacity::Resizing } else { Capacity::Ready };
            is_due = true;
        }
        if is_needed && is_due {
            self.resizing = Some(Resize { limits, cgroups: cgroups.cloned(), devices });
        }
        self.resizing.clone()
    }
}

impl TaskTable {
    fn policy_of(&self, id: &TaskId) -> ExecutorPolicy {
        let has_gateway = self.tasks.get(id).is_some_and(|task| task.record.gateway.is_some());
        if has_gateway { self.config.gateway_executors } else { ExecutorPolicy::NATIVE }
    }

    /// `held` are the ids of the tasks that the executor says it has. Any other task that it was
    /// sent ends now.
    pub fn executor_subscribed(&mut self, now: Time, id: &TaskId, held: &[String]) {
        let Some(executor) = self.executors.live.get_mut(id) else { return };
        executor.is_subscribed = true;
        executor.has_subscribed = true;
        executor.unsubscribed_since = None;
        if let Some(shutdown) = &mut executor.shutdown {
            shutdown.is_sent = false;
        }
        let held: HashSet<_> = held.iter().map(String::as_str).collect();
        let mut missing = Vec::new();
        for (id, task) in executor.tasks.iter_mut().filter(|(_, task)| task.is_delivered()) {
            task.is_kill_sent = false;
            if !held.contains(id.as_str()) {
                missing.push(id.clone());
            }
        }
        missing.into_iter().for_each(|id| self.end_missing_task(now, id));
    }

    pub fn executor_unsubscribed(&mut self, id: &TaskId) {
        if let Some(executor) = self.executors.live.get_mut(id) {
            executor.is_subscribed = false;
        }
    }

    pub fn resized(&mut self, now: Time, id: &TaskId, result: ResizeResult) {
        let Some(executor) = self.executors.live.get_mut(id) else { return };
        let Some(Resize { limits, devices, .. }) = executor.resizing.take() else { return };
        if let Some((_, devices)) = devices {
            executor.devices = (!matches!(result, ResizeResult::Failed(_))).then_some(devices);
        }
        executor.limits = matches!(result, ResizeResult::Done).then_some(limits);
        executor.retry_resize_at = executor.limits.is_none().then_some(now + RESIZE_RETRY);
        let since = executor.over_memory.take().map_or(now, |(since, _)| since);
        let mut waiting = Vec::new();
        for (id, task) in executor.tasks.iter_mut().filter(|it| it.1.capacity == Capacity::Resizing)
        {
            task.capacity = Capacity::Ready;
            waiting.push(id.clone());
        }
        match result {
            ResizeResult::Done => {}
            ResizeResult::MemoryInUse(used) => executor.over_memory = Some((since, used)),
            ResizeResult::Failed(why) => {
                let why = format!("executor {id} could not be resized for the task: {why}");
                for task in waiting {
                    let reason = Some(Reason::AgentFault);
                    self.end_executor_task(now, task, Outcome::Dropped, reason, why.clone());
                }
            }
        }
    }

    /// Does what is due for every executor: resizes, deliveries, kills and timeouts. Call it after
    /// every input, and at the time that it returns.
    pub fn tick(&mut self, now: Time) -> Option<Time> {
        let mut live = take(&mut self.executors.live);
        let due = live.iter_mut().filter_map(|(id, it)| self.tick_executor(now, id, it)).min();
        self.executors.live = live;
        due
    }

    fn tick_executor(&mut self, now: Time, id: &TaskId, executor: &mut Executor) -> Option<Time> {
        if executor.shutdown.is_some() {
            return self.tick_shutdown(now, id, executor);
        }
        let policy = self.policy_of(id);
        let task = self.tasks.get_mut(id)?;
        if policy.disk_limit_never_shrinks
            && let Some(gateway) = &mut task.record.gateway
            && executor.task_disk_bytes() > gateway.peak_task_disk_bytes
        {
            gateway.peak_task_disk_bytes = executor.task_disk_bytes();
            self.commits.changed.insert(id.clone());
        }
        if !task.record.started || task.kill_requested {
            return None;
        }
        let record = task.record.executor.as_ref()?;
        if let Some(kill) = record.forced_kill.clone() {
            // An earlier run of the agent may have died before it could tell the supervisor.
            return self.force_kill(id, kill);
        }
        let limits = executor.tasks.values().fold(record.limits, |sum, task| task.add_to(sum));
        if let Some(resize) = executor.begin_resize(now, &task.record, limits) {
            let command = ExecutorCommand::Resize(id.clone(), Box::new(resize));
            self.effects.executor_commands.push(command);
        }

        let timeout = self.config.executor_timeout;
        let unresponsive = |message| ForcedKill { message, out_of_memory: false };
        let mut next = executor.retry_resize_at.filter(|_| executor.resizing.is_none());
        // Also notes the time as a candidate for the next tick.
        let mut has_passed = |at: Time| {
            next = Some(next.map_or(at, |next| next.min(at)));
            at <= now
        };
        if !executor.is_subscribed
            && has_passed(*executor.unsubscribed_since.get_or_insert(now) + timeout)
        {
            let why = format!(
                "it did not subscribe within {timeout:?}; an executor must connect to ${}, and \
                 again whenever its stream breaks",
                policy.endpoint_variable
            );
            return self.force_kill(id, unresponsive(why));
        }
        if let Some((since, used)) = executor.over_memory
            && has_passed(since + timeout)
        {
            let [used, has] = [used, limits.mem_bytes.unwrap_or(0)].map(format_size_rounded);
            let message = format!(
                "it has {has} and still used {used}, {timeout:?} after the end of a task; free a \
                 task's memory when it ends, or give the executor more mem"
            );
            return self.force_kill(id, ForcedKill { message, out_of_memory: true });
        }
        let extra = if policy.tolerates_slow_kills { timeout } else { Duration::ZERO };
        let unready = self.unready_groups(executor);
        for (task_id, task) in &mut executor.tasks {
            if executor.is_subscribed {
                self.tick_executor_task(now, id, task_id, task, &unready);
            }
            if task.kill_deadline.is_some_and(|at| has_passed(at + extra)) {
                let grace = task.grace + extra;
                let why =
                    format!("it did not stop task {task_id} within the grace period of {grace:?}");
                return self.force_kill(id, unresponsive(why));
            }
            if let Some(at) = task.time_limit_at().filter(|&at| at > now) {
                has_passed(at);
            }
        }
        next
    }

    /// Returns `None`, because the executor needs no further tick.
    fn force_kill(&mut self, id: &TaskId, kill: ForcedKill) -> Option<Time> {
        warn!("killing executor {id}: {}", kill.message);
        let task = self.tasks.get_mut(id)?;
        task.record.executor.as_mut()?.forced_kill = Some(kill);
        task.kill_requested = true;
        self.commits.changed.insert(id.clone());
        self.request(Request::Kill(id.to_string()));
        None
    }

    /// Returns false unless the task is a running executor whose policy is to shut down first.
    pub(super) fn begin_executor_shutdown(&mut self, now: Time, id: &TaskId) -> bool {
        if self.policy_of(id).grace_after_shutdown.is_none() {
            return false;
        }
        let task = self.tasks.get(id).filter(|it| it.record.started && !it.kill_requested);
        let Some((task, executor)) = task.zip(self.executors.live.get_mut(id)) else {
            return false;
        };
        let deadline = now + Duration::from_millis(task.record.options.grace_millis);
        let shutdown = executor.shutdown.get_or_insert(Shutdown { deadline, is_sent: false });
        shutdown.deadline = shutdown.deadline.min(deadline);
        true
    }

    fn tick_shutdown(&mut self, now: Time, id: &TaskId, executor: &mut Executor) -> Option<Time> {
        let shutdown = executor.shutdown.as_mut()?;
        if executor.is_subscribed && !replace(&mut shutdown.is_sent, true) {
            self.send_to_executor(id, ExecutorEvent::Shutdown);
        }
        if now < shutdown.deadline {
            return Some(shutdown.deadline);
        }
        let grace = self.policy_of(id).grace_after_shutdown?;
        let task = self.tasks.get_mut(id).filter(|task| !task.kill_requested)?;
        task.kill_requested = true;
        task.set_grace(grace);
        let request = task.kill_request(id);
        self.request(request);
        None
    }

    pub(super) fn send_to_executor(&mut self, id: &TaskId, event: ExecutorEvent) {
        self.effects.executor_commands.push(ExecutorCommand::Send(id.clone(), event));
    }

    /// If `status` is the end of an executor, adds what the agent knows to it, and ends the
    /// executor's tasks.
    pub(super) fn close_executor(&mut self, status: &mut TaskStatus) {
        let Some(outcome) = status.state.outcome() else { return };
        let Some(executor) = self.executors.live.remove(&status.task) else { return };
        self.effects.executor_commands.push(ExecutorCommand::Close(status.task.clone()));
        let record = self.tasks.get(&status.task).and_then(|task| task.record.executor.as_ref());
        if let Some(kill) = record.and_then(|record| record.forced_kill.as_ref())
            && outcome == Outcome::Killed
        {
            let reason =
                if kill.out_of_memory { Reason::OutOfMemory } else { Reason::ExecutorUnresponsive };
            status.state = TaskState::Ended(Outcome::Failed);
            let why = format!("the agent killed the executor: {}", kill.message);
            *status = status.clone().because(reason, why);
        }
        if executor.shutdown.is_some() && matches!(outcome, Outcome::Finished | Outcome::Failed) {
            status.state = TaskState::Ended(Outcome::Killed);
            status.reason = None;
            status.message = format!("shut down on request; the command {}", status.message);
        }
        // The supervisor knows only the memory limit at the launch, and not the resized one.
        let first_limit = status.mem_limit;
        status.mem_limit = first_limit.max(executor.limits.and_then(|limits| limits.mem_bytes));
        if let Some((first, last)) = first_limit.zip(status.mem_limit) {
            let [first, last] =
                [first, last].map(|it| format!("limit {}", format_size_rounded(it)));
            status.message = status.message.replacen(&first, &last, 1);
        }
        self.executors.remember_end(status);

        let shares_out_of_memory = status.reason == Some(Reason::OutOfMemory)
            && self.policy_of(&status.task).tasks_share_out_of_memory;
        for (id, task) in executor.tasks {
            let (outcome, reason) = match outcome {
                _ if !task.is_delivered() => (Outcome::Dropped, Reason::ExecutorEnded),
                Outcome::Dropped | Outcome::Lost => (outcome, Reason::ExecutorEnded),
                _ if task.kill_requested => (Outcome::Killed, Reason::ExecutorEnded),
                _ if task.is_over_time(status.time) => (Outcome::Failed, Reason::TimeLimit),
                _ if shares_out_of_memory => (Outcome::Failed, Reason::OutOfMemory),
                _ => (Outcome::Failed, Reason::ExecutorEnded),
            };
            let why = format!("its executor {} ended: {}", status.task, status.message);
            self.end_executor_task(status.time, id, outcome, Some(reason), why);
        }
    }
}
