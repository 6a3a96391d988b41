//! Who is calling, whether it may, and how much. Every door, gRPC or HTTP, has the same guard.

mod auth;
mod connection_limits;
mod cross_site;
mod lookup;
mod rate_limits;
mod request_memory;
mod rules;
mod session_cookie;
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
pub use self::session_cookie::sign_out_cookie;
use self::token_cache::TokenHandle;
pub(crate) use self::token_cache::{TokenCache, agent_credential_record, wall_clock};

/// What the guard has found out, as it leaves it in a request. The default is anyone, on a master
/// without credentials.
#[derive(Clone, Default)]
pub struct Caller {
    grant: Option<Arc<Grant>>,
    token: Option<PresentedToken>,
    /// It runs in this process, and is neither paced nor cut off.
    pub(crate) is_internal: bool,
}

#[derive(Clone)]
struct PresentedToken {
    key: TokenHandle,
    rate_limiter: Arc<RateLimiter>,
}

impl Caller {
    pub(crate) fn internal(grant: Option<Arc<Grant>>) -> Self {
        Self { grant, token: None, is_internal: true }
    }

    /// Fails if the request has not been through the guard.
    pub(crate) fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        let caller = request.extensions().get::<Self>().cloned();
        caller.ok_or_else(|| Status::internal("this call has passed no guard"))
    }

    /// What its token allows. A master without credentials asks for none.
    pub fn grant(&self) -> Option<&Arc<Grant>> {
        self.grant.as_ref()
    }

    /// The token that it has shown, as that is now.
    pub(crate) fn token(&self) -> Option<TokenRecord> {
        self.token.as_ref().map(|it| it.key.record())
    }

    pub(crate) fn has_join_token(&self) -> bool {
        self.token.as_ref().is_some_and(|it| it.key.is_join_token())
    }

    /// Fails if its token has ended since it was let in.
    pub(crate) fn check_token(&self) -> Result<(), Status> {
        let why = self.token.as_ref().and_then(|it| it.key.why_invalid());
        why.map_or(Ok(()), |why| Err(Status::unauthenticated(why)))
    }

    /// The command, as this caller's.
    pub(crate) fn on_behalf(&self, command: Command) -> Command {
        match self.grant() {
            Some(grant) => Command::As(grant.clone(), Box::new(command)),
            None => command,
        }
    }

    /// Resolves when its token expires or is revoked.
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
