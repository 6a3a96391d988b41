//! Revocation (preemption) and maintenance: the two reasons for which the master stops tasks.

use std::time::Duration;

use crate::words::words;
use crate::{Reason, RevocationId, TaskId, Time};

/// Whether the master revokes work for waiting demand. A drain works in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RevocationMode {
    /// Tasks are revoked, and unused guarantees are lent to revocable roles.
    #[default]
    On,
    /// The master only reports what it would revoke.
    DryRun,
    /// Nothing is revoked.
    Off,
}

words!(RevocationMode, "revocation mode" {
    On => "on",
    DryRun => "dry-run",
    Off => "off",
});

/// Tells a framework that some of its tasks on one agent are about to be revoked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RevocationNotice {
    /// A later notice with the same id replaces this one.
    pub id: RevocationId,
    /// The tasks. An empty list means that the revocation is cancelled for this framework.
    pub tasks: Vec<TaskId>,
    /// When they get SIGTERM.
    pub signal_in: Duration,
    /// False for a drain without a deadline. `signal_in` then reaches to [`DrainWindow::NEVER`].
    pub has_deadline: bool,
    /// Only for a fair share: the framework's other tasks on the agent that were not chosen because
    /// they would lose too much work.
    pub protected: Vec<TaskId>,
    /// Why, for programs.
    pub reason: Option<Reason>,
    /// Who gets the resources and why, as text for people.
    pub message: String,
    /// If this notice answers a substitution that was refused: the reason.
    pub refusal: Option<String>,
}

impl RevocationNotice {
    /// A notice that calls the revocation off.
    pub fn new(id: RevocationId) -> Self {
        Self {
            id,
            tasks: Vec::new(),
            signal_in: Duration::ZERO,
            has_deadline: true,
            protected: Vec::new(),
            reason: None,
            message: String::new(),
            refusal: None,
        }
    }
}

/// What an operator has decided about an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Maintenance {
    /// What is to happen.
    pub kind: MaintenanceKind,
    /// The reason that the operator gave.
    pub reason: String,
}

/// The kinds of [`Maintenance`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaintenanceKind {
    /// It gets no new tasks, and nothing is killed.
    Cordon,
    /// From the window's start it gets no new tasks, and frameworks are asked to move theirs.
    Drain(DrainWindow),
    /// Its tasks are lost, and it never returns under its id.
    Gone,
}

/// When an agent is drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DrainWindow {
    /// Until then the agent is offered, with the window announced.
    pub start: Time,
    /// The tasks that remain at this time are revoked. Without a deadline, the drain waits for
    /// them.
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
