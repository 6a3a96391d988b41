//! What can go wrong with a store, in words for the operator.

use std::io;
use std::path::{Path, PathBuf};

/// Each message is complete, with its cause and its remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "data directory {dir} is in use by another process; stop that one, or choose another \
         --data-dir"
    )]
    InUse { dir: PathBuf },
    #[error(
        "data directory {dir} has format version {found}, which is newer than version {supported} \
         that this release reads; run the newer release, or choose another --data-dir"
    )]
    NewerFormat { dir: PathBuf, found: u32, supported: u32 },
    #[error(
        "data directory {dir} has format version {found}, which this release (version \
         {supported}) cannot convert; run the release that wrote it, or choose another --data-dir"
    )]
    OlderFormat { dir: PathBuf, found: u32, supported: u32 },
    #[error(
        "data directory {dir} holds the state of another kind of daemon ({found}, not {wanted}); \
         give each daemon its own --data-dir"
    )]
    OtherKind { dir: PathBuf, found: String, wanted: &'static str },
    #[error(
        "cannot {action} {path}: {cause}; the data directory must be writable by this user, on a \
         working disk with free space"
    )]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "the state in {path} is damaged: {detail}; restore it from a copy, or choose another \
         --data-dir"
    )]
    Damaged { path: PathBuf, detail: String },
    #[error("cannot store a {what} of {bytes} bytes: the limit is {limit}")]
    TooLarge { what: &'static str, bytes: usize, limit: usize },
    #[error("the thread that writes the state failed: {0}")]
    Writer(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }

    pub(crate) fn sled(action: &'static str, path: &Path) -> impl FnOnce(sled::Error) -> Self {
        move |error| match error {
            sled::Error::Io(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Self::Damaged { path: path.into(), detail: "its log is cut short".into() }
            }
            sled::Error::Io(cause) => Self::Io { action, path: path.into(), cause },
            sled::Error::Corruption { .. } => {
                Self::Damaged { path: path.into(), detail: "part of it fails its checksum".into() }
            }
            other => Self::Damaged { path: path.into(), detail: other.to_string() },
        }
    }
}
