//! Copies one stream of a task's output from its pipe to its file.
//!
//! Through a pipe, a task can neither swap the file nor truncate it with `> /dev/stderr`, and a
//! silent task costs no file at all.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::wire::Credentials;

#[derive(Default)]
pub(super) struct Output {
    pub pipe: Option<OwnedFd>,
    pub stored: u64,
    /// Bytes that the disk refused. They are dropped, so that the task does not block.
    pub lost: u64,
}

#[derive(PartialEq, Eq)]
pub(super) enum Flow {
    Copied,
    Dry,
    Closed,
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

    /// Copies at most one buffer, so that a loud task takes turns with the others.
    pub fn copy(&mut self, path: impl FnOnce() -> PathBuf, buffer: &mut [u8]) -> Flow {
        let Some(pipe) = &self.pipe else { return Flow::Closed };
        let mut data = match nix::unistd::read(pipe, buffer) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Flow::Dry,
            Ok(0) | Err(_) => return Flow::Closed,
            Ok(count) => &buffer[..count],
        };
        if let Ok(mut file) = File::options().create(true).append(true).open(path()) {
            while !data.is_empty()
                && let Ok(count @ 1..) = file.write(data)
            {
                self.stored += count as u64;
                data = &data[count..];
            }
        }
        self.lost += data.len() as u64;
        Flow::Copied
    }
}
