//! Measures the disk use of live tasks, trims their output, and decides which to kill for disk.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use allot_model::TaskId;
use allot_model::units::format_size_rounded;

use super::output;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::space::{MIN_OUTPUT, Space, unread_limit};
use crate::sandbox::tree::{MAX_DEPTH, size_of_tree};

/// A task is killed for a full disk only if growing sandboxes would fill it within this time.
const HORIZON: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Disk {
    pub dir: DataDir,
    pub keep_for: Duration,
    pub reserve: u64,
    /// Whether to keep a reserve file, so that the agent can restart on a full disk.
    pub has_reserve_file: bool,
}

/// The bytes on disk of one live task.
#[derive(Clone, Copy, Default)]
pub(crate) struct TaskDiskUsage {
    pub sandbox: u64,
    pub output: u64,
}

/// One round's measurements.
#[derive(Clone)]
pub(crate) struct DiskUsage {
    pub tasks: HashMap<TaskId, TaskDiskUsage>,
    pub space: Space,
    at: Instant,
}

/// A sandbox that has grown since the last round, and whose task has no disk limit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GrowingSandbox {
    growth: u64,
    size: u64,
    task: TaskId,
}

impl Disk {
    pub(crate) fn space(&self) -> Space {
        Space::of(self.dir.root())
    }

    /// The free space, if it is below `--disk-reserve`.
    pub(crate) fn shortage(&self) -> Option<u64> {
        Some(self.space().free).filter(|&free| free < self.reserve)
    }

    pub(crate) fn empty_usage(&self) -> DiskUsage {
        DiskUsage { tasks: HashMap::new(), space: self.space(), at: Instant::now() }
    }

    /// Whether free space falls so fast that the usual pause between rounds is too long.
    pub(crate) fn is_filling(
        &self,
        before: &DiskUsage,
        after: &DiskUsage,
        pause: Duration,
    ) -> bool {
        let taken = before.space.free.saturating_sub(after.space.free);
        let next = scaled(taken, after.at - before.at, pause * 2);
        let free = after.space.free.saturating_sub(next);
        next > 0 && is_critical(Space { free, ..after.space }, self.reserve)
    }

    /// Call this before removing sandboxes, so that one task's output cannot cost another its
    /// results.
    pub(crate) fn trim_output(&self) {
        if self.shortage().is_some() {
            output::trim_largest(&self.dir, safe_tail(u64::MAX), || self.shortage().is_none());
        }
    }

    /// Measures the `live` tasks, each given with its disk limit or zero. Also returns those to
    /// kill.
    pub(crate) fn usage(
        &self,
        live: Vec<(TaskId, u64)>,
        before: &DiskUsage,
        is_filling: bool,
    ) -> (DiskUsage, Vec<(TaskId, String)>) {
        let mut usage = self.empty_usage();
        let measures_all = is_filling || usage.space.free < self.reserve;
        let mut to_end = Vec::new();
        let mut growing_sandboxes = Vec::new();
        for (task, limit) in live.into_iter().filter(|it| it.1 > 0 || measures_all) {
            let trees = [self.dir.sandbox(task.as_str()), self.dir.scratch(task.as_str())];
            let Some((sandbox, scratch)) = size_of_tree(&trees[0]).zip(size_of_tree(&trees[1]))
            else {
                let why = format!(
                    "its sandbox is over {MAX_DEPTH} directories deep, too deep to measure"
                );
                // The part that cannot be measured may be what is filling the disk.
                let is_dangerous = limit > 0 || is_critical(usage.space, self.reserve);
                to_end.extend(is_dangerous.then_some((task, why)));
                continue;
            };
            let size = sandbox + scratch;
            let output = output::kept_bytes(&self.dir, task.as_str());
            let growth = before.tasks.get(&task).map_or(0, |it| size.saturating_sub(it.sandbox));
            if limit > 0 && size > limit {
                let size = format_size_rounded(size);
                let limit = format_size_rounded(limit);
                let holds = if scratch > sandbox {
                    "sandbox, /tmp and /var/tmp hold"
                } else {
                    "sandbox holds"
                };
                let why = format!("its {holds} {size}, and its disk limit is {limit}");
                to_end.push((task.clone(), why));
            } else if limit > 0 && size + output > limit {
                let keep = ((limit - size) / 2).max(safe_tail(limit / 2));
                output::trim_task(&self.dir, task.as_str(), keep);
            } else if limit == 0 && growth > 0 {
                growing_sandboxes.push(GrowingSandbox { growth, size, task: task.clone() });
            }
            usage.tasks.insert(task, TaskDiskUsage { sandbox: size, output });
        }
        let culprit = culprit(growing_sandboxes, usage.at - before.at, usage.space, self.reserve);
        to_end.extend(culprit.map(|GrowingSandbox { size, task, .. }| {
            let size = format_size_rounded(size);
            let free = format_size_rounded(usage.space.free);
            let why = format!(
                "it asks for no disk, and its sandbox grew to {size} while the agent had only \
                 {free} free"
            );
            (task, why)
        }));
        (usage, to_end)
    }
}

/// The last bytes of a stream that are never trimmed: twice what an attached reader may lag.
pub(super) fn safe_tail(output_limit: u64) -> u64 {
    2 * unread_limit(output_limit).max(MIN_OUTPUT)
}

/// Whether less than half the reserve is free, or less than half of a disk smaller than the
/// reserve.
pub(crate) fn is_critical(space: Space, reserve: u64) -> bool {
    space.free < reserve.min(space.total) / 2
}

/// Extrapolates `bytes` per `took` to the time `span`.
fn scaled(bytes: u64, took: Duration, span: Duration) -> u64 {
    let bytes = u128::from(bytes) * span.as_millis() / took.as_millis().max(1);
    bytes.try_into().unwrap_or(u64::MAX)
}

/// The fastest-growing sandbox, if growing sandboxes are what is filling the disk. Killing a task
/// helps nobody if output, or something outside Allot, has taken the space.
fn culprit(
    growing_sandboxes: Vec<GrowingSandbox>,
    took: Duration,
    space: Space,
    reserve: u64,
) -> Option<GrowingSandbox> {
    let growth = growing_sandboxes.iter().map(|it| it.growth).sum();
    let size: u64 = growing_sandboxes.iter().map(|it| it.size).sum();
    let is_to_blame = is_critical(space, reserve)
        && scaled(growth, took, HORIZON) >= space.free.max(space.for_state())
        && size >= space.for_state().max(space.free / 2);
    growing_sandboxes.into_iter().max().filter(|_| is_to_blame)
}

#[cfg(test)]
mod tests {
    use allot_model::units::MIB;

    use super::*;

    /// Each sandbox as its growth in two seconds and its size. Gives the index of the culprit.
    fn blamed(free: u64, sandboxes: &[(u64, u64)]) -> Option<usize> {
        let growing = |(index, &(growth, size)): (usize, _)| GrowingSandbox {
            growth,
            size,
            task: index.to_string().parse().unwrap(),
        };
        let growing_sandboxes = sandboxes.iter().enumerate().map(growing).collect();
        let space = Space { free, total: 100 << 30 };
        let found = culprit(growing_sandboxes, Duration::from_secs(2), space, 1024 * MIB);
        found.map(|it| it.task.as_str().parse().unwrap())
    }

    #[test]
    fn only_a_sandbox_that_fills_the_disk_ends_its_task() {
        let innocent = (4096, 24 << 10);
        let slow = (4096, 9000 * MIB);
        let filler = (99 * MIB, 900 * MIB);
        assert_eq!(blamed(400 * MIB, &[innocent, slow, filler]), Some(2));
        assert_eq!(blamed(600 * MIB, &[filler]), None);
        assert_eq!(blamed(400 * MIB, &[innocent, slow]), None);
        assert_eq!(blamed(0, &[innocent, slow]), None);
        assert_eq!(blamed(400 * MIB, &[(MIB, 20 * MIB); 100]), Some(99));
    }
}
