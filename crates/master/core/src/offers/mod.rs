//! The offer book: which resources are promised to which framework, and until when.
//!
//! Owns each offer from its making until it is accepted, declined or rescinded, exactly once.
//! Must not pick who is next (`allocator`) or change a task (`tasks`). Offers are never stored.

mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::scheduler::{self, Event};
use allot_model::{OfferId, Resources, Time};

pub(crate) use self::standing::Standing;
use crate::Core;
use crate::table::{AccountKey, AgentKey, FrameworkKey, WantKey};
use crate::timers::Timer;

pub(crate) struct Offer {
    pub framework: FrameworkKey,
    pub member: AccountKey,
    pub agent: AgentKey,
    pub resources: Resources,
    /// How many tasks of each want the resources are for.
    pub slots: BTreeMap<WantKey, u64>,
    pub made_at: Time,
}

#[derive(Default)]
pub(crate) struct Offers {
    pub rows: BTreeMap<u64, Offer>,
    made: u64,
    /// Made or grown in this pass, and to be sent once at its end.
    unsent: BTreeSet<u64>,
}

impl Core {
    /// The number of an offer that is still open, and is this framework's.
    pub(crate) fn offer_of(&self, framework: FrameworkKey, id: OfferId) -> Option<u64> {
        let offer = self.offers.rows.get(&id.number).filter(|_| id.epoch == self.epoch)?;
        (offer.framework == framework).then_some(id.number)
    }

    /// Adds `slots` tasks' worth of free resources to the want's one offer on the agent.
    pub(crate) fn grant(
        &mut self,
        want: WantKey,
        agent: AgentKey,
        resources: &Resources,
        slots: u64,
    ) {
        let (framework, member) = (self.wants.rows[want].framework, self.wants.rows[want].member);
        let number = *self.agents.rows[agent].offers.entry(member).or_insert_with(|| {
            self.offers.made += 1;
            self.offers.made
        });
        let offer = self.offers.rows.entry(number).or_insert_with(|| {
            self.frameworks.rows[framework].offers.insert(number);
            self.timers.set(Timer::Offer(number), self.now + self.settings.offer_lease);
            let (resources, slots) = Default::default();
            Offer { framework, member, agent, resources, slots, made_at: self.now }
        });
        offer.resources += resources;
        *offer.slots.entry(want).or_default() += slots;
        self.offers.unsent.insert(number);
        self.book_offer(agent, member, resources);
        self.wants.rows[want].offered += slots;
        self.review_want(want);
    }

    pub(crate) fn send_new_offers(&mut self) {
        while let Some(number) = self.offers.unsent.pop_first() {
            let event = Event::Offer(self.describe_offer(number, self.now));
            self.tell(self.offers.rows[&number].framework, event);
        }
    }

    pub(crate) fn describe_offer(&self, number: u64, now: Time) -> scheduler::Offer {
        let offer = &self.offers.rows[&number];
        let agent = &self.agents.rows[offer.agent].info;
        let slots = offer.slots.iter();
        scheduler::Offer {
            id: OfferId { epoch: self.epoch, number },
            role: self.accounts[offer.member].role.clone(),
            agent: agent.id.clone(),
            hostname: agent.hostname.clone(),
            attributes: agent.attributes.clone(),
            resources: offer.resources.clone(),
            slots: slots.map(|(&want, &n)| (self.wants.rows[want].demand.key.clone(), n)).collect(),
            expires_in: (offer.made_at + self.settings.offer_lease).since(now),
        }
    }

    /// Returns the resources to the agent's one free pool, and the slots to their wants.
    pub(crate) fn close_offer(&mut self, number: u64) -> Offer {
        let offer = self.offers.rows.remove(&number).expect("an offer is closed once");
        self.offers.unsent.remove(&number);
        self.timers.cancel(Timer::Offer(number));
        self.frameworks.rows[offer.framework].offers.remove(&number);
        self.agents.rows[offer.agent].offers.remove(&offer.member);
        self.unbook_offer(offer.agent, offer.member, &offer.resources);
        for (&want, &slots) in &offer.slots {
            self.wants.rows[want].offered -= slots;
            self.review_want(want);
        }
        offer
    }

    pub(crate) fn rescind(&mut self, number: u64, reason: &str) -> Offer {
        let offer = self.close_offer(number);
        let id = OfferId { epoch: self.epoch, number };
        self.tell(offer.framework, Event::Rescinded { offer: id, reason: reason.into() });
        offer
    }

    pub(crate) fn decline(&mut self, framework: FrameworkKey, id: OfferId, refuse: Duration) {
        if let Some(number) = self.offer_of(framework, id) {
            let offer = self.close_offer(number);
            self.filter(&offer, refuse);
        }
    }

    pub(crate) fn on_offer_timer(&mut self, number: u64) {
        self.rescind(number, "its lease ran out");
    }
}
