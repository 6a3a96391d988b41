//! Who is calling, whether it may, and how much. Every door, gRPC or HTTP, has the same guard.

mod browsers;
mod buffers;
mod guard;
mod holders;
mod keyring;
mod limits;
mod lookup;
mod passes;
mod rules;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use allot_core::Command;
use allot_model::{Grant, TokenRecord};
use tonic::Status;

pub(crate) use self::guard::Guard;
pub(crate) use self::holders::Remote;
use self::keyring::Key;
pub(crate) use self::keyring::{Keyring, agents_record, wall_clock};
pub(crate) use self::limits::Allowance;
pub use self::passes::sign_out_cookie;

/// What the guard has found out, as it leaves it in a request. The default is anyone, on a master
/// without credentials.
#[derive(Clone, Default)]
pub struct Caller {
    grant: Option<Arc<Grant>>,
    holder: Option<Holder>,
    /// It runs in this process, and is neither paced nor cut off.
    pub(crate) is_within: bool,
}

#[derive(Clone)]
struct Holder {
    key: Key,
    allowance: Arc<Allowance>,
}

impl Caller {
    pub(crate) fn within(grant: Option<Arc<Grant>>) -> Self {
        Self { grant, holder: None, is_within: true }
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
        self.holder.as_ref().map(|it| it.key.record())
    }

    pub(crate) fn has_join_token(&self) -> bool {
        self.holder.as_ref().is_some_and(|it| it.key.is_join_token())
    }

    /// Fails if its token has ended since it was let in.
    pub(crate) fn check_token(&self) -> Result<(), Status> {
        let why = self.holder.as_ref().and_then(|it| it.key.why_void());
        why.map_or(Ok(()), |why| Err(Status::unauthenticated(why)))
    }

    /// The command, as this caller's.
    pub(crate) fn gives(&self, command: Command) -> Command {
        match self.grant() {
            Some(grant) => Command::As(grant.clone(), Box::new(command)),
            None => command,
        }
    }

    /// Resolves when its token expires or is revoked.
    pub async fn cut_off(self) -> Status {
        match self.holder {
            Some(holder) => Status::unauthenticated(holder.key.ended().await),
            None => std::future::pending().await,
        }
    }

    /// Waits until the caller may send a message of this size on a stream.
    pub async fn pace(&self, bytes: usize) {
        if let Some(holder) = &self.holder {
            holder.allowance.spend_on_messages(1, bytes).await;
        }
    }
}
