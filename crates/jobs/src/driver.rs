//! The shell around the machine: a clock, and one framework for each owner.
//!
//! An event's effects are handed to the SDK before the next event is asked for. So what an event
//! changed is stored before it is acknowledged, and a successor has the one or the other.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use allot_sdk::{
    Credentials, Error, Event, Framework, NoteSwap, Operator, Principal, Reason, RefusalKind,
    TaskState, Time, api, limits,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{error, warn};

use crate::machine::{Effect, Effects, FRAMEWORK, Machine, News, Owner, framework_of};
use crate::places::Places;

/// News that comes within this time is looked at together.
const TICK_PACE: Duration = Duration::from_millis(10);
/// A step of the wall clock is noticed within this time.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(1);

/// The way to the masters.
#[derive(Clone)]
pub struct Cluster {
    masters: String,
    credentials: Arc<dyn Fn(Option<Principal>) -> Credentials + Send + Sync>,
}

impl Cluster {
    /// `credentials` gives an admin's, in the name of a principal or of nobody.
    pub fn new(
        masters: impl Into<String>,
        credentials: impl Fn(Option<Principal>) -> Credentials + Send + Sync + 'static,
    ) -> Self {
        Self { masters: masters.into(), credentials: Arc::new(credentials) }
    }

    pub(crate) async fn operator(&self) -> Result<Operator, Error> {
        Operator::connect_with(&self.masters, (self.credentials)(None)).await
    }
}

/// Something to do on the machine. It gives what is to be stored, and whom to tell once that is.
pub type Errand = Box<dyn FnOnce(&mut Machine, Time) -> (Effects, Box<dyn FnOnce() + Send>) + Send>;

struct Driver<'a> {
    cluster: &'a Cluster,
    places: Places,
    machine: Machine,
    frameworks: BTreeMap<Owner, Framework>,
    /// Those whose notes may all be gone. A framework ends with its last.
    may_be_idle: BTreeSet<Owner>,
    /// Counts events, so that no owner is always asked first.
    turns: usize,
    /// The wall clock at the start, from which the machine's time is counted on monotonically.
    origin: (Time, Instant),
}

/// Runs until it is dropped. After any failure it begins again from what is stored.
pub async fn run(cluster: Cluster, mut errands: mpsc::Receiver<Errand>) {
    let mut reported = String::new();
    loop {
        let Err(why) = async { Driver::load(&cluster).await?.serve(&mut errands).await }.await;
        if !why.is_transient() && std::mem::replace(&mut reported, why.to_string()) != reported {
            warn!("the scheduler of jobs starts again: {why}");
        }
        sleep(RETRY).await;
    }
}

impl<'a> Driver<'a> {
    async fn load(cluster: &'a Cluster) -> Result<Self, Error> {
        let nonce = format!("{:.8}-", uuid::Uuid::new_v4().simple().to_string());
        let (operator, frameworks) = (cluster.operator().await?, BTreeMap::new());
        let mut driver = Self {
            cluster,
            places: Places::new(operator.clone()),
            machine: Machine::new(nonce),
            frameworks,
            may_be_idle: BTreeSet::new(),
            turns: 0,
            origin: (SystemTime::now().into(), Instant::now()),
        };
        let listed = operator.frameworks().await?.into_iter();
        for info in
            listed.filter(|it| it.state() != api::FrameworkState::Removed).filter_map(|it| it.info)
        {
            let owner = match info.name.strip_prefix(FRAMEWORK) {
                Some("") => None,
                Some(rest) if rest.starts_with('.') => Some(rest[1..].parse()?),
                _ => continue,
            };
            // The others are added as they are needed, which drops those that no longer are.
            driver.connect(&owner, info.roles.into_iter().take(1).collect()).await?;
        }
        if !driver.frameworks.is_empty() {
            driver.inherit().await?;
        }
        Ok(driver)
    }

    /// Reads both clocks, and gives the monotonic time.
    fn now(&mut self) -> Time {
        // First, so that a delay between the two readings makes no schedule early.
        let wall = SystemTime::now().into();
        let now = self.origin.0 + self.origin.1.elapsed();
        self.machine.observe_wall_clock(now, wall);
        now
    }

    async fn connect(&mut self, owner: &Owner, roles: Vec<String>) -> Result<(), Error> {
        let builder = Framework::builder(framework_of(owner)).failover_timeout(limits::TIMEOUT);
        let builder = roles.into_iter().fold(builder, |builder, role| builder.role(role));
        let framework = builder
            .credentials((self.cluster.credentials)(owner.clone()))
            .connect(&self.cluster.masters)
            .await?;
        self.frameworks.insert(owner.clone(), framework);
        self.may_be_idle.insert(owner.clone());
        Ok(())
    }

    /// Reads the jobs, and hears how their tasks are doing before anything is decided.
    async fn inherit(&mut self) -> Result<(), Error> {
        let mut places = self.places.all().await?;
        let now = self.now();
        for (owner, framework) in &self.frameworks {
            let values: Vec<_> = framework
                .note_keys()
                .into_iter()
                .filter_map(|key| Some((key.to_string(), framework.note(&key)?)))
                .collect();
            let notes = values.iter().map(|(key, value)| (key.clone(), &**value)).collect();
            for complaint in self.machine.load(owner, &notes) {
                error!("{complaint}");
            }
            for id in framework.tasks() {
                let place = places.remove(&id);
                self.machine.hear(now, owner, News::Inherited(id, place));
            }
        }
        while self.hear_if_waiting().await? {}
        for id in self.machine.strays() {
            warn!(
                "task {id} belongs to no stored job; it runs on until you kill it, or run its job again"
            );
        }
        self.tick().await
    }

    async fn serve(
        mut self,
        errands: &mut mpsc::Receiver<Errand>,
    ) -> Result<std::convert::Infallible, Error> {
        let mut ticked = Instant::now();
        loop {
            let now = self.now();
            let due = self.machine.next_deadline().map(|at| at.since(now).min(LONGEST_SLEEP));
            let wake = (Instant::now() + due.unwrap_or_default()).max(ticked + TICK_PACE);
            let is_due = due.is_some_and(|it| it.is_zero()) && ticked.elapsed() >= TICK_PACE;
            tokio::select! {
                biased;
                () = async { if !is_due { sleep_until(wake).await } }, if due.is_some() => {
                    self.tick().await?;
                    ticked = Instant::now();
                }
                Some(errand) = errands.recv() => {
                    let now = self.now();
                    let (effects, answer) = errand(&mut self.machine, now);
                    self.commit(effects).await?;
                    answer();
                    // Readers cannot keep events waiting.
                    self.hear_if_waiting().await?;
                }
                (owner, event) = next_event(&mut self.frameworks, self.turns) => self.hear(owner, event).await?,
            }
        }
    }

    async fn tick(&mut self) -> Result<(), Error> {
        let now = self.now();
        let effects = self.machine.tick(now);
        self.carry_out(effects);
        for owner in std::mem::take(&mut self.may_be_idle) {
            if self
                .frameworks
                .get(&owner)
                .is_some_and(|it| it.note_keys().is_empty() && it.tasks().is_empty())
                && let Some(framework) = self.frameworks.remove(&owner)
            {
                framework.finish().await?;
            }
        }
        Ok(())
    }

    async fn hear_if_waiting(&mut self) -> Result<bool, Error> {
        tokio::select! {
            biased;
            (owner, event) = next_event(&mut self.frameworks, self.turns) => self.hear(owner, event).await.map(|()| true),
            () = std::future::ready(()) => Ok(false),
        }
    }

    async fn hear(&mut self, owner: Owner, event: Result<Event, Error>) -> Result<(), Error> {
        self.turns += 1;
        let news = match event {
            Ok(Event::TaskEnded { id, status, avoid, .. }) => News::Ended(id, status, avoid),
            Ok(Event::TaskUpdated { id, status, .. } | Event::HealthChanged { id, status, .. }) => {
                let place =
                    match status.state == TaskState::Running && self.machine.lacks_place(&id) {
                        true => self.places.of(&status.task).await?,
                        false => None,
                    };
                News::Task(id, status, place)
            }
            Ok(Event::Revocation { id, tasks, protected, reason, .. }) => {
                News::Revocation { id, tasks, protected, is_drain: reason == Some(Reason::Drained) }
            }
            Ok(Event::RevocationCalledOff { id, .. }) => {
                News::Revocation { id, tasks: Vec::new(), protected: Vec::new(), is_drain: false }
            }
            Ok(_) => return Ok(()),
            Err(why) if why.refusal_kind() == Some(RefusalKind::NotFound) => {
                warn!("{why}; its jobs are gone with it");
                self.frameworks.remove(&owner);
                self.machine.forget(&owner);
                return Ok(());
            }
            Err(why) => return Err(why),
        };
        let now = self.now();
        let effects = self.machine.hear(now, &owner, news);
        self.carry_out(effects);
        Ok(())
    }

    fn carry_out(&mut self, effects: Effects) {
        for (owner, effect) in effects {
            let Some(framework) = self.frameworks.get_mut(&owner) else { continue };
            match effect {
                // Starting again would bring the same event, and hold up every other job.
                Effect::Store(key, value) => {
                    self.may_be_idle.extend(value.is_empty().then_some(owner));
                    if let Err(why) = framework.set_note(key.clone(), value) {
                        error!(
                            "{key} of {} is not stored, so its tasks may run again: {why}",
                            framework.name()
                        );
                    }
                }
                Effect::Submit(id, role, task) => {
                    // Past the limit on roles, the task fails and says why.
                    let _ = framework.add_role(role);
                    framework.submit(task.id(id));
                }
                Effect::Kill(id) => drop(framework.kill(&id)),
                Effect::Withdraw(id) => drop(framework.withdraw(&id)),
                Effect::Substitute(revocation, tasks) => framework.substitute(&revocation, tasks),
            }
        }
    }

    /// Stores what a request has changed in one job, all or nothing.
    async fn commit(&mut self, effects: Effects) -> Result<(), Error> {
        let Some((owner, _)) = effects.first() else { return Ok(()) };
        let owner = owner.clone();
        if !self.frameworks.contains_key(&owner) {
            self.connect(&owner, self.machine.roles_of(&owner)).await?;
        }
        let Some(framework) = self.frameworks.get_mut(&owner) else { return Ok(()) };
        self.may_be_idle.insert(owner);
        let swaps: Vec<_> = (effects.into_iter())
            .filter_map(|(_, effect)| {
                if let Effect::Store(key, value) = effect { Some((key, value)) } else { None }
            })
            .map(|(key, value)| {
                NoteSwap::new(key.clone(), framework.note(&key).unwrap_or_default(), value)
            })
            .collect();
        match framework.swap_notes(swaps).await? {
            true => Ok(()),
            false => Err(Error::Internal("the stored jobs are not as they were left".into())),
        }
    }
}

/// Safe to cancel. Asking an owner's framework says that its last event is dealt with.
async fn next_event(
    frameworks: &mut BTreeMap<Owner, Framework>,
    turn: usize,
) -> (Owner, Result<Event, Error>) {
    let mut waits: Vec<_> =
        frameworks.iter_mut().map(|(owner, it)| (owner, Box::pin(it.wait_for_event()))).collect();
    let first = turn % waits.len().max(1);
    waits.rotate_left(first);
    poll_fn(|context| {
        let mut polls = waits.iter_mut().map(|(owner, wait)| {
            wait.as_mut().poll(context).map(|event| ((*owner).clone(), event))
        });
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    })
    .await
}
