//! The connections of agents and frameworks, and the effects that the current input has on them.

use allot_model::agent::Order;
use allot_model::scheduler::Event;
use allot_model::{Refusal, RefusalKind, Time};

use super::State;
use crate::io::{Effects, Message, Placement, SessionId};
use crate::table::{AgentKey, FrameworkKey};

/// Who is at the other end of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Agent(AgentKey),
    Framework(FrameworkKey),
    /// A torn-down framework or a gone agent, which is waiting to be told so.
    Leaving,
}

impl State {
    /// Advances the clock, and collects effects in `effects` until [`Self::end_input`].
    pub fn begin_input(&mut self, now: Time, effects: &mut Effects) {
        self.now = now.max(self.now);
        self.gate.begin_input(effects);
    }

    /// Hands the effects back. The messages before `first_new` are from earlier inputs.
    pub fn end_input(&mut self, effects: &mut Effects, first_new: usize) {
        self.gate.end_input(effects);
        for message in &effects.messages[first_new..] {
            if let Message::Close(session, _) = message {
                self.sessions.remove(session);
            }
        }
    }

    pub fn commit(&mut self, changes: u64) {
        self.gate.commit(changes);
    }

    pub fn peer(&self, session: SessionId) -> Option<Peer> {
        self.sessions.get(&session).copied()
    }

    pub fn framework_on(&self, session: SessionId) -> Option<FrameworkKey> {
        let Peer::Framework(framework) = self.peer(session)? else { return None };
        Some(framework)
    }

    pub fn session_closed(&mut self, session: SessionId) {
        self.principals.grants.remove(&session);
        match self.sessions.remove(&session) {
            Some(Peer::Agent(agent)) => self.disconnect_agent(agent),
            Some(Peer::Framework(framework)) => self.disconnect_framework(framework),
            Some(Peer::Leaving) | None => {}
        }
    }

    /// Closes the session once the reason for that is durable.
    pub(super) fn close_when_durable(&mut self, session: SessionId, refusal: Refusal) {
        self.session_closed(session);
        self.sessions.insert(session, Peer::Leaving);
        self.gate.send_when_durable(Message::Close(session, Some(refusal)));
    }

    /// Closes the session with an error.
    pub fn close_session(&mut self, session: SessionId, refusal: Refusal) {
        // The peer will not retry after these, so the removal behind them must be durable first.
        if matches!(refusal.kind, RefusalKind::NotFound | RefusalKind::Gone) {
            return self.close_when_durable(session, refusal);
        }
        self.session_closed(session);
        self.gate.send(Message::Close(session, Some(refusal)));
    }

    pub fn send(&mut self, message: Message) {
        self.gate.send(message);
    }

    pub fn send_when_durable(&mut self, message: Message) {
        self.gate.send_when_durable(message);
    }

    pub fn send_unless_backed_up(&mut self, changes: u64, message: Message) {
        self.gate.send_unless_backed_up(changes, message);
    }

    pub fn trace(&mut self, placement: Placement) {
        self.gate.trace(placement);
    }

    /// Sends an event once everything that has been written so far is durable.
    pub fn tell_when_durable(&mut self, framework: FrameworkKey, event: Event) {
        self.tell_after(self.gate.written(), framework, event);
    }

    /// Sends an event that depends on no change.
    pub fn tell(&mut self, framework: FrameworkKey, event: Event) {
        self.tell_after(0, framework, event);
    }

    /// Sends an event once the first `changes` changes are durable, and never before `Subscribed`.
    pub fn tell_after(&mut self, changes: u64, framework: FrameworkKey, event: Event) {
        let row = &self.frameworks.rows[framework];
        if let Some(session) = row.session {
            self.gate.send_after(changes.max(row.durable_at), Message::Scheduler(session, event));
        }
    }

    /// If the agent is not connected, the order is dropped. Its next registration makes up for
    /// that.
    pub fn order_when_durable(&mut self, agent: AgentKey, order: Order) {
        if let Some(session) = self.agents.rows[agent].session {
            self.gate.send_when_durable(Message::Agent(session, order));
        }
    }
}
