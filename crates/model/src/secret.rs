//! A task's references to secrets.

use std::fmt;

use crate::{Invalid, SecretName};

/// One of the owner's secrets, and how a task gets its value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SecretRef {
    /// The secret.
    pub name: SecretName,
    /// The environment variable for the value. Without one, the value is the file
    /// `$ALLOT_SECRETS/NAME`, which is kept in memory.
    pub variable: Option<String>,
}

impl SecretRef {
    /// Gives the task the file `$ALLOT_SECRETS/NAME`.
    pub fn file(name: SecretName) -> Self {
        Self { name, variable: None }
    }

    /// Gives the task an environment variable.
    pub fn variable(name: SecretName, variable: impl Into<String>) -> Self {
        Self { name, variable: Some(variable.into()) }
    }

    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        match &self.variable {
            Some(variable) if variable.is_empty() || variable.contains(['=', '\0']) => {
                Err(Invalid::value("variable name", variable, "it is empty or contains '='"))
            }
            _ => Ok(()),
        }
    }
}

/// As the flag `--secret` takes it.
impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.variable {
            Some(variable) => write!(f, "{}={variable}", self.name),
            None => write!(f, "{}", self.name),
        }
    }
}
