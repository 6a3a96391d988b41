//! The tasks that the agent answers for, and what to do about each order and each notice.
//!
//! Touches no clock, socket or disk. Two orderings make it safe to be killed at any moment: a
//! launch reaches the supervisor only once it is stored, and the supervisor forgets an end only
//! once that is stored. Updates to the master wait for neither.

mod executors;
mod guests;
mod mesos;
mod receipts;
#[cfg(test)]
mod tests;
mod upkeep;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::mem::take;

use allot_model::{Outcome, Reason, Resources, TaskId, TaskState, TaskStatus, Time, limits};

use self::executors::Executors;
pub(crate) use self::executors::{Errand, Resize};
pub(crate) use self::receipts::{Receipt, receipt};
use self::verdicts::Verdicts;
use crate::runtime::cgroups::Layout;
use crate::runtime::supervisor::wire::{Abandon, Adoption, End, Launch, Request, Started};
use crate::tasks::ending::{self, Known};
use crate::tasks::launcher::Rejection;
use crate::tasks::state::TaskRecord;

/// Ended tasks whose sandbox and output are kept, and whose ids are refused.
const RETIRED_TASKS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Effects {
    /// For the master, if there is one. The rest are sent when it is back.
    pub updates: Vec<TaskStatus>,
    /// For the supervisor, likewise.
    pub requests: Vec<Request>,
    /// Tasks whose files are to go.
    pub discard: Vec<TaskId>,
}

struct Task {
    record: TaskRecord,
    /// Unless a supervisor has been handed it, and has not handed it back.
    launch: Option<Box<Launch>>,
    /// A copy of what a supervisor has been handed, while that supervisor has said nothing of it.
    handed: Option<Box<Launch>>,
    stored: bool,
    doomed: bool,
    verdicts: Verdicts,
}

impl Task {
    fn hand_over(&mut self) -> Option<Request> {
        let launch = self.launch.take()?;
        self.handed = Some(launch.clone());
        Some(Request::Launch(launch))
    }
}

pub(crate) struct Ledger {
    pub effects: Effects,
    pub executors: Executors,
    mesos: mesos::Books,
    boot_id: String,
    cgroups: Option<Layout>,
    tasks: BTreeMap<TaskId, Task>,
    /// Oldest first.
    retired: VecDeque<TaskId>,
    retired_ids: HashSet<TaskId>,
    /// Since housekeeping last asked.
    newly_retired: Vec<TaskId>,
    changed: BTreeSet<TaskId>,
    launch_waits: bool,
    /// The tasks in the commit under way, and whether each had ended.
    storing: Vec<(TaskId, bool)>,
    supervised: bool,
    /// Not while the supervisor is away, or known to be stopping.
    may_launch: bool,
}

impl Ledger {
    /// `sandboxes` are those on disk, oldest first.
    pub fn recover(
        boot_id: String,
        cgroups: Option<Layout>,
        records: Vec<(TaskId, TaskRecord)>,
        sandboxes: Vec<TaskId>,
    ) -> Self {
        let recovered = |record: TaskRecord| Task {
            verdicts: Verdicts::recovered(&record),
            doomed: record.health.as_ref().is_some_and(|health| health.fatal.is_some()),
            record,
            launch: None,
            handed: None,
            stored: true,
        };
        let mut ledger = Self {
            effects: Effects::default(),
            executors: Executors::default(),
            mesos: mesos::Books::default(),
            boot_id,
            cgroups,
            tasks: records.into_iter().map(|(id, record)| (id, recovered(record))).collect(),
            retired: VecDeque::new(),
            retired_ids: HashSet::new(),
            newly_retired: Vec::new(),
            changed: BTreeSet::new(),
            launch_waits: false,
            storing: Vec::new(),
            supervised: false,
            may_launch: false,
        };
        ledger.recover_executors();
        for id in sandboxes {
            if !ledger.tasks.contains_key(&id) {
                ledger.retire(id);
            }
        }
        ledger
    }

    /// The end of a task in an executor goes before that of the executor.
    pub fn unacknowledged(&self) -> impl Iterator<Item = &TaskStatus> {
        let of = |guests| self.tasks.values().filter(move |it| it.record.guest.is_some() == guests);
        of(true).chain(of(false)).flat_map(|task| {
            task.record.unacknowledged.iter().filter(|status| task.verdicts.may_send(status))
        })
    }

    pub fn has_live_tasks(&self) -> bool {
        self.tasks.values().any(|task| !task.record.ended)
    }

    /// `None` for a task that is not known.
    pub fn has_ended(&self, id: &str) -> Option<bool> {
        let held = self.tasks.get(id).map(|task| task.record.ended);
        held.or(self.retired_ids.contains(id).then_some(true))
    }

    pub fn launch(
        &mut self,
        now: Time,
        id: TaskId,
        resources: Resources,
        plan: Result<Launch, Rejection>,
    ) {
        if self.tasks.contains_key(&id) {
            return;
        }
        let plan = self.check_admission(&id).and(plan).and_then(|it| self.check_executors(it));
        let executor = plan.as_ref().ok().and_then(|launch| self.admit_executor(&id, launch));
        let task = self.admit(&id, resources);
        task.record.executor = executor;
        match plan {
            Ok(mut launch) => {
                task.record.health = launch.health.take();
                task.record.terms = launch.terms;
                task.launch = Some(Box::new(launch));
                self.launch_waits = true;
            }
            Err(Rejection { outcome, reason, message, exit_code }) => {
                let mut status = never_started(id, outcome, now).because(reason, message);
                status.exit_code = exit_code;
                self.executors.note_end(&status);
                self.report(status);
            }
        }
    }

    pub fn kill(&mut self, now: Time, id: TaskId) {
        if self.kill_guest(now, &id) || self.shut_down(now, &id) {
            return;
        }
        match self.tasks.get_mut(&id) {
            Some(task) if task.record.ended => return,
            Some(task) if task.launch.is_none() => {
                task.doomed = true;
                let request = task.kill_request(&id);
                return self.request(request);
            }
            Some(task) => task.launch = None,
            // The record keeps the launch from starting, should it still come.
            None => drop(self.admit(&id, Resources::default())),
        }
        self.report(
            never_started(id, Outcome::Killed, now).with_message("killed before it started"),
        );
    }

    pub fn kill_all(&mut self, now: Time) {
        let live = self.tasks.iter().filter(|(_, task)| !task.record.ended);
        for id in live.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.kill(now, id);
        }
    }

    pub fn acknowledge(&mut self, id: TaskId, sequence: u64) {
        let Some(Task { record, .. }) = self.tasks.get_mut(&id) else { return };
        record.unacknowledged.retain(|status| status.sequence > sequence);
        self.effects.updates.extend(mesos::released(record, sequence));
        if record.ended && record.unacknowledged.is_empty() {
            self.mesos.remember(&id, record);
            // A task in an executor has no files, and must not push out those of others.
            if self.tasks.remove(&id).is_some_and(|task| task.record.guest.is_none()) {
                self.retire(id.clone());
                self.newly_retired.push(id.clone());
            }
        }
        self.changed.insert(id);
    }

    pub fn started(&mut self, Started { id, unix_micros, leader }: &Started) {
        if let Some(task) = self.tasks.get_mut(id.as_str()) {
            task.record.leader = leader.or(task.record.leader);
        }
        if let Some((id, task)) = self.tasks.get_key_value(id.as_str())
            && !task.record.started
            && !task.record.ended
        {
            let time = Time::from_micros(*unix_micros);
            self.report(TaskStatus::new(id.clone(), 1, TaskState::Running, time));
        }
    }

    pub fn ended(&mut self, end: &End) {
        if let Some(unix_micros) = end.started_unix_micros {
            self.started(&Started { id: end.id.clone(), unix_micros, leader: None });
        }
        match self.tasks.get_key_value(end.id.as_str()) {
            Some((id, Task { record, .. })) if !record.ended => {
                let known =
                    Known { started: record.started, rebooted: record.boot_id != self.boot_id };
                self.report(ending::status(id.clone(), end, known));
            }
            // Told again. The next commit is followed by word to forget it.
            _ => self.changed.extend(end.id.parse::<TaskId>()),
        }
    }

    /// The supervisor leaves in order, so it has not read the launches that it has not mentioned.
    pub fn take_back_unread(&mut self, now: Time) {
        self.may_launch = false;
        let unread = Vec::from_iter(self.tasks.values_mut().filter_map(|task| task.handed.take()));
        unread.into_iter().for_each(|launch| self.returned(now, launch));
    }

    /// The supervisor is stopping, so this launch and later ones wait for the next.
    pub fn returned(&mut self, now: Time, launch: Box<Launch>) {
        self.may_launch = false;
        let Ok(id) = launch.id.parse::<TaskId>() else { return };
        let Some(task) = self.tasks.get_mut(&id).filter(|task| !task.record.ended) else { return };
        (task.launch, task.handed) = (Some(launch), None);
        if task.doomed {
            self.kill(now, id);
        }
    }

    /// A supervisor has told every start and end that it knows. `live` are the tasks that it has.
    pub fn supervisor_arrived(&mut self, live: Vec<String>) {
        (self.supervised, self.may_launch) = (true, true);
        let mut strangers: BTreeSet<String> = live.into_iter().collect();
        for (id, task) in self.tasks.iter_mut().filter(|(_, task)| !task.record.ended) {
            if task.record.guest.is_some() {
                continue;
            }
            let request = if strangers.remove(id.as_str()) {
                task.doomed.then(|| task.kill_request(id))
            } else if task.launch.is_some() {
                task.stored.then(|| task.hand_over()).flatten()
            } else {
                let TaskRecord { terms, leader, ref cgroups, ref boot_id, .. } = task.record;
                let adoption = (*boot_id == self.boot_id).then_some(Adoption { terms, leader });
                let abandon = Abandon { id: id.to_string(), cgroups: cgroups.clone(), adoption };
                self.effects.requests.push(Request::Abandon(abandon));
                task.doomed.then(|| task.kill_request(id))
            };
            self.effects.requests.extend(request);
        }
        // Their records are gone, so nobody counts what they use.
        self.effects.requests.extend(strangers.into_iter().map(Request::Kill));
    }

    pub fn supervisor_left(&mut self) {
        (self.supervised, self.may_launch) = (false, false);
        // Unless it left in order, it may have started any of them.
        self.tasks.values_mut().for_each(|task| task.handed = None);
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Whether a task cannot start until the next commit. Other changes are in no hurry.
    pub fn launch_waits(&self) -> bool {
        self.launch_waits
    }

    /// What to store, with `None` for a removal. [`committed`](Self::committed) comes before the
    /// next call.
    pub fn take_changes(&mut self) -> Vec<(TaskId, Option<TaskRecord>)> {
        self.launch_waits = false;
        self.mesos.begin_storing();
        let change = |id: TaskId| {
            let record = self.tasks.get_mut(&id).map(|task| {
                task.begin_storing_verdicts();
                task.record.clone()
            });
            self.storing.push((id.clone(), record.as_ref().is_none_or(|record| record.ended)));
            (id, record)
        };
        take(&mut self.changed).into_iter().map(change).collect()
    }

    pub fn committed(&mut self) {
        self.executors.errands.extend(self.mesos.stored());
        for (id, ended) in take(&mut self.storing) {
            if ended {
                self.guest_end_is_stored(&id);
                self.request(Request::Forget(id.to_string()));
            } else if let Some(task) = self.tasks.get_mut(&id) {
                task.stored = true;
                self.effects.requests.extend(self.may_launch.then(|| task.hand_over()).flatten());
                self.verdicts_stored(&id);
            }
        }
    }

    fn check_admission(&self, id: &TaskId) -> Result<(), Rejection> {
        if self.retired_ids.contains(id) {
            let why = "this agent has already had a task with this id; choose a new one";
            Err(Rejection::new(Outcome::Dropped, Reason::InvalidTask, why))
        } else if self.is_full() {
            let why = format!("this agent has its limit of {} tasks", limits::TASKS_PER_AGENT);
            Err(Rejection::new(Outcome::Dropped, Reason::AgentFault, why))
        } else {
            Ok(())
        }
    }

    fn is_full(&self) -> bool {
        let live = self.tasks.values().filter(|task| !task.record.ended);
        self.tasks.len() >= limits::TASKS_PER_AGENT && live.count() >= limits::TASKS_PER_AGENT
    }

    fn admit(&mut self, id: &TaskId, resources: Resources) -> &mut Task {
        self.changed.insert(id.clone());
        let (boot_id, cgroups) = (self.boot_id.clone(), self.cgroups.clone());
        let record = TaskRecord { resources, boot_id, cgroups, ..TaskRecord::default() };
        let task = Task {
            record,
            launch: None,
            handed: None,
            stored: false,
            doomed: false,
            verdicts: Verdicts::default(),
        };
        self.tasks.entry(id.clone()).or_insert(task)
    }

    fn report(&mut self, mut status: TaskStatus) {
        self.close_executor(&mut status);
        let Some(task) = self.tasks.get_mut(&status.task) else { return };
        task.handed = None;
        task.add_health(&mut status);
        let record = &mut task.record;
        record.started |= status.state == TaskState::Running;
        record.ended |= status.state.is_ended();
        self.changed.insert(status.task.clone());
        self.mesos.count(record, &status);
        if record.mesos.is_some() && record.guest.is_some() {
            return self.effects.updates.extend(mesos::queue(record, status));
        }
        record.unacknowledged.push(status.clone());
        self.effects.updates.push(status);
    }

    pub fn request(&mut self, request: Request) {
        if self.supervised {
            self.effects.requests.push(request);
        }
    }

    fn retire(&mut self, id: TaskId) {
        if self.retired_ids.insert(id.clone()) {
            self.retired.push_back(id);
        }
        if self.retired.len() > RETIRED_TASKS
            && let Some(oldest) = self.retired.pop_front()
        {
            self.retired_ids.remove(&oldest);
            self.effects.discard.push(oldest);
        }
    }
}

fn never_started(id: TaskId, outcome: Outcome, now: Time) -> TaskStatus {
    let mut status = TaskStatus::new(id, 1, TaskState::Ended(outcome), now);
    status.output_bytes = Some(0);
    status
}
