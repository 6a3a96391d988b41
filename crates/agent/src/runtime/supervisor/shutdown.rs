//! Distinguishes a command that has finished from one that a machine shutdown has interrupted.
//!
//! A command may handle SIGTERM by exiting with code 0, which looks like success. But a shutdown
//! signals the supervisor too, at nearly the same time. So the supervisor waits briefly after each
//! exit, and reports the task as interrupted if it gets a signal itself within that time.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::formats::End;

/// The wait if no agent is connected, or if the exit status shows SIGTERM.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// Otherwise the wait is a thousandth of the task's running time, within the bounds below.
const PART_OF_RUNTIME: u32 = 1000;
const MIN_WAIT: Duration = Duration::from_millis(1);
const MAX_WAIT: Duration = Duration::from_millis(200);
const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(5);

/// How long to wait after a command's exit before reporting it.
pub(super) fn wait_after(end: &End, runtime: Duration, has_agent: bool) -> Duration {
    let is_terminated =
        end.signal == Some(libc::SIGTERM) || end.exit_code == Some(128 + libc::SIGTERM);
    if is_terminated || !has_agent {
        return LONG_WAIT;
    }
    let wait = MAX_WAIT.min(runtime / PART_OF_RUNTIME);
    if wait < MIN_WAIT { Duration::ZERO } else { wait }
}

/// Asks systemd whether the machine is shutting down. systemd stops units one after another, so its
/// signals can be minutes apart. This blocks, usually for a few milliseconds.
pub(crate) fn is_under_way() -> bool {
    let mut command = Command::new("systemctl");
    command.arg("is-system-running").env_remove("NOTIFY_SOCKET");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let Ok(mut child) = command.spawn() else { return false };
    let deadline = Instant::now() + SYSTEMD_TIMEOUT;
    while let Ok(None) = child.try_wait() {
        if Instant::now() >= deadline {
            let _ = child.kill();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let mut state = String::new();
    child.stdout.is_some_and(|mut it| it.read_to_string(&mut state).is_ok())
        && state.trim() == "stopping"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_task_does_not_wait_and_a_long_one_hardly_does() {
        let millis = Duration::from_millis;
        let exited = |code| End { exit_code: Some(code), ..End::default() };
        for (runtime, wait) in [(0, 0), (999, 0), (20_000, 20), (3_600_000, 200)] {
            assert_eq!(wait_after(&exited(0), millis(runtime), true), millis(wait));
        }
        assert_eq!(wait_after(&exited(0), millis(0), false), LONG_WAIT);
        assert_eq!(wait_after(&exited(143), millis(0), true), LONG_WAIT);
    }
}
