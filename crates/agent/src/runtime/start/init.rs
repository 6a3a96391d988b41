//! Starts the first process of a cell's PID namespace.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use rustix::mount::{MountFlags, mount};

use super::fork::{Parent, fork_into};
use crate::runtime::cgroups::JoinFiles;

/// Call this in a helper that has created the namespaces. The new process mounts `/proc`, which
/// only works from inside, and executes this program as `name`, with `socket` as stdin and
/// `reap_events` as stdout. If that fails, it writes the errno to `socket`.
pub(crate) fn start_init(
    name: &CStr,
    socket: BorrowedFd,
    reap_events: BorrowedFd,
) -> io::Result<i32> {
    let last_pid = random_pid().to_string();
    fork_into(&JoinFiles::default(), Parent::OfHelper, |_| {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let argv = [name.as_ptr(), std::ptr::null()];
        let env = [std::ptr::null()];
        let errno = match mount(c"proc", c"/proc", c"proc", flags, None) {
            Err(error) => error.raw_os_error(),
            // SAFETY: the text has the length given, and both arrays end in null. The descriptors
            // that are replaced are this child's copies, and their owners are never dropped here.
            Ok(()) => unsafe {
                // On a kernel without checkpoint/restore this fails, and pids start at 2.
                let file = libc::open(
                    c"/proc/sys/kernel/ns_last_pid".as_ptr(),
                    libc::O_WRONLY | libc::O_CLOEXEC,
                );
                libc::write(file, last_pid.as_ptr().cast(), last_pid.len());
                libc::dup2(socket.as_raw_fd(), 0);
                libc::dup2(reap_events.as_raw_fd(), 1);
                libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), env.as_ptr());
                Errno::last_raw()
            },
        };
        let _ = nix::unistd::write(socket, &[errno as u8]);
        127
    })
}

/// Each cell starts its pids at a random number, because programs use their pid to name files in
/// shared directories.
fn random_pid() -> u32 {
    let max = std::fs::read_to_string("/proc/sys/kernel/pid_max").unwrap_or_default();
    1 + uuid::Uuid::new_v4().as_fields().0 % (max.trim().parse().unwrap_or(32768) - 1)
}
