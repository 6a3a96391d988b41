//! The tokens that this master knows. The cache mirrors the stored records, so followers have it
//! too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allot_model::records::Record;
use allot_model::{Grant, Time, TokenId, TokenKind, TokenRecord};
use allot_proto::{Hash, Token};
use allot_store::{Batch, Entry, Sink};
use parking_lot::RwLock;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use crate::credential_files::CredentialFiles;
use crate::storage::{self, TOKEN_PREFIX};

/// The longest sleep while waiting for an expiry, because someone may set the wall clock.
const CLOCK_CHECK: Duration = Duration::from_secs(60);

pub(crate) fn wall_clock() -> Time {
    SystemTime::now().into()
}

#[derive(Default)]
pub(crate) struct TokenCache {
    tokens: RwLock<BTreeMap<TokenId, watch::Sender<TokenRecord>>>,
    /// The admin tokens from the credentials directory. A stored record with the same id overrides
    /// one.
    bootstrap_admins: Vec<TokenRecord>,
    /// Signs agents' credentials. All masters of a cluster have the same.
    signer: Option<Hash>,
    turn: Arc<Mutex<()>>,
}

/// The record for an agent's credential, with `agent` not yet filled in. Each agent gets its own
/// principal, so that no machine can use up another's limits.
pub(crate) fn agent_credential_record(credential: &Token) -> TokenRecord {
    let id = credential.id();
    let principal = format!("agent-{id}").parse().expect("hex digits make a valid name");
    TokenRecord {
        id: id.parse().expect("hex digits make a valid id"),
        hash: credential.hash(),
        grant: Arc::new(Grant::new(principal, TokenKind::Agent)),
        created_at: wall_clock(),
        expires_at: None,
        revoked: false,
        agent: None,
        ended_sessions: Default::default(),
    }
}

/// A live view of one token, which sees it revoked or changed.
#[derive(Clone)]
pub(super) struct TokenHandle {
    token: watch::Receiver<TokenRecord>,
    /// Keeps the channel of a fixed handle open, so that its token does not count as removed.
    own: Option<watch::Sender<TokenRecord>>,
}

impl TokenHandle {
    fn following(token: &watch::Sender<TokenRecord>) -> Self {
        Self { token: token.subscribe(), own: None }
    }

    /// A handle for a record that is not in the cache, and so never changes.
    pub fn fixed(record: TokenRecord) -> Self {
        let (sender, token) = watch::channel(record);
        Self { token, own: Some(sender) }
    }

    pub fn is_fixed(&self) -> bool {
        self.own.is_some()
    }

    pub fn record(&self) -> TokenRecord {
        self.token.borrow().clone()
    }

    /// Whether it is a join token, which many agents may share, and not one agent's credential.
    pub fn is_join_token(&self) -> bool {
        let token = self.token.borrow();
        token.grant.kind == TokenKind::Agent && token.agent.is_none() && !self.is_fixed()
    }

    pub fn grant(&self) -> Arc<Grant> {
        self.token.borrow().grant.clone()
    }

    pub fn has_ended_session(&self, until: Time) -> bool {
        self.token.borrow().ended_sessions.contains(until)
    }

    pub fn why_invalid(&self) -> Option<String> {
        let token = self.token.borrow();
        let how = if token.revoked {
            "has been revoked"
        } else {
            Some("has expired").filter(|_| token.has_expired(wall_clock()))?
        };
        Some(format!("token {} {how}; ask an admin for another", token.id))
    }

    pub async fn ended(mut self) -> String {
        loop {
            if let Some(why) = self.why_invalid() {
                return why;
            }
            let left =
                self.token.borrow().expires_at.map(|at| at.since(wall_clock()).min(CLOCK_CHECK));
            let changed = tokio::time::timeout(left.unwrap_or(Duration::MAX), self.token.changed());
            if let Ok(Err(_)) = changed.await {
                return "the token has been removed".into();
            }
        }
    }
}

impl TokenCache {
    pub(crate) fn new(credentials: Option<&CredentialFiles>) -> Self {
        let admin = |(id, hash): &(TokenId, _)| TokenRecord {
            id: id.clone(),
            hash: *hash,
            grant: Arc::new(Grant::new("admin".parse().expect("a valid name"), TokenKind::Admin)),
            created_at: Time::default(),
            expires_at: None,
            revoked: false,
            agent: None,
            ended_sessions: Default::default(),
        };
        let bootstrap_admins = credentials.iter().flat_map(|it| &it.admins).map(admin).collect();
        Self {
            tokens: RwLock::default(),
            bootstrap_admins,
            signer: credentials.map(|it| it.peer.hash()),
            turn: Arc::default(),
        }
    }

    /// Hold this from reading a record until its change is stored, so that no change undoes another.
    pub(crate) async fn turn(&self) -> OwnedMutexGuard<()> {
        self.turn.clone().lock_owned().await
    }

    /// Signing out stores an admin token from the credentials directory. That record must not keep
    /// the token valid once the directory no longer has it.
    pub(super) fn is_withdrawn(&self, token: &TokenRecord) -> bool {
        let is_from_directory =
            token.created_at == Time::default() && token.grant.kind == TokenKind::Admin;
        let has_no_end = !token.revoked && token.expires_at.is_none();
        is_from_directory && has_no_end && !self.is_bootstrap_admin(&token.id)
    }

    /// Compares hashes, so that the time taken reveals nothing about the secret.
    pub(super) fn find(&self, token: &Token) -> Option<TokenHandle> {
        let tokens = self.tokens.read();
        let known = tokens.get(&*token.id()).filter(|it| it.borrow().hash == token.hash());
        known.map(TokenHandle::following)
    }

    /// Skips the check of the secret. Only for a caller that has a signed session cookie.
    pub(super) fn with_id(&self, id: &str) -> Option<TokenHandle> {
        let tokens = self.tokens.read();
        tokens.get(id).map(TokenHandle::following)
    }

    pub(crate) fn record(&self, id: &str) -> Option<TokenRecord> {
        self.with_id(id).as_ref().map(TokenHandle::record)
    }

    /// All tokens except the agents' own credentials.
    pub(crate) fn all(&self) -> Vec<TokenRecord> {
        let tokens = self.tokens.read();
        let records = tokens.values().map(watch::Sender::borrow);
        records.filter(|it| it.agent.is_none()).map(|it| it.clone()).collect()
    }

    /// The credential of the agent that has `key`. `None` on a master without credentials.
    pub(crate) fn issue(&self, key: &[u8]) -> Option<Token> {
        self.signer.as_ref().map(|signer| Token::for_agent(key, signer))
    }

    /// Whether a master of this cluster signed this agent credential, even if it was revoked since.
    pub(super) fn has_issued(&self, token: &Token) -> bool {
        self.signer.as_ref().is_some_and(|signer| token.is_signed_by(signer))
    }

    /// Such a token's record must be kept. Without it, a revoked token would be valid again.
    pub(crate) fn is_bootstrap_admin(&self, id: &TokenId) -> bool {
        self.bootstrap_admins.iter().any(|it| it.id == *id)
    }

    /// Rebuilds the cache from all of the cluster's records.
    pub(crate) fn reset(&self, entries: &[Entry]) {
        let stored = entries.iter().filter_map(|(key, value)| token_in(key, value));
        let stored = stored.filter(|it| !self.is_withdrawn(it));
        let all = self.bootstrap_admins.iter().cloned().chain(stored);
        let all: BTreeMap<_, _> = all.map(|it| (it.id.clone(), it)).collect();
        self.tokens.write().retain(|id, _| all.contains_key(id));
        all.into_values().for_each(|token| self.put(token));
    }

    /// Applies one durable write. Writes to records other than tokens are ignored.
    pub(crate) fn observe(&self, key: &[u8], value: Option<&[u8]>) {
        let Some(id) = key.strip_prefix(TOKEN_PREFIX.as_bytes()) else { return };
        match value.and_then(|value| token_in(key, value)).filter(|it| !self.is_withdrawn(it)) {
            Some(token) => self.put(token),
            None => {
                let mut tokens = self.tokens.write();
                tokens.remove(&*String::from_utf8_lossy(id));
            }
        }
    }

    pub(super) fn put(&self, token: TokenRecord) {
        let mut tokens = self.tokens.write();
        let known =
            tokens.entry(token.id.clone()).or_insert_with(|| watch::Sender::new(token.clone()));
        known.send_replace(token);
    }

    /// Wraps `sink`, so that each commit also updates this cache.
    pub(crate) fn wrap_sink<S: Sink>(self: Arc<Self>, sink: S) -> impl Sink {
        CachingSink(self, sink)
    }
}

/// Decodes a token record. A damaged one grants nothing, and stops a master that tries to lead.
pub(super) fn token_in(key: &[u8], value: &[u8]) -> Option<TokenRecord> {
    key.starts_with(TOKEN_PREFIX.as_bytes()).then_some(())?;
    match storage::decode_record(key, value) {
        Ok(Record::Token(token)) => Some(*token),
        _ => None,
    }
}

struct CachingSink<S>(Arc<TokenCache>, S);

impl<S: Sink> Sink for CachingSink<S> {
    fn commit(&mut self, batch: Batch) -> Result<(), allot_store::Error> {
        let tokens = batch.writes().filter(|(key, _)| key.starts_with(TOKEN_PREFIX.as_bytes()));
        let tokens: Vec<_> =
            tokens.map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))).collect();
        self.1.commit(batch)?;
        tokens.iter().for_each(|(key, value)| self.0.observe(key, value.as_deref()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use allot_proto::store;
    use prost::Message;

    use super::*;

    #[test]
    fn signing_out_does_not_keep_an_admin_token_that_has_left_the_credentials_directory() {
        let mut admin = TokenRecord {
            grant: Arc::new(Grant::new("admin".parse().unwrap(), TokenKind::Admin)),
            created_at: Time::default(),
            ..agent_credential_record(&Token::generate())
        };
        let with = TokenCache { bootstrap_admins: vec![admin.clone()], ..TokenCache::default() };
        admin.ended_sessions.insert(Time::from_micros(2), Time::from_micros(1));
        let key = format!("{TOKEN_PREFIX}{}", admin.id);
        let record = Some(store::record::Record::Token(admin.clone().into()));
        let value = store::Record { record }.encode_to_vec();
        for (cache, expected) in [(with, Some(admin.clone())), (TokenCache::default(), None)] {
            cache.observe(key.as_bytes(), Some(&value));
            assert_eq!(cache.record(admin.id.as_str()), expected);
        }
    }
}
