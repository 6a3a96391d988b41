//! Removes the files of ended tasks when they are old or too many, or the disk needs their space.
//!
//! Except for age, it takes from the tenant that has most. It reads a sandbox only when the disk is
//! low, and then once, so a round that removes nothing costs no system call for each sandbox.

use std::cmp::Reverse;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{TaskId, Time};
use tracing::warn;

use super::disk::{Disk, is_critical, safe_tail};
use super::kept::{IfSpared, Kept, Sandbox, Size, Tenant};
use super::{output, reserve_file};
use crate::host::clock;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::removals::{self, Why};
use crate::sandbox::space::{self, MIN_OUTPUT};
use crate::sandbox::tree::{remove_tree, size_of_tree};
use crate::sandbox::{sandboxes, tenants};

/// The most ended tasks whose files are kept. Each takes about 250 bytes of memory.
pub(crate) const MAX_KEPT: usize = 100_000;
/// Unless the disk is full, files are kept at least this long, so that results can be fetched.
const MIN_KEPT: Duration = Duration::from_secs(60);
/// Older files are kept only while a quarter of the disk is free.
const KEPT_ON_LOW_DISK: Duration = Duration::from_secs(7 * 24 * 3600);
const REMOVALS_PER_ROUND: usize = 1000;
/// Besides the sandboxes that are new since the last round.
const MEASUREMENTS_PER_ROUND: usize = 1000;

#[derive(Default)]
pub(crate) struct Retention {
    kept: Kept,
    /// How many sandboxes are new since the last round.
    added: usize,
}

impl Retention {
    pub fn keep(&mut self, task: TaskId, tenant: Option<Arc<str>>, ended: Time) {
        self.kept.insert(task, tenant, ended);
        self.added += 1;
    }

    /// Removes all sandboxes beyond `max`, however many: new ones must not outrun their removal.
    pub fn limit_count(&mut self, dir: &DataDir, max: usize) -> Vec<TaskId> {
        let excess = self.kept.count().saturating_sub(max);
        let mut remover = Remover { dir, max: excess, removed: Vec::new() };
        if excess > 0 {
            let remove = |tenant: &Tenant, it: &Sandbox| remover.remove(tenant, it, Why::TooMany);
            self.kept.take_from_largest(|_| 1, |_| true, IfSpared::Stop, remove);
        }
        remover.removed
    }

    /// Removes files for their age, and for space. Returns the tasks whose files were removed.
    pub fn collect(&mut self, disk: &Disk, now: Time) -> Vec<TaskId> {
        let mut remover = Remover { dir: &disk.dir, max: REMOVALS_PER_ROUND, removed: Vec::new() };
        // Half, so that a backlog of old files does not hold up the removals for space.
        let is_old = |it: &Sandbox| now.since(it.ended) >= disk.keep_for;
        for (tenant, it) in self.kept.take_old(REMOVALS_PER_ROUND / 2, is_old) {
            remover.remove(&tenant, &it, Why::OlderThan(disk.keep_for));
        }
        let added = std::mem::take(&mut self.added);
        let is_short = disk.shortage().is_some();
        let max_measured = if is_short { usize::MAX } else { MEASUREMENTS_PER_ROUND + added };
        if (is_short || disk.space().is_low()) && self.measure(&disk.dir, max_measured) {
            self.empty_largest(disk);
            self.free_a_quarter(disk, now, &mut remover);
        }
        if is_short {
            self.free_the_reserve(disk, now, &mut remover);
        }
        self.free_inodes(&disk.dir, now, &mut remover);
        remover.removed
    }

    /// Measures up to `max` sandboxes. Returns whether all sizes are now known.
    fn measure(&mut self, dir: &DataDir, max: usize) -> bool {
        let mut unmeasured = self.kept.iter_mut().filter(|it| it.size.is_none());
        for it in unmeasured.by_ref().take(max) {
            let task = it.task.as_str();
            let output = output::kept_bytes(dir, task);
            it.size = Some(Size { sandbox: sandbox_size(dir, task), output });
        }
        unmeasured.next().is_none()
    }

    /// Empties large sandboxes however recent they are, because a full disk fails every task.
    fn empty_largest(&mut self, disk: &Disk) {
        let space = disk.space();
        if !space.is_exhausted() {
            return;
        }
        let sizes = self.kept.iter_mut().filter_map(|it| Some((&it.task, it.size.as_mut()?)));
        let mut large: Vec<_> = sizes.filter(|(_, it)| it.sandbox >= space.for_state()).collect();
        large.sort_unstable_by_key(|(_, it)| Reverse(it.sandbox));
        for (task, size) in large {
            empty_sandbox(&disk.dir, task.as_str());
            size.sandbox = 0;
            if reserve_file::has_space(disk.space()) {
                return;
            }
        }
    }

    fn free_a_quarter(&mut self, disk: &Disk, now: Time, remover: &mut Remover) {
        let is_old = |it: &Sandbox| now.since(it.ended) >= KEPT_ON_LOW_DISK;
        self.kept.take_from_largest(Sandbox::bytes, is_old, IfSpared::NextTenant, |tenant, it| {
            disk.space().is_low() && remover.remove(tenant, it, Why::OldOnLowDisk(KEPT_ON_LOW_DISK))
        });
    }

    /// Large sandboxes go first. Small ones go only once half of the reserve is used.
    fn free_the_reserve(&mut self, disk: &Disk, now: Time, remover: &mut Remover) {
        let is_recent = |it: &Sandbox| now.since(it.ended) < MIN_KEPT;
        // Recent files become removable within a minute, so do not remove others in their place.
        let mut coming = 0_u64;
        for it in self.kept.iter_mut() {
            // Long output may have been trimmed since it was measured.
            if let Some(size) = it.size.as_mut().filter(|it| it.output > safe_tail(u64::MAX)) {
                size.output = output::kept_bytes(&disk.dir, it.task.as_str());
            }
            if is_recent(it) {
                coming = coming.saturating_add(it.bytes());
            }
        }
        let mut remove = |tenant: &Tenant, it: &Sandbox| {
            let space = disk.space();
            let is_needed =
                space.is_exhausted() || space.free.saturating_add(coming) < disk.reserve;
            is_needed && remover.remove(tenant, it, Why::DiskNearlyFull)
        };
        let is_large = |it: &Sandbox| !is_recent(it) && it.bytes() > MIN_OUTPUT;
        self.kept.take_from_largest(Sandbox::bytes, is_large, IfSpared::Stop, &mut remove);
        self.kept.take_from_largest(
            Sandbox::bytes,
            |it| !is_recent(it),
            IfSpared::NextTenant,
            |tenant, it| is_critical(disk.space(), disk.reserve) && remove(tenant, it),
        );
    }

    fn free_inodes(&mut self, dir: &DataDir, now: Time, remover: &mut Remover) {
        let is_short = || space::has_few_inodes(dir.root());
        if is_short() {
            let may_go = |it: &Sandbox| now.since(it.ended) >= MIN_KEPT;
            let remove = |tenant: &Tenant, it: &Sandbox| {
                is_short() && remover.remove(tenant, it, Why::FewInodes)
            };
            self.kept.take_from_largest(|_| 1, may_go, IfSpared::Stop, remove);
        }
    }
}

/// Removes the files of up to `max` tasks, and logs why.
struct Remover<'a> {
    dir: &'a DataDir,
    max: usize,
    removed: Vec<TaskId>,
}

impl Remover<'_> {
    /// Returns false, and does nothing, once `max` is reached.
    fn remove(&mut self, tenant: &Tenant, sandbox: &Sandbox, why: Why) -> bool {
        if self.removed.len() == self.max {
            return false;
        }
        let task = sandbox.task.as_str();
        let record = || removals::record(self.dir, task, tenant.as_deref(), clock::now(), why);
        // The log comes first, so that a reader who misses the files finds the reason. A task that
        // never started has no files, and gets no entry.
        let is_unlogged = self.dir.sandbox(task).exists() && record().is_err();
        if let Err(error) = sandboxes::remove(self.dir, task) {
            warn!("cannot remove the files of task {task}: {error}");
        }
        if is_unlogged {
            // The disk was full, and may have room now.
            let _ = record();
        }
        self.removed.push(sandbox.task.clone());
        true
    }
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
    let tenant = tenants::read(dir, task);
    let _ = removals::record(dir, task, tenant.as_deref(), clock::now(), Why::DiskFull);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_go_for_their_number_and_their_age_and_the_log_says_which() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        let at = |secs| Time::default() + Duration::from_secs(secs);
        let mut retention = Retention::default();
        let tasks = [("a1", 0), ("b1", 1), ("b2", 10), ("b3", 11)];
        for (task, ended) in tasks {
            fs::create_dir(dir.sandbox(task)).unwrap();
            retention.keep(task.parse().unwrap(), Some(task[..1].into()), at(ended));
        }
        let left = || tasks.map(|(task, _)| dir.sandbox(task).exists());

        retention.limit_count(&dir, 3);
        assert_eq!(left(), [true, false, true, true]);
        assert!(removals::explain(&dir, "b1", "b").unwrap().contains("too many"));

        let keep_for = Duration::from_secs(20);
        let disk = Disk { dir: dir.clone(), keep_for, reserve: 0, has_reserve_file: false };
        retention.collect(&disk, at(25));
        assert_eq!(left(), [false, false, true, true]);
        assert!(removals::explain(&dir, "a1", "a").unwrap().ends_with("older than 20s"));
    }
}
