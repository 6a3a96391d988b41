//! An offer in the program's hands.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    AgentId, Attributes, DemandKey, Hostname, OfferId, Quantities, Resources, RoleName, TaskId,
    Time, scheduler,
};

use crate::Task;
use crate::shared::Shared;

/// A lease on part of one agent. [`launch`](Self::launch) and [`decline`](Self::decline) consume
/// it, so it cannot be spent twice. Dropping it declines it.
///
/// An offer grows in place as resources come free, and its methods report it as it is now.
pub struct Offer {
    shared: Arc<Shared>,
    /// As it was when handed over, for when the master has taken it back.
    first: Box<scheduler::Offer>,
}

/// When an agent is to be drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DrainWindow {
    /// From then on it takes no new tasks.
    pub start: Time,
    /// The tasks that remain then are revoked.
    pub deadline: Time,
    /// If not, the drain waits for the tasks to end, and `deadline` is in the year 9999.
    pub has_deadline: bool,
}

impl Offer {
    pub(crate) fn new(shared: Arc<Shared>, first: Box<scheduler::Offer>) -> Self {
        Self { shared, first }
    }

    /// The id, as in [`Event::OfferRescinded`](crate::Event::OfferRescinded).
    pub fn id(&self) -> OfferId {
        self.first.id
    }

    /// The role that tasks launched here are charged to.
    pub fn role(&self) -> &RoleName {
        &self.first.role
    }

    /// The agent's id.
    pub fn agent(&self) -> &AgentId {
        &self.first.agent
    }

    /// The agent's hostname.
    pub fn hostname(&self) -> &Hostname {
        &self.first.hostname
    }

    /// The agent's attributes.
    pub fn attributes(&self) -> &Attributes {
        &self.first.attributes
    }

    /// What is on offer.
    pub fn resources(&self) -> Resources {
        self.read(|offer| offer.resources.clone())
    }

    /// What each launch takes from [`resources`](Self::resources) beyond its task, unless that is
    /// in an executor. The [`slots`](Self::slots) have room for it.
    pub fn overhead(&self) -> Quantities {
        self.read(|offer| offer.overhead.clone())
    }

    /// How many tasks of the demand with this key the offer is meant for.
    pub fn slots(&self, key: &DemandKey) -> usize {
        let count = self.read(|offer| offer.slots.iter().find(|s| s.0 == *key).map_or(0, |s| s.1));
        usize::try_from(count).unwrap_or(usize::MAX)
    }

    /// Whether it holds resources beyond its slots, because the framework takes
    /// [open offers](crate::FrameworkBuilder::open_offers).
    pub fn is_open(&self) -> bool {
        self.read(|offer| offer.open)
    }

    /// The agent's drain, if one is planned.
    pub fn drain(&self) -> Option<DrainWindow> {
        self.read(|offer| offer.drain).map(|window| DrainWindow {
            start: window.start,
            deadline: window.deadline_or_never(),
            has_deadline: window.deadline.is_some(),
        })
    }

    /// How much longer the offer is safe from other frameworks. After that it is rescinded as soon
    /// as one of them wants it.
    pub fn held_for(&self) -> Duration {
        self.shared.lock().time_left(self.id(), |offer| offer.held_for)
    }

    /// How much longer the offer lasts if nobody else wants it.
    pub fn expires_in(&self) -> Duration {
        self.shared.lock().time_left(self.id(), |offer| offer.expires_in)
    }

    /// Whether the offer is known to be gone.
    pub fn is_rescinded(&self) -> bool {
        self.shared.lock().offer(self.id()).is_none()
    }

    /// Launches tasks, and hands back what they leave over. Returns their ids, in order.
    ///
    /// Each task leads to one [`TaskEnded`](crate::Event::TaskEnded) or one
    /// [`LaunchDropped`](crate::Event::LaunchDropped). One offer takes at most 1,000 tasks and
    /// 8 MiB of commands and files, and the launches past that are dropped. Launching none declines.
    ///
    /// Launch what you have decided on even if the offer has been rescinded meanwhile. The tasks
    /// are handed back, but the master sees how long the decision took, and holds the framework's
    /// later offers for twice that, up to 5 seconds.
    pub fn launch(self, tasks: impl IntoIterator<Item = Task>) -> Vec<TaskId> {
        // The iterator is the program's code, and may itself call the SDK.
        let tasks = tasks.into_iter().collect();
        self.shared.change(|state| state.launch(&self.first, tasks))
    }

    /// Hands the offer back. This much, or less, of this agent is not offered again for a second.
    pub fn decline(self) {}

    /// Hands the offer back, and refuses this much, or less, of this agent for `refuse`, which is
    /// brought within a second and a year.
    ///
    /// Refusing an open offer does not hold up the framework's own tasks. It lasts a second if a
    /// submitted task waits that might fit, and new demand in the role ends the role's refusals.
    pub fn decline_for(self, refuse: Duration) {
        self.shared.change(|state| state.decline(self.id(), refuse));
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&scheduler::Offer) -> T) -> T {
        read(self.shared.lock().offer(self.id()).unwrap_or(&self.first))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.shared.change(|state| state.decline(self.id(), Duration::ZERO));
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Offer({} of {} on {})", self.id(), self.resources(), self.hostname())
    }
}
