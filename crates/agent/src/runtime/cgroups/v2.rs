//! The files of cgroup v2, where a cgroup cannot both have processes and enable controllers for its
//! children.

use std::io::ErrorKind;
use std::path::Path;

use super::files::{self, CgroupError};
use super::stats::Memory;
use super::{Controller, Mounts, Usage};
use crate::formats::Limits;

/// The child cgroup to which the agent and its supervisor move, to leave their own one empty.
pub(super) const LEAF: &str = "allot-daemons";

pub(super) fn limit(
    dir: &Path,
    controller: Controller,
    limits: &Limits,
) -> Result<(), CgroupError> {
    match controller {
        // One cpu is the default weight of 100.
        Controller::Cpu => {
            files::write(dir, "cpu.weight", (limits.cpu_millis / 10).clamp(1, 10_000))
        }
        Controller::Memory => {
            let Some(bytes) = limits.mem_bytes else { return Ok(()) };
            files::write(dir, "memory.max", bytes)?;
            files::write_if_there(dir, "memory.swap.max", 0).map(drop)
        }
        Controller::Pids => files::write(dir, "pids.max", limits.processes),
    }
}

pub(super) fn usage(dir: &Path) -> Usage {
    Usage {
        oom_kills: files::keyed(dir, "memory.events", "oom_kill").unwrap_or(0),
        // Since Linux 5.19.
        mem_peak: files::number(dir, "memory.peak"),
    }
}

pub(super) fn memory(dir: &Path) -> Option<Memory> {
    let caches =
        files::sum(dir, "memory.stat", &["active_file", "inactive_file", "slab_reclaimable"]);
    Some(Memory { charged: files::number(dir, "memory.current")?, caches })
}

pub(super) fn cpu_cap(dir: &Path) -> Option<u64> {
    let text = files::text(dir, "cpu.max");
    let (quota, period) = text.trim().split_once(' ')?;
    quota.parse::<u64>().ok()?.checked_mul(1000)?.checked_div(period.parse().ok()?)
}

pub(super) fn mem_cap(dir: &Path) -> Option<u64> {
    files::number(dir, "memory.max")
}

fn lists(dir: &Path, file: &str, controller: Controller) -> bool {
    files::text(dir, file).split_whitespace().any(|name| name == controller.name())
}

pub(super) fn offers(dir: &Path, controller: Controller) -> bool {
    lists(dir, "cgroup.controllers", controller)
}

/// Gives the children of `dir` this controller.
pub(super) fn enable(dir: &Path, controller: Controller) -> Result<(), CgroupError> {
    if lists(dir, "cgroup.subtree_control", controller) {
        return Ok(());
    }
    files::write(dir, "cgroup.subtree_control", format!("+{}", controller.name()))
}

/// Moves this process out of `base`. Fails if another process is there, which it must not move.
///
/// The check is needed because the kernel accepts `+cpu` and `+pids` in a cgroup with processes,
/// and then treats its children as threaded, so that no process can join them.
pub(super) fn vacate(base: &Path) -> Result<(), CgroupError> {
    // Only the machine's root cgroup lacks this file, and it is exempt from the rule.
    if !base.join("cgroup.type").exists() {
        return Ok(());
    }
    let me = std::process::id().to_string();
    let inside = files::text(base, "cgroup.procs");
    if inside.lines().any(|pid| pid != me) {
        let why = std::io::Error::new(ErrorKind::ResourceBusy, "it contains other processes");
        return Err(CgroupError::new("enable controllers in", base, why));
    }
    if inside.is_empty() {
        return Ok(());
    }
    files::make_unless_there(&base.join(LEAF))?;
    files::write(&base.join(LEAF), "cgroup.procs", me)
}

/// Undoes [`vacate`], if this process is the last thing beneath the cgroup that it started in.
pub(crate) fn leave_leaf() -> Result<(), CgroupError> {
    let Some(leaf) = Mounts::read().unified().map(|hierarchy| hierarchy.own.clone()) else {
        return Ok(());
    };
    let Some(base) = leaf.parent().filter(|_| leaf.ends_with(LEAF)) else { return Ok(()) };
    let me = std::process::id().to_string();
    if files::children(base).len() > 1 || files::text(&leaf, "cgroup.procs").trim() != me {
        return Ok(());
    }
    for name in files::text(base, "cgroup.subtree_control").split_whitespace() {
        files::write(base, "cgroup.subtree_control", format!("-{name}"))?;
    }
    files::write(base, "cgroup.procs", me)?;
    files::remove_tree(&leaf)
}
