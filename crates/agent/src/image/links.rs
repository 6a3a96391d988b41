//! Copies a tree by hard links, so that a layer can be applied without changing its parent.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::linkat;
use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};

use super::budget::{Budget, DIRECTORY_BYTES, LINK_BYTES};
use crate::host::procfs::fd_path;
use crate::sandbox::fetch::unpack::Quota;

/// The most that Linux allows for a list of attributes, and for one value.
const XATTR_BYTES: usize = 64 << 10;

/// Never follows a link.
pub(super) fn open_directory(parent: &File, name: &OsStr) -> nix::Result<File> {
    let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    openat(parent, name, flags, Mode::empty()).map(File::from)
}

pub(super) fn create_file(parent: &File, name: &OsStr) -> nix::Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    openat(parent, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
}

/// Fills the empty directory `to`. The recursion is bounded, because `tree` limits the depth.
pub(super) fn link_tree(from: &File, to: &File, budget: &mut Budget) -> io::Result<()> {
    for entry in fs::read_dir(fd_path(from))? {
        let entry = entry?;
        let name = entry.file_name();
        if entry.file_type()?.is_dir() {
            budget.spend(DIRECTORY_BYTES)?;
            mkdirat(to, &*name, Mode::S_IRWXU)?;
            link_tree(&open_directory(from, &name)?, &open_directory(to, &name)?, budget)?;
        } else {
            budget.spend(LINK_BYTES)?;
            link((from, &name), (to, &name), budget)?;
        }
    }
    copy_metadata(from, to, &from.metadata()?)
}

/// Makes a hard link, or a copy if the file has as many links as its file system allows.
pub(super) fn link(
    (from, from_name): (&File, &OsStr),
    (to, to_name): (&File, &OsStr),
    budget: &mut Budget,
) -> io::Result<()> {
    match linkat(from, from_name, to, to_name, AtFlags::empty()) {
        Err(Errno::EMLINK) => {
            let path = fd_path(from).join(from_name);
            let found = fs::symlink_metadata(&path)?;
            if !found.is_file() {
                return Err(Errno::EMLINK.into());
            }
            let mut original = File::open(path)?;
            let mut copy = create_file(to, to_name)?;
            budget.fill(&mut copy, &mut original)?;
            copy_metadata(&original, &copy, &found)
        }
        linked => Ok(linked?),
    }
}

fn copy_metadata(from: &File, to: &File, found: &Metadata) -> io::Result<()> {
    if nix::unistd::geteuid().is_root() {
        fchown(to, Some(found.uid()), Some(found.gid()))?;
    }
    // An empty buffer asks for the size, which is nearly always zero.
    if flistxattr(from, &mut [0u8; 0][..]).is_ok_and(|size| size > 0) {
        let mut names = vec![0u8; XATTR_BYTES];
        let mut value = vec![0u8; XATTR_BYTES];
        let size = flistxattr(from, &mut names[..])?;
        for name in names[..size].split(|&byte| byte == 0).filter(|it| it.starts_with(b"user.")) {
            let size = fgetxattr(from, name, &mut value[..])?;
            fsetxattr(to, name, &value[..size], XattrFlags::empty())?;
        }
    }
    to.set_permissions(found.permissions())?;
    to.set_modified(found.modified()?)
}
