//! What is going to happen, in order of time. At one moment exits come first, then the rest as it was set.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use allot_model::{Epoch, OfferId, Time};

/// Agents, frameworks and failures go by their places in the world's lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Happening {
    Join(usize),
    Start(usize),
    Arrival(usize),
    Answer(usize, OfferId),
    /// A hoarder looks through the offers that it holds.
    Rummage(usize),
    Exit {
        agent: usize,
        task: u64,
    },
    Commit(Epoch, u64),
    Failure(usize),
    Recovery(usize),
}

impl Happening {
    /// Whether it comes from the scenario, and could get a stuck cluster going.
    fn is_work(self) -> bool {
        use Happening::{Arrival, Failure, Join, Recovery, Start};
        matches!(self, Join(_) | Start(_) | Arrival(_) | Failure(_) | Recovery(_))
    }
}

#[derive(Default)]
pub struct Clock {
    queue: BinaryHeap<Reverse<(Time, u64, Happening)>>,
    /// These are many and far off, and would make the queue slow for all the rest.
    exits: BinaryHeap<Reverse<(Time, u64, usize)>>,
    set: u64,
    work_ahead: u64,
}

impl Clock {
    pub fn set(&mut self, at: Time, happening: Happening) {
        if let Happening::Exit { agent, task } = happening {
            return self.exits.push(Reverse((at, task, agent)));
        }
        self.set += 1;
        self.work_ahead += u64::from(happening.is_work());
        self.queue.push(Reverse((at, self.set, happening)));
    }

    pub fn next(&self) -> Option<Time> {
        self.queue
            .peek()
            .map(|it| it.0.0)
            .into_iter()
            .chain(self.exits.peek().map(|it| it.0.0))
            .min()
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Happening> {
        if self.exits.peek().is_some_and(|it| it.0.0 <= now) {
            return self
                .exits
                .pop()
                .map(|Reverse((_, task, agent))| Happening::Exit { agent, task });
        }
        self.queue.peek().filter(|it| it.0.0 <= now)?;
        let Reverse((_, _, happening)) = self.queue.pop()?;
        self.work_ahead -= u64::from(happening.is_work());
        Some(happening)
    }

    pub fn has_work_ahead(&self) -> bool {
        self.work_ahead != 0
    }
}
