//! Starts the first process of a cell's PID namespace.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use rustix::mount::{MountFlags, mount};

use super::fork::{Parent, fork_into};
use crate::runtime::cgroups::Entrance;

/// For a helper that has made the namespaces. The process mounts `/proc`, which must be done from
/// within, and executes this program as `name`. If it cannot, it writes the error's number to
/// `socket`, which is otherwise its stdin. `orphans` is its stdout.
pub(crate) fn start_init(name: &CStr, socket: BorrowedFd, orphans: BorrowedFd) -> io::Result<i32> {
    fork_into(&Entrance::default(), Parent::OfHelper, |_| {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let (argv, env) = ([name.as_ptr(), std::ptr::null()], [std::ptr::null()]);
        let errno = match mount(c"proc", c"/proc", c"proc", flags, None) {
            Err(error) => error.raw_os_error(),
            // SAFETY: both arrays end in null. The descriptors that are replaced are this child's
            // copies, and their owners are never dropped here.
            Ok(()) => unsafe {
                libc::dup2(socket.as_raw_fd(), 0);
                libc::dup2(orphans.as_raw_fd(), 1);
                libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), env.as_ptr());
                Errno::last_raw()
            },
        };
        let _ = nix::unistd::write(socket, &[errno as u8]);
        127
    })
}
