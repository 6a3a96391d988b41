//! Changes the attributes of a mount, with `mount_setattr`.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    ReadOnly,
    Writable,
    /// Shows each file's owner as the host id that this user namespace maps it to.
    MapIds(BorrowedFd<'a>),
    /// This change and those below also apply to the mounts beneath.
    NoDevices,
    /// The host's later mounts do not appear either, since they would be writable.
    AllReadOnly,
    /// The mount receives the host's later mounts, and propagates none back (`MS_SLAVE`).
    FollowHost,
}

/// It makes only a system call, so a forked child may call it.
pub(crate) fn change_mount(dir: BorrowedFd, path: &CStr, change: Change) -> nix::Result<()> {
    use libc::{AT_RECURSIVE, MOUNT_ATTR_IDMAP, MOUNT_ATTR_NODEV, MOUNT_ATTR_RDONLY};
    // struct mount_attr: flags to set, flags to clear, the propagation, and a user namespace.
    let (attributes, depth): ([u64; 4], _) = match change {
        Change::ReadOnly => ([MOUNT_ATTR_RDONLY, 0, 0, 0], 0),
        Change::Writable => ([0, MOUNT_ATTR_RDONLY, 0, 0], 0),
        Change::MapIds(namespace) => ([MOUNT_ATTR_IDMAP, 0, 0, namespace.as_raw_fd() as u64], 0),
        Change::NoDevices => ([MOUNT_ATTR_NODEV, 0, 0, 0], AT_RECURSIVE),
        Change::AllReadOnly => ([MOUNT_ATTR_RDONLY, 0, libc::MS_PRIVATE as _, 0], AT_RECURSIVE),
        Change::FollowHost => ([0, 0, libc::MS_SLAVE as _, 0], AT_RECURSIVE),
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_NO_AUTOMOUNT | depth;
    // SAFETY: both pointers outlive the call, and the structure has the size given.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            dir.as_raw_fd(),
            path.as_ptr(),
            flags,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    })
    .map(drop)
}
