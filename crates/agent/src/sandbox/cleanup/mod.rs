//! Keeps the data directory within its disk, and removes the files of ended tasks.

pub(crate) mod ballast;
pub(crate) mod disk;
mod output;
pub(crate) mod retention;
