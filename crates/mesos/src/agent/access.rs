//! Access control for the agent's Mesos port. It refuses cross-site requests and remote callers.

use std::net::IpAddr;

use allot_agent::gateway::{AgentHandle, is_output};
use allot_model::{Grant, TokenKind};
use allot_proto::connections::Class;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{StatusCode, Uri, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::callers::{Proof, unauthorized};
use super::containers::Sandbox;
use super::{Api, Peer};
use crate::http::Failure;

/// Someone who may read the agent's state.
pub enum Reader {
    /// A user of the agent's machine who needs no token, and reads everything.
    Allowed,
    Holder(Grant),
}

fn header(head: &Parts, name: header::HeaderName) -> Option<&str> {
    head.headers.get(name).map(|it| it.to_str().unwrap_or("?"))
}

fn host(head: &Parts) -> Option<Authority> {
    header(head, header::HOST)?.parse().ok()
}

pub fn refuse_other_sites(head: &Parts) -> Result<(), Failure> {
    let origin =
        header(head, header::ORIGIN).map(|it| it.parse::<Uri>().ok()?.authority().cloned());
    if origin.is_some_and(|origin| origin.is_none() || origin != host(head)) {
        let why = "a page of another site may not call this agent";
        return Err(Failure(StatusCode::FORBIDDEN, why.into()));
    }
    Ok(())
}

/// Prevents DNS rebinding, by which a web page could make its own hostname lead to this machine.
fn require_own_name(agent: &AgentHandle, head: &Parts) -> Result<(), Failure> {
    let names = ["localhost", agent.info().hostname.as_str()];
    let is_own = |host: Authority| {
        host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || names.iter().any(|name| name.eq_ignore_ascii_case(host.host()))
    };
    if header(head, header::HOST).is_none() || host(head).is_some_and(is_own) {
        return Ok(());
    }
    let why = "without a token, this agent answers only to localhost, its hostname or an address";
    Err(Failure(StatusCode::FORBIDDEN, why.into()))
}

/// A bearer token, or the password of HTTP Basic.
fn secret(head: &Parts) -> Option<String> {
    let (scheme, text) = header(head, header::AUTHORIZATION)?.trim().split_once(' ')?;
    match &*scheme.to_ascii_lowercase() {
        "bearer" => Some(text.trim().into()),
        "basic" => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(text.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.into())
        }
        _ => None,
    }
}

fn refuse<T>(status: StatusCode, why: &str) -> Result<T, Failure> {
    Err(Failure(status, why.into()))
}

fn refuse_off_loopback<T>(head: &Parts) -> Result<T, Failure> {
    let mut why = "this port has no TLS, so it answers only on the agent's machine and takes a \
                   token only over loopback; use 'allot logs' and 'allot cp', or a tunnel or a TLS \
                   proxy that ends on that machine"
        .to_owned();
    if head.headers.contains_key(header::AUTHORIZATION) {
        why += ". Revoke the token that you have sent, unless the network is trusted";
    }
    refuse(StatusCode::FORBIDDEN, &why)
}

/// Authenticates a caller of the executor API before its body is read. `None` means that it only
/// runs as some executor's user, and must still be shown to be a process of the executor that it
/// names.
pub async fn proof(api: &Api, peer: &Peer, head: &Parts) -> Result<Option<Proof>, Failure> {
    if !peer.is_local {
        return refuse_off_loopback(head);
    }
    let (proof, is_enough) = match secret(head) {
        Some(secret) => (Proof::Secret(secret), true),
        None => {
            require_own_name(&api.agent, head)?;
            let user = Proof::User(peer.socket.ok_or_else(unauthorized)?.uid);
            if api.allowed_users.denial("this agent", peer.socket).is_none() {
                return Ok(Some(user));
            }
            (user, false)
        }
    };
    if !proof.clone().fits_any_executor(&api.agent).await? {
        return Err(unauthorized());
    }
    Ok(is_enough.then_some(proof))
}

/// Any local user may read the agent's metrics.
pub async fn require_monitor(api: &Api, peer: &Peer, head: &Parts) -> Result<(), Failure> {
    if peer.is_local && secret(head).is_none() {
        return require_own_name(&api.agent, head);
    }
    reader(api, peer, head).await.map(drop)
}

pub async fn reader(api: &Api, peer: &Peer, head: &Parts) -> Result<Reader, Failure> {
    let reader = match secret(head).filter(|_| api.agent.has_credentials()) {
        Some(token) if peer.is_loopback => holder_of(&api.agent, &token).await?,
        None if peer.is_local => allowed_user(api, peer, head)?,
        _ => return refuse_off_loopback(head),
    };
    let kept = match &reader {
        Reader::Allowed => peer.keep_for_reader(Class::Admin, "the list of allowed users"),
        Reader::Holder(grant) => {
            let class = if grant.kind == TokenKind::Admin { Class::Admin } else { Class::Tenant };
            peer.keep_for_reader(class, grant.principal.as_str())
        }
    };
    kept.map(|()| reader).map_err(|why| Failure(StatusCode::TOO_MANY_REQUESTS, why))
}

async fn holder_of(agent: &AgentHandle, token: &str) -> Result<Reader, Failure> {
    let grant = agent.grant_of(token).await?;
    if grant.kind == TokenKind::Agent {
        return refuse(StatusCode::FORBIDDEN, "an agent's token may not read this");
    }
    Ok(Reader::Holder(grant))
}

fn allowed_user(api: &Api, peer: &Peer, head: &Parts) -> Result<Reader, Failure> {
    require_own_name(&api.agent, head)?;
    match api.allowed_users.denial("this agent", peer.socket) {
        None => Ok(Reader::Allowed),
        Some(_) if api.agent.has_credentials() => refuse(
            StatusCode::UNAUTHORIZED,
            "send a token over loopback, as a bearer token or as the password of HTTP Basic",
        ),
        Some(why) => refuse(StatusCode::FORBIDDEN, &why),
    }
}

impl Reader {
    /// The same rules as for the master's reads of output and files. `path` is within the sandbox.
    pub fn require_access(&self, sandbox: &Sandbox, path: &str) -> Result<(), Failure> {
        let (allowed, why) = match self {
            Self::Allowed => return Ok(()),
            Self::Holder(grant) if grant.kind == TokenKind::ReadOnly => {
                (is_output(path), "a read-only token reads only stdout and stderr")
            }
            Self::Holder(grant) => {
                let is_own = sandbox.principal.as_deref() == Some(grant.principal.as_str());
                let why = "the sandbox belongs to another principal";
                (is_own || grant.kind == TokenKind::Admin, why)
            }
        };
        allowed.then_some(()).ok_or_else(|| Failure(StatusCode::FORBIDDEN, why.into()))
    }
}
