//! The pipe that carries a task's stdout or stderr to the supervisor.
//!
//! With a pipe, a task cannot replace its output file or truncate it with `> /dev/stderr`, and a
//! task that prints nothing needs no file.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;
use nix::sys::stat::{Mode, fchmod};

use crate::formats::{Credentials, Spool};
use crate::host::process::has_event;
use crate::host::procfs::{fd_path, open_files};
use crate::sandbox::data_dir::Stream;

#[derive(Default)]
pub(super) struct Output {
    pub pipe: Option<OwnedFd>,
    pub spool: Spool,
    /// Under backpressure, the offset that the reader has reached.
    pub read: Option<u64>,
    /// While this is set, the pipe is not read until the reader has passed this offset.
    pub paused_until: Option<u64>,
}

/// How much of a stream may be kept on disk at the moment.
#[derive(Clone, Copy)]
pub(super) struct OutputQuota {
    pub limit: u64,
    /// Under backpressure, how far the task may write ahead of its reader.
    pub unread: u64,
    /// The remaining free space is reserved for the agent's state.
    pub is_exhausted: bool,
}

#[derive(PartialEq, Eq)]
pub(super) enum CopyResult {
    Copied,
    /// Data was copied, and the task must now wait until its reader has passed this offset.
    Ahead(u64),
    Empty,
    Closed,
}

/// This much of a stream is written even to a full disk. It may be a short result or an error.
const ALWAYS_TRIED: u64 = 4096;

/// A mode that marks a pipe as stdout or stderr. The kernel ignores the extra bits, and a new
/// supervisor can find the pipe by them among the task's descriptors, with no record on disk.
fn mark(stream: Stream) -> u32 {
    match stream {
        Stream::Stdout => 0o1600,
        Stream::Stderr => 0o1700,
    }
}

impl Output {
    /// Creates the pipe, and also returns its write end for the task.
    pub fn open(user: Option<&Credentials>) -> io::Result<(Self, OwnedFd)> {
        let (pipe, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        if let Some(user) = user {
            // Only the pipe's owner may reopen it as /dev/stdout.
            std::os::unix::fs::fchown(&writer, Some(user.uid), Some(user.gid))?;
        }
        Ok((Self { pipe: Some(pipe), ..Self::default() }, writer))
    }

    /// Reopens the write end for reading too. If the supervisor dies, the pipe then still has a
    /// reader: the task gets no SIGPIPE, and at worst blocks until the next supervisor reads.
    pub fn make_persistent(writer: OwnedFd, stream: Stream) -> io::Result<OwnedFd> {
        fchmod(&writer, Mode::from_bits_truncate(mark(stream)))?;
        Ok(File::options().read(true).write(true).open(fd_path(&writer))?.into())
    }

    /// Reopens the persistent pipe that one of these processes holds, to adopt its task.
    pub fn find(pids: &[i32], stream: Stream, first: &Path) -> Self {
        let is_marked = |file: Metadata| file.mode() == libc::S_IFIFO | mark(stream);
        let open = |path: PathBuf| {
            // Use `O_PATH` and check first, because the task can replace the descriptor at any
            // time.
            let pin = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
            let path = fd_path(&pin);
            let is_pipe = fs::read_link(&path).ok()?.to_str()?.starts_with("pipe:");
            (is_pipe && pin.metadata().is_ok_and(is_marked)).then_some(())?;
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()
        };
        let pipe = pids.iter().copied().flat_map(open_files).find_map(open);
        Self { pipe: pipe.map(OwnedFd::from), spool: Spool::resume(first), ..Self::default() }
    }

    /// Whether any process can still write to it.
    pub fn has_writers(&self) -> bool {
        self.pipe.as_ref().is_some_and(|pipe| !has_event(pipe, PollFlags::empty()))
    }

    /// Copies at most one buffer, so that a task with much output cannot starve the others.
    pub fn copy(
        &mut self,
        target: impl FnOnce() -> (PathBuf, OutputQuota),
        buffer: &mut [u8],
    ) -> CopyResult {
        let Some(pipe) = &self.pipe else { return CopyResult::Closed };
        match nix::unistd::read(pipe, buffer) {
            Err(Errno::EAGAIN | Errno::EINTR) => CopyResult::Empty,
            Ok(0) | Err(_) => CopyResult::Closed,
            Ok(count) => {
                let (first, OutputQuota { limit, unread, is_exhausted }) = target();
                if is_exhausted && self.spool.position + count as u64 > ALWAYS_TRIED {
                    self.spool.skip(&first, count);
                } else {
                    self.spool.write(&first, &buffer[..count], limit, self.read);
                }
                let needed = self.spool.position.checked_sub(unread);
                let needed = needed.filter(|&needed| self.read.is_some_and(|read| read <= needed));
                needed.map_or(CopyResult::Copied, CopyResult::Ahead)
            }
        }
    }
}
