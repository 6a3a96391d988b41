//! Lets an agent start on a disk that tasks have filled.
//!
//! Only the agent's state tells which tasks have ended, so no sandbox can be removed before that
//! is open. The room for it comes from output, and from a file that is kept for this purpose.

use std::fs::{self, File};
use std::path::PathBuf;

use nix::fcntl::{FallocateFlags, fallocate};
use tracing::warn;

use super::output;
use crate::data_dir::DataDir;
use crate::space::{LEAST_OUTPUT, Space};

fn path(dir: &DataDir) -> PathBuf {
    dir.supervisor().join("ballast")
}

/// Does nothing unless the disk is all but full.
pub(crate) fn make_room_for_state(dir: &DataDir) {
    let has_room = || !Space::of(dir.root()).is_exhausted();
    // Without this directory it is no agent's, and nothing in it is ours to remove.
    if has_room() || !dir.supervisor().is_dir() {
        return;
    }
    warn!("the disk of {} is full; making room for the agent's state", dir.root().display());
    let _ = fs::remove_file(path(dir));
    output::trim_largest(dir, LEAST_OUTPUT, has_room);
    output::clear_largest(dir, LEAST_OUTPUT, has_room);
}

/// Makes the file if it is missing and there is room to spare.
pub(super) fn keep(dir: &DataDir, space: Space) {
    let bytes = space.for_state();
    if space.free / 4 >= bytes
        && let Ok(file) = File::create_new(path(dir))
    {
        // Where the file system cannot do this, the file stays empty and is not tried again.
        let _ = fallocate(file, FallocateFlags::empty(), 0, bytes as i64);
    }
}
