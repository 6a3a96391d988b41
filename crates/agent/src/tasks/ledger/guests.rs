//! The tasks in custom executors, called guests here, from their launch to their end.
//!
//! A guest is handed over once, and only after it is stored. Its executor is told to forget its end
//! only after that is stored.

use std::collections::HashSet;
use std::time::Duration;

use allot_model::agent::Assignment;
use allot_model::{
    Enforcement, Outcome, Reason, Resources, TaskId, TaskKind, TaskState, TaskStatus, Time,
};
use allot_proto::v1::executor_event::{Acknowledged, Event, Kill, Launch};
use allot_proto::v1::relayed_request::Request;

use super::{Errand, Executors, Ledger};
use crate::host::devices::Devices;
use crate::runtime::cgroups::Limits;
use crate::tasks::executor_events::Word;
use crate::tasks::gateway_types;
use crate::tasks::launcher::Rejection;
use crate::tasks::records::GuestRecord;

/// An executor cannot answer in no time, and its other tasks would pay for that.
pub(super) const LEAST_GRACE: Duration = Duration::from_secs(1);
/// Ended guests whose executor is remembered, and whose ids are refused.
const PAST_GUESTS: usize = 10_000;

/// Whether the executor's cgroup has grown for a guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    Needed,
    Coming,
    Made,
}

pub(super) struct Guest {
    /// Until it is handed over. After a restart there is no telling, so it counts as handed over.
    launch: Option<Box<Launch>>,
    cpu_millis: u64,
    pub mem_bytes: u64,
    pub disk_bytes: u64,
    pub devices: Devices,
    time_limit: Option<Duration>,
    handed_at: Option<Time>,
    pub grace: Duration,
    /// The grace period that came with its kill.
    pub kill_grace: Option<Duration>,
    pub room: Room,
    /// The master wants it killed.
    pub doomed: bool,
    /// On the executor's present stream.
    pub told_to_stop: bool,
    pub stop_by: Option<Time>,
}

impl Guest {
    pub fn new(record: &GuestRecord, resources: &Resources, launch: Option<Box<Launch>>) -> Self {
        Self {
            room: if launch.is_some() { Room::Needed } else { Room::Made },
            launch,
            cpu_millis: resources.amounts().cpu_millis(),
            mem_bytes: resources.amounts().mem_bytes(),
            time_limit: record.time_limit_millis.map(Duration::from_millis),
            handed_at: record.handed_unix_micros.map(Time::from_micros),
            grace: Duration::from_millis(record.grace_millis).max(LEAST_GRACE),
            disk_bytes: resources.amounts().disk_bytes(),
            devices: resources.devices().clone(),
            kill_grace: None,
            doomed: false,
            told_to_stop: false,
            stop_by: None,
        }
    }

    pub fn is_handed(&self) -> bool {
        self.launch.is_none()
    }

    pub fn add_to(&self, mut limits: Limits) -> Limits {
        limits.cpu_millis = limits.cpu_millis.saturating_add(self.cpu_millis);
        limits.mem_bytes = limits.mem_bytes.map(|bytes| bytes.saturating_add(self.mem_bytes));
        limits
    }

    pub fn limit_ends(&self) -> Option<Time> {
        Some(self.handed_at? + self.time_limit?)
    }

    pub fn was_stopped_for_time(&self, now: Time) -> bool {
        !self.doomed && self.limit_ends().is_some_and(|end| end <= now)
    }
}

impl Ledger {
    /// `enforces` are the limits that this agent enforces.
    pub fn launch_guest(&mut self, now: Time, assignment: Assignment, enforces: Enforcement) {
        let Assignment { task, resources, .. } = assignment;
        let TaskKind::InExecutor { executor, data } = &task.kind else { return };
        if self.tasks.contains_key(&task.id) {
            return;
        }
        let is_open = self.executors.live.get(executor).is_some_and(|it| it.shutdown.is_none())
            && self.tasks.get(executor).is_some_and(|executor| !executor.doomed);
        let checked = self.check_admission(&task.id).and_then(|()| {
            if self.executor_of(task.id.as_str()).is_some() {
                let why = "this agent has already had a task with this id; choose a new one";
                return Err(Rejection::new(Outcome::Dropped, Reason::InvalidTask, why));
            }
            crate::tasks::launcher::check(&task, enforces)?;
            is_open.then_some(()).ok_or_else(|| {
                let why = match self.executors.epitaphs.iter().rfind(|it| it.0 == *executor) {
                    Some((_, cause)) => format!("its executor {executor} has ended: {cause}"),
                    None => format!("its executor {executor} has ended, or is being killed"),
                };
                Rejection::new(Outcome::Dropped, Reason::ExecutorEnded, why)
            })
        });
        let record = GuestRecord {
            executor: executor.to_string(),
            grace_millis: task.grace.as_millis() as u64,
            time_limit_millis: task.time_limit.map(|limit| limit.as_millis() as u64),
            handed_unix_micros: None,
        };
        let launch = Launch {
            task_id: task.id.to_string(),
            name: task.name,
            resources: Some(resources.clone().into()),
            data: task.gateway.as_ref().map_or(data, |it| &it.annotation).to_vec(),
            labels: task.template.labels,
        };
        let guest = Guest::new(&record, &resources, Some(Box::new(launch)));
        self.admit(&task.id, resources).record.guest = Some(record);
        if let Err(Rejection { outcome, reason, message, .. }) = checked {
            self.end_guest(now, task.id, outcome, Some(reason), message);
        } else if let Some(host) = self.executors.live.get_mut(executor) {
            host.guests.insert(task.id, guest);
            self.launch_waits = true;
        }
    }

    /// Says where to look instead, if a read is of a guest.
    pub fn redirect(&self, request: &Request) -> Option<String> {
        let task = match request {
            Request::ReadOutput(read) => &read.task_id,
            Request::ReadFile(read) => &read.task_id,
            Request::ReadUsage(_) => return None,
        };
        let executor = self.executor_of(task)?;
        Some(format!(
            "task {task} has no output or sandbox of its own; read those of its executor, {executor}"
        ))
    }

    /// The executor that a task runs in, or lately ran in.
    fn executor_of(&self, id: &str) -> Option<&str> {
        match self.tasks.get(id) {
            Some(task) => task.record.guest.as_ref().map(|guest| guest.executor.as_str()),
            None => self.executors.past.get(id).map(TaskId::as_str),
        }
    }

    pub(super) fn guest(&mut self, id: &TaskId) -> Option<&mut Guest> {
        let executor = &self.tasks.get(id)?.record.guest.as_ref()?.executor;
        self.executors.live.get_mut(executor.as_str())?.guests.get_mut(id)
    }

    /// False if the task is no live guest.
    pub(super) fn kill_guest(&mut self, now: Time, id: &TaskId) -> bool {
        let Some(guest) = self.guest(id) else { return false };
        guest.doomed = true;
        if !guest.is_handed() {
            self.end_guest(
                now,
                id.clone(),
                Outcome::Killed,
                None,
                "killed before it started".into(),
            );
        }
        true
    }

    /// Tells a subscribed executor what it has yet to hear about one guest. The groups in
    /// `unready` are not handed over yet.
    pub(super) fn tend_guest(
        &mut self,
        now: Time,
        executor: &TaskId,
        id: &TaskId,
        guest: &mut Guest,
        unready: &HashSet<String>,
    ) {
        let mut tell = |word| self.executors.errands.push(Errand::Tell(executor.clone(), word));
        if guest.handed_at.is_none() {
            let Some(task) = self.tasks.get_mut(id) else { return };
            let mesos = task.record.mesos.as_ref();
            let waits = mesos.is_some_and(|it| unready.contains(&it.group));
            if !task.stored || guest.room != Room::Made || waits {
                return;
            }
            match (guest.launch.take(), mesos) {
                (Some(launch), None) => tell(Word::Native(Event::Launch(*launch))),
                (Some(launch), Some(mesos)) => tell(Word::Gateway(gateway_types::Event::Launch {
                    group: mesos.group.clone(),
                    description: launch.data,
                })),
                (None, _) => {}
            }
            guest.handed_at = Some(now);
            if let Some(record) = task.record.guest.as_mut().filter(|_| guest.time_limit.is_some())
            {
                record.handed_unix_micros = Some(now.as_micros());
                self.changed.insert(id.clone());
            }
        }
        if (guest.doomed || guest.was_stopped_for_time(now)) && !guest.told_to_stop {
            guest.told_to_stop = true;
            let end = now + guest.grace;
            guest.stop_by = Some(guest.stop_by.map_or(end, |at| at.min(end)));
            let grace_millis = guest.grace.as_millis() as u64;
            tell(match self.tasks.get(id).and_then(|task| task.record.mesos.as_ref()) {
                None => Word::Native(Event::Kill(Kill { task_id: id.to_string(), grace_millis })),
                Some(mesos) => Word::Gateway(gateway_types::Event::Kill {
                    task: mesos.task_id.clone(),
                    grace: guest.kill_grace,
                }),
            });
        }
    }

    /// The error says that the task is not the executor's to speak for.
    pub fn executor_reports(
        &mut self,
        now: Time,
        executor: &TaskId,
        id: TaskId,
        state: TaskState,
        message: String,
    ) -> Result<(), String> {
        let foreign = || format!("task {id} was not handed to executor {executor}");
        let known = self.tasks.get(&id).map(|task| &task.record);
        if known
            .is_some_and(|it| it.guest.as_ref().is_none_or(|it| it.executor != executor.as_str()))
        {
            return Err(foreign());
        }
        let started = known.is_some_and(|record| record.started);
        if let Some(guest) = self.guest(&id) {
            if !guest.is_handed() {
                return Err(foreign());
            }
            let late = guest.was_stopped_for_time(now);
            if !started {
                self.report(TaskStatus::new(id.clone(), 1, TaskState::Running, now));
            }
            match state.outcome() {
                Some(Outcome::Killed) if late => {
                    let why = "it ran past its time limit, and its executor stopped it".into();
                    self.end_guest(now, id.clone(), Outcome::Failed, Some(Reason::TimeLimit), why);
                }
                Some(outcome) => self.end_guest(now, id.clone(), outcome, None, message),
                None => {}
            }
        }
        if state.is_ended() {
            let unstored = self.changed.contains(&id) || self.storing.iter().any(|it| it.0 == id);
            self.executors.owed.insert(id.clone(), executor.clone());
            if !unstored {
                self.guest_end_is_stored(&id);
            }
        }
        Ok(())
    }

    pub(super) fn guest_end_is_stored(&mut self, id: &TaskId) {
        if let Some(executor) = self.executors.owed.remove(id) {
            let event = Event::Acknowledged(Acknowledged { task_id: id.to_string() });
            self.executors.errands.push(Errand::Tell(executor, Word::Native(event)));
        }
    }

    /// The executor has subscribed, and does not have a task that it may have been sent.
    pub(super) fn guest_is_missing(&mut self, now: Time, id: TaskId) {
        let (outcome, why) = match self.tasks.get(&id).is_some_and(|task| task.record.started) {
            true => (Outcome::Lost, "its executor subscribed again, and no longer has it"),
            false => {
                (Outcome::Dropped, "the stream to its executor broke before it was handed over")
            }
        };
        self.end_guest(now, id, outcome, None, why.into());
    }

    pub(super) fn end_guest(
        &mut self,
        now: Time,
        id: TaskId,
        outcome: Outcome,
        reason: Option<Reason>,
        message: String,
    ) {
        // Number 1 is the start. The master may have had one that a crash made the agent forget.
        let mut status =
            TaskStatus::new(id, 2, TaskState::Ended(outcome), now).with_message(message);
        status.reason = reason;
        self.close_guest(status);
    }

    pub(super) fn close_guest(&mut self, mut status: TaskStatus) {
        let id = status.task.clone();
        let executor = self.executor_of(id.as_str()).and_then(|it| it.parse::<TaskId>().ok());
        let Some(executor) = executor else { return };
        if let Some(host) = self.executors.live.get_mut(&executor) {
            host.guests.remove(&id);
        }
        let Executors { past, past_order, .. } = &mut self.executors;
        if past.insert(id.clone(), executor).is_none() {
            past_order.push_back(id.clone());
        }
        if past_order.len() > PAST_GUESTS
            && let Some(oldest) = past_order.pop_front()
        {
            past.remove(&oldest);
        }
        status.output_bytes = Some(0);
        self.report(status);
    }
}
