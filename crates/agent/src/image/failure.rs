//! Why an image could not be had, and whose fault that is.

use std::io;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The name, the login or the image itself is wrong. Trying again cannot help.
    Image,
    /// This agent cannot use the image, but another may: it lacks the archive, has another
    /// platform, or does not trust the registry's certificate.
    Unsuitable,
    /// The agent's disk is full or failing.
    Disk,
    /// The registry cannot be reached, or has failed.
    Unreachable,
    /// The registry has answered with 429, and asks for this pause.
    Throttled(Duration),
    /// No task waits for the image any more.
    Cancelled,
}

impl Fault {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { fault: self, message: message.into() }
    }

    pub fn is_transient(self) -> bool {
        matches!(self, Self::Unreachable | Self::Throttled(_))
    }

    /// Blames an error that arose while a layer was read or written.
    pub(super) fn of_io(error: &io::Error) -> Self {
        use libc::{EAGAIN, EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC, EROFS};
        match (Failure::inside(error), error.raw_os_error()) {
            (Some(failure), _) => failure.fault,
            (_, Some(EAGAIN | EDQUOT | EIO | EMFILE | ENFILE | ENOMEM | ENOSPC | EROFS)) => {
                Self::Disk
            }
            _ => Self::Image,
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Failure {
    pub fault: Fault,
    pub message: String,
}

impl Failure {
    /// The failure that a reader or writer has wrapped in this error.
    pub(super) fn inside(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// An error of the cache's own files.
    pub(super) fn of_cache(error: io::Error) -> Self {
        let own = || Fault::Disk.because(format!("cannot write to the agent's cache: {error}"));
        Self::inside(&error).cloned().unwrap_or_else(own)
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        Self::other(failure)
    }
}
