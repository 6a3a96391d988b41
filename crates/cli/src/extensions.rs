//! What a master serves on its port besides its own services.

use std::sync::Arc;

use allot_jobs::{Cluster, Jobs, Submitter};
use allot_master::extension::{Caller, Door, Extension, Leader};
use axum::Router;
use axum::extract::Request;

/// The scheduler of jobs, which runs for as long as its master leads.
#[derive(Debug)]
struct JobScheduler;

pub fn all(with_jobs: bool) -> Vec<Arc<dyn Extension>> {
    let mut all: Vec<Arc<dyn Extension>> = vec![Arc::new(allot_mesos::MasterApi::new())];
    if with_jobs {
        all.push(Arc::new(JobScheduler));
    }
    all
}

impl Extension for JobScheduler {
    fn door(&self, path: &str) -> Option<Door> {
        match path.strip_prefix(allot_jobs::API_PATH) {
            Some("ListJobs" | "GetJob" | "ListEndpoints") => Some(Door::Readers),
            Some("RunJob" | "PlanJob" | "ChangeJob") => Some(Door::Owners),
            _ => path.starts_with(allot_jobs::DISCOVERY_PATH).then_some(Door::Readers),
        }
    }

    fn routes(&self, leader: Leader) -> Router {
        let address = leader.address().to_string();
        let jobs =
            Jobs::start(Cluster::new(address, move |principal| leader.credentials(principal)));
        jobs.routes().layer(axum::middleware::map_request(async |mut request: Request| {
            let submitter =
                request.extensions().get::<Caller>().map(|it| Submitter(it.grant().cloned()));
            submitter.map(|it| request.extensions_mut().insert(it));
            request
        }))
    }
}
