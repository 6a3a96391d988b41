//! A model of the agent's link and ledger, and of the supervisor that outlives them.
//!
//! As in the real one, a task starts only once its record is stored, updates wait for no commit,
//! and each is sent again on every connection until it is acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_core::SessionId;
use allot_model::agent::{AgentInfo, Assignment, HeldTask, Isolation, Order, Register, Report};
use allot_model::{
    ClusterId, Epoch, Outcome, RefusalKind, Resources, TaskId, TaskKind, TaskState, TaskStatus,
    Time,
};

use crate::master::HEARTBEAT;
use crate::network::{Down, Peer, Up};
use crate::referee::Rule;
use crate::stage::{Plant, Seen, Stage, Step, parse};

/// How long the answer to a registration may take.
const REGISTRATION: Duration = Duration::from_secs(6);

pub enum Alarm {
    Start,
    /// These three carry the life of the process that set them.
    Dial(u32),
    Beat(u32),
    Stored(u32),
    Exit(TaskId, Outcome),
}

#[derive(Clone)]
struct Entry {
    resources: Resources,
    kind: TaskKind,
    is_service: bool,
    started: bool,
    ended: bool,
    unacknowledged: Vec<TaskStatus>,
}

/// What the supervisor has.
struct Process {
    resources: Resources,
    executor: Option<TaskId>,
}

pub struct Agent {
    index: usize,
    pub info: AgentInfo,
    life: u32,
    is_up: bool,
    pub is_dismissed: bool,
    session: Option<SessionId>,
    pub is_registered: bool,
    heard_at: Time,
    membership: Option<(ClusterId, Epoch)>,
    ledger: BTreeMap<TaskId, Entry>,
    stored: BTreeMap<TaskId, Entry>,
    has_changes: bool,
    /// Those whose sandboxes are on disk.
    retired: BTreeSet<TaskId>,
    running: BTreeMap<TaskId, Process>,
    exited: BTreeMap<TaskId, Outcome>,
}

impl Agent {
    pub fn new(stage: &mut Stage, index: usize) -> Self {
        let cpus = stage.dice.u32(3..6);
        let info = AgentInfo {
            id: parse(&format!("a{index}")),
            hostname: parse(&format!("a{index}")),
            resources: parse(&format!("cpus:{cpus};mem:8GiB;ports:[8000-8003]")),
            reservations: Default::default(),
            overhead: stage.pick(&[Default::default(), parse("cpus:0.1;mem:32MiB")]),
            attributes: Default::default(),
            isolation: Isolation::None,
            enforces: Default::default(),
            version: String::new(),
            mesos_address: None,
            task_users: Default::default(),
            containment: Default::default(),
        };
        stage.after(0..500, Step::Agent(index, Alarm::Start));
        let (ledger, stored, retired, running, exited) = Default::default();
        Self {
            index,
            info,
            life: 0,
            is_up: false,
            is_dismissed: false,
            session: None,
            is_registered: false,
            heard_at: stage.now,
            membership: None,
            ledger,
            stored,
            has_changes: false,
            retired,
            running,
            exited,
        }
    }

    pub fn running(&self) -> impl Iterator<Item = &TaskId> {
        self.running.keys()
    }

    /// The tasks that it has a record of.
    pub fn held(&self) -> impl Iterator<Item = &TaskId> {
        self.ledger.keys().filter(|_| !self.is_dismissed)
    }

    pub fn wake(&mut self, stage: &mut Stage, alarm: Alarm) {
        match alarm {
            Alarm::Start => self.start(stage),
            Alarm::Exit(id, outcome) => self.exit(stage, &id, outcome),
            Alarm::Dial(life) | Alarm::Beat(life) | Alarm::Stored(life) if life != self.life => {}
            Alarm::Dial(_) => self.dial(stage),
            Alarm::Beat(_) => self.beat(stage),
            Alarm::Stored(_) => self.committed(stage),
        }
    }

    pub fn receive(&mut self, stage: &mut Stage, session: SessionId, message: Down) {
        if self.session != Some(session) {
            return;
        }
        self.heard_at = stage.now;
        match message {
            Down::Order(Order::Registered { cluster, epoch, .. }) => {
                (self.membership, self.is_registered) = (Some((cluster, epoch)), true);
                self.send(stage, Report::Heartbeat);
                if stage.plant != Some(Plant::AgentNeverResends) {
                    self.resend(stage);
                }
            }
            Down::Order(Order::Launch(assignment)) => self.launch(stage, *assignment),
            Down::Order(Order::Kill(id) | Order::KillWithin { task: id, .. }) => {
                self.kill(stage, id)
            }
            Down::Order(Order::Acknowledge { task, sequence }) => {
                self.acknowledge(stage, task, sequence)
            }
            Down::Order(Order::Heartbeat | Order::Message(_)) | Down::Event(_) => {}
            Down::Hangup(Some(RefusalKind::Gone)) => {
                stage.see(Seen::AgentDismissed);
                self.is_dismissed = true;
                self.stop(stage);
                self.end_all(stage, Outcome::Killed);
            }
            Down::Hangup(Some(RefusalKind::Superseded)) => {
                let detail = format!("{} is told to stop, and has no twin", self.info.id);
                stage.referee.fail(Rule::FencedForCause, detail);
            }
            Down::Hangup(_) => self.redial(stage),
        }
    }

    /// The process dies, and what it had not stored may be lost. A reboot takes the tasks too.
    pub fn crash(&mut self, stage: &mut Stage, is_reboot: bool) {
        if !self.is_up {
            return;
        }
        stage.trace(|| format!("{} dies", self.info.id));
        stage.see(if is_reboot { Seen::AgentReboot } else { Seen::AgentRestart });
        if self.has_changes && stage.one_in(2) {
            stage.see(Seen::AgentRestartLosingWrites);
        } else {
            self.stored = self.ledger.clone();
        }
        self.stop(stage);
        if is_reboot {
            self.end_all(stage, Outcome::Lost);
        }
        let most = stage.pick(&[200, 2000, 2000, 15_000]);
        stage.after(10..most, Step::Agent(self.index, Alarm::Start));
    }

    fn stop(&mut self, stage: &mut Stage) {
        self.session.take().into_iter().for_each(|session| stage.hang_up(session));
        (self.is_up, self.is_registered, self.has_changes) = (false, false, false);
        self.life += 1;
    }

    fn start(&mut self, stage: &mut Stage) {
        self.is_up = true;
        if stage.plant == Some(Plant::AgentForgetsIds) {
            self.stored.clear();
        }
        self.ledger = self.stored.clone();
        for id in self.ledger.keys().cloned().collect::<Vec<_>>() {
            let outcome = self.exited.get(&id).copied();
            if outcome.is_some() || self.running.contains_key(&id) {
                self.report(stage, &id, TaskState::Running);
            }
            if !self.running.contains_key(&id) {
                self.report(stage, &id, TaskState::Ended(outcome.unwrap_or(Outcome::Dropped)));
            }
        }
        self.dial(stage);
        self.beat(stage);
    }

    fn dial(&mut self, stage: &mut Stage) {
        self.session = stage.dial(Peer::Agent(self.index));
        let Some(session) = self.session else { return self.redial(stage) };
        self.heard_at = stage.now;
        let mut info = self.info.clone();
        if stage.plant == Some(Plant::AgentOverstatesResources) {
            info.resources += &parse("cpus:1");
        }
        let held = |(id, entry): (&TaskId, &Entry)| HeldTask {
            id: id.clone(),
            resources: entry.resources.clone(),
            started: entry.started,
            ended: entry.ended,
            receipt: None,
        };
        let register = Register {
            info,
            instance: parse(&format!("life-{}", self.life)),
            membership: self.membership.clone(),
            tasks: self.ledger.iter().map(held).collect(),
            condition: Default::default(),
        };
        stage.send_up(session, Up::Report(Report::Register(Box::new(register))));
    }

    fn redial(&mut self, stage: &mut Stage) {
        self.session.take().into_iter().for_each(|session| stage.hang_up(session));
        self.is_registered = false;
        stage.after(50..1000, Step::Agent(self.index, Alarm::Dial(self.life)));
    }

    fn beat(&mut self, stage: &mut Stage) {
        stage.at(stage.now + HEARTBEAT, Step::Agent(self.index, Alarm::Beat(self.life)));
        let patience = if self.is_registered { 3 * HEARTBEAT } else { REGISTRATION };
        if self.session.is_some() && stage.now.since(self.heard_at) >= patience {
            stage.see(Seen::SilenceNoticed);
            self.redial(stage);
        }
        self.send(stage, Report::Heartbeat);
    }

    fn send(&self, stage: &mut Stage, report: Report) {
        if let Some(session) = self.session.filter(|_| self.is_registered) {
            stage.send_up(session, Up::Report(report));
        }
    }

    /// The end of a task in an executor goes before the executor's.
    fn resend(&self, stage: &mut Stage) {
        let (guests, others): (Vec<_>, Vec<_>) =
            self.ledger.values().partition(|it| matches!(it.kind, TaskKind::InExecutor { .. }));
        for status in guests.into_iter().chain(others).flat_map(|it| &it.unacknowledged) {
            self.send(stage, Report::Update(status.clone()));
        }
    }

    fn admit(&mut self, id: &TaskId, resources: Resources, kind: TaskKind, is_service: bool) {
        let (started, ended, unacknowledged) = Default::default();
        let entry = Entry { resources, kind, is_service, started, ended, unacknowledged };
        self.ledger.insert(id.clone(), entry);
    }

    fn launch(&mut self, stage: &mut Stage, assignment: Assignment) {
        let Assignment { task, mut resources, overhead, .. } = assignment;
        if self.ledger.contains_key(&task.id) {
            return;
        }
        resources += &overhead.into();
        self.admit(&task.id, resources, task.kind, task.name == "service");
        self.changed(stage);
        if self.retired.contains(&task.id) {
            self.report(stage, &task.id, TaskState::Ended(Outcome::Dropped));
        }
        if stage.mishap(40) {
            self.crash(stage, false);
        }
    }

    fn kill(&mut self, stage: &mut Stage, id: TaskId) {
        if self.running.contains_key(&id) {
            if stage.referee.is_given_up(&id) {
                stage.see(Seen::StrayKilled);
            }
            return stage.after(1..1500, Step::Agent(self.index, Alarm::Exit(id, Outcome::Killed)));
        }
        if !self.ledger.contains_key(&id) {
            self.admit(&id, Resources::default(), TaskKind::Command, false);
        }
        self.report(stage, &id, TaskState::Ended(Outcome::Killed));
    }

    fn acknowledge(&mut self, stage: &mut Stage, id: TaskId, sequence: u64) {
        let Some(entry) = self.ledger.get_mut(&id) else { return };
        entry.unacknowledged.retain(|status| status.sequence > sequence);
        if entry.ended && entry.unacknowledged.is_empty() {
            if !matches!(entry.kind, TaskKind::InExecutor { .. }) {
                self.retired.insert(id.clone());
            }
            self.ledger.remove(&id);
        }
        self.changed(stage);
    }

    fn report(&mut self, stage: &mut Stage, id: &TaskId, state: TaskState) {
        let Some(entry) = self.ledger.get_mut(id).filter(|_| self.is_up) else { return };
        if entry.ended || (entry.started && !state.is_ended()) {
            return;
        }
        let status = TaskStatus::new(id.clone(), 1 + u64::from(entry.started), state, stage.now);
        entry.started |= !state.is_ended();
        entry.ended = state.is_ended();
        entry.unacknowledged.push(status.clone());
        self.send(stage, Report::Update(status));
        self.changed(stage);
    }

    fn changed(&mut self, stage: &mut Stage) {
        if !std::mem::replace(&mut self.has_changes, true) {
            let most = if stage.mishap(10) { 2000 } else { 100 };
            stage.after(1..most, Step::Agent(self.index, Alarm::Stored(self.life)));
        }
    }

    fn committed(&mut self, stage: &mut Stage) {
        (self.stored, self.has_changes) = (self.ledger.clone(), false);
        let waiting = self.ledger.iter().filter(|(_, it)| !it.started && !it.ended);
        let mut waiting: Vec<_> = waiting.map(|(id, it)| (id.clone(), it.clone())).collect();
        waiting.sort_by_key(|(_, it)| it.kind != TaskKind::Executor);
        waiting.into_iter().for_each(|(id, entry)| self.spawn(stage, id, entry));
    }

    fn spawn(&mut self, stage: &mut Stage, id: TaskId, entry: Entry) {
        let (executor, lasts) = match entry.kind {
            TaskKind::InExecutor { executor, .. } if !self.running.contains_key(&executor) => {
                return self.report(stage, &id, TaskState::Ended(Outcome::Dropped));
            }
            TaskKind::InExecutor { executor, .. } => {
                stage.see(Seen::StartInExecutor);
                (Some(executor), 1..2000)
            }
            TaskKind::Executor => (None, 2000..8000),
            _ => (None, 1..stage.pick(&[100, 3000, 8000])),
        };
        if !entry.is_service {
            let outcome = if stage.one_in(5) { Outcome::Failed } else { Outcome::Finished };
            stage.after(lasts, Step::Agent(self.index, Alarm::Exit(id.clone(), outcome)));
        }
        stage.trace(|| format!("{} starts {id}", self.info.id));
        self.running.insert(id.clone(), Process { resources: entry.resources, executor });
        stage.referee.started(&id, &self.info, self.running.values().map(|it| &it.resources));
        self.report(stage, &id, TaskState::Running);
    }

    fn exit(&mut self, stage: &mut Stage, id: &TaskId, outcome: Outcome) {
        if self.running.remove(id).is_none() {
            return;
        }
        let guests = self.running.iter().filter(|(_, it)| it.executor.as_ref() == Some(id));
        for guest in guests.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            let shared = if outcome == Outcome::Lost { outcome } else { Outcome::Failed };
            self.exit(stage, &guest, shared);
        }
        stage.trace(|| format!("on {}, {id} ends as {outcome}", self.info.id));
        self.exited.insert(id.clone(), outcome);
        stage.referee.exited(id, outcome);
        self.report(stage, id, TaskState::Ended(outcome));
    }

    fn end_all(&mut self, stage: &mut Stage, outcome: Outcome) {
        while let Some(id) = self.running.keys().next().cloned() {
            self.exit(stage, &id, outcome);
        }
    }
}
