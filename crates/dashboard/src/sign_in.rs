//! Signing in, which exchanges a token for a session cookie, and signing out. A browser that
//! follows the leader to another hostname exchanges a handover for the cookie instead.

use std::collections::HashMap;
use std::sync::Arc;

use allot_master::extension::{Caller, sign_out_cookie, sign_out_receipt};
use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderName, StatusCode, Uri, header};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use maud::html;

use crate::PATH;
use crate::html::format::sentence;
use crate::html::layout;
use crate::source::Source;

pub const SIGN_IN: &str = "/ui/sign-in";
pub const SIGN_OUT: &str = "/ui/sign-out";

/// Where to go after signing in. Only dashboard pages are allowed, to prevent an open redirect.
fn destination(wanted: &str) -> &str {
    let is_plain = wanted.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    let path = wanted.split('?').next().unwrap_or_default().to_ascii_lowercase();
    let climbs = path.replace("%2e", ".").contains("/..");
    if is_plain && !climbs && wanted.starts_with(PATH) && !path.starts_with("/ui/sign-") {
        wanted
    } else {
        PATH
    }
}

pub async fn ask(State(source): State<Arc<Source>>, uri: Uri) -> Response {
    let next = destination(uri.query().unwrap_or_default());
    match source.leader.config().credentials {
        Some(_) => form(next, None),
        None => Redirect::to(next).into_response(),
    }
}

pub async fn submit(State(source): State<Arc<Source>>, body: Bytes) -> Response {
    let fields: HashMap<String, String> = serde_urlencoded::from_bytes(&body).unwrap_or_default();
    let field = |name| fields.get(name).map_or("", String::as_str);
    let next = destination(field("next"));
    if let Some(ticket) = fields.get("ticket") {
        let cookie = source.handovers.as_ref().and_then(|it| it.redeem(ticket, field("receipt")));
        // A cookie that the browser already has for this host may be somebody else's.
        let Some(cookie) = cookie else {
            return (remove_cookies(), StatusCode::FORBIDDEN).into_response();
        };
        return (set_cookies(&source, cookie), StatusCode::NO_CONTENT).into_response();
    }
    match source.leader.sign_in(field("token")) {
        Ok(cookie) => (set_cookies(&source, cookie), Redirect::to(next)).into_response(),
        Err(refusal) => (StatusCode::FORBIDDEN, form(next, Some(&refusal.message))).into_response(),
    }
}

/// The headers that set the session cookie and its receipt.
fn set_cookies(source: &Source, cookie: String) -> AppendHeaders<Vec<(HeaderName, String)>> {
    let receipt = source.handovers.as_ref().and_then(|it| it.receipt(&cookie));
    AppendHeaders([cookie].into_iter().chain(receipt).map(|it| (header::SET_COOKIE, it)).collect())
}

fn remove_cookies() -> AppendHeaders<[(HeaderName, String); 2]> {
    AppendHeaders([sign_out_cookie(), sign_out_receipt()].map(|it| (header::SET_COOKIE, it)))
}

/// If the session cannot be ended, the browser keeps its cookie, which it needs to try again.
pub async fn leave(
    State(source): State<Arc<Source>>,
    Extension(caller): Extension<Caller>,
) -> Response {
    let Err(refusal) = source.leader.sign_out(&caller).await else {
        return (remove_cookies(), Redirect::to(SIGN_IN)).into_response();
    };
    let body = html! {
        main.gate {
            form.card method="post" action=(SIGN_OUT) {
                (layout::brand())
                h1 { "You are still signed in" }
                p.notice.bad role="alert" { (sentence(&refusal.message)) }
                button.primary { "Sign out" }
            }
        }
    };
    (StatusCode::SERVICE_UNAVAILABLE, layout::sign_in(body)).into_response()
}

fn form(next: &str, refusal: Option<&str>) -> Response {
    let body = html! {
        main.gate {
            form.card method="post" action=(SIGN_IN) {
                (layout::brand())
                h1 { "Sign in" }
                @if let Some(why) = refusal {
                    p.notice.bad #refusal role="alert" { (sentence(why)) }
                }
                // The script says why an earlier sign-in has ended.
                p.notice.warn #ended role="status" hidden {}
                label for="token" { "Token" }
                input #token type="password" name="token" required autofocus
                    autocomplete="current-password"
                    aria-describedby=[refusal.map(|_| "refusal")];
                input #next type="hidden" name="next" value=(next);
                button.primary { "Sign in" }
                p.quiet {
                    "An admin can make you one with "
                    code { "allot token create NAME --kind read-only" }
                }
            }
        }
    };
    layout::sign_in(body).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signing_in_leads_only_to_the_dashboards_own_pages() {
        for own in ["/ui/tasks?q=a%20b&page=2", "/ui/roles/eng/web", "/ui/tasks?q=/.."] {
            assert_eq!(destination(own), own);
        }
        for other in [
            "",
            "//example.org/ui/",
            "https://example.org/ui/",
            "/ui/../metrics",
            "/ui/%2E./metrics",
            "/ui/\\..\\metrics",
            "/ui/a\r\nb",
            SIGN_OUT,
        ] {
            assert_eq!(destination(other), PATH, "{other:?}");
        }
    }
}
