//! Tells the processes of one `allot exec` from the other processes of its task.
//!
//! They share the task's cgroup, and a daemon leaves its session and may overwrite its environment.
//! So the *mark* is an unusual value of the hard limit `RLIMIT_LOCKS`. Every descendant inherits
//! it, anyone can read it, and Linux has ignored that limit since 2.4.25.

use std::fs;
use std::ops::Range;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;

use crate::host::process::Handle;
use crate::host::procfs;
use crate::runtime::cgroups::Group;

const MARKS: Range<u64> = 1 << 30..1 << 31;
/// A process may fork between being seen and being killed, so the search is repeated.
const ROUNDS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExecMark(pub u64);

impl ExecMark {
    /// Never above this process's own mark, if it has one, because only root can raise a limit.
    pub fn random() -> Self {
        let end = Self::of(std::process::id() as i32).map_or(MARKS.end, |own| own.0);
        let random = u64::from(uuid::Uuid::new_v4().as_fields().0);
        Self(MARKS.start + random % (end - MARKS.start).max(1))
    }

    /// Marks this process. It makes only a system call, so a forked child may call it.
    pub(super) fn apply(self) {
        let _ = setrlimit(Resource::RLIMIT_LOCKS, self.0 as _, self.0 as _);
    }

    pub fn of(pid: i32) -> Option<Self> {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
        let values = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
        let hard = values.split_whitespace().nth(1)?.parse().ok()?;
        MARKS.contains(&hard).then_some(Self(hard))
    }

    /// Kills the processes whose mark is `wanted`, in a task's cgroup or else on the whole machine.
    /// Returns how many there were.
    pub fn kill(group: Option<&Group>, wanted: impl Fn(Self) -> bool) -> usize {
        let is_wanted = |pid: &i32| {
            Self::of(*pid).is_some_and(&wanted)
                && procfs::Stat::of(*pid).is_some_and(|it| !it.is_zombie)
        };
        let mut killed = Vec::new();
        for _ in 0..ROUNDS {
            let before = killed.len();
            let pids = group.map_or_else(|| procfs::pids().collect(), Group::processes);
            for pid in pids.into_iter().filter(is_wanted) {
                // Check again, in case the pid was reused before the handle was opened.
                let handle =
                    Handle::open(pid).filter(|_| !killed.contains(&pid) && is_wanted(&pid));
                if let Some(handle) = handle {
                    handle.signal(Signal::SIGKILL);
                    killed.push(pid);
                }
            }
            if killed.len() == before {
                break;
            }
        }
        killed.len()
    }
}
