//! Taking resources back: for another's claim, or for maintenance.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::{Invalid, Reason, RevocationId, TaskId, Time};

/// Whether the master revokes work for waiting demand. A drain works in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RevocationMode {
    /// It does, and lends idle guarantees to revocable roles.
    #[default]
    On,
    /// It only reports what it would revoke.
    DryRun,
    /// It does not.
    Off,
}

impl FromStr for RevocationMode {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
            "on" => Ok(Self::On),
            "dry-run" => Ok(Self::DryRun),
            "off" => Ok(Self::Off),
            _ => Err(Invalid::value("revocation mode", text, "use on, dry-run or off")),
        }
    }
}

impl fmt::Display for RevocationMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::On => "on",
            Self::DryRun => "dry-run",
            Self::Off => "off",
        })
    }
}

/// Tells a framework that some of its tasks on one agent are about to be revoked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RevocationNotice {
    /// A later notice with the same id replaces this one.
    pub id: RevocationId,
    /// The tasks. With none, the revocation is called off for this framework.
    pub tasks: Vec<TaskId>,
    /// When they get SIGTERM.
    pub signal_in: Duration,
    /// False for a drain that waits. `signal_in` then reaches to [`DrainWindow::NEVER`].
    pub has_deadline: bool,
    /// For a fair share: the framework's other tasks there that would lose too much work.
    pub protected: Vec<TaskId>,
    /// Why, for programs.
    pub reason: Option<Reason>,
    /// For whom and why, for people.
    pub message: String,
    /// Why the framework's offer of other tasks was not taken, if this answers one.
    pub refusal: Option<String>,
}

impl RevocationNotice {
    /// A notice that calls the revocation off.
    pub fn new(id: RevocationId) -> Self {
        let (tasks, signal_in, protected, reason, message, refusal) = Default::default();
        Self { id, tasks, signal_in, has_deadline: true, protected, reason, message, refusal }
    }
}

/// What an operator has decided about an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Maintenance {
    /// What is to happen.
    pub kind: MaintenanceKind,
    /// The operator's own words.
    pub reason: String,
}

/// The kinds of [`Maintenance`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaintenanceKind {
    /// It gets no new tasks, and nothing is killed.
    Cordon,
    /// The same from the window's start, when frameworks are asked to leave.
    Drain(DrainWindow),
    /// Its tasks are lost, and it never returns under its id.
    Gone,
}

/// When an agent is drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DrainWindow {
    /// Until then the agent is offered, with the window announced.
    pub start: Time,
    /// The tasks that remain then are revoked. Without one, the drain waits for them.
    pub deadline: Option<Time>,
    /// When a scheduled maintenance is expected to be over. It is only announced.
    pub expected_end: Option<Time>,
}

impl DrainWindow {
    /// Stands for "no deadline" where a time is required: the start of the year 9999.
    pub const NEVER: Time = Time::from_micros(253_370_764_800_000_000);

    /// The deadline, or else [`NEVER`](Self::NEVER).
    pub fn deadline_or_never(&self) -> Time {
        self.deadline.unwrap_or(Self::NEVER)
    }
}
