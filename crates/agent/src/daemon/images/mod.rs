//! Holds back each launch until its stored content and then its image are in their caches, and tells
//! the master how the transfers and pulls go.
//!
//! A waiting launch is only in memory, and the task table has not seen it. So it is in no
//! registration, and the master sends it again to an agent that has restarted or reconnected.

pub(crate) mod resolves;
mod transfers;
mod workers;

use std::collections::{BTreeMap, HashMap};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use allot_model::agent::{Assignment, Order};
use allot_model::{ImageReport, Outcome, Reason, TaskId, Volume};
use allot_proto::Dialer;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::info;

use self::transfers::{TRANSFERS, Transfer};
use self::workers::Workers;
use crate::daemon::launch::Launcher;
use crate::host::users::User;
use crate::image::{Cache, Cached, Failure, Fault, OpenFile, Patience, Progress, Pull, Wanted};
use crate::runtime::containment::open_as_task;
use crate::sandbox::content::{ContentCache, name_of_stored};
use crate::tasks::{Rejection, TaskTable, check_task};

/// How long a framework's further tasks get the digest that a tag had for its first.
const TAG_REMEMBERED_FOR: Duration = Duration::from_secs(60);
/// How long a pull goes on after the agent has reconnected, for its launches to arrive again.
const RESEND_TIMEOUT: Duration = Duration::from_secs(60);
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// The registry has served this digest before, so a failure is likely to pass.
const PINNED: Patience = Patience {
    when_unreachable: Duration::from_secs(120),
    when_throttled: Duration::from_secs(600),
};
/// The registry's name may be a typo.
const UNPINNED: Patience = Patience { when_unreachable: Duration::from_secs(10), ..PINNED };

/// The image for a launch, or `None` if it needs none.
pub(crate) type Prepared = Result<Option<Arc<Cached>>, Rejection>;

type Finished = (String, Arc<Progress>, Done);

enum Done {
    Pull(Result<Arc<Cached>, Failure>),
    Transfer(Result<(), transfers::Failure>),
}

pub(crate) struct Images {
    pub cache: Arc<Cache>,
    pub content: Arc<ContentCache>,
    /// Set before the first order arrives.
    pub dialer: Option<Arc<Dialer>>,
    /// The launches whose transfer has ended. Each must be ordered again, as it may need more.
    pub resumed: Vec<Assignment>,
    /// The orders that may go to the task table now, in order.
    pub ready: Vec<(Order, Prepared)>,
    /// By the tenant's scope and the digest, or else by the scope, the framework and the tag. A
    /// transfer is here too, by the name of its entry in the cache.
    pulls: BTreeMap<String, Waited>,
    pull_of: HashMap<TaskId, String>,
    /// The digest that each recent pull of a tag has found, by the pull's key.
    tags: HashMap<String, (String, Instant)>,
    workers: Workers,
    /// The slots for transfers: of each tenant, and of all together.
    transfer_slots: (Workers, Arc<Semaphore>),
    finished: (mpsc::UnboundedSender<Finished>, mpsc::UnboundedReceiver<Finished>),
    /// What the master knows, and the version of the cache that it reflects.
    reported: (ImageReport, Option<u64>),
    next_report: Instant,
}

/// A pull or a transfer, and the launches that wait for it. Dropping it cancels the work.
struct Waited {
    reference: String,
    is_pinned: bool,
    progress: Arc<Progress>,
    /// In the order of their arrival, so an executor comes before its tasks.
    launches: Vec<Assignment>,
    /// Set when a new registration has emptied `launches`.
    emptied_at: Option<Instant>,
    /// Set for a transfer: the task for which it asks the master, and the work itself.
    transfer: Option<(watch::Sender<TaskId>, JoinSet<()>)>,
}

impl Waited {
    /// Call this when `launches` has changed.
    fn name_a_task(&self) {
        if let Some(((task, _), launch)) = self.transfer.as_ref().zip(self.launches.first()) {
            task.send_replace(launch.task.id.clone());
        }
    }
}

impl Drop for Waited {
    fn drop(&mut self) {
        self.progress.cancel();
    }
}

enum Readiness {
    Ready(Option<Arc<Cached>>),
    WaitsFor(String),
}

impl Images {
    pub fn new(cache: Arc<Cache>, content: Arc<ContentCache>) -> Self {
        Self {
            cache,
            content,
            dialer: None,
            resumed: Vec::new(),
            transfer_slots: (Workers::default(), Semaphore::new(TRANSFERS).into()),
            ready: Vec::new(),
            pulls: BTreeMap::new(),
            pull_of: HashMap::new(),
            tags: HashMap::new(),
            workers: Workers::default(),
            finished: mpsc::unbounded_channel(),
            reported: Default::default(),
            next_report: Instant::now(),
        }
    }

    pub fn is_waiting(&self, task: &str) -> bool {
        self.pull_of.contains_key(task)
    }

    pub fn has_launches(&self) -> bool {
        !self.pull_of.is_empty()
    }

    /// Lets the cache evict the content of the tasks that have started or ended.
    pub fn release_content(&self, table: &TaskTable) {
        self.content.retain_users(|id| {
            let record = table.task(id.as_str()).map(|it| it.record);
            self.is_waiting(id.as_str()) || record.is_some_and(|it| !it.started && !it.ended)
        });
    }

    /// Moves the order to `ready`, unless it is a launch that must wait.
    pub fn on_order(&mut self, order: Order, table: &TaskTable, launcher: &Launcher) {
        match order {
            Order::Launch(it) if self.is_waiting(it.task.id.as_str()) => {}
            Order::Launch(it) => match self.prepare(&it, table, launcher) {
                Ok(Readiness::WaitsFor(key)) => {
                    let waited = self.pulls.get_mut(&key).expect("`prepare` names a live pull");
                    waited.emptied_at = None;
                    self.pull_of.insert(it.task.id.clone(), key);
                    waited.launches.push(*it);
                    waited.name_a_task();
                }
                Ok(Readiness::Ready(image)) => self.ready.push((Order::Launch(it), Ok(image))),
                Err(rejection) => self.ready.push((Order::Launch(it), Err(rejection))),
            },
            Order::Kill(task) | Order::KillWithin { task, .. }
                if self.is_waiting(task.as_str()) =>
            {
                self.kill(&task);
            }
            order => self.ready.push((order, Ok(None))),
        }
    }

    fn prepare(
        &mut self,
        assignment: &Assignment,
        table: &TaskTable,
        launcher: &Launcher,
    ) -> Result<Readiness, Rejection> {
        let Assignment { task, framework, origin, secrets, .. } = assignment;
        if task.image.is_none() && !task.needs().content {
            let executors_pull = task.executor().and_then(|it| self.pull_of.get(it)).cloned();
            return Ok(executors_pull.map_or(Readiness::Ready(None), Readiness::WaitsFor));
        }
        if table.has_ended(task.id.as_str()).is_some() {
            return Err(Rejection::reused_id());
        }
        check_task(task, launcher.enforces)?;
        let user = launcher.user_for(task)?;
        if let Some(key) = self.transfer_for(assignment)? {
            return Ok(Readiness::WaitsFor(key));
        }
        let Some(image) = &task.image else { return Ok(Readiness::Ready(None)) };
        let principal = origin.as_ref().and_then(|it| it.principal.as_ref());
        let wanted = Wanted::new(image, principal.map_or("", |it| it.as_str()), &user.name)
            .map_err(|why| Rejection::new(Outcome::Failed, Reason::InvalidTask, why.to_string()))?;
        let key = match &wanted.digest {
            Some(digest) => format!("{}\n{digest}", wanted.scope),
            None => format!("{}\n{framework}\n{}", wanted.scope, image.reference),
        };
        let remembered = self.tags.get(&key).filter(|(_, at)| at.elapsed() < TAG_REMEMBERED_FOR);
        let digest = wanted.digest.as_ref().or(remembered.map(|(digest, _)| digest));
        if let Some(cached) = digest.and_then(|digest| wanted.cached(&self.cache, digest)) {
            return Ok(Readiness::Ready(Some(cached)));
        }
        if let Some(why) = &secrets.failure {
            return Err(Rejection::new(Outcome::Failed, Reason::LaunchFailed, why.clone()));
        }
        if !self.pulls.contains_key(&key) {
            let pull = Pull {
                cache: self.cache.clone(),
                patience: if wanted.digest.is_some() { PINNED } else { UNPINNED },
                wanted,
                login: secrets.login.clone(),
                open_file: opener(launcher, user).map_err(Rejection::agent_fault)?,
                progress: Arc::default(),
            };
            let tenant = principal.map_or(framework.as_str(), |it| it.as_str());
            let waited = Waited {
                reference: image.reference.clone(),
                is_pinned: image.digest.is_some(),
                progress: pull.progress.clone(),
                launches: Vec::new(),
                emptied_at: None,
                transfer: None,
            };
            self.start(key.clone(), tenant, pull);
            self.pulls.insert(key.clone(), waited);
        }
        Ok(Readiness::WaitsFor(key))
    }

    /// The key of the transfer that the launch must wait for, if it lacks some content.
    fn transfer_for(&mut self, assignment: &Assignment) -> Result<Option<String>, Rejection> {
        let Assignment { task, framework, origin, .. } = assignment;
        let owner = origin.as_ref().and_then(|it| it.principal.as_ref());
        let named = task.content().map(|id| (name_of_stored(owner, id), id));
        // All that is here already is kept for the task, and not only what comes before a gap.
        let lacking =
            Vec::from_iter(named.filter(|(name, _)| !self.content.acquire(name, &task.id)));
        let Some((name, id)) = lacking.into_iter().next() else { return Ok(None) };
        if self.pulls.contains_key(&name) {
            return Ok(Some(name));
        }
        let (named_task, waiting_task) = watch::channel(task.id.clone());
        let transfer = Transfer {
            dialer: self
                .dialer
                .clone()
                .ok_or_else(|| Rejection::agent_fault("it has no master"))?,
            content: self.content.clone(),
            images: self.cache.clone(),
            id,
            name: name.clone(),
            task: waiting_task,
            progress: Arc::default(),
        };
        let tenant = owner.map_or(framework.as_str(), |it| it.as_str());
        let limits = [self.transfer_slots.0.slots_of(tenant), self.transfer_slots.1.clone()];
        let progress = transfer.progress.clone();
        let finished = self.finished.0.clone();
        let mut work = JoinSet::new();
        work.spawn(async move {
            let key = transfer.name.clone();
            let progress = transfer.progress.clone();
            let _ = finished.send((key, progress, Done::Transfer(transfer.run(limits).await)));
        });
        let waited = Waited {
            reference: name.clone(),
            is_pinned: true,
            progress,
            launches: Vec::new(),
            emptied_at: None,
            transfer: Some((named_task, work)),
        };
        self.pulls.insert(name.clone(), waited);
        Ok(Some(name))
    }

    fn start(&mut self, key: String, tenant: &str, pull: Pull) {
        let progress = pull.progress.clone();
        let work = self.workers.run(tenant, pull, Pull::run);
        let finished = self.finished.0.clone();
        tokio::spawn(async move { _ = finished.send((key, progress, Done::Pull(work.await))) });
    }

    /// Replaces the record of a volume in the launches that wait, which this news has overtaken.
    pub fn update_volume(&mut self, new: &Volume) {
        let launches = self.pulls.values_mut().flat_map(|it| &mut it.launches);
        for volume in launches.flat_map(|it| &mut it.volumes).filter(|it| it.id == new.id) {
            volume.clone_from(new);
        }
    }

    /// Ends a waiting task. If it is an executor, the table then ends the tasks meant for it.
    fn kill(&mut self, task: &TaskId) {
        let Some(key) = self.pull_of.get(task).cloned() else { return };
        let Some(waited) = self.pulls.get_mut(&key) else { return };
        let is_affected =
            |it: &mut Assignment| it.task.id == *task || it.task.executor() == Some(task);
        let affected = Vec::from_iter(waited.launches.extract_if(.., is_affected));
        waited.name_a_task();
        if waited.launches.is_empty() {
            self.pulls.remove(&key);
        }
        for launch in affected {
            self.pull_of.remove(&launch.task.id);
            let is_killed = launch.task.id == *task;
            let order =
                if is_killed { Order::Kill(task.clone()) } else { Order::Launch(Box::new(launch)) };
            self.ready.push((order, Ok(None)));
        }
    }

    /// Forgets the waiting launches, because the agent is about to register without them. The
    /// master sends again those that it still wants.
    pub fn forget_launches(&mut self) {
        self.pull_of.clear();
        for waited in self.pulls.values_mut() {
            waited.launches.clear();
            waited.emptied_at = Some(Instant::now());
        }
    }

    /// Rejects every waiting launch, so that it can run on another agent.
    pub fn drop_launches(&mut self, why: &str) {
        for (_, waited) in std::mem::take(&mut self.pulls) {
            self.release(waited, || Err(Rejection::agent_fault(why)));
        }
    }

    fn release(&mut self, mut waited: Waited, prepared: impl Fn() -> Prepared) {
        for launch in waited.launches.drain(..) {
            self.pull_of.remove(&launch.task.id);
            self.ready.push((Order::Launch(Box::new(launch)), prepared()));
        }
    }

    /// Waits until `ready` may have orders, or a report may be due. Safe to cancel.
    pub async fn changed(&mut self) {
        let is_current = self.pulls.is_empty()
            && self.reported.0.pulls.is_empty()
            && self.reported.1 == Some(self.cache.version());
        let next_report = self.next_report;
        let report_is_due =
            async { if is_current { pending().await } else { sleep_until(next_report).await } };
        tokio::select! {
            Some(finished) = self.finished.1.recv() => self.on_finished(finished),
            () = report_is_due => {}
        }
    }

    fn on_finished(&mut self, (key, progress, done): Finished) {
        // A cancelled pull may have been replaced by another of the same image.
        let is_wanted = self.pulls.get(&key).is_some_and(|it| Arc::ptr_eq(&it.progress, &progress));
        let Some(mut waited) = is_wanted.then(|| self.pulls.remove(&key)).flatten() else { return };
        let reference = waited.reference.clone();
        match done {
            Done::Transfer(Ok(())) => {
                waited.launches.iter().for_each(|it| drop(self.pull_of.remove(&it.task.id)));
                self.resumed.append(&mut waited.launches);
            }
            Done::Transfer(Err((outcome, why))) => {
                let message = format!("cannot fetch a file that was sent with the task: {why}");
                info!("{}", message.escape_debug());
                self.release(waited, || {
                    Err(Rejection::new(outcome, Reason::FetchFailed, &message))
                });
            }
            Done::Pull(Ok(cached)) => {
                info!("image {reference} is in the cache, as {}", cached.digest);
                // The master should know before it places the next task.
                self.next_report = Instant::now();
                self.tags.retain(|_, (_, at)| at.elapsed() < TAG_REMEMBERED_FOR);
                self.tags.insert(key, (cached.digest.clone(), Instant::now()));
                self.release(waited, || Ok(Some(cached.clone())));
            }
            Done::Pull(Err(Failure { fault, message })) => {
                let message = format!("cannot pull {reference}: {message}");
                info!("{}", message.escape_debug());
                // If the image was pinned, then some agent has found it suitable.
                let is_final =
                    fault == Fault::Image || (fault == Fault::Unsuitable && !waited.is_pinned);
                let outcome = if is_final { Outcome::Failed } else { Outcome::Dropped };
                self.release(waited, || Err(Rejection::new(outcome, Reason::PullFailed, &message)));
            }
        }
    }

    /// A master has accepted the agent, and knows nothing of its images.
    pub fn registered(&mut self) {
        self.reported = Default::default();
    }

    /// The report for the master, if one is due and differs from the last.
    pub fn report(&mut self) -> Option<ImageReport> {
        let now = Instant::now();
        if now < self.next_report {
            return None;
        }
        self.next_report = now + REPORT_INTERVAL;
        self.pulls.retain(|_, it| it.emptied_at.is_none_or(|at| now < at + RESEND_TIMEOUT));
        let describe = |waited: &Waited| allot_model::Pull {
            progress: match waited.transfer {
                Some(_) => format!("fetching files: {}", waited.progress.describe()),
                None => format!("pulling {}: {}", waited.reference, waited.progress.describe()),
            },
            tasks: waited.launches.iter().map(|it| it.task.id.clone()).collect(),
        };
        let pulls =
            self.pulls.values().filter(|it| !it.launches.is_empty()).map(describe).collect();
        self.reported.1 = Some(self.cache.version());
        let report = ImageReport { cached: self.cache.keys(), pulls };
        (std::mem::replace(&mut self.reported.0, report.clone()) != report).then_some(report)
    }
}

/// Opens archives with the rights and the view of this user's tasks.
fn opener(launcher: &Launcher, user: &User) -> Result<OpenFile, &'static str> {
    let settings = launcher.containment_settings.as_ref();
    let cell =
        settings.ok_or("this agent does not contain tasks, so it runs no images")?.cell.clone();
    let user = user.credentials.clone();
    let dir = launcher.dir.clone();
    Ok(Box::new(move |path| open_as_task(path, &cell, user.as_ref(), &dir)))
}
