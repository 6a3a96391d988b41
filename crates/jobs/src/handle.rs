//! The handle on the job scheduler. It routes each call to the owners of the jobs concerned.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_sdk::api::change_job_request::Change as JobChange;
use allot_sdk::{Error, Grant, Refusal, RefusalKind, SecretOwner, TaskTemplate, Time, api};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Duration, Instant, timeout};

use crate::driver::{Change, Read, Reply};
use crate::images;
use crate::owners::{Cluster, Owners};
use crate::read_limits::ReadLimits;
use crate::scheduler::{Effects, Owner, Scheduler, archived_view, check_owner};
use crate::volumes::{OwnVolumes, has_volumes};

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

/// `None` if the task is invalid, which the scheduler reports.
fn task_in(request: &api::RunJobRequest) -> Option<TaskTemplate> {
    request.spec.as_ref()?.task.clone()?.try_into().ok()
}

impl Jobs {
    /// Takes over the jobs that the cluster has stored.
    pub fn start(cluster: Cluster) -> Self {
        let owners = Owners::new(cluster);
        let mut takeover = JoinSet::new();
        takeover.spawn(owners.clone().take_over());
        Self { owners, read_limits: Arc::default(), _takeover: Arc::new(takeover) }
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
            let next_page_token = found.get(size - 1).map(|it| it.0.clone()).unwrap_or_default();
            let mut by_owner = BTreeMap::<_, Vec<_>>::new();
            for (name, owner) in found {
                by_owner.entry(owner).or_default().push(name);
            }
            let mut jobs = Vec::new();
            for (owner, names) in by_owner {
                let read = move |it: &Scheduler, now| Ok(it.summaries(now, &names));
                jobs.extend(self.read(caller, &owner, read).await?);
            }
            jobs.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            Ok(api::ListJobsResponse { jobs, next_page_token })
        })
        .await
    }

    /// The job with this name or unique prefix, or the archived job with this name.
    pub async fn view(&self, caller: &Caller, job: String) -> Result<api::JobView, Error> {
        self.throttled_call(caller, async {
            if self.owners.directory.get(&job).is_none() {
                let operator = self.owners.cluster.operator(principal(caller)).await?;
                // A cluster may have no archive.
                let runs = operator.past_runs(&job, 10).await.unwrap_or_default();
                if let Some(view) = archived_view(runs) {
                    return Ok(view);
                }
            }
            let name = self.owners.directory.full_name(&job)?;
            let owner = self.owners.directory.owner_of(&name)?;
            self.read(caller, &owner, move |scheduler, now| scheduler.view(now, &name)).await
        })
        .await
    }

    pub(crate) async fn full_name(&self, prefix: &str) -> Result<String, Error> {
        self.call(async { Ok(self.owners.directory.full_name(prefix)?) }).await
    }

    /// The endpoints of the service with exactly this name, or of all services.
    pub(crate) async fn endpoints(
        &self,
        caller: &Caller,
        name: Option<String>,
    ) -> Result<Vec<api::ListEndpointsResponse>, Error> {
        self.throttled_call(caller, async {
            let owners = match &name {
                Some(name) => vec![self.owners.directory.owner_of(name)?],
                None => self.owners.directory.owners(),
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
            self.check_secrets(&caller, &owner, task_in(&request)).await?;
            let (request, _) = self.check_volumes(&owner, request).await?;
            let grant = caller.clone();
            let read = move |it: &Scheduler, _| it.plan(grant.as_deref(), request);
            let (mut plan, question) = self.read(&caller, &owner, read).await?;
            let operator = self.owners.cluster.operator(principal(&caller)).await?;
            let room = operator.count_room_for(question).await?;
            plan.room = Some(room.tasks);
            if room.tasks < plan.needed {
                plan.obstacle = match room.causes.first() {
                    Some(cause) => format!("{}; {}", cause.detail, cause.remedy),
                    None => "the cluster has no agents".into(),
                };
            }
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
            self.check_secrets(&caller, &owner, task_in(&request)).await?;
            let request = self.provide_volumes(&caller, &owner, request).await?;
            self.write(&owner, move |scheduler, now| scheduler.run(now, caller.as_deref(), request))
                .await
        })
        .await
    }

    /// Sets the digest of the request's image, if it has one. Returns a warning, or an empty text.
    pub(crate) async fn pin_image(
        &self,
        caller: &Caller,
        request: &mut api::RunJobRequest,
    ) -> Result<String, Error> {
        if images::image_of(request).is_none() {
            return Ok(String::new());
        }
        let asked = self.throttled_call(caller, async {
            let owner = self.owner_for(caller, request)?;
            let grant = caller.clone();
            let request = request.clone();
            let read = move |it: &Scheduler, _| it.image_question(grant.as_deref(), request);
            Ok((self.read(caller, &owner, read).await?, owner))
        });
        let (Some(question), owner) = asked.await? else { return Ok(String::new()) };
        // The login and the right to a cached image are the owner's, also when an admin submits.
        let operator = self.owners.cluster.operator(owner).await?;
        let (digest, warning) = images::resolve(&operator, question).await?;
        if let Some(image) = images::image_of(request) {
            image.digest = Some(digest);
        }
        Ok(warning)
    }

    pub(crate) async fn change(
        &self,
        caller: Caller,
        name: String,
        change: JobChange,
    ) -> Result<api::JobView, Error> {
        self.call(async {
            let owner = self.owners.directory.owner_of(&name)?;
            check_owner(caller.as_deref(), &name, &owner)?;
            // Otherwise a restart would stop an instance that it cannot replace.
            if matches!(change, JobChange::Restart(_)) {
                let name = name.clone();
                let task = self.read(&caller, &owner, move |it, _| it.task_of(&name)).await?;
                self.check_secrets(&caller, &owner, Some(task)).await?;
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

    async fn volumes_of(&self, owner: &Owner) -> Result<OwnVolumes, Error> {
        OwnVolumes::list(self.owners.cluster.operator(owner.clone()).await?).await
    }

    /// Checks the volumes that the job names. Also returns the owner's volumes, if the job has any.
    async fn check_volumes(
        &self,
        owner: &Owner,
        mut request: api::RunJobRequest,
    ) -> Result<(api::RunJobRequest, Option<OwnVolumes>), Error> {
        let Some(spec) = request.spec.as_mut().filter(|it| has_volumes(it)) else {
            return Ok((request, None));
        };
        let volumes = self.volumes_of(owner).await?;
        volumes.check(spec)?;
        Ok((request, Some(volumes)))
    }

    /// Like `check_volumes`, and creates the instance volumes unless the job would be refused.
    async fn provide_volumes(
        &self,
        caller: &Caller,
        owner: &Owner,
        request: api::RunJobRequest,
    ) -> Result<api::RunJobRequest, Error> {
        let (request, volumes) = self.check_volumes(owner, request).await?;
        if let Some(volumes) = volumes {
            let grant = caller.clone();
            let trial = request.clone();
            let read = move |it: &Scheduler, _| it.volumes_for_run(grant.as_deref(), trial);
            volumes.provide(self.read(caller, owner, read).await?).await?;
        }
        Ok(request)
    }

    async fn provide_volumes_for_change(
        &self,
        caller: &Caller,
        owner: &Owner,
        name: &str,
        change: JobChange,
    ) -> Result<(), Error> {
        // Anyone can fill the queue of reads, which must not delay stopping a job.
        if matches!(change, JobChange::Stop(_) | JobChange::Remove(_)) {
            return Ok(());
        }
        let grant = caller.clone();
        let name = name.to_string();
        let read = move |it: &Scheduler, _| it.volumes_for_change(grant.as_deref(), &name, change);
        let wanted = self.read(caller, owner, read).await?;
        if wanted.is_empty() { Ok(()) } else { self.volumes_of(owner).await?.provide(wanted).await }
    }

    /// The job's owner, or the caller if the job is new. A caller who may not change the job is
    /// refused here, so that it cannot fill the owner's queue.
    fn owner_for(&self, caller: &Caller, request: &api::RunJobRequest) -> Result<Owner, Refusal> {
        let name = request.spec.as_ref().map_or("", |it| &it.name);
        let owner =
            self.owners.directory.get(name).map_or_else(|| principal(caller), |it| it.owner);
        check_owner(caller.as_deref(), name, &owner).map(|()| owner)
    }

    /// A job's tasks get its owner's secrets, also when an admin submits it.
    async fn check_secrets(
        &self,
        caller: &Caller,
        owner: &Owner,
        task: Option<TaskTemplate>,
    ) -> Result<(), Error> {
        let Some(task) = task.filter(|it| it.needs().secrets) else { return Ok(()) };
        let owner = owner.clone().map_or(SecretOwner::Nobody, SecretOwner::Principal);
        self.owners.cluster.operator(principal(caller)).await?.check_secrets(&owner, &task).await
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
