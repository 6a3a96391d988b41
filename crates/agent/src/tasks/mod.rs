//! The task table: every task and executor that the agent is responsible for, and every decision
//! about them.
//!
//! The table is a pure state machine. It has no clock, socket or file: inputs are method calls, and
//! outputs collect in [`TaskTable::effects`]. The daemon drives it in production, and the fault
//! simulation drives the same code.
//!
//! Two orderings make it safe to kill the agent at any moment:
//!
//! - A launch goes to the supervisor only after its record is stored, so no id starts twice.
//! - The supervisor is told to forget a task's end only after that end is stored, so none is lost.
//!
//! The updates for a task's start and end are sent to the master without waiting for the store.
//!
//! | File | Decides |
//! |---|---|
//! | `orders` | What the master's launches, kills and acknowledgements do |
//! | `notices` | What the supervisor's notices do, and how its tasks are reconciled with the records |
//! | `commit` | What is stored, and what waits for that |
//! | `registration` | What a master is told when the agent registers |
//! | `final_status` | The state, reason and message with which a task ends |
//! | `health` | What the results of health checks do |
//! | `executors` | When a custom executor is resized, shut down or killed |
//! | `executor_tasks` | The life of a task that runs in an executor |
//! | `gateway_updates` | How the updates of a gateway's executors are numbered and passed on |
//! | `volumes` | When a launch that waits for its volumes goes ahead |
//! | `retired` | Which ended tasks still have files, and whose they are |
//! | `record`, `view` | A task's stored form, and read-only queries |

#![allow(missing_docs)]

mod commit;
mod executor_tasks;
mod executors;
mod final_status;
mod gateway_updates;
mod health;
mod notices;
mod orders;
mod record;
mod registration;
mod retired;
#[cfg(test)]
mod tests;
mod view;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{Enforcement, Reason, TaskId, TaskState, TaskStatus};

use self::commit::Commits;
use self::executors::Executors;
pub use self::executors::{
    ExecutorCommand, ExecutorEvent, ExecutorPolicy, MAX_EXECUTORS, Resize, ResizeResult,
};
pub use self::gateway_updates::GatewayUpdate;
use self::health::HealthProgress;
pub use self::health::HealthResult;
pub use self::orders::{LaunchPlan, Rejection, check_task};
pub use self::record::TaskRecord;
pub use self::retired::RetiredTasks;
pub use self::view::{EndCounts, ExecutorView, TaskView};
pub use self::volumes::VolumeRequest;
use crate::formats::{KillWithin, Launch, Layout, Request};

/// What the table needs to know about the agent's process and machine.
#[derive(Clone)]
pub struct TableConfig {
    /// Changes when the machine reboots.
    pub boot_id: String,
    /// The directories under which tasks' cgroups are created, or `None` without cgroups. Each
    /// task's record has a copy, because they may be different after the agent restarts.
    pub cgroups: Option<Layout>,
    /// The limits that this agent enforces.
    pub enforces: Enforcement,
    /// The agent kills an executor that has not subscribed for this long.
    ///
    /// An executor also has this long to free a task's memory after the task ends. For example, one
    /// with 1 GiB of its own runs a task of 4 GiB. If it still uses more than 1 GiB this long after
    /// the task's end, the agent kills it.
    pub executor_timeout: Duration,
    /// The agent's own Unix user.
    pub own_uid: u32,
    /// The port of the gateway, or zero if it does not listen.
    pub gateway_port: u16,
    /// How to treat executors that were launched through the gateway.
    pub gateway_executors: ExecutorPolicy,
}

impl TableConfig {
    /// For an agent with no cgroups and no gateway.
    pub fn new(boot_id: impl Into<String>) -> Self {
        Self {
            boot_id: boot_id.into(),
            cgroups: None,
            enforces: Enforcement::default(),
            executor_timeout: Duration::from_secs(60),
            own_uid: 0,
            gateway_port: 0,
            gateway_executors: ExecutorPolicy::NATIVE,
        }
    }
}

/// What the table wants done. The caller takes these out after each input.
#[derive(Default)]
pub struct Effects {
    /// For the master. Drop them if there is no connection: [`TaskTable::registered`] repeats them.
    pub updates: Vec<TaskStatus>,
    /// For the supervisor.
    pub requests: Vec<Request>,
    /// For custom executors and their cgroups.
    pub executor_commands: Vec<ExecutorCommand>,
    /// Tasks whose sandbox and output must be removed.
    pub discard: Vec<TaskId>,
    /// Launches that wait for their volumes.
    pub volume_requests: Vec<VolumeRequest>,
}

pub struct TaskTable {
    pub effects: Effects,
    pub retired: RetiredTasks,
    config: TableConfig,
    /// From its launch until the master has acknowledged its end.
    tasks: BTreeMap<TaskId, Task>,
    executors: Executors,
    commits: Commits,
    supervisor: SupervisorState,
    end_counts: EndCounts,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SupervisorState {
    Disconnected,
    Connected,
    /// The supervisor is still connected, but is shutting down and starts no more tasks. Launches
    /// wait for the next supervisor.
    Stopping,
}

#[derive(Default)]
struct Task {
    record: TaskRecord,
    /// Unknown if the master sent no origin, or only a kill.
    tenant: Option<Arc<str>>,
    /// The launch, while it waits for a commit or for a supervisor.
    pending_launch: Option<Box<Launch>>,
    /// A copy of the launch, from when it is sent until the supervisor first reports on the task.
    sent_launch: Option<Box<Launch>>,
    /// Whether the record has been committed at least once.
    is_stored: bool,
    kill_requested: bool,
    /// Whether the launch waits for the task's volumes.
    awaits_volumes: bool,
    /// Why it can write no files, if it cannot.
    overfull_volume: Option<String>,
    /// Whether it is an image's root, and cannot become another of the image's users.
    is_lone_root: bool,
    /// Whether the grace period differs from the one that the supervisor got with the launch.
    grace_changed: bool,
    health: HealthProgress,
}

impl Task {
    fn launch_request(&mut self) -> Option<Request> {
        let launch = self.pending_launch.take_if(|_| !self.awaits_volumes)?;
        self.sent_launch = Some(launch.clone());
        Some(Request::Launch(launch))
    }

    fn set_grace(&mut self, grace: Duration) {
        self.record.options.grace_millis = grace.as_millis() as u64;
        self.grace_changed = true;
    }

    fn kill_request(&self, id: &TaskId) -> Request {
        let id = id.to_string();
        if self.grace_changed {
            Request::KillWithin(KillWithin { id, grace_millis: self.record.options.grace_millis })
        } else {
            Request::Kill(id)
        }
    }
}

impl TaskTable {
    /// Rebuilds the table from the stored records. `sandboxes` are those on disk.
    pub fn recover(
        config: TableConfig,
        records: Vec<(TaskId, TaskRecord)>,
        sandboxes: Vec<TaskId>,
    ) -> Self {
        let recover = |record: TaskRecord| Task {
            health: HealthProgress::recover(&record),
            kill_requested: record.health.as_ref().is_some_and(|health| health.fatal.is_some()),
            is_stored: true,
            tenant: registration::stored_tenant(&record.assignment),
            // Only a gateway changes the grace period, and the supervisor may not have heard of it.
            grace_changed: record.gateway.is_some(),
            record,
            ..Task::default()
        };
        let tasks: BTreeMap<_, _> =
            records.into_iter().map(|(id, record)| (id, recover(record))).collect();
        let mut retired = RetiredTasks::default();
        for id in sandboxes.into_iter().filter(|id| !tasks.contains_key(id)) {
            retired.insert(id, None);
        }
        Self {
            effects: Effects::default(),
            retired,
            config,
            executors: Executors::recover(&tasks),
            tasks,
            commits: Commits::default(),
            supervisor: SupervisorState::Disconnected,
            end_counts: EndCounts::default(),
        }
    }

    /// Queues a request for the supervisor, or drops it if none is connected.
    pub fn request(&mut self, request: Request) {
        if self.supervisor != SupervisorState::Disconnected {
            self.effects.requests.push(request);
        }
    }

    /// Applies a status update to its task's record, and sends it to the master.
    fn report(&mut self, mut status: TaskStatus) {
        // If this is an executor's final status, end the executor's tasks too, and correct the
        // status with what the agent knows, such as why it killed the executor.
        self.close_executor(&mut status);
        let Some(task) = self.tasks.get_mut(&status.task) else { return };
        task.sent_launch = None;
        task.add_health(&mut status);
        task.add_overfull_volume(&mut status);
        if task.is_lone_root && status.reason == Some(Reason::Exited) && status.exit_code != Some(0)
        {
            status.message += "; this agent is not root, so if the image changes its user, name \
                               that user with --image-user";
        }
        let record = &mut task.record;
        record.started |= status.state == TaskState::Running;
        record.ended |= status.state.is_ended();
        record.setting.take_if(|_| record.ended);
        self.commits.changed.insert(status.task.clone());
        self.end_counts.count(record, &status);
        if record.gateway.is_some() && record.in_executor.is_some() {
            self.effects.updates.extend(gateway_updates::queue(record, status));
        } else {
            record.unacknowledged.push(status.clone());
            self.effects.updates.push(status);
        }
    }
}
