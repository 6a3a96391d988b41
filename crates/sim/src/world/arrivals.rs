//! A framework's workload as a stream: what arrives next, and when.
//!
//! Each framework draws from its own seed, and each task's duration from its own number, so a
//! change of policy or of another framework leaves the workload as it was.

use std::time::Duration;

use allot_model::{Resources, Time};

use crate::scenario::{Distribution, Framework, Workload};

/// Identical tasks that arrive together.
pub struct Arrival<'a> {
    pub name: &'a str,
    pub shape: &'a Resources,
    pub priority: i32,
    pub count: u64,
    pub durations: Durations,
}

#[derive(Clone, Copy)]
pub enum Durations {
    Known(Duration),
    Drawn { from: Distribution, seed: u64 },
}

impl Durations {
    pub fn take_next(&mut self) -> Duration {
        match self {
            Self::Known(duration) => *duration,
            Self::Drawn { from, seed } => {
                let mut random = fastrand::Rng::with_seed(*seed);
                *seed = random.u64(..);
                from.draw(&mut random)
            }
        }
    }
}

pub struct Arrivals<'a> {
    framework: &'a Framework,
    random: fastrand::Rng,
    /// Progress through the workload: recorded submissions, or generated tasks. For a generated
    /// workload without a rate, it counts shapes.
    taken: u64,
    pub next_at: Option<Time>,
}

impl<'a> Arrivals<'a> {
    pub fn new(framework: &'a Framework, seed: u64) -> Self {
        let mix = |seed, byte| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..);
        let random = fastrand::Rng::with_seed(framework.name.as_str().bytes().fold(seed, mix));
        let mut arrivals = Self { framework, random, taken: 0, next_at: None };
        arrivals.plan_next(Time::default() + framework.start);
        arrivals
    }

    fn plan_next(&mut self, last: Time) {
        self.next_at = match &self.framework.workload {
            Workload::Recorded(all) => {
                all.get(self.taken as usize).map(|it| Time::default() + it.at)
            }
            Workload::Generated(it) if self.taken >= it.tasks => None,
            Workload::Generated(it) => match it.rate {
                Some(rate) => Some(
                    last + Distribution::Exponential { mean: 1.0 / rate }.draw(&mut self.random),
                ),
                None => (self.taken < it.shapes.len() as u64).then_some(last),
            },
        };
    }

    pub fn take_due(&mut self, now: Time) -> Option<Arrival<'a>> {
        let at = self.next_at.filter(|&at| at <= now)?;
        let arrival = match &self.framework.workload {
            Workload::Recorded(all) => {
                let it = &all[self.taken as usize];
                let (name, shape, durations) = (&it.name, &it.shape, Durations::Known(it.duration));
                Arrival { name, shape, priority: it.priority, count: it.count, durations }
            }
            Workload::Generated(it) => {
                let shapes = it.shapes.len() as u64;
                let (shape, count) = match it.rate {
                    Some(_) => (self.random.u64(..shapes), 1),
                    None => (self.taken, (it.tasks - self.taken).div_ceil(shapes)),
                };
                Arrival {
                    name: self.framework.name.as_str(),
                    shape: &it.shapes[shape as usize],
                    priority: it.priority,
                    count,
                    durations: Durations::Drawn {
                        from: it.task_duration,
                        seed: self.random.u64(..),
                    },
                }
            }
        };
        self.taken += 1;
        self.plan_next(at);
        Some(arrival)
    }
}
