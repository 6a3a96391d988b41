//! Leftovers: processes that still run after a task's command has exited. They get a short time to
//! finish, and are then killed and named in the task's status.

use std::fs;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, getpgid};

use crate::formats::End;
use crate::host::condition::one_line;
use crate::host::procfs;
use crate::runtime::containment::init::is_init;

/// Long enough for a `tee` or a `gzip` to finish. A shorter grace period takes precedence.
const MAX_WAIT: Duration = Duration::from_secs(10);
const MAX_NAMED: usize = 8;

/// The time that the leftovers still have.
#[derive(Clone, Copy)]
pub(super) struct LeftoverWait {
    pub left: Duration,
    counted: Instant,
}

impl LeftoverWait {
    pub fn new(grace: Duration, now: Instant) -> Self {
        Self { left: grace.min(MAX_WAIT), counted: now }
    }

    /// Counts the time since the last call, unless a slow reader is blocking the task's output.
    pub fn count(&mut self, now: Instant, is_held_up: bool) {
        let passed = now.saturating_duration_since(std::mem::replace(&mut self.counted, now));
        if !is_held_up {
            self.left = self.left.saturating_sub(passed);
        }
    }
}

/// The children of a process's main thread.
pub(super) fn children(pid: i32) -> Vec<i32> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// The processes whose parent has died. They are reparented to the supervisor or a cell's init.
pub(super) fn orphans(is_command: impl Fn(&i32) -> bool) -> Vec<i32> {
    let own = children(std::process::id() as i32).into_iter().filter(|pid| !is_command(pid));
    own.flat_map(|pid| if is_init(pid) { children(pid) } else { vec![pid] }).collect()
}

pub(super) fn members_of(process_group: i32) -> Vec<i32> {
    let is_member =
        |pid: &i32| getpgid(Some(Pid::from_raw(*pid))) == Ok(Pid::from_raw(process_group));
    procfs::pids().filter(is_member).collect()
}

/// Records in `end` that these processes are about to be killed.
pub(super) fn record(end: &mut End, pids: Vec<i32>) {
    for pid in pids {
        let Ok(name) = fs::read(format!("/proc/{pid}/comm")) else { continue };
        end.leftovers += 1;
        if end.leftover_names.len() < MAX_NAMED {
            let name = one_line(&String::from_utf8_lossy(&name));
            end.leftover_names.push(format!("{name} (pid {pid})"));
        }
    }
}
