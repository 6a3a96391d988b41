//! One job: its revisions, its stored state, and its live tasks.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_proto::store::{JobEdit, JobNotifications};
use allot_sdk::batch::EndCause;
use allot_sdk::{
    AgentId, Indices, Outcome, Reason, RevocationId, Task, TaskId, TaskState, TaskStatus, Time,
};

use super::arrays::Array;
use super::notifications::Delivery;
use super::run::{Run, UNKNOWN_REVISION};
use super::store::Saved;
use super::{Context, Effect, Owner};
use crate::directory::{Entry, JobId, Readiness};
use crate::figures::RunFigures;
use crate::spec::{Kind, Spec};

#[derive(Clone, Default)]
pub struct Job {
    pub name: String,
    /// At most three: the present revision, the previous one, and the one that an update started
    /// from.
    pub revisions: BTreeMap<u64, Revision>,
    pub state: State,
    pub tasks: BTreeMap<TaskId, LiveTask>,
    /// Queued tasks, by their tag.
    pub arrays: BTreeMap<String, Array>,
    /// For each step, the tag of the array submitted last, unless a single task was submitted after
    /// it. Only this array may grow. New indices in an earlier one would overtake the tasks queued
    /// behind it.
    pub last_arrays: BTreeMap<Arc<str>, String>,
    /// Keyed by index.
    pub backoffs: BTreeMap<(Series, u64), Backoff>,
    pub delivery: Delivery,
    /// When the present batch of a rolling update began.
    pub batch_since: Option<Time>,
    /// What `next_run` was before the wall clock was set back.
    pub next_run_before_step: Option<Time>,
    /// When the job must be evaluated again.
    pub due: Option<Time>,
    /// When it leaves, if it is marked as archived. `None` is at once.
    pub leaves_at: Option<Time>,
    pub saved: Saved,
}

/// One version of a job's spec. Each edit makes a new revision.
#[derive(Clone)]
pub struct Revision {
    pub spec: Spec,
    /// Equal for revisions whose tasks are identical. A service replaces its instances when this
    /// changes.
    pub generation: u64,
    /// One for each step. Equal for revisions in which the step has the same "work": command,
    /// environment, directory and files. Resources and constraints may differ. A finished step of a
    /// batch job runs again when this changes.
    pub works: Vec<u64>,
}

/// One step of one run. The default stands for the instances of a service.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub run: u64,
    pub step: Arc<str>,
}

impl Series {
    pub fn of(run: u64, step: &str) -> Self {
        Self { run, step: step.into() }
    }

    /// The key of an instance's backoff.
    pub fn instance(index: u64) -> (Self, u64) {
        (Self::default(), index)
    }
}

/// The part of a job that is stored.
#[derive(Clone, Default, PartialEq)]
pub struct State {
    pub count: u64,
    pub revision: u64,
    pub previous: Option<u64>,
    pub revisions_made: u64,
    /// The latest revision that changed the work, or 0.
    pub work_changed_in: u64,
    /// By the wall clock, as are `next_run` and `last_due`.
    pub changed_at: Time,
    /// Set once the jobs in `after` have been ready. From then on they no longer matter.
    pub has_started: bool,
    pub is_stopped: bool,
    pub is_removed: bool,
    /// It has ended, and is about to leave the scheduler to make room for other jobs.
    pub is_archived: bool,
    pub update: Option<Update>,
    /// The revision that was rolled back, and why.
    pub rolled_back: Option<(u64, String)>,
    /// The oldest first.
    pub runs: Vec<Run>,
    pub next_run: Option<Time>,
    /// The latest scheduled time that was reached on time, with no recent jump of the wall clock.
    /// It keeps that time from firing twice if the clock is set back.
    pub last_due: Option<Time>,
    /// A run is due, but waits for earlier runs to end or, in a batch job, for the jobs in `after`.
    pub run_is_queued: bool,
    pub skipped_runs: u64,
    pub last_failure: String,
    /// Another owner's job held the name when this one was added.
    pub shares_name: bool,
    /// The owner of the job that each name in `after` stands for. It is fixed when the name is first
    /// looked up, so that nobody else's job can take that one's place.
    pub after_owners: BTreeMap<String, Owner>,
    /// The latest revisions, the oldest first.
    pub edits: Vec<JobEdit>,
    pub notifications: JobNotifications,
    pub failed_runs: u64,
    pub last_success: Option<Time>,
    /// When a scheduled time last passed without a run of its own.
    pub last_missed: Option<Time>,
}

/// A rolling update of a service, from the revision `from` to the present one.
#[derive(Clone, PartialEq)]
pub struct Update {
    pub from: u64,
    pub from_count: u64,
    /// The instances that have been selected to run the new revision so far.
    pub selected: Indices,
    pub failures: u64,
}

/// Delays the next task of an index that has failed.
#[derive(Clone, Default)]
pub struct Backoff {
    /// Consecutive failures.
    pub failures: u32,
    pub retry_at: Time,
    /// The agents on which it has failed, the latest first.
    pub avoid: Vec<AgentId>,
}

#[derive(Clone, Default)]
pub struct LiveTask {
    pub index: u64,
    /// In a service, the task's generation. In a batch or cron job, the number of its run.
    pub series: u64,
    /// Empty except in a pipeline.
    pub step: Arc<str>,
    /// `None` for an inherited task of a run, because its id does not say.
    pub generation: Option<u64>,
    /// Used only for tasks of a run.
    pub revision: u64,
    pub phase: Phase,
    pub since: Time,
    pub healthy: Option<bool>,
    /// Since when it has been running and, if it has a health check, healthy.
    pub healthy_since: Option<Time>,
    /// It is unlisted, and has been killed or will be at `kill_at`.
    pub is_stopping: bool,
    pub kill_at: Option<Time>,
    /// Discovery has listed it, or may have under an earlier leader.
    pub may_have_clients: bool,
    /// When each revocation that names it will send SIGTERM.
    pub signals_at: BTreeMap<RevocationId, Time>,
    /// A withdrawal was requested. The task ends as killed, unless it had already been launched.
    pub is_withdrawn: bool,
    /// Set while a drain of its agent asks for it to move.
    pub drain: Option<RevocationId>,
    pub placement: Option<Placement>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Unreachable,
    #[default]
    Waiting,
    Running,
}

#[derive(Clone, Debug)]
pub struct Placement {
    pub agent: AgentId,
    pub hostname: String,
    /// The agent's `address` attribute, if it has one. It is looked up only for tasks with ports.
    pub address: Option<String>,
    pub resources: allot_sdk::Resources,
}

/// The parts of a task's id: `JOB.INDEX.SERIES.TAG`, followed by `.rREVISION` for a task of a run,
/// and then by `.STEP` in a pipeline. A notification has its section's name as the step.
pub struct TaskName<'a> {
    pub job: &'a str,
    pub index: u64,
    pub series: u64,
    pub tag: &'a str,
    pub revision: u64,
    pub step: &'a str,
}

impl<'a> TaskName<'a> {
    pub fn parse(id: &'a TaskId) -> Option<Self> {
        let mut parts = id.as_str().split('.');
        Some(Self {
            job: parts.next()?,
            index: parts.next()?.parse().ok()?,
            series: parts.next()?.parse().ok()?,
            tag: parts.next()?,
            revision: (parts.next().and_then(|it| it.strip_prefix('r')?.parse().ok()))
                .unwrap_or(UNKNOWN_REVISION),
            step: parts.next().unwrap_or_default(),
        })
    }
}

/// How a task has ended, in one line.
pub fn describe_failure(status: &TaskStatus) -> String {
    let message = &status.message[..status.message.floor_char_boundary(300)];
    let detail = if message.is_empty() { String::new() } else { format!(": {message}") };
    let outcome = status.state.outcome().filter(|&it| it != Outcome::Finished);
    format!("task {} {}{detail}", status.task, outcome.map_or("exited".into(), |it| it.to_string()))
}

impl LiveTask {
    pub fn waiting(
        now: Time,
        index: u64,
        Series { run: series, step }: Series,
        generation: Option<u64>,
        revision: u64,
    ) -> Self {
        Self { index, series, step, generation, revision, since: now, ..Self::default() }
    }

    pub fn is_in(&self, series: &Series) -> bool {
        self.series == series.run && self.step == series.step
    }

    pub fn is_serving(&self) -> bool {
        self.healthy_since.is_some() && !self.is_stopping
    }
}

impl Job {
    pub fn new(name: String, revisions: BTreeMap<u64, Revision>, state: State) -> Self {
        Self { name, revisions, state, ..Self::default() }
    }

    pub fn target(&self) -> &Revision {
        &self.revisions[&self.state.revision]
    }

    pub fn spec(&self) -> &Spec {
        &self.target().spec
    }

    pub fn is_active(&self) -> bool {
        self.state.has_started && !self.state.is_stopped
    }

    pub fn is_gone(&self) -> bool {
        self.state.is_removed && !self.has_tasks() && self.delivery.task.is_none()
    }

    pub fn has_tasks(&self) -> bool {
        !(self.tasks.is_empty() && self.arrays.is_empty())
    }

    /// `None` while a batch job's next run is queued, since the last run's results are then
    /// outdated.
    pub fn latest_run(&self) -> Option<&Run> {
        let is_outdated = self.state.run_is_queued && matches!(self.spec().kind, Kind::Batch);
        self.state.runs.last().filter(|_| !is_outdated)
    }

    /// Whether the jobs that list this one in `after` may start.
    pub fn is_ready(&self, now: Time) -> bool {
        match self.spec().kind {
            Kind::Service(policy) => {
                self.is_active() && self.instances_up(now, policy).count() >= self.state.count
            }
            Kind::Batch => self.latest_run().is_some_and(Run::has_succeeded),
            Kind::Cron(_) => false,
        }
    }

    pub fn readiness(&self, now: Time) -> Readiness {
        if self.is_ready(now) {
            Readiness::Ready
        } else if self.state.is_stopped || self.latest_run().is_some_and(|it| it.ended_at.is_some())
        {
            Readiness::GivenUp
        } else {
            Readiness::Pending
        }
    }

    /// Each name in `after`, with the job that it stands for once that is known.
    pub fn awaited(&self) -> impl Iterator<Item = (&str, Option<JobId>)> {
        self.spec().message.after.iter().map(|text| {
            let bound = self.state.after_owners.get(text).map(|owner| JobId::new(owner, text));
            (text.as_str(), JobId::qualified(text).or(bound))
        })
    }

    /// Whether some name in `after` does not stand for a job yet.
    pub fn has_unbound_name(&self) -> bool {
        self.awaited().any(|(_, job)| job.is_none())
    }

    pub fn entry(&self, now: Time) -> Entry {
        Entry {
            is_cron: matches!(self.spec().kind, Kind::Cron(_)),
            holds_name: !self.state.shares_name,
            after: self.awaited().flat_map(|it| it.1).collect(),
            readiness: self.readiness(now),
            figures: self.figures(),
        }
    }

    pub fn figures(&self) -> RunFigures {
        let last = self.state.runs.iter().rfind(|it| it.ended_at.is_some() && !it.is_cancelled);
        RunFigures {
            last_run_failed: !self.state.is_stopped && last.is_some_and(Run::has_failed),
            failed_runs: self.state.failed_runs,
            skipped_runs: self.state.skipped_runs,
            last_success: self.state.last_success,
            last_missed: self.state.last_missed,
            notification_failed: self.state.notifications.last_was_given_up,
        }
    }

    pub fn inherit(
        &mut self,
        now: Time,
        id: TaskId,
        name: &TaskName,
        placement: Option<Placement>,
    ) {
        let generation = self.spec().service().map(|_| name.series);
        let live = LiveTask::waiting(
            now,
            name.index,
            Series::of(name.series, name.step),
            generation,
            name.revision,
        );
        self.tasks.insert(id, LiveTask { placement, may_have_clients: true, ..live });
    }

    pub fn on_status(
        &mut self,
        now: Time,
        id: &TaskId,
        status: &TaskStatus,
        placement: Option<Placement>,
    ) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let revision = self.revisions.values().find(|it| Some(it.generation) == task.generation);
        let step = revision.and_then(|it| it.spec.step(&task.step));
        let is_checked = step.map_or(status.healthy.is_some(), |it| it.task.health.is_some());
        task.placement = placement.or(task.placement.take());
        task.healthy = status.healthy;
        task.is_stopping |= status.state == TaskState::Killing;
        task.phase = match status.state {
            TaskState::Unreachable => Phase::Unreachable,
            TaskState::Staging => Phase::Waiting,
            _ => Phase::Running,
        };
        let is_healthy =
            task.phase == Phase::Running && (!is_checked || status.healthy == Some(true));
        task.healthy_since = is_healthy.then(|| task.healthy_since.unwrap_or(now));
        task.may_have_clients |= is_healthy;
    }

    pub fn on_end(&mut self, now: Time, id: &TaskId, status: &TaskStatus, avoid: Vec<AgentId>) {
        let Some(task) = self.tasks.remove(id) else { return };
        let Some((outcome, cause)) = status.state.outcome().zip(EndCause::of(status)) else {
            return;
        };
        let was_stopped_by_job = status.reason == Some(Reason::KilledByFramework)
            || (outcome == Outcome::Lost && task.is_stopping);
        if cause == EndCause::Revoked || was_stopped_by_job {
            // Nothing is counted or stored. The next evaluation finds the index without a task.
            return;
        }
        let is_service = self.spec().service().is_some();
        // The failure of a revision that was rolled back is the reason for that, and no longer news.
        let is_abandoned =
            is_service && self.state.update.is_none() && task.series != self.target().generation;
        if (is_service || outcome != Outcome::Finished) && !is_abandoned {
            self.state.last_failure = describe_failure(status);
        }
        if is_service {
            self.on_instance_end(now, &task, outcome);
        } else if let Some(name) = TaskName::parse(id) {
            self.on_index_end(now, &name, cause);
        }
        if let Some(backoff) = self.backoffs.get_mut(&self.backoff_key(&task)) {
            backoff.avoid = avoid;
        }
    }

    pub fn backoff_key(&self, task: &LiveTask) -> (Series, u64) {
        let run = if self.spec().service().is_some() { 0 } else { task.series };
        (Series { run, step: task.step.clone() }, task.index)
    }

    /// Counts a failure, and delays the next attempt.
    pub fn back_off(&mut self, now: Time, key: (Series, u64)) {
        let failures = self.backoffs.get(&key).map_or(0, |it| it.failures).saturating_add(1);
        let retry_at = now + self.spec().backoff(failures);
        self.backoffs.insert(key, Backoff { failures, retry_at, avoid: Vec::new() });
    }

    pub fn wake_at(&mut self, at: Time) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    pub fn evaluate(&mut self, context: &mut Context) {
        self.due = None;
        match self.spec().kind.clone() {
            Kind::Service(_) => {
                self.evaluate_service(context);
                self.kill_after_delay(context);
            }
            Kind::Batch => {
                if self.is_active() && self.latest_run().is_none() {
                    self.state.run_is_queued = false;
                    self.begin_run(context.wall());
                }
                self.evaluate_runs(context);
                if self.queue_run_for_new_work() {
                    self.wake_at(context.now);
                }
            }
            Kind::Cron(cron) => self.evaluate_cron(context, &cron),
        }
        self.evaluate_notifications(context);
        let State { revision, previous, ref update, .. } = self.state;
        let kept = [Some(revision), previous, update.as_ref().map(|it| it.from)];
        self.revisions.retain(|number, _| kept.contains(&Some(*number)));
    }

    /// Submits one task, which avoids the agents on which its index has failed.
    pub fn launch(&mut self, context: &mut Context, revision: u64, index: u64, series: &Series) {
        let (ids, template) = self.describe_tasks(revision, series, &context.new_tag());
        let backoff = self.backoffs.get(&(series.clone(), index));
        let avoid = backoff.into_iter().flat_map(|it| it.avoid.clone());
        let Revision { ref spec, generation, .. } = self.revisions[&revision];
        let task = spec.instance_mounts(index).fold(ids.task(&template, index), Task::mount);
        let task = task.avoid(avoid);
        context.effects.push(Effect::Submit(ids.task_id(index), spec.role.clone(), task));
        let in_id = self.series_in_id(revision, series);
        let live = LiveTask::waiting(context.now, index, in_id, Some(generation), revision);
        self.tasks.insert(ids.task_id(index), live);
        self.last_arrays.remove(&series.step);
    }

    pub fn stop_tasks(&mut self, context: &mut Context, applies: impl Fn(&LiveTask) -> bool) {
        let delay = self.shutdown_delay();
        let mut to_stop: Vec<_> =
            self.tasks.iter_mut().filter(|(_, it)| !it.is_stopping && applies(it)).collect();
        // Queued tasks are killed first. Otherwise they would start on the resources that the
        // others free.
        to_stop.sort_by_key(|(_, it)| it.phase);
        for (id, task) in to_stop {
            task.stop(context, id, delay);
        }
    }

    /// Withdraws the tasks that have not been launched. Only the SDK knows which those are: a task
    /// that looks queued here may already be running.
    pub fn withdraw_tasks(&mut self, context: &mut Context, applies: impl Fn(&LiveTask) -> bool) {
        for (id, task) in &mut self.tasks {
            let may_be_queued = task.phase == Phase::Waiting && !task.is_stopping;
            if may_be_queued && !task.is_withdrawn && applies(task) {
                task.is_withdrawn = true;
                context.effects.push(Effect::Withdraw(id.clone()));
            }
        }
    }

    pub fn stop_task(&mut self, context: &mut Context, id: &TaskId) {
        let delay = self.shutdown_delay();
        if let Some(task) = self.tasks.get_mut(id).filter(|it| !it.is_stopping) {
            task.stop(context, id, delay);
        }
    }
}
