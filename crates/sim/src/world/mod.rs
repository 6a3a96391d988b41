//! The simulator's event loop. It runs the real core, and models agents, frameworks and storage as
//! events on a virtual clock.
//!
//! Messages take no time. Frameworks take at least a millisecond to answer an offer, and storage
//! takes `commit_time`.

mod agents;
mod arrivals;
mod backlog;
mod event_queue;
mod failures;
mod fit;
mod frameworks;
mod meter;
mod offers;
mod summary;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use allot_core::{Command, Core, Effects, Input, Message, RequestId, SessionId};
use allot_model::records::{Change, Record, RecordKey};
use allot_model::{Epoch, Refusal, Time};

use self::agents::SimAgent;
use self::event_queue::{EventQueue, SimEvent};
use self::frameworks::{Attempt, SimFramework};
use self::meter::Meter;
use crate::report::{Ending, Run};
use crate::scenario::{FailureKind, Scenario};

/// Steps between two reports of progress.
const PROGRESS_STEPS: u64 = 4096;

/// When many events fall on one moment, the core's effects are delivered in batches of this size.
const BATCH: usize = 64;

/// Marks a command whose refusal does not end the run.
const OPTIONAL: RequestId = RequestId(1);

#[derive(Clone, Copy)]
enum Peer {
    Agent(usize),
    Framework(usize),
}

struct World<'a> {
    scenario: &'a Scenario,
    now: Time,
    events: EventQueue,
    core: Core,
    epoch: Epoch,
    /// How many of the scenario's master failures are in progress.
    outages: u32,
    effects: Effects,
    spare_messages: Vec<Message>,
    /// Whether the core has had input since its last tick.
    needs_tick: bool,
    written: u64,
    is_committing: bool,
    /// Kept only if the master is to restart.
    stored: Option<BTreeMap<RecordKey, Record>>,
    /// By session number.
    peers: Vec<Peer>,
    agents: Vec<SimAgent<'a>>,
    frameworks: Vec<SimFramework<'a>>,
    /// Launches whose end has not reached their framework, by the number in the task id.
    attempts: HashMap<u64, Attempt<'a>>,
    launches: u64,
    meter: Meter,
    /// When a task last arrived, started or ended, or a failure began or ended.
    last_progress: Time,
    refusal: Option<Refusal>,
}

/// Runs a scenario to its end. `progress` is given the fraction that is done, now and then.
///
/// Fails if the master refuses what the scenario asks of it, such as a guarantee above a limit.
pub fn simulate(scenario: &Scenario, mut progress: impl FnMut(f64)) -> Result<Run, Refusal> {
    let mut world = World::new(scenario)?;
    let end = scenario.duration.map(|span| Time::default() + span);
    let tasks = scenario.frameworks.iter().map(|it| it.expected_tasks(scenario.duration));
    let tasks = tasks.sum::<f64>().max(1.0);
    let mut steps = 0;
    let ending = loop {
        world.run_until_idle();
        if let Some(refusal) = world.refusal.take() {
            return Err(refusal);
        }
        let timer = world.core.next_deadline().filter(|_| world.outages == 0);
        let next = world.events.next().into_iter().chain(timer).min();
        match end {
            Some(end) if next.is_none_or(|next| next > end) => {
                world.advance(end);
                break Ending::Duration;
            }
            None if world.is_done() => break Ending::Finished,
            None if world.is_stalled(next) => break Ending::Stalled,
            _ => {}
        }
        world.advance(next.unwrap_or(world.now));
        world.needs_tick |= timer.is_some_and(|timer| timer <= world.now);
        while let Some(event) = world.events.pop_due(world.now) {
            world.dispatch(event);
            if world.effects.messages.len() + world.effects.changes.len() > BATCH {
                world.pass_messages();
            }
        }
        steps += 1;
        if steps % PROGRESS_STEPS == 0 {
            progress(match end {
                Some(end) => world.now.as_micros() as f64 / end.as_micros().max(1) as f64,
                None => world.meter.finished as f64 / tasks,
            });
        }
    };
    debug_assert!(world.core.check_invariants().is_ok());
    Ok(world.summary(ending))
}

fn start_core(scenario: &Scenario, epoch: Epoch, now: Time, records: Vec<Record>) -> Core {
    let cluster = "simulated".parse().expect("a valid id");
    Core::recover(scenario.settings.clone(), cluster, epoch, now, records)
        .expect("the core reads back what it wrote")
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario) -> Result<Self, Refusal> {
        let (now, epoch) = (Time::default(), Epoch(1));
        let restarts = scenario.failures.iter().any(|it| it.kind == FailureKind::Master);
        let mut world = Self {
            scenario,
            now,
            events: EventQueue::default(),
            core: start_core(scenario, epoch, now, Vec::new()),
            epoch,
            outages: 0,
            effects: Effects::default(),
            spare_messages: Vec::new(),
            needs_tick: false,
            written: 0,
            is_committing: false,
            stored: restarts.then(BTreeMap::new),
            peers: Vec::new(),
            agents: agents::from_groups(&scenario.agents)?,
            frameworks: scenario
                .frameworks
                .iter()
                .map(|it| SimFramework::new(it, scenario.seed))
                .collect(),
            attempts: HashMap::new(),
            launches: 0,
            meter: Meter::new(scenario),
            last_progress: now,
            refusal: None,
        };
        for (role, update) in &scenario.roles {
            let command = Command::SetRole(role.clone(), update.clone());
            world.tell_core(Input::Operator(RequestId(0), command));
        }
        for (agent, sim_agent) in world.agents.iter().enumerate() {
            world.events.set(now + sim_agent.group.joins_at, SimEvent::Join(agent));
        }
        for (framework, it) in scenario.frameworks.iter().enumerate() {
            world.events.set(now + it.start, SimEvent::Start(framework));
        }
        for (failure, it) in scenario.failures.iter().enumerate() {
            world.events.set(now + it.at, SimEvent::Failure(failure));
        }
        Ok(world)
    }

    fn dispatch(&mut self, event: SimEvent) {
        match event {
            SimEvent::Join(agent) => self.join(agent),
            SimEvent::Start(framework) => self.start_framework(framework),
            SimEvent::Arrival(framework) => self.take_arrivals(framework),
            SimEvent::Answer(framework, offer) => self.answer(framework, offer),
            SimEvent::UseHoard(framework) => self.use_hoard(framework),
            SimEvent::Exit { agent, task } => self.exit(agent, task),
            SimEvent::Commit(epoch, changes) if epoch == self.epoch => {
                self.is_committing = false;
                self.tell_core(Input::Committed(changes));
                self.schedule_commit(changes);
            }
            SimEvent::Commit(..) => {}
            SimEvent::Failure(failure) => self.begin_failure(failure),
            SimEvent::Recovery(failure) => self.end_failure(failure),
        }
    }

    fn tell_core(&mut self, input: Input) {
        if self.outages == 0 {
            self.needs_tick = true;
            self.core.handle(self.now, input, &mut self.effects);
        }
    }

    fn new_session(&mut self, peer: Peer) -> SessionId {
        self.peers.push(peer);
        SessionId(self.peers.len() as u64 - 1)
    }

    /// Delivers messages and ticks the core until neither has anything left to do at this moment.
    fn run_until_idle(&mut self) {
        self.pass_messages();
        while std::mem::take(&mut self.needs_tick) && self.outages == 0 {
            self.core.handle(self.now, Input::Tick, &mut self.effects);
            self.pass_messages();
        }
    }

    fn pass_messages(&mut self) {
        let mut messages = std::mem::take(&mut self.spare_messages);
        loop {
            self.store();
            self.effects.observations.drain(..).for_each(|it| self.meter.observe(it));
            if self.effects.messages.is_empty() {
                break;
            }
            std::mem::swap(&mut messages, &mut self.effects.messages);
            messages.drain(..).for_each(|message| self.deliver(message));
        }
        self.spare_messages = messages;
    }

    fn store(&mut self) {
        let before = self.written;
        self.written += self.effects.changes.len() as u64;
        for change in self.effects.changes.drain(..) {
            match (&mut self.stored, change) {
                (Some(stored), Change::Put(record)) => drop(stored.insert(record.key(), record)),
                (Some(stored), Change::Delete(key)) => drop(stored.remove(&key)),
                (None, _) => {}
            }
        }
        if self.scenario.commit_time.is_zero() && self.written != before {
            self.tell_core(Input::Committed(self.written));
        } else {
            self.schedule_commit(before);
        }
    }

    /// Group commit, as in the master: changes made during one commit go into the next.
    fn schedule_commit(&mut self, handed_over: u64) {
        if self.written != handed_over && !std::mem::replace(&mut self.is_committing, true) {
            let commit = SimEvent::Commit(self.epoch, self.written);
            self.events.set(self.now + self.scenario.commit_time, commit);
        }
    }

    fn deliver(&mut self, message: Message) {
        match message {
            Message::Scheduler(session, event) => {
                if let Peer::Framework(framework) = self.peers[session.0 as usize] {
                    self.framework_receives(framework, event);
                }
            }
            Message::Agent(session, order) => {
                if let Peer::Agent(agent) = self.peers[session.0 as usize] {
                    self.agent_receives(agent, session, order);
                }
            }
            Message::Reply(OPTIONAL, _) => {}
            Message::Close(_, Some(refusal)) | Message::Reply(_, Err(refusal)) => {
                self.refusal.get_or_insert(refusal);
            }
            Message::Close(_, None) | Message::Reply(_, Ok(_)) => {}
        }
    }

    fn is_done(&self) -> bool {
        self.meter.sources == 0 && self.meter.waiting == 0 && self.meter.running == 0
    }

    /// Whether the remaining tasks can never start: none runs, the scenario has no further events,
    /// and every timer of the master has had time to fire.
    fn is_stalled(&self, next: Option<Time>) -> bool {
        let it = &self.scenario.settings;
        let longest_wait = || {
            let reaction = self.scenario.frameworks.iter().map(|it| it.reaction + it.refuse).max();
            let timers = it.offer_lease + it.earmark_after + it.revoke_after + it.min_runtime;
            2 * (4 * self.scenario.commit_time
                + timers
                + it.lost_after
                + reaction.unwrap_or_default()
                + Duration::from_secs(600))
        };
        next.is_none_or(|next| {
            !self.events.has_scenario_events()
                && self.meter.executing == 0
                && next.since(self.last_progress) > longest_wait()
        })
    }
}
