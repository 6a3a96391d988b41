//! The error for a value that breaks one of the model's rules.

/// A value was refused. The message names the value, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    /// An error with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// Refuses `text` as a `what`. The text is shortened and escaped, since anyone may send it.
    #[doc(hidden)]
    pub fn value(what: &str, text: &str, why: impl std::fmt::Display) -> Self {
        let shown: String = text.chars().take(80).collect();
        let more = if shown.len() < text.len() { "..." } else { "" };
        Self(format!("invalid {what} {shown:?}{more}: {why}"))
    }

    /// Refuses `found` of `what` when it is above `limit`.
    #[doc(hidden)]
    pub fn unless_within(what: &str, found: usize, limit: usize) -> Result<(), Self> {
        if found > limit {
            return Err(Self(format!("too many {what}: {found}, and the limit is {limit}")));
        }
        Ok(())
    }
}
