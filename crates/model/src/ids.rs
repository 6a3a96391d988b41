//! A type for each id, so that one cannot stand in for another.

use std::fmt;
use std::str::FromStr;

use crate::text::{LONG, SHORT, Text};
use crate::{Invalid, limits};

/// Ids end up in paths, logs and command lines, so they may contain no character that is special
/// there.
pub(crate) fn check_name(text: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-' | '@');
    if text.is_empty() {
        Err("it is empty".into())
    } else if text.len() > limits::NAME_BYTES {
        Err(format!("it is longer than {} bytes", limits::NAME_BYTES))
    } else if let Some(c) = text.chars().find(|&c| !allowed(c)) {
        Err(format!("it contains {c:?}; use letters, digits, '.', '_', '-' and '@'"))
    } else if text.starts_with(['.', '-']) {
        Err("it must not start with '.' or '-'".into())
    } else {
        Ok(())
    }
}

/// Defines a type that holds checked text. Ids are checked by [`check_name`].
macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        text_id!($(#[$doc])* $name, $what, SHORT);
    };
    ($(#[$doc:meta])* $name:ident, $what:literal, $inline:ident) => {
        text_id!(
            $(#[$doc])*
            ///
            /// Holds up to 253 letters, digits, `.`, `_`, `-` and `@`, and starts with neither `.`
            /// nor `-`.
            $name, $what, $inline, check_name
        );
    };
    ($(#[$doc:meta])* $name:ident, $what:literal, $inline:ident, $check:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
        pub struct $name(Text<$inline>);

        impl $name {
            /// The text of this value.
            #[inline]
            pub fn as_str(&self) -> &str {
                self.0.as_str()
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                $check(text).map_err(|why| Invalid::value($what, text, why))?;
                Ok(Self(Text::new(text)))
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                self.0.as_str()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

pub(crate) use text_id;

text_id!(
    /// Made by a cluster's first master. Agents take orders from one cluster only.
    ClusterId, "cluster id"
);
text_id!(
    /// Made by an agent at its first start, and kept in its data directory.
    AgentId, "agent id", LONG
);
text_id!(
    /// The name by which operators know an agent.
    Hostname, "hostname"
);
text_id!(
    /// Given to a framework by the master, and never given again.
    FrameworkId, "framework id"
);
text_id!(
    /// A framework's stable name. A restarted scheduler finds its tasks again by it.
    FrameworkName, "framework name"
);
text_id!(
    /// Identifies one run of a process, so that the master can refuse the older run once a newer
    /// one has connected.
    InstanceId, "instance id"
);
text_id!(
    /// Chosen by the framework, and unique in the cluster. A task id starts at most once.
    TaskId, "task id", LONG
);
text_id!(
    /// A framework's own name for one of its demands.
    DemandKey, "demand key"
);
text_id!(
    /// A framework's own name for one of its notes.
    NoteKey,
    "note key"
);
text_id!(
    /// The name of one of a principal's secrets.
    SecretName, "secret name"
);
text_id!(
    /// One device of an agent, such as the `0` in `gpus:{0,1}`.
    DeviceName, "device name"
);

text_id!(
    /// Given by the master to one revocation, or to one agent's drain.
    RevocationId,
    "revocation id"
);

text_id!(
    /// The person or program to whom a token belongs.
    Principal, "principal"
);
text_id!(
    /// Names a token in listings. It is no secret.
    TokenId, "token id"
);

impl RevocationId {
    /// The id of the `number`th revocation to begin during `epoch`.
    #[doc(hidden)]
    pub fn numbered(epoch: Epoch, number: u64) -> Self {
        Self(Text::new(&format!("r{epoch}-{number}")))
    }

    /// The id of an agent's drain.
    #[doc(hidden)]
    pub fn of_drain(agent: &AgentId) -> Self {
        Self(Text::new(&format!("drain-{agent:.200}")))
    }
}

impl FrameworkId {
    /// The id of the `number`th framework to be added during `epoch`.
    #[doc(hidden)]
    pub fn numbered(epoch: Epoch, number: u64) -> Self {
        Self(Text::new(&format!("f{epoch}-{number}")))
    }

    /// The reverse of [`numbered`](Self::numbered). A framework that was added later has a greater
    /// result.
    #[doc(hidden)]
    pub fn number(&self) -> Option<(Epoch, u64)> {
        let (epoch, number) = self.as_str().strip_prefix('f')?.split_once('-')?;
        Some((Epoch(epoch.parse().ok()?), number.parse().ok()?))
    }
}

/// Rises each time a master starts to lead. Orders from an older epoch are refused.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display,
)]
pub struct Epoch(pub u64);

/// Carries the master's epoch, so a late accept cannot match an offer made after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
#[display("o{epoch}-{number}")]
pub struct OfferId {
    /// The epoch in which the offer was made.
    #[doc(hidden)]
    pub epoch: Epoch,
    /// Counts the offers of that epoch.
    #[doc(hidden)]
    pub number: u64,
}

impl FromStr for OfferId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (epoch, number) = text.strip_prefix('o')?.split_once('-')?;
            Some(Self { epoch: Epoch(epoch.parse().ok()?), number: number.parse().ok()? })
        };
        parse().ok_or_else(|| Invalid::value("offer id", text, "use the id that the offer carried"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_that_mean_something_to_a_path_or_a_shell_are_refused() {
        let long = "x".repeat(254);
        for text in ["", "../etc", "a/b", "..", ".", "-rf", "a b", "a\n", "a\0", "é", &long] {
            assert!(text.parse::<TaskId>().is_err(), "{text:?}");
        }
        let error = "../x".parse::<TaskId>().unwrap_err().to_string();
        assert!(error.starts_with("invalid task id \"../x\": it contains '/'"), "{error}");
    }

    #[test]
    fn an_offer_id_reads_back() {
        let id = OfferId { epoch: Epoch(3), number: 17 };
        assert_eq!(id.to_string().parse(), Ok(id));
        assert!("o3".parse::<OfferId>().is_err());
    }
}
