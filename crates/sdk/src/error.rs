//! The SDK's error type, and how gRPC statuses map to it.

use allot_model::{ErrorCode, Features, Invalid, Refusal, RefusalKind};
use allot_proto::root_cause;
use tonic::Status;

/// Why a call failed, or why a framework has stopped.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A value is invalid. Nothing was sent.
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
        /// What went wrong with the last address.
        cause: String,
    },
    /// Masters answer, but none of them is the leader.
    #[error("the masters at {masters} have no leader: {cause}; run `allot masters` to see why")]
    #[non_exhaustive]
    NoLeader {
        /// The addresses that were given.
        masters: String,
        /// What the masters answered.
        cause: String,
    },
    /// No master could be verified, so nothing was sent. Its certificate is from another CA, has
    /// expired or is for another name; or it has no TLS; or it is run by another user of this
    /// machine; or the credentials cannot be read.
    #[error("{cause}")]
    #[non_exhaustive]
    Untrusted {
        /// Which of these applies, and how to fix it.
        cause: String,
    },
    /// A call that is not safe to repeat got no answer, so it may or may not have taken effect.
    #[error(
        "the call was cut off ({cause}), and may or may not have taken effect; check before you \
         repeat it"
    )]
    #[non_exhaustive]
    CutOff {
        /// What happened to the connection.
        cause: String,
    },
    /// The master refused the call. For a framework, [`RefusalKind::Superseded`] means that a newer
    /// instance has taken it over, and [`RefusalKind::NotFound`] that it has been removed.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A fault in the master, the SDK or this machine.
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// A stable code to match on. The message's wording may change in any release.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Invalid(_) => ErrorCode::Invalid,
            Self::Unreachable { .. } => ErrorCode::Unreachable,
            Self::NoLeader { .. } => ErrorCode::NoLeader,
            Self::Untrusted { .. } => ErrorCode::Untrusted,
            Self::CutOff { .. } => ErrorCode::CutOff,
            Self::Refused(refusal) => refusal.code,
            Self::Internal(_) => ErrorCode::Internal,
        }
    }

    /// The field of a task or a job that is at fault, by its key in a job file, if there is one.
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Invalid(invalid) => invalid.field(),
            Self::Refused(refusal) => refusal.field.as_deref(),
            _ => None,
        }
    }

    /// The kind of refusal, if the master refused the call.
    pub fn refusal_kind(&self) -> Option<RefusalKind> {
        match self {
            Self::Refused(refusal) => Some(refusal.kind),
            _ => None,
        }
    }

    /// The status with which a gRPC service returns this error to its own caller.
    #[doc(hidden)]
    pub fn into_status(self) -> Status {
        match self {
            Self::Invalid(invalid) => allot_proto::status_of(invalid.into()),
            Self::Refused(refusal) => allot_proto::status_of(refusal),
            Self::Internal(why) => Status::internal(why),
            other => allot_proto::cut_short(&other.to_string()),
        }
    }

    /// An older master would ignore a feature that it does not know, and run the task without it.
    pub(crate) fn unless_known(needs: Features, known: Features) -> Result<(), Self> {
        let missing = needs.missing_from(known);
        if missing.is_empty() {
            return Ok(());
        }
        let why = format!("the master's release of Allot does not support {missing}; upgrade it");
        Err(Invalid::new(why).into())
    }

    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::NoLeader { .. })
            || self.refusal_kind() == Some(RefusalKind::Busy)
    }

    pub(crate) fn unreachable(masters: &impl ToString, cause: impl Into<String>) -> Self {
        Self::Unreachable { masters: masters.to_string(), cause: cause.into() }
    }

    pub(crate) fn thread_stopped() -> Self {
        Self::Internal("the SDK's thread has stopped; this is a bug in Allot".into())
    }

    pub(crate) fn after_waiting(mut self, waited: std::time::Duration) -> Self {
        if let Self::NoLeader { cause, .. } = &mut self {
            *cause = format!("waited {} s for one, and {cause}", waited.as_secs());
        }
        self
    }

    pub(crate) fn from_status(masters: &impl ToString, status: &Status) -> Self {
        use tonic::Code::{Cancelled, DeadlineExceeded, ResourceExhausted, Unknown};
        if allot_proto::is_redirection(status) {
            let cause = "the previous leader has stepped down".into();
            return Self::NoLeader { masters: masters.to_string(), cause };
        }
        if allot_proto::is_cut_short(status) {
            return Self::unreachable(masters, status.message());
        }
        if let Some(refusal) = allot_proto::refusal_of(status) {
            return refusal.into();
        }
        match (std::error::Error::source(status), status.code()) {
            (Some(source), _) => Self::unreachable(masters, root_cause(source)),
            (None, Cancelled | Unknown) => Self::unreachable(masters, status.message()),
            (None, DeadlineExceeded | ResourceExhausted) => {
                let code = allot_proto::error_code(status);
                Refusal::new(RefusalKind::Busy, status.message()).with_code(code).into()
            }
            (None, code) => {
                Self::Internal(format!("the master answered {code:?}: {}", status.message()))
            }
        }
    }
}
