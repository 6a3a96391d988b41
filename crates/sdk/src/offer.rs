//! An offer that the program holds.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    AgentId, Attributes, DemandKey, Hostname, OfferId, Quantities, Resources, RoleName, TaskId,
    Time, scheduler,
};

use crate::Task;
use crate::shared::Shared;

/// An offer of resources on one agent. [`launch`](Self::launch) and [`decline`](Self::decline)
/// consume it, so it cannot be used twice. Dropping it declines it.
///
/// An offer grows as more resources become free on the agent, and its methods return the present
/// values.
pub struct Offer {
    pub(crate) shared: Arc<Shared>,
    /// The offer as it was delivered. It is used once the master has rescinded the offer.
    pub(crate) first: Box<scheduler::Offer>,
}

/// When an agent is to be drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DrainWindow {
    /// From this time the agent takes no new tasks.
    pub start: Time,
    /// Tasks that are still running at this time are revoked.
    pub deadline: Time,
    /// If false, the drain waits for the tasks to end, and `deadline` is in the year 9999.
    pub has_deadline: bool,
}

impl Offer {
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

    /// The offered resources.
    pub fn resources(&self) -> Resources {
        self.read(|offer| offer.resources.clone())
    }

    /// The executor overhead: what each launch takes from [`resources`](Self::resources) in
    /// addition to its task's own. A task in an executor has none. The [`slots`](Self::slots)
    /// already allow for it.
    pub fn overhead(&self) -> Quantities {
        self.read(|offer| offer.overhead.clone())
    }

    /// How many tasks of the demand with this key the offer has resources for.
    pub fn slots(&self, key: &DemandKey) -> usize {
        let count = self.read(|offer| offer.slots.iter().find(|s| s.0 == *key).map_or(0, |s| s.1));
        usize::try_from(count).unwrap_or(usize::MAX)
    }

    /// Whether this is an [open offer](crate::FrameworkBuilder::open_offers), which has resources
    /// beyond its slots.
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

    /// How much longer the master holds the offer for this framework alone. After that, it is
    /// rescinded as soon as another framework wants the resources.
    pub fn held_for(&self) -> Duration {
        self.shared.lock().time_left(self.id(), |offer| offer.held_for)
    }

    /// How much longer the offer lasts if nobody else wants it.
    pub fn expires_in(&self) -> Duration {
        self.shared.lock().time_left(self.id(), |offer| offer.expires_in)
    }

    /// Whether the SDK knows that the offer is no longer valid.
    pub fn is_rescinded(&self) -> bool {
        self.shared.lock().offer(self.id()).is_none()
    }

    /// Launches tasks, and returns their ids in order. Unused resources go back to the master.
    /// Launching no tasks declines the offer.
    ///
    /// Each task gets either one [`TaskEnded`](crate::Event::TaskEnded) or one
    /// [`LaunchDropped`](crate::Event::LaunchDropped). One offer takes at most 1,000 tasks and 8
    /// MiB of commands and files. Launches beyond that are dropped.
    ///
    /// Call this even if the offer was rescinded while you were deciding. The launches are dropped,
    /// but the master sees how long the decision took, and holds the framework's later offers for
    /// twice that time, up to 5 seconds.
    pub fn launch(self, tasks: impl IntoIterator<Item = Task>) -> Vec<TaskId> {
        // Collect before locking: the iterator is the program's code, and may itself call the SDK.
        let tasks = tasks.into_iter().collect();
        self.shared.change(|state| state.launch(&self.first, tasks))
    }

    /// Declines the offer. For one second, the master does not offer the same resources of this
    /// agent again, or a part of them. It may make a larger offer.
    pub fn decline(self) {}

    /// Like [`decline`](Self::decline), but the filter lasts for `refuse`, clamped to between a
    /// second and a year.
    ///
    /// Declining an open offer does not delay the framework's own tasks. The filter lasts only a
    /// second if a submitted task that might fit is waiting, and new demand in a role clears that
    /// role's filters.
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
