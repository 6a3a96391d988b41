//! The errors that stop an agent, or keep it from starting.

use std::io;
use std::path::{Path, PathBuf};

use allot_model::Invalid;

/// Each message names the cause and the remedy, and is meant for the operator.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] Invalid),
    #[error(transparent)]
    Store(#[from] allot_store::Error),
    #[error("cannot {action} {path}: {cause}; the data directory must be writable by this user")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "cannot limit tasks with cgroups: {cause}; give the agent a cgroup of its own (with \
         systemd, Delegate=yes), name one with --cgroup-root, or run tasks without limits with \
         --isolation none"
    )]
    Cgroups { cause: String },
    #[error("cannot contain tasks: {cause}; to run them uncontained, use --containment auto")]
    Containment { cause: String },
    #[error("cannot listen on {address}: {cause}; choose another --mesos-listen")]
    Listen { address: std::net::SocketAddr, cause: io::Error },
    #[error("cannot reach or start the supervisor: {cause}; see {log}")]
    Supervisor { cause: io::Error, log: PathBuf },
    #[error(
        "the running supervisor speaks version {found} of its protocol, and this agent version \
         {supported}; start this release once the tasks have ended, or run the one that started them"
    )]
    SupervisorVersion { found: u32, supported: u32 },
    #[error("this agent has killed its tasks and stops: {0}")]
    Gone(String),
    #[error("the agent stopped because of a bug in Allot: {0}")]
    Bug(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Bug(error.to_string())
    }
}
