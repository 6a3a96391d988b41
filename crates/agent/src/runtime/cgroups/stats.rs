//! A task's cgroup as a set of meters, and its hard cap on CPU.

use std::path::Path;

use super::files::{self, CgroupError};
use super::{Controller, Group, v1, v2};
use crate::formats::Limits;

const PERIOD_MICROS: u64 = 100_000;
/// The kernel accepts no less.
const MIN_QUOTA_MICROS: u64 = 1000;

/// Below this, a peak is not worth the reading of `memory.stat`, which would slow short tasks.
const SMALL_PEAK: u64 = 8 << 20;

/// What is charged to a memory cgroup, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    pub charged: u64,
    /// The page cache and the kernel's caches of inodes and names. Files in a tmpfs and locked
    /// pages cannot be dropped, and are not among them.
    pub caches: u64,
}

impl Memory {
    pub fn in_use(self) -> u64 {
        self.charged.saturating_sub(self.caches)
    }
}

/// On v1 a new cgroup has the period of 100 ms.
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
    /// In microseconds. On v1 only where `cpuacct` shares the hierarchy of `cpu`, as systemd has
    /// it: one more cgroup would slow every launch.
    pub fn cpu(&self) -> Option<u64> {
        match self.unified() {
            Some(dir) => files::keyed(&dir, "cpu.stat", "usage_usec"),
            None => Some(files::number(&self.directory(Controller::Cpu)?, "cpuacct.usage")? / 1000),
        }
    }

    /// In microseconds.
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

    /// Estimates the most memory that was in use, from the kernel's `peak`, which counts caches.
    ///
    /// The caches of now are taken off. That is too much if they grew after the true peak, so the
    /// result is at least `largest_process`: the highest resident set of any one process.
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
