//! Connects one owner's pure [`Scheduler`] to the clock and to that owner's framework.
//!
//! The effects of an event are passed to the SDK before the next event is requested. So what an
//! event changed is stored before the event is acknowledged, and after a failover the successor has
//! either the change or the event.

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

/// The least time between two ticks, so that a burst of events is evaluated once.
const TICK_INTERVAL: Duration = Duration::from_millis(10);
/// The driver wakes at least this often while a deadline is pending, to notice a step of the wall
/// clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
pub const RETRY: Duration = Duration::from_secs(1);
/// An owner without jobs keeps its thread for this long after a request.
const IDLE: Duration = Duration::from_secs(10);

/// Tells the caller whether its change was stored.
pub type Reply = Box<dyn FnOnce(Result<(), Error>) + Send>;
/// A request that changes a job, and returns the effects to store. It gets an error instead of the
/// scheduler while the owner's jobs cannot be loaded.
pub type Change =
    Box<dyn FnOnce(Result<(&mut Scheduler, Time), Error>) -> Option<(Effects, Reply)> + Send>;
pub type Read = Box<dyn FnOnce(&Scheduler, Time) + Send>;

pub struct DriverConfig {
    pub owner: Owner,
    pub masters: String,
    pub credentials: Credentials,
    pub addresses: Arc<Addresses>,
}

pub struct Driver {
    config: DriverConfig,
    /// Anyone may make reads, so they have a separate queue and cannot delay the owner's changes.
    changes: mpsc::Receiver<Change>,
    jobs: ClockedScheduler,
    /// The roles to connect with, if the master has a framework for the owner.
    stored_roles: Option<Vec<String>>,
    /// Dropped once the stored jobs are in the directory. `Owners::take_over` waits for that.
    loading: Option<mpsc::Sender<()>>,
    link: Option<Link>,
    /// Set when the last job may have been removed, in which case the framework is torn down.
    may_be_idle: bool,
}

/// The scheduler with its clock, and the queue of reads.
struct ClockedScheduler {
    scheduler: Scheduler,
    reads: mpsc::Receiver<Read>,
    /// The wall clock and the monotonic clock at the start. The scheduler's time is the first plus
    /// the monotonic time since.
    origin: (Time, Instant),
    /// The scheduler has loaded its jobs but not their tasks, so a read would show wrong counts.
    is_half_loaded: bool,
}

impl ClockedScheduler {
    /// Reads both clocks, and returns the monotonic time.
    fn now(&mut self) -> Time {
        // The wall clock is read first, so that a delay between the two readings cannot start a
        // cron job early.
        let wall = SystemTime::now().into();
        let now = self.origin.0 + self.origin.1.elapsed();
        self.scheduler.observe_wall_clock(now, wall);
        now
    }

    fn show(&mut self, read: Read) {
        let now = self.now();
        read(&self.scheduler, now);
    }

    /// Waits for the master, and answers reads in the meantime. A listing reads from every owner,
    /// so otherwise one owner whom the master throttles would delay everyone's listings.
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

/// This is cancel safe. Calling it acknowledges the previous event.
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
        changes: mpsc::Receiver<Change>,
        reads: mpsc::Receiver<Read>,
        stored: Option<(Vec<String>, mpsc::Sender<()>)>,
    ) -> Self {
        let (stored_roles, loading) = stored.unzip();
        let jobs = ClockedScheduler {
            scheduler: Scheduler::new(config.owner.clone(), directory, nonce()),
            reads,
            origin: (SystemTime::now().into(), Instant::now()),
            is_half_loaded: false,
        };
        Self { config, changes, jobs, stored_roles, loading, link: None, may_be_idle: false }
    }

    /// Runs for ever. After any failure it reloads the stored jobs. `on_idle` is called
    /// periodically while the owner has no jobs.
    pub async fn run(&mut self, mut failure: Option<Error>, on_idle: &impl Fn()) -> Infallible {
        let name = framework_of(&self.config.owner);
        let mut reported = String::new();
        loop {
            self.link = None;
            match failure {
                Some(why) if self.stored_roles.is_none() => warn!("{name} has failed: {why}"),
                Some(why) if why.refusal_kind() == Some(RefusalKind::NotFound) => {
                    warn!("{why}; its jobs were removed with it");
                    self.stored_roles = None;
                }
                Some(why) => {
                    if !why.is_transient() {
                        self.loading = None;
                        if std::mem::replace(&mut reported, why.to_string()) != reported {
                            warn!("{name} reloads its stored jobs after an error: {why}");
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

    /// Waits before the next try. Meanwhile reads get the last known state, and changes fail with
    /// `why`.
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
        let connect = builder.credentials(credentials.clone()).connect(masters);
        let framework = self.jobs.serve_reads_during(connect).await?;
        let placements = PlacementLookup { operator, addresses: addresses.clone() };
        self.link = Some(Link { framework, placements });
        self.stored_roles = Some(roles);
        self.may_be_idle = true;
        Ok(())
    }

    /// Loads the scheduler's jobs from the framework's notes. Without a framework, there are none.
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

    /// Loads the jobs and the state of their tasks, and only then runs the first tick.
    async fn load(&mut self) -> Result<(), Error> {
        if let Some(roles) = self.stored_roles.clone() {
            match self.connect(roles).await {
                // The framework was torn down, and the owner's limit on frameworks allows no new
                // one.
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
                "task {id} belongs to no stored job; it keeps running until you kill it or \
                 run its job again"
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
            // `select!` picks among the ready branches at random, so none of them starves.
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
            // The framework for the owner's first job was refused, for example by its limit on
            // frameworks. Undo the change.
            self.read_notes();
            reply(stored);
            return Ok(());
        }
        reply(stored.clone());
        stored
    }

    /// Stores what a request has changed in one job, atomically.
    async fn commit(&mut self, effects: Effects) -> Result<(), Error> {
        if effects.is_empty() {
            return Ok(());
        }
        if self.link.is_none() {
            self.connect(self.jobs.scheduler.roles()).await?;
        }
        let Some(Link { framework, .. }) = &mut self.link else { return Ok(()) };
        self.may_be_idle = true;
        let mut swaps = Vec::new();
        for effect in effects {
            if let Effect::Store(key, value) = effect {
                let expected = framework.note(&key).unwrap_or_default();
                swaps.push(NoteSwap::new(key, expected, value));
            }
        }
        if self.jobs.serve_reads_during(framework.swap_notes(swaps)).await? {
            Ok(())
        } else {
            Err(Error::Internal("the stored jobs differ from the scheduler's copy".into()))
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
            Event::Revocation { id, tasks, protected, reason, deadline, has_deadline, .. } => {
                let left = deadline.saturating_duration_since(std::time::Instant::now());
                let signal_at = has_deadline.then(|| self.jobs.now() + left);
                let is_drain = reason == Some(Reason::Drained);
                Input::Revocation { id, tasks, protected, is_drain, signal_at }
            }
            Event::RevocationCalledOff { id, .. } => Input::Revocation {
                id,
                tasks: Vec::new(),
                protected: Vec::new(),
                is_drain: false,
                signal_at: None,
            },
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
                // A failure is only logged. Reloading would deliver the same event again, and stall
                // the owner's other jobs.
                Effect::Store(key, value) => {
                    self.may_be_idle |= value.is_empty();
                    if let Err(why) = framework.set_note(key.clone(), value) {
                        error!(
                            "cannot store {key} of {}, so its tasks may run again: {why}",
                            framework.name()
                        );
                    }
                }
                // If the role cannot be added because of the limit on roles, the task fails with
                // that reason.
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
