//! One instance of a framework: the SDK's real state machine, between a simulated connection and a
//! [`Program`]. This file does what the SDK's `link` does in production.

use std::time::{Duration, Instant};

use allot_core::SessionId;
use allot_model::scheduler::{Call, Event, Finding, FrameworkInfo, SubscribeMode, Verdict};
use allot_model::{InstanceId, OfferId, Outcome, Refusal, RefusalKind, TaskStatus, Time};
use allot_sdk::Error;
use allot_sdk::state::{Clock, Shutdown, State};

use crate::checker::Rule;
use crate::env::{Coverage, Env, Step, parse};
use crate::master::HEARTBEAT;
use crate::network::{Down, Peer, Up};
use crate::program::Program;

pub const ROLES: [&str; 3] = ["web", "batch/a", "batch/b"];

pub enum Timer {
    Dial,
    /// Checks whether the master has fallen silent.
    Watchdog,
    /// The program asks for its next event, which acknowledges the one before.
    NextEvent,
    AnswerOffer(OfferId),
}

pub struct Framework {
    index: usize,
    pub info: FrameworkInfo,
    instance: InstanceId,
    sdk: State,
    pub program: Program,
    /// Stands for virtual time zero on the SDK's monotonic clock.
    origin: Instant,
    pub is_alive: bool,
    is_leaving: bool,
    session: Option<SessionId>,
    is_subscribed: bool,
    heard_at: Time,
    next_event_is_scheduled: bool,
}

impl Framework {
    pub fn new(env: &mut Env, index: usize, name: &str) -> Self {
        let role: allot_model::RoleName = parse(env.pick(&ROLES));
        let info = FrameworkInfo {
            name: parse(name),
            roles: vec![role.clone()],
            failover_timeout: Duration::from_secs(env.pick(&[2, 3600, 3600, 3600])),
            gateway: None,
        };
        env.after(0..1500, Step::Framework(index, Timer::Dial));
        env.after(0..2000, Step::Framework(index, Timer::Watchdog));
        let instance: InstanceId = parse(&format!("i{index}"));
        let origin = Instant::now();
        let clock = clock(origin, env.now);
        Self {
            index,
            sdk: State::new(info.clone(), instance.clone(), SubscribeMode::TakeOver, clock),
            program: Program::new(index, env.one_in(3).then_some(role)),
            info,
            instance,
            origin,
            is_alive: true,
            is_leaving: false,
            session: None,
            is_subscribed: false,
            heard_at: env.now,
            next_event_is_scheduled: false,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_subscribed && self.program_runs()
    }

    /// `connect` returns to a real program once the first reconciliation is complete.
    fn program_runs(&self) -> bool {
        self.is_alive && self.sdk.framework_id().is_some() && !self.is_leaving
    }

    /// Whether every task that the program asked for or inherited has had its last event.
    pub fn is_idle(&self) -> bool {
        self.sdk.is_idle() && self.program.is_idle()
    }

    /// Lets the program act, if it runs.
    pub fn act(&mut self, env: &mut Env, action: impl FnOnce(&mut Program, &mut State, &mut Env)) {
        if self.program_runs() {
            self.sdk.set_clock(clock(self.origin, env.now));
            action(&mut self.program, &mut self.sdk, env);
            self.flush(env);
        }
    }

    pub fn tear_down(&mut self, env: &mut Env) {
        if self.program_runs() {
            self.act(env, |_, sdk, _| sdk.begin_shutdown(Shutdown::Finish));
            self.is_leaving = true;
        }
    }

    pub fn die(&mut self, env: &mut Env) {
        env.trace(|| format!("{} of {} stops", self.instance, self.info.name));
        self.is_alive = false;
        self.hang_up(env);
    }

    pub fn wake(&mut self, env: &mut Env, timer: Timer) {
        if !self.is_alive {
            return;
        }
        self.sdk.set_clock(clock(self.origin, env.now));
        match timer {
            Timer::Dial => self.dial(env),
            Timer::Watchdog => {
                env.at(env.now + HEARTBEAT, Step::Framework(self.index, Timer::Watchdog));
                if self.session.is_some() && env.now.since(self.heard_at) >= 3 * HEARTBEAT {
                    self.connection_ended(env, Error::Internal("the master is silent".into()));
                }
                self.act(env, Program::provide_executor);
            }
            Timer::NextEvent => self.next_event(env),
            Timer::AnswerOffer(offer) => {
                self.act(env, |program, sdk, _| program.answer_offer(sdk, offer));
            }
        }
    }

    pub fn receive(&mut self, env: &mut Env, session: SessionId, message: Down) {
        if self.session != Some(session) {
            return;
        }
        self.heard_at = env.now;
        self.sdk.set_clock(clock(self.origin, env.now));
        match message {
            Down::Event(event) => {
                self.observe(env, session, &event);
                let is_starting = self.sdk.framework_id().is_none();
                self.sdk.receive(event);
                if is_starting {
                    self.act(env, Program::start);
                }
                self.flush(env);
            }
            Down::Hangup(Some(kind)) => {
                self.connection_ended(env, Refusal::new(kind, "refused").into());
            }
            Down::Hangup(None) => self.connection_ended(env, Error::Internal("cut".into())),
            Down::Order(_) => unreachable!("only agents get orders"),
        }
    }

    /// Checks what the master says, before the SDK filters it.
    fn observe(&mut self, env: &mut Env, session: SessionId, event: &Event) {
        match event {
            Event::Subscribed(_) => self.is_subscribed = true,
            Event::Rescinded { .. } => env.cover(Coverage::OfferRescinded),
            Event::Launched { offer, results } => {
                for result in results {
                    match &result.verdict {
                        Verdict::Accepted => env.cover(self.program.kind_of_launch()),
                        Verdict::Dropped(_) => {
                            env.cover(Coverage::LaunchRefused);
                            env.checker.launch_refused(&result.task, *offer);
                        }
                        Verdict::Invalid(why) => {
                            env.checker.fail(Rule::ValidCallsPass, why.clone())
                        }
                    }
                }
            }
            Event::Update(status) => {
                env.checker.update_arrives(session, status);
                self.observe_status(env, status);
            }
            Event::Reconciled { answers, .. } => {
                for answer in answers {
                    if let Finding::Known(status) = &answer.finding {
                        env.checker.status_arrives(status);
                        self.observe_status(env, status);
                    }
                }
            }
            Event::DemandRefused { message, .. } => {
                env.checker.fail(Rule::ValidCallsPass, message.clone());
            }
            _ => {}
        }
    }

    /// The SDK may rerun a dropped or revoked task without telling the program, so these two ends
    /// are checked on arrival.
    fn observe_status(&mut self, env: &mut Env, status: &TaskStatus) {
        if matches!(status.state.outcome(), Some(Outcome::Dropped | Outcome::Revoked)) {
            env.program_is_told(status);
            self.program.attempt_ended(&status.task);
        }
    }

    fn next_event(&mut self, env: &mut Env) {
        self.next_event_is_scheduled = false;
        let mut was_delivered = false;
        self.act(env, |program, sdk, env| {
            if let Ok(Some(delivery)) = sdk.next_event() {
                was_delivered = true;
                program.handle(sdk, env, delivery);
            }
        });
        if was_delivered {
            self.schedule_next_event(env);
        }
    }

    /// A slow program delays its acknowledgements.
    fn schedule_next_event(&mut self, env: &mut Env) {
        if !std::mem::replace(&mut self.next_event_is_scheduled, true) {
            let most = if env.fault_one_in(30) { 3000 } else { 10 };
            env.after(0..most, Step::Framework(self.index, Timer::NextEvent));
        }
    }

    /// Sends the SDK's calls, wakes the program, and stops the instance if the SDK has finished.
    fn flush(&mut self, env: &mut Env) {
        if !self.is_alive {
            return;
        }
        if let Some(outcome) = self.sdk.outcome() {
            return self.finish(env, outcome);
        }
        if let Some(session) = self.session {
            if self.sdk.has_changed_demand() {
                self.sdk.declare_changed_demand();
            }
            for call in self.sdk.take_calls() {
                if let Call::Accept(accept) = &call {
                    env.accept_is_sent(accept.offer);
                }
                env.send_up(session, Up::Call(call));
            }
        }
        if self.sdk.has_events() && self.program_runs() {
            self.schedule_next_event(env);
        }
    }

    fn finish(&mut self, env: &mut Env, outcome: Result<(), Error>) {
        match outcome {
            Ok(()) => env.cover(Coverage::FrameworkRemoved),
            Err(Error::Refused(it)) if it.kind == RefusalKind::NotFound => {
                env.cover(Coverage::FrameworkRemoved);
            }
            Err(Error::Refused(it)) if it.kind == RefusalKind::Superseded => {
                env.cover(Coverage::InstanceFenced);
                env.checker.fenced(&self.info.name, &self.instance);
            }
            Err(error) => {
                env.checker.fail(Rule::ValidCallsPass, format!("{}: {error}", self.instance));
            }
        }
        self.die(env);
    }

    fn dial(&mut self, env: &mut Env) {
        self.session = env.dial(Peer::Framework(self.index));
        self.heard_at = env.now;
        match self.session {
            Some(session) => env.send_up(session, Up::Call(self.sdk.subscription())),
            None => self.connection_ended(env, Error::Internal("no answer".into())),
        }
    }

    fn connection_ended(&mut self, env: &mut Env, error: Error) {
        self.hang_up(env);
        self.sdk.connection_ended(error);
        self.flush(env);
        env.after(50..1000, Step::Framework(self.index, Timer::Dial));
    }

    fn hang_up(&mut self, env: &mut Env) {
        self.session.take().into_iter().for_each(|session| env.hang_up(session));
        self.is_subscribed = false;
    }
}

fn clock(origin: Instant, now: Time) -> Clock {
    Clock { monotonic: origin + now.since(Time::default()), wall: now }
}
