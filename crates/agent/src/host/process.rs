//! System calls on processes and descriptors. Those that start a task are in `runtime::start`.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{self, Signal};
use nix::unistd::{Gid, Pid, Uid, setfsgid, setfsuid};

use crate::formats::Credentials;

/// A pidfd, which cannot be confused with a later process that has the same pid. Before Linux 5.3
/// this falls back on the pid.
pub(crate) struct Handle {
    pid: i32,
    fd: Option<OwnedFd>,
}

impl Handle {
    /// `None` if the process is gone.
    pub fn open(pid: i32) -> Option<Self> {
        match open_pidfd(pid) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(Self { pid, fd: opened.ok() }),
        }
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Does nothing if the process is gone.
    pub fn signal(&self, signal: Signal) {
        match self.fd.as_ref().zip(rustix::process::Signal::from_named_raw(signal as i32)) {
            Some((fd, signal)) => _ = rustix::process::pidfd_send_signal(fd, signal),
            None => _ = signal::kill(Pid::from_raw(self.pid), signal),
        }
    }
}

/// The error's kind is `NotFound` if the process is gone.
pub(crate) fn open_pidfd(pid: i32) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?;
    match rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()) {
        Err(rustix::io::Errno::SRCH) => Err(io::ErrorKind::NotFound.into()),
        opened => Ok(opened?),
    }
}

/// Whether the descriptor has one of these events, an error or a hangup right now. It makes only a
/// system call, so a forked child may call it.
pub(crate) fn has_event(fd: impl AsFd, events: PollFlags) -> bool {
    loop {
        match poll(&mut [PollFd::new(fd.as_fd(), events)], PollTimeout::ZERO) {
            Err(Errno::EINTR) => {}
            result => return result != Ok(0),
        }
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(i32),
    Signal(i32),
}

/// What a process and the children that it waited for have used.
pub(crate) struct Used {
    pub cpu_micros: u64,
    /// The highest resident set size of any one of those processes.
    pub resident_bytes: u64,
}

/// Reaps one child that has exited. nix's wrapper would lose one killed by a real-time signal.
pub(crate) fn reap() -> Option<(i32, Exit, Used)> {
    wait(-1, libc::WNOHANG)
}

pub(crate) fn wait(pid: i32, flags: i32) -> Option<(i32, Exit, Used)> {
    let mut status = 0;
    // SAFETY: the structure holds only integers.
    let mut usage = unsafe { std::mem::zeroed::<libc::rusage>() };
    let pid = loop {
        // SAFETY: `status` and `usage` outlive the call.
        match Errno::result(unsafe { libc::wait4(pid, &mut status, flags, &mut usage) }) {
            Err(Errno::EINTR) => {}
            Ok(0) | Err(_) => return None,
            Ok(pid) => break pid,
        }
    };
    let exit = if libc::WIFSIGNALED(status) {
        Exit::Signal(libc::WTERMSIG(status))
    } else {
        Exit::Code(libc::WEXITSTATUS(status))
    };
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let cpu_micros = micros(usage.ru_utime) + micros(usage.ru_stime);
    Some((pid, exit, Used { cpu_micros, resident_bytes: usage.ru_maxrss as u64 * 1024 }))
}

/// Kills a child of this process, and blocks until it has died.
pub(crate) fn kill_and_reap(pid: i32) {
    let _ = signal::kill(Pid::from_raw(pid), Signal::SIGKILL);
    wait(pid, 0);
}

/// The Unix time of a date and an hour, minute and second in this process's time zone.
pub(crate) fn local_time(year: u16, month: u8, day: u8, clock: [u8; 3]) -> Option<i64> {
    // SAFETY: the structure holds integers, and a pointer that may be null.
    let mut time = unsafe { std::mem::zeroed::<libc::tm>() };
    time.tm_year = i32::from(year) - 1900;
    time.tm_mon = i32::from(month) - 1;
    time.tm_mday = day.into();
    [time.tm_hour, time.tm_min, time.tm_sec] = clock.map(i32::from);
    time.tm_isdst = -1;
    // SAFETY: `time` outlives the call, and nothing in this program changes its environment.
    Some(unsafe { libc::mktime(&mut time) }).filter(|&seconds| seconds != -1)
}

/// Takes ownership of a descriptor that was inherited across exec, and marks it close-on-exec.
pub(crate) fn inherit(fd: i32) -> std::io::Result<OwnedFd> {
    // SAFETY: the calls take no pointer. All that this program opens or has already taken is closed
    // on exec, so a descriptor that is not, beyond the standard three, has no owner.
    unsafe {
        if fd <= 2 || Errno::result(libc::fcntl(fd, libc::F_GETFD))? != 0 {
            return Err(Errno::EBADF.into());
        }
        Errno::result(libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Moves a descriptor above those that a new process is given fixed numbers for, so that it can keep
/// its own number there.
pub(crate) fn passable(fd: impl Into<OwnedFd>) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(fd.into(), 10)?)
}

/// Closes inherited descriptors and resets ignored signals, so that tasks do not inherit them in
/// turn. Must run before anything is opened.
pub(crate) fn close_inherited() {
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = listed.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(fd) };
    }
    for signal in (1..=64).filter(|&signal| signal != libc::SIGPIPE) {
        restore_default_action(signal);
    }
}

/// A raw system call, because libc refuses the two signals that its `posix_spawn` leaves ignored.
pub(crate) fn restore_default_action(signal: i32) {
    let default = [0u64; 8];
    // SAFETY: zeros are the default action in every layout of the kernel's structure, and the
    // array is larger than any of them.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0usize, 8usize) };
}

/// Sets the groups of this thread only, where libc's wrapper would change every thread. It makes
/// only a system call, so a forked child may call it.
pub(crate) fn set_thread_groups(user: &Credentials) -> nix::Result<()> {
    // SAFETY: the pointer is to as many groups as stated.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_setgroups, user.groups.len(), user.groups.as_ptr())
    })
    .map(drop)
}

/// Runs `work` on a new thread whose file accesses the kernel checks as if `user` made them.
pub(crate) fn with_file_rights<T: Send>(
    user: &Credentials,
    work: impl FnOnce() -> T + Send,
) -> io::Result<T> {
    let run = || {
        set_thread_groups(user)?;
        let uid = Uid::from_raw(user.uid);
        let gid = Gid::from_raw(user.gid);
        // These calls return only the previous value, so call them twice to check for success.
        let _ = (setfsgid(gid), setfsuid(uid));
        if (setfsgid(gid), setfsuid(uid)) != (gid, uid) {
            return Err(Errno::EPERM.into());
        }
        Ok(work())
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, run)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
