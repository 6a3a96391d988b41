//! The figures that metrics and the simulator both report, each defined here once.
//!
//! [`Figures`] is the state at one moment. An [`Observation`] is something that happened.

use std::time::Duration;

use allot_model::{FrameworkName, Outcome, Quantities, Reason, ResourceName, RoleName};

use crate::views::Capacity;

/// The cluster at one moment.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub capacity: Capacity,
    /// What all declared demand asks for.
    pub wanted: Quantities,
    /// In order of name. Each includes its sub-roles.
    pub roles: Vec<(RoleName, ShareFigures)>,
    /// One for each framework and role in which it holds or demands something.
    pub frameworks: Vec<(FrameworkName, RoleName, ShareFigures)>,
}

/// How a role, or a framework within one, is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ShareFigures {
    /// The dominant share of its tasks, with their overhead and without its offers.
    pub share: f64,
    /// Its weighted part of the cluster, among those that hold or demand something.
    pub fair_share: f64,
    /// Declared and not yet launched.
    pub waiting_tasks: u64,
    /// The waiting tasks that a role's limit blocks.
    pub limited_tasks: u64,
    /// How many of its frameworks take open offers. Those do not say how much more they need.
    pub open_takers: u64,
    /// How long ago the oldest waiting task was declared.
    pub oldest_wait: Duration,
}

impl ShareFigures {
    /// How far it is below its fair share. This is zero if it has no waiting tasks.
    pub fn fair_share_gap(&self) -> f64 {
        if self.waiting_tasks == 0 { 0.0 } else { (self.fair_share - self.share).max(0.0) }
    }
}

impl Capacity {
    /// What tasks hold or can be given. Shares are fractions of this.
    pub fn in_service(&self) -> Quantities {
        self.total.beyond(&self.closed)
    }

    /// The fraction of a resource in service that tasks have, without their overhead.
    pub fn utilisation(&self, resource: &ResourceName) -> f64 {
        self.used.get(resource) as f64 / self.in_service().get(resource).max(1) as f64
    }

    /// What is in service and no task has, up to the amount that waiting tasks ask for.
    pub fn idle_while_wanted(&self, wanted: &Quantities) -> Quantities {
        self.in_service().beyond(&self.used).beyond(&self.overhead).least(wanted)
    }
}

/// Something for counters and histograms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// A launch was accepted, this long after the task was added to its declared demand. Tasks of
    /// one demand count as launched in the order in which they were declared.
    Launched { role: RoleName, waited: Option<Duration> },
    /// The agent reported a task as running, this long after its launch was accepted.
    Started { took: Duration },
    /// `lost` is the running time that a revocation threw away. The lost work is `lost * amounts`.
    Ended { outcome: Outcome, reason: Option<Reason>, lost: Duration, amounts: Quantities },
    /// An offer that a framework was sent has ended, this long after it was made.
    OfferEnded { framework: FrameworkName, held: Duration, end: OfferEnd },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum OfferEnd {
    Accepted,
    Declined,
    Rescinded,
}
