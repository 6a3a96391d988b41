//! Measures, copies, hands over and removes directory trees that tasks have created, however deep they are.
//!
//! Every step is relative to an open directory and follows no link. So paths cannot become too
//! long, and a task that renames things meanwhile cannot redirect the walk.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Advice, FallocateFlags, SeekFrom, fadvise, fallocate, seek};

use crate::host::procfs::fd_path;

/// Deeper trees are not measured, because each level needs an open descriptor.
pub(crate) const MAX_DEPTH: usize = 256;

struct Directory(File);

impl Directory {
    fn open(path: &Path) -> io::Result<Self> {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        File::options().read(true).custom_flags(flags).open(path).map(Self)
    }

    fn path(&self) -> PathBuf {
        fd_path(&self.0)
    }

    /// Removes everything except subdirectories, and returns their names.
    fn remove_files(&self) -> io::Result<Vec<OsString>> {
        let mut directories = Vec::new();
        for entry in fs::read_dir(self.path())? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                make_writable(&entry.path());
                directories.push(entry.file_name());
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(directories)
    }
}

/// Build tools leave read-only directories. Root does not need this, and must not do it, because a
/// task could replace the path with a link.
fn make_writable(directory: &Path) {
    if !nix::unistd::geteuid().is_root() {
        let _ = fs::set_permissions(directory, Permissions::from_mode(0o700));
    }
}

/// Turns `NotFound` into `None`.
pub(crate) fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Removes a directory that tasks have written in, even if they left parts of it read-only.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::remove_dir(path) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => make_writable(path),
        Err(error) if error.kind() == ErrorKind::NotADirectory => return fs::remove_file(path),
        result => return result,
    }
    let top = Directory::open(path)?;
    let mut waiting = top.remove_files()?;
    // Deeper directories are moved up to the top, so that depth needs no stack or descriptors.
    while let Some(name) = waiting.pop() {
        let directory = Directory::open(&top.path().join(&name))?;
        for inner in directory.remove_files()? {
            let lifted = OsString::from(uuid::Uuid::new_v4().to_string());
            fs::rename(directory.path().join(inner), top.path().join(&lifted))?;
            waiting.push(lifted);
        }
        fs::remove_dir(top.path().join(name))?;
    }
    fs::remove_dir(path)
}

/// The bytes allocated on disk, or `None` for a tree of more than [`MAX_DEPTH`] levels. It stays on
/// one file system, and counts a hard-linked file once.
pub(crate) fn size_of_tree(root: &Path) -> Option<u64> {
    let Ok(top) = fs::symlink_metadata(root) else { return Some(0) };
    let mut size = 0;
    let mut linked = HashSet::new();
    // Each entry keeps its parent directory open, because its path goes through that descriptor.
    let mut unseen = vec![(root.to_owned(), 0, None)];
    while let Some((path, depth, _parent)) = unseen.pop() {
        if depth > MAX_DEPTH {
            return None;
        }
        let Ok(directory) = Directory::open(&path).map(Rc::new) else { continue };
        for entry in fs::read_dir(directory.path()).into_iter().flatten().flatten() {
            let Some(found) = entry.metadata().ok().filter(|it| it.dev() == top.dev()) else {
                continue;
            };
            if found.is_dir() {
                unseen.push((entry.path(), depth + 1, Some(directory.clone())));
            } else if found.nlink() > 1 && !linked.insert(found.ino()) {
                continue;
            }
            size += found.blocks() * 512;
        }
    }
    Some(size)
}

/// Gives each file the uid and gid that `change` returns for its present ones. Nothing may be
/// writing the tree.
pub(crate) fn change_owner_of_tree(
    root: &Path,
    change: impl Fn(u32, u32) -> (u32, u32),
) -> io::Result<()> {
    visit(root, |path, found| {
        let (uid, gid) = change(found.uid(), found.gid());
        if (uid, gid) != (found.uid(), found.gid()) {
            std::os::unix::fs::lchown(path, Some(uid), Some(gid))?;
        }
        Ok(())
    })
}

/// Copies directories, files and links durably, with their modes and the owners that `owner` gives.
/// It fails with `FileTooLarge` beyond `size` bytes. Nothing may be writing either tree.
pub(crate) fn copy_tree(
    from: &Path,
    to: &Path,
    size: u64,
    owner: impl Fn(u32, u32) -> (u32, u32),
) -> io::Result<()> {
    let mut bytes = 0;
    let mut directories = Vec::new();
    let mut unseen = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = unseen.pop() {
        let found = fs::symlink_metadata(&from)?;
        bytes += found.len().next_multiple_of(4096);
        if bytes > size {
            let why = "the image's files at its path exceed its size; use `allot volume resize`";
            return Err(io::Error::new(ErrorKind::FileTooLarge, why));
        }
        if found.is_dir() {
            fs::create_dir(&to)?;
            for entry in fs::read_dir(&from)? {
                let name = entry?.file_name();
                unseen.push((from.join(&name), to.join(name)));
            }
            directories.push((to.clone(), found.permissions()));
        } else if found.is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(from)?, &to)?;
        } else if found.is_file() {
            fs::copy(from, &to)?;
            File::open(&to)?.sync_all()?;
        } else {
            continue;
        }
        let (uid, gid) = owner(found.uid(), found.gid());
        std::os::unix::fs::lchown(to, Some(uid), Some(gid))?;
    }
    directories.into_iter().try_for_each(|(path, permissions)| {
        fs::set_permissions(&path, permissions)?;
        File::open(path)?.sync_all()
    })
}

/// Frees the blocks that `fallocate` has reserved, and that still read as zeros. Nothing may be
/// writing the tree.
pub(crate) fn free_unwritten_in_tree(root: &Path) -> io::Result<()> {
    visit(root, |path, found| {
        if found.is_file() && found.blocks() > 0 {
            let _ = free_unwritten(path, found);
        }
        Ok(())
    })
}

fn free_unwritten(path: &Path, found: &Metadata) -> io::Result<()> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().write(true).custom_flags(flags).open(path)?;
    let length = file.metadata()?.len();
    // This frees what is reserved beyond the end.
    file.set_len(length)?;
    // Pages that were only read would make a reserved range count as data.
    fadvise(&file, 0, None, Advice::DontNeed)?;
    let mut offset = 0;
    while offset < length {
        let hole = seek(&file, SeekFrom::Hole(offset))?;
        offset = match seek(&file, SeekFrom::Data(hole)) {
            Err(rustix::io::Errno::NXIO) => length,
            data => data?,
        };
        if offset > hole {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&file, punch, hole, offset - hole)?;
        }
    }
    file.set_modified(found.modified()?)
}

/// Calls `act` for the root and everything beneath it, on one file system.
fn visit(root: &Path, mut act: impl FnMut(&Path, &Metadata) -> io::Result<()>) -> io::Result<()> {
    let device = fs::symlink_metadata(root)?.dev();
    let mut unseen = vec![(root.to_owned(), 0, None)];
    while let Some((path, depth, _parent)) = unseen.pop() {
        let found = fs::symlink_metadata(&path)?;
        if found.dev() != device {
            continue;
        }
        act(&path, &found)?;
        if found.is_dir() && depth < MAX_DEPTH {
            let directory = Rc::new(Directory::open(&path)?);
            for entry in fs::read_dir(directory.path())? {
                unseen.push((entry?.path(), depth + 1, Some(directory.clone())));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A mebibyte that no file system can compress.
    fn noise() -> Vec<u8> {
        (0..1 << 16).flat_map(|_| *uuid::Uuid::new_v4().as_bytes()).collect()
    }

    fn bury(root: &Path, name: &str, levels: usize) {
        let mut directory = Directory::open(root).unwrap();
        for _ in 0..levels {
            fs::create_dir(directory.path().join(name)).unwrap();
            directory = Directory::open(&directory.path().join(name)).unwrap();
        }
        fs::write(directory.path().join("file"), noise()).unwrap();
    }

    #[test]
    fn links_and_holes_take_no_room() {
        let sandbox = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        let at = |name| sandbox.path().join(name);
        bury(sandbox.path(), "inner", 1);
        bury(outside.path(), "inner", 1);
        fs::hard_link(at("inner/file"), at("again")).unwrap();
        std::os::unix::fs::symlink(outside.path(), at("link")).unwrap();
        File::create(at("hole")).unwrap().set_len(1 << 30).unwrap();
        assert_eq!(size_of_tree(sandbox.path()).unwrap() >> 20, 1);
    }

    #[test]
    fn reserved_blocks_are_freed_and_no_content_changes() {
        use std::os::unix::fs::FileExt;
        let volume = tempfile::tempdir().unwrap();
        let path = volume.path().join("file");
        let file = File::create(&path).unwrap();
        fallocate(&file, FallocateFlags::empty(), 0, 16 << 20).unwrap();
        fallocate(&file, FallocateFlags::KEEP_SIZE, 16 << 20, 16 << 20).unwrap();
        let written = noise();
        file.write_all_at(&written, 4 << 20).unwrap();
        assert_eq!(size_of_tree(volume.path()).unwrap() >> 20, 32);
        free_unwritten_in_tree(volume.path()).unwrap();
        assert!(size_of_tree(volume.path()).unwrap() >> 20 <= 4);
        assert!(fs::read(path).unwrap() == [vec![0; 4 << 20], written, vec![0; 11 << 20]].concat());
    }

    #[test]
    fn a_file_whose_path_is_too_long_to_open_is_counted() {
        let sandbox = tempfile::tempdir().unwrap();
        bury(sandbox.path(), &"d".repeat(200), 25);
        assert_eq!(size_of_tree(sandbox.path()).unwrap() >> 20, 1);
    }

    #[test]
    fn a_tree_too_deep_to_measure_says_so_and_is_removed() {
        let root = tempfile::tempdir().unwrap();
        let sandbox = root.path().join("sandbox");
        fs::create_dir(&sandbox).unwrap();
        bury(&sandbox, "d", 20_000);
        assert_eq!(size_of_tree(&sandbox), None);
        remove_tree(&sandbox).unwrap();
        assert!(!sandbox.exists());
    }
}
