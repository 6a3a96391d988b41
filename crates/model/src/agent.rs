//! The messages between an agent and the master. `agent.proto` documents the protocol.
//!
//! Reads of a task's output share the connection, but never reach the core and are not here.

#![allow(missing_docs)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::scheduler::ExecutorMessage;
use crate::words::words;
use crate::{
    AgentId, Attributes, ClusterId, DemandKey, Enforcement, Epoch, Features, FrameworkId,
    FrameworkName, Hostname, InstanceId, OfferId, OverheadPolicy, Quantities, Reservations,
    Resources, RoleName, TaskId, TaskSpec, TaskStatus, Time,
};

/// An agent's description of itself. The master writes it to disk only when it changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentInfo {
    pub id: AgentId,
    pub hostname: Hostname,
    pub resources: Resources,
    /// The reservations from the agent's own configuration. They are part of `resources`.
    pub reservations: Reservations,
    /// The executor overhead of each task that the agent starts as a process.
    pub overhead: Quantities,
    pub attributes: Arc<Attributes>,
    pub isolation: Isolation,
    pub enforces: Enforcement,
    pub features: Features,
    pub version: String,
    /// Where it serves the Mesos API, if it does.
    pub mesos_address: Option<std::net::SocketAddr>,
    /// The users that it runs tasks as. Empty if it does not say.
    pub task_users: BTreeSet<String>,
    pub containment: Containment,
}

/// Whether an agent keeps the tasks of different principals apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Containment {
    pub contained: bool,
    /// Why tasks are not contained. Empty if they are, or if the agent gives no reason.
    pub why_not: String,
    /// Why tasks cannot run in images, although they are contained.
    pub why_no_images: String,
    /// If set, each task user belongs permanently to the first principal that launches a task as
    /// that user.
    pub one_principal_per_user: bool,
    /// The principal that each task user belonged to when the agent registered.
    pub user_principals: BTreeMap<String, crate::Principal>,
    /// The user of a task that names none.
    pub default_user: String,
}

impl Containment {
    /// The most bytes in `why_not`.
    pub const REASON_BYTES: usize = 1024;
    /// What is shown for an agent that neither contains tasks nor says why.
    pub const NO_REASON: &str = "its release of Allot has no containment; upgrade it";

    /// Why its tasks are not contained, if they are not.
    pub fn why_not_contained(&self) -> Option<&str> {
        let why = if self.why_not.is_empty() { Self::NO_REASON } else { &self.why_not };
        (!self.contained).then_some(why)
    }
}

/// How an agent tracks and limits a task's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    None,
    CgroupsV1,
    CgroupsV2,
}

words!(Isolation {
    None => "none",
    CgroupsV1 => "cgroups-v1",
    CgroupsV2 => "cgroups-v2",
});

/// From the agent to the master.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Register(Box<Register>),
    Update(TaskStatus),
    Condition(Condition),
    TaskUsers(TaskUsers),
    Images(crate::ImageReport),
    Message(ExecutorMessage),
    Volume(crate::VolumeReport),
    Heartbeat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Register {
    pub info: AgentInfo,
    pub instance: InstanceId,
    /// The cluster that the agent has joined, and the highest epoch that it has seen there.
    pub membership: Option<(ClusterId, Epoch)>,
    /// Every task that is alive, or whose end the master has not acknowledged.
    pub tasks: Vec<HeldTask>,
    pub volumes: Vec<crate::HeldVolume>,
    pub condition: Condition,
}

/// Replaces [`AgentInfo::task_users`] and [`Containment::default_user`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskUsers {
    pub names: BTreeSet<String>,
    pub default: String,
}

/// The agent's health. It is never stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    /// If set, the agent takes no new tasks, and this is the reason.
    pub set_aside: Option<String>,
    pub warnings: Vec<String>,
    /// The cpus and memory that the agent and its supervisor have lately used themselves.
    pub measured_overhead: Quantities,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldTask {
    pub id: TaskId,
    /// With its overhead.
    pub resources: Resources,
    pub started: bool,
    pub ended: bool,
    /// The task's assignment without its environment, files and data. A master that was restored
    /// from a backup uses it to adopt a task that the backup lacks.
    pub receipt: Option<Box<Assignment>>,
}

/// From the master to the agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    Registered { cluster: ClusterId, epoch: Epoch, heartbeat_interval: Duration },
    Launch(Box<Assignment>),
    Kill(TaskId),
    KillWithin { task: TaskId, grace: Duration },
    Message(ExecutorMessage),
    Acknowledge { task: TaskId, sequence: u64 },
    Volume(Box<crate::Volume>),
    Heartbeat,
}

/// A task for the agent to start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub task: TaskSpec,
    pub framework: FrameworkName,
    /// What the task was given, with every port and device named.
    pub resources: Resources,
    /// Added to `resources` for the task's limits.
    pub overhead: Quantities,
    pub origin: Option<Box<Origin>>,
    /// Empty when the core makes the assignment, and in a receipt.
    pub secrets: crate::AssignedSecrets,
    /// The records of the volumes that the task mounts.
    pub volumes: Vec<crate::Volume>,
}

/// The rest of the master's record of a launch. The agent does not use it, but stores it and
/// returns it in [`HeldTask::receipt`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub framework: FrameworkId,
    pub principal: Option<crate::Principal>,
    pub failover_timeout: Duration,
    pub role: RoleName,
    pub offer: OfferId,
    pub demand: Option<DemandKey>,
    pub priority: i32,
    /// The overhead that the master accounted for, whether or not it is added to the task's limits.
    pub overhead: Quantities,
    pub overhead_policy: OverheadPolicy,
    pub launched_at: Time,
}

impl Assignment {
    /// Its volumes, each with whether the task may write it.
    pub fn volume_uses(&self) -> Vec<(crate::Volume, bool)> {
        let with_record = |used: crate::VolumeUse| {
            Some((self.volumes.iter().find(|it| it.name == used.name)?.clone(), !used.read_only))
        };
        self.task.volumes().into_iter().filter_map(with_record).collect()
    }
}

impl AgentInfo {
    /// Whether it may run a task as this user. `None` stands for its default.
    #[inline]
    pub fn permits(&self, user: Option<&str>) -> bool {
        user.is_none_or(|user| self.task_users.is_empty() || self.task_users.contains(user))
    }

    /// The value of an attribute, `hostname` included.
    pub fn attribute(&self, name: &str) -> Option<&str> {
        if name == "hostname" { Some(self.hostname.as_str()) } else { self.attributes.get(name) }
    }
}
