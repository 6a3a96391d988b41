//! Measures a run as it goes. Capacity is summed exactly over time, and so are the shares of a
//! small scenario. Those of a large one are sampled.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use allot_core::figures::{Observation, OfferEnd, ShareFigures};
use allot_core::views::Capacity;
use allot_model::{FrameworkName, Outcome, Quantities, ResourceName, Resources, Time};

use super::World;
use crate::report::{Sample, Unplaced};
use crate::scenario::{Scenario, Workload};

/// When there are this many samples, every other one is dropped and the interval doubles.
const SAMPLES: usize = 512;

/// Measuring shares takes time in proportion to frameworks plus demands. Up to this many, shares
/// are measured after every step. With more, they are sampled.
const EXACT_UP_TO: usize = 32;

/// Amounts integrated over time, in seconds.
#[derive(Clone, Copy, Default)]
pub struct Integrals {
    pub total: f64,
    pub used: f64,
    pub overhead: f64,
    pub offered: f64,
    pub earmarked: f64,
    pub free: f64,
    pub idle_while_wanted: f64,
}

/// Shares integrated over time, in seconds.
#[derive(Clone, Copy, Default)]
pub struct Shares {
    pub share: f64,
    pub fair_share: f64,
    pub gap: f64,
    /// For how long it had tasks, waiting or running.
    pub active: f64,
}

#[derive(Default)]
pub struct Meter {
    /// Frameworks with tasks still to arrive.
    pub sources: usize,
    pub waiting: u64,
    /// As the frameworks see it.
    pub running: u64,
    /// Processes whose exit is scheduled.
    pub executing: u64,
    pub finished: u64,
    wanted: Vec<(ResourceName, u128)>,
    pub never_fit: Vec<Unplaced>,
    pub resources: Vec<(ResourceName, Integrals)>,
    indexes: HashMap<FrameworkName, usize>,
    pub shares: Vec<Shares>,
    /// The latest look: when, and the share figures of each framework that had tasks then.
    last_shares: (Time, Vec<(ShareFigures, bool)>),
    steps_until_measuring: usize,
    pub samples: Vec<Sample>,
    interval: Duration,
    next_sample: Time,
    pub offers: u64,
    pub offer_seconds: f64,
    pub rescinds: u64,
    pub revocations: u64,
    pub lost_work: f64,
}

impl Meter {
    pub fn new(scenario: &Scenario) -> Self {
        let names = scenario.agents.iter().flat_map(|group| group.resources.amounts().iter());
        let names = names.map(|(name, _)| name.clone()).filter(|it| *it != ResourceName::Ports);
        let names: BTreeSet<_> = names.collect();
        // A run with no duration lasts at least until a typical task, arriving last, has ended.
        let arrivals = scenario.frameworks.iter().map(|it| match &it.workload {
            Workload::Recorded(all) => {
                let mut durations: Vec<_> = all.iter().map(|it| it.duration).collect();
                durations.sort_unstable();
                let last = all.last().zip(durations.get(durations.len() / 2));
                last.map_or(0.0, |(last, &median)| (last.at + median).as_secs_f64())
            }
            Workload::Generated(it) => {
                it.rate.map_or(0.0, |rate| it.tasks as f64 / rate) + it.task_duration.typical()
            }
        });
        let horizon = scenario.duration.map(|it| it.as_secs_f64());
        let horizon = horizon.unwrap_or_else(|| arrivals.fold(1.0, f64::max).min(1e9));
        let interval = Duration::from_secs_f64((horizon / 499.0).max(0.001));
        let frameworks = scenario.frameworks.iter().enumerate();
        Self {
            sources: scenario.frameworks.len(),
            wanted: names.iter().map(|name| (name.clone(), 0)).collect(),
            resources: names.into_iter().map(|name| (name, Integrals::default())).collect(),
            indexes: frameworks.map(|(place, it)| (it.name.clone(), place)).collect(),
            shares: vec![Shares::default(); scenario.frameworks.len()],
            interval,
            next_sample: Time::default() + interval / 2,
            ..Self::default()
        }
    }

    pub fn count_waiting(&mut self, shape: &Resources, count: u64, joins: bool) {
        self.waiting = if joins { self.waiting + count } else { self.waiting - count };
        for (name, wanted) in &mut self.wanted {
            let all = u128::from(shape.amounts().get(name)) * u128::from(count);
            *wanted = if joins { *wanted + all } else { *wanted - all };
        }
    }

    pub fn observe(&mut self, observation: Observation) {
        match observation {
            Observation::OfferEnded { held, end, .. } => {
                self.offers += 1;
                self.offer_seconds += held.as_secs_f64();
                self.rescinds += u64::from(end == OfferEnd::Rescinded);
            }
            Observation::Ended { outcome: Outcome::Revoked, lost, amounts, .. } => {
                self.revocations += 1;
                self.lost_work += lost.as_secs_f64() * amounts.cpu_millis() as f64 / 1000.0;
            }
            _ => {}
        }
    }

    fn integrate(&mut self, capacity: &Capacity, seconds: f64) {
        let capped = |amount: u128| u64::try_from(amount).unwrap_or(u64::MAX);
        let wanted: Quantities =
            self.wanted.iter().map(|(name, it)| (name.clone(), capped(*it))).collect();
        let idle = capacity.idle_while_wanted(&wanted);
        let in_service = capacity.in_service();
        for (name, sums) in &mut self.resources {
            let part = |amounts: &Quantities| amounts.get(name) as f64 * seconds;
            sums.total += part(&in_service);
            sums.used += part(&capacity.used);
            sums.overhead += part(&capacity.overhead);
            sums.offered += part(&capacity.offered);
            sums.earmarked += part(&capacity.earmarked);
            sums.free += part(&capacity.free);
            sums.idle_while_wanted += part(&idle);
        }
    }
}

impl World<'_> {
    /// Advances the clock over a span in which no event falls.
    pub(super) fn advance(&mut self, to: Time) {
        let capacity = self.core.capacity();
        self.meter.integrate(&capacity, to.since(self.now).as_secs_f64());
        if self.now < to && (self.meter.steps_until_measuring == 0 || self.meter.next_sample < to) {
            self.measure_shares();
        }
        self.meter.steps_until_measuring = self.meter.steps_until_measuring.saturating_sub(1);
        while self.meter.next_sample < to {
            self.sample(&capacity);
        }
        self.now = self.now.max(to);
    }

    /// Integrates the previous measurement up to now, and takes a new one.
    pub(super) fn measure_shares(&mut self) {
        let mut all_figures = vec![(ShareFigures::default(), false); self.frameworks.len()];
        for (name, _, figures) in self.core.figures(self.now).frameworks {
            all_figures[self.meter.indexes[&name]].0 = figures;
        }
        let mut size = 0;
        for ((figures, is_active), it) in all_figures.iter_mut().zip(&self.frameworks) {
            // The master cannot see the queue of a framework that takes open offers.
            figures.waiting_tasks = it.backlog.waiting;
            *is_active = it.backlog.waiting + it.running != 0;
            size += 1 + it.backlog.active.len();
        }
        let meter = &mut self.meter;
        meter.steps_until_measuring = if size <= EXACT_UP_TO { 0 } else { 4 * size };
        let (then, before) = std::mem::replace(&mut meter.last_shares, (self.now, all_figures));
        let seconds = self.now.since(then).as_secs_f64();
        for (sums, (figures, _)) in meter.shares.iter_mut().zip(before).filter(|(_, it)| it.1) {
            sums.active += seconds;
            sums.share += figures.share * seconds;
            sums.fair_share += figures.fair_share * seconds;
            sums.gap += figures.fair_share_gap() * seconds;
        }
    }

    fn sample(&mut self, capacity: &Capacity) {
        let meter = &mut self.meter;
        let in_service = capacity.in_service();
        let fractions = |amounts: &Quantities| {
            let of = |name| amounts.get(name) as f64 / in_service.get(name).max(1) as f64;
            meter.resources.iter().map(|(name, _)| of(name) as f32).collect()
        };
        let sample = Sample {
            seconds: meter.next_sample.since(Time::default()).as_secs_f64(),
            waiting_tasks: meter.waiting,
            used: fractions(&capacity.used),
            offered: fractions(&capacity.offered),
            overhead: fractions(&capacity.overhead),
            shares: meter.last_shares.1.iter().map(|it| it.0.share as f32).collect(),
        };
        meter.samples.push(sample);
        meter.next_sample = meter.next_sample + meter.interval;
        if meter.samples.len() == SAMPLES {
            meter.samples = std::mem::take(&mut meter.samples).into_iter().step_by(2).collect();
            meter.interval = meter.interval.saturating_mul(2);
        }
    }
}
