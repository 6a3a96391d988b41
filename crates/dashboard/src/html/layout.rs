//! What surrounds every page: the head, the navigation, and who is signed in.

use allot_master::extension::Caller;
use axum::http::request::Parts;
use axum::response::Html;
use maud::{DOCTYPE, Markup, html};

use super::assets::ADDRESSES;
use crate::PATH;
use crate::sign_in::SIGN_OUT;

const SECTIONS: [(&str, &str); 10] = [
    ("", "Overview"),
    ("waiting", "Waiting"),
    ("roles", "Roles"),
    ("frameworks", "Frameworks"),
    ("agents", "Agents"),
    ("jobs", "Jobs"),
    ("tasks", "Tasks"),
    ("history", "History"),
    ("usage", "Usage"),
    ("events", "Events"),
];

pub struct Page {
    pub title: String,
    pub body: Markup,
    /// Whether the script keeps it up to date.
    pub is_live: bool,
}

impl Page {
    pub fn new(title: impl ToString, body: Markup) -> Self {
        Self { title: title.to_string(), body, is_live: true }
    }

    /// A page that does not refresh itself.
    pub fn fixed(title: impl ToString, body: Markup) -> Self {
        Self { is_live: false, ..Self::new(title, body) }
    }
}

/// What the script needs to follow the leader to another master.
pub struct Session {
    pub other_masters: Vec<String>,
    /// With the receipt that the browser holds, this signs it in there.
    pub ticket: Option<String>,
}

pub fn brand() -> Markup {
    let [.., icon] = &*ADDRESSES;
    html! { a.brand href=(PATH) { img src=(icon) alt="" width="22" height="22"; "Allot" } }
}

/// The sign-in page, which has a script of its own.
pub fn sign_in(body: Markup) -> Html<String> {
    let [_, _, script, _] = &*ADDRESSES;
    document("Sign in", script, body)
}

fn document(title: &str, script: &str, body: Markup) -> Html<String> {
    let [style, .., icon] = &*ADDRESSES;
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="color-scheme" content="light dark";
                title { (title) " · Allot" }
                link rel="icon" href=(icon);
                link rel="stylesheet" href=(style);
                script type="module" src=(script) {}
            }
            body { (body) }
        }
    };
    Html(document.into_string())
}

pub fn around(page: &Page, request: &Parts, session: &Session) -> Html<String> {
    let section = request.uri.path().split('/').nth(2).unwrap_or_default();
    let grant = request.extensions.get::<Caller>().and_then(Caller::grant);
    let body = html! {
        a.skip href="#main" { "Skip to the content" }
        header.top {
            (brand())
            nav aria-label="Sections" {
                @for (path, name) in SECTIONS {
                    a href={ (PATH) (path) } aria-current=[(path == section).then_some("page")] {
                        (name)
                    }
                }
            }
            .session {
                button #live type="button" hidden { "Live" }
                @if let Some(grant) = grant {
                    form method="post" action=(SIGN_OUT) {
                        span.quiet { (grant.principal) }
                        button { "Sign out" }
                    }
                }
            }
        }
        p #stale role="status" {}
        main #main tabindex="-1" data-live[page.is_live]
            data-masters=(session.other_masters.join(" ")) data-ticket=[&session.ticket] {
            (page.body)
        }
        footer.quiet {
            "Times are in " span #zone { "UTC" } ". " button #switch-zone type="button" hidden {}
        }
    };
    let [_, script, ..] = &*ADDRESSES;
    document(&page.title, script, body)
}
