//! Downloads over HTTP and HTTPS, as `curl --fail --location` does.
//!
//! This file follows redirects and decides which servers get the password. Errors quote only a
//! URL's host, because the rest may contain a secret.

mod connect;
mod exchange;
mod proxy;
mod tls;
mod url;

use std::io::{self, ErrorKind};

use rustls::pki_types::CertificateDer;

pub(crate) use self::exchange::Response;
use self::url::{Scheme, Url};

const REDIRECTS: usize = 50;

/// What to ask of a URL. The default is a plain GET.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub is_head: bool,
    /// Makes it a POST with this body.
    pub json: Option<&'a str>,
    pub accept: &'a str,
    /// Sent only to the URL's own scheme, host and port.
    pub authorization: Option<&'a str>,
    /// If not zero, asks for the body from this byte on.
    pub offset: u64,
    /// Asks for status 304, and no body, if the file still has this ETag.
    pub unless_etag: Option<&'a str>,
    /// Trusted besides the machine's CAs.
    pub authorities: &'a [CertificateDer<'static>],
    /// Whether the agent itself asks. Like Docker, it uses no proxy for loopback.
    pub is_for_agent: bool,
    /// Whether another server can be asked instead, so that connecting should give up early.
    pub has_fallback: bool,
}

impl Default for Request<'_> {
    fn default() -> Self {
        Self {
            is_head: false,
            json: None,
            accept: "*/*",
            authorization: None,
            offset: 0,
            unless_etag: None,
            authorities: &[],
            is_for_agent: false,
            has_fallback: false,
        }
    }
}

/// Whether the server's certificate was refused.
pub(crate) fn is_untrusted(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied
}

/// Fails unless the server sends the whole file.
pub(super) fn get(address: &str) -> io::Result<Response> {
    whole(send(address, &Request::default())?)
}

/// Fails unless the response has the whole file.
pub(super) fn whole(response: Response) -> io::Result<Response> {
    if matches!(response.status, 200 | 203) { Ok(response) } else { Err(refusal(response)) }
}

/// Fails unless the server accepts the body.
pub(super) fn post(address: &str, json: &str) -> io::Result<Response> {
    let response = send(address, &Request { json: Some(json), ..Request::default() })?;
    if (200..300).contains(&response.status) { Ok(response) } else { Err(refusal(response)) }
}

fn refusal(Response { status, forwarder, .. }: Response) -> io::Error {
    let who = forwarder.map(|it| format!(", or the proxy {it},")).unwrap_or_default();
    io::Error::other(format!("the server{who} answered with status {status}"))
}

/// Returns the first response that is not a redirect, whatever its status.
pub(crate) fn send(address: &str, request: &Request) -> io::Result<Response> {
    let malformed = |why| io::Error::other(format!("its address is malformed: {why}"));
    let first = Url::parse(address).map_err(malformed)?;
    let mut url = first.clone();
    for _ in 0..=REDIRECTS {
        let is_direct = request.is_for_agent && url.endpoint.is_loopback();
        let proxy = proxy::choose(&url, |name| std::env::var(name).ok().filter(|_| !is_direct))?;
        let is_elsewhere = url.origin() != first.origin();
        let authorization = request.authorization.filter(|_| !is_elsewhere);
        let mut response =
            exchange::send(&url, proxy.as_ref(), &Request { authorization, ..*request })?;
        // Other redirects turn a POST into a GET, which would succeed without delivering anything.
        let may_follow = request.json.is_none() || matches!(response.status, 307 | 308);
        let Some(location) = response.location().filter(|_| may_follow) else {
            response.is_from_elsewhere = is_elsewhere;
            return Ok(response);
        };
        url = url.join(location).map_err(|why| {
            io::Error::other(format!("it redirects to an address that is malformed: {why}"))
        })?;
        if first.scheme == Scheme::Https && url.scheme == Scheme::Http {
            return Err(io::Error::other("it redirects from HTTPS to HTTP"));
        }
        if url.login.is_none() && url.origin() == first.origin() {
            url.login.clone_from(&first.login);
        }
    }
    Err(io::Error::other(format!("more than {REDIRECTS} redirects")))
}
