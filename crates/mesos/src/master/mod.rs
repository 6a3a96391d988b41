//! The master's side of the Mesos API: its endpoints, and the access level of each.

mod operator;
mod scheduler;

use allot_master::extension::{AccessLevel, Caller, Extension, Leader};
use axum::Router;
use axum::extract::Request;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use std::sync::Arc;

use self::operator::{Operator, Page};
use self::scheduler::Schedulers;
use crate::http::{self, Failure};

/// The scheduler API, the operator API and the read endpoints, for a master's `extensions`.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct MasterApi {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Endpoint {
    Scheduler,
    Redirect,
    Operator,
    Page(Page),
}

const ENDPOINTS: &[(&str, (Endpoint, AccessLevel))] = &[
    ("/api/v1/scheduler", (Endpoint::Scheduler, AccessLevel::Owners)),
    ("/redirect", (Endpoint::Redirect, AccessLevel::Anyone)),
    ("/api/v1", (Endpoint::Operator, AccessLevel::Readers)),
    ("/version", (Endpoint::Page(Page::Version), AccessLevel::Anyone)),
    ("/health", (Endpoint::Page(Page::Health), AccessLevel::Anyone)),
    ("/flags", (Endpoint::Page(Page::Flags), AccessLevel::Readers)),
    ("/state", (Endpoint::Page(Page::State), AccessLevel::Readers)),
    ("/state.json", (Endpoint::Page(Page::State), AccessLevel::Readers)),
    ("/state-summary", (Endpoint::Page(Page::Summary), AccessLevel::Readers)),
    ("/slaves", (Endpoint::Page(Page::Slaves), AccessLevel::Readers)),
    ("/frameworks", (Endpoint::Page(Page::Frameworks), AccessLevel::Readers)),
    ("/tasks", (Endpoint::Page(Page::Tasks), AccessLevel::Readers)),
    ("/tasks.json", (Endpoint::Page(Page::Tasks), AccessLevel::Readers)),
    ("/roles", (Endpoint::Page(Page::Roles), AccessLevel::Readers)),
    ("/roles.json", (Endpoint::Page(Page::Roles), AccessLevel::Readers)),
    ("/metrics/snapshot", (Endpoint::Page(Page::Metrics), AccessLevel::Monitors)),
];

fn endpoint(path: &str) -> Option<(Endpoint, AccessLevel)> {
    http::endpoint(path, "/master", ENDPOINTS)
}

/// The gateway's state for one leadership term.
struct Gateway {
    leader: Leader,
    schedulers: Arc<Schedulers>,
    operator: Operator,
}

impl MasterApi {
    /// With the defaults.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Extension for MasterApi {
    fn access_level(&self, path: &str) -> Option<AccessLevel> {
        endpoint(path).map(|(_, access_level)| access_level)
    }

    fn routes(&self, leader: Leader) -> Router {
        let schedulers = Schedulers::new(leader.clone());
        let operator = Operator::new(leader.clone());
        let gateway = Arc::new(Gateway { leader, schedulers, operator });
        Router::new().fallback(move |request| gateway.clone().serve(request))
    }

    fn path_on_leader<'a>(&self, uri: &'a Uri) -> &'a str {
        match endpoint(uri.path()) {
            Some((Endpoint::Redirect, _)) => "",
            _ => uri.path_and_query().map_or("/", |it| it.as_str()),
        }
    }
}

impl Gateway {
    async fn serve(self: Arc<Self>, request: Request) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let found = endpoint(head.uri.path()).zip(head.extensions.get::<Caller>().cloned());
        let ((endpoint, _), caller) =
            found.ok_or_else(|| Failure(StatusCode::NOT_FOUND, "no such endpoint".into()))?;
        match endpoint {
            Endpoint::Scheduler => self.schedulers.serve(caller, head, body).await,
            Endpoint::Operator => self.operator.call(caller, &head, body).await,
            Endpoint::Page(page) => self.operator.page(page, &head).await,
            Endpoint::Redirect => {
                let location = [(header::LOCATION, format!("//{}", self.leader.address()))];
                Ok((StatusCode::TEMPORARY_REDIRECT, location).into_response())
            }
        }
    }
}
