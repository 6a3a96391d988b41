//! The life of a custom executor: its subscription, its size, and when it is killed.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::mem::take;
use std::time::Duration;

use allot_model::units::format_size_rounded;
use allot_model::{Outcome, Reason, TaskId, TaskState, TaskStatus, Time};
use tracing::warn;

use super::Ledger;
use super::guests::{Guest, Room};
use super::mesos::Shutdown;
use crate::host::devices::Devices;
use crate::runtime::cgroups::{Layout, Limits, Resized};
use crate::runtime::supervisor::wire::{Launch, Request};
use crate::tasks::executor_events::{MOST_EXECUTORS, Word};
use crate::tasks::launcher::Rejection;
use crate::tasks::records::{ExecutorRecord, Verdict};

const RESIZE_PAUSE: Duration = Duration::from_millis(250);

pub(crate) enum Errand {
    Tell(TaskId, Word),
    /// One at a time for each executor. [`Ledger::resized`] takes the result.
    Resize(TaskId, Box<Resize>),
    /// The executor has ended.
    Forget(TaskId),
}

/// What an executor is to have, with its present tasks.
#[derive(Clone)]
pub(crate) struct Resize {
    pub limits: Limits,
    pub cgroups: Option<Layout>,
    /// Its command's process and all its devices, if these may have changed.
    pub devices: Option<(i32, Devices)>,
}

#[derive(Default)]
pub(crate) struct Executors {
    pub errands: Vec<Errand>,
    pub(super) live: BTreeMap<TaskId, Host>,
    /// The executor to tell once a task's end is stored.
    pub(super) owed: HashMap<TaskId, TaskId>,
    /// The executors of tasks that have ended, and those tasks, oldest first.
    pub(super) past: HashMap<TaskId, TaskId>,
    pub(super) past_order: VecDeque<TaskId>,
    /// Why the latest executors and refused launches ended, for tasks that come just too late.
    pub(super) epitaphs: VecDeque<(TaskId, String)>,
}

/// A live executor.
#[derive(Default)]
pub(super) struct Host {
    /// Its live tasks.
    pub guests: BTreeMap<TaskId, Guest>,
    pub subscribed: bool,
    /// Since the agent started.
    pub has_subscribed: bool,
    /// Of a Mesos executor that is being killed.
    pub shutdown: Option<Shutdown>,
    /// Since when it has been running and not subscribed.
    absent_since: Option<Time>,
    /// What its cgroup is known to have, and what it is being given.
    size: Option<Limits>,
    resizing: Option<Resize>,
    /// Those whose nodes it is known to have.
    devices: Option<Devices>,
    retry_at: Option<Time>,
    /// Since when it has used more memory than it has, and how much it uses.
    swollen: Option<(Time, u64)>,
}

impl Executors {
    pub(super) fn note_end(&mut self, status: &TaskStatus) {
        if self.epitaphs.len() == MOST_EXECUTORS {
            self.epitaphs.pop_front();
        }
        self.epitaphs.push_back((status.task.clone(), status.message.clone()));
    }
}

impl Ledger {
    pub(super) fn recover_executors(&mut self) {
        let live = || self.tasks.iter().filter(|(_, task)| !task.record.ended);
        for (id, _) in live().filter(|(_, task)| task.record.executor.is_some()) {
            self.executors.live.insert(id.clone(), Host::default());
        }
        for (id, task) in live() {
            if let Some(guest) = &task.record.guest
                && let Some(host) = self.executors.live.get_mut(guest.executor.as_str())
            {
                host.guests.insert(id.clone(), Guest::new(guest, &task.record.resources, None));
            }
        }
    }

    /// Refuses a launch that is of one executor too many.
    pub(super) fn check_executors(&self, launch: Launch) -> Result<Launch, Rejection> {
        if launch.executor_secret.is_some() && self.executors.live.len() >= MOST_EXECUTORS {
            let why = format!("this agent has its limit of {MOST_EXECUTORS} executors");
            return Err(Rejection::new(Outcome::Dropped, Reason::AgentFault, why));
        }
        Ok(launch)
    }

    /// Takes note of a task that is being admitted, if it is an executor.
    pub(super) fn admit_executor(
        &mut self,
        id: &TaskId,
        launch: &Launch,
    ) -> Option<ExecutorRecord> {
        let secret = launch.executor_secret.clone()?;
        self.executors.live.insert(id.clone(), Host::default());
        let has_own_dev = launch.containment.as_ref().is_some_and(|it| it.has_own_dev);
        Some(ExecutorRecord { secret, limits: launch.limits, verdict: None, has_own_dev })
    }

    pub fn has_executor(&self, id: &TaskId) -> bool {
        self.executors.live.contains_key(id)
    }

    pub fn authenticate(&self, id: &str, secret: &str) -> Option<TaskId> {
        let (id, _) = self.executors.live.get_key_value(id)?;
        let record = &self.tasks.get(id)?.record;
        (record.mesos.is_none() && record.executor.as_ref()?.has_secret(secret)).then(|| id.clone())
    }

    /// `held` are the tasks that the executor says it has.
    pub fn subscribed(&mut self, now: Time, executor: &TaskId, held: &[String]) {
        let Some(host) = self.executors.live.get_mut(executor) else { return };
        (host.subscribed, host.has_subscribed, host.absent_since) = (true, true, None);
        host.shutdown.iter_mut().for_each(|shutdown| shutdown.is_told = false);
        let held: HashSet<_> = held.iter().map(String::as_str).collect();
        let mut missing = Vec::new();
        for (id, guest) in host.guests.iter_mut().filter(|(_, guest)| guest.is_handed()) {
            guest.told_to_stop = false;
            missing.extend((!held.contains(id.as_str())).then(|| id.clone()));
        }
        missing.into_iter().for_each(|id| self.guest_is_missing(now, id));
    }

    pub fn unsubscribed(&mut self, executor: &TaskId) {
        if let Some(host) = self.executors.live.get_mut(executor) {
            host.subscribed = false;
        }
    }

    pub fn resized(&mut self, now: Time, executor: &TaskId, result: Result<Resized, String>) {
        let Some(host) = self.executors.live.get_mut(executor) else { return };
        let Some(Resize { limits, devices, .. }) = host.resizing.take() else { return };
        if let Some((_, devices)) = devices {
            host.devices = result.is_ok().then_some(devices);
        }
        host.size = (result == Ok(Resized::Fully)).then_some(limits);
        host.retry_at = host.size.is_none().then_some(now + RESIZE_PAUSE);
        host.swollen = match result {
            Ok(Resized::ExceptMemory(used)) => Some((host.swollen.map_or(now, |it| it.0), used)),
            Ok(Resized::Fully) | Err(_) => None,
        };
        let mut waiting = Vec::new();
        for (id, guest) in host.guests.iter_mut().filter(|(_, it)| it.room == Room::Coming) {
            guest.room = Room::Made;
            waiting.push(id.clone());
        }
        let Err(why) = result else { return };
        for id in waiting {
            let why = format!("executor {executor} could not be given room for the task: {why}");
            self.end_guest(now, id, Outcome::Dropped, Some(Reason::AgentFault), why);
        }
    }

    /// Does what is due for every executor, and returns when that is next needed.
    pub fn tend_executors(&mut self, now: Time, patience: Duration) -> Option<Time> {
        let mut live = take(&mut self.executors.live);
        let due = live.iter_mut().filter_map(|(id, host)| self.tend(now, patience, id, host)).min();
        self.executors.live = live;
        due
    }

    fn tend(
        &mut self,
        now: Time,
        patience: Duration,
        id: &TaskId,
        host: &mut Host,
    ) -> Option<Time> {
        if host.shutdown.is_some() {
            return self.tend_shutdown(now, id, host);
        }
        self.note_most_lent(id, host);
        let task = self.tasks.get(id).filter(|task| task.record.started && !task.doomed)?;
        let (record, cgroups) = (task.record.executor.as_ref()?, task.record.cgroups.as_ref());
        if let Some(verdict) = record.verdict.clone() {
            // An earlier run of the agent may have died before it could tell the supervisor.
            return self.condemn(id, verdict);
        }
        let is_mesos = task.record.mesos.is_some();
        let wanted = host.guests.values().fold(record.limits, |sum, guest| guest.add_to(sum));
        let devices = task.record.leader.filter(|_| record.has_own_dev).and_then(|leader| {
            let mut devices = task.record.resources.devices().clone();
            for (kind, names) in host.guests.values().flat_map(|guest| &guest.devices) {
                devices.entry(kind.clone()).or_default().extend(names.iter().cloned());
            }
            (host.devices.as_ref() != Some(&devices)).then_some((leader, devices))
        });
        self.executors.errands.extend(host.resize(now, id, cgroups, wanted, devices));

        let unresponsive = |message| Verdict { message, out_of_memory: false };
        let mut due = host.retry_at.filter(|_| host.resizing.is_none());
        let mut is_due = |at: Time| {
            due = Some(due.map_or(at, |due| due.min(at)));
            at <= now
        };
        if !host.subscribed && is_due(*host.absent_since.get_or_insert(now) + patience) {
            let place = if is_mesos { "$MESOS_AGENT_ENDPOINT" } else { "$ALLOT_EXECUTOR_SOCKET" };
            let why = format!(
                "it did not subscribe within {patience:?}; an executor must connect to \
                 {place}, and again whenever its stream breaks"
            );
            return self.condemn(id, unresponsive(why));
        }
        if let Some((_, used)) = host.swollen.filter(|(since, _)| is_due(*since + patience)) {
            let [used, has] = [used, wanted.mem_bytes.unwrap_or(0)].map(format_size_rounded);
            let message = format!(
                "it has {has} and still used {used}, {patience:?} after the end of a task; free a \
                 task's memory when it ends, or give the executor more mem"
            );
            return self.condemn(id, Verdict { message, out_of_memory: true });
        }
        // Mesos never ends an executor for a slow kill, so those written for it get longer.
        let leeway = if is_mesos { patience } else { Duration::ZERO };
        let unready = if is_mesos { self.unready_groups(host) } else { HashSet::new() };
        for (task, guest) in &mut host.guests {
            if host.subscribed {
                self.tend_guest(now, id, task, guest, &unready);
            }
            if guest.stop_by.is_some_and(|at| is_due(at + leeway)) {
                let grace = guest.grace + leeway;
                let why =
                    format!("it did not stop task {task} within the grace period of {grace:?}");
                return self.condemn(id, unresponsive(why));
            }
            guest.limit_ends().filter(|&at| at > now).map(&mut is_due);
        }
        due
    }

    /// Has the executor killed. Nothing more is due for it.
    fn condemn(&mut self, id: &TaskId, verdict: Verdict) -> Option<Time> {
        warn!("killing executor {id}: {}", verdict.message);
        let task = self.tasks.get_mut(id)?;
        task.record.executor.as_mut()?.verdict = Some(verdict);
        task.doomed = true;
        self.changed.insert(id.clone());
        self.request(Request::Kill(id.to_string()));
        None
    }

    /// If `status` is the end of an executor, ends its tasks, and adds what the agent knows to it.
    pub(super) fn close_executor(&mut self, status: &mut TaskStatus) {
        let Some(outcome) = status.state.outcome() else { return };
        let Some(host) = self.executors.live.remove(&status.task) else { return };
        self.executors.errands.push(Errand::Forget(status.task.clone()));
        let is_mesos = self.tasks.get(&status.task).is_some_and(|task| task.record.mesos.is_some());
        let record = self.tasks.get(&status.task).and_then(|task| task.record.executor.as_ref());
        let verdict = record.and_then(|record| record.verdict.clone());
        if let Some(verdict) = verdict.filter(|_| outcome == Outcome::Killed) {
            let reason = match verdict.out_of_memory {
                true => Reason::OutOfMemory,
                false => Reason::ExecutorUnresponsive,
            };
            status.state = TaskState::Ended(Outcome::Failed);
            let why = format!("the agent killed the executor: {}", verdict.message);
            *status = status.clone().because(reason, why);
        }
        if host.shutdown.is_some() && matches!(outcome, Outcome::Finished | Outcome::Failed) {
            (status.state, status.reason) = (TaskState::Ended(Outcome::Killed), None);
            status.message = format!("shut down on request; the command {}", status.message);
        }
        let first_limit = status.mem_limit;
        status.mem_limit = first_limit.max(host.size.and_then(|size| size.mem_bytes));
        if let Some((first, last)) = first_limit.zip(status.mem_limit) {
            let [first, last] = [first, last]
                .map(|it| format!("limit {}", allot_model::units::format_size_rounded(it)));
            status.message = status.message.replacen(&first, &last, 1);
        }

        self.executors.note_end(status);

        for (id, guest) in host.guests {
            let (outcome, reason) = match outcome {
                _ if !guest.is_handed() => (Outcome::Dropped, Reason::ExecutorEnded),
                Outcome::Dropped | Outcome::Lost => (outcome, Reason::ExecutorEnded),
                _ if guest.doomed => (Outcome::Killed, Reason::ExecutorEnded),
                _ if guest.was_stopped_for_time(status.time) => {
                    (Outcome::Failed, Reason::TimeLimit)
                }
                // Mesos frameworks retry with more memory on this reason alone.
                _ if is_mesos && status.reason == Some(Reason::OutOfMemory) => {
                    (Outcome::Failed, Reason::OutOfMemory)
                }
                _ => (Outcome::Failed, Reason::ExecutorEnded),
            };
            let why = format!("its executor {} ended: {}", status.task, status.message);
            self.end_guest(status.time, id, outcome, Some(reason), why);
        }
    }
}

impl Host {
    /// A task that has just come does not wait for the next try.
    fn resize(
        &mut self,
        now: Time,
        id: &TaskId,
        cgroups: Option<&Layout>,
        limits: Limits,
        devices: Option<(i32, Devices)>,
    ) -> Option<Errand> {
        if self.resizing.is_some() {
            return None;
        }
        let cgroups = cgroups.filter(|_| self.size != Some(limits));
        let is_needed = cgroups.is_some() || devices.is_some();
        let mut newcomers = false;
        for guest in self.guests.values_mut().filter(|guest| guest.room == Room::Needed) {
            guest.room = if is_needed { Room::Coming } else { Room::Made };
            newcomers = true;
        }
        if !is_needed || !(newcomers || self.retry_at.is_none_or(|at| at <= now)) {
            return None;
        }
        let resize = self.resizing.insert(Resize { limits, cgroups: cgroups.cloned(), devices });
        Some(Errand::Resize(id.clone(), Box::new(resize.clone())))
    }
}
