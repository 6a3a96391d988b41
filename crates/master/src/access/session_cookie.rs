//! The session cookie that keeps a browser signed in to the dashboard.
//!
//! A browser sends a host's cookies to all of its ports, so other programs on the host may see this
//! one. It therefore holds only a token's id and a signature, and is accepted only for pages.

use std::time::Duration;

use allot_model::Time;
use allot_proto::Hash;
use axum::http::{HeaderMap, header};
use ring::hmac;

use super::token_cache::{TokenCache, TokenHandle};

/// The prefix makes a browser accept the cookie only from this exact host, and only over TLS.
const NAME: &str = "__Host-allot";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);

/// The `Set-Cookie` value that ends a browser's sign-in.
pub fn sign_out_cookie() -> String {
    cookie("", Duration::ZERO)
}

fn cookie(value: &str, lifetime: Duration) -> String {
    format!(
        "{NAME}={value}; Max-Age={}; Path=/; Secure; HttpOnly; SameSite=Strict",
        lifetime.as_secs()
    )
}

/// All masters of a cluster use the same key, so a cookie survives a restart or a failover.
fn signer(peer: &Hash) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, peer)
}

/// The `Set-Cookie` value that signs a browser in with the token that has this id.
pub(super) fn issue(peer: &Hash, token_id: &str, now: Time) -> String {
    let claim = format!("{token_id}.{}", (now + LIFETIME).as_micros());
    let signature = hex::encode(hmac::sign(&signer(peer), claim.as_bytes()));
    cookie(&format!("{claim}.{signature}"), LIFETIME)
}

/// The token that the request's session cookie names, if the cookie is genuine and not expired.
pub(super) fn verify(
    peer: &Hash,
    token_cache: &TokenCache,
    headers: &HeaderMap,
    now: Time,
) -> Option<TokenHandle> {
    // Other programs on this host may have set cookies that are not ASCII.
    let cookies = headers.get_all(header::COOKIE).iter();
    let cookies = cookies.flat_map(|it| it.as_bytes().split(|&byte| byte == b';'));
    let mut cookies = cookies.filter_map(|it| str::from_utf8(it).ok());
    let value = cookies.find_map(|it| it.trim().strip_prefix(NAME)?.strip_prefix('='))?;
    let (claim, signature) = value.rsplit_once('.')?;
    hmac::verify(&signer(peer), claim.as_bytes(), &hex::decode(signature).ok()?).ok()?;
    let (token_id, until) = claim.split_once('.')?;
    token_cache
        .with_id(token_id)
        .filter(|_| until.parse().is_ok_and(|it| now < Time::from_micros(it)))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use allot_model::{Grant, TokenKind, TokenRecord};

    use super::*;

    #[test]
    fn a_cookie_is_valid_for_its_lifetime_on_its_own_cluster_and_cannot_be_altered() {
        let (token_cache, now) = (TokenCache::default(), Time::from_micros(1));
        for id in ["aa", "bb"] {
            token_cache.put(TokenRecord {
                id: id.parse().unwrap(),
                hash: [0; 32],
                grant: Arc::new(Grant::new(id.parse().unwrap(), TokenKind::ReadOnly)),
                created_at: now,
                expires_at: None,
                revoked: false,
                agent: None,
            });
        }
        let issued = issue(&[1; 32], "aa", now);
        let value = issued.split(';').next().unwrap();
        let principal = |peer, value: &str, at| {
            let cookies = format!("other=é; {value}; last=1").into_bytes().try_into().unwrap();
            let headers = HeaderMap::from_iter([(header::COOKIE, cookies)]);
            verify(&[peer; 32], &token_cache, &headers, at)
                .map(|it| it.grant().principal.to_string())
        };
        assert_eq!(principal(1, value, now + LIFETIME / 2).as_deref(), Some("aa"));
        assert_eq!(principal(1, value, now + LIFETIME), None);
        assert_eq!(principal(2, value, now), None);
        assert_eq!(principal(1, &value.replacen("=aa.", "=bb.", 1), now), None);
        assert_eq!(principal(1, &value.replacen("=aa.", "=aa.9", 1), now), None);
    }
}
