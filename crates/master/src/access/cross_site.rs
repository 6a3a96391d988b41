//! Keeps a web page in the operator's browser from calling the master.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{Uri, Version, header};

/// Why the request is refused, if it is. `is_local` is for a master that trusts whoever reaches
/// it on loopback.
pub(super) fn refusal_reason(request: &Request, is_local: bool) -> Option<&'static str> {
    let header = |name| request.headers().get(name).map(|it| it.to_str().unwrap_or("?"));
    let host = request.uri().authority().cloned();
    let host = host.or_else(|| header(header::HOST)?.parse::<Authority>().ok());
    let origin = header(header::ORIGIN).map(|it| it.parse::<Uri>().ok()?.authority().cloned());
    if origin.is_some_and(|origin| origin.is_none() || origin != host) {
        return Some("a page of another site may not call this master");
    }
    // A page can point its own name at loopback. No browser speaks HTTP/2 without TLS.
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
