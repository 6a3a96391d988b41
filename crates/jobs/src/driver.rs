//! The shell around one owner's machine: a clock, and the owner's framework.
//!
//! An event's effects are handed to the SDK before the next event is asked for. So what an event
//! changed is stored before it is acknowledged, and a successor has the one or the other.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allot_sdk::{
    Credentials, Error, Event, Framework, NoteSwap, Operator, Reason, RefusalKind, TaskState, Time,
    limits,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{error, warn};

use crate::directory::Directory;
use crate::placements::{Addresses, PlacementLookup};
use crate::scheduler::{Effect, Effects, Input, Owner, Scheduler, framework_of};

/// News that comes within this time is looked at together.
const TICK_INTERVAL: Duration = Duration::from_millis(10);
/// A step of the wall clock is noticed within this time.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
pub const RETRY: Duration = Duration::from_secs(1);
/// An owner without jobs keeps its thread for this long after a request.
const IDLE: Duration = Duration::from_secs(10);

/// Tells the caller whether its change was stored.
pub type Reply = Box<dyn FnOnce(Result<(), Error>) + Send>;
/// A request that gives what is to be stored. It gets an error while the owner's jobs cannot be read.
pub type Change =
    Box<dyn FnOnce(Result<(&mut Scheduler, Time), Error>) -> Option<(Effects, Reply)> + Send>;
pub type Read = Box<dyn FnOnce(&Scheduler, Time) + Send>;

/// Apart, so that readers, who may be anyone, do not stand before the owner.
pub struct Requests {
    pub changes: mpsc::Receiver<Change>,
    pub reads: mpsc::Receiver<Read>,
}

pub struct DriverConfig {
    pub owner: Owner,
    pub masters: String,
    pub credentials: Credentials,
    pub addresses: Arc<Addresses>,
}

pub struct Driver {
    config: DriverConfig,
    changes: mpsc::Receiver<Change>,
    jobs: ClockedScheduler,
    /// The roles to connect with, if the master has a framework for the owner.
    stored_roles: Option<Vec<String>>,
    /// Held until the stored jobs are in the directory.
    loading: Option<mpsc::Sender<()>>,
    link: Option<Link>,
    /// The notes may all be gone. A framework ends with its last.
    may_be_idle: bool,
}

/// The machine with its clock, and the readers that wait to see it.
struct ClockedScheduler {
    scheduler: Scheduler,
    reads: mpsc::Receiver<Read>,
    /// The wall clock at the start, from which the machine's time is counted on monotonically.
    origin: (Time, Instant),
    /// The machine has its jobs, and has yet to hear of their tasks.
    is_half_loaded: bool,
}

impl ClockedScheduler {
    /// Reads both clocks, and gives the monotonic time.
    fn now(&mut self) -> Time {
        // First, so that a delay between the two readings makes no schedule early.
        let wall = SystemTime::now().into();
        let now = self.origin.0 + self.origin.1.elapsed();
        self.scheduler.observe_wall_clock(now, wall);
        now
    }

    fn show(&mut self, read: Read) {
        let now = self.now();
        read(&self.scheduler, now);
    }

    /// Awaits the master, and answers readers meanwhile. A listing asks every owner, so it would
    /// otherwise wait for the one whom the master is slowing down.
    async fn serve_reads_during<T>(&mut self, wait: impl Future<Output = T>) -> T {
        let mut wait = pin!(wait);
        loop {
            tokio::select! {
                biased;
                outcome = &mut wait => return outcome,
                Some(read) = self.reads.recv(), if !self.is_half_loaded => self.show(read),
            }
        }
    }
}

struct Link {
    framework: Framework,
    placements: PlacementLookup,
}

fn nonce() -> String {
    format!("{:.8}-", uuid::Uuid::new_v4().simple().to_string())
}

/// Safe to cancel. Asking says that the last event is dealt with.
async fn next_event(link: &mut Option<Link>) -> Result<Event, Error> {
    match link {
        Some(link) => link.framework.wait_for_event().await,
        None => pending().await,
    }
}

impl Driver {
    pub fn new(
        config: DriverConfig,
        directory: Arc<Directory>,
        requests: Requests,
        stored: Option<(Vec<String>, mpsc::Sender<()>)>,
    ) -> Self {
        let (stored_roles, loading) = stored.unzip();
        let jobs = ClockedScheduler {
            scheduler: Scheduler::new(config.owner.clone(), directory, nonce()),
            reads: requests.reads,
            origin: (SystemTime::now().into(), Instant::now()),
            is_half_loaded: false,
        };
        Self {
            config,
            changes: requests.changes,
            jobs,
            stored_roles,
            loading,
            link: None,
            may_be_idle: false,
        }
    }

    /// After any failure it begins again from what is stored. `on_idle` is called from time to time
    /// while the owner has no jobs.
    pub async fn run(&mut self, mut failure: Option<Error>, on_idle: &impl Fn()) -> Infallible {
        let name = framework_of(&self.config.owner);
        let mut reported = String::new();
        loop {
            self.link = None;
            match failure {
                Some(why) if self.stored_roles.is_none() => warn!("{name} has failed: {why}"),
                Some(why) if why.refusal_kind() == Some(RefusalKind::NotFound) => {
                    warn!("{why}; its jobs are gone with it");
                    self.stored_roles = None;
                }
                Some(why) => {
                    if !why.is_transient() {
                        self.loading = None;
                        if std::mem::replace(&mut reported, why.to_string()) != reported {
                            warn!("{name} starts again from its stored jobs: {why}");
                        }
                    }
                    self.pause(&why).await;
                }
                None => {}
            }
            let Err(why) = async {
                let loaded = self.load().await;
                self.jobs.is_half_loaded = false;
                loaded?;
                self.serve(on_idle).await
            }
            .await;
            failure = Some(why);
        }
    }

    /// Meanwhile readers get what was last known, and changes get the reason.
    async fn pause(&mut self, why: &Error) {
        let mut over = pin!(sleep(RETRY));
        loop {
            tokio::select! {
                () = &mut over => return,
                Some(change) = self.changes.recv() => drop(change(Err(why.clone()))),
                Some(read) = self.jobs.reads.recv() => self.jobs.show(read),
            }
        }
    }

    async fn connect(&mut self, roles: Vec<String>) -> Result<(), Error> {
        let DriverConfig { owner, masters, credentials, addresses } = &self.config;
        let operator = Operator::connect_with(masters, credentials.clone()).await?;
        let builder = Framework::builder(framework_of(owner)).failover_timeout(limits::TIMEOUT);
        let builder = roles.iter().fold(builder, |builder, role| builder.role(role));
        let framework = self
            .jobs
            .serve_reads_during(builder.credentials(credentials.clone()).connect(masters))
            .await?;
        self.link =
            Some(Link { framework, placements: PlacementLookup::new(operator, addresses.clone()) });
        self.stored_roles = Some(roles);
        self.may_be_idle = true;
        Ok(())
    }

    /// Makes the machine hold what the framework's notes do, which without one is nothing.
    fn read_notes(&mut self) {
        let now = self.jobs.now();
        let values: Vec<_> = (self.link.iter().map(|it| &it.framework))
            .flat_map(|it| it.note_keys().into_iter().map(move |key| (it.note(&key), key)))
            .filter_map(|(value, key)| Some((key.to_string(), value?)))
            .collect();
        let notes = values.iter().map(|(key, value)| (key.clone(), &**value)).collect();
        for error in self.jobs.scheduler.load(now, nonce(), &notes) {
            error!("{error}");
        }
        self.loading = None;
    }

    /// Reads the jobs, and hears how their tasks are doing before anything is decided.
    async fn load(&mut self) -> Result<(), Error> {
        if let Some(roles) = self.stored_roles.clone() {
            match self.connect(roles).await {
                // It has been torn down, and the owner has no room for another.
                Err(why) if why.refusal_kind() == Some(RefusalKind::Denied) => {
                    self.stored_roles = None
                }
                connected => connected?,
            }
        }
        self.jobs.is_half_loaded = true;
        self.read_notes();
        let now = self.jobs.now();
        let Some(Link { framework, placements }) = &self.link else { return Ok(()) };
        let tasks = framework.tasks();
        let mut placements = if tasks.is_empty() {
            BTreeMap::new()
        } else {
            self.jobs.serve_reads_during(placements.all(framework.id())).await?
        };
        for id in tasks {
            let placement = placements.remove(&id);
            self.jobs.scheduler.handle(now, Input::Inherited(id, placement));
        }
        while let Some(event) = tokio::select! {
            biased;
            event = next_event(&mut self.link) => Some(event),
            () = std::future::ready(()) => None,
        } {
            self.handle(event?).await?;
        }
        for id in self.jobs.scheduler.orphans() {
            warn!(
                "task {id} belongs to no stored job; it runs on until you kill it, or run its job again"
            );
        }
        self.tick().await
    }

    async fn serve(&mut self, on_idle: &impl Fn()) -> Result<Infallible, Error> {
        let mut next_tick = Instant::now();
        loop {
            let now = self.jobs.now();
            let due =
                self.jobs.scheduler.next_deadline().map(|at| at.since(now).min(LONGEST_SLEEP));
            if due.is_some_and(|it| it.is_zero()) && Instant::now() >= next_tick {
                self.tick().await?;
                next_tick = Instant::now() + TICK_INTERVAL;
                continue;
            }
            let wake = (Instant::now() + due.unwrap_or_default()).max(next_tick);
            // Those that are ready get their turn at random, so none keeps another waiting.
            tokio::select! {
                () = sleep_until(wake), if due.is_some() => {}
                () = sleep(IDLE), if self.link.is_none() => on_idle(),
                Some(change) = self.changes.recv() => self.change(change).await?,
                Some(read) = self.jobs.reads.recv() => self.jobs.show(read),
                event = next_event(&mut self.link) => self.handle(event?).await?,
            }
        }
    }

    async fn change(&mut self, change: Change) -> Result<(), Error> {
        let now = self.jobs.now();
        let Some((effects, reply)) = change(Ok((&mut self.jobs.scheduler, now))) else {
            return Ok(());
        };
        let stored = self.commit(effects).await;
        if stored.is_err() && self.link.is_none() {
            // The owner's first job is refused, as at its limit of frameworks.
            self.read_notes();
            reply(stored);
            return Ok(());
        }
        reply(stored.clone());
        stored
    }

    /// Stores what a request has changed in one job, all or nothing.
    async fn commit(&mut self, effects: Effects) -> Result<(), Error> {
        if effects.is_empty() {
            return Ok(());
        }
        if self.link.is_none() {
            self.connect(self.jobs.scheduler.roles()).await?;
        }
        let Some(Link { framework, .. }) = &mut self.link else { return Ok(()) };
        self.may_be_idle = true;
        let swaps: Vec<_> = (effects.into_iter())
            .filter_map(
                |it| if let Effect::Store(key, value) = it { Some((key, value)) } else { None },
            )
            .map(|(key, value)| {
                NoteSwap::new(key.clone(), framework.note(&key).unwrap_or_default(), value)
            })
            .collect();
        if self.jobs.serve_reads_during(framework.swap_notes(swaps)).await? {
            Ok(())
        } else {
            Err(Error::Internal("the stored jobs are not as they were left".into()))
        }
    }

    async fn tick(&mut self) -> Result<(), Error> {
        let now = self.jobs.now();
        let effects = self.jobs.scheduler.tick(now);
        self.apply_effects(now, effects);
        let is_idle = |it: &mut Link| {
            self.jobs.scheduler.is_empty()
                && it.framework.note_keys().is_empty()
                && it.framework.tasks().is_empty()
        };
        if std::mem::take(&mut self.may_be_idle)
            && let Some(link) = self.link.take_if(is_idle)
        {
            self.jobs.serve_reads_during(link.framework.finish()).await?;
            self.stored_roles = None;
        }
        Ok(())
    }

    async fn handle(&mut self, event: Event) -> Result<(), Error> {
        let input = match event {
            Event::TaskEnded { id, status, avoid, .. } => Input::Ended(id, status, avoid),
            Event::TaskUpdated { id, status, .. } | Event::HealthChanged { id, status, .. } => {
                let is_wanted =
                    status.state == TaskState::Running && self.jobs.scheduler.lacks_placement(&id);
                let placement = match self.link.as_ref().filter(|_| is_wanted) {
                    Some(link) => {
                        self.jobs.serve_reads_during(link.placements.of(&status.task)).await?
                    }
                    None => None,
                };
                Input::Task(id, status, placement)
            }
            Event::Revocation { id, tasks, protected, reason, .. } => Input::Revocation {
                id,
                tasks,
                protected,
                is_drain: reason == Some(Reason::Drained),
            },
            Event::RevocationCalledOff { id, .. } => {
                Input::Revocation { id, tasks: Vec::new(), protected: Vec::new(), is_drain: false }
            }
            _ => return Ok(()),
        };
        let now = self.jobs.now();
        let effects = self.jobs.scheduler.handle(now, input);
        self.apply_effects(now, effects);
        Ok(())
    }

    fn apply_effects(&mut self, now: Time, effects: Effects) {
        let Some(Link { framework, .. }) = &mut self.link else { return };
        let mut answers = Vec::new();
        for effect in effects {
            match effect {
                // Starting again would bring the same event, and hold up the owner's other jobs.
                Effect::Store(key, value) => {
                    self.may_be_idle |= value.is_empty();
                    if let Err(why) = framework.set_note(key.clone(), value) {
                        error!(
                            "{key} of {} is not stored, so its tasks may run again: {why}",
                            framework.name()
                        );
                    }
                }
                // Past the limit on roles, the tasks fail and say why.
                Effect::Submit(id, role, task) => {
                    let _ = framework.add_role(role);
                    framework.submit(task.id(id));
                }
                Effect::SubmitArray(array, role, template, indices) => {
                    let _ = framework.add_role(role);
                    framework.submit_array(array, template, indices);
                }
                Effect::WithdrawArray(array) => {
                    answers.push(Input::Withdrawn(array.clone(), framework.withdraw_array(&array)));
                }
                Effect::Kill(id) => drop(framework.kill(&id)),
                Effect::Withdraw(id) => drop(framework.withdraw(&id)),
                Effect::Substitute(revocation, tasks) => framework.substitute(&revocation, tasks),
            }
        }
        for input in answers {
            let effects = self.jobs.scheduler.handle(now, input);
            self.apply_effects(now, effects);
        }
    }
}
