//! Spare v1 cgroups: those of ended tasks, kept briefly and renamed for the next tasks.
//!
//! Creating and removing three cgroups costs more than a short task does. A memory cgroup is never
//! kept, because page cache and kernel objects stay charged to it.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::files::{self, CgroupError};
use super::{Controller, Group};
use crate::formats::Layout;

const KEPT_FOR: Duration = Duration::from_millis(500);
/// The most spares for each controller.
const MAX_SPARES: usize = 64;
const CPU_AS_MADE: [(&str, &str); 3] =
    [("cpu.cfs_quota_us", "-1"), ("cpu.cfs_period_us", "100000"), ("cpu.idle", "0")];
const CONTROLLERS: [Controller; 2] = [Controller::Cpu, Controller::Pids];

/// For each controller, when each spare expires and its path, still named after its last task.
#[derive(Default)]
pub(crate) struct Spares([VecDeque<(Instant, PathBuf)>; CONTROLLERS.len()]);

/// Whether the cgroup is empty, and has no counter or setting that would affect the next task.
fn is_as_new(dir: &Path, controller: Controller) -> bool {
    let is_unspoiled = match controller {
        // A shared `cpuacct` has counted CPU time. A task run as root may have changed settings.
        Controller::Cpu => {
            let is_as_made = |(file, value)| ["", value].contains(&files::text(dir, file).trim());
            !dir.join("cpuacct.usage").exists() && CPU_AS_MADE.into_iter().all(is_as_made)
        }
        // `pids.peak` exists since Linux 6.1. Before that, only refused forks are counted.
        Controller::Pids => {
            let marks = files::number(dir, "pids.peak").map(|peak| peak <= 1);
            marks.unwrap_or_else(|| files::keyed(dir, "pids.events", "max") == Some(0))
                && files::number(dir, "pids.current") == Some(0)
        }
        Controller::Memory => false,
    };
    is_unspoiled && files::children(dir).is_empty()
}

impl Spares {
    /// Renames spares for `group`, if there are any. The caller creates the rest, and sets limits.
    pub fn supply(&mut self, group: &Group) {
        for (spares, controller) in self.0.iter_mut().zip(CONTROLLERS) {
            let Some(dir) = group.directory(controller) else { continue };
            if spares.back().is_some_and(|(_, spare)| fs::rename(spare, dir).is_ok()) {
                spares.pop_back();
            }
        }
    }

    /// Removes an empty cgroup that never had a CPU cap, but keeps the reusable parts as spares.
    pub fn take_back(&mut self, group: &Group, now: Instant) -> Result<(), CgroupError> {
        // Removing the memory cgroup fails if it has a process, so success shows that all are
        // empty.
        let Some(memory) = group.directory(Controller::Memory) else { return group.remove() };
        files::remove_tree(&memory)?;
        let dirs = CONTROLLERS.map(|controller| group.directory(controller));
        let is_shared = dirs[0] == dirs[1];
        let mut kept = [None, None];
        for (index, dir) in dirs.into_iter().enumerate() {
            match dir.filter(|dir| *dir != memory) {
                Some(dir)
                    if !is_shared
                        && self.0[index].len() < MAX_SPARES
                        && is_as_new(&dir, CONTROLLERS[index]) =>
                {
                    kept[index] = Some((now + KEPT_FOR, dir));
                }
                Some(dir) => files::remove_tree(&dir)?,
                None => {}
            }
        }
        self.0.iter_mut().zip(kept).for_each(|(spares, kept)| spares.extend(kept));
        Ok(())
    }

    /// Removes the spares of a supervisor that was killed. They have no matching memory cgroup.
    pub fn sweep(layout: &Layout) {
        let Some(memory) = layout.directory(Controller::Memory) else { return };
        let parents = CONTROLLERS.into_iter().filter_map(|it| layout.directory(it));
        for dir in parents.flat_map(files::children) {
            if dir.file_name().is_some_and(|name| !memory.join(name).exists()) {
                // This fails, harmlessly, for a cgroup that has a process.
                let _ = fs::remove_dir(dir);
            }
        }
    }

    /// Removes the spares that have expired, or all if `now` is `None`. Returns the next expiry.
    pub fn expire(&mut self, now: Option<Instant>, report: fn(CgroupError)) -> Option<Instant> {
        for spares in &mut self.0 {
            let due = spares.partition_point(|(at, _)| now.is_none_or(|now| *at <= now));
            spares
                .drain(..due)
                .filter_map(|(_, dir)| files::remove_tree(&dir).err())
                .for_each(report);
        }
        self.0.iter().filter_map(|spares| Some(spares.front()?.0)).min()
    }
}
