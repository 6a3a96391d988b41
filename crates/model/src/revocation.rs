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
        let (tasks, signal_in, reason, message, refusal) = Default::default();
        Self { id, tasks, signal_in, reason, message, refusal }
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
    /// The same from `start`, and at `deadline` the tasks that remain are revoked.
    Drain {
        /// Until then it is offered, with the window announced.
        start: Time,
        /// Never before `start`.
        deadline: Time,
    },
    /// Its tasks are lost, and it never returns under its id.
    Gone,
}
