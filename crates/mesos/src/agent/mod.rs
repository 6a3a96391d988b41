//! The agent's end: which path is which endpoint.

mod access;
mod executor;
mod files;
mod metrics;
mod peer;
mod server;
mod state;
mod stream;

use std::sync::Arc;
use std::time::Instant;

use allot_agent::Agent;
use allot_agent::gateway::{Denial, Gateway};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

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
    agent: Gateway,
    started: Instant,
}

#[derive(serde::Serialize)]
struct Version {
    version: &'static str,
}

/// Serves the executor API and the read endpoints in the background until the agent stops, if it
/// has an address for them.
pub fn serve_agent(agent: &mut Agent) -> std::io::Result<()> {
    if let Some((listener, agent)) = agent.gateway() {
        let api = Arc::new(Api { agent, started: Instant::now() });
        tokio::spawn(server::run(tokio::net::TcpListener::from_std(listener)?, api));
    }
    Ok(())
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
        let reader = || access::reader(&self.agent, peer, &head);
        match endpoint {
            Endpoint::Executor => executor::serve(&self.agent, peer, &head, body).await,
            Endpoint::Operator => {
                let why = "Allot has no operator API on agents, and no nested containers; read \
                           /state, /monitor/statistics and /files instead";
                Err(Failure(StatusCode::NOT_IMPLEMENTED, why.into()))
            }
            Endpoint::Health => Ok(().into_response()),
            Endpoint::Version => Ok(http::answer(&Version { version: crate::VERSION })),
            Endpoint::State => {
                reader().await?;
                state::state(&self.agent).await
            }
            Endpoint::Statistics => {
                reader().await?;
                state::statistics(&self.agent).await
            }
            Endpoint::Metrics => {
                access::require_monitor(&self.agent, peer, &head).await?;
                metrics::snapshot(&self.agent, self.started.elapsed()).await
            }
            Endpoint::Files(endpoint) => {
                files::serve(&self.agent, &reader().await?, endpoint, &head.uri).await
            }
        }
    }
}

impl From<Denial> for Failure {
    fn from(denial: Denial) -> Self {
        let (status, why) = match denial {
            Denial::UnknownExecutor => (
                StatusCode::BAD_REQUEST,
                "no live executor has this framework_id and executor_id; use MESOS_FRAMEWORK_ID \
                 and MESOS_EXECUTOR_ID as the agent set them"
                    .into(),
            ),
            Denial::Impostor => (
                StatusCode::UNAUTHORIZED,
                "call from one of the executor's own processes, or send \
                 MESOS_EXECUTOR_AUTHENTICATION_TOKEN as a bearer token"
                    .into(),
            ),
            Denial::NotSubscribed => {
                (StatusCode::FORBIDDEN, "the executor is not subscribed".into())
            }
            Denial::NotFound(why) => (StatusCode::NOT_FOUND, why),
            Denial::Forbidden(why) => (StatusCode::FORBIDDEN, why),
            Denial::Invalid(why) => (StatusCode::BAD_REQUEST, why),
            Denial::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
        };
        Self(status, why)
    }
}
