//! Turns a task's final status into the run's exit code, and into a message.

use allot_model::{Outcome, Reason, TaskStatus};
use nix::sys::signal::Signal::SIGKILL;

/// The exit code for a failure of Allot itself rather than of a task, as in `docker run`.
pub const OWN_FAILURE: u8 = 125;

pub fn signal_code(signal: i32) -> u8 {
    u8::try_from(signal.saturating_add(128)).unwrap_or(1)
}

/// The exit code of a run that has only this task. It is 0 only if the task succeeded. A task that
/// was killed, or whose child ran out of memory, has not succeeded even if it exited with 0.
pub fn exit_code(outcome: Outcome, status: &TaskStatus) -> u8 {
    let own = status.exit_code.and_then(|code| u8::try_from(code).ok()).filter(|&code| code != 0);
    match (outcome, own.or(status.signal.map(signal_code))) {
        (Outcome::Finished, _) => 0,
        (Outcome::Lost | Outcome::Dropped, _) => OWN_FAILURE,
        (_, Some(code)) => code,
        (_, None) if status.reason == Some(Reason::OutOfMemory) => signal_code(SIGKILL as i32),
        (_, None) => 1,
    }
}

pub fn describe(outcome: Outcome, status: &TaskStatus) -> String {
    // When a task is revoked for other work, the master's message is a whole clause, such as
    // "revoked for the guarantee of ...".
    let is_for_other_work =
        matches!(status.reason, Some(Reason::Guarantee | Reason::FairShare | Reason::Priority));
    if outcome == Outcome::Revoked && is_for_other_work {
        return format!("task {} was {}", status.task, status.message);
    }
    if outcome == Outcome::Finished {
        return format!("task {} {}", status.task, status.message);
    }
    let what = match (outcome, status.reason) {
        (_, Some(Reason::DiskLimit)) => "went over its disk limit".into(),
        (_, Some(Reason::TimeLimit | Reason::Unhealthy | Reason::InputLost)) => {
            "was stopped".into()
        }
        (_, Some(Reason::FetchFailed)) => "could not fetch its files".into(),
        (_, Some(Reason::PullFailed)) => "could not be started".into(),
        (Outcome::Failed, _) => "failed".into(),
        (Outcome::Dropped, _) => "could not be started".into(),
        (outcome, _) => format!("was {outcome}"),
    };
    let why = match (status.message.as_str(), status.exit_code, status.signal) {
        ("", Some(code), _) => format!(": exit code {code}"),
        ("", None, Some(signal)) => format!(": signal {signal}"),
        ("", None, None) => String::new(),
        (message, ..) => format!(": {message}"),
    };
    format!("task {} {what}{why}", status.task)
}

#[cfg(test)]
mod tests {
    use allot_model::{TaskState, Time};

    use super::*;

    #[test]
    fn only_success_gives_zero() {
        for (outcome, code, signal, reason, expected) in [
            (Outcome::Finished, Some(0), None, Reason::Exited, 0),
            (Outcome::Failed, Some(3), None, Reason::Exited, 3),
            (Outcome::Failed, None, Some(11), Reason::Signalled, 139),
            (Outcome::Failed, Some(0), None, Reason::OutOfMemory, 137),
            (Outcome::Killed, Some(0), None, Reason::KilledByOperator, 1),
            (Outcome::Lost, None, None, Reason::AgentLost, 125),
        ] {
            let state = TaskState::Ended(outcome);
            let mut status = TaskStatus::new("t".parse().unwrap(), 1, state, Time::default())
                .because(reason, "");
            status.exit_code = code;
            status.signal = signal;
            assert_eq!(exit_code(outcome, &status), expected, "{status:?}");
        }
    }
}
