//! Sandboxes: the path of `TMPDIR`, listing sandboxes at start-up, and removing a task's files.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use allot_model::TaskId;
use ring::digest::{SHA256, digest};
use tracing::warn;

use crate::Error;
use crate::sandbox::data_dir::{DataDir, Stream, TEMP_LINKS};
use crate::sandbox::segments;
use crate::sandbox::tree::{remove_tree, unless_absent};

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

/// The tasks that have a sandbox, oldest first.
pub(crate) fn list(dir: &DataDir) -> Result<Vec<TaskId>, Error> {
    let path = dir.sandboxes();
    let entries = fs::read_dir(&path).map_err(Error::io("list", &path))?.flatten();
    let with_age = |entry: fs::DirEntry| {
        Some((entry.metadata().ok()?.modified().ok()?, entry.file_name().to_str()?.parse().ok()?))
    };
    let mut found: Vec<(_, TaskId)> = entries.filter_map(with_age).collect();
    found.sort_unstable();
    Ok(found.into_iter().map(|(_, id)| id).collect())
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
    list(dir).unwrap_or_default().into_iter().filter(is_marked).collect()
}

/// Starts a thread that removes the files of the tasks sent to it, until the sender is dropped.
pub(crate) fn start_remover(dir: DataDir) -> Result<mpsc::Sender<TaskId>, Error> {
    let (sender, tasks) = mpsc::channel::<TaskId>();
    let path = dir.sandboxes();
    let failed = Error::io("start the thread that cleans", &path);
    let work = move || {
        for task in tasks {
            if let Err(error) = remove(&dir, task.as_str()) {
                warn!("cannot remove the files of task {task}: {error}");
            }
        }
    };
    std::thread::Builder::new().name("sandboxes".into()).spawn(work).map_err(failed)?;
    Ok(sender)
}

/// Renames the directory first, because the supervisor may be renaming it for another task.
pub(crate) fn remove_scratch(dir: &DataDir, task: &str) -> io::Result<()> {
    let taken = dir.scratch(&format!("{task}+"));
    unless_absent(remove_tree(&taken))?;
    unless_absent(fs::rename(dir.scratch(task), &taken).and_then(|()| remove_tree(&taken)))
        .map(drop)
}

pub(crate) fn remove(dir: &DataDir, task: &str) -> io::Result<()> {
    // A scratch directory remains only if the supervisor kept it as a spare, or died.
    remove_scratch(dir, task)?;
    for stream in Stream::BOTH {
        unless_absent(fs::remove_file(dir.output(task, stream)))?;
        unless_absent(fs::remove_dir_all(segments::later(&dir.output(task, stream))))?;
    }
    unless_absent(fs::remove_file(link_path(dir, task)))?;
    // The sandbox goes last, because a restarted agent finds the task's other files by it.
    unless_absent(remove_tree(&dir.sandbox(task))).map(drop)
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;

    use super::*;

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
        assert_eq!(list(&dir).unwrap(), ["t".parse().unwrap()]);

        remove(&dir, "t").unwrap();
        assert_eq!(list(&dir).unwrap(), []);
        assert!(!link_path(&dir, "t").is_symlink());
        assert!(kept.join("inner").exists() && !dir.output("t", Stream::Stderr).exists());
    }
}
