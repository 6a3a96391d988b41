//! The agent's side of the Mesos API. This file routes requests, and `gateway` plugs into the
//! agent.

mod access;
mod callers;
mod containers;
mod executor;
mod files;
mod gateway;
mod metrics;
mod peer;
mod server;
mod state;
mod stream;

use std::time::Instant;

use allot_agent::gateway::{AgentHandle, HandleError};
use allot_proto::UserIds;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

use self::callers::SocketSearch;
pub use self::gateway::AgentApi;
use self::peer::Peer;
use crate::http::{self, Failure};
use crate::translate::cluster::AGENT_PROCESS;

#[derive(Clone, Copy)]
enum Endpoint {
    Executor,
    Operator,
    Health,
    Version,
    State,
    Statistics,
    Metrics,
    Files(files::Endpoint),
}

const ENDPOINTS: &[(&str, Endpoint)] = &[
    ("/api/v1/executor", Endpoint::Executor),
    ("/api/v1", Endpoint::Operator),
    ("/health", Endpoint::Health),
    ("/version", Endpoint::Version),
    ("/state", Endpoint::State),
    ("/monitor/statistics", Endpoint::Statistics),
    ("/metrics/snapshot", Endpoint::Metrics),
    ("/files/debug", Endpoint::Files(files::Endpoint::Debug)),
    ("/files/browse", Endpoint::Files(files::Endpoint::Browse)),
    ("/files/read", Endpoint::Files(files::Endpoint::Read)),
    ("/files/download", Endpoint::Files(files::Endpoint::Download)),
];

struct Api {
    agent: AgentHandle,
    /// The local users who need no token.
    allowed_users: UserIds,
    socket_search: SocketSearch,
    started: Instant,
}

impl Api {
    async fn serve(&self, peer: &Peer, request: Request) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        access::refuse_other_sites(&head)?;
        // Older clients ask for `/state.json` and `/files/read.json`.
        let path = head.uri.path().strip_suffix(".json").unwrap_or(head.uri.path());
        let endpoint = http::endpoint(path, AGENT_PROCESS, ENDPOINTS)
            .ok_or_else(|| Failure(StatusCode::NOT_FOUND, "no such endpoint".into()))?;
        if !matches!(endpoint, Endpoint::Executor | Endpoint::Operator) {
            http::require_method(&head, Method::GET)?;
        }
        let reader = || access::reader(self, peer, &head);
        match endpoint {
            Endpoint::Executor => executor::serve(self, peer, &head, body).await,
            Endpoint::Operator => {
                let why = "Allot has no operator API on agents, and no nested containers; read \
                           /state, /monitor/statistics and /files instead";
                Err(Failure(StatusCode::NOT_IMPLEMENTED, why.into()))
            }
            Endpoint::Health => Ok(().into_response()),
            Endpoint::Version => Ok(http::answer(&crate::version())),
            Endpoint::State => {
                reader().await?;
                state::state(&self.agent).await
            }
            Endpoint::Statistics => {
                reader().await?;
                state::statistics(&self.agent).await
            }
            Endpoint::Metrics => {
                access::require_monitor(self, peer, &head).await?;
                metrics::snapshot(&self.agent, self.started.elapsed()).await
            }
            Endpoint::Files(endpoint) => {
                files::serve(&self.agent, &reader().await?, endpoint, &head.uri).await
            }
        }
    }
}

impl From<HandleError> for Failure {
    fn from(error: HandleError) -> Self {
        let (status, why) = match error {
            HandleError::BadToken => {
                (StatusCode::UNAUTHORIZED, "the token is unknown, expired or revoked".into())
            }
            HandleError::NotFound(why) => (StatusCode::NOT_FOUND, why),
            HandleError::Forbidden(why) => (StatusCode::FORBIDDEN, why),
            HandleError::Invalid(why) => (StatusCode::BAD_REQUEST, why),
            HandleError::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
        };
        Self(status, why)
    }
}
