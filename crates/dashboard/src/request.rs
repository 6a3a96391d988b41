//! One request for a page: who asks for what, and why it may not be shown.

use std::sync::Arc;

use allot_master::extension::Caller;
use allot_model::{Grant, Invalid, Refusal, RefusalKind};
use axum::extract::{FromRequestParts, Path};
use axum::http::StatusCode;
use axum::http::request::Parts;
use maud::html;
use tokio::sync::OwnedSemaphorePermit;

use crate::html::format::sentence;
use crate::html::layout::Page;
use crate::html::listing::Params;
use crate::source::Source;

pub struct PageContext {
    pub source: Arc<Source>,
    /// What the last part of the path names, on a page about one thing.
    pub name: String,
    pub params: Params,
    /// `None` on a master without credentials.
    pub grant: Option<Arc<Grant>>,
}

impl PageContext {
    /// The permits are its place among the pages that are being made.
    pub async fn of(
        source: Arc<Source>,
        request: &mut Parts,
    ) -> Result<(Self, Vec<OwnedSemaphorePermit>), PageError> {
        let name = Option::<Path<String>>::from_request_parts(request, &()).await;
        let name = name.map_err(|_| PageError::bad_url("the name in it is not UTF-8"))?;
        let caller = request.extensions.get::<Caller>();
        let caller =
            caller.ok_or_else(|| PageError::new(StatusCode::FORBIDDEN, "no guard was passed"))?;
        let (name, grant) = (name.map(|it| it.0).unwrap_or_default(), caller.grant().cloned());
        let permits = source.acquire_permits(grant.as_ref().map(|it| &it.principal))?;
        Ok((Self { source, name, params: Params::of(&request.uri)?, grant }, permits))
    }
}

#[derive(Debug)]
pub struct PageError {
    pub status: StatusCode,
    pub message: String,
}

impl PageError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bad_url(why: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why)
    }

    pub fn page(&self) -> Page {
        let title = match self.status {
            StatusCode::NOT_FOUND => "Not found",
            StatusCode::BAD_REQUEST => "This address cannot be read",
            StatusCode::CONFLICT => "Which one?",
            StatusCode::FORBIDDEN => "Not allowed",
            _ => "Not available now",
        };
        let body = html! {
            section.card.problem {
                h1 { (title) }
                p { (sentence(&self.message)) }
                p { a href=(crate::PATH) { "Go to the overview" } }
            }
        };
        // What is missing or wrong stays so. What is busy is worth asking for again.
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
