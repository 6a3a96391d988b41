//! Finds *escaped* processes: those of a task that the supervisor cannot reach through a cgroup or
//! a process group. It recognises them by the `ALLOT_SANDBOX` in their environment, or in an image
//! by `ALLOT_HOST_SANDBOX`. A daemon may overwrite its environment, so the processes of a contained
//! task are also recognised by the sandbox that they have mounted.
//!
//! Without cgroups, nothing else finds a process that has left the task's process group, or whose
//! supervisor has died. A saved pid would be unsafe, because it may have been reused.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use crate::formats::RunOptions;
use crate::host::process::Handle;
use crate::host::procfs;
use crate::sandbox::data_dir::{DataDir, in_image};

/// A process may fork between being seen and being killed, so the search is repeated.
const ROUNDS: usize = 20;

/// Those of `pids` that belong to a task for which `wanted` is true.
fn find(
    dir: &DataDir,
    pids: impl Iterator<Item = i32>,
    wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = Handle> {
    let marks = ["ALLOT_SANDBOX", "ALLOT_HOST_SANDBOX"]
        .map(|name| format!("{name}={}/", dir.sandboxes().display()));
    let is_wanted = move |pid: i32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let mut tasks = environment.split(|&byte| byte == 0).filter_map(|variable| {
            marks.iter().find_map(|mark| variable.strip_prefix(mark.as_bytes()))
        });
        tasks.any(|task| wanted(&String::from_utf8_lossy(task)))
    };
    select(pids, is_wanted)
}

/// Those of `pids` that belong to this task.
pub(super) fn of_task(dir: &DataDir, pids: &[i32], task: &str, options: RunOptions) -> Vec<Handle> {
    let mut found = Vec::from_iter(find(dir, pids.iter().copied(), |it| it == task));
    if !options.contained {
        return found;
    }
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let sandbox = dir.sandbox(task);
    let real = [identity(&sandbox), identity(&dir.sandboxes())];
    let in_task = if options.in_image { in_image::SANDBOX.into() } else { sandbox };
    // Processes outside any task see the sandbox too, but among all the others.
    let has_mounted = |pid: i32| {
        let seen = PathBuf::from(format!("/proc/{pid}/root{}", in_task.display()));
        let parent = seen.parent().and_then(identity);
        parent.is_some() && parent != real[1] && real[0].is_some() && identity(&seen) == real[0]
    };
    let rest = pids.iter().copied().filter(|&pid| found.iter().all(|it| it.pid() != pid));
    let more = Vec::from_iter(select(rest, has_mounted));
    found.extend(more);
    found
}

fn select(
    pids: impl Iterator<Item = i32>,
    is_wanted: impl Fn(i32) -> bool,
) -> impl Iterator<Item = Handle> {
    pids.filter_map(move |pid| {
        let handle = is_wanted(pid).then(|| Handle::open(pid))??;
        // Check again, in case the pid was reused before the handle was opened.
        is_wanted(pid).then_some(handle)
    })
}

/// Kills the processes of all this agent's tasks, except the tasks for which `spared` is true.
pub(super) fn kill(dir: &DataDir, spared: impl Fn(&str) -> bool) {
    for _ in 0..ROUNDS {
        let escaped = find(dir, procfs::pids(), |task| !spared(task));
        if escaped.inspect(|handle| handle.signal(Signal::SIGKILL)).count() == 0 {
            return;
        }
    }
}
