//! Why a file was refused, and where in it.

use std::fmt;
use std::path::{Path, PathBuf};

/// A file could not be read. The message names the file, the line and column, the text that was
/// found and what was expected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceError {
    path: PathBuf,
    fault: Fault,
}

impl TraceError {
    /// The line at fault, counted from 1, unless the fault is with the whole file.
    pub fn line(&self) -> Option<u64> {
        self.fault.line
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        if let Some(line) = self.fault.line {
            write!(f, ", line {line}")?;
        }
        if let Some(column) = &self.fault.column {
            write!(f, ", column {column}")?;
        }
        write!(f, ": {}", self.fault.message)
    }
}

impl std::error::Error for TraceError {}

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

    pub fn in_file(self, path: &Path) -> TraceError {
        TraceError { path: path.into(), fault: self }
    }
}

/// Text from a file, shortened and escaped for a message.
pub(super) fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(80).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
