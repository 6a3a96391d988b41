//! Connections as TCP gives them: each direction delivers a prefix of what was sent, in order,
//! after any delay, and each end learns of a break in its own time. Connections overtake each other.

use std::collections::BTreeMap;

use allot_core::{Input, SessionId};
use allot_model::agent::{Order, Report};
use allot_model::scheduler::{Call, Event};
use allot_model::{RefusalKind, Time};

use crate::env::{Coverage, Env, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Agent(usize),
    /// One instance of a framework.
    Framework(usize),
}

#[derive(Clone)]
pub enum Up {
    Report(Report),
    Call(Call),
    Hangup,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub enum Down {
    Order(Order),
    Event(Event),
    Hangup(Option<RefusalKind>),
}

#[derive(Default)]
struct Direction {
    last_arrival: Time,
    is_cut: bool,
}

pub struct Connection {
    pub peer: Peer,
    /// Whether the master's shell still serves it.
    pub is_served: bool,
    up: Direction,
    down: Direction,
}

#[derive(Default)]
pub struct Network {
    /// By session number.
    pub connections: Vec<Connection>,
    pub is_listening: bool,
    partitioned_until: BTreeMap<Peer, Time>,
}

impl Up {
    pub fn into_input(self, session: SessionId) -> Input {
        match self {
            Self::Report(report) => Input::Agent(session, report),
            Self::Call(call) => Input::Scheduler(session, call),
            Self::Hangup => Input::Closed(session),
        }
    }
}

impl Env {
    pub fn connection(&mut self, session: SessionId) -> &mut Connection {
        &mut self.network.connections[session.0 as usize]
    }

    pub fn dial(&mut self, peer: Peer) -> Option<SessionId> {
        if !self.network.is_listening || self.healed_at(peer).is_some() {
            return None;
        }
        let (up, down) = Default::default();
        self.network.connections.push(Connection { peer, is_served: true, up, down });
        Some(SessionId(self.network.connections.len() as u64 - 1))
    }

    pub fn send_up(&mut self, session: SessionId, message: Up) {
        let may_repeat = matches!(
            message,
            Up::Report(Report::Update(_))
                | Up::Call(Call::Accept(_) | Call::Kill(_) | Call::Acknowledge { .. })
        );
        let time = self.arrival(session, |it| &mut it.up);
        if may_repeat && self.repeats() {
            self.at(time, Step::ToMaster(session, message.clone()));
        }
        self.at(time, Step::ToMaster(session, message));
    }

    pub fn send_down(&mut self, session: SessionId, message: Down) {
        let may_repeat = matches!(
            message,
            Down::Order(Order::Launch(_) | Order::Kill(_) | Order::Acknowledge { .. })
                | Down::Event(Event::Update(_))
        );
        let time = self.arrival(session, |it| &mut it.down);
        if may_repeat && self.repeats() {
            self.at(time, Step::ToPeer(session, message.clone()));
        }
        self.at(time, Step::ToPeer(session, message));
    }

    pub fn reaches_master(&mut self, session: SessionId, message: &Up) -> bool {
        let is_lost = self.connection(session).up.is_cut && !matches!(message, Up::Hangup);
        self.survives(is_lost) && self.connection(session).is_served
    }

    pub fn reaches_peer(&mut self, session: SessionId, message: &Down) -> bool {
        let is_lost = self.connection(session).down.is_cut;
        self.survives(is_lost && !matches!(message, Down::Hangup(None)))
    }

    /// The peer closes the connection. What it has sent may still arrive.
    pub fn hang_up(&mut self, session: SessionId) {
        self.connection(session).up.is_cut |= self.fault_one_in(2);
        self.send_up(session, Up::Hangup);
    }

    /// What is under way is lost, in one direction or both. The master hears of it in the end,
    /// through its keepalive. The peer may be left to its own timeout.
    pub fn break_connection(&mut self, session: SessionId) {
        self.cover(Coverage::ConnectionBroken);
        self.connection(session).up.is_cut |= !self.one_in(3);
        self.connection(session).down.is_cut = true;
        let most = self.pick(&[20, 1000, 10_000]);
        self.after(0..most, Step::ToMaster(session, Up::Hangup));
        if !self.one_in(4) {
            self.after(0..200, Step::ToPeer(session, Down::Hangup(None)));
        }
    }

    /// What is sent meanwhile arrives afterwards, if the connection lasts.
    pub fn partition(&mut self, peer: Peer, until: Time) {
        self.cover(Coverage::Partition);
        self.network.partitioned_until.insert(peer, until);
    }

    pub fn served_sessions(&self) -> Vec<SessionId> {
        let all = self.network.connections.iter().zip(0..);
        all.filter(|(it, _)| it.is_served).map(|(_, number)| SessionId(number)).collect()
    }

    pub fn stop_listening(&mut self) {
        self.network.is_listening = false;
        for session in self.served_sessions() {
            self.connection(session).is_served = false;
            self.connection(session).down.is_cut |= self.one_in(2);
            if !self.one_in(8) {
                self.send_down(session, Down::Hangup(None));
            }
        }
    }

    fn healed_at(&self, peer: Peer) -> Option<Time> {
        self.network.partitioned_until.get(&peer).copied().filter(|&it| it > self.now)
    }

    fn arrival(&mut self, session: SessionId, way: fn(&mut Connection) -> &mut Direction) -> Time {
        let mut time = self.moment(1..20);
        if self.fault_one_in(40) {
            self.cover(Coverage::MessageLate);
            let most = self.pick(&[500, 2000, 12_000]);
            time = self.moment(100..most);
        }
        let peer = self.connection(session).peer;
        if let Some(healed) = self.healed_at(peer) {
            time = healed + self.moment(0..2000).since(self.now);
        }
        let direction = way(self.connection(session));
        direction.last_arrival = direction.last_arrival.max(time);
        direction.last_arrival
    }

    fn repeats(&mut self) -> bool {
        let repeats = self.fault_one_in(30);
        if repeats {
            self.cover(Coverage::MessageRepeated);
        }
        repeats
    }

    fn survives(&mut self, is_lost: bool) -> bool {
        if is_lost {
            self.cover(Coverage::MessageLost);
        }
        !is_lost
    }
}
