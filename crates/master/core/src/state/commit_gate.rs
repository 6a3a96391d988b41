//! The commit gate: collects the effects of each input, and holds back a message that depends on a
//! change until that change is durable.

use std::collections::VecDeque;

use allot_model::records::{Change, Record, RecordKey};

use crate::figures::Observation;
use crate::io::{Effects, Happening, Message, Placement};

/// With this many messages held, optional messages are dropped.
const OPTIONAL_BACKLOG: usize = 10_000;

/// After a burst, the queue shrinks to this capacity.
const KEPT_SLOTS: usize = 8192;

#[derive(Default)]
pub(crate) struct CommitGate {
    ready: Effects,
    /// Changes since the core's start, and how many of them are durable.
    written: u64,
    committed: u64,
    /// How many of the last entries of `held` are from the current input, which may write more.
    held_by_input: usize,
    /// Each waits for a count of durable changes. The counts never fall, so the order is kept.
    held: VecDeque<(u64, Message)>,
}

impl CommitGate {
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

    pub fn report(&mut self, happening: Happening) {
        self.written += u64::from(matches!(happening, Happening::Event { .. }));
        self.ready.happenings.push(happening);
    }

    pub fn send(&mut self, message: Message) {
        self.ready.messages.push(message);
    }

    /// Sends once everything written by the end of this input is durable.
    pub fn send_when_durable(&mut self, message: Message) {
        self.held.push_back((u64::MAX, message));
        self.held_by_input += 1;
    }

    /// Sends at once if the first `changes` changes are durable.
    pub fn send_after(&mut self, changes: u64, message: Message) {
        if self.is_durable(changes) { self.send(message) } else { self.send_when_durable(message) }
    }

    /// Like `send_after`, for a message that may be dropped and must not pile up.
    pub fn send_unless_backed_up(&mut self, changes: u64, message: Message) {
        if self.is_durable(changes) || self.held.len() - self.held_by_input < OPTIONAL_BACKLOG {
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

    /// Effects are large, so they are written directly into the caller's buffer.
    pub fn begin_input(&mut self, effects: &mut Effects) {
        // The first input also delivers what recovery has written.
        let Effects { changes, observations, happenings, .. } = &mut self.ready;
        if changes.len() + observations.len() + happenings.len() != 0 {
            effects.changes.append(changes);
            effects.observations.append(observations);
            effects.happenings.append(happenings);
        }
        std::mem::swap(&mut self.ready, effects);
    }

    /// Releases the messages whose changes are durable, and hands the buffer back.
    pub fn end_input(&mut self, effects: &mut Effects) {
        let held_by_input = std::mem::take(&mut self.held_by_input);
        self.held.iter_mut().rev().take(held_by_input).for_each(|held| held.0 = self.written);
        while self.held.front().is_some_and(|held| held.0 <= self.committed) {
            self.ready.messages.extend(self.held.pop_front().map(|held| held.1));
        }
        if self.held.is_empty() {
            self.held.shrink_to(KEPT_SLOTS);
        }
        std::mem::swap(&mut self.ready, effects);
    }
}
