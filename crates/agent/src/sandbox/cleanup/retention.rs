//! Removes the files of ended tasks when they are old, or when the disk needs their space.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use allot_model::TaskId;
use tracing::warn;

use super::disk::{Disk, is_critical};
use super::{output, reserve_file};
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::sandboxes;
use crate::sandbox::space::MIN_OUTPUT;
use crate::sandbox::tree::{remove_tree, size_of_tree};

/// Unless the disk is full, files are kept at least this long, so that results can be fetched.
const MIN_KEPT: Duration = Duration::from_secs(60);
const REMOVALS_PER_ROUND: usize = 1000;

#[derive(Default)]
pub(crate) struct Retention {
    /// Cached while the disk is short of space, because an ended task's sandbox does not change.
    sandbox_sizes: HashMap<TaskId, u64>,
}

struct Ended {
    task: TaskId,
    age: Duration,
    sandbox: u64,
    output: u64,
}

impl Ended {
    fn bytes(&self) -> u64 {
        self.sandbox.saturating_add(self.output)
    }
}

impl Retention {
    /// `ended` is sorted oldest first. Returns the tasks whose files were removed.
    pub fn collect(&mut self, disk: &Disk, ended: Vec<TaskId>) -> Vec<TaskId> {
        // A task that never started has no files. The table forgets it when it has too many.
        let mut with_age =
            ended.into_iter().filter_map(|it| Some((age_of(&disk.dir, &it)?, it))).peekable();
        let mut removed = Vec::new();
        while removed.len() < REMOVALS_PER_ROUND
            && let Some((_, task)) = with_age.next_if(|(age, _)| *age >= disk.keep_for)
        {
            remove(&disk.dir, &task);
            removed.push(task);
        }
        let known = std::mem::take(&mut self.sandbox_sizes);
        if disk.shortage().is_some() {
            let measure = |(age, task): (Duration, TaskId)| {
                let sandbox = known.get(&task).copied();
                let sandbox = sandbox.unwrap_or_else(|| sandbox_size(&disk.dir, task.as_str()));
                Ended { output: output::kept_bytes(&disk.dir, task.as_str()), task, age, sandbox }
            };
            let mut ended: Vec<_> = with_age.map(measure).collect();
            empty_largest(disk, &mut ended);
            self.sandbox_sizes = ended.iter().map(|it| (it.task.clone(), it.sandbox)).collect();
            removed.extend(free_space(disk, ended));
        }
        removed
    }
}

/// Empties large sandboxes however recent they are, because a full disk fails every task.
fn empty_largest(disk: &Disk, ended: &mut [Ended]) {
    let space = disk.space();
    if !space.is_exhausted() {
        return;
    }
    ended.sort_unstable_by_key(|it| Reverse(it.sandbox));
    for it in ended.iter_mut().take_while(|it| it.sandbox >= space.for_state()) {
        empty_sandbox(&disk.dir, it.task.as_str());
        it.sandbox = 0;
        if reserve_file::has_space(disk.space()) {
            return;
        }
    }
}

/// Removes tasks in order of size times age, so that small results outlast large ones.
fn free_space(disk: &Disk, ended: Vec<Ended>) -> Vec<TaskId> {
    let (recent, mut older): (Vec<_>, Vec<_>) = ended.into_iter().partition(|it| it.age < MIN_KEPT);
    // These become removable within a minute, so do not remove older tasks in their place.
    let coming = recent.iter().map(Ended::bytes).fold(0, u64::saturating_add);
    older.sort_unstable_by_key(|it| Reverse(u128::from(it.bytes()) * it.age.as_millis()));
    let mut removed = Vec::new();
    for it in older {
        let space = disk.space();
        let is_enough = !space.is_exhausted() && space.free.saturating_add(coming) >= disk.reserve;
        if is_enough || removed.len() == REMOVALS_PER_ROUND {
            break;
        }
        if it.bytes() > MIN_OUTPUT || is_critical(space, disk.reserve) {
            remove(&disk.dir, &it.task);
            removed.push(it.task);
        }
    }
    removed
}

fn age_of(dir: &DataDir, task: &TaskId) -> Option<Duration> {
    let ended = fs::symlink_metadata(dir.sandbox(task.as_str())).ok()?.modified().ok()?;
    Some(ended.elapsed().unwrap_or_default())
}

/// A sandbox that is too deep to measure counts as larger than any other.
pub(crate) fn sandbox_size(dir: &DataDir, task: &str) -> u64 {
    size_of_tree(&dir.sandbox(task)).unwrap_or(u64::MAX)
}

/// Keeps the task's output, and the empty directory by which a restarted agent finds the task.
pub(crate) fn empty_sandbox(dir: &DataDir, task: &str) {
    warn!("the disk is full; emptying the sandbox of task {task}, which has ended");
    let sandbox = dir.sandbox(task);
    if let Err(error) = remove_tree(&sandbox).and_then(|()| fs::create_dir(&sandbox)) {
        warn!("cannot empty the sandbox of task {task}: {error}");
    }
}

fn remove(dir: &DataDir, task: &TaskId) {
    if let Err(error) = sandboxes::remove(dir, task.as_str()) {
        warn!("cannot remove the files of task {task}: {error}");
    }
}
