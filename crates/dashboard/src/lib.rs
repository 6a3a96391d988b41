//! Allot's dashboard: read-only web pages under `/ui/` on the master's port.
//!
//! ```text
//! routes ──▶ pages ──▶ html (layout, charts, listings, formatting)
//!              └─────▶ source (cached snapshots of the core, the archive, jobs and agents)
//! ```
//!
//! Every page is rendered on the master. One small script fetches it again and patches what
//! changed.

#![warn(missing_docs)]

mod downloads;
mod html;
mod pages;
mod request;
mod routes;
mod sign_in;
mod source;

use std::sync::Arc;

use allot_jobs::Jobs;
use allot_master::extension::{AccessLevel, Extension, Leader};
use axum::Router;

/// The path of the first page.
pub const PATH: &str = "/ui/";

type CurrentJobs = Arc<dyn Fn() -> Option<Jobs> + Send + Sync>;

/// The dashboard, as an extension of a master.
pub struct Dashboard {
    jobs: CurrentJobs,
}

impl Dashboard {
    /// `jobs` returns the job scheduler that is running in this master, if there is one.
    pub fn new(jobs: impl Fn() -> Option<Jobs> + Send + Sync + 'static) -> Self {
        Self { jobs: Arc::new(jobs) }
    }
}

impl std::fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Dashboard")
    }
}

impl Extension for Dashboard {
    fn access_level(&self, path: &str) -> Option<AccessLevel> {
        if routes::is_public(path) {
            return Some(AccessLevel::Anyone);
        }
        path.starts_with(PATH).then_some(AccessLevel::Pages { sign_in: sign_in::SIGN_IN })
    }

    fn routes(&self, leader: Leader) -> Router {
        routes::all(source::Source::start(leader, self.jobs.clone()))
    }
}
