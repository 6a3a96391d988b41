//! Keeps the data directory from filling its disk, and removes the files of ended tasks.

pub(crate) mod disk;
mod kept;
mod output;
pub(crate) mod reserve_file;
pub(crate) mod retention;
