//! The messages that describe a task or an executor.

use std::collections::BTreeMap;

use super::{Bytes, Id, Labels, Nanoseconds, Present, Resource, Scalar};

names! {
    pub enum ExecutorType { Default, Custom, #[default] #[serde(other)] Unknown }

    pub enum ContainerType { #[default] Mesos, Docker }

    pub enum CheckType { Command, Http, Tcp, #[default] #[serde(other)] Unknown }
}

messages! {
    pub struct TaskInfo {
        pub name: String,
        pub task_id: Id,
        pub agent_id: Id,
        #[serde(default)]
        pub resources: Vec<Resource>,
        pub command: Option<CommandInfo>,
        pub executor: Option<ExecutorInfo>,
        pub container: Option<ContainerInfo>,
        pub data: Option<Bytes>,
        pub labels: Option<Labels>,
        pub kill_policy: Option<KillPolicy>,
        pub max_completion_time: Option<Nanoseconds>,
        /// Never written, since JSON has no infinity.
        #[serde(default, skip_serializing)]
        pub limits: BTreeMap<String, Scalar>,
        pub health_check: Option<HealthCheck>,
        pub check: Option<Present>,
        pub discovery: Option<DiscoveryInfo>,
    }

    pub struct TaskGroup { #[serde(default)] pub tasks: Vec<TaskInfo> }

    pub struct KillPolicy { pub grace_period: Option<Nanoseconds> }

    pub struct CommandInfo {
        pub value: Option<String>,
        pub shell: Option<bool>,
        #[serde(default)]
        pub arguments: Vec<String>,
        pub user: Option<String>,
        pub environment: Option<Environment>,
        #[serde(default)]
        pub uris: Vec<Uri>,
    }

    pub struct Environment { #[serde(default)] pub variables: Vec<Variable> }

    pub struct Variable { pub name: String, pub value: Option<String>, pub secret: Option<Present> }

    pub struct Uri {
        pub value: String,
        pub executable: Option<bool>,
        pub extract: Option<bool>,
        pub cache: Option<bool>,
        pub output_file: Option<String>,
    }

    pub struct ExecutorInfo {
        pub executor_id: Id,
        pub r#type: Option<ExecutorType>,
        pub framework_id: Option<Id>,
        pub command: Option<CommandInfo>,
        pub container: Option<ContainerInfo>,
        #[serde(default)]
        pub resources: Vec<Resource>,
        pub name: Option<String>,
        pub source: Option<String>,
        pub data: Option<Bytes>,
        pub labels: Option<Labels>,
        pub shutdown_grace_period: Option<Nanoseconds>,
    }

    pub struct ContainerInfo {
        pub r#type: ContainerType,
        pub hostname: Option<String>,
        #[serde(default)]
        pub volumes: Vec<Present>,
        pub docker: Option<Present>,
        pub mesos: Option<MesosContainer>,
        #[serde(default)]
        pub network_infos: Vec<NetworkInfo>,
        pub linux_info: Option<Present>,
        pub rlimit_info: Option<Present>,
        pub tty_info: Option<Present>,
    }

    pub struct MesosContainer { pub image: Option<Present> }

    pub struct NetworkInfo { pub name: Option<String>, #[serde(default)] pub ip_addresses: Vec<IpAddress> }

    pub struct IpAddress { pub ip_address: Option<String>, pub protocol: Option<String> }

    pub struct HealthCheck {
        pub r#type: Option<CheckType>,
        pub command: Option<CommandInfo>,
        pub http: Option<HttpCheck>,
        pub tcp: Option<TcpCheck>,
        pub delay_seconds: Option<f64>,
        pub interval_seconds: Option<f64>,
        pub timeout_seconds: Option<f64>,
        pub grace_period_seconds: Option<f64>,
        pub consecutive_failures: Option<u32>,
    }

    pub struct HttpCheck { pub port: u32, pub path: Option<String>, pub scheme: Option<String> }

    pub struct TcpCheck { pub port: u32 }

    pub struct DiscoveryInfo {
        pub visibility: Option<String>,
        pub name: Option<String>,
        pub environment: Option<String>,
        pub location: Option<String>,
        pub version: Option<String>,
        pub ports: Option<DiscoveredPorts>,
        pub labels: Option<Labels>,
    }

    pub struct DiscoveredPorts { #[serde(default)] pub ports: Vec<DiscoveredPort> }

    pub struct DiscoveredPort {
        pub number: u32,
        pub name: Option<String>,
        pub protocol: Option<String>,
        pub visibility: Option<String>,
        pub labels: Option<Labels>,
    }

    /// What the gateway on the master tells the gateway on the agent, in `GatewayTask::annotation`.
    /// It is stored, so its fields must keep their names.
    pub struct Description {
        /// Set for an executor and for a command. It includes the framework's id.
        pub framework: Option<super::FrameworkInfo>,
        /// Set for an executor. It includes the framework's id.
        pub executor: Option<ExecutorInfo>,
        /// Set for a task in an executor. Its `executor` field is removed.
        pub task: Option<TaskInfo>,
        /// For such a task in a group: how many tasks the group has.
        pub group_size: Option<u32>,
    }
}
