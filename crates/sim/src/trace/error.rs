//! Why a file was refused, and where in it.

use std::fmt;
use std::path::Path;

/// A file could not be read. The message names the file, the line and column, the text that was
/// found and what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TraceError(String);

/// A [`TraceError`] that does not yet know its file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fault {
    line: Option<u64>,
    column: Option<String>,
    message: String,
}

impl Fault {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { line: None, column: None, message: message.to_string() }
    }

    /// Refuses `text`. A cause that comes from allot-model has quoted the text already.
    pub fn found(text: &str, why: impl fmt::Display) -> Self {
        match why.to_string() {
            why if text.is_empty() => Self::new(format!("found nothing: {why}")),
            why if why.contains(&quoted(text)) => Self::new(why),
            why => Self::new(format!("found {}: {why}", quoted(text))),
        }
    }

    pub fn on_line(self, line: u64) -> Self {
        Self { line: Some(line), ..self }
    }

    pub fn in_column(self, column: impl fmt::Display) -> Self {
        Self { column: Some(column.to_string()), ..self }
    }

    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { message: format!("{}; {remedy}", self.message), ..self }
    }

    pub fn in_file(self, path: &Path) -> TraceError {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        let column = self.column.map(|column| format!(", column {column}")).unwrap_or_default();
        TraceError(format!("{}{line}{column}: {}", path.display(), self.message))
    }
}

/// Text from a file, shortened and escaped for a message.
pub(super) fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(80).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
