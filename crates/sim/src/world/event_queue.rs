//! Future events, ordered by time. At equal times, task exits come first, and the other events
//! follow in the order in which they were scheduled.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use allot_model::{Epoch, OfferId, Time};

/// Agents, frameworks and failures are identified by their index in the scenario.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SimEvent {
    Join(usize),
    Start(usize),
    Arrival(usize),
    Answer(usize, OfferId),
    /// A hoarding framework tries to use the offers that it holds.
    UseHoard(usize),
    Exit {
        agent: usize,
        task: u64,
    },
    Commit(Epoch, u64),
    Failure(usize),
    Recovery(usize),
}

impl SimEvent {
    /// Events from the scenario could still unblock a stalled cluster.
    fn is_from_scenario(self) -> bool {
        use SimEvent::{Arrival, Failure, Join, Recovery, Start};
        matches!(self, Join(_) | Start(_) | Arrival(_) | Failure(_) | Recovery(_))
    }
}

#[derive(Default)]
pub struct EventQueue {
    queue: BinaryHeap<Reverse<(Time, u64, SimEvent)>>,
    /// Exits are numerous and mostly far in the future. A separate heap keeps `queue` small.
    exits: BinaryHeap<Reverse<(Time, u64, usize)>>,
    set: u64,
    scenario_events: u64,
}

impl EventQueue {
    pub fn set(&mut self, at: Time, event: SimEvent) {
        if let SimEvent::Exit { agent, task } = event {
            return self.exits.push(Reverse((at, task, agent)));
        }
        self.set += 1;
        self.scenario_events += u64::from(event.is_from_scenario());
        self.queue.push(Reverse((at, self.set, event)));
    }

    pub fn next(&self) -> Option<Time> {
        self.queue
            .peek()
            .map(|it| it.0.0)
            .into_iter()
            .chain(self.exits.peek().map(|it| it.0.0))
            .min()
    }

    pub fn pop_due(&mut self, now: Time) -> Option<SimEvent> {
        if self.exits.peek().is_some_and(|it| it.0.0 <= now) {
            return self
                .exits
                .pop()
                .map(|Reverse((_, task, agent))| SimEvent::Exit { agent, task });
        }
        self.queue.peek().filter(|it| it.0.0 <= now)?;
        let Reverse((_, _, event)) = self.queue.pop()?;
        self.scenario_events -= u64::from(event.is_from_scenario());
        Some(event)
    }

    pub fn has_scenario_events(&self) -> bool {
        self.scenario_events != 0
    }
}
