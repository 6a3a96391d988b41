//! What a page handler is given for one request, and the error page that it can return.

use std::sync::Arc;

use allot_master::extension::Caller;
use allot_model::{Grant, Invalid, Refusal, RefusalKind};
use axum::extract::{FromRequestParts, Path};
use axum::http::StatusCode;
use axum::http::request::Parts;
use maud::{Markup, html};

use crate::html::format::sentence;
use crate::html::layout::Page;
use crate::html::listing::Params;
use crate::source::Source;
use crate::source::permits::Permit;

pub struct PageContext {
    pub source: Arc<Source>,
    /// On a detail page, the name or id from the path.
    pub name: String,
    pub params: Params,
    /// `None` on a master without credentials.
    pub grant: Option<Arc<Grant>>,
}

impl PageContext {
    /// The permit must be held while the page is rendered.
    pub async fn of(source: Arc<Source>, request: &mut Parts) -> Result<(Self, Permit), PageError> {
        let name = Option::<Path<String>>::from_request_parts(request, &()).await;
        let name = name.map_err(|_| PageError::bad_url("the name in it is not UTF-8"))?;
        let caller = request.extensions.get::<Caller>();
        let caller = caller.ok_or_else(|| {
            PageError::new(StatusCode::FORBIDDEN, "the request was not authenticated")
        })?;
        let name = name.map(|it| it.0).unwrap_or_default();
        let grant = caller.grant().cloned();
        let permit = source.page_permits.acquire(grant.as_deref())?;
        Ok((Self { source, name, params: Params::of(&request.uri)?, grant }, permit))
    }
}

#[derive(Debug)]
pub struct PageError {
    pub status: StatusCode,
    pub message: String,
    /// Where the reader may find what they came for.
    pub link: Option<Markup>,
}

impl PageError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), link: None }
    }

    /// Sends the reader to another page. The message is its address.
    pub fn moved(address: String) -> Self {
        Self::new(StatusCode::SEE_OTHER, address)
    }

    pub fn bad_url(why: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why)
    }

    pub fn page(&self) -> Page {
        let title = match self.status {
            StatusCode::NOT_FOUND => "Not found",
            StatusCode::BAD_REQUEST => "This address cannot be read",
            StatusCode::CONFLICT => "The name is ambiguous",
            StatusCode::FORBIDDEN => "Not allowed",
            StatusCode::UNPROCESSABLE_ENTITY => "Too much for one page",
            _ => "Not available now",
        };
        let body = html! {
            section.card.problem {
                h1 { (title) }
                p { (sentence(&self.message)) }
                @if let Some(link) = &self.link { p { (link) } }
                p { a href=(crate::PATH) { "Go to the overview" } }
            }
        };
        // Only a server error may go away, so only then does the page keep refreshing.
        Page { is_live: self.status.is_server_error(), ..Page::new(title, body) }
    }
}

impl From<Refusal> for PageError {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.kind {
            RefusalKind::Invalid => StatusCode::BAD_REQUEST,
            RefusalKind::NotFound => StatusCode::NOT_FOUND,
            RefusalKind::Conflict => StatusCode::CONFLICT,
            RefusalKind::Denied | RefusalKind::Unauthenticated => StatusCode::FORBIDDEN,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, refusal.message)
    }
}

impl From<tonic::Status> for PageError {
    fn from(status: tonic::Status) -> Self {
        let other = || Self::new(StatusCode::SERVICE_UNAVAILABLE, status.message());
        allot_proto::refusal_of(&status).map_or_else(other, Self::from)
    }
}

impl From<Invalid> for PageError {
    fn from(invalid: Invalid) -> Self {
        Refusal::from(invalid).into()
    }
}

impl From<allot_sdk::Error> for PageError {
    fn from(error: allot_sdk::Error) -> Self {
        match error {
            allot_sdk::Error::Refused(refusal) => refusal.into(),
            allot_sdk::Error::Invalid(invalid) => invalid.into(),
            other => Self::new(StatusCode::SERVICE_UNAVAILABLE, other.to_string()),
        }
    }
}
