//! The files of cgroup v1, where each controller has a hierarchy of its own.

use std::path::Path;

use super::files::{self, CgroupError};
use super::stats::Memory;
use super::{Controller, Usage};
use crate::formats::Limits;

pub(super) fn limit(
    dir: &Path,
    controller: Controller,
    limits: &Limits,
) -> Result<(), CgroupError> {
    match controller {
        Controller::Cpu => {
            let shares = limits.cpu_millis.saturating_mul(1024) / 1000;
            files::write(dir, "cpu.shares", shares.clamp(2, 262_144))
        }
        Controller::Memory => {
            let Some(bytes) = limits.mem_bytes else { return Ok(()) };
            // In this order, because the limit on memory plus swap must never be the lower one.
            files::write(dir, "memory.limit_in_bytes", bytes)?;
            if !files::write_if_there(dir, "memory.memsw.limit_in_bytes", bytes)? {
                files::write_if_there(dir, "memory.swappiness", 0)?;
            }
            Ok(())
        }
        Controller::Pids => files::write(dir, "pids.max", limits.processes),
    }
}

pub(super) fn usage(memory: &Path) -> Usage {
    Usage {
        oom_kills: files::keyed(memory, "memory.oom_control", "oom_kill").unwrap_or(0),
        mem_peak: files::number(memory, "memory.max_usage_in_bytes"),
    }
}

/// All kernel memory counts as cache. v1 does not report the reclaimable part, which is most of it.
pub(super) fn memory(dir: &Path) -> Option<Memory> {
    let pages = files::sum(dir, "memory.stat", &["total_active_file", "total_inactive_file"]);
    let kernel = files::number(dir, "memory.kmem.usage_in_bytes").unwrap_or(0);
    Some(Memory { charged: files::number(dir, "memory.usage_in_bytes")?, caches: pages + kernel })
}

pub(super) fn cpu_cap(dir: &Path) -> Option<u64> {
    let quota = files::number(dir, "cpu.cfs_quota_us")?;
    quota.checked_mul(1000)?.checked_div(files::number(dir, "cpu.cfs_period_us")?)
}

/// No limit reads as a number near 2^63.
pub(super) fn mem_cap(dir: &Path) -> Option<u64> {
    files::number(dir, "memory.limit_in_bytes").filter(|&bytes| bytes < 1 << 62)
}
