//! A task's status updates, and the reasons that they give.

use std::time::Duration;

use crate::words::words;
use crate::{TaskId, TaskState, Time, limits};

/// Why a task entered its state, for programs. The status's message says it for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The command exited; see the exit code.
    Exited,
    /// A signal that Allot did not send ended the command.
    Signalled,
    /// The kernel killed one of the task's processes at its memory limit.
    OutOfMemory,
    /// The command could not be started: no such program, directory or permitted user.
    LaunchFailed,
    /// The master refused the task as it was written.
    InvalidTask,
    /// The agent could not prepare for the task, through no fault of the task's.
    AgentFault,
    /// The task's framework asked for the kill.
    KilledByFramework,
    /// An operator asked for the kill.
    KilledByOperator,
    /// The task's framework was torn down, or stayed away too long.
    FrameworkRemoved,
    /// The agent is silent.
    AgentUnreachable,
    /// The agent is back.
    AgentReturned,
    /// The agent was unreachable for longer than the master's `--lost-after`.
    AgentLost,
    /// The agent, or its machine, started again and cannot tell how the task ended.
    AgentRestarted,
    /// It ran past its time limit.
    TimeLimit,
    /// Its sandbox grew past its `disk`.
    DiskLimit,
    /// The writer of its stdin went away before the end of the input, and the task needed more.
    InputLost,
    /// Its command succeeded, and not all of its output could be written to its `output` file.
    OutputFailed,
    /// Its health check failed too often.
    Unhealthy,
    /// One of its files could not be fetched, checked or unpacked.
    FetchFailed,
    /// Its image could not be pulled.
    PullFailed,
    /// Its custom executor ended first.
    ExecutorEnded,
    /// Revoked for another role's guarantee.
    Guarantee,
    /// Revoked for another's fair share.
    FairShare,
    /// Revoked for a higher priority in its own role.
    Priority,
    /// Revoked because its agent is being drained.
    Drained,
    /// An operator has marked its agent as gone.
    AgentGone,
    /// The custom executor did not subscribe, or did not stop a task, in time.
    ExecutorUnresponsive,
    /// The master was restored from a backup, and does not know what happened to the task after the
    /// backup was made.
    MasterRestored,
}

impl Reason {
    /// Whether a task that is killed for this reason ends as revoked.
    pub fn is_revocation(self) -> bool {
        matches!(self, Self::Guarantee | Self::FairShare | Self::Priority | Self::Drained)
    }
}

words!(Reason {
    Exited => "exited",
    Signalled => "signalled",
    OutOfMemory => "out_of_memory",
    LaunchFailed => "launch_failed",
    InvalidTask => "invalid_task",
    AgentFault => "agent_fault",
    KilledByFramework => "killed_by_framework",
    KilledByOperator => "killed_by_operator",
    FrameworkRemoved => "framework_removed",
    AgentUnreachable => "agent_unreachable",
    AgentReturned => "agent_returned",
    AgentLost => "agent_lost",
    AgentRestarted => "agent_restarted",
    TimeLimit => "time_limit",
    InputLost => "input_lost",
    OutputFailed => "output_failed",
    DiskLimit => "disk_limit",
    Unhealthy => "unhealthy",
    FetchFailed => "fetch_failed",
    PullFailed => "pull_failed",
    ExecutorEnded => "executor_ended",
    Guarantee => "guarantee",
    FairShare => "fair_share",
    Priority => "priority",
    Drained => "drained",
    AgentGone => "agent_gone",
    ExecutorUnresponsive => "executor_unresponsive",
    MasterRestored => "master_restored",
});

/// A status update: the task has entered a state, or its health has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskStatus {
    /// The task.
    pub task: TaskId,
    /// Rises from 1 with each update that the sender makes for this task. An update that arrives
    /// again has the same number. The status of a task just launched has 0, and is no update.
    pub sequence: u64,
    /// The state entered.
    pub state: TaskState,
    /// When, by the clock of the agent or master that made the update.
    pub time: Time,
    /// Why, where there is more to say than the state.
    pub reason: Option<Reason>,
    /// The reason, as text for people.
    pub message: String,
    /// The command's exit code, if it exited. A program that is not found gives 127, and one that
    /// cannot be run 126, as in a shell.
    pub exit_code: Option<i32>,
    /// The signal that ended the command, if one did.
    pub signal: Option<i32>,
    /// The memory limit that was enforced, in bytes.
    pub mem_limit: Option<u64>,
    /// The most memory that the task used, in bytes, where it was measured.
    pub mem_peak: Option<u64>,
    /// Bytes written to stdout and stderr together, once the task has ended and if they are known.
    pub output_bytes: Option<u64>,
    /// The result of its health check, once there is one. Each change is sent as an update in the
    /// state `Running`.
    pub healthy: Option<bool>,
    /// The CPU time that it used, once it has ended and where that was measured.
    pub cpu_time: Option<Duration>,
    /// How long its CPU cap throttled it.
    pub throttled_time: Option<Duration>,
    /// How many processes outlived its command and had to be ended. The message names them.
    pub leftover_processes: u32,
    /// Data that its custom executor sent with this update. Only the framework sees it.
    #[doc(hidden)]
    pub data: Option<std::sync::Arc<[u8]>>,
}

impl TaskStatus {
    /// A status with no reason or details.
    pub fn new(task: TaskId, sequence: u64, state: TaskState, time: Time) -> Self {
        Self {
            task,
            sequence,
            state,
            time,
            reason: None,
            message: String::new(),
            exit_code: None,
            signal: None,
            mem_limit: None,
            mem_peak: None,
            output_bytes: None,
            healthy: None,
            cpu_time: None,
            throttled_time: None,
            leftover_processes: 0,
            data: None,
        }
    }

    /// The size of its data.
    #[doc(hidden)]
    pub fn data_bytes(&self) -> usize {
        self.data.as_ref().map_or(0, |data| data.len())
    }

    /// Whether one task's queue of updates is over the limit on their number or size.
    #[doc(hidden)]
    pub fn are_too_many<'a>(queue: impl ExactSizeIterator<Item = &'a Self>) -> bool {
        queue.len() > limits::QUEUED_STATUSES
            || queue.map(Self::data_bytes).sum::<usize>() > limits::QUEUED_STATUS_BYTES
    }

    /// Sets the reason and the message.
    #[must_use]
    pub fn because(mut self, reason: Reason, message: impl Into<String>) -> Self {
        self.reason = Some(reason);
        self.with_message(message)
    }

    /// Sets the message, cut to [`limits::MESSAGE_BYTES`].
    #[must_use]
    pub fn with_message(mut self, message: impl Into<String>) -> Self {
        self.message = message.into();
        self.message.truncate(self.message.floor_char_boundary(limits::MESSAGE_BYTES));
        self
    }
}
