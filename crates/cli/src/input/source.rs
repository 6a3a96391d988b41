//! This process's stdin: what kind of thing it is, and reading it on a thread of its own.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allot_model::limits::INPUT_BYTES;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::{FileType, fstat, stat};
use rustix::io::{Errno, ioctl_fionread, pread, read};
use tokio::sync::{mpsc, oneshot};

/// How much of a pipe's input is kept, so that it can be passed to a task's next attempt too.
pub const REPLAY_BYTES: usize = 16 << 20;
/// A pipe gives this much at a time, and several reads are joined into one write.
const READ_BYTES: usize = 64 << 10;
/// A signal to a whole pipeline also kills the writer of stdin. That looks like the end of the
/// input, so this process gets some time to notice its own signal first.
const PAUSE_AT_END: Duration = Duration::from_millis(25);
const BACKGROUND_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It is known to have no input: `/dev/null`, or an empty file or pipe at its end.
    Empty,
    Terminal,
    /// A file, read from this offset. Its own position is left as it is.
    File(u64),
    /// A pipe or the like, in which something is waiting.
    Pipe,
    /// A pipe that has nothing yet. It may never have, as under many CI systems.
    SilentPipe,
}

impl Kind {
    pub fn of_stdin() -> Self {
        let stdin = io::stdin();
        if stdin.is_terminal() {
            return Self::Terminal;
        }
        let Ok(file) = fstat(&stdin) else { return Self::Empty };
        match FileType::from_raw_mode(file.st_mode) {
            FileType::RegularFile => {
                let offset = rustix::fs::tell(&stdin).unwrap_or(0);
                match pread(&stdin, &mut [0], offset) {
                    Ok(0) | Err(Errno::BADF) => Self::Empty,
                    Ok(_) => Self::File(offset),
                    Err(_) => Self::Pipe,
                }
            }
            FileType::CharacterDevice
                if stat("/dev/null").is_ok_and(|null| null.st_rdev == file.st_rdev) =>
            {
                Self::Empty
            }
            _ if !wait_until_readable(PollTimeout::ZERO) => Self::SilentPipe,
            _ if ioctl_fionread(&stdin) == Ok(0) => Self::Empty,
            _ => Self::Pipe,
        }
    }
}

/// Whether a read would return at once, with data or with the end.
fn wait_until_readable(timeout: PollTimeout) -> bool {
    let stdin = io::stdin();
    loop {
        match poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], timeout) {
            Err(nix::Error::EINTR) => {}
            result => return result != Ok(0),
        }
    }
}

/// Resolves if stdin has input, or once it gets some. It reads nothing.
pub async fn data_arrives(kind: Kind) {
    let (arrived, has_arrived) = oneshot::channel();
    match kind {
        Kind::File(_) | Kind::Pipe => return,
        Kind::SilentPipe => drop(std::thread::Builder::new().spawn(move || {
            wait_until_readable(PollTimeout::NONE);
            arrived.send(ioctl_fionread(io::stdin()) != Ok(0))
        })),
        Kind::Empty | Kind::Terminal => drop(arrived),
    }
    if has_arrived.await != Ok(true) {
        std::future::pending().await
    }
}

type Reads = mpsc::Receiver<io::Result<Vec<u8>>>;

/// Reads stdin, from the first call of [`next`](Self::next) on.
pub struct Source {
    pub kind: Kind,
    reads: Option<Reads>,
    /// Whether `reads` has given the end.
    has_ended: bool,
    /// All that has been read from a pipe, for as long as `can_rewind` is true.
    kept: Vec<u8>,
    /// How much of `kept` has been returned since the last rewind.
    position: usize,
    pub can_rewind: Arc<AtomicBool>,
}

impl Source {
    pub fn new(kind: Kind) -> Self {
        let can_rewind = Arc::new(AtomicBool::new(true));
        let has_ended = kind == Kind::Empty;
        Self { kind, reads: None, has_ended, kept: Vec::new(), position: 0, can_rewind }
    }

    /// Starts again at the first byte. What was typed at a terminal is not repeated.
    pub fn rewind(&mut self) {
        self.position = 0;
        if let Kind::File(_) = self.kind {
            self.reads = None;
            self.has_ended = false;
        }
    }

    /// The next bytes, or `None` at the end. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.position < self.kept.len() {
            let start = std::mem::replace(&mut self.position, self.kept.len());
            return Ok(Some(self.kept[start..].to_vec()));
        }
        if self.has_ended {
            return Ok(None);
        }
        let reads = match &mut self.reads {
            Some(reads) => reads,
            none => none.insert(start_reading(self.kind)?),
        };
        let mut data = reads.recv().await.ok_or(io::ErrorKind::BrokenPipe)??;
        self.has_ended = data.is_empty();
        while !self.has_ended
            && data.len() + READ_BYTES <= INPUT_BYTES
            && let Ok(more) = reads.try_recv()
        {
            let more = more?;
            self.has_ended = more.is_empty();
            data.extend(more);
        }
        if matches!(self.kind, Kind::Pipe | Kind::SilentPipe) {
            self.keep(&data);
        }
        Ok(Some(data).filter(|data| !data.is_empty()))
    }

    fn keep(&mut self, data: &[u8]) {
        if self.kept.len() + data.len() > REPLAY_BYTES {
            self.can_rewind.store(false, Ordering::Relaxed);
            self.kept = Vec::new();
        } else if self.can_rewind.load(Ordering::Relaxed) {
            self.kept.extend_from_slice(data);
        }
        self.position = self.kept.len();
    }
}

/// An empty read is the end.
fn start_reading(kind: Kind) -> io::Result<Reads> {
    let (sender, reads) = mpsc::channel(INPUT_BYTES / READ_BYTES);
    std::thread::Builder::new().name("stdin".into()).spawn(move || {
        // A background process that reads its terminal then gets EIO, and is not stopped.
        let _ = SigSet::from(Signal::SIGTTIN).thread_block();
        let mut buffer = vec![0; READ_BYTES];
        let mut total = 0;
        while wait_until_readable(PollTimeout::NONE) && !sender.is_closed() {
            let Some(read) = read_once(kind, total, &mut buffer).transpose() else { continue };
            let count = *read.as_ref().unwrap_or(&0);
            total += count as u64;
            if sender.blocking_send(read.map(|_| buffer[..count].to_vec())).is_err() || count == 0 {
                return;
            }
        }
    })?;
    Ok(reads)
}

/// `None` if there is nothing to read after all.
fn read_once(kind: Kind, total: u64, buffer: &mut [u8]) -> io::Result<Option<usize>> {
    let stdin = io::stdin();
    let count = match kind {
        Kind::File(start) => pread(&stdin, buffer, start + total),
        _ => read(&stdin, buffer),
    };
    match (count, kind) {
        (Err(Errno::AGAIN | Errno::INTR), _) => Ok(None),
        (Ok(0) | Err(_), Kind::Terminal) if !stdin.is_terminal() => {
            Err(io::Error::other("the terminal has hung up"))
        }
        (Err(Errno::IO), Kind::Terminal) => {
            std::thread::sleep(BACKGROUND_POLL_INTERVAL);
            Ok(None)
        }
        (Ok(0), Kind::Pipe | Kind::SilentPipe) => {
            std::thread::sleep(PAUSE_AT_END);
            Ok(Some(0))
        }
        (count, _) => Ok(Some(count?)),
    }
}
