//! One task's cgroup: creating it with limits, joining it, signalling it, and removing it.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgid};

use super::files::{self, CgroupError};
use super::{Controller, stats, v1, v2};
use crate::formats::{Layout, Limits};
use crate::host::process::Handle;

/// How many processes are signalled at a time. Each needs a descriptor.
const SIGNAL_BATCH: usize = 128;

pub(crate) struct Group {
    layout: Arc<Layout>,
    name: String,
}

/// The open files with which a new process joins a cgroup.
#[derive(Default)]
pub(crate) struct JoinFiles {
    /// On v2, the directory, for `clone3`.
    pub directory: Option<File>,
    /// If `clone3` is not used, the process writes `0` to each of these.
    pub lists: Vec<File>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub oom_kills: u64,
    pub mem_peak: Option<u64>,
}

impl Group {
    /// Refers to a task's cgroup, without creating it.
    pub fn of(layout: Arc<Layout>, task: &str) -> Self {
        // The prefix keeps a task id such as `tasks` from clashing with the kernel's files.
        Self { layout, name: format!("t-{task}") }
    }

    pub fn create(&self, limits: &Limits) -> Result<(), CgroupError> {
        let make = || self.directories().try_for_each(|dir| files::make_unless_there(&dir));
        match make() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.layout.remake().and_then(|()| make())?;
            }
            made => made?,
        }
        self.limit(limits)
    }

    pub fn limit(&self, limits: &Limits) -> Result<(), CgroupError> {
        let limit = if self.layout.unified.is_some() { v2::limit } else { v1::limit };
        Controller::ALL.into_iter().try_for_each(|controller| {
            match self.directory(controller) {
                Some(dir) => limit(&dir, controller, limits),
                None => Ok(()),
            }
        })?;
        match self.directory(Controller::Cpu) {
            Some(dir) if limits.cpu_cap => stats::cap(&dir, limits, self.layout.unified.is_some()),
            _ => Ok(()),
        }
    }

    pub fn join_files(&self) -> Result<JoinFiles, CgroupError> {
        let open = |path: PathBuf, how: fn(&Path) -> std::io::Result<File>| {
            how(&path).map_err(|error| CgroupError::new("open", &path, error))
        };
        let directory = self.unified().map(|dir| open(dir, |dir| File::open(dir))).transpose()?;
        // On v1, moving one thread through `tasks` skips a lock that costs milliseconds.
        let list = if directory.is_some() { "cgroup.procs" } else { "tasks" };
        let lists = self.directories().map(|dir| open(dir.join(list), files::open_for_writing));
        Ok(JoinFiles { directory, lists: lists.collect::<Result<_, _>>()? })
    }

    /// The pids in the cgroup and its descendants, in ascending order.
    pub fn processes(&self) -> Vec<i32> {
        let mut pids = Vec::new();
        if let Some(dir) = self.directories().next() {
            files::collect_processes(&dir, &mut pids);
        }
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    /// Signals every process that is not in the process group `except`.
    pub fn signal(&self, signal: Signal, except: Option<Pid>) {
        let mut pids = self.processes();
        if let Some(except) = except {
            pids.retain(|&pid| getpgid(Some(Pid::from_raw(pid))) != Ok(except));
        }
        for batch in pids.chunks(SIGNAL_BATCH) {
            // Pids can be reused. One that is still listed after its handle was opened is the
            // task's.
            let handles: Vec<_> = batch.iter().filter_map(|&pid| Handle::open(pid)).collect();
            let listed = self.processes();
            for handle in handles.iter().filter(|h| listed.binary_search(&h.pid()).is_ok()) {
                handle.signal(signal);
            }
        }
    }

    /// Sends SIGKILL to every process. The caller repeats it until the group is empty.
    pub fn kill(&self) {
        if self.unified().is_some_and(|dir| files::write(&dir, "cgroup.kill", 1).is_ok()) {
            return;
        }
        if let Some(dir) = self.directory(Controller::Pids) {
            // Stops forks from outrunning the signals. Without it, more rounds are needed.
            let _ = files::write(&dir, "pids.max", 0);
        }
        self.signal(Signal::SIGKILL, None);
    }

    pub fn usage(&self) -> Usage {
        let usage = if self.layout.unified.is_some() { v2::usage } else { v1::usage };
        self.directory(Controller::Memory).map(|dir| usage(&dir)).unwrap_or_default()
    }

    pub fn limits_memory(&self) -> bool {
        self.layout.memory.is_some()
    }

    pub fn remove(&self) -> Result<(), CgroupError> {
        self.directories().try_for_each(|dir| files::remove_tree(&dir))
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(super) fn unified(&self) -> Option<PathBuf> {
        self.layout.unified.as_ref().map(|dir| Path::new(dir).join(&self.name))
    }

    pub(super) fn directory(&self, controller: Controller) -> Option<PathBuf> {
        self.layout.directory(controller).map(|dir| dir.join(&self.name))
    }

    fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.layout.directories().into_iter().map(|dir| dir.join(&self.name))
    }
}
