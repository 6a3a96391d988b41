//! Reads the usage statistics of a task's cgroup, and sets its hard cap on CPU.

use std::path::Path;

use super::files::{self, CgroupError};
use super::{Controller, Group, v1, v2};
use crate::formats::Limits;

const PERIOD_MICROS: u64 = 100_000;
/// The smallest quota that the kernel accepts.
const MIN_QUOTA_MICROS: u64 = 1000;

/// A smaller peak is not corrected for caches, because reading `memory.stat` slows short tasks.
const SMALL_PEAK: u64 = 8 << 20;

/// What is charged to a memory cgroup, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    pub charged: u64,
    /// The page cache and the inode and dentry caches. Files in a tmpfs and locked pages are not
    /// included, because the kernel cannot drop them.
    pub caches: u64,
}

impl Memory {
    pub fn in_use(self) -> u64 {
        self.charged.saturating_sub(self.caches)
    }
}

/// On v1 the period need not be written, because a new cgroup already has 100 ms.
pub(super) fn cap(dir: &Path, limits: &Limits, unified: bool) -> Result<(), CgroupError> {
    let quota = limits.cpu_millis.saturating_mul(PERIOD_MICROS / 1000).max(MIN_QUOTA_MICROS);
    let (file, value) = if unified {
        ("cpu.max", format!("{quota} {PERIOD_MICROS}"))
    } else {
        ("cpu.cfs_quota_us", quota.to_string())
    };
    files::write(dir, file, value).map_err(|error| error.during("enforce the CPU cap"))
}

impl Group {
    /// CPU time in microseconds. On v1 it is known only if `cpuacct` shares the hierarchy of `cpu`,
    /// as it does under systemd. A separate cgroup for it would slow every launch.
    pub fn cpu(&self) -> Option<u64> {
        match self.unified() {
            Some(dir) => files::keyed(&dir, "cpu.stat", "usage_usec"),
            None => Some(files::number(&self.directory(Controller::Cpu)?, "cpuacct.usage")? / 1000),
        }
    }

    /// The time for which the CPU cap has throttled the task, in microseconds.
    pub fn throttled(&self) -> Option<u64> {
        let dir = self.directory(Controller::Cpu)?;
        match self.layout().unified {
            Some(_) => files::keyed(&dir, "cpu.stat", "throttled_usec"),
            None => Some(files::keyed(&dir, "cpu.stat", "throttled_time")? / 1000),
        }
    }

    /// The memory in use, which leaves out the caches that the kernel can drop.
    pub fn mem(&self) -> Option<u64> {
        self.memory().map(Memory::in_use)
    }

    /// Estimates the peak memory use without caches, from the kernel's `peak`, which includes them.
    ///
    /// The current caches are subtracted. That is too much if they grew after the real peak, so the
    /// result is at least `largest_process`, the peak resident set size of any one process.
    pub fn mem_peak(&self, peak: u64, largest_process: impl FnOnce() -> u64) -> u64 {
        if peak < SMALL_PEAK {
            return peak;
        }
        let Some(memory) = self.memory() else { return peak };
        peak.saturating_sub(memory.caches).max(memory.in_use()).max(largest_process()).min(peak)
    }

    fn memory(&self) -> Option<Memory> {
        let read = if self.layout().unified.is_some() { v2::memory } else { v1::memory };
        read(&self.directory(Controller::Memory)?)
    }

    pub fn mem_limit(&self) -> Option<u64> {
        let dir = self.directory(Controller::Memory)?;
        v2::mem_cap(&dir).or_else(|| v1::mem_cap(&dir))
    }

    pub fn threads(&self) -> Option<u64> {
        files::number(&self.directory(Controller::Pids)?, "pids.current")
    }
}
