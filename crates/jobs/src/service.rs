//! The handle on the scheduler, and the `Jobs` gRPC service.

use std::sync::Arc;

use allot_sdk::api::jobs_server::{self, JobsServer};
use allot_sdk::{Error, Grant, Refusal, RefusalKind, Time, api};
use axum::Router;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Duration, timeout};
use tonic::{Request, Response, Status};

use crate::driver::{self, Cluster, Errand};
use crate::machine::{Effects, Machine};
use crate::{API_PATH, discovery, room};

const WAITING_CALLS: usize = 256;
const REQUEST_BYTES: usize = 1 << 20;
/// For the scheduler to take a call, which it does not while it reads its jobs.
const PATIENCE: Duration = Duration::from_secs(20);
/// Each lists all agents.
const PLANS_AT_ONCE: usize = 2;

type Answer<T> = Result<Response<T>, Status>;

/// Who makes a request, among its extensions. On a master without credentials it has no grant.
#[derive(Clone, Debug)]
pub struct Submitter(pub Option<Arc<Grant>>);

/// A running scheduler of jobs. It stops with the last clone of this, and its tasks run on.
#[derive(Clone)]
pub struct Jobs {
    cluster: Cluster,
    errands: mpsc::Sender<Errand>,
    plans: Arc<Semaphore>,
    _driver: Arc<JoinSet<()>>,
}

fn busy() -> Error {
    Refusal::new(RefusalKind::Busy, "the scheduler of jobs is starting or overloaded; check whether the change was made, and try again").into()
}

fn submitter<T>(request: Request<T>) -> Result<(Option<Arc<Grant>>, T), Status> {
    let Submitter(grant) = request
        .extensions()
        .get()
        .cloned()
        .ok_or_else(|| Status::internal("the call has no submitter"))?;
    Ok((grant, request.into_inner()))
}

fn answer<T>(outcome: Result<T, Error>) -> Answer<T> {
    outcome.map(Response::new).map_err(Error::into_status)
}

impl Jobs {
    /// Takes over the jobs that the cluster has stored.
    pub fn start(cluster: Cluster) -> Self {
        let ((errands, waiting), mut driver) = (mpsc::channel(WAITING_CALLS), JoinSet::new());
        driver.spawn(driver::run(cluster.clone(), waiting));
        Self {
            cluster,
            errands,
            plans: Arc::new(Semaphore::new(PLANS_AT_ONCE)),
            _driver: Arc::new(driver),
        }
    }

    /// The gRPC service and discovery. Each request needs a [`Submitter`].
    pub fn routes(&self) -> Router {
        let service = JobsServer::new(self.clone()).max_decoding_message_size(REQUEST_BYTES);
        discovery::routes(self.clone()).route_service(&format!("{API_PATH}{{method}}"), service)
    }

    /// One page of the jobs, in the order of their names.
    pub async fn list(&self, page: api::Page) -> Result<api::ListJobsResponse, Error> {
        self.read(move |machine, now| Ok(machine.list(now, &page))).await
    }

    /// The job with this name or unique prefix.
    pub async fn view(&self, job: String) -> Result<api::JobView, Error> {
        self.read(move |machine, now| machine.view(now, &job)).await
    }

    pub(crate) async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Machine, Time) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Error> {
        self.write(move |machine, now| Ok((look(machine, now)?, Effects::new()))).await
    }

    /// Returns once the effects are stored.
    async fn write<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Machine, Time) -> Result<(T, Effects), Refusal> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, replied) = oneshot::channel();
        let errand: Errand = Box::new(move |machine, now| {
            if reply.is_closed() {
                // Its caller has given up, and is not to be surprised.
                return (Effects::new(), Box::new(|| {}));
            }
            let (outcome, effects) = match act(machine, now) {
                Ok((value, effects)) => (Ok(value), effects),
                Err(refusal) => (Err(refusal), Effects::new()),
            };
            (effects, Box::new(move || drop(reply.send(outcome))))
        });
        let outcome = async {
            self.errands.send(errand).await.ok()?;
            replied.await.ok()
        };
        Ok(timeout(PATIENCE, outcome).await.ok().flatten().ok_or_else(busy)??)
    }

    async fn plan(
        &self,
        grant: Option<Arc<Grant>>,
        request: api::RunJobRequest,
    ) -> Result<api::JobPlan, Error> {
        let _turn = self.plans.acquire().await;
        let (mut plan, footprint) =
            self.read(move |machine, _| machine.plan(grant.as_deref(), request)).await?;
        room::estimate(&self.cluster.operator().await?, &footprint, &mut plan).await?;
        Ok(plan)
    }
}

#[tonic::async_trait]
impl jobs_server::Jobs for Jobs {
    async fn run_job(&self, request: Request<api::RunJobRequest>) -> Answer<api::JobPlan> {
        let (grant, request) = submitter(request)?;
        let (name, principal) = (
            request.spec.as_ref().map(|it| it.name.clone()),
            grant.as_ref().map(|it| it.principal.to_string()),
        );
        let plan =
            self.write(move |machine, now| machine.run(now, grant.as_deref(), request)).await;
        answer(plan.inspect(|it| {
            tracing::info!(
                principal,
                "job {} is at revision {}",
                name.unwrap_or_default(),
                it.revision
            )
        }))
    }

    async fn plan_job(&self, request: Request<api::RunJobRequest>) -> Answer<api::JobPlan> {
        let (grant, request) = submitter(request)?;
        answer(self.plan(grant, request).await)
    }

    async fn list_jobs(
        &self,
        request: Request<api::ListJobsRequest>,
    ) -> Answer<api::ListJobsResponse> {
        answer(self.list(request.into_inner().page.unwrap_or_default()).await)
    }

    async fn get_job(&self, request: Request<api::GetJobRequest>) -> Answer<api::JobView> {
        answer(self.view(request.into_inner().job).await)
    }

    async fn change_job(&self, request: Request<api::ChangeJobRequest>) -> Answer<api::JobView> {
        let (grant, api::ChangeJobRequest { job, change }) = submitter(request)?;
        let change = change.ok_or_else(|| {
            Status::invalid_argument("the change is missing, or is of an unknown kind")
        })?;
        let principal = grant.as_ref().map(|it| it.principal.to_string());
        let view = self.write(move |machine, now| {
            let effects = machine.change(now, grant.as_deref(), &job, change)?;
            Ok((machine.view(now, &job)?, effects))
        });
        answer(
            view.await
                .inspect(|it| tracing::info!(principal, "job {} is changed: {change:?}", it.name)),
        )
    }

    async fn list_endpoints(
        &self,
        request: Request<api::GetJobRequest>,
    ) -> Answer<api::ListEndpointsResponse> {
        let job = request.into_inner().job;
        let found =
            self.read(move |machine, _| machine.endpoints(Some(machine.whole_name(&job)?))).await;
        answer(found.map(|mut all| all.pop().unwrap_or_default()))
    }
}
