//! A model of one instance of a framework on the SDK.
//!
//! As in the real one, no call is kept for a later connection. That starts from the state: accepts
//! without an answer, kills, a question about each launched task, and then the demand.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use allot_core::SessionId;
use allot_model::scheduler::{
    Accept, Answer, Call, Event, Finding, FrameworkInfo, Launch, LaunchResult, Offer, Subscribe,
    SubscribeMode, TaskRef, Verdict,
};
use allot_model::{
    AgentId, Command, Demand, InstanceId, OfferId, Outcome, RefusalKind, Resources, TaskId,
    TaskKind, TaskSpec, TaskState, TaskStatus, Time,
};

use crate::master::HEARTBEAT;
use crate::network::{Down, Peer, Up};
use crate::referee::Rule;
use crate::stage::{Seen, Stage, Step, parse};

pub const ROLES: [&str; 3] = ["web", "batch/a", "batch/b"];

/// The key of a demand, and the name of its tasks. A service runs until it is killed.
pub type Kind = &'static str;
const KINDS: [Kind; 5] = ["small", "big", "service", "executor", "guest"];

fn shape(kind: Kind) -> Resources {
    parse(match kind {
        "big" => "cpus:2.5;mem:4GiB",
        "service" => "cpus:1.5;mem:1GiB;ports:1",
        "executor" => "cpus:0.5;mem:1GiB",
        _ => "cpus:1;mem:1GiB",
    })
}

pub enum Alarm {
    Dial,
    Watch,
    Answer(OfferId),
    Acknowledge(TaskId, u64),
}

#[derive(Default)]
struct Tracked {
    /// `None` for an inherited task.
    kind: Option<Kind>,
    agent: Option<AgentId>,
    /// Until the launch is known to be accepted.
    offer: Option<OfferId>,
    seen: Option<(u64, TaskState)>,
    doomed: bool,
}

pub struct Framework {
    index: usize,
    pub info: FrameworkInfo,
    instance: InstanceId,
    claim: SubscribeMode,
    /// Whether it takes open offers instead of declaring demand.
    is_open: bool,
    pub is_alive: bool,
    is_leaving: bool,
    session: Option<SessionId>,
    is_subscribed: bool,
    heard_at: Time,
    /// An earlier instance's tasks, until the first reconciliation is complete.
    inheritance: Option<BTreeMap<TaskId, TaskStatus>>,
    queues: BTreeMap<Kind, VecDeque<TaskId>>,
    numbered: u64,
    tasks: BTreeMap<TaskId, Tracked>,
    doubts: BTreeSet<TaskId>,
    offers: BTreeMap<OfferId, Offer>,
    spent: BTreeSet<OfferId>,
    unanswered: BTreeMap<OfferId, Vec<Launch>>,
}

impl Framework {
    pub fn new(stage: &mut Stage, index: usize, name: &str) -> Self {
        let info = FrameworkInfo {
            name: parse(name),
            roles: vec![parse(stage.pick(&ROLES))],
            failover_timeout: Duration::from_secs(stage.pick(&[2, 3600, 3600, 3600])),
            gateway: None,
        };
        stage.after(0..1500, Step::Framework(index, Alarm::Dial));
        stage.after(0..2000, Step::Framework(index, Alarm::Watch));
        let (queues, tasks, doubts, offers, spent, unanswered) = Default::default();
        Self {
            index,
            info,
            instance: parse(&format!("i{index}")),
            claim: SubscribeMode::TakeOver,
            is_open: stage.one_in(3),
            is_alive: true,
            is_leaving: false,
            session: None,
            is_subscribed: false,
            heard_at: stage.now,
            inheritance: Some(BTreeMap::new()),
            queues,
            numbered: 0,
            tasks,
            doubts,
            offers,
            spent,
            unanswered,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_subscribed && self.inheritance.is_none() && !self.is_leaving
    }

    pub fn tasks(&self) -> impl Iterator<Item = (&TaskId, TaskState)> {
        self.tasks.iter().map(|(id, it)| (id, it.seen.map_or(TaskState::Staging, |it| it.1)))
    }

    pub fn queued(&self) -> usize {
        self.queues.values().map(VecDeque::len).sum()
    }

    pub fn submit_some(&mut self, stage: &mut Stage) {
        let kind = stage.pick(if self.is_open { &KINDS[..3] } else { &KINDS });
        for _ in 0..stage.dice.u32(1..4) {
            self.submit(stage, kind);
        }
    }

    pub fn kill_one(&mut self, stage: &mut Stage) {
        if let Some(id) = stage.dice.choice(self.tasks.keys()).cloned() {
            self.kill(stage, &id);
        }
    }

    /// Kills what might run for ever.
    pub fn wind_down(&mut self, stage: &mut Stage) {
        let endless = self.tasks.iter().filter(|(_, it)| it.kind.is_none_or(|it| it == "service"));
        for id in endless.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.kill(stage, &id);
        }
    }

    pub fn tear_down(&mut self, stage: &mut Stage) {
        if self.is_ready() {
            self.call(stage, Call::Teardown);
            self.is_leaving = true;
        }
    }

    pub fn die(&mut self, stage: &mut Stage) {
        stage.trace(|| format!("{} of {} stops", self.instance, self.info.name));
        self.is_alive = false;
        self.disconnect(stage);
    }

    pub fn wake(&mut self, stage: &mut Stage, alarm: Alarm) {
        match alarm {
            _ if !self.is_alive => {}
            Alarm::Dial => self.dial(stage),
            Alarm::Watch => {
                stage.at(stage.now + HEARTBEAT, Step::Framework(self.index, Alarm::Watch));
                if self.session.is_some() && stage.now.since(self.heard_at) >= 3 * HEARTBEAT {
                    self.redial(stage);
                }
                self.provide_executor(stage);
            }
            Alarm::Answer(offer) => self.answer(stage, offer),
            Alarm::Acknowledge(task, sequence) => {
                self.call(stage, Call::Acknowledge { task, sequence })
            }
        }
    }

    pub fn receive(&mut self, stage: &mut Stage, session: SessionId, message: Down) {
        if self.session != Some(session) {
            return;
        }
        self.heard_at = stage.now;
        match message {
            Down::Event(Event::Subscribed(it)) => {
                (self.claim, self.is_subscribed) = (SubscribeMode::Resume(it.framework), true);
                self.catch_up(stage);
            }
            Down::Event(Event::Offer(offer)) => {
                let id = offer.id;
                if !self.spent.contains(&id) && self.offers.insert(id, offer).is_none() {
                    let most = if stage.mishap(8) { 5000 } else { 20 };
                    stage.after(0..most, Step::Framework(self.index, Alarm::Answer(id)));
                }
            }
            // The answer is sent all the same.
            Down::Event(Event::Rescinded { .. }) => stage.see(Seen::OfferRescinded),
            Down::Event(Event::Launched { offer, results }) => self.launched(stage, offer, results),
            Down::Event(Event::Update(status)) => {
                stage.referee.update_arrives(session, &status);
                self.update(stage, status);
            }
            Down::Event(Event::Reconciled { answers, last }) => {
                self.reconciled(stage, answers, last)
            }
            Down::Event(Event::Revocation(notice)) => {
                let own = stage.dice.choice(self.tasks.keys()).cloned();
                if !notice.tasks.is_empty() && notice.refusal.is_none() && stage.mishap(3) {
                    let tasks = own.into_iter().collect();
                    self.call(stage, Call::Substitute { revocation: notice.id, tasks });
                }
            }
            Down::Event(Event::Swapped { .. }) => unreachable!("the model keeps no notes"),
            Down::Event(Event::Heartbeat) => self.ask(stage),
            Down::Event(Event::DemandRefused { message, .. }) => {
                stage.referee.fail(Rule::ValidCallsPass, message)
            }
            Down::Event(Event::Message(_)) | Down::Order(_) => {}
            Down::Event(Event::TornDown) | Down::Hangup(Some(RefusalKind::NotFound)) => {
                stage.see(Seen::FrameworkRemoved);
                self.die(stage);
            }
            Down::Hangup(Some(RefusalKind::Superseded)) => {
                stage.see(Seen::InstanceFenced);
                stage.referee.fenced(&self.info.name, &self.instance);
                self.die(stage);
            }
            Down::Hangup(None | Some(RefusalKind::Busy)) => self.redial(stage),
            Down::Hangup(Some(kind)) => {
                stage.referee.fail(Rule::ValidCallsPass, format!("{} is {kind:?}", self.instance))
            }
        }
    }

    fn dial(&mut self, stage: &mut Stage) {
        self.session = stage.dial(Peer::Framework(self.index));
        let Some(session) = self.session else { return self.redial(stage) };
        self.heard_at = stage.now;
        let (info, instance, claim) =
            (self.info.clone(), self.instance.clone(), self.claim.clone());
        stage.send_up(session, Up::Call(Call::Subscribe(Subscribe { info, instance, claim })));
    }

    fn disconnect(&mut self, stage: &mut Stage) {
        self.session.take().into_iter().for_each(|session| stage.hang_up(session));
        self.is_subscribed = false;
        self.offers.clear();
    }

    fn redial(&mut self, stage: &mut Stage) {
        self.disconnect(stage);
        stage.after(50..1000, Step::Framework(self.index, Alarm::Dial));
    }

    fn call(&self, stage: &mut Stage, call: Call) {
        if let Some(session) = self.session.filter(|_| self.is_subscribed) {
            stage.send_up(session, Up::Call(call));
        }
    }

    fn catch_up(&mut self, stage: &mut Stage) {
        if self.inheritance.is_some() {
            return self.call(stage, Call::Reconcile(Vec::new()));
        }
        if self.is_leaving {
            return self.call(stage, Call::Teardown);
        }
        for (&offer, launches) in &self.unanswered {
            stage.see(Seen::AcceptRepeated);
            self.call(stage, Call::Accept(Accept { offer, launches: launches.clone() }));
        }
        for (id, _) in self.tasks.iter().filter(|(_, it)| it.doomed) {
            self.call(stage, Call::Kill(self.reference(id)));
        }
        let launched = self.tasks.iter().filter(|(_, it)| it.offer.is_none());
        self.doubts = launched.map(|(id, _)| id.clone()).collect();
        self.ask(stage);
        self.state_all_demand(stage);
    }

    fn reference(&self, id: &TaskId) -> TaskRef {
        TaskRef { task: id.clone(), agent: self.tasks.get(id).and_then(|it| it.agent.clone()) }
    }

    fn ask(&self, stage: &mut Stage) {
        if !self.doubts.is_empty() {
            let tasks = self.doubts.iter().map(|id| self.reference(id)).collect();
            self.call(stage, Call::Reconcile(tasks));
        }
    }

    fn kill(&mut self, stage: &mut Stage, id: &TaskId) {
        if self.tasks.get_mut(id).is_some_and(|it| !std::mem::replace(&mut it.doomed, true)) {
            self.call(stage, Call::Kill(self.reference(id)));
        }
    }

    fn submit(&mut self, stage: &mut Stage, kind: Kind) {
        self.numbered += 1;
        self.enqueue(stage, kind, parse(&format!("{}-{kind}-{}", self.instance, self.numbered)));
    }

    fn enqueue(&mut self, stage: &mut Stage, kind: Kind, id: TaskId) {
        self.queues.entry(kind).or_default().push_back(id);
        self.state_demand(stage, kind);
    }

    fn provide_executor(&mut self, stage: &mut Stage) {
        let waits = |kind| self.queues.get(kind).is_some_and(|queue| !queue.is_empty());
        let has_one = self.tasks.values().any(|it| it.kind == Some("executor"));
        if waits("guest") && !waits("executor") && !has_one {
            self.submit(stage, "executor");
        }
    }

    fn state_all_demand(&self, stage: &mut Stage) {
        let waiting = self.queues.iter().filter(|(_, queue)| !queue.is_empty());
        waiting.for_each(|(kind, _)| self.state_demand(stage, kind));
    }

    /// A count leaves out the launches under way.
    fn state_demand(&self, stage: &mut Stage, kind: Kind) {
        if !self.is_ready() {
            return;
        }
        if self.is_open {
            return self.call(stage, Call::Revive { roles: Vec::new(), minimum: None });
        }
        let mut demand = Demand::new(parse(kind), shape(kind), self.queues[kind].len() as u64);
        (demand.in_executors, demand.priority) = (kind == "guest", i32::from(kind == "big"));
        self.call(stage, Call::Declare(demand));
    }

    fn answer(&mut self, stage: &mut Stage, id: OfferId) {
        let Some(offer) = self.offers.remove(&id).filter(|_| !self.is_leaving) else { return };
        self.spent.insert(id);
        let (mut left, mut launches) = (offer.resources.clone(), Vec::new());
        for (&kind, queue) in &mut self.queues {
            let slot = offer.slots.iter().find(|(key, _)| key.as_str() == kind);
            let mut needs = shape(kind);
            if kind != "guest" {
                needs += &offer.overhead.clone().into();
            }
            for _ in 0..slot.map_or(if offer.open { u64::MAX } else { 0 }, |it| it.1) {
                let Some((picked, task)) = left.pick(&needs).zip(queue.front()) else { break };
                let mut task = TaskSpec::new(task.clone(), shape(kind), Command::new(["true"]));
                (task.name, task.grace) = (kind.into(), Duration::from_secs(2));
                if kind == "executor" {
                    task.kind = TaskKind::Executor;
                } else if kind == "guest" {
                    let Some(executor) = offer.executors.first().cloned() else { break };
                    task.kind = TaskKind::InExecutor { executor, data: Default::default() };
                    task.command = Command::default();
                }
                left -= &picked;
                queue.pop_front();
                let (kind, agent, offer) = (Some(kind), Some(offer.agent.clone()), Some(id));
                self.tasks
                    .insert(task.id.clone(), Tracked { kind, agent, offer, ..Tracked::default() });
                launches.push(Launch { task, demand: slot.map(|it| it.0.clone()) });
            }
        }
        if launches.is_empty() {
            self.call(stage, Call::Decline { offer: id, refuse: Duration::from_secs(3) });
        } else {
            self.unanswered.insert(id, launches.clone());
            self.call(stage, Call::Accept(Accept { offer: id, launches }));
        }
        if self.is_open && self.queued() == 0 {
            self.call(stage, Call::Suppress { roles: Vec::new() });
        }
    }

    fn launched(&mut self, stage: &mut Stage, offer: OfferId, results: Vec<LaunchResult>) {
        self.unanswered.remove(&offer);
        for LaunchResult { task, verdict } in results {
            let launching = self.tasks.get_mut(&task).filter(|it| it.offer == Some(offer));
            let Some(tracked) = launching else { continue };
            match verdict {
                Verdict::Accepted => {
                    stage.see(if self.is_open { Seen::OpenLaunch } else { Seen::DeclaredLaunch });
                    tracked.offer = None;
                }
                Verdict::Dropped(_) => {
                    stage.see(Seen::LaunchRefused);
                    stage.referee.launch_refused(&task, offer);
                    let (kind, doomed) = (tracked.kind.unwrap(), tracked.doomed);
                    self.tasks.remove(&task);
                    // The id is unused, so the next try has it again.
                    if doomed {
                        self.state_demand(stage, kind)
                    } else {
                        self.enqueue(stage, kind, task)
                    }
                }
                Verdict::Invalid(why) => stage.referee.fail(Rule::ValidCallsPass, why),
            }
        }
    }

    fn update(&mut self, stage: &mut Stage, status: TaskStatus) {
        let (id, sequence) = (status.task.clone(), status.sequence);
        if let Some(inheritance) = &mut self.inheritance {
            if inheritance.get(&id).is_none_or(|known| known.sequence < sequence) {
                inheritance.insert(id, status);
            }
            return;
        }
        if sequence == 0 {
            return;
        }
        let most = if stage.mishap(10) { 3000 } else { 10 };
        stage.after(0..most, Step::Framework(self.index, Alarm::Acknowledge(id.clone(), sequence)));
        let is_new = |it: &&mut Tracked| it.seen.is_none_or(|(seen, _)| seen < sequence);
        let Some(tracked) = self.tasks.get_mut(&id).filter(is_new) else { return };
        (tracked.offer, tracked.seen) = (None, Some((sequence, status.state)));
        stage.program_is_told(&status);
        if let Some(outcome) = status.state.outcome() {
            let rerun = matches!(outcome, Outcome::Dropped | Outcome::Revoked) && !tracked.doomed;
            let kind = tracked.kind.filter(|_| rerun && stage.stormy);
            self.tasks.remove(&id);
            kind.into_iter().for_each(|kind| self.submit(stage, kind));
        }
    }

    fn reconciled(&mut self, stage: &mut Stage, answers: Vec<Answer>, last: bool) {
        for Answer { task, finding } in answers {
            if !self.doubts.remove(&task) && self.inheritance.is_none() {
                continue;
            }
            match finding {
                Finding::Known(status) => {
                    stage.referee.status_arrives(&status);
                    self.update(stage, status);
                }
                _ if self.tasks.remove(&task).is_some() => stage.referee.disowned(&task),
                _ => {}
            }
        }
        if let Some(inheritance) = self.inheritance.take_if(|_| last) {
            for (id, status) in inheritance {
                stage.see(Seen::TaskInherited);
                self.tasks.insert(id, Tracked::default());
                self.update(stage, status);
            }
            self.state_all_demand(stage);
        }
    }
}
