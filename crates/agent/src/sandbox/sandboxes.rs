//! Sandboxes: the path of `TMPDIR`, listing sandboxes at start-up, and removing a task's files.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_model::{TaskId, Time};
use ring::digest::{SHA256, digest};
use tracing::warn;

use crate::Error;
use crate::sandbox::content::inputs;
use crate::sandbox::data_dir::{DataDir, Stream, TEMP_LINKS};
use crate::sandbox::tree::{remove_tree, unless_absent};
use crate::sandbox::{segments, tenants};

/// The directory in a task's sandbox that `TMPDIR` names.
pub const TEMP_DIR: &str = ".tmp";
/// Programs create Unix sockets in `TMPDIR`, and a socket's path is limited to 107 bytes. This
/// leaves the 32 that Python's `multiprocessing` adds.
const MAX_TMPDIR: usize = 75;

/// The path for a short link to the task's temporary directory, if its real path is too long.
pub(crate) fn temp_link(dir: &DataDir, task: &str) -> Option<PathBuf> {
    let length = dir.sandbox(task).join(TEMP_DIR).as_os_str().len();
    (length > MAX_TMPDIR).then(|| link_path(dir, task)).filter(|it| it.as_os_str().len() < length)
}

fn link_path(dir: &DataDir, task: &str) -> PathBuf {
    let hash = digest(&SHA256, task.as_bytes());
    dir.root().join(TEMP_LINKS).join(hex::encode(&hash.as_ref()[..8]))
}

pub(crate) fn make_temp_link(link: &Path, sandbox: &Path) -> io::Result<()> {
    // An old link exists if the same id ran here before, and its sandbox was removed by hand.
    let _ = fs::remove_file(link);
    std::os::unix::fs::symlink(sandbox.join(TEMP_DIR), link)
}

/// Marks an ended task's sandbox with the sticky bit, which has no other effect with this mode.
const ENDED_MODE: u32 = 0o1700;

/// A sandbox on disk. Its task may still be running.
pub(crate) struct Found {
    pub task: TaskId,
    /// For a retired task, this is when it ended.
    pub modified: Time,
    /// Known only for a retired task.
    pub tenant: Option<Arc<str>>,
}

/// The tasks that have a sandbox, oldest first.
fn list(dir: &DataDir) -> Result<Vec<Found>, Error> {
    let path = dir.sandboxes();
    let entries = fs::read_dir(&path).map_err(Error::io("list", &path))?.flatten();
    let describe = |entry: fs::DirEntry| {
        let task: TaskId = entry.file_name().to_str()?.parse().ok()?;
        let modified = entry.metadata().ok()?.modified().ok()?.into();
        Some(Found { tenant: tenants::read(dir, task.as_str()), task, modified })
    };
    let mut found: Vec<_> = entries.filter_map(describe).collect();
    found.sort_unstable_by_key(|it| it.modified);
    Ok(found)
}

/// Finishes the removals that the last agent left half done, and lists the sandboxes, oldest first.
pub(crate) fn recover(dir: &DataDir) -> Result<Vec<Found>, Error> {
    let found = list(dir)?;
    let tasks: HashSet<_> = found.iter().map(|it| it.task.as_str()).collect();
    for entry in fs::read_dir(dir.sandboxes()).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let task = name.to_str().and_then(|it| it.strip_suffix('+')?.parse::<TaskId>().ok());
        let Some(task) = task else { continue };
        let is_reused = tasks.contains(task.as_str());
        let removed =
            if is_reused { remove_tree(&entry.path()) } else { remove(dir, task.as_str()) };
        if let Err(error) = removed {
            warn!("cannot remove the files of task {task}: {error}");
        }
    }
    tenants::remove_orphans(dir, |task| tasks.contains(task));
    Ok(found)
}

/// Lets an agent that cannot open its store see that the task has ended. It needs no disk space.
pub(crate) fn mark_as_ended(dir: &DataDir, task: &str) {
    let _ = fs::set_permissions(dir.sandbox(task), fs::Permissions::from_mode(ENDED_MODE));
}

pub(crate) fn marked_as_ended(dir: &DataDir) -> Vec<TaskId> {
    let is_marked = |task: &TaskId| {
        let sandbox = fs::symlink_metadata(dir.sandbox(task.as_str()));
        sandbox.is_ok_and(|it| it.permissions().mode() & 0o7777 == ENDED_MODE)
    };
    list(dir).unwrap_or_default().into_iter().map(|it| it.task).filter(is_marked).collect()
}

/// Renames the directory first, because the supervisor may be renaming it for another task.
pub(crate) fn remove_scratch(dir: &DataDir, task: &str) -> io::Result<()> {
    let taken = dir.scratch(&format!("{task}+"));
    unless_absent(remove_tree(&taken))?;
    unless_absent(fs::rename(dir.scratch(task), &taken).and_then(|()| remove_tree(&taken)))
        .map(drop)
}

pub(crate) fn remove(dir: &DataDir, task: &str) -> io::Result<()> {
    inputs::discard_list(dir, task);
    // Readers see all files go at once, and never a part of them. A full disk may refuse the new
    // name, and the sandbox is then removed under its own.
    let renamed = dir.sandbox(&format!("{task}+"));
    let _ = fs::rename(dir.sandbox(task), &renamed);
    // A scratch directory remains only if the supervisor kept it as a spare, or died.
    remove_scratch(dir, task)?;
    for stream in Stream::BOTH {
        unless_absent(fs::remove_file(dir.output(task, stream)))?;
        unless_absent(fs::remove_dir_all(segments::later(&dir.output(task, stream))))?;
    }
    unless_absent(fs::remove_file(link_path(dir, task)))?;
    // The sandbox goes last, because a restarted agent finds the task's other files by it.
    unless_absent(remove_tree(&dir.sandbox(task)))?;
    unless_absent(remove_tree(&renamed))?;
    unless_absent(fs::remove_file(dir.tenants().join(task))).map(drop)
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;

    use super::*;

    #[test]
    fn recovery_finds_tenants_and_finishes_a_removal() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        for name in ["new", "old", "half+"] {
            fs::create_dir(dir.sandbox(name)).unwrap();
        }
        fs::write(dir.output("half", Stream::Stdout), "text").unwrap();
        for task in ["new", "half", "orphan"] {
            tenants::write(&dir, task, "/web").unwrap();
        }

        let found = recover(&dir).unwrap();
        let mut found =
            Vec::from_iter(found.iter().map(|it| (it.task.as_str(), it.tenant.as_deref())));
        found.sort_unstable();
        assert_eq!(found, [("new", Some("/web")), ("old", None)]);
        assert_eq!(fs::read_dir(dir.tenants()).unwrap().count(), 1);
        assert!(!dir.sandbox("half+").exists() && !dir.output("half", Stream::Stdout).exists());
    }

    #[test]
    fn a_sandbox_goes_with_its_read_only_parts_and_without_what_it_links_to() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        let cache = dir.sandbox("t").join("cache");
        let kept = root.path().join("kept");
        for path in [&cache, &kept] {
            fs::create_dir_all(path.join("inner")).unwrap();
        }
        std::os::unix::fs::symlink(&kept, cache.join("link")).unwrap();
        fs::set_permissions(&cache, Permissions::from_mode(0o500)).unwrap();
        fs::write(dir.output("t", Stream::Stderr), "text").unwrap();
        make_temp_link(&link_path(&dir, "t"), &dir.sandbox("t")).unwrap();
        assert_eq!(list(&dir).unwrap().len(), 1);

        remove(&dir, "t").unwrap();
        assert_eq!(fs::read_dir(dir.sandboxes()).unwrap().count(), 0);
        assert!(!link_path(&dir, "t").is_symlink());
        assert!(kept.join("inner").exists() && !dir.output("t", Stream::Stderr).exists());
    }
}
