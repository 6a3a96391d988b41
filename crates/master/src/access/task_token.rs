//! The token with which a task reads discovery: `allot-task.CLAIM.SIGNATURE`.
//!
//! The claim names one launch of a task, and the task's owner. Nothing is stored, since any master
//! can check the signature. The token is valid for as long as the core has that task as live.

use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::Origin;
use allot_model::{Grant, OfferId, Principal, TaskId, TokenKind, TokenRecord};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use parking_lot::RwLock;
use tonic::Status;

use super::token_cache::TokenHandle;
use super::{Caller, wall_clock};
use crate::engine_handle::{EngineHandle, stopping};
use crate::secrets::Keyring;

pub(super) const PREFIX: &str = "allot-task.";

/// A call, and the hold on its connection, end this long after the task was found to be live.
const CHECKED_FOR: Duration = Duration::from_secs(60);
/// The principal whose limits apply to a task that was started before the cluster had credentials.
const NO_OWNER: &str = "tasks-without-owner";

/// `None` if the keyring has no key.
pub(crate) fn issue(keyring: &Keyring, task: &TaskId, origin: &Origin) -> Option<String> {
    let owner = origin.principal.as_ref().map_or("", Principal::as_str);
    // A task's id can be used again once the master has forgotten it, but an offer's cannot.
    let claim = format!("{task} {} {owner}", origin.offer);
    let signature = keyring.sign(claim.as_bytes())?;
    Some(format!("{PREFIX}{}.{}", BASE64.encode(claim), BASE64.encode(signature)))
}

fn verify(keyring: &Keyring, text: &str) -> Option<(TaskId, OfferId, Option<Principal>)> {
    let (claim, signature) = text.strip_prefix(PREFIX)?.split_once('.')?;
    let claim = BASE64.decode(claim).ok()?;
    if !keyring.has_signed(&claim, &BASE64.decode(signature).ok()?) {
        return None;
    }
    let mut words = str::from_utf8(&claim).ok()?.split(' ');
    Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?, words.next()?.parse().ok()))
}

/// What a token with a valid signature names.
pub(super) struct Launch {
    task: TaskId,
    offer: OfferId,
    grant: Arc<Grant>,
}

pub(super) struct TaskTokens {
    keyring: Arc<Keyring>,
    /// The engine of this master's latest leader term.
    engine: RwLock<Option<EngineHandle>>,
}

impl TaskTokens {
    pub fn new(keyring: Arc<Keyring>) -> Self {
        Self { keyring, engine: RwLock::default() }
    }

    pub fn set_engine(&self, engine: EngineHandle) {
        *self.engine.write() = Some(engine);
    }

    /// Checks the signature, and returns a token of the kind discovery that stands for the text.
    /// The caller must apply the rate limits, and then call [`Self::check_live`].
    pub fn find(&self, text: &str) -> Result<(TokenHandle, Launch), Status> {
        let (task, offer, owner) = verify(&self.keyring, text).ok_or_else(|| {
            Status::unauthenticated("the task's token is cut short, or is not from this cluster")
        })?;
        let principal = owner.unwrap_or_else(|| NO_OWNER.parse().expect("a valid name"));
        let grant = Arc::new(Grant::new(principal, TokenKind::Discovery));
        let launch = Launch { task, offer, grant: grant.clone() };
        let now = wall_clock();
        let token = TokenHandle::fixed(TokenRecord {
            id: "task".parse().expect("a valid id"),
            hash: Default::default(),
            grant,
            created_at: now,
            expires_at: Some(now + CHECKED_FOR),
            revoked: false,
            agent: None,
            ended_sessions: Default::default(),
        });
        Ok((token, launch))
    }

    pub async fn check_live(&self, Launch { task, offer, grant }: Launch) -> Result<(), Status> {
        let engine = self.engine.read().clone().ok_or_else(stopping)?;
        let engine = engine.of(&Caller::internal(Some(grant)));
        let id = task.clone();
        if engine.read(move |at| Ok(at.core.may_read_discovery(&id, offer))).await? {
            return Ok(());
        }
        let why = format!("task {task} is not running, so its token is no longer valid");
        Err(Status::unauthenticated(why))
    }
}
