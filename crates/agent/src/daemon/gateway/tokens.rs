//! Asks the master what a token allows, and caches the answer briefly.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_model::{Grant, RefusalKind};
use allot_proto::v1::GetIdentityRequest;
use allot_proto::v1::access_client::AccessClient;
use allot_proto::{Dialer, FindLeaderError, Token};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::{AgentHandle, HandleError};

/// A revoked or expired token may still be accepted for this long.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);
/// Parallel requests to the master. Each needs a connection of its own.
const QUESTIONS: usize = 2;

pub(super) struct Tokens {
    dialer: Arc<Dialer>,
    /// Only valid tokens are cached, so this cannot outgrow the master's list of tokens.
    known: Mutex<HashMap<String, (Instant, Grant)>>,
    questions: Semaphore,
}

impl Tokens {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, known: Mutex::default(), questions: Semaphore::new(QUESTIONS) }
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, (Instant, Grant)>> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|_, (since, _)| since.elapsed() < REMEMBERED_FOR);
        known
    }

    async fn ask(&self, text: &str) -> Result<Grant, HandleError> {
        let own = self.dialer.credentials();
        let token: Token = text.parse().map_err(|_| HandleError::BadToken)?;
        let _turn = self.questions.acquire().await;
        // Pin the agent's own CA, so that the caller's token cannot choose which master is trusted.
        let token = own.pin(token).map_err(|why| unavailable(&why.to_string()))?;
        let members = self.dialer.members().borrow().clone();
        let dialer =
            Dialer::new(self.dialer.given().clone(), own.clone().with_token(token), &members);
        let leader = dialer.dial().await.map_err(|missed| match missed {
            FindLeaderError::Refused(it) if it.kind == RefusalKind::Busy => {
                unavailable(&it.message)
            }
            FindLeaderError::Refused(_) => HandleError::BadToken,
            FindLeaderError::Unreachable { cause }
            | FindLeaderError::NoLeader { cause, .. }
            | FindLeaderError::Untrusted { cause } => unavailable(&cause),
        })?;
        let identity =
            AccessClient::new(leader.channel()).get_identity(GetIdentityRequest {}).await;
        let identity = identity.map_err(|status| unavailable(status.message()))?.into_inner();
        let grant: Grant =
            identity.grant.and_then(|it| it.try_into().ok()).ok_or(HandleError::BadToken)?;
        self.known().insert(text.into(), (Instant::now(), grant.clone()));
        Ok(grant)
    }
}

fn unavailable(cause: &str) -> HandleError {
    HandleError::Unavailable(format!("the master cannot be asked to check the token: {cause}"))
}

impl AgentHandle {
    /// Whether the cluster has tokens at all.
    pub fn has_credentials(&self) -> bool {
        self.0.tokens.dialer.credentials().has_token()
    }

    /// What a token allows. In a cluster without credentials, every token is refused.
    pub async fn grant_of(&self, token: &str) -> Result<Grant, HandleError> {
        let tokens = &self.0.tokens;
        let known = tokens.known().get(token).map(|(_, grant)| grant.clone());
        match known {
            Some(grant) => Ok(grant),
            None if !self.has_credentials() => Err(HandleError::BadToken),
            None => {
                let answer = timeout(TIMEOUT, tokens.ask(token)).await;
                answer.unwrap_or_else(|_| Err(unavailable("it does not answer")))
            }
        }
    }
}
