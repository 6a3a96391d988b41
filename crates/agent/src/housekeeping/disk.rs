//! Keeps the data directory within bounds: measures sandboxes, and removes those of ended tasks.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use allot_model::TaskId;
use allot_model::units::format_size_rounded;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use tracing::warn;

use crate::data_dir::DataDir;
use crate::sandboxes;
use crate::tree::{DEEPEST, size_of_tree};

/// However short of space, the agent leaves this long to fetch a task's output and results.
const LEAST_KEPT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Disk {
    pub dir: DataDir,
    pub keep_for: Duration,
    pub reserve: u64,
}

impl Disk {
    /// The free space, if it is under the reserve.
    pub(super) fn shortage(&self) -> Option<u64> {
        let disk = nix::sys::statvfs::statvfs(self.dir.root()).ok()?;
        let free = u128::from(disk.blocks_available()) * u128::from(disk.fragment_size());
        (free < self.reserve.into()).then_some(free as u64)
    }

    /// A sandbox's age counts from the end of its task, across restarts too.
    pub(super) fn stamp(&self, task: &TaskId) {
        let (path, now) = (self.dir.sandbox(task.as_str()), &TimeSpec::UTIME_NOW);
        let _ = utimensat(AT_FDCWD, &path, now, now, UtimensatFlags::NoFollowSymlink);
    }

    /// Removes from the front of `oldest` what is too old or takes needed room, and returns that.
    pub(super) fn collect(&self, oldest: Vec<TaskId>) -> Vec<TaskId> {
        let mut removed = Vec::new();
        for task in oldest {
            let sandbox = fs::symlink_metadata(self.dir.sandbox(task.as_str()));
            // One that never started has no files, and goes by count alone.
            let Ok(ended) = sandbox.and_then(|sandbox| sandbox.modified()) else { continue };
            let age = ended.elapsed().unwrap_or_default();
            if age < self.keep_for && (age < LEAST_KEPT || self.shortage().is_none()) {
                break;
            }
            if let Err(error) = sandboxes::remove(&self.dir, task.as_str()) {
                warn!("cannot remove the files of task {task}: {error}");
            }
            removed.push(task);
        }
        removed
    }

    /// Measures the sandboxes of live tasks into `sizes`, and returns the tasks to end, with why.
    pub(super) fn police(
        &self,
        live: Vec<(TaskId, u64)>,
        sizes: &mut HashMap<TaskId, u64>,
    ) -> Vec<(TaskId, String)> {
        let (before, shortage) = (std::mem::take(sizes), self.shortage());
        let (mut verdicts, mut fastest) = (Vec::new(), None);
        for (task, limit) in live.into_iter().filter(|it| it.1 > 0 || shortage.is_some()) {
            let Some(size) = size_of_tree(&self.dir.sandbox(task.as_str())) else {
                let why =
                    format!("its sandbox is over {DEEPEST} directories deep, too deep to measure");
                verdicts.push((task, why));
                continue;
            };
            let growth = before.get(&task).map_or(0, |before| size.saturating_sub(*before));
            if limit > 0 && size > limit {
                let (size, limit) = (format_size_rounded(size), format_size_rounded(limit));
                let why = format!("its sandbox holds {size}, and its disk is {limit}");
                verdicts.push((task.clone(), why));
            } else if limit == 0 && growth > 0 {
                fastest = fastest.max(Some((growth, size, task.clone())));
            }
            sizes.insert(task, size);
        }
        if let Some(((_, size, task), free)) = fastest.zip(shortage)
            && free < self.reserve / 2
        {
            let (size, free) = (format_size_rounded(size), format_size_rounded(free));
            let why = format!(
                "it asks for no disk, and its sandbox grew to {size} while the agent had only \
                 {free} free"
            );
            verdicts.push((task, why));
        }
        verdicts
    }
}
