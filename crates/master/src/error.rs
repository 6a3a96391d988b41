//! Why a master does not start, or must stop.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

/// Why a master does not start, or must stop. Each message is complete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot open the archive {path}: {why}")]
    Archive { path: PathBuf, why: String },
    #[error("cannot read the stored content in {path}: {cause}")]
    Content { path: PathBuf, cause: io::Error },
    #[error(
        "refusing to listen on {0}: there is no authentication, so whoever reaches that address \
         could run commands on every agent; give --credentials from 'allot init', or listen on \
         a loopback address, or pass --insecure if the network is trusted"
    )]
    NotLoopback(SocketAddr),
    #[error("--insecure serves everyone, so --allow-users would keep nobody out; drop one")]
    InsecureWithUsers,
    #[error(transparent)]
    Users(allot_model::Invalid),
    #[error("--{0} is zero; give it a duration such as 30s")]
    ZeroDuration(&'static str),
    #[error("cannot use {path}: {why}; 'allot init' makes a master's credentials")]
    Credentials { path: PathBuf, why: String },
    #[error("cannot use the key for secrets in {path}: {why}")]
    SecretsKey { path: PathBuf, why: String },
    #[error("--peers: {0}")]
    Peers(String),
    #[error("--election-timeout must be from 100ms to 1min")]
    ElectionTimeout,
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Store(#[from] allot_store::Error),
    #[error(
        "the state in {dir} is damaged: {detail}; restore it from a copy, or choose another \
         --data-dir"
    )]
    Damaged { dir: PathBuf, detail: String },
    #[error(
        "stopping, because a change could not be stored: {0}. Tasks keep running; start the master \
         again once the cause is fixed"
    )]
    WriteFailed(allot_store::Error),
    #[error(
        "stopping after an internal error: {0}. Tasks keep running; start the master again, and \
         please report this"
    )]
    Internal(String),
}

impl Error {
    pub(crate) fn damaged(store: &allot_store::Store) -> impl FnOnce(String) -> Self {
        |detail| Self::Damaged { dir: store.path().into(), detail }
    }
}
