//! The layer that authenticates, authorises and rate-limits each call, and ends the call when its
//! token expires or is revoked.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use allot_core::Command;
use allot_model::TokenKind;
use allot_proto::{Hash, LEADER_KEY, Token};
use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body::Frame;
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Code, Status};
use tracing::{Instrument, info_span};

use super::connection_limits::{self, ConnectionLimits};
use super::lookup::Lookup;
use super::rate_limits::RateLimits;
use super::request_memory::RequestMemory;
use super::rules::{READERS, Rule, any_rule_for, is_watch, outlives_its_token};
use super::task_token::{self, TaskTokens};
use super::{
    Caller, Handovers, PresentedToken, TokenCache, cross_site, session_cookie, wall_clock,
};
use crate::body::intercept;
use crate::credential_files::CredentialFiles;
use crate::engine_handle::EngineHandle;
use crate::extension::{AccessLevel, Extension};
use crate::replication::Group;
use crate::secrets::Keyring;
use crate::{Config, layers};

const NO_TOKEN: &str = "this master needs a token; give it as ALLOT_TOKEN, as 'Authorization: \
                        Bearer TOKEN', or as the password of HTTP Basic";

pub(crate) struct AuthLayer {
    /// The hash of the token that masters show each other. `None` on a master without credentials.
    peer: Option<Hash>,
    is_local: bool,
    tokens: Lookup,
    task_tokens: TaskTokens,
    limits: RateLimits,
    extensions: Vec<Arc<dyn Extension>>,
    connection_limits: Arc<ConnectionLimits>,
    request_memory: RequestMemory,
}

type TokenEnded = Pin<Box<dyn Future<Output = Status> + Send>>;

impl AuthLayer {
    pub(crate) fn new(
        config: &Config,
        credentials: Option<&CredentialFiles>,
        token_cache: Arc<TokenCache>,
        keyring: Arc<Keyring>,
        group: Option<Arc<Group>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            peer: credentials.map(|it| it.peer.hash()),
            is_local: credentials.is_none() && !config.is_exposed(),
            tokens: Lookup { token_cache, group },
            task_tokens: TaskTokens::new(keyring),
            extensions: config.extensions.clone(),
            limits: RateLimits::new(config.max_call_rate, config.max_streams as usize),
            connection_limits: ConnectionLimits::new(config, credentials.is_some()),
            request_memory: RequestMemory::default(),
        })
    }

    /// Call this at the start of each leader term. Only the core knows whether a task is live.
    pub(crate) fn set_engine(&self, engine: EngineHandle) {
        self.task_tokens.set_engine(engine);
    }

    /// Applies this layer to the routes that `routes` already has, including its fallback.
    pub(crate) fn protect(self: &Arc<Self>, routes: Router) -> Router {
        let connection_limits = middleware::from_fn_with_state(
            self.connection_limits.clone(),
            connection_limits::layer,
        );
        routes.layer((middleware::from_fn_with_state(self.clone(), auth), connection_limits))
    }

    fn access_level(&self, path: &str) -> Option<AccessLevel> {
        self.extensions.iter().find_map(|extension| extension.access_level(path))
    }

    /// The sign-in page, if this request may use a session cookie in place of a token.
    fn sign_in_page(&self, request: &Parts) -> Option<&'static str> {
        let is_page_view = matches!(request.method, Method::GET | Method::HEAD)
            && !layers::is_grpc(&request.headers)
            && !request.headers.contains_key(header::AUTHORIZATION);
        match is_page_view.then(|| self.access_level(request.uri.path()))? {
            Some(AccessLevel::Pages { sign_in }) => Some(sign_in),
            _ => None,
        }
    }

    /// Checks `token`, and returns the `Set-Cookie` value of a session cookie for it.
    pub(crate) fn sign_in(&self, token: &str) -> Result<String, String> {
        let peer = self.peer.ok_or("this master has no credentials, and needs no token")?;
        let token: Token = token.parse().map_err(|_| "the token is malformed or cut short")?;
        let key =
            self.tokens.token_cache.find(&token).ok_or("this cluster does not know the token")?;
        let kind = key.grant().kind;
        match key.why_invalid() {
            Some(why) => Err(why),
            None if READERS.admits(kind) => {
                Ok(session_cookie::issue(&peer, &token.id(), wall_clock()))
            }
            None => Err(format!("a token of the kind {kind} may not view the dashboard")),
        }
    }

    /// Ends the caller's session on every master, if it has one that is still open.
    pub(crate) async fn sign_out(
        &self,
        caller: &Caller,
        engine: EngineHandle,
    ) -> Result<(), Status> {
        let Some(session) = &caller.session else { return Ok(()) };
        self.tokens.catch_up().await?;
        let token_cache = &self.tokens.token_cache;
        let open_token = || session.token(token_cache).filter(|it| it.why_invalid().is_none());
        let Some(grant) = open_token().map(|it| it.grant()) else { return Ok(()) };
        // The path needs no token, so this write has not yet counted against the principal.
        let admitted = self.limits.admit(&grant, false, false).await;
        let _permit = admitted.map_err(Status::resource_exhausted)?;
        let turn = token_cache.turn().await;
        let Some(mut token) = open_token().map(|it| it.record()) else { return Ok(()) };
        token.ended_sessions.insert(session.until, wall_clock());
        let command = Command::EndSession(Box::new(token));
        // The turn is held even if the browser disconnects.
        let stored = tokio::spawn(async move { (engine.command(command, 0).await, turn).0 });
        stored.await.map_err(|_| crate::engine_handle::stopping())?.map(drop)
    }

    /// `None` on a master without credentials.
    pub(crate) fn handovers(&self) -> Option<Handovers> {
        Some(Handovers::new(self.peer?, self.tokens.token_cache.clone()))
    }

    async fn admit(
        &self,
        request: &Parts,
    ) -> Result<(Caller, Option<OwnedSemaphorePermit>), Status> {
        let path = request.uri.path();
        let headers = &request.headers;
        let text = headers.get(header::AUTHORIZATION).map(token_in);
        let task_token = text.iter().flatten().find(|it| it.starts_with(task_token::PREFIX));
        let Some(peer) = self.peer else {
            return self.admit_without_credentials(path, task_token).await;
        };
        let unauthenticated = |why: &str| Status::unauthenticated(why);
        let rule = any_rule_for(path, &self.extensions)
            .ok_or_else(|| Status::unimplemented(layers::NO_SUCH_PATH))?;
        if rule == Rule::Anyone {
            let session = session_cookie::read(&peer, headers, wall_clock());
            return Ok((Caller { session, ..Caller::default() }, None));
        }
        let mut launch = None;
        let key = if let Some(text) = task_token {
            check_kind(rule, TokenKind::Discovery, path)?;
            let found = self.task_tokens.find(text)?;
            launch = Some(found.1);
            found.0
        } else if self.sign_in_page(request).is_some() {
            self.tokens.catch_up().await?;
            let key =
                session_cookie::verify(&peer, &self.tokens.token_cache, headers, wall_clock());
            key.ok_or_else(|| unauthenticated("this browser has not signed in"))?
        } else {
            let text = text.as_ref().ok_or_else(|| unauthenticated(NO_TOKEN))?;
            let token: Token = text
                .as_ref()
                .and_then(|it| it.parse().ok())
                .ok_or_else(|| unauthenticated("the token is malformed or cut short"))?;
            if rule == Rule::Peers && token.hash() == peer {
                return Ok(Default::default());
            }
            let key = match rule {
                Rule::Peers => self.tokens.token_cache.find(&token),
                _ => self.tokens.find(&token, path).await?,
            };
            key.ok_or_else(|| match rule {
                Rule::Peers => unauthenticated(
                    "the masters' peer.token files differ; give all masters credentials from one \
                     'allot init'",
                ),
                _ => unauthenticated("this cluster does not know the token"),
            })?
        };
        if let Some(why) = key.why_invalid() {
            return Err(unauthenticated(&why));
        }
        let grant = key.grant();
        check_kind(rule, grant.kind, path)?;
        let admitted = self.limits.admit(&grant, key.is_join_token(), is_watch(path)).await;
        let (rate_limiter, permit) = admitted.map_err(Status::resource_exhausted)?;
        if let Some(launch) = launch {
            self.task_tokens.check_live(launch).await?;
        }
        let token = Some(PresentedToken { key, rate_limiter });
        Ok((Caller { grant: Some(grant), token, ..Caller::default() }, Some(permit)))
    }

    /// Here a task's token only lets a Unix user who is not otherwise allowed read discovery.
    async fn admit_without_credentials(
        &self,
        path: &str,
        task_token: Option<&String>,
    ) -> Result<(Caller, Option<OwnedSemaphorePermit>), Status> {
        let is_discovery = |_: &_| {
            any_rule_for(path, &self.extensions).is_some_and(|it| it.admits(TokenKind::Discovery))
        };
        let Some(text) = task_token.filter(is_discovery) else { return Ok(Default::default()) };
        self.task_tokens.check_live(self.task_tokens.find(text)?.1).await?;
        Ok((Caller { is_task: true, ..Caller::default() }, None))
    }
}

fn check_kind(rule: Rule, kind: TokenKind, path: &str) -> Result<(), Status> {
    if rule.admits(kind) {
        return Ok(());
    }
    let what = path.trim_start_matches("/allot.v1.");
    Err(Status::permission_denied(format!(
        "this {kind} token may not use {what}; {}",
        rule.needs()
    )))
}

/// Reads a bearer token, or the password of HTTP Basic. The user name is ignored.
fn token_in(authorization: &HeaderValue) -> Option<String> {
    let (scheme, text) = authorization.to_str().ok()?.trim().split_once(' ')?;
    match &*scheme.to_ascii_lowercase() {
        "bearer" => Some(text.trim().into()),
        "basic" => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(text.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.into())
        }
        _ => None,
    }
}

async fn auth(State(auth): State<Arc<AuthLayer>>, request: Request, next: Next) -> Response {
    let cross_site_refusal = cross_site::refusal_reason(&request, auth.is_local);
    let (mut parts, body) = request.into_parts();
    let admitted = match cross_site_refusal {
        Some(why) => Err(Status::permission_denied(why)),
        None => auth.admit(&parts).await,
    };
    let (caller, permit) = match admitted {
        Ok(admitted) => admitted,
        Err(refused) => {
            if let (Code::Unauthenticated, Some(page)) = (refused.code(), auth.sign_in_page(&parts))
            {
                let wanted = parts.uri.path_and_query().map_or("/", |it| it.as_str());
                let headers = [(header::LOCATION, format!("{page}?{wanted}"))];
                return (StatusCode::SEE_OTHER, headers, format!("{}\n", refused.message()))
                    .into_response();
            }
            let mut response = refuse(&parts.headers, refused);
            if response.status() == StatusCode::UNAUTHORIZED
                && auth.access_level(parts.uri.path()).is_some()
            {
                // Some HTTP clients send their password only when they are asked for it.
                let basic = HeaderValue::from_static("Basic realm=\"Allot\"");
                response.headers_mut().insert(header::WWW_AUTHENTICATE, basic);
            }
            return response;
        }
    };
    // Handlers do not need the secrets, and cannot leak what they do not have.
    parts.headers.remove(header::AUTHORIZATION);
    parts.headers.remove(header::COOKIE);
    parts.extensions.insert(caller.clone());
    let body =
        auth.request_memory.charge(caller.grant.as_deref(), body, layers::is_grpc(&parts.headers));
    let headers = parts.headers.clone();
    let request = Request::from_parts(parts, body);
    let Some((grant, permit)) = caller.grant().zip(permit) else { return next.run(request).await };
    let span = info_span!("as", principal = %grant.principal);
    if outlives_its_token(request.uri().path()) {
        return next.run(request).instrument(span).await;
    }
    let mut token_ended: TokenEnded = Box::pin(caller.token_ended());
    tokio::select! {
        response = next.run(request).instrument(span) => {
            response.map(|body| end_with_token(body, layers::is_grpc(&headers), token_ended, permit))
        }
        status = &mut token_ended => refuse(&headers, status),
    }
}

/// An error response, with the headers that tell a client what to try next.
fn refuse(headers: &HeaderMap, status: Status) -> Response {
    let code = status.code();
    let mut response = layers::refuse(headers, status);
    if code == Code::Unavailable {
        // Answer as a follower does: nothing was done, and the caller should find the leader.
        response.headers_mut().insert(LEADER_KEY, HeaderValue::from_static(""));
    } else if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// Ends a response with the status from `token_ended` as soon as that is ready. `permit` is held
/// until the response is dropped.
fn end_with_token(
    body: Body,
    is_grpc: bool,
    token_ended: TokenEnded,
    permit: OwnedSemaphorePermit,
) -> Body {
    let mut token_ended = Some(token_ended);
    intercept(body, move |mut body, cx| {
        let _held_by_the_body = &permit;
        let Some(Poll::Ready(status)) = token_ended.as_mut().map(|it| it.as_mut().poll(cx)) else {
            return body.poll_frame(cx);
        };
        token_ended = None;
        *body = Body::empty();
        if !is_grpc {
            // A browser ignores trailers, and would take a download that is cut short for whole.
            return Poll::Ready(Some(Err(axum::Error::new(status))));
        }
        let mut trailers = HeaderMap::new();
        let written = status.add_header(&mut trailers).map_err(axum::Error::new);
        Poll::Ready(Some(written.map(|()| Frame::trailers(trailers))))
    })
}
