//! Watching a task's pipes, and copying its output from them to disk.

use std::os::fd::OwnedFd;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::{EXEC_STATUS, INPUT, Key, TOKENS_PER_TASK, Tasks};
use crate::formats::Cause;
use crate::runtime::supervisor::log;
use crate::runtime::supervisor::output::{CopyResult, OutputQuota};
use crate::runtime::supervisor::task::Task;
use crate::sandbox::data_dir::Stream;
use crate::sandbox::space::{Space, unread_limit};

/// A terminal stays close to its reader, so that Ctrl-C ends a flood of output at once.
const TERMINAL_UNREAD: u64 = 64 * 1024;

impl Tasks {
    pub(super) fn watch(&self, key: Key) -> nix::Result<()> {
        let Some(Task { outputs: [stdout, stderr], pending_exec, .. }) = self.live.get(&key) else {
            return Ok(());
        };
        let status_pipe = pending_exec.as_ref().map(|pending_exec| &pending_exec.status_pipe);
        let pipes = [stdout.pipe.as_ref(), stderr.pipe.as_ref(), status_pipe];
        (key * TOKENS_PER_TASK..).zip(pipes).try_for_each(|(token, pipe)| {
            pipe.map_or(Ok(()), |it| {
                self.epoll.add(it, EpollEvent::new(EpollFlags::EPOLLIN, token))
            })
        })
    }

    /// One of a task's pipes is ready.
    pub fn on_ready(&mut self, token: u64, buffer: &mut [u8]) {
        let key = token / TOKENS_PER_TASK;
        match token % TOKENS_PER_TASK {
            EXEC_STATUS => self.read_exec_status(key),
            INPUT => self.continue_write(key),
            index => {
                let stream = Stream::BOTH[index as usize];
                if let CopyResult::Ahead(offset) = self.copy(key, stream, buffer) {
                    self.pause(key, stream, offset);
                }
            }
        }
    }

    pub(super) fn copy(&mut self, key: Key, stream: Stream, buffer: &mut [u8]) -> CopyResult {
        let Some(task) = self.live.get_mut(&key) else { return CopyResult::Closed };
        let max_unread = if task.has_terminal() { TERMINAL_UNREAD } else { u64::MAX };
        let output = &mut task.outputs[stream as usize];
        let target = || {
            let space = Space::of(self.dir.root());
            let max = task.options.output_bytes.unwrap_or(u64::MAX);
            let limit = space.output_limit(max, self.disk_reserve);
            let unread = unread_limit(limit).min(max_unread);
            let quota = OutputQuota { limit, unread, is_exhausted: space.is_exhausted() };
            (self.dir.output(&task.end.id, stream), quota)
        };
        let result = output.copy(target, buffer);
        match result {
            CopyResult::Copied | CopyResult::Ahead(_) => drop(self.wrote.insert(key)),
            CopyResult::Closed => unwatch(&self.epoll, output.pipe.take()),
            CopyResult::Empty => {}
        }
        result
    }

    pub(super) fn watch_or_stop(&mut self, key: Key) {
        if let Err(error) = self.watch(key) {
            self.stop_unwatched(key, error);
        }
    }

    /// A task whose pipes nobody reads would block for ever.
    pub(super) fn stop_unwatched(&mut self, key: Key, error: nix::Error) {
        if let Some(Task { end, .. }) = self.live.get(&key) {
            log(format_args!("stopping task {}, whose pipes cannot be watched: {error}", end.id));
        }
        self.terminate(key, Cause::Shutdown);
    }
}

/// Closing the pipe would not remove it from epoll while a new child has a copy of the descriptor.
pub(super) fn unwatch(epoll: &Epoll, pipe: Option<OwnedFd>) {
    if let Some(pipe) = pipe {
        let _ = epoll.delete(pipe);
    }
}
