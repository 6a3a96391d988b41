//! The extensions that a master serves besides its own services: Mesos, jobs and the dashboard.

use std::sync::{Arc, Weak};

use allot_dashboard::Dashboard;
use allot_jobs::{Cluster, Jobs, Submitter};
use allot_master::extension::{AccessLevel, Caller, Extension, Leader, MetricFamily, NoteChange};
use allot_proto::store::ArchiveEntry;
use axum::Router;
use axum::extract::Request;
use parking_lot::Mutex;

/// The job scheduler, which runs while its master leads.
#[derive(Debug, Default)]
struct JobScheduler {
    /// Weak, so that the scheduler stops when the leader's routes are dropped.
    current: Mutex<Weak<Jobs>>,
}

impl JobScheduler {
    fn current(&self) -> Option<Jobs> {
        self.current.lock().upgrade().as_deref().cloned()
    }
}

pub fn all(with_jobs: bool) -> Vec<Arc<dyn Extension>> {
    let mut all: Vec<Arc<dyn Extension>> = vec![Arc::new(allot_mesos::MasterApi::new())];
    let jobs = Arc::new(JobScheduler::default());
    if with_jobs {
        all.push(jobs.clone());
    }
    all.push(Arc::new(Dashboard::new(move || jobs.current())));
    all
}

impl Extension for JobScheduler {
    fn access_level(&self, path: &str) -> Option<AccessLevel> {
        match path.strip_prefix(allot_jobs::API_PATH) {
            Some("ListJobs" | "GetJob" | "ShowJob") => Some(AccessLevel::Readers),
            Some("ListEndpoints") => Some(AccessLevel::Discovery),
            Some("RunJob" | "PlanJob" | "ChangeJob") => Some(AccessLevel::Owners),
            _ => path.starts_with(allot_jobs::DISCOVERY_PATH).then_some(AccessLevel::Discovery),
        }
    }

    fn archive_entries(&self, note: NoteChange<'_>) -> Vec<ArchiveEntry> {
        allot_jobs::archive_entries(note.owner, note.key, [note.old, note.new], note.time)
    }

    fn metrics(&self) -> Vec<MetricFamily> {
        self.current().map(|jobs| crate::job_metrics::families(&jobs.figures())).unwrap_or_default()
    }

    fn routes(&self, leader: Leader) -> Router {
        let address = leader.address().to_string();
        let jobs =
            Jobs::start(Cluster::new(address, move |principal| leader.credentials(principal)));
        let jobs = Arc::new(jobs);
        *self.current.lock() = Arc::downgrade(&jobs);
        jobs.routes().layer(axum::Extension(jobs)).layer(axum::middleware::map_request(
            async |mut request: Request| {
                let submitter =
                    request.extensions().get::<Caller>().map(|it| Submitter(it.grant().cloned()));
                submitter.map(|it| request.extensions_mut().insert(it));
                request
            },
        ))
    }
}
