//! The core's state, and the dispatch of each input to the module whose subject it is.

use allot_model::agent::Report;
use allot_model::records::Restore;
use allot_model::scheduler::{Call, Event};
use allot_model::{ClusterId, Epoch, Refusal, RefusalKind, Time};
use foldhash::HashMap;

use crate::access::Principals;
use crate::accounting::Totals;
use crate::accounts::Accounts;
use crate::agents::Agents;
use crate::allocator::Allocator;
use crate::commit_gate::CommitGate;
use crate::demands::Demands;
use crate::event_log::EventLog;
use crate::frameworks::Frameworks;
use crate::offers::Offers;
use crate::revocation::Revoker;
use crate::roles::DynamicReservations;
use crate::table::{AgentKey, FrameworkKey};
use crate::tasks::Tasks;
use crate::timers::{Timer, Timers};
use crate::wall_clock::WallClock;
use crate::{Effects, Input, Message, SessionId, Settings};

/// Everything that the leading master knows. Made by [`Core::recover`].
pub struct Core {
    pub(crate) settings: Settings,
    pub(crate) cluster: ClusterId,
    pub(crate) epoch: Epoch,
    pub(crate) restore: Option<Restore>,
    /// The time of the input in hand.
    pub(crate) now: Time,
    pub(crate) sessions: HashMap<SessionId, Peer>,
    pub(crate) principals: Principals,
    pub(crate) agents: Agents,
    pub(crate) frameworks: Frameworks,
    pub(crate) tasks: Tasks,
    pub(crate) offers: Offers,
    pub(crate) demands: Demands,
    pub(crate) accounts: Accounts,
    pub(crate) dynamic: DynamicReservations,
    pub(crate) totals: Totals,
    pub(crate) allocator: Allocator,
    pub(crate) revoker: Revoker,
    pub(crate) event_log: EventLog,
    pub(crate) timers: Timers,
    pub(crate) wall_clock: WallClock,
    pub(crate) gate: CommitGate,
}

/// Who is at the other end of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Agent(AgentKey),
    Framework(FrameworkKey),
    /// A framework that is torn down or an agent that is gone, which waits to be told so.
    Leaving,
}

impl Core {
    pub(crate) fn empty(settings: Settings, cluster: ClusterId, epoch: Epoch, now: Time) -> Self {
        Self {
            settings,
            cluster,
            epoch,
            restore: None,
            now,
            sessions: HashMap::default(),
            principals: Principals::default(),
            agents: Agents::default(),
            frameworks: Frameworks::default(),
            tasks: Tasks::default(),
            offers: Offers::default(),
            demands: Demands::default(),
            accounts: Accounts::default(),
            dynamic: DynamicReservations::new(),
            totals: Totals::default(),
            allocator: Allocator::default(),
            revoker: Revoker::default(),
            event_log: EventLog::default(),
            timers: Timers::default(),
            wall_clock: WallClock::default(),
            gate: CommitGate::default(),
        }
    }

    /// Takes one input, and adds what follows from it to `effects`.
    pub fn handle(&mut self, now: Time, input: Input, effects: &mut Effects) {
        let elapsed = now.since(self.now);
        self.now = now.max(self.now);
        let before = effects.messages.len();
        self.gate.begin_input(effects);
        match input {
            Input::Scheduler(session, call) => self.on_call(session, call),
            Input::Extension(session, call) => self.on_extension_call(session, call),
            Input::Authenticated(session, grant) => {
                drop(self.principals.grants.insert(session, grant))
            }
            Input::Agent(session, report) => self.on_report(session, report),
            Input::Closed(session) => self.on_closed(session),
            Input::Operator(request, command) => match self.on_command(command) {
                Ok(done) => self.gate.send_when_durable(Message::Reply(request, Ok(done))),
                Err(refusal) => self.gate.send(Message::Reply(request, Err(refusal))),
            },
            Input::Committed(changes) => {
                self.gate.commit(changes);
                self.confirm_durable_subscriptions();
            }
            Input::Paused(span) => self.on_pause(span, span.min(elapsed)),
            Input::WallClock(wall) => self.on_wall_clock(wall),
            Input::Behind(session) => {
                if let Some(&Peer::Framework(framework)) = self.sessions.get(&session) {
                    self.extend_holds(framework);
                }
            }
            Input::Tick => self.tick(),
        }
        self.gate.end_input(effects);
        for message in &effects.messages[before..] {
            if let Message::Close(session, _) = message {
                self.sessions.remove(session);
            }
        }
    }

    /// When the next [`Input::Tick`] is due, if no other input comes first.
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    /// As [`Settings::heartbeat_interval`].
    pub fn heartbeat_interval(&self) -> std::time::Duration {
        self.settings.heartbeat_interval()
    }

    fn tick(&mut self) {
        loop {
            self.resume_revocations();
            // Room that has appeared must be handed out before anything is revoked for want of it.
            let mut afterwards = Vec::new();
            while let Some(timer) = self.timers.pop_due(self.now) {
                match timer {
                    Timer::VictimSearch | Timer::Revocation(_) => afterwards.push(timer),
                    _ => self.on_timer(timer),
                }
            }
            self.allocate();
            if afterwards.is_empty() {
                return self.send_new_offers();
            }
            afterwards.into_iter().rev().for_each(|timer| self.on_timer(timer));
        }
    }

    fn on_call(&mut self, session: SessionId, call: Call) {
        let handled = match (self.sessions.get(&session).copied(), call) {
            (None, Call::Subscribe(subscribe)) => self.subscribe(session, subscribe),
            (Some(Peer::Framework(framework)), call) => self.on_subscribed_call(framework, call),
            (Some(Peer::Leaving), _) => Ok(()),
            _ => Err(Refusal::new(RefusalKind::Invalid, "the first call must be Subscribe")),
        };
        if let Err(refusal) = handled {
            self.close(session, refusal);
        }
    }

    fn on_subscribed_call(&mut self, framework: FrameworkKey, call: Call) -> Result<(), Refusal> {
        match call {
            Call::Subscribe(_) => {
                return Err(Refusal::new(RefusalKind::Invalid, "a stream subscribes only once"));
            }
            Call::Declare(demand) => {
                let key = demand.key.clone();
                if let Err(invalid) = self.declare(framework, demand) {
                    self.tell(
                        framework,
                        Event::DemandRefused { key, message: invalid.to_string() },
                    );
                }
            }
            Call::Revive { roles, minimum } => self.revive(framework, roles, minimum)?,
            Call::Suppress { roles } => self.suppress(framework, roles)?,
            Call::Accept(accept) => self.accept(framework, accept),
            Call::Decline { offer, refuse } => self.decline(framework, offer, refuse),
            Call::Kill(task) => self.kill_for_framework(framework, task),
            Call::Acknowledge { task, sequence } => self.acknowledge(framework, &task, sequence),
            Call::Reconcile(tasks) => self.reconcile(framework, &tasks),
            Call::Message(message) => self.message_to_executor(framework, message),
            Call::Note { key, value } => self.set_notes(framework, [(key, value)].into())?,
            Call::Swap { number, swaps } => self.swap_notes(framework, number, swaps)?,
            Call::Substitute { revocation, tasks } => self.substitute(framework, revocation, tasks),
            Call::Teardown => self.tear_down_on_request(framework),
        }
        Ok(())
    }

    fn on_report(&mut self, session: SessionId, report: Report) {
        let peer = self.sessions.get(&session).copied();
        if let Some(Peer::Agent(agent)) = peer {
            self.end_missing_tasks(agent);
        }
        let handled = match (peer, report) {
            (None, Report::Register(register)) => self.register(session, *register),
            (Some(Peer::Agent(agent)), Report::Update(status)) => self.record_update(agent, status),
            (Some(Peer::Agent(agent)), Report::Condition(condition)) => {
                self.set_condition(agent, condition);
                Ok(())
            }
            (Some(Peer::Agent(agent)), Report::Message(message)) => {
                self.message_from_executor(agent, message);
                Ok(())
            }
            (Some(Peer::Agent(agent)), Report::Heartbeat) => {
                self.answer_heartbeat(agent, session);
                Ok(())
            }
            (Some(Peer::Leaving), _) => Ok(()),
            _ => Err(Refusal::new(RefusalKind::Invalid, "an agent registers first, and only once")),
        };
        if let Err(refusal) = handled {
            self.close(session, refusal);
        }
    }

    fn on_timer(&mut self, timer: Timer) {
        match timer {
            Timer::Silence(agent) => self.check_silence(agent),
            Timer::Reconciliation => self.review_reconciliation(),
            Timer::Adoption => self.review_adoption(),
            Timer::Failover(_) if self.is_reconciling() => {
                self.timers.set(timer, self.now + self.settings.agent_timeout)
            }
            Timer::Losses => self.declare_losses(),
            Timer::Failover(_) if self.now < self.frameworks.grace_until => {
                self.timers.set(timer, self.frameworks.grace_until)
            }
            Timer::Failover(framework) => self.end_failover_timeout(framework),
            Timer::Offer(offer) => self.on_offer_timer(offer),
            Timer::Overdue(demand) => self.review_overdue(demand),
            Timer::Stall(agent) => self.review_stall(agent),
            Timer::Penalty(agent, framework) => self.end_penalty(agent, framework),
            Timer::Filters(agent, member) => self.expire_filters(agent, member),
            Timer::RevokeAfter(demand) => self.review_claimant(demand),
            Timer::VictimSearch => self.search_for_victims(),
            Timer::Revocation(agent) if self.revoker.by_agent.contains_key(&agent) => {
                self.on_revocation_timer(agent)
            }
            Timer::Revocation(_) => {}
            Timer::Drain(agent) => self.on_drain_timer(agent),
            Timer::Avoidance(demand) => self.review_avoidance(demand),
            Timer::Contest => self.end_contests(),
            Timer::Floor(tenant) => self.restore_floor(tenant),
            Timer::Resend => self.resend_updates(),
        }
    }

    fn on_closed(&mut self, session: SessionId) {
        self.principals.grants.remove(&session);
        match self.sessions.remove(&session) {
            Some(Peer::Agent(agent)) => self.disconnect_agent(agent),
            Some(Peer::Framework(framework)) => self.disconnect_framework(framework),
            Some(Peer::Leaving) | None => {}
        }
    }

    /// Hangs up once the peer can rely on the reason.
    pub(crate) fn close_when_durable(&mut self, session: SessionId, refusal: Refusal) {
        self.on_closed(session);
        self.sessions.insert(session, Peer::Leaving);
        self.gate.send_when_durable(Message::Close(session, Some(refusal)));
    }

    /// Hangs up on a peer.
    pub(crate) fn close(&mut self, session: SessionId, refusal: Refusal) {
        // These are final, and rest on a removal that a crash could still undo.
        if matches!(refusal.kind, RefusalKind::NotFound | RefusalKind::Gone) {
            return self.close_when_durable(session, refusal);
        }
        self.on_closed(session);
        self.gate.send(Message::Close(session, Some(refusal)));
    }
}
