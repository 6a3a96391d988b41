//! Simulated frameworks: their calls to the master, and their handling of its events.
//!
//! A task that is revoked or lost joins the queue again, and starts from the beginning. One
//! that checkpoints goes on where it was revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_core::{Input, SessionId};
use allot_model::scheduler::{
    Call, DEFAULT_FAILOVER_TIMEOUT, Event, FrameworkInfo, LaunchResult, Offer, Subscribe,
    SubscribeMode, Verdict,
};
use allot_model::{Demand, DemandKey, OfferId, Outcome, Resources, TaskId, TaskStatus, Time};

use super::arrivals::{Arrivals, Durations};
use super::backlog::{Backlog, Batch, Job};
use super::event_queue::SimEvent;
use super::{Peer, World, fit};
use crate::report::{Tasks, Unplaced};
use crate::scenario::{Behaviour, Framework};

pub struct SimFramework<'a> {
    pub spec: &'a Framework,
    pub has_started: bool,
    pub session: Option<SessionId>,
    arrivals: Arrivals<'a>,
    pub backlog: Backlog<'a>,
    pub offers: BTreeMap<OfferId, Offer>,
    wants_open_offers: bool,
    /// Executors that are launched and not known to have ended.
    pub executors: BTreeSet<TaskId>,
    /// Tasks that are launched and not known to have ended.
    pub running: u64,
    /// The summary fills in how many are running, waiting and launched.
    pub counts: Tasks,
    /// In microseconds, one for each launch.
    pub waits: Vec<u64>,
}

pub struct Attempt<'a> {
    /// `None` for an executor.
    pub job: Option<Job<'a>>,
    pub launched_at: Time,
}

/// Zero-padded, so that ids sort in launch order.
pub fn task_id(number: u64) -> TaskId {
    format!("{number:010}").parse().expect("a valid id")
}

pub fn number_of(id: &TaskId) -> u64 {
    id.as_str().parse().expect("an id of the simulator's")
}

pub fn executors_key() -> DemandKey {
    "executors".parse().expect("a valid key")
}

impl<'a> SimFramework<'a> {
    pub fn new(spec: &'a Framework, seed: u64) -> Self {
        Self {
            spec,
            has_started: false,
            session: None,
            arrivals: Arrivals::new(spec, seed),
            backlog: Backlog::default(),
            offers: BTreeMap::new(),
            wants_open_offers: false,
            executors: BTreeSet::new(),
            running: 0,
            counts: Tasks::default(),
            waits: Vec::new(),
        }
    }

    fn demand(&self, key: DemandKey, shape: &Resources, count: u64) -> Demand {
        let mut demand = Demand::new(key, shape.clone(), count);
        demand.constraints.clone_from(&self.spec.constraints);
        demand
    }
}

impl<'a> World<'a> {
    pub(super) fn call(&mut self, framework: usize, call: Call) {
        if let Some(session) = self.frameworks[framework].session {
            self.tell_core(Input::Scheduler(session, call));
        }
    }

    pub(super) fn start_framework(&mut self, framework: usize) {
        self.frameworks[framework].has_started = true;
        self.subscribe(framework);
        self.take_arrivals(framework);
    }

    pub(super) fn subscribe(&mut self, framework: usize) {
        if self.outages != 0 {
            return;
        }
        let session = self.new_session(Peer::Framework(framework));
        let it = &mut self.frameworks[framework];
        (it.session, it.wants_open_offers) = (Some(session), false);
        let (name, roles) = (it.spec.name.clone(), vec![it.spec.role.clone()]);
        let subscribe = Subscribe {
            info: FrameworkInfo {
                name,
                roles,
                failover_timeout: DEFAULT_FAILOVER_TIMEOUT,
                gateway: None,
            },
            instance: "model".parse().expect("a valid id"),
            claim: SubscribeMode::TakeOver,
        };
        self.call(framework, Call::Subscribe(subscribe));
    }

    pub(super) fn take_arrivals(&mut self, framework: usize) {
        let mut grown = Vec::new();
        while let Some(arrival) = self.frameworks[framework].arrivals.take_due(self.now) {
            let it = &mut self.frameworks[framework];
            let (spec, shape, count) = (it.spec, arrival.shape, arrival.count);
            let never_fits = || fit::never_fits(self.scenario, &self.agents, spec, shape);
            let class = it.backlog.class(shape, arrival.priority, never_fits);
            it.counts.tasks_submitted += count;
            if let Some(why) = &it.backlog.classes[class].never_fits {
                it.counts.tasks_never_fit += count;
                self.meter.never_fit.push(Unplaced::new(
                    &spec.name,
                    arrival.name,
                    shape,
                    count,
                    why,
                ));
            } else {
                let (name, durations) = (arrival.name, arrival.durations);
                self.enqueue(framework, class, Batch { name, since: self.now, count, durations });
                grown.push(class);
            }
        }
        grown.sort_unstable();
        grown.dedup();
        grown.into_iter().for_each(|class| self.declare(framework, class));
        self.update_demand(framework);
        match self.frameworks[framework].arrivals.next_at {
            Some(at) => self.events.set(at, SimEvent::Arrival(framework)),
            None => self.meter.sources -= 1,
        }
        self.last_progress = self.now;
    }

    fn enqueue(&mut self, framework: usize, class: usize, batch: Batch<'a>) {
        let it = &mut self.frameworks[framework];
        self.meter.count_waiting(it.backlog.classes[class].shape, batch.count, true);
        if it.spec.behaviour == Behaviour::Hoards && !it.offers.is_empty() {
            self.events.set(self.now + it.spec.reaction, SimEvent::UseHoard(framework));
        }
        it.backlog.add(class, batch);
    }

    pub(super) fn declare(&mut self, framework: usize, class: usize) {
        let it = &self.frameworks[framework];
        if !it.spec.behaviour.takes_open_offers() && it.backlog.active.contains(&class) {
            let class = &it.backlog.classes[class];
            let mut demand = it.demand(class.key.clone(), class.shape, class.waiting);
            demand.priority = class.priority;
            if let Behaviour::Spark { .. } = it.spec.behaviour {
                // Its executors are where its constraints allow.
                (demand.in_executors, demand.constraints) = (true, Vec::new());
            }
            self.call(framework, Call::Declare(demand));
        }
    }

    /// Revives or suppresses open offers, and scales executors, to match the remaining work.
    pub(super) fn update_demand(&mut self, framework: usize) {
        let it = &mut self.frameworks[framework];
        let (spec, work) = (it.spec, it.backlog.waiting + it.running);
        match &spec.behaviour {
            Behaviour::Open | Behaviour::Hoards => {
                let wants = it.backlog.waiting != 0 || spec.behaviour == Behaviour::Hoards;
                match (std::mem::replace(&mut it.wants_open_offers, wants), wants) {
                    (false, true) => {
                        self.call(framework, Call::Revive { roles: vec![], minimum: None })
                    }
                    (true, false) => self.call(framework, Call::Suppress { roles: vec![] }),
                    _ => {}
                }
            }
            Behaviour::Spark { executor, executors } => {
                let more = work.min(*executors).saturating_sub(it.executors.len() as u64);
                let demand = it.demand(executors_key(), executor, more);
                let is_done = work == 0 && it.arrivals.next_at.is_none();
                let unneeded: Vec<_> =
                    it.executors.iter().take_while(|_| is_done).cloned().collect();
                self.call(framework, Call::Declare(demand));
                for task in unneeded {
                    self.call(
                        framework,
                        Call::Kill(allot_model::scheduler::TaskRef { task, agent: None }),
                    );
                }
            }
            Behaviour::Declares | Behaviour::Slow => {}
        }
    }

    pub(super) fn framework_receives(&mut self, framework: usize, event: Event) {
        let it = &mut self.frameworks[framework];
        match event {
            Event::Subscribed(_) => {
                for class in it.backlog.active.clone() {
                    self.declare(framework, class);
                }
                self.update_demand(framework);
            }
            Event::Offer(offer) => {
                let id = offer.id;
                let has_grown = it.offers.insert(id, offer).is_some();
                if !has_grown || it.spec.behaviour == Behaviour::Hoards {
                    self.events.set(self.now + it.spec.reaction, SimEvent::Answer(framework, id));
                }
            }
            Event::Rescinded { offer, .. } if it.spec.behaviour != Behaviour::Slow => {
                it.offers.remove(&offer);
            }
            Event::Launched { results, .. } => {
                results.into_iter().for_each(|result| self.on_launch_result(framework, result));
            }
            Event::Update(status) => self.on_update(framework, status),
            _ => {}
        }
    }

    fn on_launch_result(&mut self, framework: usize, result: LaunchResult) {
        if result.verdict != Verdict::Accepted {
            self.close_attempt(framework, &result.task, None);
        } else if let Some(job) = self.attempts.get(&number_of(&result.task)).and_then(|it| it.job)
        {
            let waited = self.now.since(job.since).as_micros() as u64;
            self.frameworks[framework].waits.push(waited);
            self.last_progress = self.now;
        }
    }

    fn on_update(&mut self, framework: usize, status: TaskStatus) {
        let TaskStatus { task, sequence, state, .. } = status;
        if let Some(outcome) = state.outcome() {
            self.close_attempt(framework, &task, Some(outcome));
        }
        self.call(framework, Call::Acknowledge { task, sequence });
    }

    /// With no outcome, the launch was not accepted and the task has gone on waiting.
    fn close_attempt(&mut self, framework: usize, id: &TaskId, outcome: Option<Outcome>) {
        let Some(attempt) = self.attempts.remove(&number_of(id)) else { return };
        let it = &mut self.frameworks[framework];
        let Some(job) = attempt.job else {
            it.executors.remove(id);
            return self.update_demand(framework);
        };
        it.running -= 1;
        self.meter.running -= 1;
        if outcome == Some(Outcome::Finished) {
            it.counts.tasks_finished += 1;
            self.meter.finished += 1;
        } else {
            it.counts.tasks_revoked += u64::from(outcome == Some(Outcome::Revoked));
            it.counts.tasks_lost += u64::from(outcome == Some(Outcome::Lost));
            let since = if outcome.is_some() { self.now } else { job.since };
            let is_saved = it.spec.checkpoints && outcome == Some(Outcome::Revoked);
            let saved = if is_saved { self.now.since(attempt.launched_at) } else { Duration::ZERO };
            let durations = Durations::Known(job.duration.saturating_sub(saved));
            self.enqueue(
                framework,
                job.class,
                Batch { name: job.name, since, count: 1, durations },
            );
            self.declare(framework, job.class);
        }
        self.update_demand(framework);
    }
}
