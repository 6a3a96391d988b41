//! The processes that a command leaves behind: how long they may go on, and how they are named.

use std::fs;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, getpgid};

use super::wire::End;
use crate::host::condition::one_line;

/// Time for a `tee` or a `gzip` to finish. A task's grace period may be shorter, and then applies.
const MOST_WAIT: Duration = Duration::from_secs(10);
const MOST_NAMED: usize = 8;

/// What is left of the time for which they may go on undisturbed.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub left: Duration,
    counted: Instant,
}

impl Wait {
    pub fn new(grace: Duration, now: Instant) -> Self {
        Self { left: grace.min(MOST_WAIT), counted: now }
    }

    /// Time does not count while their output is held up by a slow reader.
    pub fn count(&mut self, now: Instant, is_held_up: bool) {
        let passed = now.saturating_duration_since(std::mem::replace(&mut self.counted, now));
        if !is_held_up {
            self.left = self.left.saturating_sub(passed);
        }
    }
}

/// The supervisor's own. A process whose parent has died is among them.
pub(super) fn children() -> Vec<i32> {
    let list = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

pub(super) fn members_of(process_group: i32) -> Vec<i32> {
    let is_member =
        |pid: &i32| getpgid(Some(Pid::from_raw(*pid))) == Ok(Pid::from_raw(process_group));
    super::strays::all_processes().filter(is_member).collect()
}

/// Notes in `end` that these processes are about to be ended.
pub(super) fn record(end: &mut End, pids: Vec<i32>) {
    for pid in pids {
        let Ok(name) = fs::read(format!("/proc/{pid}/comm")) else { continue };
        end.leftovers += 1;
        if end.leftover_names.len() < MOST_NAMED {
            let name = one_line(&String::from_utf8_lossy(&name));
            end.leftover_names.push(format!("{name} (pid {pid})"));
        }
    }
}
