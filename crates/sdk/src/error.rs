//! The one error type of the SDK, and how gRPC statuses map to it.

use allot_model::{Invalid, Refusal, RefusalKind};
use tonic::Status;

/// Why a call failed, or why a framework cannot go on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A value was refused before anything was sent.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// No master answered.
    #[error(
        "cannot reach a master at {masters}: {cause}; check that allot-master runs there, or give \
         another address"
    )]
    #[non_exhaustive]
    Unreachable {
        /// The addresses that were tried.
        masters: String,
        /// What went wrong with the last of them.
        cause: String,
    },
    /// The master said no. [`RefusalKind::Superseded`] tells a framework that a newer instance has
    /// taken it over, and [`RefusalKind::NotFound`] that it has been removed.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A fault in the master, the SDK or this machine.
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// How the master refused, if it did.
    pub fn refusal_kind(&self) -> Option<RefusalKind> {
        match self {
            Self::Refused(refusal) => Some(refusal.kind),
            _ => None,
        }
    }

    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. }) || self.refusal_kind() == Some(RefusalKind::Busy)
    }

    pub(crate) fn unreachable(masters: &impl ToString, cause: impl Into<String>) -> Self {
        Self::Unreachable { masters: masters.to_string(), cause: cause.into() }
    }

    pub(crate) fn from_status(masters: &impl ToString, status: &Status) -> Self {
        use tonic::Code::{Cancelled, DeadlineExceeded, ResourceExhausted, Unknown};
        if let Some(refusal) = allot_proto::refusal_of(status) {
            return refusal.into();
        }
        match (std::error::Error::source(status), status.code()) {
            (Some(source), _) => Self::unreachable(masters, root_cause(source)),
            (None, Cancelled | Unknown) => Self::unreachable(masters, status.message()),
            (None, DeadlineExceeded | ResourceExhausted) => {
                Refusal::new(RefusalKind::Busy, status.message()).into()
            }
            (None, code) => {
                Self::Internal(format!("the master answered {code:?}: {}", status.message()))
            }
        }
    }
}

/// The outer layers of a transport error say only "transport error".
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.last().unwrap_or(error).to_string()
}
