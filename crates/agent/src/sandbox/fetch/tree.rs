//! Creates files under one directory, up to a size limit, and never follows a path out of it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use allot_model::units::format_size_rounded;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, UtimensatFlags, fchmod, fstatat, futimens, mkdirat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, linkat, mkfifoat, symlinkat, unlinkat};

use super::unpack::Quota;
use crate::sandbox::content::inputs::{COARSEST_CLOCK_SECS, InputList};

/// The size that each name counts for, so that the number of empty files is limited too.
const ENTRY_BYTES: u64 = 1024;
/// The most symbolic links followed in one path, as in the kernel.
const LINKS_FOLLOWED: usize = 40;
const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_NOFOLLOW).union(OFlag::O_CLOEXEC);

/// The mode and modification time to give a file.
#[derive(Clone, Copy)]
pub(super) struct Metadata {
    pub mode: u32,
    /// `None` leaves the current time.
    pub modified: Option<TimeSpec>,
}

impl Metadata {
    fn mode(self) -> Mode {
        Mode::from_bits_truncate(self.mode & 0o777)
    }

    fn time(self) -> TimeSpec {
        self.modified.unwrap_or(TimeSpec::UTIME_OMIT)
    }

    fn apply(self, file: &impl std::os::fd::AsFd) -> nix::Result<()> {
        futimens(file, &TimeSpec::UTIME_OMIT, &self.time())?;
        fchmod(file, self.mode())
    }
}

/// Where the files that are being written come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The cache's copy of a download.
    Download,
    /// The cache's copy of stored content, whose archives have no times.
    Stored,
    Other,
}

pub(super) struct Tree {
    pub origin: Origin,
    /// Lists what comes from the cache.
    pub inputs: Option<InputList>,
    /// The time for files from the cache that have none. It is so early that any write changes it.
    pub stamp: TimeSpec,
    root: OwnedFd,
    limit: u64,
    used: u64,
    disk_error: Option<i32>,
    /// Applied last, by [`finish`](Self::finish), as a mode may be read-only. Paths have no links.
    directories: BTreeMap<PathBuf, Metadata>,
}

impl Tree {
    pub fn open(root: &Path, limit: u64) -> io::Result<Self> {
        let root = File::open(root)?.into();
        let now = crate::host::clock::now().as_micros() / 1_000_000;
        let stamp = TimeSpec::new(now as i64 - 2 * COARSEST_CLOCK_SECS, 0);
        Ok(Self {
            origin: Origin::Other,
            inputs: None,
            stamp,
            root,
            limit,
            used: 0,
            disk_error: None,
            directories: BTreeMap::new(),
        })
    }

    /// The errno of a failed write, if there was one.
    pub fn disk_error(&self) -> Option<i32> {
        self.disk_error
    }

    /// An error that is the agent's fault, and not the task's.
    pub fn fault(&mut self, why: &str) -> io::Error {
        self.disk_error = Some(libc::EIO);
        io::Error::other(why)
    }

    /// Copies a whole file. The file system may share its blocks until either is written.
    pub fn copy(&mut self, mut from: &File, to: &mut File) -> io::Result<()> {
        self.spend(from.metadata()?.len())?;
        from.rewind()?;
        self.on_disk(io::copy(&mut from, to)).map(drop)
    }

    /// Creates the missing directories of a path.
    pub fn make_path(&mut self, path: &Path) -> io::Result<()> {
        self.descend(&parts(path)?).map(drop)
    }

    /// Replaces a file or link of that name. The root's mode, which keeps other users out, is kept.
    pub fn directory(&mut self, path: &Path, metadata: Metadata) -> io::Result<()> {
        let mut parts = parts(path)?;
        let Some(name) = parts.pop() else { return Ok(()) };
        let (parent, resolved) = self.descend(&parts)?;
        if openat(&parent, name, DIRECTORY | OFlag::O_PATH, Mode::empty()).is_err() {
            self.remove(&parent, name)?;
            self.make_directory(&parent, name)?;
        }
        self.directories.insert(resolved.join(name), self.dated(metadata));
        self.list(path);
        Ok(())
    }

    /// `write` gives the file its content, through [`Quota::fill`].
    pub fn file(
        &mut self,
        path: &Path,
        metadata: Metadata,
        write: impl FnOnce(&mut Self, &mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut file = self.create(path)?;
        write(self, &mut file)?;
        self.on_disk(self.dated(metadata).apply(&file))?;
        self.list(path);
        Ok(())
    }

    /// Writes the content to an unnamed file, and returns the file and its size.
    pub fn scratch(&mut self, content: &mut dyn Read) -> io::Result<(File, u64)> {
        let name = format!(".allot-{}", crate::host::random_id());
        let before = self.used;
        let mut file = self.create(name.as_ref())?;
        unlinkat(&self.root, name.as_str(), UnlinkatFlags::NoRemoveDir)?;
        self.fill(&mut file, content)?;
        Ok((file, self.used - before))
    }

    pub fn refund(&mut self, bytes: u64) {
        self.used -= bytes;
    }

    /// Any target is allowed, but this module follows only relative ones without `..`.
    pub fn symlink(&mut self, path: &Path, target: &Path, metadata: Metadata) -> io::Result<()> {
        let (parent, name) = self.vacate(path)?;
        self.on_disk(symlinkat(target, &parent, name))?;
        self.set_time(&parent, name, self.dated(metadata))?;
        self.list(path);
        Ok(())
    }

    pub fn fifo(&mut self, path: &Path, metadata: Metadata) -> io::Result<()> {
        let (parent, name) = self.vacate(path)?;
        self.on_disk(mkfifoat(&parent, name, metadata.mode()))?;
        self.set_time(&parent, name, metadata)
    }

    pub fn hard_link(&mut self, path: &Path, original: &Path) -> io::Result<()> {
        let inode = |parent: &OwnedFd, name: &OsStr| {
            fstatat(parent, name, AtFlags::AT_SYMLINK_NOFOLLOW).map(|found| found.st_ino)
        };
        let (from, original_name) = self.parent(original)?;
        let wanted = inode(&from, original_name).map_err(|_| {
            io::Error::other(format!("it is a hard link to {original:?}, which is missing"))
        })?;
        // tar stores a file that is named twice as a link to itself.
        let (parent, name) = self.parent(path)?;
        if inode(&parent, name) == Ok(wanted) {
            return Ok(());
        }
        let (parent, name) = self.vacate(path)?;
        self.on_disk(linkat(&from, original_name, &parent, name, AtFlags::empty()))?;
        // The link has changed the original, which is therefore listed again.
        self.list(original);
        self.list(path);
        Ok(())
    }

    /// Sets the directories' modes and times, children first.
    pub fn finish(&mut self) -> io::Result<()> {
        for (path, metadata) in std::mem::take(&mut self.directories).into_iter().rev() {
            let enter = |dir: OwnedFd, part| openat(&dir, part, DIRECTORY, Mode::empty());
            match path.iter().try_fold(self.root.try_clone()?, enter) {
                // A later member has replaced the directory.
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => {}
                dir => self.on_disk(dir.and_then(|dir| metadata.apply(&dir)))?,
            }
        }
        Ok(())
    }

    fn dated(&self, metadata: Metadata) -> Metadata {
        let has_none =
            self.origin == Origin::Stored && metadata.modified == Some(TimeSpec::new(0, 0));
        if has_none { Metadata { modified: Some(self.stamp), ..metadata } } else { metadata }
    }

    fn list(&mut self, path: &Path) {
        if let Some(inputs) = self.inputs.as_mut().filter(|_| self.origin != Origin::Other) {
            inputs.add(path);
        }
    }

    fn create(&mut self, path: &Path) -> io::Result<File> {
        let (parent, name) = self.vacate(path)?;
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        self.on_disk(openat(&parent, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)).map(File::from)
    }

    fn set_time(&mut self, parent: &OwnedFd, name: &OsStr, metadata: Metadata) -> io::Result<()> {
        let flags = UtimensatFlags::NoFollowSymlink;
        self.on_disk(utimensat(parent, name, &TimeSpec::UTIME_OMIT, &metadata.time(), flags))
    }

    fn vacate<'a>(&mut self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        self.spend(ENTRY_BYTES)?;
        let (parent, name) = self.parent(path)?;
        self.remove(&parent, name)?;
        Ok((parent, name))
    }

    /// Removes a file, a link or an empty directory.
    fn remove(&mut self, parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let removed = match unlinkat(parent, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::EISDIR) => unlinkat(parent, name, UnlinkatFlags::RemoveDir),
            Err(Errno::ENOENT) => Ok(()),
            result => result,
        };
        self.on_disk(removed)
    }

    fn make_directory(&mut self, parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
        self.spend(ENTRY_BYTES)?;
        self.on_disk(mkdirat(parent, name, Mode::from_bits_truncate(0o755)))
    }

    fn parent<'a>(&mut self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let mut parts = parts(path)?;
        let name = parts.pop().ok_or_else(|| io::Error::other("a file has no name"))?;
        Ok((self.descend(&parts)?.0, name))
    }

    /// Opens a directory, creating what is missing, and also returns its path with links resolved.
    /// Like GNU tar, it follows a link only if that is relative and contains no `..`.
    fn descend(&mut self, path: &[&OsStr]) -> io::Result<(OwnedFd, PathBuf)> {
        let mut ahead: Vec<OsString> = path.iter().rev().map(Into::into).collect();
        let mut dir = self.root.try_clone()?;
        let mut resolved = PathBuf::new();
        let mut links = 0;
        while let Some(part) = ahead.pop() {
            match openat(&dir, &*part, DIRECTORY | OFlag::O_PATH, Mode::empty()) {
                Ok(inner) => {
                    dir = inner;
                    resolved.push(part);
                }
                Err(Errno::ENOENT) => {
                    self.make_directory(&dir, &part)?;
                    ahead.push(part);
                }
                Err(Errno::ENOTDIR | Errno::ELOOP) => {
                    let refuse = |what| io::Error::other(format!("{part:?} is {what}"));
                    let target = readlinkat(&dir, &*part).map_err(|_| refuse("not a directory"))?;
                    let target = parts(target.as_ref())
                        .map_err(|_| refuse("a link that may lead out of the sandbox"))?;
                    links += 1;
                    if links > LINKS_FOLLOWED {
                        return Err(refuse("part of a loop of symbolic links"));
                    }
                    ahead.extend(target.into_iter().rev().map(Into::into));
                }
                Err(errno) => return self.on_disk(Err(errno)),
            }
        }
        Ok((dir, resolved))
    }

    fn on_disk<T>(&mut self, result: Result<T, impl Into<io::Error>>) -> io::Result<T> {
        result.map_err(Into::into).inspect_err(|error| self.disk_error = error.raw_os_error())
    }
}

impl Quota for Tree {
    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.used += bytes;
        if self.used <= self.limit {
            return Ok(());
        }
        let limit = format_size_rounded(self.limit);
        Err(io::Error::other(format!("the task's files exceed {limit}; ask for more disk")))
    }

    fn write(&mut self, file: &mut File, bytes: &[u8]) -> io::Result<()> {
        self.on_disk(file.write_all(bytes))
    }
}

/// Splits a path into names. Refuses one that could lead outside the tree.
fn parts(path: &Path) -> io::Result<Vec<&OsStr>> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| match part {
            Component::Normal(name) => Ok(name),
            _ => Err(io::Error::other("its path starts with '/' or contains '..'")),
        })
        .collect()
}
