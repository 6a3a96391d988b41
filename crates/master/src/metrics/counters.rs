//! The counters and histograms.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::time::{Duration, Instant};

use allot_core::figures::{Figures, Observation, OfferEnd};
use allot_model::{FrameworkName, Outcome, Reason, ResourceName, RoleName};
use prometheus_client::metrics::histogram::Histogram;

use super::Counts;
use super::cardinality::{self, Series};
use super::writer::{MetricWriter, in_base_unit};

const WAIT_BUCKETS: [f64; 14] =
    [0.005, 0.025, 0.1, 0.5, 1., 2.5, 10., 30., 60., 300., 900., 3600., 14400., 86400.];
const HOLD_BUCKETS: [f64; 10] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1., 5., 30., 120.];
const WORK_BUCKETS: [f64; 12] =
    [0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1., 2.5, 10.];

/// How long an idle role's series are kept, so that they do not reset between two of its jobs.
pub(super) const ROLE_LINGER: Duration = Duration::from_secs(3600);

/// These series start at zero, because `rate()` misses the first increment of a new series.
const OUTCOMES: [Outcome; 6] = {
    use Outcome::{Dropped, Failed, Finished, Killed, Lost, Revoked};
    [Finished, Failed, Killed, Lost, Dropped, Revoked]
};
const REVOKED_FOR: [Reason; 4] =
    [Reason::Guarantee, Reason::FairShare, Reason::Priority, Reason::Drained];
const OFFER_ENDS: [(OfferEnd, &str); 3] = [
    (OfferEnd::Accepted, "accepted"),
    (OfferEnd::Declined, "declined"),
    (OfferEnd::Rescinded, "rescinded"),
];

/// A copy shares its histograms with the original.
#[derive(Clone, Debug)]
pub(super) struct Counters {
    began: Instant,
    pub(super) passes: u64,
    pub(super) allocations: Histogram,
    pub(super) commits: Histogram,
    starts: Histogram,
    waits: Series<RoleName, Waits>,
    offers: Series<FrameworkName, Offers>,
    launched: u64,
    rescinds: u64,
    ended: HashMap<Outcome, u64>,
    revoked: HashMap<Reason, LostWork>,
}

#[derive(Clone, Debug)]
struct Waits(Histogram);

impl Default for Waits {
    fn default() -> Self {
        Self(Histogram::new(WAIT_BUCKETS))
    }
}

#[derive(Clone, Debug)]
struct Offers {
    holds: Histogram,
    ends: [u64; OFFER_ENDS.len()],
}

impl Default for Offers {
    fn default() -> Self {
        Self { holds: Histogram::new(HOLD_BUCKETS), ends: Default::default() }
    }
}

#[derive(Clone, Debug, Default)]
struct LostWork {
    tasks: u64,
    cpu_seconds: f64,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            began: Instant::now(),
            passes: 0,
            allocations: Histogram::new(WORK_BUCKETS),
            commits: Histogram::new(WORK_BUCKETS),
            starts: Histogram::new(WAIT_BUCKETS),
            waits: Series::new(cardinality::ROLES, ROLE_LINGER),
            offers: Series::new(cardinality::FRAMEWORKS, Duration::ZERO),
            launched: 0,
            rescinds: 0,
            ended: OUTCOMES.map(|outcome| (outcome, 0)).into(),
            revoked: REVOKED_FOR.map(|reason| (reason, LostWork::default())).into(),
        }
    }
}

/// The roles and frameworks that exist now.
#[derive(Default)]
pub(super) struct Present {
    roles: HashSet<RoleName>,
    frameworks: HashSet<FrameworkName>,
}

impl From<&Figures> for Present {
    fn from(figures: &Figures) -> Self {
        Self {
            roles: figures.roles.iter().map(|(role, _)| role.clone()).collect(),
            frameworks: figures.frameworks.iter().map(|(name, ..)| name.clone()).collect(),
        }
    }
}

impl Counters {
    pub(super) fn counts(&self) -> Counts {
        Counts { uptime: self.began.elapsed(), ended: self.ended.clone(), allocations: self.passes }
    }

    pub(super) fn observe(&mut self, observation: Observation) {
        match observation {
            Observation::Launched { role, waited } => {
                self.launched += 1;
                if let Some(waited) = waited {
                    self.waits.of(role).0.observe(waited.as_secs_f64());
                }
            }
            Observation::Started { took } => self.starts.observe(took.as_secs_f64()),
            Observation::Ended { outcome, reason, lost, amounts } => {
                *self.ended.entry(outcome).or_default() += 1;
                if let (Outcome::Revoked, Some(reason)) = (outcome, reason) {
                    let cpus = in_base_unit(&ResourceName::Cpus, amounts.cpu_millis());
                    let losses = self.revoked.entry(reason).or_default();
                    losses.tasks += 1;
                    losses.cpu_seconds += lost.as_secs_f64() * cpus;
                }
            }
            Observation::OfferEnded { framework, held, end } => {
                self.rescinds += u64::from(end == OfferEnd::Rescinded);
                let offers = self.offers.of(framework);
                offers.holds.observe(held.as_secs_f64());
                for (count, (kind, _)) in offers.ends.iter_mut().zip(OFFER_ENDS) {
                    *count += u64::from(kind == end);
                }
            }
        }
    }

    /// Returns a copy for one scrape, and then drops the series of owners that have gone.
    pub(super) fn copy_and_sweep(&mut self, now: Instant, present: Option<&Present>) -> Self {
        let copy = self.clone();
        if let Some(present) = present {
            self.waits.sweep(now, |role| present.roles.contains(role));
            self.offers.sweep(now, |name| present.frameworks.contains(name));
        }
        copy
    }

    pub(super) fn write(&self, page: &mut MetricWriter<'_>) -> fmt::Result {
        let launched = [([], self.launched as f64)];
        page.counters("allot_tasks_launched", "Launches that were accepted.", launched)?;
        let ended = by_word(&self.ended);
        page.counters(
            "allot_tasks_ended",
            "Tasks that have ended.",
            ended.iter().map(|(word, count)| ([("outcome", &**word)], **count as f64)),
        )?;
        page.histograms(
            "allot_wait_seconds",
            "Time from declaring a task to launching it.",
            self.waits.iter().map(|(role, waits)| ([("role", role)], &waits.0)),
        )?;
        page.histograms(
            "allot_start_seconds",
            "Time from a launch until the agent reports the task as running.",
            [([], &self.starts)],
        )?;
        page.histograms(
            "allot_offer_hold_seconds",
            "Time from making an offer until it is accepted, declined or rescinded.",
            self.offers.iter().map(|(name, offers)| ([("framework", name)], &offers.holds)),
        )?;
        let ends = self.offers.iter().flat_map(|(name, offers)| {
            let ends = OFFER_ENDS.into_iter().zip(offers.ends);
            ends.map(move |((_, end), count)| ([("framework", name), ("end", end)], count as f64))
        });
        page.counters("allot_offers_ended", "Offers that have ended.", ends)?;
        let rescinds = [([], self.rescinds as f64)];
        page.counters("allot_rescinds", "Offers that the master took back.", rescinds)?;
        let revoked = by_word(&self.revoked);
        page.counters(
            "allot_tasks_revoked",
            "Tasks that ended as revoked.",
            revoked.iter().map(|(word, lost)| ([("reason", &**word)], lost.tasks as f64)),
        )?;
        page.counters(
            "allot_lost_work_cpu_seconds",
            "The cpus of revoked tasks, times the time from their launch to their end.",
            revoked.iter().map(|(word, lost)| ([("reason", &**word)], lost.cpu_seconds)),
        )?;
        page.histograms(
            "allot_allocation_seconds",
            "Time for one pass of the allocator, including the timers that were due.",
            [([], &self.allocations)],
        )?;
        page.histograms(
            "allot_commit_seconds",
            "Time to write and sync one batch of changes.",
            [([], &self.commits)],
        )
    }
}

fn by_word<K: ToString, V>(map: &HashMap<K, V>) -> BTreeMap<String, &V> {
    map.iter().map(|(key, value)| (key.to_string(), value)).collect()
}
