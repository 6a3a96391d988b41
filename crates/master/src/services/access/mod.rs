//! The `Access` service: making, listing and ending tokens.

mod joining;
mod shut_out;

use std::sync::Arc;
use std::time::Duration;

use allot_core::views::PageRequest;
use allot_core::{Command, Done};
use allot_model::{Grant, Time, TokenKind, TokenRecord};
use allot_proto::Token;
use allot_proto::v1::{self, access_server::Access};
use tonic::{Request, Response, Status};
use tracing::info;

use super::{Answer, invalid};
use crate::access::{Caller, TokenCache, wall_clock};
use crate::engine_handle::EngineHandle;

/// The most tokens. At the limit, a new token replaces the oldest expired or revoked one.
const TOKENS: usize = 10_000;
const LONGEST_LIFE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(crate) struct AccessService {
    engine: EngineHandle,
    token_cache: Arc<TokenCache>,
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
        agent: token.agent.map(Into::into),
        grant: Some(Arc::unwrap_or_clone(token.grant).into()),
    }
}

/// Refuses on a master without credentials. Anyone could create an admin token there, and it would
/// still be valid after the cluster was secured.
fn secured_caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    Some(Caller::of(request)?).filter(|it| it.grant().is_some()).ok_or_else(|| {
        Status::failed_precondition(
            "this master has no credentials, so it has no tokens; see 'allot init' and \
             --credentials",
        )
    })
}

/// Refuses to end an admin token unless another remains that never expires.
fn check_an_admin_remains(
    all: &[TokenRecord],
    is_ended: impl Fn(&TokenRecord) -> bool,
    remedy: &str,
) -> Result<(), Status> {
    let now = wall_clock();
    let admins = all.iter().filter(|it| it.grant.kind == TokenKind::Admin && it.is_valid(now));
    let (ended, kept): (Vec<_>, Vec<_>) = admins.partition(|it| is_ended(it));
    if ended.is_empty() || kept.iter().any(|it| it.expires_at.is_none()) {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "the cluster would be left without a lasting admin token; {remedy}"
    )))
}

impl AccessService {
    pub(crate) fn new(engine: EngineHandle, token_cache: Arc<TokenCache>) -> Self {
        Self { engine, token_cache }
    }

    /// Runs `decide` and stores its command, holding the lock even if the caller disconnects.
    async fn store(
        &self,
        caller: Caller,
        decide: impl FnOnce() -> Result<Command, Status>,
    ) -> Result<Done, Status> {
        let turn = self.token_cache.turn().await;
        // The previous change may have revoked this caller's token.
        caller.check_token()?;
        let engine = self.engine.clone();
        let command = caller.on_behalf(decide()?);
        let stored = tokio::spawn(async move { (engine.command(command, 0).await, turn).0 });
        stored.await.map_err(|_| crate::engine_handle::stopping())?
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
        let caller = secured_caller(&request)?;
        let request = request.into_inner();
        let now = wall_clock();
        let grant = Grant::try_from(request.grant.unwrap_or_default()).map_err(invalid)?;
        let secret = Token::generate();
        let token = TokenRecord {
            id: secret.id().parse().map_err(invalid)?,
            hash: secret.hash(),
            grant: Arc::new(grant),
            created_at: now,
            expires_at: request.expires_in_millis.map(|millis| end_after(now, millis)),
            revoked: false,
            agent: None,
            ended_sessions: Default::default(),
        };
        self.store(caller, || {
            let all = self.token_cache.all();
            let invalid_tokens = all
                .iter()
                .filter(|it| !it.is_valid(now) && !self.token_cache.is_bootstrap_admin(&it.id));
            let in_place_of =
                invalid_tokens.min_by_key(|it| it.created_at).filter(|_| all.len() >= TOKENS);
            if all.len() >= TOKENS && in_place_of.is_none() {
                return Err(Status::failed_precondition(format!(
                    "the cluster has its limit of {TOKENS} tokens; revoke one"
                )));
            }
            Ok(Command::StoreToken {
                token: Box::new(token.clone()),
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
        let mut tokens = self.token_cache.all();
        tokens.sort_by_key(|it| it.created_at);
        Ok(Response::new(v1::ListTokensResponse { tokens: tokens.into_iter().map(view).collect() }))
    }

    async fn end_token(&self, request: Request<v1::EndTokenRequest>) -> Answer<v1::TokenView> {
        let caller = secured_caller(&request)?;
        let request = request.into_inner();
        let now = wall_clock();
        let mut ended = None;
        self.store(caller, || {
            // Do not quote the id, in case the user gave a whole token by mistake.
            let token = self.token_cache.record(&request.id);
            let mut token = token
                .ok_or_else(|| Status::not_found("no token has that id; see 'allot token list'"))?;
            if let Some(agent) = &token.agent {
                return Err(Status::failed_precondition(format!(
                    "that is the credential of agent {}; to end it, run 'allot agent shut-out {}'",
                    agent.hostname, agent.id
                )));
            }
            let remedy = "first create one that does not expire";
            check_an_admin_remains(&self.token_cache.all(), |it| it.id == token.id, remedy)?;
            match request.expires_in_millis.map(|millis| end_after(now, millis)) {
                Some(end) => {
                    token.expires_at = Some(token.expires_at.map_or(end, |old| old.min(end)))
                }
                None => token.revoked = true,
            }
            ended = Some(token.clone());
            Ok(Command::StoreToken { token: Box::new(token), is_new: false, in_place_of: None })
        })
        .await?;
        let token = ended.ok_or_else(|| Status::internal("no token was ended"))?;
        info!("token {} is {}", token.id, if token.revoked { "revoked" } else { "to expire" });
        Ok(Response::new(view(token)))
    }

    async fn shut_out_principal(
        &self,
        request: Request<v1::ShutOutPrincipalRequest>,
    ) -> Answer<v1::ShutOutPrincipalResponse> {
        let caller = secured_caller(&request)?;
        shut_out::principal(self, caller, request.into_inner()).await.map(Response::new)
    }

    async fn join_agent(
        &self,
        request: Request<v1::JoinAgentRequest>,
    ) -> Answer<v1::JoinAgentResponse> {
        let caller = secured_caller(&request)?;
        let issued =
            joining::join(&self.engine, &self.token_cache, &caller, request.get_ref()).await?;
        let credential = issued.map(|it| it.reveal()).unwrap_or_default();
        Ok(Response::new(v1::JoinAgentResponse { credential }))
    }

    async fn list_agent_credentials(
        &self,
        request: Request<v1::ListAgentCredentialsRequest>,
    ) -> Answer<v1::ListAgentCredentialsResponse> {
        secured_caller(&request)?;
        let v1::Page { size, token } = request.into_inner().page.unwrap_or_default();
        let request = PageRequest { size: size as usize, token };
        let page = self.engine.read(move |at| Ok(at.core.list_agent_credentials(&request))).await?;
        Ok(Response::new(v1::ListAgentCredentialsResponse {
            credentials: page.items.into_iter().map(view).collect(),
            next_page_token: page.next.unwrap_or_default(),
        }))
    }

    async fn shut_out_agents(
        &self,
        request: Request<v1::ShutOutAgentsRequest>,
    ) -> Answer<v1::ShutOutAgentsResponse> {
        let caller = secured_caller(&request)?;
        shut_out::agents(self, caller, request.into_inner()).await.map(Response::new)
    }
}
