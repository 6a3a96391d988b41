//! Turns what was measured into the report of a run.

use allot_model::{ResourceName, Time};

use super::World;
use super::frameworks::SimFramework;
use super::meter::Integrals;
use crate::report::{ByResource, Ending, MeanCapacity, Run, Tasks, Tenant, Unplaced, Waits};

impl World<'_> {
    pub(super) fn summary(mut self, ending: Ending) -> Run {
        self.measure_shares();
        let stuck = match ending {
            Ending::Stalled => self.frameworks.iter().flat_map(|it| self.stuck(it)).collect(),
            _ => Vec::new(),
        };
        let (mut tenants, mut all_waits, mut tasks) = (Vec::new(), Vec::new(), Tasks::default());
        let mut gap = 0.0;
        for (it, shares) in self.frameworks.iter_mut().zip(&self.meter.shares) {
            let own = Tasks {
                tasks_running: it.running,
                waiting_tasks: it.backlog.waiting,
                tasks_launched: it.waits.len() as u64,
                ..it.counts
            };
            tasks += own;
            let mut waits = std::mem::take(&mut it.waits);
            for batch in it.backlog.classes.iter().flat_map(|class| &class.queue) {
                let so_far = match ending {
                    Ending::Stalled => Waits::NEVER,
                    _ => self.now.since(batch.since).as_micros() as u64,
                };
                waits.extend(std::iter::repeat_n(so_far, batch.count as usize));
            }
            let mean = |sum: f64| (shares.active != 0.0).then(|| sum / shares.active);
            gap += shares.gap;
            tenants.push(Tenant {
                name: it.spec.name.to_string(),
                role: it.spec.role.to_string(),
                tasks: own,
                wait_seconds: Waits::of(&mut waits),
                share: mean(shares.share),
                fair_share: mean(shares.fair_share),
                fair_share_gap: mean(shares.gap),
            });
            all_waits.append(&mut waits);
        }
        let (meter, seconds) = (self.meter, self.now.since(Time::default()).as_secs_f64());
        let ratio = |part: f64, whole: f64| if whole == 0.0 { 0.0 } else { part / whole };
        let each = |figure: &dyn Fn(&ResourceName, &Integrals) -> f64| {
            ByResource(
                meter
                    .resources
                    .iter()
                    .map(|(name, it)| (name.to_string(), figure(name, it)))
                    .collect(),
            )
        };
        let mean = |part: fn(&Integrals) -> f64| {
            each(&|name, it| match name {
                ResourceName::Mem | ResourceName::Disk => ratio(part(it), seconds).round(),
                _ => ratio(part(it), seconds) / 1000.0,
            })
        };
        Run {
            name: self.scenario.name.clone(),
            description: self.scenario.description.clone(),
            seed: self.scenario.seed,
            ending,
            simulated_seconds: seconds,
            agents: self.agents.len() as u64,
            tasks,
            wait_seconds: Waits::of(&mut all_waits),
            fair_share_gap: ratio(gap, seconds).min(1.0),
            utilisation: each(&|_, it| ratio(it.used, it.total)),
            idle_while_wanted: mean(|it| it.idle_while_wanted),
            capacity: MeanCapacity {
                total: mean(|it| it.total),
                used: mean(|it| it.used),
                overhead: mean(|it| it.overhead),
                offered: mean(|it| it.offered),
                earmarked: mean(|it| it.earmarked),
                free: mean(|it| it.free),
            },
            offers: meter.offers,
            offer_hold_seconds: ratio(meter.offer_seconds, meter.offers as f64),
            rescinds: meter.rescinds,
            revocations: meter.revocations,
            lost_work_cpu_seconds: meter.lost_work,
            tenants,
            never_fit: Unplaced::joined(meter.never_fit),
            stuck: Unplaced::joined(stuck),
            notes: self.scenario.notes.clone(),
            samples: meter.samples,
        }
    }

    /// Each waiting batch, with the master's own explanation.
    fn stuck(&self, it: &SimFramework) -> Vec<Unplaced> {
        if it.backlog.waiting == 0 {
            return Vec::new();
        }
        let explained = self.core.explain(self.now, it.spec.name.as_str());
        let explained = explained.map(|it| it.demands).unwrap_or_default();
        let mut stuck = Vec::new();
        for class in &it.backlog.classes {
            let own = explained.iter().find(|it| it.demand.key == class.key);
            let why = own
                .or(explained.first())
                .map_or("it gets no offer that it can use", |it| &it.summary);
            let batches = class.queue.iter();
            stuck.extend(batches.map(|batch| {
                Unplaced::new(&it.spec.name, batch.name, class.shape, batch.count, why)
            }));
        }
        stuck
    }
}
