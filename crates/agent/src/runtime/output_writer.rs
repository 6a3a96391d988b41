//! The output writer: the process that also writes a task's output to the file that the task names.
//!
//! ```text
//! command ──pipes──▶ writer ──pipes──▶ supervisor
//!                      └──▶ the file
//! ```
//!
//! It has the task's user and cgroup, so it has only the task's rights, and a file system that hangs
//! holds up nobody else. It sees the host's files as a fetcher for an image does. It is a child of
//! the supervisor, and its exit code is the `errno` of the first write that failed.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::host::process;

/// The `argv[0]` that makes this program run as the writer.
pub(crate) const NAME: &str = "allot-output";
/// From the supervisor: none of the task's processes is left, so do not wait for the pipes to close.
pub(crate) const FINISH: Signal = Signal::SIGUSR1;
/// Enough reads to empty the largest pipe. An escaped process could keep it full for ever.
const LAST_READS: usize = 32;
const CONTAINED: &str = "contained";

/// `pipes` are the command's stdout and stderr, and one for the `errno` of opening the file, or 0.
pub(crate) fn arguments(
    path: &str,
    task: &str,
    is_contained: bool,
    pipes: &[OwnedFd; 3],
) -> io::Result<Vec<CString>> {
    let texts = [NAME, if is_contained { CONTAINED } else { "-" }, path, task].map(String::from);
    let numbers = pipes.each_ref().map(|pipe| pipe.as_raw_fd().to_string());
    Ok(texts.into_iter().chain(numbers).map(CString::new).collect::<Result<_, _>>()?)
}

pub(crate) fn main(args: impl Iterator<Item = OsString>) -> ! {
    std::process::exit(run(args).map_or_else(|error| errno_of(&error), |()| 0))
}

fn errno_of(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}

fn run(mut args: impl Iterator<Item = OsString>) -> io::Result<()> {
    let mut next = || args.next().ok_or(Errno::EINVAL);
    if next()? == CONTAINED {
        // The task must not reach the host's `/tmp` through this process's `/proc`.
        nix::sys::prctl::set_dumpable(false)?;
    }
    let path = PathBuf::from(next()?);
    let task = next()?;
    let mut inherit = || {
        let number = next()?.to_string_lossy().parse().map_err(io::Error::other)?;
        process::inherit(number).map(File::from)
    };
    let stdout = (inherit()?, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let stderr = (inherit()?, File::from(io::stderr().as_fd().try_clone_to_owned()?));
    let mut ready = inherit()?;

    let opened = open(&path, &task.to_string_lossy());
    // From here on it must outlast the task's other processes, whatever signals they get.
    SigSet::all().thread_block()?;
    let signals = SignalFd::with_flags(&SigSet::from(FINISH), SfdFlags::SFD_NONBLOCK)?;
    ready.write_all(&[opened.as_ref().map_or_else(errno_of, |_| 0) as u8])?;
    let mut copy = FileCopy { file: Ok(opened?), path };
    relay(vec![stdout, stderr], &signals, &mut copy)?;
    // A file server may report a failed write only now.
    match copy.file?.sync_data() {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        synced => synced,
    }
}

/// Appends, so that no attempt destroys another's output, and marks where this one's begins.
fn open(path: &Path, task: &str) -> io::Result<File> {
    let mut options = File::options();
    options.append(true).create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let mut file = match options.open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            options.open(path)?
        }
        opened => opened?,
    };
    let found = file.metadata()?;
    if !found.is_file() {
        return Err(Errno::ENXIO.into());
    }
    if found.len() > 0 {
        let now = humantime::format_rfc3339_seconds(SystemTime::now());
        file.write_all(format!("\n==> task {task} starts at {now} <==\n").as_bytes())?;
    }
    Ok(file)
}

struct FileCopy {
    /// Or the first error.
    file: io::Result<File>,
    path: PathBuf,
}

impl FileCopy {
    /// After an error the task runs on, because its work may be worth more than this copy.
    fn write(&mut self, bytes: &[u8]) {
        if let Ok(file) = &mut self.file
            && let Err(error) = file.write_all(bytes)
        {
            let path = self.path.display();
            let note =
                format!("\nallot: cannot write to {path}, so this task will fail: {error}\n");
            let _ = io::stderr().write_all(note.as_bytes());
            self.file = Err(error);
        }
    }
}

/// Each stream is a pipe from the command, and one to the supervisor.
fn relay(
    mut streams: Vec<(File, File)>,
    signals: &SignalFd,
    copy: &mut FileCopy,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    let mut reads_left: Option<usize> = None;
    while !streams.is_empty() && reads_left != Some(0) {
        let fds = streams.iter().map(|(from, _)| from.as_fd()).chain([signals.as_fd()]);
        let mut polled = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let timeout = if reads_left.is_some() { PollTimeout::ZERO } else { PollTimeout::NONE };
        match poll(&mut polled, timeout) {
            Err(Errno::EINTR) => continue,
            Ok(0) => break,
            polled => polled?,
        };
        let mut is_ready =
            Vec::from_iter(polled.iter().map(|it| it.any() == Some(true))).into_iter();
        streams.retain_mut(|(from, to)| {
            if is_ready.next() != Some(true) {
                return true;
            }
            let Ok(count @ 1..) = from.read(&mut buffer) else { return false };
            // The supervisor first, so that `allot logs` has it even if the file hangs. If the
            // supervisor has died, the file still gets the rest.
            let _ = to.write_all(&buffer[..count]);
            copy.write(&buffer[..count]);
            true
        });
        reads_left = reads_left.map(|left| left - 1);
        // A sender outside this PID namespace has the id 0, and so does such a parent.
        let supervisor = nix::unistd::getppid().as_raw() as u32;
        if signals.read_signal()?.is_some_and(|signal| signal.ssi_pid == supervisor) {
            reads_left.get_or_insert(LAST_READS);
        }
    }
    Ok(())
}
