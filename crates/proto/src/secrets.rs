//! Conversions for stored and assigned secrets, and `Debug` for the messages that carry values.

use std::fmt;

use allot_model::{AssignedSecrets, DiscoveryAccess, Invalid, SecretRecord, SecretValue, Time};

use crate::fields::{optional, text_or_empty};
use crate::{store, v1};

impl fmt::Debug for v1::SetSecretRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SetSecretRequest").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for v1::AssignedSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AssignedSecrets").field("failure", &self.failure).finish_non_exhaustive()
    }
}

impl From<AssignedSecrets> for v1::AssignedSecrets {
    fn from(AssignedSecrets { values, login, failure, discovery }: AssignedSecrets) -> Self {
        let bytes = |value: SecretValue| value.bytes().to_vec();
        let (token, ca) = discovery.map(|it| (it.token, it.ca)).unzip();
        Self {
            values: values.into_iter().map(|(name, it)| (name.to_string(), bytes(it))).collect(),
            login: login.map(bytes),
            failure,
            discovery_token: token.map(bytes),
            discovery_ca: ca.unwrap_or_default(),
        }
    }
}

impl TryFrom<v1::AssignedSecrets> for AssignedSecrets {
    type Error = Invalid;

    fn try_from(message: v1::AssignedSecrets) -> Result<Self, Invalid> {
        let v1::AssignedSecrets { values, login, failure, discovery_token, discovery_ca } = message;
        let values = values.into_iter().map(|(name, it)| Ok((name.parse()?, SecretValue::new(it))));
        Ok(Self {
            values: values.collect::<Result<_, Invalid>>()?,
            login: login.map(SecretValue::new),
            failure,
            discovery: discovery_token
                .map(|token| DiscoveryAccess { token: SecretValue::new(token), ca: discovery_ca }),
        })
    }
}

impl From<SecretRecord> for store::Secret {
    fn from(SecretRecord { owner, name, key_id, ciphertext, set_at }: SecretRecord) -> Self {
        Self {
            owner: text_or_empty(owner),
            name: name.to_string(),
            key_id,
            ciphertext,
            set_unix_micros: set_at.as_micros(),
        }
    }
}

impl TryFrom<store::Secret> for SecretRecord {
    type Error = Invalid;

    fn try_from(stored: store::Secret) -> Result<Self, Invalid> {
        let store::Secret { owner, name, key_id, ciphertext, set_unix_micros } = stored;
        let set_at = Time::from_micros(set_unix_micros);
        Ok(Self { owner: optional(&owner)?, name: name.parse()?, key_id, ciphertext, set_at })
    }
}
