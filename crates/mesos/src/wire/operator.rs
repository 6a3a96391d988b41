//! The operator API's calls, answers and events.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    AgentInfo, ExecutorInfo, FrameworkInfo, Id, Labels, MasterInfo, Nanoseconds, Offer, Present,
    Resource, Scalar, TaskState, TaskStatus, Unavailability,
};

names! {
    pub enum CallType {
        GetHealth, GetVersion, GetFlags, GetMetrics, GetMaster, GetAgents, GetFrameworks, GetTasks,
        GetExecutors, GetOperations, GetState, GetRoles, GetWeights, GetQuota,
        GetMaintenanceSchedule, GetMaintenanceStatus, Subscribe,

        UpdateWeights, UpdateQuota, SetQuota, RemoveQuota, ReserveResources, UnreserveResources,
        UpdateMaintenanceSchedule, StartMaintenance, StopMaintenance, MarkAgentGone,
        DeactivateAgent, ReactivateAgent, DrainAgent, Teardown,

        CreateVolumes, DestroyVolumes, GrowVolume, ShrinkVolume, GetLoggingLevel, SetLoggingLevel,
        ListFiles, ReadFile,
        #[default]
        #[serde(other)]
        Unknown,
    }
}

messages! {
    pub struct Call {
        pub r#type: CallType,
        pub update_weights: Option<Weights>,
        pub update_quota: Option<UpdateQuota>,
        pub set_quota: Option<SetQuota>,
        pub remove_quota: Option<RemoveQuota>,
        pub reserve_resources: Option<Reserve>,
        pub unreserve_resources: Option<Reserve>,
        pub update_maintenance_schedule: Option<Scheduled>,
        pub start_maintenance: Option<Machines>,
        pub stop_maintenance: Option<Machines>,
        pub mark_agent_gone: Option<OfAgent>,
        pub deactivate_agent: Option<OfAgent>,
        pub reactivate_agent: Option<OfAgent>,
        pub drain_agent: Option<DrainAgent>,
        pub teardown: Option<Teardown>,
    }

    pub struct Weights { #[serde(default)] pub weight_infos: Vec<WeightInfo> }

    pub struct WeightInfo { pub role: String, pub weight: f64 }

    pub struct UpdateQuota { pub force: Option<bool>, #[serde(default)] pub quota_configs: Vec<QuotaConfig> }

    pub struct QuotaConfig {
        pub role: String,
        #[serde(default)]
        pub guarantees: BTreeMap<String, Scalar>,
        #[serde(default)]
        pub limits: BTreeMap<String, Scalar>,
    }

    pub struct SetQuota { pub quota_request: QuotaInfo }

    /// Also used to set a quota. Only that request has `force`.
    pub struct QuotaInfo { pub role: String, #[serde(default)] pub guarantee: Vec<Resource>, pub force: Option<bool> }

    pub struct RemoveQuota { pub role: String }

    pub struct Reserve {
        pub agent_id: Id,
        #[serde(default)]
        pub resources: Vec<Resource>,
        #[serde(default)]
        pub source: Vec<Present>,
    }

    pub struct Scheduled { pub schedule: Schedule }

    pub struct Schedule { #[serde(default)] pub windows: Vec<Window> }

    pub struct Window { #[serde(default)] pub machine_ids: Vec<MachineId>, pub unavailability: Unavailability }

    #[derive(Eq, PartialOrd, Ord)]
    pub struct MachineId { pub hostname: Option<String>, pub ip: Option<String> }

    pub struct Machines { #[serde(default)] pub machines: Vec<MachineId> }

    pub struct OfAgent { pub agent_id: Id }

    pub struct DrainAgent { pub agent_id: Id, pub max_grace_period: Option<Present>, pub mark_gone: Option<bool> }

    pub struct Teardown { pub framework_id: Id }

    pub struct Health { pub healthy: bool }

    pub struct Version { pub version_info: VersionInfo }

    pub struct VersionInfo { pub version: String }

    pub struct Flags { pub flags: Vec<Flag> }

    pub struct Flag { pub name: String, pub value: String }

    pub struct Metrics { pub metrics: Vec<Metric> }

    pub struct Metric { pub name: String, pub value: f64 }

    pub struct Master { pub master_info: MasterInfo, pub start_time: f64, pub elected_time: f64 }

    pub struct Agents { pub agents: Vec<Agent> }

    pub struct Agent {
        pub agent_info: AgentInfo,
        pub active: bool,
        pub deactivated: bool,
        pub version: String,
        pub pid: String,
        pub total_resources: Vec<Resource>,
        pub allocated_resources: Vec<Resource>,
        pub offered_resources: Vec<Resource>,
        pub drain_info: Option<DrainInfo>,
        pub estimated_drain_start_time: Option<Nanoseconds>,
    }

    /// `DRAINING` or `DRAINED`.
    pub struct DrainInfo { pub state: String, pub config: Present }

    pub struct Frameworks { pub frameworks: Vec<Framework>, pub completed_frameworks: Vec<Framework> }

    pub struct Framework {
        pub framework_info: FrameworkInfo,
        pub active: bool,
        pub connected: bool,
        pub recovered: bool,
        pub offers: Vec<Offer>,
        pub allocated_resources: Vec<Resource>,
        pub offered_resources: Vec<Resource>,
    }

    pub struct Tasks { pub tasks: Vec<Task>, pub unreachable_tasks: Vec<Task>, pub completed_tasks: Vec<Task> }

    pub struct Task {
        pub name: String,
        pub task_id: Id,
        pub framework_id: Id,
        pub agent_id: Id,
        pub executor_id: Option<Id>,
        pub state: TaskState,
        pub resources: Vec<Resource>,
        pub statuses: Vec<TaskStatus>,
        pub labels: Option<Labels>,
    }

    pub struct Executors { pub executors: Vec<Executor> }

    pub struct Executor { pub executor_info: ExecutorInfo, pub agent_id: Id }

    /// Always empty, because Allot's operations finish too quickly to be listed.
    pub struct Operations { pub operations: Vec<Present> }

    pub struct State {
        pub get_tasks: Tasks,
        pub get_executors: Executors,
        pub get_frameworks: Frameworks,
        pub get_agents: Agents,
    }

    pub struct Roles { pub roles: Vec<Role> }

    pub struct Role { pub name: String, pub weight: f64, pub frameworks: Vec<Id>, pub resources: Vec<Resource> }

    pub struct Quota { pub status: QuotaStatus }

    pub struct QuotaStatus { pub configs: Vec<QuotaConfig>, pub infos: Vec<QuotaInfo> }

    pub struct Maintenance { pub status: MaintenanceStatus }

    pub struct MaintenanceStatus { pub draining_machines: Vec<DrainingMachine>, pub down_machines: Vec<MachineId> }

    pub struct DrainingMachine { pub id: MachineId }

    pub struct Subscribed { pub get_state: State, pub heartbeat_interval_seconds: f64 }

    pub struct WithTask { pub task: Task }

    pub struct TaskUpdated { pub framework_id: Id, pub status: TaskStatus, pub state: TaskState }

    pub struct WithAgent { pub agent: Agent }

    pub struct WithFramework { pub framework: Framework }

    pub struct FrameworkRemoved { pub framework_info: FrameworkInfo }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
#[expect(clippy::enum_variant_names, reason = "they are the API's")]
pub enum Answer {
    GetHealth { get_health: Health },
    GetVersion { get_version: Version },
    GetFlags { get_flags: Flags },
    GetMetrics { get_metrics: Metrics },
    GetMaster { get_master: Master },
    GetAgents { get_agents: Agents },
    GetFrameworks { get_frameworks: Frameworks },
    GetTasks { get_tasks: Tasks },
    GetExecutors { get_executors: Executors },
    GetOperations { get_operations: Operations },
    GetState { get_state: State },
    GetRoles { get_roles: Roles },
    GetWeights { get_weights: Weights },
    GetQuota { get_quota: Quota },
    GetMaintenanceSchedule { get_maintenance_schedule: Scheduled },
    GetMaintenanceStatus { get_maintenance_status: Maintenance },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event {
    Subscribed { subscribed: Subscribed },
    TaskAdded { task_added: WithTask },
    TaskUpdated { task_updated: TaskUpdated },
    AgentAdded { agent_added: WithAgent },
    AgentRemoved { agent_removed: OfAgent },
    FrameworkAdded { framework_added: WithFramework },
    FrameworkUpdated { framework_updated: WithFramework },
    FrameworkRemoved { framework_removed: FrameworkRemoved },
}
