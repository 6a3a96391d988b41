//! Collects effects, and holds back the messages that depend on a change until it is durable.

use std::collections::VecDeque;

use allot_model::records::{Change, Record, RecordKey};

use crate::figures::Observation;
use crate::{Effects, Message, Placement};

/// With this many messages held, those that may be dropped are.
const OPTIONAL_BACKLOG: usize = 10_000;

#[derive(Default)]
pub(crate) struct Outbox {
    ready: Effects,
    /// Changes since the core's start, and how many of them are durable.
    written: u64,
    committed: u64,
    /// From the input in hand, which may yet write more.
    holding: Vec<Message>,
    /// Each waits for a count of durable changes. The counts never fall, so the order is kept.
    held: VecDeque<(u64, Message)>,
}

impl Outbox {
    pub fn put(&mut self, record: Record) {
        self.written += 1;
        self.ready.changes.push(Change::Put(record));
    }

    pub fn delete(&mut self, key: RecordKey) {
        self.written += 1;
        self.ready.changes.push(Change::Delete(key));
    }

    pub fn trace(&mut self, placement: Placement) {
        self.ready.placements.push(placement);
    }

    pub fn observe(&mut self, observation: Observation) {
        self.ready.observations.push(observation);
    }

    pub fn send(&mut self, message: Message) {
        self.ready.messages.push(message);
    }

    /// Sends once everything written by the end of this input is durable.
    pub fn send_when_durable(&mut self, message: Message) {
        self.holding.push(message);
    }

    /// Sends at once if the first `changes` changes are durable.
    pub fn send_after(&mut self, changes: u64, message: Message) {
        if self.is_durable(changes) { self.send(message) } else { self.send_when_durable(message) }
    }

    /// Like `send_after`, for a message that may be dropped and must not pile up.
    pub fn send_unless_backed_up(&mut self, changes: u64, message: Message) {
        if self.is_durable(changes) || self.held.len() < OPTIONAL_BACKLOG {
            self.send_after(changes, message);
        }
    }

    pub fn is_durable(&self, changes: u64) -> bool {
        changes <= self.committed
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn uncommitted(&self) -> u64 {
        self.written - self.committed
    }

    pub fn commit(&mut self, changes: u64) {
        self.committed = changes.clamp(self.committed, self.written);
    }

    /// Ends an input.
    pub fn drain_into(&mut self, effects: &mut Effects) {
        self.held.extend(self.holding.drain(..).map(|message| (self.written, message)));
        effects.changes.append(&mut self.ready.changes);
        effects.placements.append(&mut self.ready.placements);
        effects.observations.append(&mut self.ready.observations);
        effects.messages.append(&mut self.ready.messages);
        let released = self.held.partition_point(|&(changes, _)| changes <= self.committed);
        effects.messages.extend(self.held.drain(..released).map(|(_, message)| message));
    }
}
