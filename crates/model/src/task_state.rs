//! A task's life: its states, and the one table that moves it between them.

use std::fmt;

use crate::words::words;

/// How a task ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It exited with code 0.
    Finished,
    /// It exited with another code, died of a signal or of its memory limit, or its command could
    /// not be started.
    Failed,
    /// It was killed on request.
    Killed,
    /// Its agent is gone, or no longer knows what became of it. It may have run.
    Lost,
    /// It never started, through no fault of its own, so running it again is safe.
    Dropped,
    /// The master stopped it to give its resources to someone else, or to drain its agent. This is
    /// not the task's fault, whatever its exit code was.
    Revoked,
}

/// Where a task is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum TaskState {
    /// Launched, and not yet started.
    Staging,
    /// Started.
    Running,
    /// Asked to stop, and not yet gone.
    Killing,
    /// Its agent is silent. The task may well be running.
    Unreachable,
    /// Final.
    Ended(Outcome),
}

/// Something that the master learns about a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskEvent {
    /// The agent has started it.
    Started,
    /// Somebody wants it stopped.
    KillRequested,
    /// Its agent fell silent.
    AgentSilent,
    /// Its agent is back, and the task is alive or still to be started.
    AgentReturned {
        /// Whether it had started.
        started: bool,
        /// Whether a kill is outstanding.
        kill_requested: bool,
    },
    /// It is over.
    Ended(Outcome),
}

/// What an event does to a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The state changes, and the framework is told.
    MoveTo(TaskState),
    /// The event was late or repeated.
    Stay,
}

/// The table. It has no catch-all arm, so a new state or event must be decided for every pair.
pub fn transition(state: TaskState, event: TaskEvent) -> Step {
    use Step::{MoveTo, Stay};
    use TaskEvent::{AgentReturned, AgentSilent, KillRequested, Started};
    use TaskState::{Ended, Killing, Running, Staging, Unreachable};
    match (state, event) {
        (Ended(_), _) => Stay,
        (Staging | Running | Killing | Unreachable, TaskEvent::Ended(how)) => MoveTo(Ended(how)),

        (Staging, Started) => MoveTo(Running),
        (Running | Killing | Unreachable, Started) => Stay,

        (Staging | Running, KillRequested) => MoveTo(Killing),
        (Killing | Unreachable, KillRequested) => Stay,

        (Staging | Running | Killing, AgentSilent) => MoveTo(Unreachable),
        (Unreachable, AgentSilent) => Stay,

        (Unreachable, AgentReturned { kill_requested: true, .. }) => MoveTo(Killing),
        (Unreachable, AgentReturned { started: true, .. }) => MoveTo(Running),
        (Unreachable, AgentReturned { .. }) => MoveTo(Staging),
        (Staging | Running | Killing, AgentReturned { .. }) => Stay,
    }
}

impl TaskState {
    /// How the task ended, if it has.
    pub fn outcome(self) -> Option<Outcome> {
        match self {
            Self::Ended(outcome) => Some(outcome),
            Self::Staging | Self::Running | Self::Killing | Self::Unreachable => None,
        }
    }

    /// Whether the state is final.
    pub fn is_ended(self) -> bool {
        self.outcome().is_some()
    }
}

words!(Outcome {
    Finished => "finished",
    Failed => "failed",
    Killed => "killed",
    Lost => "lost",
    Dropped => "dropped",
    Revoked => "revoked",
});

impl fmt::Display for TaskState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Staging => f.pad("staging"),
            Self::Running => f.pad("running"),
            Self::Killing => f.pad("killing"),
            Self::Unreachable => f.pad("unreachable"),
            Self::Ended(outcome) => outcome.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_of_state_and_event() {
        use TaskState::{Ended, Killing, Running, Staging, Unreachable};
        let returned =
            |started, kill_requested| TaskEvent::AgentReturned { started, kill_requested };
        let events = [
            TaskEvent::Started,
            TaskEvent::KillRequested,
            TaskEvent::AgentSilent,
            returned(false, false),
            returned(true, false),
            returned(true, true),
            TaskEvent::Ended(Outcome::Failed),
        ];
        let row = |state| {
            let cells = events.map(|event| match transition(state, event) {
                Step::MoveTo(next) => next.to_string(),
                Step::Stay => "-".to_string(),
            });
            cells.join(" ")
        };
        assert_eq!(row(Staging), "running killing unreachable - - - failed");
        assert_eq!(row(Running), "- killing unreachable - - - failed");
        assert_eq!(row(Killing), "- - unreachable - - - failed");
        assert_eq!(row(Unreachable), "- - - staging running killing failed");
        assert_eq!(row(Ended(Outcome::Finished)), "- - - - - - -");
    }
}
