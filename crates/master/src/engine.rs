//! The loop on the core's thread. It reads the clock, and never waits for a disk or a peer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use allot_core::{Core, Done, Effects, Input, Message, RequestId};
use allot_model::records::Change;
use allot_model::{Refusal, RefusalKind, Time};
use allot_store::Writer;
use tokio::sync::oneshot;

use crate::access::wall_clock;
use crate::inbox::{Mail, Queues, Sight};
use crate::metrics::Metrics;
use crate::pauses::PauseWatch;
use crate::peers::Peers;

/// Each turn gives inputs and reads a slice of their own, so neither can starve the other.
const INPUT_SLICE: Duration = Duration::from_millis(5);
const READ_SLICE: Duration = Duration::from_millis(1);
/// While inputs wait, the core allocates only this often: work in hand goes before new work.
const TICK_UNDER_LOAD: Duration = Duration::from_millis(20);
/// Offers are dated at the start of a tick and sent at its end, so one this long counts as a pause.
const LONG_TICK: Duration = Duration::from_millis(100);
/// Operators' commands that may wait for storage at once.
const WAITING_COMMANDS: usize = 4096;

/// A smaller difference between the two clocks may be a delay between their readings.
const CLOCK_STEP: Duration = Duration::from_secs(5);

/// The wall clock, read once and counted on from there, so that setting it expires nothing.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    origin: Time,
    started: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { origin: wall_clock(), started: Instant::now() }
    }

    pub(crate) fn now(&self) -> Time {
        self.origin + self.started.elapsed()
    }
}

pub(crate) struct Engine {
    core: Core,
    clock: Clock,
    /// Follows each step of the wall clock that the core has been told of.
    wall: Clock,
    pauses: PauseWatch,
    effects: Effects,
    peers: Peers,
    metrics: Arc<Metrics>,
    commands: HashMap<RequestId, oneshot::Sender<Result<Done, Refusal>>>,
    next_request: u64,
    /// What the core was last told.
    durable: u64,
}

impl Engine {
    pub(crate) fn new(core: Core, clock: Clock, metrics: Arc<Metrics>) -> Self {
        Self {
            pauses: PauseWatch::new(core.heartbeat_interval(), clock.now(), SystemTime::now()),
            core,
            clock,
            wall: clock,
            effects: Effects::default(),
            peers: Peers::default(),
            metrics,
            commands: HashMap::new(),
            next_request: 0,
            durable: 0,
        }
    }

    /// Returns when told to stop. Every stream and every waiting call then ends as unavailable.
    pub(crate) fn run(mut self, queues: Queues, writer: &Writer<Change>) {
        let mut ticked = Instant::now();
        while !queues.signals.is_stopping() {
            let durable = queues.signals.durable();
            if durable > self.durable {
                self.durable = durable;
                self.handle(Input::Committed(durable));
            }
            let more_mail = drain(queues.mail.try_iter(), INPUT_SLICE, |(mail, _room)| {
                self.receive(mail);
            });
            // Before the tick as well, so that the sync runs while the core allocates.
            self.pass_on(writer);
            if !more_mail || ticked.elapsed() >= TICK_UNDER_LOAD {
                self.tick(writer);
                ticked = Instant::now();
            }

            let more_reads = drain(queues.reads.try_iter(), READ_SLICE, |(read, _room)| {
                read(Sight { now: self.clock.now(), core: &self.core, peers: &self.peers });
            });
            if !more_mail && !more_reads {
                // A wake-up that came since the last park makes this one return at once.
                let due = self.core.next_deadline();
                let sleep = due.map_or(Duration::MAX, |at| at.since(self.clock.now()));
                std::thread::park_timeout(sleep.min(self.pauses.longest_sleep()));
            }
        }
    }

    fn tick(&mut self, writer: &Writer<Change>) {
        self.notice_clock_step();
        let began = Instant::now();
        self.handle(Input::Tick);
        let took = began.elapsed();
        self.pass_on(writer);
        self.metrics.record_turn(&mut self.effects.observations, took);
        if took >= LONG_TICK {
            self.handle(Input::Paused(took.min(self.core.heartbeat_interval())));
        }
    }

    fn notice_clock_step(&mut self) {
        let (actual, expected) = (Clock::start(), self.wall.now());
        if actual.origin.since(expected).max(expected.since(actual.origin)) > CLOCK_STEP {
            self.wall = actual;
            self.handle(Input::WallClock(actual.origin));
        }
    }

    fn pass_on(&mut self, writer: &Writer<Change>) {
        writer.submit(std::mem::take(&mut self.effects.changes));
        self.peers.flush();
    }

    fn receive(&mut self, mail: Mail) {
        match mail {
            Mail::Opened(session, peer) => self.peers.open(session, peer),
            Mail::From(session, inputs) => {
                for input in inputs {
                    if self.peers.is_open(session) {
                        self.handle(input);
                    }
                }
            }
            Mail::Ended(session, status) => {
                self.peers.close(session, status);
                self.handle(Input::Closed(session));
            }
            Mail::Command(_, reply) if self.commands.len() >= WAITING_COMMANDS => {
                let why = "too many commands are waiting for the master's disk; try again later";
                let _ = reply.send(Err(Refusal::new(RefusalKind::Busy, why)));
            }
            Mail::Command(command, reply) => {
                let request = RequestId(self.next_request);
                self.next_request += 1;
                self.commands.insert(request, reply);
                self.handle(Input::Operator(request, command));
            }
        }
    }

    fn handle(&mut self, input: Input) {
        let now = self.clock.now();
        if let Some(span) = self.pauses.look(now, SystemTime::now()) {
            if span > 2 * self.core.heartbeat_interval() {
                tracing::warn!(
                    "the master did not run for {span:.1?}, which counts against nobody"
                );
            }
            self.core.handle(now, Input::Paused(span), &mut self.effects);
        }
        self.core.handle(now, input, &mut self.effects);
        for message in self.effects.messages.drain(..) {
            match message {
                Message::Scheduler(session, event) => self.peers.tell_framework(session, event),
                Message::Agent(session, order) => self.peers.tell_agent(session, order),
                Message::Close(session, refusal) => {
                    self.peers.close(session, refusal.map(allot_proto::status_of));
                }
                Message::Reply(request, result) => {
                    if let Some(reply) = self.commands.remove(&request) {
                        let _ = reply.send(result);
                    }
                }
            }
        }
    }
}

/// Serves items until there are none or `slice` is spent. Returns whether some may be left.
fn drain<T>(mut items: impl Iterator<Item = T>, slice: Duration, mut serve: impl FnMut(T)) -> bool {
    let began = Instant::now();
    items.any(|item| {
        serve(item);
        began.elapsed() >= slice
    })
}
