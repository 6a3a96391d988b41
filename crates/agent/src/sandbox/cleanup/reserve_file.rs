//! Lets an agent start on a disk that tasks have filled.
//!
//! To free space for the store, it removes a reserve file kept for this purpose, then old output,
//! and then sandboxes that the supervisor has marked as ended. Any other sandbox may be in use.

use std::fs::{self, File};
use std::path::PathBuf;

use nix::fcntl::{FallocateFlags, fallocate};
use tracing::warn;

use super::{output, retention};
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::sandboxes;
use crate::sandbox::space::{MIN_OUTPUT, Space};

fn path(dir: &DataDir) -> PathBuf {
    dir.supervisor().join("ballast")
}

/// Does nothing unless the disk is almost full.
pub(crate) fn free_space_for_state(dir: &DataDir) {
    let has_space = || !Space::of(dir.root()).is_exhausted();
    // Without a supervisor directory, this is not an agent's data directory, so remove nothing.
    if has_space() || !dir.supervisor().is_dir() {
        return;
    }
    warn!("the disk of {} is full; making room for the agent's state", dir.root().display());
    let _ = fs::remove_file(path(dir));
    output::trim_largest(dir, MIN_OUTPUT, has_space);
    let mut ended: Vec<_> = (sandboxes::marked_as_ended(dir).into_iter())
        .map(|task| (retention::sandbox_size(dir, task.as_str()), task))
        .collect();
    ended.sort_unstable();
    while let Some((_, task)) = ended.pop().filter(|(bytes, _)| *bytes > MIN_OUTPUT && !has_space())
    {
        retention::empty_sandbox(dir, task.as_str());
    }
    output::clear_largest(dir, MIN_OUTPUT, has_space);
}

pub(crate) fn has_space(space: Space) -> bool {
    space.free / 4 >= space.for_state()
}

/// Creates the reserve file if it is missing and there is space to spare.
pub(crate) fn keep(dir: &DataDir, space: Space) {
    if has_space(space)
        && let Ok(file) = File::create_new(path(dir))
    {
        // If the file system has no `fallocate`, the file stays empty, and this is not tried again.
        let _ = fallocate(file, FallocateFlags::empty(), 0, space.for_state() as i64);
    }
}
