//! Who may call the agent's port: never a page of another site, and from afar only with a token.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use allot_agent::gateway::{Denial, Gateway, Proof, Sandbox};
use allot_model::{Grant, TokenKind};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{StatusCode, Uri, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::Peer;
use crate::http::Failure;

/// Someone who may read the agent's state.
pub enum Reader<'a> {
    /// On the machine of an agent whose master, having no credentials, would show it everything.
    Trusted,
    /// On the agent's machine.
    Local(&'a Peer),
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

/// A page can point a name of its own at this machine, and is then of the same site.
fn require_own_name(agent: &Gateway, head: &Parts) -> Result<(), Failure> {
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

/// What a caller of the executor API has to show. One from afar is checked before its body is read.
pub async fn proof(agent: &Gateway, peer: &Peer, head: &Parts) -> Result<Proof, Failure> {
    let Some(secret) = secret(head) else {
        let uid = peer.uid().await.ok_or(Denial::Impostor)?;
        return require_own_name(agent, head).map(|()| Proof::User(uid));
    };
    let proof = Proof::Secret(secret);
    if peer.is_local() || agent.is_any_executor(proof.clone()).await? {
        return Ok(proof);
    }
    Err(Denial::Impostor.into())
}

pub async fn reader<'a>(
    agent: &Gateway,
    peer: &'a Peer,
    head: &Parts,
) -> Result<Reader<'a>, Failure> {
    let refuse = |status, why: &str| Err(Failure(status, why.into()));
    match (agent.has_credentials(), secret(head)) {
        (true, Some(token)) => match agent.grant_of(&token).await {
            Ok(grant) if grant.kind == TokenKind::Agent => {
                refuse(StatusCode::FORBIDDEN, "an agent's token reads nothing")
            }
            Ok(grant) => Ok(Reader::Holder(grant)),
            Err(Denial::Impostor) => {
                refuse(StatusCode::UNAUTHORIZED, "the token is unknown, expired or revoked")
            }
            Err(denial) => Err(denial.into()),
        },
        (true, None) if peer.is_local() => {
            require_own_name(agent, head).map(|()| Reader::Local(peer))
        }
        (false, _) if peer.is_local() => require_own_name(agent, head).map(|()| Reader::Trusted),
        (true, None) => refuse(
            StatusCode::UNAUTHORIZED,
            "send a token, as a bearer token or as the password of HTTP Basic",
        ),
        (false, _) => refuse(
            StatusCode::FORBIDDEN,
            "this cluster has no credentials, so the agent answers only on its own machine",
        ),
    }
}

impl Reader<'_> {
    /// The same rules as for the master's reads of output and files. `path` is within the sandbox.
    pub async fn require_access(&self, sandbox: &Sandbox, path: &str) -> Result<(), Failure> {
        let (allowed, status, why) = match self {
            Self::Trusted => return Ok(()),
            Self::Local(peer) => {
                let own = std::fs::metadata("/proc/self").map_or(0, |it| it.uid());
                let allowed =
                    peer.uid().await.is_some_and(|it| [0, own, sandbox.uid].contains(&it));
                (allowed, StatusCode::UNAUTHORIZED, "the sandbox is another user's; send a token")
            }
            Self::Holder(grant) if grant.kind == TokenKind::ReadOnly => {
                let why = "a read-only token reads only stdout and stderr";
                (Sandbox::is_output(path), StatusCode::FORBIDDEN, why)
            }
            Self::Holder(grant) => {
                let is_own = sandbox.principal.as_deref() == Some(grant.principal.as_str());
                let why = "the sandbox belongs to another principal";
                (is_own || grant.kind == TokenKind::Admin, StatusCode::FORBIDDEN, why)
            }
        };
        allowed.then_some(()).ok_or_else(|| Failure(status, why.into()))
    }
}
