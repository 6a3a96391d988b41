//! The init process of a cell. It reaps orphans, and keeps running for as long as tasks do.
//!
//! It is this program executed again, so that it has none of the supervisor's memory. Its stdin is
//! a socket to the supervisor, and its stdout is an eventfd that it increments when it has reaped.

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::{fs, io};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::host::process;

/// The process's name, and the `argv[0]` that makes this program run as an init.
pub(crate) const NAME: &CStr = c"allot-cell";
/// The byte that it sends once tasks may start.
pub(super) const READY: u8 = 0;
/// After the supervisor has released the cell, the init checks this often whether it is empty.
const POLL_MILLIS: u8 = 200;

pub(crate) fn main() -> ! {
    if std::process::id() != 1 {
        eprintln!("only an agent starts {}", NAME.to_string_lossy());
        std::process::exit(1)
    }
    std::process::exit(run().is_err().into())
}

fn run() -> io::Result<()> {
    process::close_inherited();
    // The init is outside the tasks' cgroups and mounts, so tasks must not trace it or use its
    // /proc.
    prctl::set_dumpable(false)?;
    prctl::set_name(NAME)?;
    nix::unistd::setsid()?;
    // The kernel drops the other signals that an init has no handler for.
    let caught = SigSet::from(Signal::SIGCHLD);
    caught.thread_set_mask()?;
    let signals = SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK)?;
    let socket = io::stdin();
    nix::unistd::write(&socket, &[READY])?;

    let mut is_released = false;
    while !is_released || kill(Pid::from_raw(-1), None).is_ok() {
        let mut polled =
            [signals.as_fd(), socket.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = if is_released {
            poll(&mut polled[..1], POLL_MILLIS)
        } else {
            poll(&mut polled, PollTimeout::NONE)
        };
        is_released |= polled[1].any() == Some(true);
        while let Ok(Some(_)) = signals.read_signal() {}
        if std::iter::from_fn(process::reap).count() > 0 {
            let _ = nix::unistd::write(io::stdout(), &1u64.to_ne_bytes());
        }
    }
    Ok(())
}

/// Whether a child of the supervisor is a cell's init. An uncontained orphan could fake the name.
pub(crate) fn is_init(pid: i32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it == NAME.to_bytes_with_nul())
}
