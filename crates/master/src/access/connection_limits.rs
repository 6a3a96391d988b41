//! The layer after authentication. It refuses local users who are not allowed, and counts each
//! connection against the principal that calls on it.
//!
//! A connection that is counted is "held". When connections run short, the server closes those that
//! nobody holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, ready};

use allot_model::{Principal, TokenKind};
use allot_proto::connections::{Class, Connection, Holder};
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Version, header};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::Status;

use super::Caller;
use super::rate_limits::AGENT_STREAMS;
use super::rules::{MONITORS, Rule, any_rule_for, rule_for};
use crate::body::intercept;
use crate::extension::Extension;
use crate::{Config, layers};

/// Limits on open calls without a token: for one anonymous connection, and for all connections of
/// one principal.
const OPEN_CALLS: usize = 8;
const PRINCIPALS_OPEN_CALLS: usize = 64;

/// The connection that a request came on. A request from within this process has none.
#[derive(Clone)]
pub(crate) struct ClientConnection {
    connection: Connection,
    /// Why the local user behind it is refused, on a master without credentials.
    user_refusal: Option<Arc<str>>,
    open_calls: Arc<Mutex<Arc<Semaphore>>>,
}

pub(super) struct ConnectionLimits {
    has_credentials: bool,
    max_connections: usize,
    extensions: Vec<Arc<dyn Extension>>,
    /// Each principal's slots for calls without a token. The number of tokens bounds the map.
    open_calls: Mutex<HashMap<Principal, Arc<Semaphore>>>,
}

impl ClientConnection {
    pub(crate) fn new(connection: Connection, user_refusal: Option<String>) -> Self {
        let open_calls = Arc::new(Mutex::new(Semaphore::new(OPEN_CALLS).into()));
        Self { connection, user_refusal: user_refusal.map(Into::into), open_calls }
    }
}

fn unlimited(class: Class, name: &str) -> Holder {
    Holder { class, name: name.into(), most: usize::MAX }
}

impl ConnectionLimits {
    pub(super) fn new(config: &Config, has_credentials: bool) -> Arc<Self> {
        Arc::new(Self {
            has_credentials,
            max_connections: config.max_connections as usize,
            extensions: config.extensions.clone(),
            open_calls: Mutex::default(),
        })
    }

    /// Counts the connection against the caller until the caller's token ends.
    fn hold_for(&self, caller: &Caller, remote: &ClientConnection) -> Result<(), String> {
        let Some(grant) = caller.grant().filter(|_| !remote.connection.is_held()) else {
            return Ok(());
        };
        let name = grant.principal.as_str();
        let holder = match grant.kind {
            TokenKind::Admin => unlimited(Class::Admin, name),
            TokenKind::Agent if caller.has_join_token() => unlimited(Class::Worker, name),
            TokenKind::Agent => Holder { most: AGENT_STREAMS, ..unlimited(Class::Worker, name) },
            TokenKind::Discovery => {
                let name = format!("{name}'s tasks");
                Holder { most: self.max_connections, ..unlimited(Class::Tenant, &name) }
            }
            _ => Holder { class: Class::Tenant, name: name.into(), most: self.max_connections },
        };
        if !remote.connection.hold(&holder)? {
            return Ok(());
        }
        if holder.class == Class::Tenant {
            let mut shared = self.open_calls.lock();
            let shared = shared.entry(grant.principal.clone());
            *remote.open_calls.lock() =
                shared.or_insert_with(|| Semaphore::new(PRINCIPALS_OPEN_CALLS).into()).clone();
        }
        let connection = remote.connection.clone();
        let token_ended = caller.clone().token_ended();
        tokio::spawn(async move { connection.release_at(token_ended).await });
        Ok(())
    }
}

pub(super) async fn layer(
    State(connection_limits): State<Arc<ConnectionLimits>>,
    request: Request,
    next: Next,
) -> Response {
    let Some(remote) = request.extensions().get::<ClientConnection>().cloned() else {
        return next.run(request).await;
    };
    let path = request.uri().path();
    let rule = any_rule_for(path, &connection_limits.extensions);
    if let Some(why) = &remote.user_refusal {
        // A refused user may still read health and metrics, and its tasks may read discovery.
        let is_task = request.extensions().get::<Caller>().is_some_and(|it| it.is_task);
        if rule_for(path) == Some(Rule::Anyone) || rule == Some(MONITORS) || is_task {
            return serve_anonymously(&remote, request, next).await;
        }
        return layers::refuse(request.headers(), Status::permission_denied(&**why));
    }
    let held = match (rule, request.extensions().get::<Caller>()) {
        (None, _) | (_, None) => return serve_anonymously(&remote, request, next).await,
        // A fixed handle is never revoked, so a shut-out agent would hold its connections for ever.
        // A task's expires by itself.
        (_, Some(caller))
            if caller.token.as_ref().is_some_and(|it| it.key.is_fixed())
                && caller.grant().is_some_and(|it| it.kind != TokenKind::Discovery) =>
        {
            return serve_anonymously(&remote, request, next).await;
        }
        (_, Some(caller)) if caller.grant().is_some() => {
            connection_limits.hold_for(caller, &remote)
        }
        (Some(Rule::Peers), _) => {
            remote.connection.hold(&unlimited(Class::Admin, "the group")).map(drop)
        }
        _ if connection_limits.has_credentials => {
            return serve_anonymously(&remote, request, next).await;
        }
        _ if path == "/allot.v1.AgentLink/Session" => {
            remote.connection.hold(&unlimited(Class::Worker, "the fleet of agents")).map(drop)
        }
        _ if remote.connection.is_held() => Ok(()),
        _ => return serve_and_hold(remote.connection, request, next).await,
    };
    match held {
        Ok(()) => next.run(request).await,
        Err(why) => too_many(request.headers(), request.version(), &why),
    }
}

fn too_many(headers: &HeaderMap, version: Version, why: &str) -> Response {
    let mut response = layers::refuse(headers, Status::resource_exhausted(why));
    if version < Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn serve_anonymously(remote: &ClientConnection, request: Request, next: Next) -> Response {
    let open_calls = remote.open_calls.lock().clone();
    let Ok(permit) = open_calls.try_acquire_owned() else {
        let why = "too many calls without a token are open; wait for them to finish";
        return too_many(request.headers(), request.version(), why);
    };
    // The call is open for as long as the body of its answer lives.
    let keep_permit = move |error| {
        let _ = &permit;
        error
    };
    next.run(request).await.map(|body| Body::new(body.map_err(keep_permit)))
}

/// On a master without credentials, a connection is held once it has sent a whole request or got an
/// answer. If the limit is reached it is still served, but may be closed.
async fn serve_and_hold(connection: Connection, request: Request, next: Next) -> Response {
    connection.unmeter();
    if request.body().is_end_stream() {
        hold_for_user(&connection);
    }
    let request = request.map(|body| {
        let connection = connection.clone();
        intercept(body, move |mut body, cx| {
            let frame = ready!(body.as_mut().poll_frame(cx));
            if frame.is_none() || body.is_end_stream() {
                hold_for_user(&connection);
            }
            Poll::Ready(frame)
        })
    });
    let response = next.run(request).await;
    hold_for_user(&connection);
    response
}

fn hold_for_user(connection: &Connection) {
    let _ = connection.hold(&unlimited(Class::Admin, "the allowed users"));
}
