//! The writing end of a process's stdin, which is a pipe or a terminal.
//!
//! Each write names its offset in the input, so repeating one writes nothing twice. Nothing is
//! buffered here, and nothing blocks.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use allot_proto::v1::{WindowSize, WriteInputRequest, WriteInputResponse};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;
use rustix::fs::{Mode, OFlags, ResolveFlags, fstatfs, openat2};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use crate::formats::{Credentials, Launch};
use crate::host::process::has_event;
use crate::runtime::start::Namespaces;

#[derive(Default)]
pub(crate) struct StdinWriter {
    /// `None` once it is closed.
    pub fd: Option<OwnedFd>,
    pub is_terminal: bool,
    /// How many bytes have been written.
    pub offset: u64,
}

impl StdinWriter {
    /// Creates the stdin that `launch` asks for, if any. Also returns the process's end.
    pub fn open(
        launch: &Launch,
        namespaces: Option<&Namespaces>,
    ) -> io::Result<Option<(Self, OwnedFd)>> {
        let (ours, theirs) = match launch.terminal {
            Some(size) => open_terminal(namespaces.map(|it| it.member), size).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot open a terminal: {error}"))
            })?,
            None if launch.has_input_pipe => {
                let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
                (writer, reader)
            }
            None => return Ok(None),
        };
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        if let Some(Credentials { uid, gid, .. }) = launch.user {
            // Only its owner may reopen it, for example as /dev/stdin.
            std::os::unix::fs::fchown(&theirs, Some(uid), Some(gid))?;
        }
        let is_terminal = launch.terminal.is_some();
        Ok(Some((Self { fd: Some(ours), is_terminal, offset: 0 }, theirs)))
    }

    /// Writes what fits. Returns false if the request must be repeated once `fd` is writable.
    pub fn write(&mut self, request: &WriteInputRequest) -> Result<bool, String> {
        while let Some(fd) = &self.fd {
            let written = self.offset.checked_sub(request.offset).ok_or_else(|| {
                format!("the input has reached offset {}, not {}", self.offset, request.offset)
            })?;
            let rest = usize::try_from(written).ok().and_then(|it| request.data.get(it..));
            match rest {
                None => break,
                Some([]) => {
                    self.fd.take_if(|_| request.close && !self.is_terminal);
                    break;
                }
                Some(rest) => match nix::unistd::write(fd, rest) {
                    Ok(count) => self.offset += count as u64,
                    Err(Errno::EAGAIN) if !has_event(fd, PollFlags::empty()) => return Ok(false),
                    // The process has closed its end.
                    Err(Errno::EAGAIN | Errno::EPIPE | Errno::EIO) => self.fd = None,
                    Err(errno) => return Err(format!("cannot write the input: {errno}")),
                },
            }
        }
        Ok(true)
    }

    pub fn progress(&self) -> WriteInputResponse {
        WriteInputResponse { offset: self.offset, closed: self.fd.is_none() }
    }
}

/// The kernel sends SIGWINCH to the terminal's foreground processes.
pub(crate) fn resize(terminal: &OwnedFd, size: WindowSize) -> io::Result<()> {
    let allot_model::WindowSize { rows, columns } = size.into();
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(terminal, size)?)
}

/// Returns the master and the slave of a new pseudoterminal. It is in the `/dev/pts` of the process
/// with the pidfd `member`, so that the task finds it there under its name.
fn open_terminal(member: Option<BorrowedFd>, size: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = match member {
        None => rustix::fs::open("/dev/ptmx", flags, Mode::empty())?,
        Some(member) => {
            // The task may have mounted anything at these paths.
            let root = File::open(format!("/proc/{}/root", pid_of(member)?))?;
            let as_path = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let dir = openat2(root, "dev/pts", as_path, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
            if fstatfs(&dir)?.f_type as u64 != libc::DEVPTS_SUPER_MAGIC as u64 {
                return Err(io::Error::other("the task's /dev/pts is not a devpts"));
            }
            openat2(dir, "ptmx", flags, Mode::empty(), ResolveFlags::NO_XDEV)?
        }
    };
    unlockpt(&master)?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    // Without this, backspace erases only one byte of a character.
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, size)?;
    Ok((master, slave))
}

fn pid_of(pidfd: BorrowedFd) -> io::Result<i32> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()))?;
    let pid = info.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok());
    pid.ok_or(io::ErrorKind::NotFound.into())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn pipe() -> (StdinWriter, File) {
        let launch = Launch { has_input_pipe: true, ..Launch::default() };
        let (writer, reader) = StdinWriter::open(&launch, None).unwrap().unwrap();
        (writer, reader.into())
    }

    fn at(offset: u64, data: &[u8], close: bool) -> WriteInputRequest {
        WriteInputRequest { offset, data: data.into(), close, ..Default::default() }
    }

    #[test]
    fn a_repeat_writes_nothing_twice_and_a_gap_is_refused() {
        let (mut writer, reader) = pipe();
        for request in [at(0, b"abc", false), at(0, b"abc", false), at(2, b"cd", false)] {
            assert_eq!(writer.write(&request), Ok(true));
        }
        assert!(writer.write(&at(5, b"", true)).is_err());
        // The input does not end at an offset that has been passed.
        assert_eq!(writer.write(&at(0, b"a", true)), Ok(true));
        assert_eq!(writer.write(&at(4, b"e", true)), Ok(true));
        assert_eq!(writer.progress(), WriteInputResponse { offset: 5, closed: true });
        assert_eq!(io::read_to_string(reader).unwrap(), "abcde");
    }

    #[test]
    fn the_input_ends_only_after_its_last_byte() {
        let (mut writer, mut reader) = pipe();
        let request = at(0, &vec![7; 2 << 20], true);
        let mut read = 0;
        while writer.write(&request) == Ok(false) {
            assert!(!writer.progress().closed);
            read += reader.read(&mut [0; 50_000]).unwrap();
        }
        assert_eq!(read + reader.read_to_end(&mut Vec::new()).unwrap(), request.data.len());
    }
}
