//! The v1 cgroups of ended tasks that are as good as new, for the next tasks to take by a rename.
//!
//! Making and removing three cgroups costs more than a short task does. One for memory is never
//! kept, because page cache and the kernel's own objects stay charged to it.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::files::{self, CgroupError};
use super::{Controller, Group};
use crate::formats::Layout;

const KEPT_FOR: Duration = Duration::from_millis(500);
/// For each controller.
const MAX_SPARES: usize = 64;
const CPU_AS_MADE: [(&str, &str); 3] =
    [("cpu.cfs_quota_us", "-1"), ("cpu.cfs_period_us", "100000"), ("cpu.idle", "0")];
const CONTROLLERS: [Controller; 2] = [Controller::Cpu, Controller::Pids];

/// Each keeps the name of its last task, and is listed with the time at which it is to go.
#[derive(Default)]
pub(crate) struct Spares([VecDeque<(Instant, PathBuf)>; CONTROLLERS.len()]);

/// Whether the cgroup is empty, and has no count that its next task would not reach by starting.
fn is_as_new(dir: &Path, controller: Controller) -> bool {
    let is_unspoiled = match controller {
        // Where `cpuacct` shares the hierarchy, it counts time. Root may have set what we do not.
        Controller::Cpu => {
            let is_as_made = |(file, value)| ["", value].contains(&files::text(dir, file).trim());
            !dir.join("cpuacct.usage").exists() && CPU_AS_MADE.into_iter().all(is_as_made)
        }
        // The peak is there since Linux 6.1, and before that only refused forks are counted.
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
    /// Gives `group` what there is. The caller makes the rest, and sets every limit.
    pub fn supply(&mut self, group: &Group) {
        for (spares, controller) in self.0.iter_mut().zip(CONTROLLERS) {
            let Some(dir) = group.directory(controller) else { continue };
            if spares.back().is_some_and(|(_, spare)| fs::rename(spare, dir).is_ok()) {
                spares.pop_back();
            }
        }
    }

    /// Removes a group that has no process, and never had a CPU cap, but for what is worth keeping.
    pub fn take_back(&mut self, group: &Group, now: Instant) -> Result<(), CgroupError> {
        // The kernel removes no cgroup that has a process, which shows that the others have none.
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

    /// Removes those that a killed supervisor has left, which have no memory cgroup beside them.
    pub fn sweep(layout: &Layout) {
        let Some(memory) = layout.directory(Controller::Memory) else { return };
        let parents = CONTROLLERS.into_iter().filter_map(|it| layout.directory(it));
        for dir in parents.flat_map(files::children) {
            if dir.file_name().is_some_and(|name| !memory.join(name).exists()) {
                // It fails for one that has a process.
                let _ = fs::remove_dir(dir);
            }
        }
    }

    /// Removes those that are due by `now`, or with `None` all. Returns when the next one is.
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
