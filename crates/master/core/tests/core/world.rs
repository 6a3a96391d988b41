//! Model agents and frameworks around a master, on virtual time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_core::views::{ClusterEvent, PageRequest, TaskFilter, TaskView};
use allot_core::{Done, Input, Message, SessionId, Settings};
use allot_model::agent::{AgentInfo, HeldTask, Order, Register, Report};
use allot_model::scheduler::{Answer, Call, Event, Finding, Offer, Subscribe, Verdict};
use allot_model::{
    Command, Demand, DemandKey, FrameworkId, InstanceId, OfferId, Outcome, Resources, TaskId,
    TaskKind, TaskSpec, TaskState, TaskStatus, Time,
};
use allot_model::{HeldVolume, Volume, VolumeId, VolumeReport};

use crate::bots::Behaviour;
use crate::master::Master;

pub struct Agent {
    /// A task that is given all of this fails at once. If it is empty, every task does.
    pub fault: Option<Resources>,
    pub info: AgentInfo,
    pub session: SessionId,
    /// Its orders appear in the scenario's output, and the script reports for it.
    pub manual: bool,
    pub silent: bool,
    pub instance: InstanceId,
    pub tasks: BTreeMap<TaskId, HeldTask>,
    pub volumes: BTreeMap<VolumeId, Volume>,
}

impl Agent {
    fn held_volumes(&self) -> Vec<HeldVolume> {
        let held = |volume: &Volume| {
            let writes = |task: &&HeldTask| {
                let mut uses = task.receipt.iter().flat_map(|it| it.volume_uses());
                uses.any(|(used, writes)| writes && used.id == volume.id)
            };
            let writers = self.tasks.values().filter(writes).map(|it| it.id.clone()).collect();
            HeldVolume { volume: Volume { is_made: true, ..volume.clone() }, writers }
        };
        self.volumes.values().map(held).collect()
    }
}

#[derive(Default)]
pub struct Framework {
    pub subscribe: Option<Subscribe>,
    pub id: Option<FrameworkId>,
    pub session: Option<SessionId>,
    /// Its updates appear in the scenario's output, and the script acknowledges them.
    pub manual_acks: bool,
    pub behaviour: Behaviour,
    /// How long it takes to answer an offer.
    pub delay: Duration,
    pub in_hand: BTreeMap<OfferId, Offer>,
    pub offers_seen: usize,
    /// Its demands, each with the count that it has yet to launch.
    pub demands: BTreeMap<DemandKey, Demand>,
    /// What it fills open offers with.
    pub open_shape: Option<Resources>,
    /// The least and the most time that its tasks run. Without it they never end.
    pub runtime: Option<(Duration, Duration)>,
    pub attempts: u64,
    /// Tasks that reached an agent.
    pub launched: u64,
    /// The cpu time of its tasks that end by themselves, and when the first of any started.
    pub cpu_seconds: f64,
    pub first_start: Option<Time>,
}

pub enum Action {
    Fail(String, TaskId),
    Exit(String, TaskId),
    Answer(String, OfferId),
}

pub struct World {
    pub master: Master,
    pub agents: BTreeMap<String, Agent>,
    pub frameworks: BTreeMap<String, Framework>,
    pub storage_blocked: bool,
    /// What has been seen since it was last taken.
    pub seen: Vec<String>,
    names: Vec<String>,
    inbox: Vec<Message>,
    agenda: BTreeMap<(Time, u64), Action>,
    planned: u64,
}

pub fn task(id: &str, resources: Resources) -> TaskSpec {
    TaskSpec::new(id.parse().unwrap(), resources, Command::new(["true"]))
}

/// Mounts each volume under its own name.
pub fn mounts(volumes: &[allot_model::VolumeUse]) -> Vec<allot_model::Mount> {
    let mount = |it: &allot_model::VolumeUse| {
        let mount = allot_model::Mount::volume(it.name.as_str(), it.name.as_str());
        if it.read_only { mount.read_only() } else { mount }
    };
    volumes.iter().map(mount).collect()
}

impl World {
    pub fn new(settings: Settings) -> Self {
        Self {
            master: Master::new(settings),
            agents: BTreeMap::new(),
            frameworks: BTreeMap::new(),
            storage_blocked: false,
            seen: Vec::new(),
            names: Vec::new(),
            inbox: Vec::new(),
            agenda: BTreeMap::new(),
            planned: 0,
        }
    }

    pub fn open_session(&mut self, name: &str) -> SessionId {
        self.names.push(name.to_string());
        SessionId(self.names.len() as u64 - 1)
    }

    pub fn input(&mut self, input: Input) {
        let messages = self.master.handle(input);
        self.inbox.extend(messages);
    }

    pub fn call(&mut self, framework: &str, call: Call) {
        self.input(Input::Scheduler(self.frameworks[framework].session.unwrap(), call));
    }

    pub fn register(&mut self, name: &str) {
        let session =
            self.send_registration(name, self.agents[name].tasks.values().cloned().collect());
        let agent = self.agents.get_mut(name).unwrap();
        (agent.session, agent.silent) = (session, false);
        let is_admitted = |it: &Message| matches!(it, Message::Agent(to, _) if *to == session);
        if self.inbox.iter().any(is_admitted) {
            self.input(Input::Agent(session, Report::Heartbeat));
        }
    }

    pub fn send_registration(&mut self, name: &str, tasks: Vec<HeldTask>) -> SessionId {
        let (session, agent) = (self.open_session(name), &self.agents[name]);
        let register = Register {
            volumes: agent.held_volumes(),
            info: agent.info.clone(),
            instance: agent.instance.clone(),
            condition: Default::default(),
            membership: None,
            tasks,
        };
        self.input(Input::Agent(session, Report::Register(Box::new(register))));
        session
    }

    pub fn report(&mut self, name: &str, id: &TaskId, state: TaskState) {
        let agent = self.agents.get_mut(name).unwrap();
        if state.is_ended() {
            agent.tasks.remove(id);
        } else if let Some(task) = agent.tasks.get_mut(id) {
            task.started = true;
        }
        let status =
            TaskStatus::new(id.clone(), 1 + u64::from(state.is_ended()), state, self.master.now);
        let session = agent.session;
        self.input(Input::Agent(session, Report::Update(status)));
    }

    pub fn live_tasks(&self) -> impl Iterator<Item = TaskView> + use<> {
        let filter = TaskFilter { framework: None, live_only: true };
        self.master.core.list_tasks(&filter, &PageRequest::default()).items.into_iter()
    }

    pub fn revocation_events(&self) -> Vec<ClusterEvent> {
        let (mut events, mut cursor) = (Vec::new(), String::new());
        loop {
            let batch = self.master.core.events_after(&cursor).unwrap();
            events.extend(batch.events.into_iter().filter(|event| event.subject == "revocation"));
            if batch.caught_up {
                return events;
            }
            cursor = batch.cursor;
        }
    }

    pub fn crash(&mut self) {
        self.master.crash();
        self.inbox.clear();
        self.agents.values_mut().for_each(|agent| agent.silent = true);
    }

    /// Makes the changes of this many inputs durable, even while storage is blocked.
    pub fn sync(&mut self, inputs: usize) {
        for _ in 0..inputs {
            self.inbox.extend(self.master.sync_one().unwrap());
        }
    }

    /// Lets everything happen that takes no time.
    pub fn run_until_idle(&mut self) {
        for _ in 0..10_000 {
            while !self.storage_blocked
                && let Some(messages) = self.master.sync_one()
            {
                self.inbox.extend(messages);
            }
            if self.inbox.is_empty() {
                self.input(Input::Tick);
                let is_synced =
                    self.storage_blocked || self.master.core.status().uncommitted_changes == 0;
                if self.inbox.is_empty() && is_synced {
                    return;
                }
            }
            for message in std::mem::take(&mut self.inbox) {
                self.deliver(message);
            }
        }
        panic!("the cluster never comes to rest");
    }

    pub fn wait(&mut self, span: Duration) {
        self.run_until_idle();
        let end = self.master.now + span;
        while self.master.now < end {
            let action = self.agenda.keys().next().map(|&(at, _)| at);
            let interval = self.master.settings.heartbeat_interval().as_micros() as u64;
            let beat = Time::from_micros((self.master.now.as_micros() / interval + 1) * interval);
            let next = [action, self.master.core.next_deadline()].into_iter().flatten();
            self.master.now = next.fold(end.min(beat), Time::min);
            let is_beat = self.master.now == beat || self.master.now == end;
            let beating = self.agents.values().filter(|agent| is_beat && !agent.silent);
            for session in beating.map(|agent| agent.session).collect::<Vec<_>>() {
                self.input(Input::Agent(session, Report::Heartbeat));
            }
            while let Some(due) =
                self.agenda.first_entry().filter(|it| it.key().0 <= self.master.now)
            {
                match due.remove() {
                    Action::Exit(agent, id) => {
                        self.report(&agent, &id, TaskState::Ended(Outcome::Finished))
                    }
                    Action::Fail(agent, id) => {
                        self.report(&agent, &id, TaskState::Ended(Outcome::Failed))
                    }
                    Action::Answer(framework, offer) => self.answer(&framework, offer),
                }
            }
            self.run_until_idle();
        }
    }

    pub fn plan(&mut self, after: Duration, action: Action) {
        self.planned += 1;
        self.agenda.insert((self.master.now + after, self.planned), action);
    }

    fn deliver(&mut self, message: Message) {
        let name = |session: SessionId| self.names[session.0 as usize].clone();
        match message {
            Message::Agent(session, order) => self.obey(&name(session), order),
            Message::Scheduler(session, event) => self.react(&name(session), event),
            Message::Close(session, None) => self.seen.push(format!("{}: closed", name(session))),
            Message::Close(session, Some(refusal)) => {
                self.seen.push(format!("{}: closed as {:?}", name(session), refusal.kind));
            }
            Message::Reply(
                _,
                Ok(
                    Done::Role(_)
                    | Done::Volume(_)
                    | Done::Agent(_)
                    | Done::Agents(_)
                    | Done::RevocationMode,
                ),
            ) => {}
            Message::Reply(_, Ok(_)) => self.seen.push("operator: done".into()),
            Message::Reply(_, Err(refusal)) => self.seen.push(format!("operator: {refusal}")),
        }
    }

    fn obey(&mut self, name: &str, order: Order) {
        let agent = self.agents.get_mut(name).unwrap();
        match order {
            _ if agent.silent => {}
            Order::Launch(launch) => {
                let receipt = Some(launch.clone());
                for volume in &launch.volumes {
                    if volume.is_made && !agent.volumes.contains_key(&volume.id) {
                        self.seen.push(format!("{name}: volume {} is missing", volume.name));
                    } else {
                        agent.volumes.insert(volume.id.clone(), volume.clone());
                    }
                }
                let (id, resources) = (launch.task.id, launch.resources);
                let held = HeldTask {
                    id: id.clone(),
                    resources: resources.clone(),
                    started: false,
                    ended: false,
                    receipt,
                };
                assert!(agent.tasks.insert(id.clone(), held).is_none(), "{id} was launched twice");
                if agent.manual {
                    return self.seen.push(format!("{name}: start {id} with {resources}"));
                }
                if agent.fault.as_ref().is_some_and(|fault| fault.fits_within(&resources)) {
                    return self.plan(Duration::from_millis(10), Action::Fail(name.into(), id));
                }
                self.report(name, &id, TaskState::Running);
                let framework = self.frameworks.get_mut(launch.framework.as_str()).unwrap();
                framework.launched += 1;
                framework.first_start.get_or_insert(self.master.now);
                if let Some((least, most)) =
                    framework.runtime.filter(|_| launch.task.kind != TaskKind::Executor)
                {
                    // Multiples of the golden ratio spread evenly, so tasks do not end in step.
                    let runtime = least
                        + (most - least).mul_f64((framework.launched as f64 * 0.618_034).fract());
                    framework.cpu_seconds +=
                        runtime.as_secs_f64() * resources.amounts().cpu_millis() as f64 / 1000.0;
                    self.plan(runtime, Action::Exit(name.to_string(), id));
                }
            }
            Order::Volume(volume) if volume.is_removed => {
                agent.volumes.remove(&volume.id);
                let deleted =
                    Input::Agent(agent.session, Report::Volume(VolumeReport::Deleted(volume.id)));
                self.seen.push(format!("{name}: delete volume {}", volume.name));
                self.input(deleted);
            }
            Order::Volume(volume) => drop(agent.volumes.insert(volume.id.clone(), *volume)),
            Order::Kill(id) if agent.manual => self.seen.push(format!("{name}: kill {id}")),
            Order::KillWithin { task, grace } => {
                self.seen.push(format!("{name}: kill {task} within {grace:?}"));
            }
            Order::Kill(id) => self.report(name, &id, TaskState::Ended(Outcome::Killed)),
            Order::Acknowledge { task, sequence } if agent.manual => {
                self.seen.push(format!("{name}: stored {task} #{sequence}"));
            }
            Order::Message(message) => {
                self.seen.push(format!("{name}: message for {}", message.executor))
            }
            Order::Acknowledge { .. } | Order::Registered { .. } | Order::Heartbeat => {}
        }
    }

    fn react(&mut self, name: &str, event: Event) {
        let framework = self.frameworks.get_mut(name).unwrap();
        match event {
            Event::Subscribed(subscribed) => {
                framework.id = Some(subscribed.framework);
                let note = |(key, value): (_, &Arc<[u8]>)| {
                    format!("{name}: note {key} is {}", value.escape_ascii())
                };
                self.seen.extend(subscribed.notes.iter().map(note));
            }
            Event::Update(status) if !framework.manual_acks => {
                if status.state == TaskState::Ended(Outcome::Revoked)
                    && framework.behaviour == Behaviour::Accepts
                {
                    self.ask_again(name, &status.task);
                }
                self.call(name, Call::Acknowledge { task: status.task, sequence: status.sequence });
            }
            Event::Offer(offer) if framework.behaviour != Behaviour::Scripted => {
                self.consider(name, offer)
            }
            _ if framework.behaviour != Behaviour::Scripted => {}
            event => self.seen.extend(describe(event).iter().map(|line| format!("{name}: {line}"))),
        }
    }
}

fn describe_status(status: &TaskStatus) -> String {
    let reason = status.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    format!("{} #{} {}{reason}", status.task, status.sequence, status.state)
        + status.healthy.map_or("", |well| if well { ", healthy" } else { ", unhealthy" })
}

fn describe(event: Event) -> Vec<String> {
    let line = match event {
        Event::Offer(offer) => {
            format!("offer {} on {} of {}", offer.id, offer.agent, offer.resources)
                + if offer.drain.is_some() { ", to be drained" } else { "" }
        }
        Event::Rescinded { offer, .. } => format!("rescinded {offer}"),
        Event::Launched { offer, results } => {
            let verdict = |offer: OfferId, verdict| match verdict {
                Verdict::Accepted => format!("accepted on {offer}"),
                Verdict::Dropped(_) => "dropped".to_string(),
                Verdict::Invalid(why) => format!("invalid: {why}"),
            };
            return results
                .into_iter()
                .map(|r| format!("{} {}", r.task, verdict(offer, r.verdict)))
                .collect();
        }
        Event::Update(status) => format!("update {}", describe_status(&status)),
        Event::Reconciled { answers, .. } => {
            let line = |Answer { task, finding }| match finding {
                Finding::Known(status) => format!("answer {}", describe_status(&status)),
                other => format!("answer {task} {other:?}"),
            };
            return answers.into_iter().map(line).collect();
        }
        Event::DemandRefused { message, .. } => format!("refused: {message}"),
        Event::Message(message) => format!("message from {}", message.executor),
        Event::Revocation(notice) => match notice.reason {
            Some(reason) => {
                let refusal =
                    notice.refusal.map(|why| format!("; refused: {why}")).unwrap_or_default();
                let when = if notice.has_deadline {
                    format!("in {:?}", notice.signal_in)
                } else {
                    "with no deadline".into()
                };
                let spared = if notice.protected.is_empty() {
                    String::new()
                } else {
                    format!("; spared: {:?}", notice.protected)
                };
                format!(
                    "notice {} for {:?} {when} ({reason}){spared}{refusal}",
                    notice.id, notice.tasks
                )
            }
            None => format!("called off {}", notice.id),
        },
        Event::Swapped { applied, .. } => format!("swapped={applied}"),
        Event::TornDown => "torn down".to_string(),
        Event::Subscribed(_) | Event::Heartbeat => return Vec::new(),
    };
    vec![line]
}
