//! The bodies of the master's unversioned endpoints, which say "slave" and use plain strings as
//! ids.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{CapabilityType, ContainerStatus, Label, TaskState};

/// Resources or attributes, by name.
pub type Flat = BTreeMap<String, Value>;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Value {
    Number(f64),
    Text(String),
}

macro_rules! bodies {
    ($($item:item)*) => {$(
        #[serde_with::skip_serializing_none]
        #[derive(Serialize)]
        $item
    )*};
}

bodies! {
    pub struct Flags { pub flags: BTreeMap<&'static str, String> }

    pub struct State {
        pub version: &'static str,
        pub id: String,
        pub pid: String,
        pub leader: String,
        pub leader_info: Leader,
        pub hostname: String,
        pub cluster: String,
        pub start_time: f64,
        pub elected_time: f64,
        pub activated_slaves: usize,
        pub deactivated_slaves: usize,
        pub unreachable_slaves: usize,
        #[serde(flatten)]
        pub flags: Flags,
        #[serde(flatten)]
        pub slaves: Slaves,
        #[serde(flatten)]
        pub frameworks: Frameworks,
    }

    pub struct Leader { pub id: String, pub pid: String, pub hostname: String, pub port: u16 }

    pub struct Slaves { pub slaves: Vec<Slave>, pub recovered_slaves: Vec<Slave> }

    pub struct Slave {
        pub id: String,
        pub hostname: String,
        pub port: u16,
        pub pid: String,
        pub active: bool,
        pub deactivated: bool,
        pub version: &'static str,
        pub attributes: Flat,
        pub resources: Flat,
        pub used_resources: Flat,
        pub offered_resources: Flat,
        pub unreserved_resources: Flat,
        pub reserved_resources: BTreeMap<String, Flat>,
    }

    pub struct Frameworks { pub frameworks: Vec<Framework>, pub completed_frameworks: Vec<Framework> }

    pub struct Framework {
        #[serde(flatten)]
        pub head: FrameworkHead,
        pub tasks: Vec<Task>,
        pub unreachable_tasks: Vec<Task>,
        pub completed_tasks: Vec<Task>,
        pub offers: Vec<Offer>,
        pub executors: Vec<Executor>,
    }

    pub struct FrameworkHead {
        pub id: String,
        pub name: String,
        pub user: String,
        pub hostname: String,
        pub webui_url: String,
        pub principal: Option<String>,
        pub active: bool,
        pub connected: bool,
        pub recovered: bool,
        pub role: Option<String>,
        pub roles: Option<Vec<String>>,
        pub capabilities: Vec<CapabilityType>,
        pub failover_timeout: f64,
        pub checkpoint: bool,
        pub resources: Flat,
        pub used_resources: Flat,
        pub offered_resources: Flat,
    }

    pub struct Offer { pub id: String, pub framework_id: String, pub slave_id: String, pub resources: Flat }

    pub struct Executor {
        pub executor_id: String,
        pub name: String,
        pub framework_id: String,
        pub slave_id: String,
        pub role: String,
        pub resources: Flat,
    }

    pub struct Tasks { pub tasks: Vec<Task> }

    pub struct Task {
        pub id: String,
        pub name: String,
        pub framework_id: String,
        /// Empty for a command.
        pub executor_id: String,
        pub slave_id: String,
        pub state: TaskState,
        pub role: String,
        pub resources: Flat,
        pub labels: Vec<Label>,
        pub statuses: Vec<Status>,
    }

    pub struct Status {
        pub state: TaskState,
        pub timestamp: Option<f64>,
        pub healthy: Option<bool>,
        pub container_status: Option<ContainerStatus>,
    }

    pub struct Roles { pub roles: Vec<Role> }

    pub struct Role {
        pub name: String,
        pub weight: f64,
        pub frameworks: Vec<String>,
        pub resources: Flat,
        pub allocated: Flat,
        pub offered: Flat,
        pub reserved: Flat,
        pub quota: Quota,
    }

    pub struct Quota { pub role: String, pub guarantee: Flat, pub limit: Flat, pub consumed: Flat }

    pub struct Summary {
        pub hostname: String,
        pub cluster: String,
        pub slaves: Vec<SlaveSummary>,
        pub frameworks: Vec<FrameworkSummary>,
    }

    pub struct SlaveSummary {
        #[serde(flatten)]
        pub slave: Slave,
        /// By the name of each state.
        #[serde(flatten)]
        pub tasks: Counts,
        pub framework_ids: Vec<String>,
    }

    pub struct FrameworkSummary {
        #[serde(flatten)]
        pub head: FrameworkHead,
        #[serde(flatten)]
        pub tasks: Counts,
        pub slave_ids: Vec<String>,
    }
}

/// Tasks by their state.
pub struct Counts(pub Vec<(TaskState, usize)>);

impl Serialize for Counts {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}
