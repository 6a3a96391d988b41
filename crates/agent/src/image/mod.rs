//! Container images on this machine.

use std::path::PathBuf;

/// An image that is unpacked and ready to run.
#[derive(Clone, Debug, Default)]
pub(crate) struct LocalImage {
    /// The image's files, beneath the data directory. They never change.
    pub root: PathBuf,
    pub config: ImageConfig,
}

/// How an image asks to be run. An empty field is one that the image does not set.
#[derive(Clone, Debug, Default)]
pub(crate) struct ImageConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// As `NAME=VALUE`.
    pub env: Vec<String>,
    pub working_dir: String,
    pub user: String,
    pub stop_signal: String,
}
