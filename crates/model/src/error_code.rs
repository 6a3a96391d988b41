//! Stable codes for errors, so that no program has to match on a message.

use crate::RefusalKind;

macro_rules! error_codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Says to a program what went wrong. Later releases may add codes, and never rename one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[$doc])* $variant,)*
        }

        impl ErrorCode {
            /// The code as gRPC metadata and JSON spell it, such as `not_found`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The opposite of [`Self::as_str`]. `None` for a code that this release does not know.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

error_codes! {
    /// The request is wrong as written.
    Invalid = "invalid",
    /// What the request names does not exist.
    NotFound = "not_found",
    /// The name is in use.
    Taken = "taken",
    /// A newer instance has taken over.
    Superseded = "superseded",
    /// The request does not suit the cluster's present state.
    Conflict = "conflict",
    /// A conflict: the name or prefix matches more than one thing.
    AmbiguousName = "ambiguous_name",
    /// A conflict that the request's `force` option overrides.
    NeedsForce = "needs_force",
    /// The master cannot do it now. Try again later.
    Busy = "busy",
    /// The caller is above one of its limits, such as calls per second or open streams.
    LimitExceeded = "limit_exceeded",
    /// The master waited too long for a message.
    TimedOut = "timed_out",
    /// An operator has marked this agent as gone.
    Gone = "gone",
    /// The caller has no valid token.
    Unauthenticated = "unauthenticated",
    /// The caller's token does not allow this.
    Denied = "denied",
    /// The master that answered is not the leader, and did nothing.
    NoLeader = "no_leader",
    /// The call was interrupted, and may or may not have taken effect.
    CutOff = "cut_off",
    /// No master answered.
    Unreachable = "unreachable",
    /// No master could be verified, so nothing was sent.
    Untrusted = "untrusted",
    /// The master has no such call.
    Unsupported = "unsupported",
    /// A bug, or a fault of the machine.
    Internal = "internal",
}

impl From<RefusalKind> for ErrorCode {
    fn from(kind: RefusalKind) -> Self {
        match kind {
            RefusalKind::Invalid => Self::Invalid,
            RefusalKind::NotFound => Self::NotFound,
            RefusalKind::Taken => Self::Taken,
            RefusalKind::Superseded => Self::Superseded,
            RefusalKind::Conflict => Self::Conflict,
            RefusalKind::Busy => Self::Busy,
            RefusalKind::Gone => Self::Gone,
            RefusalKind::Unauthenticated => Self::Unauthenticated,
            RefusalKind::Denied => Self::Denied,
        }
    }
}
