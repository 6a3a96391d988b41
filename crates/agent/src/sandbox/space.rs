//! Free space on the data directory's file system, and how much of it tasks' output may take.

use std::path::Path;

use allot_model::units::MIB;

/// The least that is kept of a stream. Any less would take a file for each read of a pipe.
pub(crate) const MIN_OUTPUT: u64 = 64 * 1024;
/// How far a task with backpressure may write ahead of its reader, if its output limit allows.
const MAX_UNREAD: u64 = 4 * MIB;
/// Enough for the agent's store to open, and to record many tasks.
const STATE_BYTES: u64 = 8 * MIB;
/// Under the reserve, one stream keeps at most this part of the free space. Writers then leave
/// some of it free, however many they are.
const PARTS: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Space {
    pub free: u64,
    pub total: u64,
}

impl Space {
    /// A file system that gives no figures counts as having room.
    pub fn of(path: &Path) -> Self {
        let disk = nix::sys::statvfs::statvfs(path).ok().filter(|disk| disk.blocks() > 0);
        let Some(disk) = disk else { return Self { free: u64::MAX, total: u64::MAX } };
        let bytes = |blocks| {
            u64::try_from(u128::from(blocks) * u128::from(disk.fragment_size())).unwrap_or(u64::MAX)
        };
        Self { free: bytes(disk.blocks_available()), total: bytes(disk.blocks()) }
    }

    /// The free space that output leaves for the agent's own state.
    pub fn for_state(self) -> u64 {
        STATE_BYTES.min(self.total / PARTS)
    }

    /// Whether no more is free than the agent's state needs.
    pub fn is_exhausted(self) -> bool {
        self.free < self.for_state()
    }

    /// How much of a stream to keep now, if `limit` is what is kept on a disk with room.
    pub fn output_limit(self, limit: u64, reserve: u64) -> u64 {
        if self.free >= reserve {
            return limit;
        }
        let part = self.free.saturating_sub(self.for_state()) / PARTS;
        limit.min(part.max(MIN_OUTPUT))
    }
}

/// The unread bytes at which a task with backpressure waits, for a stream with this limit.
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
