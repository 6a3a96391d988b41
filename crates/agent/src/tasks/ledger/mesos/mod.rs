//! Where the ledger's rules differ for tasks of the Mesos API: how an executor is found, sized and
//! shut down, and kills that bring their own grace period.

mod listing;
mod updates;

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use allot_model::{TaskId, Time};

pub(super) use self::updates::{queue, released};
use super::executors::Host;
use super::guests::{LEAST_GRACE, Room};
use super::{Errand, Ledger, Task};
use crate::runtime::supervisor::wire::{KillWithin, Request};
use crate::runtime::usage::Subject;
use crate::tasks::executor_events::Word;
use crate::tasks::gateway_types::{Caller, Counts, Denial, Event, Proof, Sandbox};
use crate::tasks::records::MesosRecord;

/// Between SIGTERM and SIGKILL, for an executor that has let its own grace period pass.
const LAST_GRACE_MILLIS: u64 = 1000;

#[derive(Default)]
pub(super) struct Books {
    /// Acknowledgements that wait for the next commit, and for the one under way.
    unstored: Vec<Errand>,
    storing: Vec<Errand>,
    /// Of commands and executors that have ended, oldest first.
    past: VecDeque<Sandbox>,
    ends: Counts,
}

pub(super) struct Shutdown {
    by: Time,
    /// On the executor's present stream.
    pub is_told: bool,
}

impl Task {
    pub(super) fn kill_request(&self, id: &TaskId) -> Request {
        let (id, grace_millis) = (id.to_string(), self.record.terms.grace_millis);
        match self.record.mesos {
            Some(_) => Request::KillWithin(KillWithin { id, grace_millis }),
            None => Request::Kill(id),
        }
    }
}

impl Ledger {
    /// Follows the task's launch, and is stored with it.
    pub fn keep_mesos(&mut self, id: &TaskId, mesos: Option<MesosRecord>) {
        if let Some((task, mut mesos)) = self.tasks.get_mut(id).zip(mesos)
            && task.record.mesos.is_none()
        {
            let user = task.launch.as_ref().and_then(|launch| launch.user.as_ref());
            mesos.uid = user.map_or(mesos.uid, |user| user.uid);
            task.record.mesos = Some(Box::new(mesos));
            self.changed.insert(id.clone());
        }
    }

    fn mesos_record(&self, id: &TaskId) -> Option<&MesosRecord> {
        self.tasks.get(id)?.record.mesos.as_deref()
    }

    /// Whether the proof fits any live Mesos executor.
    pub fn is_any_executor(&self, proof: &Proof) -> bool {
        self.executors.live.keys().any(|id| self.proves(id, proof))
    }

    fn proves(&self, id: &TaskId, proof: &Proof) -> bool {
        let Some(record) = self.tasks.get(id).map(|task| &task.record) else { return false };
        record.mesos.as_ref().zip(record.executor.as_ref()).is_some_and(|(mesos, it)| match proof {
            Proof::Secret(secret) => it.has_secret(secret),
            Proof::User(uid) => *uid == 0 || *uid == mesos.uid,
            Proof::Process(executor) => executor == id,
        })
    }

    /// The live executors that have the caller's names, and whose proof it has.
    fn proven(&self, caller: &Caller) -> Result<Vec<(&TaskId, &Host)>, Denial> {
        let is_named = |(id, _): &(&TaskId, &Host)| {
            self.mesos_record(id).is_some_and(|it| {
                it.framework == caller.framework && it.executor_id == caller.executor
            })
        };
        let mut named = self.executors.live.iter().filter(is_named).peekable();
        named.peek().ok_or(Denial::UnknownExecutor)?;
        Ok(named.filter(|(id, _)| self.proves(id, &caller.proof)).collect())
    }

    /// Where the processes of those executors are.
    pub fn executors_fitting(&self, caller: &Caller) -> Result<Vec<Subject>, Denial> {
        let subject = |(id, _): (&TaskId, _)| {
            let record = &self.tasks.get(id)?.record;
            let cgroups = record.cgroups.clone();
            Some(Subject { id: id.clone(), cgroups, leader: record.leader, disk_bytes: None })
        };
        Ok(self.proven(caller)?.into_iter().filter_map(subject).collect())
    }

    /// The live executor that the caller is. One that is on its way out may share its names with
    /// its successor, and is then known only by its secret or by `task`.
    pub fn find_executor(&self, caller: &Caller, task: Option<&str>) -> Result<TaskId, Denial> {
        let fit = |(id, host): &(&TaskId, &Host)| {
            let stays = host.shutdown.is_none() && self.tasks.get(*id).is_some_and(|it| !it.doomed);
            (task.is_some_and(|task| self.guest_called(host, task).is_some()), stays)
        };
        let proven = self.proven(caller)?.into_iter();
        proven.max_by_key(fit).map(|(id, _)| id.clone()).ok_or(Denial::Impostor)
    }

    pub fn require_subscribed(&self, executor: &TaskId) -> Result<(), Denial> {
        let host = self.executors.live.get(executor);
        host.filter(|host| host.has_subscribed).map(drop).ok_or(Denial::NotSubscribed)
    }

    pub fn description_of(&self, executor: &TaskId) -> Vec<u8> {
        self.mesos_record(executor).map(|it| it.description.clone()).unwrap_or_default()
    }

    /// Among those that the executor has been handed.
    fn guest_called(&self, host: &Host, name: &str) -> Option<TaskId> {
        let mut handed = host.guests.iter().filter(|(_, guest)| guest.is_handed()).map(|it| it.0);
        handed.find(|id| self.mesos_record(id).is_some_and(|it| it.task_id == name)).cloned()
    }

    /// The tasks that a subscribing executor has. It names only those of which no update has been
    /// acknowledged.
    pub fn held_by(&self, executor: &TaskId, named: &HashSet<String>) -> Vec<String> {
        let guests = self.executors.live.get(executor).into_iter().flat_map(|it| it.guests.keys());
        let is_held = |id: &&TaskId| {
            self.tasks.get(*id).is_some_and(|task| task.record.started)
                || self.mesos_record(id).is_some_and(|it| named.contains(&it.task_id))
        };
        guests.filter(is_held).map(TaskId::to_string).collect()
    }

    /// A kill whose grace period replaces the task's own.
    pub fn kill_within(&mut self, now: Time, id: TaskId, grace: Duration) {
        if let Some(guest) = self.guest(&id) {
            guest.told_to_stop &= guest.kill_grace.replace(grace) == Some(grace);
            guest.grace = grace.max(LEAST_GRACE);
        } else if let Some(task) = self.tasks.get_mut(&id) {
            let grace_millis = grace.as_millis() as u64;
            task.record.terms.grace_millis = grace_millis;
            // Of other tasks, the supervisor is told the grace period only at their launch.
            if task.record.mesos.is_none() && task.launch.is_none() && !task.record.ended {
                self.request(Request::KillWithin(KillWithin { id: id.to_string(), grace_millis }));
            }
        }
        self.kill(now, id);
    }

    /// Begins the grace period of a running Mesos executor. False for any other task.
    pub(super) fn shut_down(&mut self, now: Time, id: &TaskId) -> bool {
        let task = self.tasks.get(id);
        let task = task.filter(|it| it.record.mesos.is_some() && it.record.started && !it.doomed);
        let Some((task, host)) = task.zip(self.executors.live.get_mut(id)) else { return false };
        let by = now + Duration::from_millis(task.record.terms.grace_millis);
        let shutdown = host.shutdown.get_or_insert(Shutdown { by, is_told: false });
        shutdown.by = shutdown.by.min(by);
        true
    }

    /// Returns when it is next needed.
    pub(super) fn tend_shutdown(
        &mut self,
        now: Time,
        id: &TaskId,
        host: &mut Host,
    ) -> Option<Time> {
        let shutdown = host.shutdown.as_mut()?;
        if host.subscribed && !std::mem::replace(&mut shutdown.is_told, true) {
            self.executors.errands.push(Errand::Tell(id.clone(), Word::Gateway(Event::Shutdown)));
        }
        if now < shutdown.by {
            return Some(shutdown.by);
        }
        let task = self.tasks.get_mut(id).filter(|task| !task.doomed)?;
        task.doomed = true;
        task.record.terms.grace_millis = LAST_GRACE_MILLIS;
        let request = task.kill_request(id);
        self.request(request);
        None
    }

    /// What a Mesos executor's tasks have written stays in its sandbox, so its limit on disk never falls.
    pub(super) fn note_most_lent(&mut self, id: &TaskId, host: &Host) {
        let disk = host.guests.values().fold(0u64, |sum, it| sum.saturating_add(it.disk_bytes));
        let mesos = self.tasks.get_mut(id).and_then(|task| task.record.mesos.as_mut());
        if let Some(mesos) = mesos.filter(|it| disk > it.most_disk_bytes) {
            mesos.most_disk_bytes = disk;
            self.changed.insert(id.clone());
        }
    }

    /// The groups of which a task is not yet stored, or has no room.
    pub(super) fn unready_groups(&self, host: &Host) -> HashSet<String> {
        let waiting = host.guests.iter().filter(|(_, guest)| !guest.is_handed());
        let groups = waiting.filter_map(|(id, guest)| {
            let task = self.tasks.get(id).filter(|it| !it.stored || guest.room != Room::Made)?;
            Some(task.record.mesos.as_ref()?.group.clone()).filter(|group| !group.is_empty())
        });
        groups.collect()
    }
}
