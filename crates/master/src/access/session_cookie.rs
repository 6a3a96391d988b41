//! The session cookie that keeps a browser signed in to the dashboard.
//!
//! A browser sends a host's cookies to all of its ports, so other programs on the host may see this
//! one. It therefore holds only a token's id and a signature, and is accepted only for pages.
//!
//! A cookie belongs to one hostname. [`Handovers`] carry a session to another master's.

use std::sync::Arc;
use std::time::Duration;

use allot_model::Time;
use allot_proto::Hash;
use axum::http::{HeaderMap, header};
use ring::hmac;

use super::token_cache::{TokenCache, TokenHandle};
use super::{Caller, wall_clock};

/// The prefix makes a browser accept the cookie only from this exact host, and only over TLS.
const NAME: &str = "__Host-allot";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const RECEIPT_NAME: &str = "__Host-allot-receipt";
/// Longer than a session, so that the sign-in page can say that one has expired.
const RECEIPT_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const TICKET_LIFETIME: Duration = Duration::from_secs(10 * 60);

/// What a signature is for. It is signed with the claim, so that none can stand in for another.
const SESSION: &str = "";
const RECEIPT: &str = "receipt ";
const TICKET: &str = "ticket ";

/// The `Set-Cookie` value that ends a browser's sign-in.
pub fn sign_out_cookie() -> String {
    cookie("", Duration::ZERO)
}

/// The `Set-Cookie` value that removes a session's [receipt](Handovers::receipt).
pub fn sign_out_receipt() -> String {
    receipt_cookie("", Duration::ZERO)
}

fn receipt_cookie(value: &str, lifetime: Duration) -> String {
    format!("{RECEIPT_NAME}={value}; Max-Age={}; Path=/; Secure; SameSite=Lax", lifetime.as_secs())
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

/// `TOKEN_ID.UNTIL.SIGNATURE`.
fn sign(peer: &Hash, purpose: &str, token_id: &str, until: Time) -> String {
    let claim = format!("{token_id}.{}", until.as_micros());
    let signature = hmac::sign(&signer(peer), [purpose, &claim].concat().as_bytes());
    format!("{claim}.{}", hex::encode(signature))
}

/// The token id and the time that were signed for this purpose, unless that time has passed.
fn open<'a>(peer: &Hash, purpose: &str, signed: &'a str, now: Time) -> Option<(&'a str, Time)> {
    let (claim, signature) = signed.rsplit_once('.')?;
    let message = [purpose, claim].concat();
    hmac::verify(&signer(peer), message.as_bytes(), &hex::decode(signature).ok()?).ok()?;
    let (token_id, until) = claim.split_once('.')?;
    let until = Time::from_micros(until.parse().ok()?);
    // A session's purpose is empty, so its claim could otherwise begin with another purpose.
    (now < until && !token_id.contains(' ')).then_some((token_id, until))
}

/// The `Set-Cookie` value that signs a browser in with the token that has this id.
pub(super) fn issue(peer: &Hash, token_id: &str, now: Time) -> String {
    cookie(&sign(peer, SESSION, token_id, now + LIFETIME), LIFETIME)
}

/// One sign-in. It is the same on every master that it is handed over to.
#[derive(Clone)]
pub(super) struct Session {
    token_id: String,
    pub until: Time,
}

impl Session {
    /// Its token, unless that is unknown or the session was signed out.
    pub fn token(&self, token_cache: &TokenCache) -> Option<TokenHandle> {
        token_cache.with_id(&self.token_id).filter(|it| !it.has_ended_session(self.until))
    }
}

/// The token of the request's session cookie, if the session has not ended.
pub(super) fn verify(
    peer: &Hash,
    token_cache: &TokenCache,
    headers: &HeaderMap,
    now: Time,
) -> Option<TokenHandle> {
    read(peer, headers, now)?.token(token_cache)
}

/// The session that the request's cookie names, if the cookie is genuine and not expired.
pub(super) fn read(peer: &Hash, headers: &HeaderMap, now: Time) -> Option<Session> {
    // Other programs on this host may have set cookies that are not ASCII.
    let cookies = headers.get_all(header::COOKIE).iter();
    let cookies = cookies.flat_map(|it| it.as_bytes().split(|&byte| byte == b';'));
    let mut cookies = cookies.filter_map(|it| str::from_utf8(it).ok());
    let value = cookies.find_map(|it| it.trim().strip_prefix(NAME)?.strip_prefix('='))?;
    let (token_id, until) = open(peer, SESSION, value, now)?;
    Some(Session { token_id: token_id.into(), until })
}

/// Carries a browser's session to another master, whose hostname does not get the cookie.
///
/// The page's script cannot read the cookie. It holds a receipt, which says when the session ends,
/// and a ticket, which shows that the session was in use a few minutes ago. Neither opens anything
/// alone. Together they buy a cookie that ends when the first one does.
pub struct Handovers {
    peer: Hash,
    token_cache: Arc<TokenCache>,
}

impl Handovers {
    pub(super) fn new(peer: Hash, token_cache: Arc<TokenCache>) -> Self {
        Self { peer, token_cache }
    }

    /// The `Set-Cookie` value of the receipt for the session that `set_cookie` begins.
    pub fn receipt(&self, set_cookie: &str) -> Option<String> {
        let value = set_cookie.split(['=', ';']).nth(1)?;
        let (token_id, until) = open(&self.peer, SESSION, value, wall_clock())?;
        Some(receipt_cookie(&sign(&self.peer, RECEIPT, token_id, until), RECEIPT_LIFETIME))
    }

    /// A ticket for a caller who has just been admitted with a token or a cookie.
    pub fn ticket(&self, caller: &Caller) -> Option<String> {
        let token = caller.token.as_ref()?.key.record();
        Some(sign(&self.peer, TICKET, token.id.as_str(), wall_clock() + TICKET_LIFETIME))
    }

    /// The `Set-Cookie` value of a session cookie, if both are valid and name the same token, and
    /// the session was not signed out.
    pub fn redeem(&self, ticket: &str, receipt: &str) -> Option<String> {
        self.redeem_at(ticket, receipt, wall_clock())
    }

    fn redeem_at(&self, ticket: &str, receipt: &str, now: Time) -> Option<String> {
        let (token_id, until) = open(&self.peer, RECEIPT, receipt, now)?;
        open(&self.peer, TICKET, ticket, now).filter(|it| it.0 == token_id)?;
        Session { token_id: token_id.into(), until }.token(&self.token_cache)?;
        Some(cookie(&sign(&self.peer, SESSION, token_id, until), until.since(now)))
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{Grant, TokenKind, TokenRecord};

    use super::*;

    fn two_tokens() -> Arc<TokenCache> {
        let token_cache = TokenCache::default();
        for id in ["aa", "bb"] {
            token_cache.put(TokenRecord {
                id: id.parse().unwrap(),
                hash: [0; 32],
                grant: Arc::new(Grant::new(id.parse().unwrap(), TokenKind::ReadOnly)),
                created_at: Time::from_micros(1),
                expires_at: None,
                revoked: false,
                agent: None,
                ended_sessions: Default::default(),
            });
        }
        token_cache.into()
    }

    #[test]
    fn signing_out_ends_the_cookie_and_the_handover_of_that_session_only() {
        let (peer, token_cache, now) = ([1; 32], two_tokens(), Time::from_micros(1));
        let (ended, other) = (now + LIFETIME, now + LIFETIME / 2);
        let mut token = token_cache.record("aa").unwrap();
        token.ended_sessions.insert(ended, now);
        token_cache.put(token);
        let handovers = Handovers::new(peer, token_cache.clone());
        for (id, until, is_open) in [("aa", ended, false), ("aa", other, true), ("bb", ended, true)]
        {
            let signed = |purpose| sign(&peer, purpose, id, until);
            let cookie = format!("{NAME}={}", signed(SESSION)).try_into().unwrap();
            let headers = HeaderMap::from_iter([(header::COOKIE, cookie)]);
            assert_eq!(verify(&peer, &token_cache, &headers, now).is_some(), is_open);
            assert_eq!(
                handovers.redeem_at(&signed(TICKET), &signed(RECEIPT), now).is_some(),
                is_open
            );
        }
    }

    #[test]
    fn a_cookie_is_valid_for_its_lifetime_on_its_own_cluster_and_cannot_be_altered() {
        let (token_cache, now) = (two_tokens(), Time::from_micros(1));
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

    #[test]
    fn a_handover_needs_both_halves_and_never_lengthens_a_session() {
        let peer = [1; 32];
        let start = Time::from_micros(1);
        let later = start + LIFETIME / 2;
        let session = sign(&peer, SESSION, "aa", start + LIFETIME);
        let receipt = sign(&peer, RECEIPT, "aa", start + LIFETIME);
        let ticket = |id, at: Time| sign(&peer, TICKET, id, at + TICKET_LIFETIME);
        let redeem = |ticket: &str, receipt: &str, at| {
            Handovers::new(peer, two_tokens()).redeem_at(ticket, receipt, at)
        };
        let fresh = ticket("aa", later);
        assert_eq!(redeem(&fresh, &receipt, later), Some(cookie(&session, LIFETIME / 2)));
        assert_eq!(redeem(&ticket("aa", start), &receipt, later), None);
        assert_eq!(redeem(&ticket("bb", later), &receipt, later), None);
        assert_eq!(redeem(&ticket("aa", start + LIFETIME), &receipt, start + LIFETIME), None);
        assert_eq!(redeem(&receipt, &receipt, later), None);
        assert_eq!(redeem(&fresh, &fresh, later), None);
        for half in [&receipt, &fresh, &format!("{RECEIPT}{receipt}")] {
            assert_eq!(open(&peer, SESSION, half, later), None);
        }
    }
}
