//! Applies a layer's tar stream to a tree, by the rules of the OCI image specification.
//!
//! Paths resolve as if the tree were `/`: neither `..` nor a symbolic link leads out of it. The
//! kernel is given one name at a time, and never follows a link. A file is replaced and never
//! changed, because it may be a hard link into the parent tree.

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::fcntl::{AtFlags, readlinkat};
use nix::sys::stat::{FchmodatFlags, Mode, UtimensatFlags, fchmodat, futimens, mkdirat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, UnlinkatFlags, fchownat, mkfifoat, symlinkat, unlinkat};
use rustix::fs::{XattrFlags, fsetxattr};

use super::budget::{Budget, DIRECTORY_BYTES, ENTRY_BYTES};
use super::links::{create_file, link, open_directory};
use super::{Failure, Fault};
use crate::host::procfs::fd_path;
use crate::sandbox::fetch::unpack::Quota;
use crate::sandbox::fetch::unpack::tar::{self, Ending, Kind, Member};
use crate::sandbox::tree::{remove_tree, unless_absent};

/// Each level needs an open descriptor.
const MAX_DEPTH: usize = 128;
/// The limit on the names in one layer, each of which is remembered.
const MAX_NAMES: usize = 2_000_000;
const PATH_BYTES: usize = 4096;
/// The most symbolic links followed in one path, as in the kernel.
const LINKS_FOLLOWED: usize = 40;
/// Only ids below 65536 are mapped into a task. Others become this one, `nobody`.
const OVERFLOW_ID: u32 = 65534;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(super) fn apply(root: &File, tar: &mut dyn Read, budget: &mut Budget) -> Result<(), Failure> {
    let mut tree = Tree {
        root,
        budget,
        keeps_owners: nix::unistd::geteuid().is_root(),
        added: HashSet::new(),
        hasher: RandomState::new(),
        last_parent: None,
    };
    let mut fault = Fault::Image;
    let walked = tar::walk(tar, Ending::Anywhere, |member, kind| {
        tree.add(member, kind).inspect_err(|error| fault = Fault::of_io(error))
    });
    walked.map_err(|error| fault.because(format!("cannot unpack {error}")))
}

struct Tree<'a, 'b> {
    root: &'a File,
    budget: &'a mut Budget<'b>,
    keeps_owners: bool,
    /// Hashes of the names that this layer has added or passed through, with their directories.
    /// Whiteouts spare these, because they apply only to lower layers.
    added: HashSet<u64>,
    hasher: RandomState,
    /// The directory of the last member, and the path that led to it. The next is likely to share it.
    last_parent: Option<(OsString, Directory)>,
}

/// A directory whose entries are being changed. Dropping it restores its modification time.
struct Directory {
    file: File,
    inode: u64,
    modified: SystemTime,
}

impl Directory {
    fn new(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self { file, inode: found.ino(), modified: found.modified()? })
    }

    fn remove(&self, name: &OsStr) -> io::Result<()> {
        match unlinkat(&self.file, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::EISDIR) => remove_tree(&fd_path(&self.file).join(name)),
            Err(Errno::ENOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// Calls `make`, and again after removing whatever is in its way.
    fn replace<T, E: Into<io::Error>>(
        &self,
        name: &OsStr,
        mut make: impl FnMut(&File) -> Result<T, E>,
    ) -> io::Result<T> {
        match make(&self.file).map_err(Into::<io::Error>::into) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.remove(name)?;
                make(&self.file).map_err(Into::into)
            }
            made => made,
        }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let _ = self.file.set_modified(self.modified);
    }
}

impl Tree<'_, '_> {
    fn add(&mut self, member: &Member, kind: Kind) -> io::Result<()> {
        self.budget.spend(ENTRY_BYTES)?;
        let mut path = names_of(&member.name)?;
        let Some(name) = path.pop() else {
            self.last_parent = None;
            return match kind {
                Kind::Directory => self.set_metadata(self.root, member, true),
                _ => Err(io::Error::other("the root must be a directory")),
            };
        };
        if name.as_bytes().starts_with(WHITEOUT) {
            self.last_parent = None;
            return self.white_out(&path, name.as_bytes());
        }
        let key = path.join(OsStr::new("/"));
        let parent = match self.last_parent.take().filter(|(last, _)| *last == key) {
            Some((_, parent)) => parent,
            None => Directory::new(self.descend(&path, true)?)?,
        };
        self.mark(parent.inode, name)?;
        self.create(&parent, name, member, kind)?;
        self.last_parent = Some((key, parent));
        Ok(())
    }

    fn create(
        &mut self,
        parent: &Directory,
        name: &OsStr,
        member: &Member,
        kind: Kind,
    ) -> io::Result<()> {
        match kind {
            Kind::File(content) => {
                let mut file = parent.replace(name, |dir| create_file(dir, name))?;
                content.write(self.budget, &mut file)?;
                self.set_metadata(&file, member, false)
            }
            Kind::Directory => {
                if open_directory(&parent.file, name).is_err() {
                    self.budget.spend(DIRECTORY_BYTES)?;
                    parent.replace(name, |dir| mkdirat(dir, name, Mode::S_IRWXU))?;
                }
                self.set_metadata(&open_directory(&parent.file, name)?, member, true)
            }
            Kind::Symlink(target) => {
                parent.replace(name, |dir| symlinkat(OsStr::from_bytes(target), dir, name))?;
                self.set_metadata_at(parent, name, member)
            }
            Kind::Fifo => {
                let mode = Mode::from_bits_truncate(member.mode & 0o777);
                parent.replace(name, |dir| mkfifoat(dir, name, mode))?;
                fchmodat(&parent.file, name, mode, FchmodatFlags::FollowSymlink)?;
                self.set_metadata_at(parent, name, member)
            }
            // The link's own metadata is ignored, since the file may belong to the parent tree.
            Kind::HardLink(target) => self.hard_link(parent, name, target).map_err(|error| {
                let target = String::from_utf8_lossy(target);
                match error.kind() {
                    ErrorKind::NotFound => {
                        io::Error::other(format!("it links to no file: {target:?}"))
                    }
                    _ => error,
                }
            }),
            // A task gets its own `/dev`.
            Kind::Device => parent.remove(name),
        }
    }

    fn hard_link(&mut self, parent: &Directory, name: &OsStr, target: &[u8]) -> io::Result<()> {
        let mut path = names_of(target)?;
        let original = path.pop().ok_or(ErrorKind::NotFound)?;
        let from = self.descend(&path, false)?;
        // tar stores a file that is named twice as a link to itself.
        if original == name && from.metadata()?.ino() == parent.inode {
            return Ok(());
        }
        parent.replace(name, |dir| link((&from, original), (dir, name), self.budget))
    }

    fn white_out(&mut self, path: &[&OsStr], marker: &[u8]) -> io::Result<()> {
        let name = &marker[WHITEOUT.len()..];
        if matches!(name, b"" | b"." | b"..") {
            return Err(io::Error::other("it is a whiteout that names no file"));
        }
        let Some(parent) = unless_absent(self.descend(path, false))? else { return Ok(()) };
        let parent = Directory::new(parent)?;
        if marker == OPAQUE {
            self.remove_lower_within(&parent)
        } else {
            self.remove_lower(&parent, OsStr::from_bytes(name))
        }
    }

    /// Removes what the lower layers have at this name, and keeps what this layer has put there.
    fn remove_lower(&self, parent: &Directory, name: &OsStr) -> io::Result<()> {
        if !self.added.contains(&self.hasher.hash_one((parent.inode, name))) {
            return parent.remove(name);
        }
        match open_directory(&parent.file, name) {
            Ok(inner) => self.remove_lower_within(&Directory::new(inner)?),
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn remove_lower_within(&self, directory: &Directory) -> io::Result<()> {
        let mut entries = fs::read_dir(fd_path(&directory.file))?;
        entries.try_for_each(|entry| self.remove_lower(directory, &entry?.file_name()))
    }

    fn mark(&mut self, directory: u64, name: &OsStr) -> io::Result<()> {
        self.added.insert(self.hasher.hash_one((directory, name)));
        if self.added.len() > MAX_NAMES {
            return Err(io::Error::other(format!("a layer has more than {MAX_NAMES} files")));
        }
        Ok(())
    }

    /// Opens a directory. With `adds`, it creates what is missing, and marks the path as this
    /// layer's. Without, a path that leads to no directory gives `NotFound`.
    fn descend(&mut self, path: &[&OsStr], adds: bool) -> io::Result<File> {
        let mut ahead: Vec<OsString> = path.iter().rev().map(Into::into).collect();
        let mut opened: Vec<File> = Vec::new();
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            if name == ".." {
                opened.pop();
                continue;
            }
            if opened.len() == MAX_DEPTH {
                return Err(io::Error::other(format!("it is over {MAX_DEPTH} directories deep")));
            }
            let directory = opened.last().unwrap_or(self.root);
            match open_directory(directory, &name) {
                Ok(inner) if adds => {
                    self.mark(directory.metadata()?.ino(), &name)?;
                    opened.push(inner);
                }
                Ok(inner) => opened.push(inner),
                Err(Errno::ENOENT) if adds => {
                    self.make_implied(&Directory::new(directory.try_clone()?)?, &name)?;
                    ahead.push(name);
                }
                Err(Errno::ENOTDIR | Errno::ELOOP) => {
                    let Ok(target) = readlinkat(directory, &*name) else {
                        let kind =
                            if adds { ErrorKind::NotADirectory } else { ErrorKind::NotFound };
                        return Err(io::Error::new(kind, format!("{name:?} is not a directory")));
                    };
                    links += 1;
                    if links > LINKS_FOLLOWED {
                        return Err(io::Error::other("its path has a loop of symbolic links"));
                    }
                    if target.as_bytes().starts_with(b"/") {
                        opened.clear();
                    }
                    ahead.extend(split(target.as_bytes()).rev().map(Into::into));
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        opened.pop().map_or_else(|| self.root.try_clone(), Ok)
    }

    /// Creates a directory that the layer has no member for.
    fn make_implied(&mut self, parent: &Directory, name: &OsStr) -> io::Result<()> {
        self.budget.spend(DIRECTORY_BYTES)?;
        mkdirat(&parent.file, name, Mode::S_IRWXU)?;
        let directory = open_directory(&parent.file, name)?;
        if self.keeps_owners {
            fchown(&directory, Some(0), Some(0))?;
        }
        directory.set_permissions(Permissions::from_mode(0o755))
    }

    fn set_metadata(&mut self, file: &File, member: &Member, is_directory: bool) -> io::Result<()> {
        if let Some((user, group)) = self.owner(member)? {
            fchown(file, Some(user), Some(group))?;
        }
        // Other attributes grant privileges, or would be obeyed by the overlay.
        let is_kept = |name: &str| name.starts_with("user.") && !name.starts_with("user.overlay.");
        for (name, value) in member.xattrs().filter(|(name, _)| is_kept(name)) {
            self.budget.spend((name.len() + value.len()) as u64)?;
            // Not every file system has attributes, or room for large ones.
            let _ = fsetxattr(file, name, value, XattrFlags::empty());
        }
        let mode = match (is_directory, self.keeps_owners) {
            (false, _) => member.mode & 0o1777,
            (true, true) => member.mode & 0o3777,
            // An ordinary user could otherwise neither apply the next layer nor remove the tree.
            (true, false) => member.mode & 0o3777 | 0o700,
        };
        file.set_permissions(Permissions::from_mode(mode))?;
        Ok(futimens(file, &time_of(member), &time_of(member))?)
    }

    /// For what cannot be opened.
    fn set_metadata_at(&self, parent: &Directory, name: &OsStr, member: &Member) -> io::Result<()> {
        if let Some((user, group)) = self.owner(member)? {
            let user = Some(Uid::from_raw(user));
            let group = Some(Gid::from_raw(group));
            fchownat(&parent.file, name, user, group, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        }
        let time = time_of(member);
        Ok(utimensat(&parent.file, name, &time, &time, UtimensatFlags::NoFollowSymlink)?)
    }

    fn owner(&self, member: &Member) -> io::Result<Option<(u32, u32)>> {
        let mapped = |id: u64| u16::try_from(id).map_or(OVERFLOW_ID, u32::from);
        let (user, group) = member.owner()?;
        Ok(self.keeps_owners.then(|| (mapped(user), mapped(group))))
    }
}

fn time_of(member: &Member) -> TimeSpec {
    member.modified.unwrap_or(TimeSpec::UTIME_OMIT)
}

fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &OsStr> {
    let names = path.split(|&byte| byte == b'/');
    names.filter(|name| !matches!(*name, b"" | b".")).map(OsStr::from_bytes)
}

/// The names in a member's path. `..` removes the name before it, and does nothing at the root.
fn names_of(path: &[u8]) -> io::Result<Vec<&OsStr>> {
    if path.len() > PATH_BYTES {
        return Err(io::Error::other(format!("its path exceeds {PATH_BYTES} bytes")));
    }
    let mut names = Vec::new();
    for name in split(path) {
        if name == ".." {
            names.pop();
        } else {
            names.push(name);
        }
    }
    Ok(names)
}
