//! Finds the record for a caller's token, after making sure that the token cache is up to date.

use std::sync::Arc;

use allot_proto::Token;
use tonic::Status;

use super::rules::{is_part_of_joining, works_without_leader};
use super::token_cache::{TokenCache, TokenHandle, agent_credential_record, token_in};
use crate::replication::Group;
use crate::storage::TOKEN_PREFIX;

/// The error when this master cannot tell whether a token is valid. The caller must ask another.
fn cannot_verify() -> Status {
    Status::unavailable(
        "this master cannot reach a leader, so it cannot check the token; try again",
    )
}

pub(super) struct Lookup {
    pub token_cache: Arc<TokenCache>,
    pub group: Option<Arc<Group>>,
}

impl Lookup {
    /// Returns once the cache has every change that was acknowledged before this call.
    pub async fn catch_up(&self) -> Result<(), Status> {
        match &self.group {
            Some(group) if !group.catch_up().await => Err(cannot_verify()),
            _ => Ok(()),
        }
    }

    pub async fn find(&self, token: &Token, path: &str) -> Result<Option<TokenHandle>, Status> {
        if self.catch_up().await.is_err() {
            return self.last_known(token, path).map(Some);
        }
        Ok(match self.token_cache.find(token) {
            Some(key) if key.why_invalid().is_none() => Some(key),
            // Let any signed credential reach the core. A revoked agent must be told that it is
            // gone, and a master restored from a backup may have no record of a valid one.
            _ if is_part_of_joining(path) && self.token_cache.has_issued(token) => {
                Some(TokenHandle::fixed(agent_credential_record(token)))
            }
            invalid_or_none => invalid_or_none,
        })
    }

    /// The best guess without a leader, for the few paths that work then. Nothing is applied
    /// meanwhile, so the Raft log may be newer than the cache. A token that is in neither may be
    /// newer still, so it is not reported as unknown.
    fn last_known(&self, token: &Token, path: &str) -> Result<TokenHandle, Status> {
        let group =
            self.group.as_ref().filter(|_| works_without_leader(path)).ok_or_else(cannot_verify)?;
        let applied = self.token_cache.find(token);
        // No later write makes a token valid again.
        if let Some(invalid) = applied.clone().filter(|it| it.why_invalid().is_some()) {
            return Ok(invalid);
        }
        let name = format!("{TOKEN_PREFIX}{}", token.id());
        let logged = group.last_logged(name.as_bytes()).map_err(|_| cannot_verify())?;
        let logged = logged.and_then(|value| token_in(name.as_bytes(), &value));
        logged
            .filter(|it| it.hash == token.hash() && !self.token_cache.is_withdrawn(it))
            .map(TokenHandle::fixed)
            .or(applied)
            .ok_or_else(cannot_verify)
    }
}
