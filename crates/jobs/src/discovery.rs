//! Service discovery over HTTP: the addresses of each service's healthy instances.

use std::collections::BTreeMap;

use allot_sdk::{Error, RefusalKind, api};
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use serde::Serialize;

use crate::{DISCOVERY_PATH, Jobs, Submitter};

#[derive(Serialize)]
struct Instance {
    job: String,
    index: u64,
    task_id: String,
    hostname: String,
    address: String,
    ports: Vec<u32>,
}

/// The format of Prometheus's HTTP service discovery.
#[derive(Serialize)]
struct TargetGroup {
    targets: [String; 1],
    labels: BTreeMap<&'static str, String>,
}

/// Formats `address:port`, with brackets around an IPv6 address.
pub fn host_and_port(address: &str, port: u32) -> String {
    if address.contains(':') { format!("[{address}]:{port}") } else { format!("{address}:{port}") }
}

pub fn routes(jobs: Jobs) -> Router {
    Router::new()
        .route(&format!("{DISCOVERY_PATH}services"), get(services))
        .route(&format!("{DISCOVERY_PATH}services/{{job}}"), get(services))
        .route(&format!("{DISCOVERY_PATH}prometheus"), get(prometheus))
        .route(&format!("{DISCOVERY_PATH}prometheus/{{job}}"), get(prometheus))
        .with_state(jobs)
}

async fn instances(
    jobs: &Jobs,
    caller: Submitter,
    job: Option<Path<String>>,
) -> Result<Vec<Instance>, Error> {
    let all = jobs.endpoints(&caller.0, job.map(|it| it.0)).await?;
    let of_job = |api::ListEndpointsResponse { job, endpoints }| {
        endpoints.into_iter().map(move |it| Instance {
            job: job.clone(),
            index: it.index,
            task_id: it.task_id,
            hostname: it.hostname,
            address: it.address,
            ports: it.ports,
        })
    };
    Ok(all.into_iter().flat_map(of_job).collect())
}

async fn services(
    State(jobs): State<Jobs>,
    Extension(caller): Extension<Submitter>,
    job: Option<Path<String>>,
) -> Response {
    answer(instances(&jobs, caller, job).await)
}

/// One group for each port of each instance.
async fn prometheus(
    State(jobs): State<Jobs>,
    Extension(caller): Extension<Submitter>,
    job: Option<Path<String>>,
) -> Response {
    let groups = |it: Instance| {
        it.ports.clone().into_iter().enumerate().map(move |(at, port)| TargetGroup {
            targets: [host_and_port(&it.address, port)],
            labels: BTreeMap::from([
                ("__meta_allot_job", it.job.clone()),
                ("__meta_allot_index", it.index.to_string()),
                ("__meta_allot_task_id", it.task_id.clone()),
                ("__meta_allot_port_index", at.to_string()),
            ]),
        })
    };
    // An unknown job gives an empty list, because Prometheus would keep its old targets after an
    // error.
    let found = instances(&jobs, caller, job)
        .await
        .or_else(|why| if is_absent(&why) { Ok(Vec::new()) } else { Err(why) });
    answer(found.map(|all| all.into_iter().flat_map(groups).collect::<Vec<_>>()))
}

fn is_absent(why: &Error) -> bool {
    matches!(why.refusal_kind(), Some(RefusalKind::NotFound | RefusalKind::Invalid))
}

fn answer(outcome: Result<impl Serialize, Error>) -> Response {
    match outcome
        .and_then(|it| serde_json::to_string(&it).map_err(|why| Error::Internal(why.to_string())))
    {
        Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Err(why) => {
            let status = if is_absent(&why) {
                StatusCode::NOT_FOUND
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            };
            (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], format!("{why}\n"))
                .into_response()
        }
    }
}
