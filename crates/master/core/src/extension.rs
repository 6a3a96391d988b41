//! The calls and views that an extension of the master, such as the Mesos gateway, needs beyond the
//! native API.

use std::fmt;
use std::time::Duration;

use allot_model::scheduler::{Accept, Offer, TaskRef};
use allot_model::{OfferId, Resources, RoleName};

use crate::views::{AgentView, ReservationView};

#[derive(Clone, Debug)]
pub enum ExtensionCall {
    Answer(Answer),
    /// Kills a task, with a grace period that replaces the task's own.
    Kill(TaskRef, Duration),
    /// Gives an offer back through no fault of the framework's: no filter, and no penalty.
    Return(OfferId),
    /// The framework has launched on an offer that was rescinded, and may need a longer hold.
    Late(OfferId),
}

/// Launches any tasks on an offer, and declines the rest of it.
#[derive(Clone, Debug)]
pub struct Answer {
    pub accept: Accept,
    /// The offer as the framework saw it. What has been added since is not declined.
    pub seen: Resources,
    /// How long to filter the rest. With zero, what a launch leaves over is not filtered.
    pub refuse: Duration,
}

/// Adds to a role's dynamic reservation on an agent, or takes from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservationChange {
    pub role: RoleName,
    pub resources: Resources,
    pub adds: bool,
}

impl fmt::Display for ReservationChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.adds { "reserved" } else { "unreserved" };
        write!(f, "{verb} {} for {}", self.resources, self.role)
    }
}

/// An offer, with its agent and its reserved parts.
#[derive(Clone, Debug)]
pub struct OfferDetails {
    pub offer: Offer,
    pub agent: AgentView,
    /// The parts of the offer that lie in reservations. The rest of it is unreserved.
    pub reserved: Vec<ReservationView>,
}
