//! Free space on the data directory's file system, and how much of it tasks' output may take.

use std::fs::File;
use std::path::Path;

use allot_model::units::MIB;
use nix::sys::statvfs::{Statvfs, fstatvfs, statvfs};

/// The smallest limit on a stream. A smaller one would need a new file for each read of the pipe.
pub(crate) const MIN_OUTPUT: u64 = 64 * 1024;
/// How far a task with backpressure may write ahead of its reader, if its output limit allows.
const MAX_UNREAD: u64 = 4 * MIB;
/// Enough for the agent's store to open, and to record many tasks.
const STATE_BYTES: u64 = 8 * MIB;
/// Below the reserve, one stream may keep at most a sixteenth of the free space. Some space then
/// stays free, however many tasks write.
const PARTS: u64 = 16;
/// Caches stop this far above the reserve, since each writer checks the disk only now and then.
const CACHE_MARGIN: u64 = 256 * MIB;
const ENOUGH_INODES: libc::fsfilcnt_t = 100_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Space {
    pub free: u64,
    pub total: u64,
}

impl Space {
    pub fn of(path: &Path) -> Self {
        Self::read(statvfs(path))
    }

    pub fn of_file(file: &File) -> Self {
        Self::read(fstatvfs(file))
    }

    /// A file system that reports no size counts as having unlimited space.
    fn read(disk: nix::Result<Statvfs>) -> Self {
        let disk = disk.ok().filter(|disk| disk.blocks() > 0);
        let Some(disk) = disk else { return Self { free: u64::MAX, total: u64::MAX } };
        let bytes = |blocks| {
            u64::try_from(u128::from(blocks) * u128::from(disk.fragment_size())).unwrap_or(u64::MAX)
        };
        Self { free: bytes(disk.blocks_available()), total: bytes(disk.blocks()) }
    }

    /// The free space that is reserved for the agent's store. Output may not use it.
    pub fn for_state(self) -> u64 {
        STATE_BYTES.min(self.total / PARTS)
    }

    /// The free space that no cache may use, because results would be removed to restore it.
    pub fn kept_from_caches(self, reserve: u64) -> u64 {
        reserve.min(self.total / 2) + CACHE_MARGIN.min(self.total / 16)
    }

    /// Whether less space is free than the agent's store needs.
    pub fn is_exhausted(self) -> bool {
        self.free < self.for_state()
    }

    /// Whether less than a quarter of the disk is free.
    pub fn is_low(self) -> bool {
        self.free < self.total / 4
    }

    /// How much of a stream to keep now. `limit` applies in full only while the reserve is free.
    pub fn output_limit(self, limit: u64, reserve: u64) -> u64 {
        if self.free >= reserve {
            return limit;
        }
        let part = self.free.saturating_sub(self.for_state()) / PARTS;
        limit.min(part.max(MIN_OUTPUT))
    }
}

/// Whether the file system has under 5% of its inodes free, and under [`ENOUGH_INODES`]. One that
/// makes inodes as it needs them reports a total of zero, and is never short.
pub(crate) fn has_few_inodes(path: &Path) -> bool {
    statvfs(path).is_ok_and(|disk| disk.files_available() < (disk.files() / 20).min(ENOUGH_INODES))
}

/// How far a task with backpressure may write ahead of its reader, given its output limit.
pub(crate) fn unread_limit(output_limit: u64) -> u64 {
    MAX_UNREAD.min(output_limit / 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_the_reserve_a_stream_keeps_a_part_of_what_is_free() {
        let limit = |free| Space { free, total: 100 << 30 }.output_limit(128 * MIB, 1024 * MIB);
        assert_eq!(
            [1024 * MIB, 808 * MIB, 24 * MIB, 0].map(limit),
            [128 * MIB, 50 * MIB, MIB, MIN_OUTPUT]
        );
    }
}
