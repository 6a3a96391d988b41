//! Writes beneath one directory, within a limit. No link is followed, so nothing lands outside.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use allot_model::units::format_size_rounded;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, unlinkat};

/// What a name counts for, so that empty files are bounded too.
const ENTRY_BYTES: u64 = 1024;

pub(super) struct Tree {
    root: OwnedFd,
    limit: u64,
    used: u64,
    disk_error: Option<i32>,
}

impl Tree {
    pub fn open(root: &Path, limit: u64) -> io::Result<Self> {
        Ok(Self { root: File::open(root)?.into(), limit, used: 0, disk_error: None })
    }

    /// The number of the error, if a write has failed.
    pub fn disk_error(&self) -> Option<i32> {
        self.disk_error
    }

    pub fn directory(&mut self, path: &Path) -> io::Result<()> {
        self.descend(&parts(path)?).map(drop)
    }

    pub fn file(&mut self, path: &Path, mode: u32, content: &mut dyn Read) -> io::Result<File> {
        let (parent, name) = self.vacate(path)?;
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let made = openat(&parent, name, flags, Mode::from_bits_truncate(mode & 0o777));
        let mut file = File::from(self.on_disk(made)?);
        self.fill(&mut file, content)?;
        Ok(file)
    }

    /// A file with no name, and its size.
    pub fn scratch(&mut self, content: &mut dyn Read) -> io::Result<(File, u64)> {
        let (name, before) = (format!(".allot-{}", crate::state::random_id()), self.used);
        let mut file = self.file(name.as_ref(), 0o600, &mut io::empty())?;
        unlinkat(&self.root, name.as_str(), UnlinkatFlags::NoRemoveDir)?;
        self.fill(&mut file, content)?;
        Ok((file, self.used - before))
    }

    pub fn refund(&mut self, bytes: u64) {
        self.used -= bytes;
    }

    /// The target may be anything, since only the task will ever follow it.
    pub fn symlink(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        let (parent, name) = self.vacate(path)?;
        self.on_disk(symlinkat(target, &parent, name))
    }

    pub fn hard_link(&mut self, path: &Path, original: &Path) -> io::Result<()> {
        let (from, original) = self.parent(original)?;
        let (parent, name) = self.vacate(path)?;
        self.on_disk(linkat(&from, original, &parent, name, AtFlags::empty()))
    }

    fn fill(&mut self, file: &mut File, content: &mut dyn Read) -> io::Result<()> {
        let mut buffer = [0; 64 * 1024];
        loop {
            let count = match content.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count?,
            };
            self.spend(count as u64)?;
            self.on_disk(file.write_all(&buffer[..count]))?;
        }
    }

    fn vacate<'a>(&mut self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        self.spend(ENTRY_BYTES)?;
        let (parent, name) = self.parent(path)?;
        match unlinkat(&parent, name, UnlinkatFlags::NoRemoveDir) {
            Ok(()) | Err(Errno::ENOENT) => Ok((parent, name)),
            Err(errno) => self.on_disk(Err(errno)),
        }
    }

    fn parent<'a>(&mut self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let mut parts = parts(path)?;
        let name = parts.pop().ok_or_else(|| io::Error::other("a file has no name"))?;
        Ok((self.descend(&parts)?, name))
    }

    /// Makes what is missing.
    fn descend(&mut self, parts: &[&OsStr]) -> io::Result<OwnedFd> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let mut dir = self.root.try_clone()?;
        for &part in parts {
            match mkdirat(&dir, part, Mode::from_bits_truncate(0o755)) {
                Err(Errno::EEXIST) => {}
                made => self.on_disk(made).and_then(|()| self.spend(ENTRY_BYTES))?,
            }
            dir = openat(&dir, part, flags, Mode::empty()).map_err(|errno| match errno {
                Errno::ENOTDIR | Errno::ELOOP => io::Error::other(format!(
                    "{part:?} is a link or a file, and nothing is written through it"
                )),
                errno => errno.into(),
            })?;
        }
        Ok(dir)
    }

    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.used += bytes;
        if self.used <= self.limit {
            return Ok(());
        }
        let limit = format_size_rounded(self.limit);
        Err(io::Error::other(format!("the task's files exceed {limit}; ask for more disk")))
    }

    fn on_disk<T>(&mut self, result: Result<T, impl Into<io::Error>>) -> io::Result<T> {
        result.map_err(Into::into).inspect_err(|error| self.disk_error = error.raw_os_error())
    }
}

/// Refuses a path that could lead out.
pub(super) fn parts(path: &Path) -> io::Result<Vec<&OsStr>> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| match part {
            Component::Normal(name) => Ok(name),
            _ => Err(io::Error::other(format!("the name {path:?} starts with '/' or holds '..'"))),
        })
        .collect()
}
