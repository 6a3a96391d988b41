//! Finds the record of a token that a caller shows, and never trusts a keyring that may be stale.

use std::sync::Arc;

use allot_proto::Token;

use super::keyring::{Key, Keyring, agents_record, token_in};
use super::rules::{is_for_outages, is_part_of_joining};
use crate::replication::Group;
use crate::storage::TOKEN_PREFIX;

/// This member cannot tell whether the token holds, and another must be asked.
pub(super) struct Unsure;

impl Unsure {
    pub const MESSAGE: &str =
        "this master is not in touch with a leader, and cannot check the token; try again";
}

pub(super) struct Lookup {
    pub keyring: Arc<Keyring>,
    pub group: Option<Arc<Group>>,
}

impl Lookup {
    /// Returns once the keyring has every change that was acknowledged before this call.
    pub async fn catch_up(&self) -> Result<(), Unsure> {
        match &self.group {
            Some(group) if !group.catch_up().await => Err(Unsure),
            _ => Ok(()),
        }
    }

    pub async fn find(&self, token: &Token, path: &str) -> Result<Option<Key>, Unsure> {
        if self.catch_up().await.is_err() {
            return self.last_known(token, path).map(Some);
        }
        Ok(match self.keyring.find(token) {
            Some(key) if key.why_void().is_none() => Some(key),
            // An agent whose credential is revoked must hear from the core that it is gone, and a
            // restored master may take back one of which it has no record.
            _ if is_part_of_joining(path) && self.keyring.has_issued(token) => {
                Some(Key::fixed(agents_record(token)))
            }
            void_or_none => void_or_none,
        })
    }

    /// Without a leader a member applies nothing, so its log knows more than its keyring. A token
    /// that neither has may be newer than both, and is not called unknown.
    fn last_known(&self, token: &Token, path: &str) -> Result<Key, Unsure> {
        let group = self.group.as_ref().filter(|_| is_for_outages(path)).ok_or(Unsure)?;
        let applied = self.keyring.find(token);
        // No later write makes a token valid again.
        if let Some(void) = applied.clone().filter(|it| it.why_void().is_some()) {
            return Ok(void);
        }
        let name = format!("{TOKEN_PREFIX}{}", token.id());
        let logged = group.last_logged(name.as_bytes()).map_err(|_| Unsure)?;
        let logged = logged.and_then(|value| token_in(name.as_bytes(), &value));
        logged.filter(|it| it.hash == token.hash()).map(Key::fixed).or(applied).ok_or(Unsure)
    }
}
