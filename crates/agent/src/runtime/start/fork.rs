//! Forks a process into a cgroup.
//!
//! `vfork` would be a little cheaper, but it blocks the caller until the exec. One program on a
//! hung file system would then stop the supervision of every task.

use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

use crate::host::process::{self, Exit};
use crate::runtime::cgroups::JoinFiles;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Whose child the new process is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Parent {
    Caller,
    /// The caller is a helper process, and the new process becomes a child of the helper's parent.
    OfHelper,
}

/// Starts a process that joins the cgroup and exits, and waits for it.
pub(crate) fn test_join(join_files: &JoinFiles) -> io::Result<()> {
    let status_pipe = |joined: nix::Result<()>| joined.map_or_else(|errno| errno as i32, |()| 0);
    match process::wait(fork_into(join_files, Parent::Caller, status_pipe)?, 0) {
        // There is no status to collect in a process that was started with SIGCHLD ignored.
        Some((_, Exit::Code(0), _)) | None => Ok(()),
        Some((_, Exit::Code(errno), _)) => Err(io::Error::from_raw_os_error(errno)),
        Some((_, Exit::Signal(signal), _)) => Err(io::Error::other(format!("signal {signal}"))),
    }
}

/// Runs `child` in a new process, which exits with the returned code. Its argument says whether
/// joining the cgroup worked. It must not allocate or lock, and libc does not know of the fork.
pub(super) fn fork_into(
    join_files: &JoinFiles,
    parent: Parent,
    child: impl FnOnce(nix::Result<()>) -> i32,
) -> io::Result<i32> {
    // With `CLONE_PARENT` the exit signal is the helper's own, which is SIGCHLD too.
    let (flags, signal) = match parent {
        Parent::Caller => (0, libc::SIGCHLD as u64),
        Parent::OfHelper => (libc::CLONE_PARENT as u64, 0),
    };
    let cloned = join_files.directory.as_ref().map(|cgroup| {
        // struct clone_args: flags come first, the exit signal fifth and the cgroup last.
        let mut args = [0u64; 11];
        args[0] = flags | CLONE_INTO_CGROUP;
        args[4] = signal;
        args[10] = cgroup.as_raw_fd() as u64;
        // SAFETY: with no stack and no sharing asked for, this is a fork. The child makes only
        // system calls and never returns from this function.
        Errno::result(unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) })
    });
    let (pid, lists) = match cloned {
        Some(Ok(pid)) => (pid, &[][..]),
        // A kernel before 5.7, or a seccomp filter, refuses the call.
        None | Some(Err(Errno::ENOSYS | Errno::E2BIG | Errno::EINVAL | Errno::EPERM)) => {
            let flags = (flags | signal) as usize;
            // Only s390 takes the stack first.
            let (first, second) = if cfg!(target_arch = "s390x") { (0, flags) } else { (flags, 0) };
            // SAFETY: as above.
            let pid =
                unsafe { libc::syscall(libc::SYS_clone, first, second, 0usize, 0usize, 0usize) };
            (Errno::result(pid)?, &join_files.lists[..])
        }
        Some(Err(errno)) => return Err(errno.into()),
    };
    if pid == 0 {
        let code =
            child(lists.iter().try_for_each(|list| nix::unistd::write(list, b"0").map(drop)));
        // SAFETY: ends the child without running what belongs to the parent.
        unsafe { libc::_exit(code) }
    }
    Ok(pid as i32)
}
