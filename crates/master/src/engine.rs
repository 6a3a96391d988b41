//! The event loop on the core's thread. It feeds the core its inputs and the time, and hands the
//! core's effects to the writer and the send queues. It never waits for the disk or a client.

use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use allot_core::{Core, Done, Effects, Input, Message, RequestId};
use allot_model::agent::Order;
use allot_model::{Refusal, RefusalKind, Time};
use allot_proto::store::ArchiveEntry;
use allot_store::Writer;
use nix::time::{ClockId, clock_gettime};
use tokio::sync::oneshot;

use crate::access::wall_clock;
use crate::archive::Flush;
use crate::engine_handle::{EngineMessage, Queued, Queues, Read, ReadContext};
use crate::fair_queue::{Cost, FairQueue, Tenant};
use crate::metrics::Metrics;
use crate::pauses::PauseDetector;
use crate::secrets::{Delivery, PendingLaunch};
use crate::sessions::{Sessions, ToAgent};

/// In each turn of the loop, inputs and reads get separate time slices, so neither starves the
/// other.
const INPUT_SLICE: Duration = Duration::from_millis(5);
const READ_SLICE: Duration = Duration::from_millis(1);
/// One principal's inputs are served for at most this long before the effects are flushed, so that
/// a flood from one does not delay another's launch.
const PRINCIPAL_SLICE: Duration = Duration::from_micros(250);
/// Time beyond this on one input, such as a reconciliation of 100,000 tasks, is throttled like
/// reads.
const LONG_INPUT: Duration = Duration::from_millis(2);
/// While inputs are waiting, the core allocates only this often, to finish old work before new.
const TICK_UNDER_LOAD: Duration = Duration::from_millis(20);
/// The core allocates sooner once a principal's inputs are all served, but first waits this many
/// times as long as the last tick took.
const EARLY_TICK_SPACING: u32 = 4;
/// A tick this long counts as a pause, because offers are timed from its start and sent at its end.
const LONG_TICK: Duration = Duration::from_millis(100);
/// The most commands that may wait for storage at once.
const WAITING_COMMANDS: usize = 4096;

/// A larger gap between the two clocks means that someone has set the wall clock.
const CLOCK_STEP: Duration = Duration::from_secs(5);

/// Reads the wall clock once and then counts monotonically, so that setting the time expires
/// nothing.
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
    /// The wall clock as the core last heard of it.
    wall: Clock,
    pauses: PauseDetector,
    effects: Effects,
    /// Entries for the archive that do not come from the core.
    entries: Vec<ArchiveEntry>,
    messages: FairQueue<Queued<EngineMessage>>,
    reads: FairQueue<Queued<Read>>,
    /// Whether some principal has had all its inputs served since the last tick.
    is_tick_awaited: bool,
    sessions: Sessions,
    metrics: Arc<Metrics>,
    delivery: Arc<Delivery>,
    commands: HashMap<RequestId, oneshot::Sender<Result<Done, Refusal>>>,
    next_request: u64,
    /// How many changes the core has been told are durable.
    durable: u64,
    /// How many changes the writer has been given.
    submitted: u64,
    /// Callers waiting for a flush, each with the number of changes that must be durable first.
    flushes: VecDeque<(u64, oneshot::Sender<()>)>,
}

impl Engine {
    pub(crate) fn new(
        core: Core,
        clock: Clock,
        metrics: Arc<Metrics>,
        delivery: Arc<Delivery>,
    ) -> Self {
        Self {
            pauses: PauseDetector::new(core.heartbeat_interval(), clock.now(), SystemTime::now()),
            core,
            clock,
            wall: clock,
            effects: Effects::default(),
            entries: Vec::new(),
            messages: FairQueue::default(),
            reads: FairQueue::default(),
            is_tick_awaited: false,
            sessions: Sessions::default(),
            metrics,
            delivery,
            commands: HashMap::new(),
            next_request: 0,
            durable: 0,
            submitted: 0,
            flushes: VecDeque::new(),
        }
    }

    /// Returns when told to stop. Every stream and every waiting call then ends as unavailable.
    pub(crate) fn run(mut self, queues: Queues, writer: &Writer<Flush>) {
        let mut ticked = Instant::now();
        let mut tick_length = Duration::ZERO;
        while !queues.signals.is_stopping() {
            let durable = queues.signals.durable();
            if durable > self.durable {
                self.durable = durable;
                self.handle(Input::Committed(durable));
            }
            let began = Instant::now();
            let more_messages = self.serve_messages(&queues);
            // Under load, keep reads in the same proportion to inputs, however short the slice was.
            let read_slice = if more_messages {
                READ_SLICE.mul_f64(began.elapsed().div_duration_f64(INPUT_SLICE).min(1.0))
            } else {
                READ_SLICE
            };
            // Flush before the tick too, so that the disk syncs while the core allocates.
            self.flush_effects(writer);
            let waited = ticked.elapsed();
            let is_early = self.is_tick_awaited && waited >= tick_length * EARLY_TICK_SPACING;
            if !more_messages || is_early || waited >= TICK_UNDER_LOAD {
                tick_length = self.tick(writer);
                ticked = Instant::now();
            }

            let more_reads = self.serve_reads(&queues, read_slice);
            if !more_messages && !more_reads {
                self.sleep();
            }
        }
    }

    /// Sleeps until the next deadline or wake-up. A wake-up since the last sleep ends it at once.
    fn sleep(&self) {
        let due = self.core.next_deadline().map(|at| at.since(self.clock.now()));
        let rests =
            [self.messages.throttled_until(), self.reads.throttled_until()].into_iter().flatten();
        let rests = rests.map(|end| end.duration_since(Instant::now()));
        std::thread::park_timeout(rests.chain(due).fold(self.pauses.longest_sleep(), Ord::min));
    }

    /// Serves inputs for one time slice. Returns whether more are waiting.
    fn serve_messages(&mut self, queues: &Queues) -> bool {
        let began = Instant::now();
        let mut now = began;
        loop {
            queues
                .messages
                .try_iter()
                .for_each(|(tenant, messages)| self.messages.push(now, tenant, messages));
            let Some((tenant, (messages, permit))) = self.messages.pop(now) else { return false };
            let is_principal = tenant != Tenant::CLUSTER;
            let cpu_before = is_principal.then(cpu_time);
            let unfinished = self.receive(messages, is_principal.then(|| now + PRINCIPAL_SLICE));
            let time = now.elapsed();
            now += time;
            let cpu = cpu_before.filter(|_| time > LONG_INPUT).map(cpu_time_since);
            let cost = Cost { time, throttled: cpu.unwrap_or_default().saturating_sub(LONG_INPUT) };
            self.messages.charge(now, tenant, cost, unfinished.map(|messages| (messages, permit)));
            self.is_tick_awaited |= is_principal && self.messages.is_served(tenant);
            if now - began >= if is_principal { PRINCIPAL_SLICE } else { INPUT_SLICE } {
                return self.messages.has_work();
            }
        }
    }

    /// Serves reads for one time slice, and at least one. Returns whether more are waiting.
    fn serve_reads(&mut self, queues: &Queues, slice: Duration) -> bool {
        let began = Instant::now();
        let mut now = began;
        loop {
            queues.reads.try_iter().for_each(|(tenant, read)| self.reads.push(now, tenant, read));
            let Some((tenant, (read, _permit))) = self.reads.pop(now) else { return false };
            let cpu_before = (tenant != Tenant::CLUSTER).then(cpu_time);
            read(ReadContext { now: self.clock.now(), core: &self.core, sessions: &self.sessions });
            let time = now.elapsed();
            now += time;
            let throttled = cpu_before.map(cpu_time_since).unwrap_or_default();
            self.reads.charge(now, tenant, Cost { time, throttled }, None);
            if now - began >= slice {
                return self.reads.has_work();
            }
        }
    }

    /// Runs the core's timers and allocator. Returns how long that took.
    fn tick(&mut self, writer: &Writer<Flush>) -> Duration {
        self.notice_clock_step();
        self.is_tick_awaited = false;
        let began = Instant::now();
        self.handle(Input::Tick);
        let took = began.elapsed();
        self.flush_effects(writer);
        self.metrics.record_turn(&mut self.effects.observations, took);
        if took >= LONG_TICK {
            self.handle(Input::Paused(took.min(self.core.heartbeat_interval())));
        }
        took
    }

    fn notice_clock_step(&mut self) {
        let actual = Clock::start();
        let expected = self.wall.now();
        if actual.origin.since(expected).max(expected.since(actual.origin)) > CLOCK_STEP {
            self.wall = actual;
            self.handle(Input::WallClock(actual.origin));
        }
    }

    fn flush_effects(&mut self, writer: &Writer<Flush>) {
        let count = self.effects.count_changes();
        if count != 0 || !self.entries.is_empty() {
            self.submitted += count;
            writer.submit(vec![Flush {
                changes: take(&mut self.effects.changes),
                happenings: take(&mut self.effects.happenings),
                entries: take(&mut self.entries),
                count,
                time: self.clock.now(),
            }]);
        }
        while self.flushes.front().is_some_and(|(changes, _)| *changes <= self.durable)
            && let Some((_, reply)) = self.flushes.pop_front()
        {
            let _ = reply.send(());
        }
        self.sessions.flush();
    }

    /// Handles one message. If the deadline passes first, returns the inputs that are left.
    fn receive(
        &mut self,
        messages: EngineMessage,
        deadline: Option<Instant>,
    ) -> Option<EngineMessage> {
        match messages {
            EngineMessage::Opened(session, open_session) => {
                self.sessions.open(session, open_session)
            }
            EngineMessage::Inputs(session, inputs) => {
                let mut inputs = inputs.into_iter();
                while let Some(input) = inputs.next().filter(|_| self.sessions.is_open(session)) {
                    self.handle(input);
                    if inputs.len() != 0 && deadline.is_some_and(|at| Instant::now() >= at) {
                        return Some(EngineMessage::Inputs(session, inputs.collect()));
                    }
                }
            }
            EngineMessage::Ended(session, status) => {
                self.sessions.close(session, status);
                self.handle(Input::Closed(session));
            }
            EngineMessage::Flush(reply) => {
                self.flushes.push_back((self.submitted + self.effects.count_changes(), reply));
            }
            EngineMessage::Archive(entries) => self.entries.extend(entries),
            EngineMessage::Command(_, reply) if self.commands.len() >= WAITING_COMMANDS => {
                let why = "too many commands are waiting for the master's disk; try again later";
                let _ = reply.send(Err(Refusal::new(RefusalKind::Busy, why)));
            }
            EngineMessage::Command(command, reply) => {
                let request = RequestId(self.next_request);
                self.next_request += 1;
                self.commands.insert(request, reply);
                self.handle(Input::Operator(request, command));
            }
        }
        None
    }

    fn handle(&mut self, input: Input) {
        let now = self.clock.now();
        if let Some(span) = self.pauses.check(now, SystemTime::now()) {
            if span > 2 * self.core.heartbeat_interval() {
                tracing::warn!(
                    "the master did not run for {span:.1?}, so all timeouts are extended by that \
                     long"
                );
            }
            self.core.handle(now, Input::Paused(span), &mut self.effects);
        }
        self.core.handle(now, input, &mut self.effects);
        for message in self.effects.messages.drain(..) {
            match message {
                Message::Scheduler(session, event) => {
                    self.sessions.send_to_framework(session, event)
                }
                Message::Agent(session, Order::Launch(assignment)) => {
                    let launch = PendingLaunch::new(assignment, &self.core, self.delivery.clone());
                    self.sessions.send_to_agent(session, ToAgent::Launch(launch));
                }
                Message::Agent(session, order) => {
                    self.sessions.send_to_agent(session, ToAgent::Order(order))
                }
                Message::Close(session, refusal) => {
                    self.sessions.close(session, refusal.map(allot_proto::status_of));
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

/// This thread's CPU time. Throttling uses it, so that no principal is charged for a busy machine.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

fn cpu_time_since(before: Duration) -> Duration {
    cpu_time().saturating_sub(before)
}
