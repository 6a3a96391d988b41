//! Frees disk space by dropping the oldest output of the tasks that have written most.

use std::fs;
use std::path::PathBuf;

use crate::sandbox::data_dir::{DataDir, Stream};
use crate::sandbox::segments;

/// What a task's two streams take on the disk.
pub(super) fn kept_bytes(dir: &DataDir, task: &str) -> u64 {
    Stream::BOTH.into_iter().map(|stream| segments::kept_bytes(&dir.output(task, stream))).sum()
}

/// Cuts both streams to about their last `keep` bytes.
pub(super) fn trim_task(dir: &DataDir, task: &str, keep: u64) {
    for first in Stream::BOTH.map(|stream| dir.output(task, stream)) {
        segments::drop_before(&first, segments::size(&first).saturating_sub(keep));
    }
}

/// Halves the largest streams until there is enough space, but leaves each its last `keep` bytes.
pub(super) fn trim_largest(dir: &DataDir, keep: u64, has_space: impl Fn() -> bool) {
    // A stream with one segment has nothing older to drop.
    let streams = largest_first(dir, |name| name.strip_suffix('+'));
    let mut max = streams.first().map_or(0, |(bytes, _)| *bytes);
    while max > keep {
        max = keep.max(max / 2);
        for (_, first) in streams.iter().take_while(|(bytes, _)| *bytes > max) {
            if has_space() {
                return;
            }
            segments::drop_before(first, segments::size(first).saturating_sub(max));
        }
    }
}

/// Drops whole streams of more than `spared` bytes, the largest first, until there is enough space.
pub(super) fn clear_largest(dir: &DataDir, spared: u64, has_space: impl Fn() -> bool) {
    let streams = largest_first(dir, |name| Some(name.trim_end_matches('+')));
    for (_, first) in streams.iter().take_while(|(bytes, _)| *bytes > spared && !has_space()) {
        segments::clear(first);
    }
}

/// `task_of` maps a name in an output directory to its task, or to `None` to skip it.
fn largest_first(dir: &DataDir, task_of: fn(&str) -> Option<&str>) -> Vec<(u64, PathBuf)> {
    let mut streams = Vec::new();
    for stream in Stream::BOTH {
        for entry in fs::read_dir(dir.outputs(stream)).into_iter().flatten().flatten() {
            if let Some(task) = entry.file_name().to_str().and_then(task_of) {
                let first = dir.output(task, stream);
                streams.push((segments::kept_bytes(&first), first));
            }
        }
    }
    streams.sort_unstable_by(|left, right| right.cmp(left));
    streams.dedup();
    streams
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stream of segments with 100 bytes each.
    fn write(dir: &DataDir, task: &str, count: u64) {
        let first = dir.output(task, Stream::Stdout);
        fs::create_dir(segments::later(&first)).unwrap();
        for index in 0..count {
            fs::write(segments::path(&first, index * 100), [0; 100]).unwrap();
        }
    }

    #[test]
    fn room_is_taken_from_those_who_wrote_most_and_only_as_needed() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::prepare(root.path(), false).unwrap();
        let tasks = [("loud", 16), ("chatty", 6), ("quiet", 1)];
        tasks.into_iter().for_each(|(task, count)| write(&dir, task, count));
        let kept = || tasks.map(|(task, _)| kept_bytes(&dir, task));

        trim_largest(&dir, 200, || kept().iter().sum::<u64>() <= 1500);
        assert_eq!(kept(), [800, 600, 100]);
        trim_largest(&dir, 200, || false);
        assert_eq!(kept(), [200, 200, 100]);
        clear_largest(&dir, 100, || false);
        assert_eq!(kept(), [0, 0, 100]);
        let rest = segments::read(&dir.output("loud", Stream::Stdout), 0, 100).unwrap();
        assert_eq!((rest.offset, rest.data.len(), rest.is_last), (1600, 0, true));
    }
}
