//! The error for a value that breaks one of the model's rules.

use std::fmt::Display;

/// A value was refused. The message names the value, the cause and the remedy.
#[derive(Clone, Debug, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Invalid {
    message: String,
    field: Option<&'static str>,
    quotes_value: bool,
}

/// Two errors are equal if their messages are.
impl PartialEq for Invalid {
    fn eq(&self, other: &Self) -> bool {
        self.message == other.message
    }
}

impl Invalid {
    /// An error with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), field: None, quotes_value: false }
    }

    /// The field of a task or a job that is at fault, if there is one. It is named by its key in a
    /// job file, such as `time_limit` or `update.deadline`.
    pub fn field(&self) -> Option<&'static str> {
        self.field
    }

    /// Records the field that is at fault, unless one is recorded already. The message stays.
    #[doc(hidden)]
    pub fn about(mut self, field: &'static str) -> Self {
        self.field.get_or_insert(field);
        self
    }

    /// An error about `field`, whose message begins with the field's name.
    #[doc(hidden)]
    pub fn in_field(field: &'static str, why: impl Display) -> Self {
        Self::new(format!("{field}: {why}")).about(field)
    }

    /// Refuses `text` as a `what`. The text is shortened and escaped, since anyone may send it.
    #[doc(hidden)]
    pub fn value(what: &str, text: &str, why: impl Display) -> Self {
        let shown: String = text.chars().take(80).collect();
        let more = if shown.len() < text.len() { "..." } else { "" };
        Self { quotes_value: true, ..Self::new(format!("invalid {what} {shown:?}{more}: {why}")) }
    }

    /// Whether the message already quotes the refused text, as [`Self::value`] does.
    #[doc(hidden)]
    pub fn quotes_value(&self) -> bool {
        self.quotes_value
    }

    /// Fails if the count `found` of `what` is above `limit`.
    #[doc(hidden)]
    pub fn unless_within(what: &str, found: usize, limit: usize) -> Result<(), Self> {
        if found > limit {
            return Err(Self::new(format!("too many {what}: {found}, and the limit is {limit}")));
        }
        Ok(())
    }
}
