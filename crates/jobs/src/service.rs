//! The `Jobs` gRPC service.

use std::sync::Arc;

use allot_sdk::api::jobs_server::{self, JobsServer};
use allot_sdk::{Error, Grant, api};
use axum::Router;
use tonic::{Request, Response, Status};

use crate::handle::Caller;
use crate::scheduler::with_warning;
use crate::{API_PATH, Jobs, discovery};

const REQUEST_BYTES: usize = 1 << 20;

type Answer<T> = Result<Response<T>, Status>;

/// The caller's grant, which each request must have in its extensions. `None` on a master without
/// credentials.
#[derive(Clone, Debug)]
pub struct Submitter(pub Option<Arc<Grant>>);

fn submitter<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let submitter = request.extensions().get().cloned();
    let Submitter(grant) =
        submitter.ok_or_else(|| Status::internal("the call has no submitter"))?;
    Ok((grant, request.into_inner()))
}

fn answer<T>(outcome: Result<T, Error>) -> Answer<T> {
    outcome.map(Response::new).map_err(Error::into_status)
}

impl Jobs {
    /// The gRPC service and discovery. Each request needs a [`Submitter`].
    pub fn routes(&self) -> Router {
        let service = JobsServer::new(self.clone()).max_decoding_message_size(REQUEST_BYTES);
        discovery::routes(self.clone()).route_service(&format!("{API_PATH}{{method}}"), service)
    }
}

#[tonic::async_trait]
impl jobs_server::Jobs for Jobs {
    async fn run_job(&self, request: Request<api::RunJobRequest>) -> Answer<api::JobPlan> {
        let (caller, mut request) = submitter(request)?;
        let warning = self.pin_images(&caller, &mut request).await.map_err(Error::into_status)?;
        let name = request.spec.as_ref().map(|it| it.name.clone()).unwrap_or_default();
        let principal = caller.as_ref().map(|it| it.principal.to_string());
        let plan = self.run(caller, request).await.map_err(Error::into_status)?;
        tracing::info!(principal, "job {name} is at revision {}", plan.revision);
        Ok(Response::new(with_warning(plan, warning)))
    }

    async fn plan_job(&self, request: Request<api::RunJobRequest>) -> Answer<api::JobPlan> {
        let (caller, mut request) = submitter(request)?;
        let warning = self.pin_images(&caller, &mut request).await.map_err(Error::into_status)?;
        answer(self.plan(caller, request).await.map(|plan| with_warning(plan, warning)))
    }

    async fn list_jobs(
        &self,
        request: Request<api::ListJobsRequest>,
    ) -> Answer<api::ListJobsResponse> {
        let (caller, request) = submitter(request)?;
        answer(self.list(&caller, request.page.unwrap_or_default()).await)
    }

    async fn get_job(&self, request: Request<api::GetJobRequest>) -> Answer<api::JobView> {
        let (caller, request) = submitter(request)?;
        answer(self.view(&caller, request).await)
    }

    async fn show_job(&self, request: Request<api::ShowJobRequest>) -> Answer<api::JobDefinition> {
        let (caller, request) = submitter(request)?;
        answer(self.definition(&caller, request).await)
    }

    async fn change_job(&self, request: Request<api::ChangeJobRequest>) -> Answer<api::JobView> {
        let (caller, api::ChangeJobRequest { job, change }) = submitter(request)?;
        let change = change.ok_or_else(|| {
            Status::invalid_argument("the change is missing, or is of an unknown kind")
        })?;
        let principal = caller.as_ref().map(|it| it.principal.to_string());
        let view = self.change(caller, job, change).await.map_err(Error::into_status)?;
        tracing::info!(principal, "job {} is changed: {change:?}", view.name);
        Ok(Response::new(view))
    }

    async fn list_endpoints(
        &self,
        request: Request<api::GetJobRequest>,
    ) -> Answer<api::ListEndpointsResponse> {
        let (caller, request) = submitter(request)?;
        let name = self.full_name(&caller, &request.job).await.map_err(Error::into_status)?;
        answer(self.endpoints(&caller, Some(name)).await.map(|mut it| it.pop().unwrap_or_default()))
    }
}
