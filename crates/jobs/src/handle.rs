//! The handle on the job scheduler. It routes each call to the owners of the jobs concerned.

mod checks;

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_sdk::api::change_job_request::Change as JobChange;
use allot_sdk::{Error, Grant, Refusal, RefusalKind, TaskTemplate, Time, api};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Duration, Instant, timeout};

use crate::directory::JobId;
use crate::driver::{Change, Read, Reply};
use crate::figures::{self, JobFigures};
use crate::obstacles::{self, Obstacles};
use crate::owners::{Cluster, Owners};
use crate::read_limits::ReadLimits;
use crate::scheduler::{Effects, Owner, Scheduler, archived_view, check_owner};
use crate::spec::templates_of;

const PAGE: usize = 500;
/// How long a call may take. A scheduler takes no calls while it loads its jobs.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// The caller's grant. `None` on a master without credentials.
pub(crate) type Caller = Option<Arc<Grant>>;

/// A running job scheduler. It stops when the last clone is dropped, and its tasks keep running.
#[derive(Clone)]
pub struct Jobs {
    owners: Arc<Owners>,
    read_limits: Arc<ReadLimits>,
    obstacles: Arc<Obstacles>,
    _takeover: Arc<JoinSet<()>>,
}

fn busy() -> Error {
    let message = "the job scheduler is starting or overloaded; check whether the change was \
                   made, and try again";
    Refusal::new(RefusalKind::Busy, message).into()
}

fn principal(caller: &Caller) -> Owner {
    caller.as_ref().map(|it| it.principal.clone())
}

fn tasks_in(request: &api::RunJobRequest) -> Vec<TaskTemplate> {
    request.spec.as_ref().map(templates_of).unwrap_or_default()
}

impl Jobs {
    /// Takes over the jobs that the cluster has stored.
    pub fn start(cluster: Cluster) -> Self {
        let owners = Owners::new(cluster);
        let mut takeover = JoinSet::new();
        takeover.spawn(owners.clone().take_over());
        Self {
            owners,
            read_limits: Arc::default(),
            obstacles: Arc::default(),
            _takeover: Arc::new(takeover),
        }
    }

    /// One page of the jobs, in the order of their names. `caller` is charged for the read.
    pub async fn list(
        &self,
        caller: &Caller,
        page: api::Page,
    ) -> Result<api::ListJobsResponse, Error> {
        let size = if page.size == 0 { PAGE } else { PAGE.min(page.size as usize) };
        self.throttled_call(caller, async {
            let found = self.owners.directory.page(&page.token, size);
            let next_page_token =
                found.get(size - 1).map(|it| it.0.to_string()).unwrap_or_default();
            let mut by_owner = BTreeMap::<_, Vec<_>>::new();
            for (JobId { name, owner }, _) in found {
                by_owner.entry(owner).or_default().push(name);
            }
            let mut jobs = Vec::new();
            for (owner, names) in by_owner {
                let read = move |it: &Scheduler, now| Ok(it.summaries(now, &names));
                jobs.extend(self.read(caller, &owner, read).await?);
            }
            jobs.sort_unstable_by(|a, b| (&a.name, &a.owner).cmp(&(&b.name, &b.owner)));
            self.add_obstacles(&mut jobs).await?;
            Ok(api::ListJobsResponse { jobs, next_page_token })
        })
        .await
    }

    /// The job with this name, or the archived job with this name, or the job with this prefix.
    pub async fn view(
        &self,
        caller: &Caller,
        api::GetJobRequest { job, exact }: api::GetJobRequest,
    ) -> Result<api::JobView, Error> {
        let directory = &self.owners.directory;
        self.throttled_call(caller, async {
            let own =
                JobId::qualified(&job).unwrap_or_else(|| JobId::new(&principal(caller), &job));
            // The caller's own archived job comes before another owner's.
            if directory.get(&own).is_none()
                && let Some(view) = self.archived(caller, &own.to_string()).await?
            {
                return Ok(view);
            }
            let JobId { name, owner } = match directory.named(&principal(caller), &job)? {
                Some(id) => id,
                None => match self.archived(caller, &job).await? {
                    Some(view) => return Ok(view),
                    None if exact => return Err(directory.no_such_job(&job).into()),
                    None => directory.matching(&principal(caller), &job)?,
                },
            };
            let read = move |scheduler: &Scheduler, now| scheduler.view(now, &name);
            let mut view = self.read(caller, &owner, read).await?;
            self.add_obstacles(std::slice::from_mut(&mut view)).await?;
            Ok(view)
        })
        .await
    }

    async fn archived(&self, caller: &Caller, job: &str) -> Result<Option<api::JobView>, Error> {
        let operator = self.owners.cluster.operator(principal(caller)).await?;
        // A cluster may have no archive.
        Ok(archived_view(operator.past_runs(job, 10).await.unwrap_or_default()))
    }

    async fn add_obstacles(&self, jobs: &mut [api::JobView]) -> Result<(), Error> {
        self.obstacles.add_to(jobs, self.owners.cluster.operator(None)).await
    }

    /// A stored description. Its private values are hidden unless `caller` may change the job.
    pub async fn definition(
        &self,
        caller: &Caller,
        api::ShowJobRequest { job, revision }: api::ShowJobRequest,
    ) -> Result<api::JobDefinition, Error> {
        self.throttled_call(caller, async {
            let JobId { name, owner } = self.owners.directory.matching(&principal(caller), &job)?;
            let grant = caller.clone();
            let read = move |it: &Scheduler, _| it.definition(grant.as_deref(), &name, revision);
            self.read(caller, &owner, read).await
        })
        .await
    }

    /// The jobs that have metrics, with their figures.
    pub fn figures(&self) -> Vec<JobFigures> {
        figures::collect(&self.owners.directory)
    }

    /// The whole name of the job that a program means by `text`, which may be a unique prefix.
    pub(crate) async fn full_name(&self, caller: &Caller, text: &str) -> Result<String, Error> {
        let directory = &self.owners.directory;
        self.call(async {
            if let Some(id) = directory.referred_to(&principal(caller), text) {
                return Ok(id.to_string());
            }
            // A job that does not hold its name must be named with its owner.
            let id = directory.matching(&principal(caller), text)?;
            Ok(id.name)
        })
        .await
    }

    /// The endpoints of the service with exactly this name, or of all services.
    pub(crate) async fn endpoints(
        &self,
        caller: &Caller,
        name: Option<String>,
    ) -> Result<Vec<api::ListEndpointsResponse>, Error> {
        self.throttled_call(caller, async {
            let directory = &self.owners.directory;
            let find = |text: String| {
                let id = directory.referred_to(&principal(caller), &text);
                id.ok_or_else(|| directory.no_such_job(&text))
            };
            let (owners, name) = match name.map(find).transpose()? {
                Some(JobId { name, owner }) => (vec![owner], Some(name)),
                None => (directory.owners(), None),
            };
            let mut all = Vec::new();
            for owner in owners {
                let name = name.clone();
                let read = move |it: &Scheduler, now| it.endpoints(now, name.as_deref());
                all.extend(self.read(caller, &owner, read).await?);
            }
            all.sort_unstable_by(|a, b| a.job.cmp(&b.job));
            Ok(all)
        })
        .await
    }

    pub(crate) async fn plan(
        &self,
        caller: Caller,
        request: api::RunJobRequest,
    ) -> Result<api::JobPlan, Error> {
        self.throttled_call(&caller, async {
            let owner = self.owner_for(&caller, &request)?;
            let mut tasks = tasks_in(&request);
            // A plan is made before the files are sent.
            tasks.iter_mut().for_each(|it| it.files.clear());
            self.check_inputs(&caller, &owner, tasks).await?;
            let (request, _) = self.check_volumes(&owner, request).await?;
            let grant = caller.clone();
            let read = move |it: &Scheduler, now| it.plan(now, grant.as_deref(), request);
            let (mut plan, questions) = self.read(&caller, &owner, read).await?;
            let operator = self.owners.cluster.operator(principal(&caller)).await?;
            obstacles::add_room(&operator, &mut plan, questions).await?;
            Ok(plan)
        })
        .await
    }

    pub(crate) async fn run(
        &self,
        caller: Caller,
        request: api::RunJobRequest,
    ) -> Result<api::JobPlan, Error> {
        self.call(async {
            let owner = self.owner_for(&caller, &request)?;
            self.check_inputs(&caller, &owner, tasks_in(&request)).await?;
            let request = self.provide_volumes(&caller, &owner, request).await?;
            self.write(&owner, move |scheduler, now| scheduler.run(now, caller.as_deref(), request))
                .await
        })
        .await
    }

    pub(crate) async fn change(
        &self,
        caller: Caller,
        job: String,
        change: JobChange,
    ) -> Result<api::JobView, Error> {
        let directory = &self.owners.directory;
        self.call(async {
            let id = directory.named(&principal(&caller), &job)?;
            let JobId { name, owner } = id.ok_or_else(|| directory.no_such_job(&job))?;
            check_owner(caller.as_deref(), &name, &owner)?;
            // Otherwise a restart would stop an instance that it cannot replace.
            if matches!(change, JobChange::Restart(_) | JobChange::ResumeRun(_)) {
                let name = name.clone();
                let tasks = self.read(&caller, &owner, move |it, _| it.tasks_of(&name)).await?;
                self.check_inputs(&caller, &owner, tasks).await?;
            }
            self.provide_volumes_for_change(&caller, &owner, &name, change).await?;
            self.write(&owner, move |scheduler, now| {
                let effects = scheduler.change(now, caller.as_deref(), &name, change)?;
                Ok((scheduler.view(now, &name)?, effects))
            })
            .await
        })
        .await
    }

    /// The owner of the job that the request is about. A caller who may not change that job is
    /// refused here, so that it cannot fill the owner's queue.
    fn owner_for(&self, caller: &Caller, request: &api::RunJobRequest) -> Result<Owner, Refusal> {
        let name = request.spec.as_ref().map_or("", |it| &it.name);
        let exists = |owner: &Owner| self.owners.directory.get(&JobId::new(owner, name)).is_some();
        let own = principal(caller);
        let owner = if !request.owner.is_empty() {
            Some(request.owner.parse()?)
        } else if !exists(&own)
            && exists(&None)
            && check_owner(caller.as_deref(), name, &None).is_ok()
        {
            // It is from before the cluster had credentials, and has no owner to name.
            None
        } else {
            own.clone()
        };
        check_owner(caller.as_deref(), name, &owner)?;
        if owner != own && !exists(&owner) {
            return Err(self.owners.directory.no_such_job(&JobId::new(&owner, name).to_string()));
        }
        Ok(owner)
    }

    async fn call<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let outcome = timeout(CALL_TIMEOUT, async {
            self.owners.directory_is_complete().await;
            work.await
        });
        outcome.await.unwrap_or_else(|_| Err(busy()))
    }

    /// A call that counts against the caller's read limit.
    async fn throttled_call<T>(
        &self,
        caller: &Caller,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.call(self.read_limits.get(principal(caller)).throttle(work)).await
    }

    async fn read<T: Send + 'static>(
        &self,
        caller: &Caller,
        owner: &Owner,
        see: impl FnOnce(&Scheduler, Time) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, replied) = oneshot::channel();
        let reader = self.read_limits.get(principal(caller));
        let read: Read = Box::new(move |scheduler, now| {
            if !reply.is_closed() {
                let began = Instant::now();
                let seen = see(scheduler, now);
                reader.charge(began, Instant::now());
                let _ = reply.send(seen);
            }
        });
        let handle = self.owners.driver_of(owner, None)?;
        handle.reads.send(read).await.map_err(|_| busy())?;
        Ok(replied.await.map_err(|_| busy())??)
    }

    /// Returns once the effects are stored.
    async fn write<T: Send + 'static>(
        &self,
        owner: &Owner,
        act: impl FnOnce(&mut Scheduler, Time) -> Result<(T, Effects), Refusal> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, replied) = oneshot::channel();
        let change: Change = Box::new(move |loaded| {
            if reply.is_closed() {
                // The caller has timed out, and would not expect the change to be made now.
                return None;
            }
            match loaded.and_then(|(scheduler, now)| Ok(act(scheduler, now)?)) {
                Ok((value, effects)) => {
                    let reply: Reply = Box::new(|stored| drop(reply.send(stored.map(|()| value))));
                    Some((effects, reply))
                }
                Err(why) => {
                    let _ = reply.send(Err(why));
                    None
                }
            }
        });
        let handle = self.owners.driver_of(owner, None)?;
        handle.changes.send(change).await.map_err(|_| busy())?;
        replied.await.map_err(|_| busy())?
    }
}
