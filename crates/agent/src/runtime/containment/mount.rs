//! Bind mounts through descriptors: `open_tree` copies a mount, and `move_mount` attaches the copy.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::Context;
pub(super) use crate::runtime::start::Change;
use crate::runtime::start::change_mount;

/// A copy of a mount, or of a part of one, that is not attached anywhere yet.
pub(super) struct Bind(OwnedFd);

impl Bind {
    /// Copies `path` without the mounts beneath it. `dir` must be in the caller's mount namespace.
    pub fn of(dir: impl AsFd, path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open(dir.as_fd(), path.as_ref(), OpenTreeFlags::empty())
    }

    pub fn of_tree(path: &Path) -> io::Result<Self> {
        Self::open(CWD, path, OpenTreeFlags::AT_RECURSIVE)
    }

    fn open(dir: BorrowedFd, path: &Path, more: OpenTreeFlags) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | more;
        open_tree(dir, path, flags).map(Self).cannot(format_args!("bind {}", path.display()))
    }

    pub fn with(self, change: Change) -> io::Result<Self> {
        set(self.0.as_fd(), Path::new(""), change).map(|()| self)
    }

    pub fn is_dir(&self) -> io::Result<bool> {
        Ok(rustix::fs::fstat(&self.0)?.st_mode & libc::S_IFMT == libc::S_IFDIR)
    }

    pub fn attach(self, target: impl AsRef<Path>) -> io::Result<()> {
        let target = target.as_ref();
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        move_mount(&self.0, "", CWD, target, flags)
            .cannot(format_args!("mount on {}", target.display()))
    }
}

impl AsFd for Bind {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn change(point: impl AsRef<Path>, change: Change) -> io::Result<()> {
    set(CWD, point.as_ref(), change)
}

fn set(dir: BorrowedFd, path: &Path, change: Change) -> io::Result<()> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    change_mount(dir, &name, change).cannot(format_args!("change the mount {}", path.display()))
}

/// The user namespace that owns a namespace. For a user namespace, that is its parent.
pub(super) fn owner_of(namespace: &File) -> io::Result<File> {
    // SAFETY: the request takes no argument.
    let fd = Errno::result(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}
