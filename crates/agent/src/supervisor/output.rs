//! The pipe that carries one stream of a task's output to the supervisor.
//!
//! Through a pipe, a task can neither swap the file nor truncate it with `> /dev/stderr`, and a
//! silent task costs no file at all.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{Mode, fchmod};

use super::spool::Spool;
use super::wire::Credentials;
use crate::data_dir::Stream;

#[derive(Default)]
pub(super) struct Output {
    pub pipe: Option<OwnedFd>,
    pub spool: Spool,
}

#[derive(PartialEq, Eq)]
pub(super) enum Flow {
    Copied,
    Dry,
    Closed,
}

/// The mode of a pipe means nothing to the kernel beyond its owner's bits. It tells the next
/// supervisor which of a task's descriptors is which stream, with no record on disk.
fn mark(stream: Stream) -> u32 {
    match stream {
        Stream::Stdout => 0o1600,
        Stream::Stderr => 0o1700,
    }
}

impl Output {
    /// Also returns the task's end of the pipe.
    pub fn open(user: Option<&Credentials>) -> io::Result<(Self, OwnedFd)> {
        let (pipe, inlet) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        if let Some(user) = user {
            // Only its owner may open it again as /dev/stdout.
            std::os::unix::fs::fchown(&inlet, Some(user.uid), Some(user.gid))?;
        }
        Ok((Self { pipe: Some(pipe), ..Self::default() }, inlet))
    }

    /// Gives an end that is open for reading too. The pipe then keeps a reader, and its content,
    /// when the supervisor dies: the task gets no SIGPIPE, and at worst waits for the next one.
    pub fn make_lasting(inlet: OwnedFd, stream: Stream) -> io::Result<OwnedFd> {
        fchmod(&inlet, Mode::from_bits_truncate(mark(stream)))?;
        let path = format!("/proc/self/fd/{}", inlet.as_raw_fd());
        Ok(File::options().read(true).write(true).open(path)?.into())
    }

    /// Opens again the lasting pipe that one of these processes holds.
    pub fn find(pids: &[i32], stream: Stream, first: &Path) -> Self {
        let is_marked = |file: Metadata| file.mode() == libc::S_IFIFO | mark(stream);
        let open = |path: PathBuf| {
            // Pinned without being opened: the task may put anything in its place meanwhile.
            let pin = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
            let path = format!("/proc/self/fd/{}", pin.as_raw_fd());
            let is_pipe = fs::read_link(&path).ok()?.to_str()?.starts_with("pipe:");
            (is_pipe && pin.metadata().is_ok_and(is_marked)).then_some(())?;
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()
        };
        let lists = pids.iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
        let pipe = lists.flatten().flatten().find_map(|entry| open(entry.path()));
        Self { pipe: pipe.map(OwnedFd::from), spool: Spool::resume(first) }
    }

    /// Copies at most one buffer, so that a loud task takes turns with the others.
    pub fn copy(
        &mut self,
        first: impl FnOnce() -> PathBuf,
        limit: Option<u64>,
        buffer: &mut [u8],
    ) -> Flow {
        let Some(pipe) = &self.pipe else { return Flow::Closed };
        match nix::unistd::read(pipe, buffer) {
            Err(Errno::EAGAIN | Errno::EINTR) => Flow::Dry,
            Ok(0) | Err(_) => Flow::Closed,
            Ok(count) => {
                self.spool.write(&first(), &buffer[..count], limit);
                Flow::Copied
            }
        }
    }
}
