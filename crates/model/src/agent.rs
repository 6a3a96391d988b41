//! What an agent and the master say to each other. `agent.proto` states each rule.
//!
//! Reads of a task's output share the connection, but never reach the core and are not here.

#![allow(missing_docs)]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::{
    AgentId, Attributes, ClusterId, Enforcement, Epoch, FrameworkName, Hostname, InstanceId,
    Reservations, Resources, TaskId, TaskSpec, TaskStatus,
};

/// What an agent says about itself. The master stores it when it changes, and never else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentInfo {
    pub id: AgentId,
    pub hostname: Hostname,
    pub resources: Resources,
    /// The static ones. They are part of `resources`.
    pub reservations: Reservations,
    pub attributes: Arc<Attributes>,
    pub isolation: Isolation,
    pub enforces: Enforcement,
    pub version: String,
}

/// How an agent holds a task's processes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    None,
    CgroupsV1,
    CgroupsV2,
}

impl fmt::Display for Isolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::CgroupsV1 => "cgroups-v1",
            Self::CgroupsV2 => "cgroups-v2",
        })
    }
}

/// From the agent to the master.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Register(Box<Register>),
    Update(TaskStatus),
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
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldTask {
    pub id: TaskId,
    pub resources: Resources,
    pub started: bool,
    pub ended: bool,
}

/// From the master to the agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    Registered { cluster: ClusterId, epoch: Epoch, heartbeat_interval: Duration },
    Launch(Box<Assignment>),
    Kill(TaskId),
    Acknowledge { task: TaskId, sequence: u64 },
    Heartbeat,
}

/// A task for the agent to start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub task: TaskSpec,
    pub framework: FrameworkName,
    /// What the task was given, with every port and device named.
    pub resources: Resources,
}

impl AgentInfo {
    /// The value of an attribute, `hostname` included.
    pub fn attribute(&self, name: &str) -> Option<&str> {
        if name == "hostname" { Some(self.hostname.as_str()) } else { self.attributes.get(name) }
    }
}
