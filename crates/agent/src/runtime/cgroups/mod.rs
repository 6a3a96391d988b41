//! Cgroups v1 and v2: where the agent may create them, and the life of each task's cgroup.
//!
//! This module knows the kernel's files, and nothing about tasks beyond their ids and limits.

mod files;
mod group;
mod mounts;
mod resize;
mod setup;
mod spares;
mod stats;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use std::path::{Path, PathBuf};

use allot_model::Enforcement;
use allot_model::agent::Isolation;

use crate::formats::Layout;
use crate::host::detect::CgroupCeiling;
pub(crate) use files::CgroupError;
pub(crate) use group::{Group, JoinFiles, Usage};
pub(crate) use mounts::Mounts;
pub(crate) use resize::resize;
pub(crate) use setup::{ProbeFailure, probe};
pub(crate) use spares::Spares;
pub(crate) use v2::leave_leaf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Controller {
    Cpu,
    Memory,
    Pids,
}

impl Controller {
    const ALL: [Self; 3] = [Self::Cpu, Self::Memory, Self::Pids];

    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pids => "pids",
        }
    }
}

impl Layout {
    pub(crate) fn isolation(&self) -> Isolation {
        if self.unified.is_some() { Isolation::CgroupsV2 } else { Isolation::CgroupsV1 }
    }

    pub(crate) fn enforces(&self) -> Enforcement {
        let mut set = Enforcement::default();
        set.cpus = self.cpu.is_some();
        set.mem = self.memory.is_some();
        set.processes = self.pids.is_some();
        set
    }

    /// Creates the directories if they are missing.
    pub(crate) fn create(&self) -> Result<(), CgroupError> {
        for dir in self.directories() {
            files::make_unless_there(dir)?;
        }
        let Some(dir) = &self.unified else { return Ok(()) };
        self.enable_controllers(Path::new(dir))
    }

    /// Moves this process to the v2 cgroup `supervisor` next to the layout's own, if it exists.
    ///
    /// The packaged systemd units create it. A signal to the tasks' unit then reaches the
    /// supervisor too, and a signal to the agent's unit does not.
    pub(crate) fn move_supervisor(&self) -> Result<(), CgroupError> {
        let Some(dir) = &self.unified else { return Ok(()) };
        let home = Path::new(dir).with_file_name("supervisor");
        if home.is_dir() { files::write(&home, "cgroup.procs", 0) } else { Ok(()) }
    }

    /// Recreates the directories and their parents. systemd removes the empty cgroups of a unit
    /// whose last process has ended.
    fn remake(&self) -> Result<(), CgroupError> {
        for parent in self.directories().into_iter().filter_map(Path::parent) {
            files::make_unless_there(parent)?;
            if self.unified.is_some() && !self.enforces().is_empty() {
                v2::vacate(parent)?;
                self.enable_controllers(parent)?;
            }
        }
        self.create()
    }

    fn enable_controllers(&self, dir: &Path) -> Result<(), CgroupError> {
        let mut used = Controller::ALL.into_iter().filter(|&c| self.directory(c).is_some());
        used.try_for_each(|controller| v2::enable(dir, controller))
    }

    /// Removes the directories and every empty cgroup in them.
    pub(crate) fn remove(&self) -> Result<(), CgroupError> {
        self.directories().into_iter().map(files::remove_tree).fold(Ok(()), Result::and)
    }

    fn directory(&self, controller: Controller) -> Option<&Path> {
        match controller {
            Controller::Cpu => self.cpu.as_deref().map(Path::new),
            Controller::Memory => self.memory.as_deref().map(Path::new),
            Controller::Pids => self.pids.as_deref().map(Path::new),
        }
    }

    fn set_directory(&mut self, controller: Controller, dir: &Path) {
        let slot = match controller {
            Controller::Cpu => &mut self.cpu,
            Controller::Memory => &mut self.memory,
            Controller::Pids => &mut self.pids,
        };
        *slot = Some(dir.to_string_lossy().into_owned());
    }

    /// The distinct directories. Controllers may share a hierarchy.
    fn directories(&self) -> Vec<&Path> {
        let mut dirs = Vec::new();
        for dir in [&self.unified, &self.pids, &self.memory, &self.cpu].into_iter().flatten() {
            if !dirs.contains(&Path::new(dir)) {
                dirs.push(Path::new(dir));
            }
        }
        dirs
    }
}

impl CgroupCeiling {
    /// `root` is `--cgroup-root`, which is examined instead of the agent's own cgroup.
    pub fn read(mounts: &Mounts, root: Option<&Path>) -> Self {
        let min = |controller, read: fn(&Path) -> Option<u64>| {
            let hierarchy = mounts.hierarchy_of(controller)?;
            let base: PathBuf = mounts.base(hierarchy, root);
            let within = |dir: &&Path| dir.starts_with(&hierarchy.mount_point);
            base.ancestors().take_while(within).filter_map(read).min()
        };
        Self {
            cpu_millis: min(Controller::Cpu, |dir| v2::cpu_cap(dir).or_else(|| v1::cpu_cap(dir))),
            mem_bytes: min(Controller::Memory, |dir| v2::mem_cap(dir).or_else(|| v1::mem_cap(dir))),
        }
    }
}
