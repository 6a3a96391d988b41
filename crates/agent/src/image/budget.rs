//! Counts what one layer adds to its tree, and stops it at the limits.

use std::io;

use allot_model::units::{MIB, format_size_rounded};

use super::{Failure, Fault};
use crate::sandbox::fetch::unpack::Quota;

/// What each name counts for, so that empty files are limited too.
pub(super) const ENTRY_BYTES: u64 = 2048;
pub(super) const DIRECTORY_BYTES: u64 = 4096;
/// What a hard link to a file of the parent tree counts for.
pub(super) const LINK_BYTES: u64 = 64;
/// The disk is checked again after this many bytes.
const CHECK_EVERY: u64 = 8 * MIB;

pub(super) fn too_large(limit: u64) -> Failure {
    let limit = format_size_rounded(limit);
    Fault::Image.because(format!("it unpacks to more than {limit}, the agent's --max-image-size"))
}

pub(super) struct Budget<'a> {
    limit: u64,
    /// The size of the layers beneath.
    inherited: u64,
    pub used: u64,
    next_check: u64,
    /// Fails if the disk is too full, or the pull is cancelled.
    check: &'a (dyn Fn() -> Result<(), Failure> + Sync),
}

impl<'a> Budget<'a> {
    pub fn new(
        limit: u64,
        inherited: u64,
        check: &'a (dyn Fn() -> Result<(), Failure> + Sync),
    ) -> Self {
        Self { limit, inherited, used: 0, next_check: 0, check }
    }
}

impl Quota for Budget<'_> {
    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.used += bytes;
        if self.inherited + self.used > self.limit {
            return Err(too_large(self.limit).into());
        }
        if self.used >= self.next_check {
            self.next_check = self.used + CHECK_EVERY;
            (self.check)()?;
        }
        Ok(())
    }
}
