//! Finds, by their environment, the processes of tasks that have neither cgroup nor supervisor.
//!
//! A saved process id would not do: it may have passed to a stranger.

use std::fs;

use nix::sys::signal::Signal;

use crate::data_dir::DataDir;
use crate::process::Handle;

/// A process may fork between being seen and being killed, so the search is repeated.
const ROUNDS: usize = 20;

/// Kills each process that was given one of this agent's sandboxes, unless `spared` names its task.
pub(super) fn kill(dir: &DataDir, spared: impl Fn(&str) -> bool) {
    let mark = format!("ALLOT_SANDBOX={}/", dir.sandboxes().display());
    let is_stray = |pid: i32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let mut tasks =
            environment.split(|&byte| byte == 0).filter_map(|v| v.strip_prefix(mark.as_bytes()));
        tasks.any(|task| !spared(&String::from_utf8_lossy(task)))
    };
    for _ in 0..ROUNDS {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let handles = pids.filter(|&pid| is_stray(pid)).filter_map(Handle::open);
        // Checked again, now that the number cannot change hands unnoticed.
        let strays = handles.filter(|handle| is_stray(handle.pid()));
        if strays.inspect(|handle| handle.signal(Signal::SIGKILL)).count() == 0 {
            return;
        }
    }
}
