//! What an agent tells the master about its images. None of it is stored.

use std::collections::BTreeSet;

use crate::TaskId;

/// A hash of an image's digest or reference. It only steers placement, so a collision is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageKey(pub u64);

impl ImageKey {
    /// FNV-1a, which masters and agents of any release compute alike.
    pub fn of(name: &str) -> Self {
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self(name.bytes().fold(0xcbf2_9ce4_8422_2325, mix))
    }
}

/// Each report replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageReport {
    /// The most recently used images in the agent's cache.
    pub cached: BTreeSet<ImageKey>,
    /// The pulls that tasks are waiting for.
    pub pulls: Vec<Pull>,
}

impl ImageReport {
    /// The most keys in `cached`.
    pub const KEYS: usize = 128;
}

/// One image that an agent is pulling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pull {
    /// For people, such as `pulling redis:7: 12MiB of 40MiB`.
    pub progress: String,
    /// The tasks that wait for it.
    pub tasks: BTreeSet<TaskId>,
}
