//! Tasks' files in the data directory: fetching, output, reads of files and output, and disk space.

pub(crate) mod browse;
pub(crate) mod cleanup;
pub(crate) mod content;
pub(crate) mod data_dir;
pub(crate) mod fetch;
pub(crate) mod reads;
pub(crate) mod removals;
pub(crate) mod sandboxes;
pub(crate) mod segments;
pub(crate) mod space;
pub(crate) mod tenants;
pub(crate) mod tree;
pub(crate) mod volumes;
pub(crate) mod worker;
