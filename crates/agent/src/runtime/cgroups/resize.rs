//! Changing the limits of a cgroup that has processes in it.

use std::io::ErrorKind;
use std::path::Path;

use super::files::{self, CgroupError};
use super::stats::Memory;
use super::{Controller, Group, stats, v1, v2};
use crate::formats::{Layout, Limits};

/// If the new memory limit is below what is in use, the old one stays, and this returns the bytes in
/// use. Blocks while the kernel reclaims memory. The process limit is left alone, because the supervisor
/// lowers it when it kills the cgroup.
pub(crate) fn resize(
    layout: Layout,
    task: &str,
    limits: &Limits,
) -> Result<Option<u64>, CgroupError> {
    let unified = layout.unified.is_some();
    let group = Group::of(layout.into(), task);
    if let Some(dir) = group.directory(Controller::Cpu) {
        let limit = if unified { v2::limit } else { v1::limit };
        limit(&dir, Controller::Cpu, limits)?;
        if limits.cpu_cap {
            stats::cap(&dir, limits, unified)?;
        }
    }
    match group.directory(Controller::Memory).zip(limits.mem_bytes) {
        Some((dir, bytes)) if unified => resize_v2(&dir, bytes),
        Some((dir, bytes)) => resize_v1(&dir, bytes),
        None => Ok(None),
    }
}

/// A limit below the current use is not set, because the kernel would enforce it by killing.
fn resize_v2(dir: &Path, bytes: u64) -> Result<Option<u64>, CgroupError> {
    let used = v2::memory(dir).map_or(0, Memory::in_use);
    if used > bytes && v2::mem_cap(dir).is_none_or(|limit| bytes < limit) {
        return Ok(Some(used));
    }
    files::write(dir, "memory.max", bytes).map(|()| None)
}

/// The limit on memory plus swap must never be below the limit on memory, so the order matters.
fn resize_v1(dir: &Path, bytes: u64) -> Result<Option<u64>, CgroupError> {
    let memory = || files::write(dir, "memory.limit_in_bytes", bytes);
    let both = || files::write_if_there(dir, "memory.memsw.limit_in_bytes", bytes).map(drop);
    if v1::mem_cap(dir).is_some_and(|limit| bytes >= limit) {
        return both().and_then(|()| memory()).map(|()| None);
    }
    let used = v1::memory(dir).map_or(0, Memory::in_use);
    // The kernel would refuse this too, but only after dropping the cache or swapping.
    if used > bytes {
        return Ok(Some(used));
    }
    match memory().and_then(|()| both()) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(Some(used)),
        result => result.map(|()| None),
    }
}
