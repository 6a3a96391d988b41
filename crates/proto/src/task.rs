//! Conversions for `task.proto`.

use std::time::Duration;

use allot_model::{
    Command, GatewayTask, Invalid, Outcome, Reason, TaskKind, TaskPolicy, TaskSpec, TaskState,
    TaskStatus, TaskTemplate, Time,
};

use crate::fields::{micros, millis, read_all, write_all};
use crate::v1;
use crate::v1::task_spec::Kind as WireKind;

/// The message of a plain command with no id and no name, as a job stores it.
impl From<TaskTemplate> for v1::TaskSpec {
    fn from(template: TaskTemplate) -> Self {
        let TaskTemplate {
            resources,
            command,
            grace,
            requires,
            labels,
            cpu_cap,
            time_limit,
            checkpoints,
            backpressure,
            health,
            files,
            image,
            mounts,
            secrets,
            stdin,
            output,
        } = template;
        let (stdin, window_size) = crate::write_stdin(stdin);
        Self {
            id: String::new(),
            name: String::new(),
            kind: None,
            mesos: None,
            resources: Some(resources.into()),
            command: Some(command.into()),
            grace_millis: Some(millis(grace)),
            requires: Some(requires.into()),
            labels,
            cpu_cap,
            time_limit_millis: time_limit.map(millis),
            checkpoints,
            backpressure,
            health: health.map(|check| (*check).into()),
            files: write_all(files),
            image: image.map(|image| (*image).into()),
            mounts: write_all(mounts),
            secrets: write_all(secrets),
            stdin,
            window_size,
            output,
        }
    }
}

impl TryFrom<v1::TaskSpec> for TaskTemplate {
    type Error = Invalid;

    fn try_from(message: v1::TaskSpec) -> Result<Self, Invalid> {
        let v1::TaskSpec {
            id: _,
            name: _,
            kind: _,
            mesos: _,
            resources,
            command,
            grace_millis,
            requires,
            labels,
            cpu_cap,
            time_limit_millis,
            checkpoints,
            backpressure,
            health,
            files,
            image,
            mounts,
            secrets,
            stdin,
            window_size,
            output,
        } = message;
        Ok(Self {
            resources: resources.unwrap_or_default().try_into()?,
            command: command.unwrap_or_default().into(),
            grace: grace_millis.map_or(Self::DEFAULT_GRACE, Duration::from_millis),
            requires: requires.unwrap_or_default().try_into()?,
            labels,
            cpu_cap,
            time_limit: time_limit_millis.map(Duration::from_millis),
            checkpoints,
            backpressure,
            health: health.map(|check| check.try_into().map(Box::new)).transpose()?,
            files: read_all(files)?,
            image: image.map(|image| image.try_into().map(Box::new)).transpose()?,
            mounts: read_all(mounts)?,
            secrets: read_all(secrets)?,
            stdin: crate::read_stdin(stdin, window_size)?,
            output,
        })
    }
}

impl From<Command> for v1::Command {
    fn from(command: Command) -> Self {
        let Command { argv, env, cwd, user, program, .. } = command;
        Self { argv, env, cwd, user, program }
    }
}

impl From<v1::Command> for Command {
    fn from(v1::Command { argv, env, cwd, user, program }: v1::Command) -> Self {
        let mut command = Self::new(argv);
        command.env = env;
        command.cwd = cwd;
        command.user = user;
        command.program = program;
        command
    }
}

impl From<TaskSpec> for v1::TaskSpec {
    fn from(TaskSpec { id, name, kind, template, gateway }: TaskSpec) -> Self {
        let kind = match kind {
            TaskKind::Command => None,
            TaskKind::Executor => Some(WireKind::Executor(v1::Executor {})),
            TaskKind::InExecutor { executor, data } => Some(WireKind::InExecutor(v1::InExecutor {
                executor_id: executor.to_string(),
                data: data.to_vec(),
            })),
            other => unreachable!("{other:?} has no form on the wire"),
        };
        let mesos = gateway.map(|it| v1::MesosTask {
            task_id: it.task_id,
            executor_id: it.executor_id,
            group: it.group,
            description: it.annotation.to_vec(),
        });
        Self { id: id.as_str().into(), name, kind, mesos, ..template.into() }
    }
}

impl TryFrom<v1::TaskSpec> for TaskSpec {
    type Error = Invalid;

    fn try_from(mut message: v1::TaskSpec) -> Result<Self, Invalid> {
        let kind = match message.kind.take() {
            None => TaskKind::Command,
            Some(WireKind::Executor(_)) => TaskKind::Executor,
            Some(WireKind::InExecutor(it)) => {
                TaskKind::InExecutor { executor: it.executor_id.parse()?, data: it.data.into() }
            }
        };
        let gateway = message.mesos.take().map(|it| Box::new(it.into()));
        let id = message.id.parse()?;
        let name = std::mem::take(&mut message.name);
        Ok(Self { id, name, kind, template: message.try_into()?, gateway })
    }
}

impl From<v1::MesosTask> for GatewayTask {
    fn from(message: v1::MesosTask) -> Self {
        let v1::MesosTask { task_id, executor_id, group, description } = message;
        // The message has no fields for these options: it has always implied all three.
        let policy = TaskPolicy {
            overcommits_overhead: true,
            user_is_preference: true,
            allows_empty_executor: true,
        };
        Self { task_id, executor_id, group, annotation: description.into(), policy }
    }
}

const STATES: [(TaskState, v1::TaskState); 10] = [
    (TaskState::Staging, v1::TaskState::Staging),
    (TaskState::Running, v1::TaskState::Running),
    (TaskState::Killing, v1::TaskState::Killing),
    (TaskState::Unreachable, v1::TaskState::Unreachable),
    (TaskState::Ended(Outcome::Finished), v1::TaskState::Finished),
    (TaskState::Ended(Outcome::Failed), v1::TaskState::Failed),
    (TaskState::Ended(Outcome::Killed), v1::TaskState::Killed),
    (TaskState::Ended(Outcome::Lost), v1::TaskState::Lost),
    (TaskState::Ended(Outcome::Revoked), v1::TaskState::Revoked),
    (TaskState::Ended(Outcome::Dropped), v1::TaskState::Dropped),
];

impl From<TaskState> for v1::TaskState {
    fn from(state: TaskState) -> Self {
        let row = STATES.iter().find(|row| row.0 == state);
        row.expect("every state of the model has a row in STATES").1
    }
}

impl TryFrom<v1::TaskState> for TaskState {
    type Error = Invalid;

    fn try_from(state: v1::TaskState) -> Result<Self, Invalid> {
        read_state(state.into())
    }
}

/// A final state from a newer release reads as a failure, so that nobody waits for the task for
/// ever, and nobody takes it for a success.
fn read_state(number: i32) -> Result<TaskState, Invalid> {
    match STATES.iter().find(|row| i32::from(row.1) == number) {
        Some(row) => Ok(row.0),
        None if number >= v1::TaskState::Finished.into() => Ok(TaskState::Ended(Outcome::Failed)),
        None => Err(Invalid::new(format!("task state {number} is unknown to this release"))),
    }
}

const REASONS: [(Reason, v1::Reason); 28] = [
    (Reason::Exited, v1::Reason::Exited),
    (Reason::Signalled, v1::Reason::Signalled),
    (Reason::OutOfMemory, v1::Reason::OutOfMemory),
    (Reason::LaunchFailed, v1::Reason::LaunchFailed),
    (Reason::InvalidTask, v1::Reason::InvalidTask),
    (Reason::AgentFault, v1::Reason::AgentFault),
    (Reason::KilledByFramework, v1::Reason::KilledByFramework),
    (Reason::KilledByOperator, v1::Reason::KilledByOperator),
    (Reason::FrameworkRemoved, v1::Reason::FrameworkRemoved),
    (Reason::AgentUnreachable, v1::Reason::AgentUnreachable),
    (Reason::AgentReturned, v1::Reason::AgentReturned),
    (Reason::AgentLost, v1::Reason::AgentLost),
    (Reason::AgentRestarted, v1::Reason::AgentRestarted),
    (Reason::TimeLimit, v1::Reason::TimeLimit),
    (Reason::InputLost, v1::Reason::InputLost),
    (Reason::OutputFailed, v1::Reason::OutputFailed),
    (Reason::DiskLimit, v1::Reason::DiskLimit),
    (Reason::Unhealthy, v1::Reason::Unhealthy),
    (Reason::FetchFailed, v1::Reason::FetchFailed),
    (Reason::PullFailed, v1::Reason::PullFailed),
    (Reason::ExecutorEnded, v1::Reason::ExecutorEnded),
    (Reason::Guarantee, v1::Reason::Guarantee),
    (Reason::FairShare, v1::Reason::FairShare),
    (Reason::Priority, v1::Reason::Priority),
    (Reason::Drained, v1::Reason::Drained),
    (Reason::AgentGone, v1::Reason::AgentGone),
    (Reason::ExecutorUnresponsive, v1::Reason::ExecutorUnresponsive),
    (Reason::MasterRestored, v1::Reason::MasterRestored),
];

/// A reason as the number that messages carry.
pub fn write_reason(reason: Option<Reason>) -> i32 {
    let Some(reason) = reason else { return v1::Reason::Unspecified.into() };
    let row = REASONS.iter().find(|row| row.0 == reason);
    row.expect("every reason of the model has a row in REASONS").1.into()
}

pub(crate) fn read_reason(number: i32) -> Option<Reason> {
    REASONS.iter().find(|row| i32::from(row.1) == number).map(|row| row.0)
}

impl From<TaskStatus> for v1::TaskStatus {
    fn from(status: TaskStatus) -> Self {
        Self {
            task_id: status.task.as_str().into(),
            sequence: status.sequence,
            state: v1::TaskState::from(status.state).into(),
            time_unix_micros: status.time.as_micros(),
            reason: write_reason(status.reason),
            message: status.message,
            exit_code: status.exit_code,
            signal: status.signal,
            mem_limit_bytes: status.mem_limit,
            mem_peak_bytes: status.mem_peak,
            output_bytes: status.output_bytes,
            leftover_processes: status.leftover_processes,
            healthy: status.healthy,
            cpu_micros: status.cpu_time.map(micros),
            throttled_micros: status.throttled_time.map(micros),
            data: status.data.as_deref().map(Vec::from),
        }
    }
}

impl TryFrom<v1::TaskStatus> for TaskStatus {
    type Error = Invalid;

    fn try_from(message: v1::TaskStatus) -> Result<Self, Invalid> {
        let task = message.task_id.parse()?;
        let state = read_state(message.state)?;
        let time = Time::from_micros(message.time_unix_micros);
        let mut status =
            Self::new(task, message.sequence, state, time).with_message(message.message);
        status.reason = read_reason(message.reason);
        status.exit_code = message.exit_code;
        status.signal = message.signal;
        status.mem_limit = message.mem_limit_bytes;
        status.mem_peak = message.mem_peak_bytes;
        status.output_bytes = message.output_bytes;
        status.leftover_processes = message.leftover_processes;
        status.healthy = message.healthy;
        status.cpu_time = message.cpu_micros.map(Duration::from_micros);
        status.throttled_time = message.throttled_micros.map(Duration::from_micros);
        status.data = message.data.map(Into::into);
        Ok(status)
    }
}
