//! The scheduler for one owner's jobs: a pure state machine, with no clock, socket or random
//! source. It sees other owners' jobs only through the [`Directory`].
//!
//! An [`Input`] updates a job and stores it at once. The starts and kills that follow are decided
//! at the next [`Scheduler::tick`], which evaluates each changed job. So a burst of inputs costs
//! one evaluation.

mod admission;
mod archive;
mod arrays;
mod batch;
mod clock;
mod cron;
mod job;
mod notifications;
mod questions;
mod requests;
mod revision;
mod revocation;
mod run;
mod run_views;
mod runs;
mod service;
mod shutdown_delay;
mod store;
mod stored;
#[cfg(test)]
mod tests;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use allot_sdk::{
    AgentId, ArrayId, Indices, NoteKey, Principal, Refusal, RefusalKind, RevocationId, RoleName,
    Task, TaskId, TaskStatus, Time,
};

pub use self::archive::{archive_entries, archived_view};
use self::clock::WallClock;
pub use self::job::Placement;
use self::job::{Job, TaskName};
pub use self::questions::RoomQuestion;
pub use self::requests::{check_owner, with_warning};
pub use self::run_views::{describe_end, index_ranges, parts};
use crate::directory::{Directory, JobId, Readiness};
use crate::spec::Trigger;

/// How often to check whether another owner's job is ready, while a job waits for it.
const POLL_OTHER_OWNERS_EVERY: Duration = Duration::from_millis(100);

/// The principal that owns a job. `None` on a master without credentials.
pub type Owner = Option<Principal>;

/// Each owner's jobs share one framework, named `allot.jobs.PRINCIPAL`, or just this without an
/// owner.
pub const FRAMEWORK: &str = "allot.jobs";

pub fn framework_of(owner: &Owner) -> String {
    owner.as_ref().map_or(FRAMEWORK.into(), |principal| format!("{FRAMEWORK}.{principal}"))
}

/// A call for the driver to make on the owner's framework. The order matters.
#[derive(Debug)]
pub enum Effect {
    /// An empty value removes the note.
    Store(NoteKey, Vec<u8>),
    Submit(TaskId, RoleName, Task),
    SubmitArray(ArrayId, RoleName, Task, Indices),
    /// The driver must answer with [`Input::Withdrawn`] before any other input.
    WithdrawArray(ArrayId),
    Kill(TaskId),
    /// Kills the task only if it has not been launched.
    Withdraw(TaskId),
    Substitute(RevocationId, Vec<TaskId>),
}

pub type Effects = Vec<Effect>;

/// An event from the owner's framework.
#[derive(Debug)]
pub enum Input {
    /// A task's status, with its placement if it has started and that is known.
    Task(TaskId, TaskStatus, Option<Placement>),
    /// A task's final status, with the agents that its next attempt should avoid.
    Ended(TaskId, TaskStatus, Vec<AgentId>),
    /// A task from before a failover. Its status follows.
    Inherited(TaskId, Option<Placement>),
    /// The indices that were withdrawn from an array. Its other tasks have been launched.
    Withdrawn(ArrayId, Indices),
    /// A revocation notice. With no tasks, the revocation is cancelled.
    Revocation {
        id: RevocationId,
        tasks: Vec<TaskId>,
        protected: Vec<TaskId>,
        is_drain: bool,
        /// When the master will send SIGTERM. `None` for a drain without a deadline.
        signal_at: Option<Time>,
    },
}

#[derive(Default)]
pub struct Scheduler {
    owner: Owner,
    directory: Arc<Directory>,
    jobs: BTreeMap<String, Job>,
    /// The jobs to evaluate in the next tick.
    dirty: BTreeSet<String>,
    /// For each job that is missing or not ready, the jobs that wait for it.
    waiters: BTreeMap<JobId, BTreeSet<String>>,
    /// When to check next on awaited jobs of other owners.
    poll_other_owners_at: Option<Time>,
    /// A job has been added or has ended, so ended jobs may have to make room.
    may_have_surplus: bool,
    /// How many more notes the jobs' logs may use, not counting each job's first segment.
    spare_segments: usize,
    /// Live tasks of jobs that are not stored, as after a restore from an older backup. They are
    /// killed when a job of that name is run.
    orphans: BTreeSet<TaskId>,
    /// For each agent, the latest revocation for which substitutes have been offered.
    answered: BTreeMap<AgentId, RevocationId>,
    /// Makes the task ids unique across restarts and failovers.
    nonce: String,
    launched: u64,
    clock: WallClock,
}

/// What a job needs while it is evaluated.
struct Context<'a> {
    now: Time,
    clock: WallClock,
    owner: &'a Owner,
    nonce: &'a str,
    launched: &'a mut u64,
    effects: Vec<Effect>,
}

impl Context<'_> {
    fn wall(&self) -> Time {
        self.clock.at(self.now)
    }

    /// A tag is the part of a task's id that makes it unique. The tasks of one array share a tag.
    fn new_tag(&mut self) -> String {
        *self.launched += 1;
        format!("{}{}", self.nonce, self.launched)
    }
}

fn refuse<T>(kind: RefusalKind, message: String) -> Result<T, Refusal> {
    Err(Refusal::new(kind, message))
}

impl Scheduler {
    pub fn new(owner: Owner, directory: Arc<Directory>, nonce: String) -> Self {
        Self { owner, directory, nonce, spare_segments: admission::SPARE_NOTES, ..Self::default() }
    }

    /// Says what the wall clock shows at the monotonic time `now`.
    pub fn observe_wall_clock(&mut self, now: Time, wall: Time) {
        if self.clock.observe(now, wall) {
            let scheduled = self.jobs.values().filter(|it| it.state.next_run.is_some());
            self.dirty.extend(scheduled.map(|it| it.name.clone()));
        }
    }

    /// Discards all state, and loads the jobs from the owner's notes. Returns an error message for
    /// each job that cannot be loaded. `nonce` must not have been used before.
    pub fn load(
        &mut self,
        now: Time,
        nonce: String,
        notes: &BTreeMap<String, &[u8]>,
    ) -> Vec<String> {
        let fresh = Self::new(self.owner.clone(), self.directory.clone(), nonce);
        let old = std::mem::replace(self, Self { clock: self.clock, ..fresh });
        let mut errors = Vec::new();
        for (name, read) in stored::read_all(notes) {
            match read {
                Ok(mut job) => {
                    self.publish(now, &mut job);
                    self.spare_segments = self.spare_segments.saturating_sub(job.extra_segments());
                    self.dirty.insert(name.clone());
                    self.jobs.insert(name, job);
                }
                Err(why) => errors.push(format!("job {name} cannot be read: {why}")),
            }
        }
        for name in old.jobs.keys().filter(|name| !self.jobs.contains_key(*name)) {
            self.directory.remove(&self.id_of(name));
        }
        errors
    }

    fn id_of(&self, name: &str) -> JobId {
        JobId::new(&self.owner, name)
    }

    /// Puts the job in the directory, which decides whether it holds its name.
    fn publish(&self, now: Time, job: &mut Job) {
        job.state.shares_name = !self.directory.put(self.id_of(&job.name), job.entry(now));
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn orphans(&self) -> impl Iterator<Item = &TaskId> {
        self.orphans.iter()
    }

    pub fn roles(&self) -> Vec<String> {
        let roles = self.jobs.values().map(|it| it.spec().role.to_string());
        roles.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Whether the driver should look up this task's placement.
    pub fn lacks_placement(&self, id: &TaskId) -> bool {
        let name = TaskName::parse(id).filter(|it| Trigger::of_key(it.step).is_none());
        let job = name.and_then(|name| self.jobs.get(name.job));
        job.is_some_and(|job| job.tasks.get(id).is_none_or(|it| it.placement.is_none()))
    }

    pub fn handle(&mut self, now: Time, input: Input) -> Effects {
        let id = match &input {
            Input::Task(id, ..) | Input::Ended(id, ..) | Input::Inherited(id, _) => id.clone(),
            Input::Withdrawn(array, _) => array.task_id(0),
            Input::Revocation { id, tasks, protected, is_drain, signal_at } => {
                return self.on_revocation(id, tasks, protected, *is_drain, *signal_at);
            }
        };
        let name = TaskName::parse(&id);
        let job = name.as_ref().and_then(|it| self.jobs.get_mut(it.job));
        let Some((job, name)) = job.zip(name) else {
            match input {
                Input::Ended(..) => self.orphans.remove(&id),
                Input::Inherited(..) => self.orphans.insert(id),
                _ => false,
            };
            return Vec::new();
        };
        self.dirty.insert(job.name.clone());
        let is_notification = Trigger::of_key(name.step).is_some();
        match input {
            Input::Ended(_, status, _) if is_notification => {
                job.on_notification_end(now, &id, &status);
            }
            Input::Inherited(..) if is_notification => job.delivery.task = Some(id.clone()),
            Input::Task(_, status, placement) => {
                job.on_launch(&id);
                job.on_status(now, &id, &status, placement);
            }
            Input::Ended(_, status, avoid) => {
                job.on_launch(&id);
                job.on_end(now, &id, &status, avoid);
            }
            Input::Inherited(_, placement) => job.inherit(now, id.clone(), &name, placement),
            Input::Withdrawn(_, taken_back) => job.on_withdrawn(name.tag, &taken_back),
            Input::Revocation { .. } => {}
        }
        job.store(&mut self.spare_segments)
    }

    /// When the next tick is due, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Time> {
        let dirty = self.dirty.first().map(|_| Time::default());
        dirty.or_else(|| {
            self.jobs.values().filter_map(|job| job.due).chain(self.poll_other_owners_at).min()
        })
    }

    pub fn tick(&mut self, now: Time) -> Effects {
        if self.poll_other_owners_at.take_if(|at| *at <= now).is_some() {
            self.poll_other_owners(now);
        }
        let due = self.jobs.values().filter(|job| job.due.is_some_and(|at| at <= now));
        self.dirty.extend(due.map(|job| job.name.clone()));
        let mut effects = Effects::new();
        while let Some(name) = self.dirty.pop_first() {
            effects.extend(self.evaluate(now, &name));
            if self.dirty.is_empty() && std::mem::take(&mut self.may_have_surplus) {
                self.archive_surplus(now);
            }
        }
        effects
    }

    fn evaluate(&mut self, now: Time, name: &str) -> Effects {
        // Release 0.1 did not store what the names in `after` stand for.
        if self.jobs.get(name).is_some_and(|it| !it.state.has_started && it.has_unbound_name())
            && let Some(mut job) = self.jobs.remove(name)
        {
            self.bind_after(&mut job);
            self.publish(now, &mut job);
            self.jobs.insert(name.into(), job);
        }
        let waiting = self.jobs.get(name).filter(|it| !it.state.has_started);
        let awaited = waiting.and_then(|it| self.awaited_by(it, now));
        let may_start = awaited.is_none();
        if let Some((other, _)) = awaited {
            self.poll_other_owners_at.get_or_insert(now + POLL_OTHER_OWNERS_EVERY);
            self.waiters.entry(other).or_default().insert(name.into());
        }

        let Some(job) = self.jobs.get_mut(name) else { return Effects::new() };
        let mut context = Context {
            now,
            clock: self.clock,
            owner: &self.owner,
            nonce: &self.nonce,
            launched: &mut self.launched,
            effects: Vec::new(),
        };
        job.state.has_started |= may_start;
        let is_its_own = |id: &TaskId| TaskName::parse(id).is_some_and(|it| it.job == name);
        context.effects.extend(self.orphans.extract_if(.., is_its_own).map(Effect::Kill));
        job.evaluate(&mut context);
        if job.state.is_archived {
            job.due = job.leaves_at.filter(|&at| now < at);
            job.state.is_removed = job.due.is_none();
        }
        self.may_have_surplus |= !job.state.is_archived && job.ended_at().is_some();
        // The writes go first, so that no task starts before the state that accounts for it is
        // stored.
        let mut effects = job.store(&mut self.spare_segments);
        effects.append(&mut context.effects);
        let readiness = job.readiness(now);
        let id = JobId::new(&self.owner, name);
        self.directory.update(&id, readiness, job.figures());
        if job.is_gone() {
            self.jobs.remove(name);
            self.directory.remove(&id);
            self.poll_other_owners_at.get_or_insert(now);
        } else if readiness == Readiness::Ready {
            self.dirty.extend(self.waiters.remove(&id).unwrap_or_default());
        }
        effects
    }

    /// Marks the jobs dirty that wait for another owner's job, if that job is now ready.
    fn poll_other_owners(&mut self, now: Time) {
        self.waiters.retain(|other, waiters| {
            waiters.retain(|it| self.jobs.get(it).is_some_and(|it| !it.state.has_started));
            let is_own = other.owner == self.owner && self.jobs.contains_key(&other.name);
            if !waiters.is_empty() && !is_own {
                let can_be_bound = self.directory.holder(&other.name).is_some()
                    && waiters.iter().filter_map(|it| self.jobs.get(it)).any(Job::has_unbound_name);
                if can_be_bound || self.directory.readiness(other) == Some(Readiness::Ready) {
                    self.dirty.append(waiters);
                } else {
                    self.poll_other_owners_at = Some(now + POLL_OTHER_OWNERS_EVERY);
                }
            }
            !waiters.is_empty()
        });
    }

    fn named(&self, name: &str) -> Result<&Job, Refusal> {
        self.jobs.get(name).ok_or_else(|| self.directory.no_such_job(name))
    }

    /// A job in `after` that is not ready, and whether it has given up. One that has is preferred.
    fn awaited_by(&self, job: &Job, now: Time) -> Option<(JobId, bool)> {
        let awaited = job.awaited().filter_map(|(text, id)| {
            let id = id.unwrap_or_else(|| self.id_of(text));
            let own = self.jobs.get(&id.name).filter(|_| id.owner == self.owner);
            match own.map(|it| it.readiness(now)).or_else(|| self.directory.readiness(&id)) {
                Some(Readiness::Ready) => None,
                Some(Readiness::Pending) => Some((id, false)),
                Some(Readiness::GivenUp) | None => Some((id, true)),
            }
        });
        awaited.max_by_key(|&(_, has_given_up)| has_given_up)
    }

    /// A job's name as this scheduler's owner would write it.
    fn shown(&self, id: &JobId) -> String {
        if id.owner == self.owner { id.name.clone() } else { id.to_string() }
    }
}
