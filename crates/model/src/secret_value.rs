//! A secret's value: encrypted as the master stores it, and plain on its way to a task.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::{Invalid, Principal, SecretName, TaskTemplate, Time, limits};

/// The value of a secret. Its `Debug` form does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct SecretValue(Arc<[u8]>);

impl SecretValue {
    /// A value of exactly these bytes.
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    /// The exact bytes, as a file gets them.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Refuses a value that is too large, or that is empty, as from `echo $UNSET`.
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.as_text() == Some("") {
            return Err(Invalid::new("the secret's value is empty"));
        }
        if self.0.len() > limits::SECRET_BYTES {
            let most = limits::SECRET_BYTES / 1024;
            return Err(Invalid::new(format!("the value is above the limit of {most}KiB")));
        }
        Ok(())
    }

    /// The value without the line breaks at its end, as a shell's `$(cat FILE)` gives it. `None` if
    /// it is not UTF-8, or contains a NUL.
    pub fn as_text(&self) -> Option<&str> {
        let text = str::from_utf8(&self.0).ok().filter(|text| !text.contains('\0'))?;
        Some(text.trim_end_matches(['\n', '\r']))
    }

    /// The text for an environment variable. `name` is the secret's, for the error.
    pub fn as_variable(&self, name: &SecretName) -> Result<&str, Invalid> {
        self.as_text().ok_or_else(|| {
            let why = format!(
                "secret {name} is not text, so it cannot be a variable; leave out =VARIABLE to get \
                 it as a file"
            );
            Invalid::new(why).about("secrets")
        })
    }

    /// The user and the password, if the value is one line of the form `USER:PASSWORD`.
    pub fn as_login(&self) -> Option<(&str, &str)> {
        self.as_text().filter(|text| !text.contains(char::is_control))?.split_once(':')
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("(hidden)")
    }
}

/// A secret as the master stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretRecord {
    /// `None` on a master without credentials.
    pub owner: Option<Principal>,
    /// Unique among the owner's secrets.
    pub name: SecretName,
    /// Names the key that the value is encrypted with.
    pub key_id: String,
    /// The nonce, the encrypted value and its authentication tag.
    pub ciphertext: Vec<u8>,
    /// When the value was last set.
    pub set_at: Time,
}

impl SecretRecord {
    /// `OWNER/NAME`, which identifies a secret in the cluster. Neither part contains a slash.
    pub fn path(owner: Option<&Principal>, name: &SecretName) -> String {
        format!("{}/{name}", owner.map_or("", Principal::as_str))
    }
}

/// The error for a task that names a secret which its owner lacks. `is_for_other` says that the
/// reader is an admin who acts for the owner.
pub fn unknown_secret(owner: Option<&Principal>, name: &SecretName, is_for_other: bool) -> Invalid {
    let who = owner.map_or("there is".into(), |owner| format!("{owner} has"));
    let mut command = format!("allot secret set {name}");
    if is_for_other {
        command += &format!(" --owner {}", owner.map_or("-", Principal::as_str));
    }
    Invalid::new(format!("{who} no secret named {name}; set it with `{command}`"))
}

/// The part of an assignment that is added on its way to the agent. Neither side may store it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AssignedSecrets {
    /// The values of [`TaskTemplate::secrets`].
    pub values: BTreeMap<SecretName, SecretValue>,
    /// The login for the image's registry. It is for the agent, and not for the task.
    pub login: Option<SecretValue>,
    /// Why the master could not supply the values. The task must then fail.
    pub failure: Option<String>,
    /// Unset if the task cannot reach the master.
    pub discovery: Option<DiscoveryAccess>,
}

/// What a task needs to read discovery, besides the masters' addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiscoveryAccess {
    /// Valid while the task is live.
    pub token: SecretValue,
    /// The masters' CAs in PEM, encoded in base64. Empty if they do not use TLS.
    pub ca: String,
}

impl TaskTemplate {
    /// Every secret that a launch needs, including the login for its image.
    pub fn secret_names(&self) -> impl Iterator<Item = &SecretName> {
        let login = self.image.iter().flat_map(|image| &image.login);
        self.secrets.iter().map(|secret| &secret.name).chain(login)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_loses_its_final_line_break_and_debug_shows_nothing() {
        let value = SecretValue::new(" ci:p:w \r\n");
        assert_eq!(value.as_text(), Some(" ci:p:w "));
        assert_eq!(value.as_login(), Some((" ci", "p:w ")));
        assert_eq!(value.bytes(), b" ci:p:w \r\n");
        assert_eq!(format!("{value:?}"), "(hidden)");
        for binary in [&b"a\0b"[..], b"\xff\n"] {
            let value = SecretValue::new(binary);
            assert!(value.as_text().is_none() && value.validate().is_ok());
        }
        for refused in [vec![], vec![b'\n'], vec![b'x'; limits::SECRET_BYTES + 1]] {
            assert!(SecretValue::new(refused).validate().is_err());
        }
    }
}
