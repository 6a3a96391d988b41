//! The tokens that this master knows. It follows the stored records, so a follower has them too.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, SystemTime};

use allot_model::records::Record;
use allot_model::{Grant, Time, TokenId, TokenKind, TokenRecord};
use allot_proto::Token;
use allot_store::{Batch, Entry, Sink};
use tokio::sync::watch;

use crate::secrets::Secrets;
use crate::storage::{self, TOKEN_PREFIX};

/// The wall clock may be set, so an expiry is not slept for in one piece.
const CLOCK_CHECK: Duration = Duration::from_secs(60);

pub(crate) fn wall_clock() -> Time {
    SystemTime::now().into()
}

#[derive(Default)]
pub(crate) struct Keyring {
    tokens: RwLock<BTreeMap<TokenId, watch::Sender<TokenRecord>>>,
    /// From the credentials directory. Each holds until a stored record says otherwise.
    first_admins: Vec<TokenRecord>,
}

/// One token, as it is now and from now on.
#[derive(Clone)]
pub(super) struct Key(watch::Receiver<TokenRecord>);

impl Key {
    pub fn grant(&self) -> Arc<Grant> {
        self.0.borrow().grant.clone()
    }

    pub fn why_void(&self) -> Option<String> {
        let token = self.0.borrow();
        let how = match token.revoked {
            true => "has been revoked",
            false => Some("has expired").filter(|_| token.has_expired(wall_clock()))?,
        };
        Some(format!("token {} {how}; ask an admin for another", token.id))
    }

    pub async fn ended(mut self) -> String {
        loop {
            if let Some(why) = self.why_void() {
                return why;
            }
            let left = self.0.borrow().expires_at.map(|at| at.since(wall_clock()).min(CLOCK_CHECK));
            let changed = tokio::time::timeout(left.unwrap_or(Duration::MAX), self.0.changed());
            if let Ok(Err(_)) = changed.await {
                return "the token has been removed".into();
            }
        }
    }
}

impl Keyring {
    pub(crate) fn new(secrets: Option<&Secrets>) -> Self {
        let admin = |(id, hash): &(TokenId, _)| TokenRecord {
            id: id.clone(),
            hash: *hash,
            grant: Arc::new(Grant::new("admin".parse().expect("a valid name"), TokenKind::Admin)),
            created_at: Time::default(),
            expires_at: None,
            revoked: false,
        };
        let first_admins = secrets.iter().flat_map(|it| &it.admins).map(admin).collect();
        Self { tokens: RwLock::default(), first_admins }
    }

    /// Hashes are compared, so the time that this takes says nothing about a secret.
    pub(super) fn find(&self, token: &Token) -> Option<Key> {
        let tokens = self.tokens.read().unwrap_or_else(PoisonError::into_inner);
        let known = tokens.get(&*token.id()).filter(|it| it.borrow().hash == token.hash());
        known.map(|it| Key(it.subscribe()))
    }

    /// For a caller that has proved by other means that it had the token.
    pub(super) fn with_id(&self, id: &str) -> Option<Key> {
        let tokens = self.tokens.read().unwrap_or_else(PoisonError::into_inner);
        tokens.get(id).map(|it| Key(it.subscribe()))
    }

    pub(crate) fn all(&self) -> Vec<TokenRecord> {
        let tokens = self.tokens.read().unwrap_or_else(PoisonError::into_inner);
        tokens.values().map(|it| it.borrow().clone()).collect()
    }

    /// Its record must stay, or the credentials directory would bring the token back.
    pub(crate) fn is_first_admin(&self, id: &TokenId) -> bool {
        self.first_admins.iter().any(|it| it.id == *id)
    }

    /// Starts again from all of the cluster's records.
    pub(crate) fn reset(&self, entries: &[Entry]) {
        let stored = entries.iter().filter_map(|(key, value)| token_in(key, value));
        let all = self.first_admins.iter().cloned().chain(stored);
        let all: BTreeMap<_, _> = all.map(|it| (it.id.clone(), it)).collect();
        self.tokens
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|id, _| all.contains_key(id));
        all.into_values().for_each(|token| self.put(token));
    }

    /// Takes one durable write, to any record.
    pub(crate) fn observe(&self, key: &[u8], value: Option<&[u8]>) {
        let Some(id) = key.strip_prefix(TOKEN_PREFIX.as_bytes()) else { return };
        match value.and_then(|value| token_in(key, value)) {
            Some(token) => self.put(token),
            None => {
                let mut tokens = self.tokens.write().unwrap_or_else(PoisonError::into_inner);
                tokens.remove(&*String::from_utf8_lossy(id));
            }
        }
    }

    pub(super) fn put(&self, token: TokenRecord) {
        let mut tokens = self.tokens.write().unwrap_or_else(PoisonError::into_inner);
        let known =
            tokens.entry(token.id.clone()).or_insert_with(|| watch::Sender::new(token.clone()));
        known.send_replace(token);
    }

    /// A sink that tells this keyring of what it has stored.
    pub(crate) fn following<S: Sink>(self: Arc<Self>, sink: S) -> impl Sink {
        Followed(self, sink)
    }
}

/// One that cannot be read opens nothing, and stops the master that is to lead with it.
fn token_in(key: &[u8], value: &[u8]) -> Option<TokenRecord> {
    key.starts_with(TOKEN_PREFIX.as_bytes()).then_some(())?;
    match storage::decode_record(key, value) {
        Ok(Record::Token(token)) => Some(*token),
        _ => None,
    }
}

struct Followed<S>(Arc<Keyring>, S);

impl<S: Sink> Sink for Followed<S> {
    fn commit(&mut self, batch: Batch) -> Result<(), allot_store::Error> {
        let tokens = batch.writes().filter(|(key, _)| key.starts_with(TOKEN_PREFIX.as_bytes()));
        let tokens: Vec<_> =
            tokens.map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))).collect();
        self.1.commit(batch)?;
        tokens.iter().for_each(|(key, value)| self.0.observe(key, value.as_deref()));
        Ok(())
    }
}
