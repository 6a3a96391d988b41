//! The `Access` service: making, listing and ending tokens.

use std::sync::Arc;
use std::time::Duration;

use allot_core::Command;
use allot_model::{Grant, Time, TokenKind, TokenRecord};
use allot_proto::Token;
use allot_proto::v1::{self, access_server::Access};
use tokio::sync::Mutex;
use tonic::{Request, Response, Status};
use tracing::info;

use super::{Answer, invalid};
use crate::access::{Caller, Keyring, wall_clock};
use crate::inbox::Inbox;

/// Past this many, a new token takes the place of the oldest that is void.
const TOKENS: usize = 10_000;
const LONGEST_LIFE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(crate) struct AccessService {
    inbox: Inbox,
    keyring: Arc<Keyring>,
    /// Each change is judged against the outcome of the one before.
    turn: Arc<Mutex<()>>,
}

fn end_after(now: Time, millis: u64) -> Time {
    now + Duration::from_millis(millis).min(LONGEST_LIFE)
}

fn view(token: TokenRecord) -> v1::TokenView {
    v1::TokenView {
        id: token.id.to_string(),
        created_unix_micros: token.created_at.as_micros(),
        expires_unix_micros: token.expires_at.map(Time::as_micros),
        revoked: token.revoked,
        expired: token.has_expired(wall_clock()),
        grant: Some(Arc::unwrap_or_clone(token.grant).into()),
    }
}

/// Anyone could make an admin's token here, which would still hold once the cluster is secured.
fn secured_caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    Some(Caller::of(request)?).filter(|it| it.grant().is_some()).ok_or_else(|| {
        Status::failed_precondition(
            "this master has no credentials, so it has no tokens; see 'allot init' and --credentials",
        )
    })
}

impl AccessService {
    pub(crate) fn new(inbox: Inbox, keyring: Arc<Keyring>) -> Self {
        Self { inbox, keyring, turn: Arc::default() }
    }

    /// Keeps its turn until the change is stored, even if the caller leaves.
    async fn store(
        &self,
        caller: Caller,
        decide: impl FnOnce() -> Result<Command, Status>,
    ) -> Result<(), Status> {
        let turn = self.turn.clone().lock_owned().await;
        let (inbox, command) = (self.inbox.clone(), caller.gives(decide()?));
        let stored = tokio::spawn(async move { (inbox.command(command, 0).await, turn).0 });
        stored.await.map_err(|_| crate::inbox::stopping())?.map(drop)
    }
}

#[tonic::async_trait]
impl Access for AccessService {
    async fn get_identity(&self, request: Request<v1::GetIdentityRequest>) -> Answer<v1::Identity> {
        let grant = Caller::of(&request)?.grant().map(|it| Grant::clone(it).into());
        Ok(Response::new(v1::Identity { grant }))
    }

    async fn create_token(
        &self,
        request: Request<v1::CreateTokenRequest>,
    ) -> Answer<v1::CreateTokenResponse> {
        let (caller, request, now) =
            (secured_caller(&request)?, request.into_inner(), wall_clock());
        let grant = Grant::try_from(request.grant.unwrap_or_default()).map_err(invalid)?;
        let secret = Token::generate();
        let token = TokenRecord {
            id: secret.id().parse().map_err(invalid)?,
            hash: secret.hash(),
            grant: Arc::new(grant),
            created_at: now,
            expires_at: request.expires_in_millis.map(|millis| end_after(now, millis)),
            revoked: false,
        };
        self.store(caller, || {
            let all = self.keyring.all();
            let void = all.iter().filter(|it| {
                (it.revoked || it.has_expired(now)) && !self.keyring.is_first_admin(&it.id)
            });
            let in_place_of = void.min_by_key(|it| it.created_at).filter(|_| all.len() >= TOKENS);
            if all.len() >= TOKENS && in_place_of.is_none() {
                return Err(Status::failed_precondition(format!(
                    "the cluster has its limit of {TOKENS} tokens; revoke one"
                )));
            }
            Ok(Command::StoreToken {
                token: token.clone(),
                is_new: true,
                in_place_of: in_place_of.map(|it| it.id.clone()),
            })
        })
        .await?;
        info!(
            "the {} token {} of {} is created",
            token.grant.kind, token.id, token.grant.principal
        );
        Ok(Response::new(v1::CreateTokenResponse {
            view: Some(view(token)),
            token: secret.reveal(),
        }))
    }

    async fn list_tokens(
        &self,
        request: Request<v1::ListTokensRequest>,
    ) -> Answer<v1::ListTokensResponse> {
        secured_caller(&request)?;
        let mut tokens = self.keyring.all();
        tokens.sort_by_key(|it| it.created_at);
        Ok(Response::new(v1::ListTokensResponse { tokens: tokens.into_iter().map(view).collect() }))
    }

    async fn end_token(&self, request: Request<v1::EndTokenRequest>) -> Answer<v1::TokenView> {
        let (caller, request, now) =
            (secured_caller(&request)?, request.into_inner(), wall_clock());
        let mut ended = None;
        self.store(caller, || {
            let all = self.keyring.all();
            // The text is not quoted, in case it is a whole token.
            let token = all.iter().find(|it| it.id.as_str() == request.id).cloned();
            let mut token = token
                .ok_or_else(|| Status::not_found("no token has that id; see 'allot token list'"))?;
            let is_admin = |it: &TokenRecord| {
                it.grant.kind == TokenKind::Admin && !it.revoked && !it.has_expired(now)
            };
            if is_admin(&token) && !all.iter().any(|it| is_admin(it) && it.expires_at.is_none() && it.id != token.id) {
                return Err(Status::failed_precondition(
                    "the cluster would be left without a lasting admin token; first create one that does not expire",
                ));
            }
            match request.expires_in_millis.map(|millis| end_after(now, millis)) {
                Some(end) => {
                    token.expires_at = Some(token.expires_at.map_or(end, |old| old.min(end)))
                }
                None => token.revoked = true,
            }
            ended = Some(token.clone());
            Ok(Command::StoreToken { token, is_new: false, in_place_of: None })
        })
        .await?;
        let token = ended.ok_or_else(|| Status::internal("no token was ended"))?;
        info!("token {} is {}", token.id, if token.revoked { "revoked" } else { "to expire" });
        Ok(Response::new(view(token)))
    }
}
