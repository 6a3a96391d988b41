//! Reading and writing the files of a cgroup, with errors that name the path and the value.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {error}", path.display())]
pub(crate) struct CgroupError {
    action: String,
    path: PathBuf,
    error: io::Error,
}

impl CgroupError {
    pub(super) fn new(action: impl Into<String>, path: &Path, error: io::Error) -> Self {
        Self { action: action.into(), path: path.into(), error }
    }

    /// Adds to the message what the failed step was for.
    pub(super) fn during(self, purpose: &str) -> Self {
        Self { action: format!("{purpose}: the kernel refuses to {}", self.action), ..self }
    }

    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }
}

pub(super) fn open_for_writing(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

pub(super) fn write(dir: &Path, file: &str, value: impl Display) -> Result<(), CgroupError> {
    let path = dir.join(file);
    let value = value.to_string();
    open_for_writing(&path)
        .and_then(|mut file| file.write_all(value.as_bytes()))
        .map_err(|error| CgroupError::new(format!("write {value:?} to"), &path, error))
}

/// Writes a file that only some kernels have. Returns whether this kernel has it.
pub(super) fn write_if_there(
    dir: &Path,
    file: &str,
    value: impl Display,
) -> Result<bool, CgroupError> {
    match write(dir, file, value) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    }
}

pub(super) fn text(dir: &Path, file: &str) -> String {
    fs::read_to_string(dir.join(file)).unwrap_or_default()
}

/// `None` for a missing file, and for the `max` and `-1` that mean no limit.
pub(super) fn number(dir: &Path, file: &str) -> Option<u64> {
    text(dir, file).trim().parse().ok()
}

/// One value of a file whose lines are `KEY VALUE`.
pub(super) fn keyed(dir: &Path, file: &str, key: &str) -> Option<u64> {
    text(dir, file).lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// The sum of several values of such a file, from one reading.
pub(super) fn sum(dir: &Path, file: &str, keys: &[&str]) -> u64 {
    let text = text(dir, file);
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    pairs.filter(|(key, _)| keys.contains(key)).filter_map(|(_, it)| it.parse::<u64>().ok()).sum()
}

pub(super) fn make_unless_there(dir: &Path) -> Result<(), CgroupError> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(CgroupError::new("make the cgroup", dir, error))
        }
        _ => Ok(()),
    }
}

pub(super) fn children(dir: &Path) -> Vec<PathBuf> {
    // A directory with two links has no subdirectories, so its many files need not be listed.
    if fs::metadata(dir).is_ok_and(|dir| dir.nlink() == 2) {
        return Vec::new();
    }
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|e| e.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path()).collect()
}

/// Adds the processes of a cgroup and of those beneath it.
pub(super) fn collect_processes(dir: &Path, into: &mut Vec<i32>) {
    let listed = text(dir, "cgroup.procs");
    // A process in another PID namespace is listed as 0, which to `kill` means "my own group".
    into.extend(listed.lines().filter_map(|pid| pid.parse::<i32>().ok()).filter(|&pid| pid > 0));
    for child in children(dir) {
        collect_processes(&child, into);
    }
}

/// Fails with `ResourceBusy` while a process is left.
pub(super) fn remove_tree(dir: &Path) -> Result<(), CgroupError> {
    let remove = || match fs::remove_dir(dir) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(CgroupError::new("remove the cgroup", dir, error))
        }
        _ => Ok(()),
    };
    remove().or_else(|_| {
        children(dir).iter().map(|child| remove_tree(child)).fold(Ok(()), Result::and)?;
        remove()
    })
}
