//! Authentication, authorisation and per-principal limits, for gRPC and HTTP alike.

mod auth;
mod connection_limits;
mod cross_site;
mod lookup;
mod rate_limits;
mod request_memory;
mod rules;
mod session_cookie;
pub(crate) mod task_token;
#[cfg(test)]
mod tests;
mod token_cache;

use std::sync::Arc;

use allot_core::Command;
use allot_model::{Grant, TokenRecord};
use tonic::Status;

pub(crate) use self::auth::AuthLayer;
pub(crate) use self::connection_limits::ClientConnection;
pub(crate) use self::rate_limits::RateLimiter;
pub use self::session_cookie::{Handovers, sign_out_cookie, sign_out_receipt};
use self::token_cache::TokenHandle;
pub(crate) use self::token_cache::{TokenCache, agent_credential_record, wall_clock};

/// Who is calling. The auth layer adds this to each request. The default is an anonymous caller on
/// a master without credentials.
#[derive(Clone, Default)]
pub struct Caller {
    grant: Option<Arc<Grant>>,
    token: Option<PresentedToken>,
    /// The caller runs in this process. It has no rate limit and no token that could end.
    pub(crate) is_internal: bool,
    /// On a master without credentials, the caller has shown a live task's discovery token.
    is_task: bool,
    /// On a path that needs no token, the session whose cookie came with the request.
    session: Option<session_cookie::Session>,
}

#[derive(Clone)]
struct PresentedToken {
    key: TokenHandle,
    rate_limiter: Arc<RateLimiter>,
}

impl Caller {
    pub(crate) fn internal(grant: Option<Arc<Grant>>) -> Self {
        Self { grant, is_internal: true, ..Self::default() }
    }

    /// Fails if the request has not passed the auth layer.
    pub(crate) fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        let caller = request.extensions().get::<Self>().cloned();
        caller.ok_or_else(|| Status::internal("this call was not authenticated"))
    }

    /// What the caller's token allows. `None` on a master without credentials.
    pub fn grant(&self) -> Option<&Arc<Grant>> {
        self.grant.as_ref()
    }

    /// The current record of the caller's token.
    pub(crate) fn token(&self) -> Option<TokenRecord> {
        self.token.as_ref().map(|it| it.key.record())
    }

    pub(crate) fn has_join_token(&self) -> bool {
        self.token.as_ref().is_some_and(|it| it.key.is_join_token())
    }

    /// Fails if the token has expired or been revoked since the call was admitted.
    pub(crate) fn check_token(&self) -> Result<(), Status> {
        let why = self.token.as_ref().and_then(|it| it.key.why_invalid());
        why.map_or(Ok(()), |why| Err(Status::unauthenticated(why)))
    }

    /// Wraps the command, so that the core checks it against this caller's rights.
    pub(crate) fn on_behalf(&self, command: Command) -> Command {
        match self.grant() {
            Some(grant) => Command::As(grant.clone(), Box::new(command)),
            None => command,
        }
    }

    /// Resolves when the caller's token expires or is revoked.
    pub async fn token_ended(self) -> Status {
        match self.token {
            Some(token) => Status::unauthenticated(token.key.ended().await),
            None => std::future::pending().await,
        }
    }

    /// Waits until the caller may send a message of this size on a stream.
    pub async fn pace(&self, bytes: usize) {
        if let Some(token) = &self.token {
            token.rate_limiter.spend_on_messages(1, bytes).await;
        }
    }
}
