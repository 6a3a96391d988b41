//! Every decision about jobs, as a pure state machine: no clock, socket or random source.
//!
//! News changes a job and stores it at once. What follows from it, starts and kills, is decided at
//! the next [`Machine::tick`], so that a burst of news is looked at once.

mod admission;
mod batch;
mod clock;
mod cron;
mod job;
mod requests;
mod revision;
mod revocation;
mod run;
mod service;
mod stored;
#[cfg(test)]
mod tests;
mod views;

use std::collections::{BTreeMap, BTreeSet};

use allot_sdk::{
    AgentId, NoteKey, Principal, Refusal, RefusalKind, RevocationId, RoleName, Task, TaskId,
    TaskStatus, Time, suggestion,
};

use self::clock::WallClock;
pub use self::job::Place;
use self::job::{Job, TaskName};
pub use self::requests::Footprint;

/// Whose a job is. On a master without credentials, nobody's.
pub type Owner = Option<Principal>;

/// Each owner's jobs share a framework. Its name is this, then a dot and the principal.
pub const FRAMEWORK: &str = "allot.jobs";

pub fn framework_of(owner: &Owner) -> String {
    owner.as_ref().map_or(FRAMEWORK.into(), |principal| format!("{FRAMEWORK}.{principal}"))
}

/// For an owner's framework to carry out, in order.
#[derive(Debug)]
pub enum Effect {
    /// An empty value removes the note.
    Store(NoteKey, Vec<u8>),
    Submit(TaskId, RoleName, Task),
    Kill(TaskId),
    /// Kills the task only if it has not been launched.
    Withdraw(TaskId),
    Substitute(RevocationId, Vec<TaskId>),
}

pub type Effects = Vec<(Owner, Effect)>;

/// What an owner's framework has heard.
#[derive(Debug)]
pub enum News {
    /// With its place, if the task has started and that is known.
    Task(TaskId, TaskStatus, Option<Place>),
    /// With the agents that another attempt should avoid.
    Ended(TaskId, TaskStatus, Vec<AgentId>),
    /// A task that came with the framework. Its status is still to come.
    Inherited(TaskId, Option<Place>),
    /// With no tasks, it is called off.
    Revocation { id: RevocationId, tasks: Vec<TaskId>, protected: Vec<TaskId>, is_drain: bool },
}

pub struct Machine {
    jobs: BTreeMap<String, Job>,
    /// To be looked at in the next tick.
    stale: BTreeSet<String>,
    /// Live tasks of jobs that are not stored, as after a restore from an older backup. They run on
    /// until a job of their name does.
    strays: BTreeMap<TaskId, Owner>,
    /// The revocations in which other tasks have been offered.
    answered: BTreeSet<(Owner, AgentId, RevocationId)>,
    /// Sets this run's task ids apart from every other's.
    nonce: String,
    launched: u64,
    clock: WallClock,
}

/// What a job needs while it decides.
struct Turn<'a> {
    now: Time,
    clock: WallClock,
    nonce: &'a str,
    launched: &'a mut u64,
    effects: Vec<Effect>,
}

impl Turn<'_> {
    fn wall(&self) -> Time {
        self.clock.at(self.now)
    }
}

fn refuse<T>(kind: RefusalKind, message: String) -> Result<T, Refusal> {
    Err(Refusal::new(kind, message))
}

impl Machine {
    pub fn new(nonce: String) -> Self {
        let (jobs, stale, strays, answered) = Default::default();
        Self { jobs, stale, strays, answered, nonce, launched: 0, clock: WallClock::default() }
    }

    /// Says what the wall clock shows at the monotonic time `now`.
    pub fn observe_wall_clock(&mut self, now: Time, wall: Time) {
        if self.clock.observe(now, wall) {
            let scheduled = self.jobs.values().filter(|it| it.state.next_run.is_some());
            self.stale.extend(scheduled.map(|it| it.name.clone()));
        }
    }

    /// Takes on the jobs in an owner's notes. Returns a complaint for each that cannot be read.
    pub fn load(&mut self, owner: &Owner, notes: &BTreeMap<String, &[u8]>) -> Vec<String> {
        let mut complaints = Vec::new();
        for (name, read) in stored::read_all(owner, notes) {
            match read {
                Ok(job) if !self.jobs.contains_key(&name) => {
                    self.stale.insert(name.clone());
                    self.jobs.insert(name, job);
                }
                Ok(_) => complaints.push(format!("job {name} has two owners")),
                Err(why) => complaints.push(format!("job {name} cannot be read: {why}")),
            }
        }
        complaints
    }

    /// The owner's framework is gone, and with it the jobs.
    pub fn forget(&mut self, owner: &Owner) {
        self.jobs.retain(|_, job| job.owner != *owner);
    }

    pub fn strays(&self) -> impl Iterator<Item = &TaskId> {
        self.strays.keys()
    }

    pub fn roles_of(&self, owner: &Owner) -> Vec<String> {
        let roles =
            self.jobs.values().filter(|it| it.owner == *owner).map(|it| it.spec().role.to_string());
        roles.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Whether `news` of this task would be of more use with its place.
    pub fn lacks_place(&self, id: &TaskId) -> bool {
        let job = TaskName::parse(id).and_then(|name| self.jobs.get(name.job));
        job.and_then(|it| it.tasks.get(id)).is_some_and(|it| it.place.is_none())
    }

    pub fn hear(&mut self, now: Time, owner: &Owner, news: News) -> Effects {
        let id = match &news {
            News::Task(id, ..) | News::Ended(id, ..) | News::Inherited(id, _) => id.clone(),
            News::Revocation { id, tasks, protected, is_drain } => {
                return self.on_revocation(owner, id, tasks, protected, *is_drain);
            }
        };
        let name = TaskName::parse(&id);
        let job =
            name.as_ref().and_then(|it| self.jobs.get_mut(it.job)).filter(|it| it.owner == *owner);
        let Some((job, name)) = job.zip(name) else {
            match news {
                News::Ended(..) => self.strays.remove(&id),
                News::Inherited(..) => self.strays.insert(id, owner.clone()),
                _ => None,
            };
            return Vec::new();
        };
        self.stale.insert(job.name.clone());
        match news {
            News::Task(_, status, place) => job.on_status(now, &id, &status, place),
            News::Ended(_, status, avoid) => job.on_end(now, &id, &status, avoid),
            News::Inherited(_, place) => job.inherit(now, id.clone(), &name, place),
            News::Revocation { .. } => {}
        }
        job.store().into_iter().map(|effect| (owner.clone(), effect)).collect()
    }

    /// When the next tick is due, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Time> {
        let stale = self.stale.first().map(|_| Time::default());
        stale.or_else(|| self.jobs.values().filter_map(|job| job.due).min())
    }

    pub fn tick(&mut self, now: Time) -> Effects {
        let mut effects = Effects::new();
        let due = self.jobs.values().filter(|job| job.due.is_some_and(|at| at <= now));
        let mut stale: BTreeSet<_> =
            due.map(|job| job.name.clone()).chain(std::mem::take(&mut self.stale)).collect();
        while let Some(name) = stale.pop_first() {
            let may_start = self
                .jobs
                .get(&name)
                .is_some_and(|job| job.state.has_started || self.awaited_by(job, now).is_none());
            let Some(job) = self.jobs.get_mut(&name) else { continue };
            let mut turn = Turn {
                now,
                clock: self.clock,
                nonce: &self.nonce,
                launched: &mut self.launched,
                effects: Vec::new(),
            };
            job.state.has_started |= may_start;
            let is_its_own = |id: &TaskId, owner: &mut Owner| {
                *owner == job.owner && TaskName::parse(id).is_some_and(|it| it.job == name)
            };
            turn.effects
                .extend(self.strays.extract_if(.., is_its_own).map(|(id, _)| Effect::Kill(id)));
            job.review(&mut turn);
            // What is stored goes first, so that no task is ahead of it.
            effects.extend(
                job.store()
                    .into_iter()
                    .chain(turn.effects)
                    .map(|effect| (job.owner.clone(), effect)),
            );
            if job.is_gone() {
                self.jobs.remove(&name);
            } else if job.is_ready(now) {
                let waiting = self
                    .jobs
                    .values()
                    .filter(|it| !it.state.has_started && it.spec().message.after.contains(&name));
                stale.extend(waiting.map(|it| it.name.clone()));
            }
        }
        effects
    }

    fn named(&self, name: &str) -> Result<&Job, Refusal> {
        self.jobs
            .get(name)
            .ok_or_else(|| Refusal::new(RefusalKind::NotFound, self.no_such_job(name)))
    }

    fn no_such_job(&self, name: &str) -> String {
        let hint = suggestion(name, self.jobs.keys().map(String::as_str));
        format!(
            "there is no job named {:?}; {}",
            &name[..name.floor_char_boundary(80)],
            hint.unwrap_or("see `allot job list`".into())
        )
    }

    /// A job in `after` that is not ready, and whether it never will be. Such a one comes first.
    fn awaited_by<'a>(&'a self, job: &'a Job, now: Time) -> Option<(&'a str, bool)> {
        let awaited =
            job.spec().message.after.iter().filter_map(|name| match self.jobs.get(name) {
                Some(other) if other.is_ready(now) => None,
                other => Some((name.as_str(), other.is_none_or(Job::has_given_up))),
            });
        awaited.max_by_key(|&(_, has_given_up)| has_given_up)
    }
}
