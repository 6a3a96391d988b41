//! A task's cgroup as a set of meters, and its hard cap on CPU.

use std::path::Path;

use super::files::{self, CgroupError};
use super::{Controller, Group, Limits, v1, v2};

const PERIOD_MICROS: u64 = 100_000;
/// The kernel accepts no less.
const LEAST_QUOTA_MICROS: u64 = 1000;

/// On v1 a new cgroup has the period of 100 ms.
pub(super) fn cap(dir: &Path, limits: &Limits, unified: bool) -> Result<(), CgroupError> {
    let quota = limits.cpu_millis.saturating_mul(PERIOD_MICROS / 1000).max(LEAST_QUOTA_MICROS);
    let (file, value) = match unified {
        true => ("cpu.max", format!("{quota} {PERIOD_MICROS}")),
        false => ("cpu.cfs_quota_us", quota.to_string()),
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

    pub fn mem(&self) -> Option<u64> {
        let unified = self.layout().unified.is_some();
        let file = if unified { "memory.current" } else { "memory.usage_in_bytes" };
        files::number(&self.directory(Controller::Memory)?, file)
    }

    pub fn mem_limit(&self) -> Option<u64> {
        let dir = self.directory(Controller::Memory)?;
        v2::mem_cap(&dir).or_else(|| v1::mem_cap(&dir))
    }

    pub fn threads(&self) -> Option<u64> {
        files::number(&self.directory(Controller::Pids)?, "pids.current")
    }
}
