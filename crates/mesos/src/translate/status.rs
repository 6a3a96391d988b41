//! Converts a task's status to the one that Mesos would have reported.

use allot_model::records::TaskRecord;
use allot_model::{AgentId, Outcome, Reason, TaskId, TaskSpec, TaskState};

use crate::json;
use crate::wire::{self, ContainerStatus, Id, Source, TaskState::*, TaskStatus};

/// The Mesos ids of one task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pub task: String,
    pub executor: String,
    pub agent: AgentId,
    /// The task that owns the cgroup and sandbox: its executor, or the task itself.
    pub container: TaskId,
}

impl Names {
    /// A native task uses its Allot ids.
    pub fn new(spec: &TaskSpec, agent: AgentId) -> Self {
        let container = spec.executor().unwrap_or(&spec.id).clone();
        let (task, executor) = match &spec.gateway {
            Some(it) => (it.task_id.clone(), it.executor_id.clone()),
            None => (spec.id.to_string(), container.to_string()),
        };
        Self { task, executor, agent, container }
    }

    pub fn of(record: &TaskRecord) -> Self {
        Self::new(&record.spec, record.agent.clone())
    }
}

/// The status has the detailed states of `PARTITION_AWARE`, and no `uuid`.
pub fn write(names: &Names, status: &allot_model::TaskStatus) -> TaskStatus {
    let (state, source, reason) = classify(status);
    let mut ours = TaskStatus {
        state,
        source: Some(source),
        reason: reason.map(|it| format!("REASON_{it}")),
        message: Some(status.message.clone()).filter(|it| !it.is_empty()),
        timestamp: Some(wire::seconds(status.time)),
        healthy: status.healthy.or((status.reason == Some(Reason::Unhealthy)).then_some(false)),
        unreachable_time: (state == TaskUnreachable).then(|| status.time.into()),
        ..TaskStatus::default()
    };
    // Pass on a custom executor's own status, unless Allot has a more specific reason.
    if let Some(own) = status.data.as_ref().and_then(|it| json::read::<TaskStatus>(it).ok()) {
        ours = match reason {
            None => TaskStatus { timestamp: own.timestamp.or(ours.timestamp), ..own },
            Some(_) => TaskStatus { data: own.data, labels: own.labels, ..ours },
        };
    }
    TaskStatus {
        task_id: Id::of(&names.task),
        agent_id: Some(Id::of(&names.agent)),
        executor_id: Some(Id::of(&names.executor)),
        container_status: Some(ContainerStatus {
            container_id: Some(Id::of(&names.container)),
            network_infos: Vec::new(),
        }),
        uuid: None,
        ..ours
    }
}

fn classify(status: &allot_model::TaskStatus) -> (wire::TaskState, Source, Option<&'static str>) {
    use Source::{SourceAgent as Agent, SourceExecutor as Executor, SourceMaster as Master};
    let state = match status.state {
        TaskState::Staging => TaskStaging,
        TaskState::Running => TaskRunning,
        TaskState::Killing => TaskKilling,
        TaskState::Unreachable => TaskUnreachable,
        TaskState::Ended(Outcome::Finished) => TaskFinished,
        TaskState::Ended(Outcome::Killed) => TaskKilled,
        TaskState::Ended(Outcome::Dropped) => TaskDropped,
        TaskState::Ended(Outcome::Lost | Outcome::Revoked) => TaskGone,
        _ => TaskFailed,
    };
    let ended = |instead| if status.state.is_ended() { instead } else { state };
    let (state, source, reason) = match status.reason {
        None if status.healthy.is_some() && state == TaskRunning => {
            (state, Executor, "TASK_HEALTH_CHECK_STATUS_UPDATED")
        }
        Some(Reason::OutOfMemory) => (state, Agent, "CONTAINER_LIMITATION_MEMORY"),
        Some(Reason::DiskLimit) => (state, Agent, "CONTAINER_LIMITATION_DISK"),
        Some(
            Reason::LaunchFailed | Reason::FetchFailed | Reason::PullFailed | Reason::AgentFault,
        ) => (state, Agent, "CONTAINER_LAUNCH_FAILED"),
        Some(Reason::InvalidTask) => (TaskError, Agent, "TASK_INVALID"),
        Some(Reason::TimeLimit) => (state, Executor, "MAX_COMPLETION_TIME_REACHED"),
        Some(Reason::Unhealthy) => {
            (ended(TaskKilled), Executor, "TASK_HEALTH_CHECK_STATUS_UPDATED")
        }
        Some(Reason::ExecutorEnded) => (TaskFailed, Agent, "EXECUTOR_TERMINATED"),
        Some(Reason::ExecutorUnresponsive) => (state, Agent, "EXECUTOR_REGISTRATION_TIMEOUT"),
        Some(Reason::AgentRestarted) => (state, Agent, "AGENT_RESTARTED"),
        Some(Reason::AgentUnreachable | Reason::AgentLost) => (state, Master, "AGENT_REMOVED"),
        Some(Reason::AgentReturned) => (state, Master, "AGENT_REREGISTERED"),
        Some(Reason::AgentGone) => (TaskGoneByOperator, Master, "AGENT_REMOVED_BY_OPERATOR"),
        Some(Reason::FrameworkRemoved) => (state, Master, "FRAMEWORK_REMOVED"),
        Some(Reason::MasterRestored) => (state, Master, "TASK_UNKNOWN"),
        Some(Reason::Drained) => (ended(TaskKilled), Agent, "AGENT_DRAINING"),
        Some(it) if it.is_revocation() => (state, Agent, "CONTAINER_PREEMPTED"),
        _ => return (state, Executor, None),
    };
    (state, source, Some(reason))
}
