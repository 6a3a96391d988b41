//! Stops a web page of another site from calling the master through the operator's browser.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{Uri, Version, header};

/// Why the request is refused, if it is. `is_local` means that the master has no credentials and
/// listens on loopback.
pub(super) fn refusal_reason(request: &Request, is_local: bool) -> Option<&'static str> {
    let header = |name| request.headers().get(name).map(|it| it.to_str().unwrap_or("?"));
    let host = request.uri().authority().cloned();
    let host = host.or_else(|| header(header::HOST)?.parse::<Authority>().ok());
    let origin = header(header::ORIGIN).map(|it| it.parse::<Uri>().ok()?.authority().cloned());
    if origin.is_some_and(|origin| origin.is_none() || origin != host) {
        return Some("a page of another site may not call this master");
    }
    // DNS rebinding: a site can resolve its own name to loopback. Only HTTP/1 needs the check,
    // because browsers do not speak HTTP/2 without TLS.
    let may_be_rebound =
        is_local && request.version() < Version::HTTP_2 && header(header::HOST).is_some();
    (may_be_rebound && !host.is_some_and(|it| is_loopback(it.host()))).then_some(
        "this master has no credentials, and answers only to localhost or a loopback address",
    )
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|it| it.to_canonical().is_loopback())
}
