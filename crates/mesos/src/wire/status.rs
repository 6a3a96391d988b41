//! A task's state and status.

use super::{Bytes, Id, Labels, Nanoseconds, NetworkInfo};

names! {
    #[expect(clippy::enum_variant_names, reason = "they are the API's")]
    pub enum TaskState {
        #[default]
        TaskStaging,
        TaskStarting,
        TaskRunning,
        TaskKilling,
        TaskFinished,
        TaskFailed,
        TaskKilled,
        TaskError,
        TaskLost,
        TaskDropped,
        TaskUnreachable,
        TaskGone,
        TaskGoneByOperator,
        TaskUnknown,
    }

    #[allow(clippy::enum_variant_names, reason = "they are the API's")]
    pub enum Source { SourceMaster, SourceAgent, SourceExecutor, #[default] #[serde(other)] Unknown }
}

messages! {
    pub struct TaskStatus {
        pub task_id: Id,
        pub state: TaskState,
        pub source: Option<Source>,
        /// Such as `REASON_RECONCILIATION`. An executor's is passed on as it came.
        pub reason: Option<String>,
        pub message: Option<String>,
        pub data: Option<Bytes>,
        pub agent_id: Option<Id>,
        pub executor_id: Option<Id>,
        pub timestamp: Option<f64>,
        pub uuid: Option<Bytes>,
        pub healthy: Option<bool>,
        pub labels: Option<Labels>,
        pub unreachable_time: Option<Nanoseconds>,
        pub container_status: Option<ContainerStatus>,
    }

    pub struct ContainerStatus { pub container_id: Option<Id>, #[serde(default)] pub network_infos: Vec<NetworkInfo> }
}

impl TaskState {
    /// The state for a framework that lacks the capability `PARTITION_AWARE`.
    pub fn unaware(self) -> Self {
        use TaskState::*;
        match self {
            TaskDropped | TaskUnreachable | TaskGone | TaskGoneByOperator | TaskUnknown => TaskLost,
            other => other,
        }
    }
}
