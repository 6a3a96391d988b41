//! Reads `/proc`: the list of processes, and each one's age, group, usage and open files.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::{SysconfVar, sysconf};

/// `USER_HZ`, which is 100 on every architecture that Rust builds for.
const TICK_MICROS: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stat {
    pub pid: i32,
    pub parent: i32,
    pub is_zombie: bool,
    pub group: i32,
    pub cpu_micros: u64,
    /// The CPU time of the children that it has waited for.
    pub children_cpu_micros: u64,
    pub threads: u64,
    /// When it started, in ticks since boot. Together with the pid, this identifies a process.
    pub start_ticks: u64,
    pub resident_bytes: u64,
}

impl Stat {
    pub fn of(pid: i32) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
    }

    fn parse(text: &str) -> Option<Self> {
        // Skip the name, which may contain anything. Fields are numbered as in proc_pid_stat(5).
        let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten()? as u64;
        let threads = field(20)?;
        Some(Self {
            pid: text.split(' ').next()?.parse().ok()?,
            parent: field(4)? as i32,
            // A live process also shows `Z` if only its main thread has exited.
            is_zombie: matches!(fields[0], "Z" | "X") && threads <= 1,
            group: field(5)? as i32,
            cpu_micros: (field(14)? + field(15)?) * TICK_MICROS,
            children_cpu_micros: (field(16)? + field(17)?) * TICK_MICROS,
            threads,
            start_ticks: field(22)?,
            resident_bytes: field(24)? * page,
        })
    }

    pub fn age(&self) -> Duration {
        let uptime = fs::read_to_string("/proc/uptime").unwrap_or_default();
        let uptime = uptime.split(' ').next().and_then(|seconds| seconds.parse().ok());
        let uptime = Duration::try_from_secs_f64(uptime.unwrap_or(0.0)).unwrap_or_default();
        uptime.saturating_sub(Duration::from_micros(self.start_ticks * TICK_MICROS))
    }
}

pub(crate) fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub(crate) fn all() -> impl Iterator<Item = Stat> {
    pids().filter_map(Stat::of)
}

/// The links in `/proc` to a process's open files.
pub(crate) fn open_files(pid: i32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().map(|it| it.path())
}

/// A path to the file that a descriptor has open. It works only where `/proc` is the host's.
pub(crate) fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// The process's memory, with each shared page divided among the processes that share it.
pub(crate) fn proportional_bytes(pid: i32) -> Option<u64> {
    size(pid, "smaps_rollup", "Pss:")
}

/// The process's peak resident set size.
pub(crate) fn peak_resident_bytes(pid: i32) -> Option<u64> {
    size(pid, "status", "VmHWM:")
}

fn size(pid: i32, file: &str, key: &str) -> Option<u64> {
    let text = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let line = text.lines().find_map(|line| line.strip_prefix(key))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_fields() {
        let text = "7 (a) Z 1 2) S 1 9 9 0 -1 0 0 0 0 0 3 4 5 6 20 0 2 0 800 1000 10 0";
        let stat = Stat::parse(text).unwrap();
        assert_eq!((stat.is_zombie, stat.group, stat.start_ticks), (false, 9, 800));
        assert_eq!((stat.cpu_micros, stat.children_cpu_micros), (70_000, 110_000));
    }
}
