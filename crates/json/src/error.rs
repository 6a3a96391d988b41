//! A failed request.

use allot_model::ErrorCode;
use serde::Serialize;

/// What a command with `--json` prints on stderr when it fails.
#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    pub error: Error,
}

/// What went wrong, for a program and for a person.
#[derive(Clone, Debug, Serialize)]
pub struct Error {
    /// An [`ErrorCode`], or `failed` for a fault that did not come from the cluster or a value.
    pub code: &'static str,
    /// The key of the job file that is at fault, if there is one.
    pub field: Option<String>,
    pub message: String,
}

impl Failure {
    pub fn new(code: Option<ErrorCode>, field: Option<&str>, message: String) -> Self {
        let code = code.map_or("failed", ErrorCode::as_str);
        Self { error: Error { code, field: field.map(Into::into), message } }
    }
}
