//! The error with which the master refuses a request.

use crate::{ErrorCode, Invalid};

/// What a caller should do about a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RefusalKind {
    /// The request is wrong as written.
    Invalid,
    /// What it names does not exist, or no longer does.
    NotFound,
    /// The name is in use.
    Taken,
    /// A newer instance has taken over. This one must stop.
    Superseded,
    /// The request does not suit the cluster's present state.
    Conflict,
    /// A limit is reached for now. Try again later.
    Busy,
    /// An operator has marked this agent as gone. It must kill its tasks and stop.
    Gone,
    /// The caller has no valid token.
    Unauthenticated,
    /// The caller's token does not allow this.
    Denied,
}

/// A request that the master will not carry out, with the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    /// What the caller should do about it.
    pub kind: RefusalKind,
    /// What went wrong, for programs. It repeats the kind unless a more specific code applies.
    pub code: ErrorCode,
    /// The cause and the remedy, for people. Its wording may change in any release.
    pub message: String,
    /// The field of a task or a job that is at fault, if there is one. It is named by its key in a
    /// job file, such as `after`.
    pub field: Option<String>,
}

impl Refusal {
    /// For a query of the archive, in a cluster that has none yet.
    #[doc(hidden)]
    pub fn no_archive() -> Self {
        let why = "the cluster begins its archive once all of its masters are upgraded; see \
                   'allot masters'";
        Self::new(RefusalKind::Conflict, why)
    }

    /// A refusal of this kind.
    pub fn new(kind: RefusalKind, message: impl Into<String>) -> Self {
        Self { kind, code: kind.into(), message: message.into(), field: None }
    }

    /// Replaces the kind's general code with a more specific one.
    pub fn with_code(self, code: ErrorCode) -> Self {
        Self { code, ..self }
    }

    /// Records the field that is at fault.
    #[doc(hidden)]
    pub fn about(self, field: Option<&str>) -> Self {
        Self { field: field.map(Into::into), ..self }
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        Self::new(RefusalKind::Invalid, invalid.to_string()).about(invalid.field())
    }
}
