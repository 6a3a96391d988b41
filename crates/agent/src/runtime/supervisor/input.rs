//! A task's stdin. The supervisor holds its writing end, so it stays open while the agent restarts.
//!
//! A pipe is closed only when its writer says that the input has ended. If the writer goes away
//! instead, the input is *abandoned*, and a task that needs more of it is stopped.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use allot_proto::v1::WriteInputRequest;

use crate::host::procfs::fd_path;
use crate::runtime::stdin::StdinWriter;

/// A writer that is silent for this long has gone. A live one calls every minute.
const WRITER_SILENCE: Duration = Duration::from_secs(600);
/// How often to check whether a task needs its abandoned input.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Input {
    pub writer: StdinWriter,
    /// The write that waits for room, and the number of its call.
    pub waiting: Option<(u64, WriteInputRequest)>,
    pub writer_heard: Instant,
    /// Whether the writer has said that the rest will never come.
    pub is_abandoned: bool,
    pub next_check: Instant,
}

impl Input {
    pub fn new(writer: StdinWriter) -> Box<Self> {
        let now = Instant::now();
        Box::new(Self {
            writer,
            waiting: None,
            writer_heard: now,
            is_abandoned: false,
            next_check: now + CHECK_INTERVAL,
        })
    }

    /// When to call [`is_needed_by`](Self::is_needed_by). Silence counts only while the agent is
    /// connected to a master, because no writer can reach it otherwise.
    pub fn check_at(&self, master_connected_since: Option<Instant>) -> Option<Instant> {
        if self.writer.is_terminal || self.writer.fd.is_none() {
            return None;
        }
        let next = self.next_check;
        if self.is_abandoned {
            return Some(next);
        }
        Some(next.max(self.writer_heard.max(master_connected_since?) + WRITER_SILENCE))
    }

    /// Plans the next check. One that was slow, because the task has many threads, is repeated
    /// rarely, since all tasks wait for the supervisor meanwhile.
    pub fn checked(&mut self, began: Instant) {
        self.next_check = began + CHECK_INTERVAL.max(began.elapsed() * 2000);
    }

    /// Whether the task has read all the input that there was, or is waiting for its first byte. A
    /// task that ignores its stdin does neither.
    pub fn is_needed_by(&self, pids: impl FnOnce() -> Vec<i32>) -> bool {
        let Some(pipe) = &self.writer.fd else { return false };
        if self.writer.offset > 0 {
            let has_reader = !crate::host::process::has_event(pipe, nix::poll::PollFlags::empty());
            return has_reader && rustix::io::ioctl_fionread(pipe) == Ok(0);
        }
        let identity = |path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        let Some(pipe) = identity(fd_path(pipe)) else { return false };
        let threads = pids().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
        threads.flatten().flatten().map(|entry| entry.path()).any(|thread| {
            let call = fs::read_to_string(thread.join("syscall")).unwrap_or_default();
            descriptor_read_by(&call)
                .is_some_and(|fd| identity(thread.join(format!("fd/{fd}"))) == Some(pipe))
        })
    }
}

/// `call` is the number and the arguments of the system call in which a thread waits.
fn descriptor_read_by(call: &str) -> Option<u32> {
    let mut words = call.split(' ');
    let number = words.next()?.parse().ok()?;
    [libc::SYS_read, libc::SYS_readv, libc::SYS_splice].contains(&number).then_some(())?;
    u32::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::Launch;

    #[test]
    fn a_writers_silence_counts_only_while_it_can_reach_the_agent() {
        let launch = Launch { has_input_pipe: true, ..Launch::default() };
        let mut input = Input::new(StdinWriter::open(&launch, None).unwrap().unwrap().0);
        let reconnected = input.writer_heard + Duration::from_secs(3600);
        assert_eq!(input.check_at(None), None);
        assert_eq!(input.check_at(Some(reconnected)), Some(reconnected + WRITER_SILENCE));
        input.is_abandoned = true;
        assert_eq!(input.check_at(None), Some(input.next_check));
    }
}
