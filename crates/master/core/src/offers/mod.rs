//! The offer book: which resources are promised to which framework, and until when.
//!
//! Owns each offer from its making until it is accepted, declined or rescinded, exactly once.
//! Must not pick who is next (`allocator`) or change a task (`tasks`). Offers are never stored.

mod filters;
mod holds;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::scheduler::{self, Event};
use allot_model::{OfferId, Quantities, Resources, Time};

pub(crate) use self::filters::OfferFilters;
use crate::Core;
use crate::accounting::{Booking, Slice};
use crate::agents::Agent;
use crate::allocator::DominantSet;
use crate::figures::{Observation, OfferEnd};
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, DemandId, FrameworkKey};
use crate::timers::Timer;
use crate::views::ClusterEvent;

pub(crate) struct Offer {
    pub framework: FrameworkKey,
    pub member: AccountKey,
    pub agent: AgentKey,
    /// With room for the overhead.
    pub resources: Resources,
    /// The part of that which counts toward no quota.
    pub uncharged: Quantities,
    /// How many tasks of each declared demand the resources are for.
    pub slots: SmallMap<DemandId, u64>,
    /// Whether it has resources beyond those.
    pub open: bool,
    /// The lanes in which its demands had their turns.
    pub dominants: DominantSet,
    /// Growth never moves this.
    pub made_at: Time,
    /// Earlier than `made_at` if it is what the framework left of its last open offer.
    pub hold_from: Time,
    /// Earlier than `made_at` if the resources were gathered by an earmark.
    pub held_since: Time,
    /// Whether its hold is over.
    pub rescindable: bool,
    /// Whether work was revoked to make room for it.
    pub from_revocation: bool,
}

#[derive(Default)]
pub(crate) struct Offers {
    pub rows: BTreeMap<u64, Box<Offer>>,
    pub rescindable: BTreeSet<u64>,
    made: u64,
    /// Offers up to this number have been sent at least once.
    announced: u64,
    /// Made or grown in this pass, and to be sent once at its end unless they are closed by then.
    unsent: Vec<u64>,
}

impl Offers {
    pub fn is_sent(&self, number: u64) -> bool {
        number <= self.announced
    }

    pub fn get_mut(&mut self, number: u64) -> &mut Offer {
        self.rows.get_mut(&number).expect("a number is forgotten when its offer is closed")
    }
}

impl Core {
    /// The number of an offer that is still out, and is this framework's.
    pub(crate) fn offer_of(&self, framework: FrameworkKey, id: OfferId) -> Option<u64> {
        let offer = self.offers.rows.get(&id.number).filter(|_| id.epoch == self.epoch)?;
        (offer.framework == framework).then_some(id.number)
    }

    pub(crate) fn offers_on<'a>(
        &'a self,
        agent: &'a Agent,
    ) -> impl Iterator<Item = (u64, &'a Offer)> {
        agent.offers.values().map(|number| (*number, &*self.offers.rows[number]))
    }

    /// Adds free resources to the one offer that the demand's member has on the agent: `slots`
    /// tasks' worth, or with none as an open offer.
    pub(crate) fn grant(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        slice: &Slice,
        slots: u64,
        held_since: Time,
    ) -> &mut Offer {
        let (framework, member) =
            (self.demands.rows[demand].framework, self.demands.rows[demand].member);
        let existing = self.agents.rows[agent].offers.get(&member).copied();
        let number = existing.unwrap_or_else(|| self.open_offer(framework, member, agent));
        let offer = self.offers.get_mut(number);
        offer.resources += &slice.resources;
        offer.uncharged += &slice.uncharged;
        offer.held_since = offer.held_since.min(held_since);
        offer.open |= slots == 0;
        if offer.rescindable {
            self.agents.rows[agent].rescindable += slice.resources.amounts();
        }
        if slots != 0 {
            *offer.slots.get_or_insert_with(&demand, || 0) += slots;
            self.count_slots(demand, agent, slots, true);
        }
        self.offers.unsent.push(number);
        self.book(Booking::Offer, agent, member, slice);
        self.offers.get_mut(number)
    }

    fn open_offer(&mut self, framework: FrameworkKey, member: AccountKey, agent: AgentKey) -> u64 {
        self.offers.made += 1;
        let number = self.offers.made;
        let partly_accepted = self.agents.rows[agent].partly_accepted.take();
        let inherited = partly_accepted.filter(|&(by, at, _)| {
            by == framework && self.now.since(at) < self.settings.offer_hold
        });
        let offer = Offer {
            hold_from: inherited.map_or(self.now, |(_, _, since)| since),
            framework,
            member,
            agent,
            resources: Resources::default(),
            uncharged: Quantities::default(),
            slots: SmallMap::default(),
            open: false,
            dominants: 0,
            made_at: self.now,
            held_since: self.now,
            rescindable: false,
            from_revocation: false,
        };
        self.offers.rows.insert(number, Box::new(offer));
        self.agents.rows[agent].offers.insert(member, number);
        self.frameworks.rows[framework].offers.insert(number);
        self.review_hold(number);
        number
    }

    pub(crate) fn send_new_offers(&mut self) {
        self.offers.announced = self.offers.made;
        let mut unsent = std::mem::take(&mut self.offers.unsent);
        unsent.sort_unstable();
        unsent.dedup();
        for number in unsent {
            if let Some(offer) = self.offers.rows.get(&number) {
                self.tell(offer.framework, Event::Offer(self.describe_offer(number, self.now)));
            }
        }
    }

    pub(crate) fn describe_offer(&self, number: u64, now: Time) -> scheduler::Offer {
        let offer = &self.offers.rows[&number];
        let host = &self.agents.rows[offer.agent];
        let agent = &host.info;
        let slots = offer.slots.iter();
        scheduler::Offer {
            id: OfferId { epoch: self.epoch, number },
            role: self.accounts[offer.member].role.clone(),
            agent: agent.id.clone(),
            hostname: agent.hostname.clone(),
            attributes: agent.attributes.clone(),
            resources: offer.resources.clone(),
            slots: slots
                .map(|(&demand, &n)| (self.demands.rows[demand].spec.key.clone(), n))
                .collect(),
            open: offer.open,
            drain: self.drain_of(offer.agent),
            overhead: self.added_overhead(host),
            executors: host
                .executors
                .get(&offer.framework)
                .into_iter()
                .flatten()
                .cloned()
                .collect(),
            held_for: if offer.rescindable {
                Duration::ZERO
            } else {
                self.hold_ends(offer).since(now)
            },
            expires_in: (offer.made_at + self.settings.offer_lease).since(now),
        }
    }

    /// Takes an offer off its agent's books, or puts it back, and tells nobody. This is how the
    /// allocator finds out what a rescind would allow.
    pub(crate) fn lift_offer(&mut self, number: u64, lifted: bool) {
        let offer = &self.offers.rows[&number];
        let (agent, member) = (offer.agent, offer.member);
        let slice =
            Slice { resources: offer.resources.clone(), uncharged: offer.uncharged.clone() };
        let row = &mut self.agents.rows[agent];
        let rescindable =
            if offer.rescindable { offer.resources.amounts().clone() } else { Default::default() };
        if lifted {
            row.offers.remove(&member);
            row.rescindable -= &rescindable;
            self.unbook(Booking::Offer, agent, member, &slice);
        } else {
            row.offers.insert(member, number);
            row.rescindable += &rescindable;
            self.book(Booking::Offer, agent, member, &slice);
        }
    }

    /// Returns the resources to the agent's one free pool, and the slots to their wants.
    pub(crate) fn close_offer(&mut self, number: u64) -> Offer {
        self.lift_offer(number, true);
        let offer = *self.offers.rows.remove(&number).expect("an offer is closed once");
        self.offers.rescindable.remove(&number);
        self.timers.cancel(Timer::Offer(number));
        self.frameworks.rows[offer.framework].offers.remove(&number);
        for (&demand, &slots) in offer.slots.iter() {
            self.count_slots(demand, offer.agent, slots, false);
        }
        self.came_free(offer.agent, offer.member);
        offer
    }

    pub(crate) fn observe_end(&mut self, offer: &Offer, end: OfferEnd) {
        let framework = self.frameworks.rows[offer.framework].record.info.name.clone();
        let held = self.now.since(offer.made_at);
        self.gate.observe(Observation::OfferEnded { framework, held, end });
    }

    pub(crate) fn rescind(&mut self, number: u64, reason: &str) -> Offer {
        let offer = self.close_offer(number);
        if self.offers.is_sent(number) {
            self.observe_end(&offer, OfferEnd::Rescinded);
            let id = OfferId { epoch: self.epoch, number };
            let name = self.frameworks.rows[offer.framework].record.info.name.clone();
            let host = self.agents.rows[offer.agent].info.hostname.clone();
            let message = format!(
                "offer {id} of {:#} on {host} to {name} is rescinded: {reason}",
                offer.resources
            );
            let event = ClusterEvent::new("rescind", "rescinded", message);
            self.event_log.add(
                self.now,
                ClusterEvent { framework: Some(name), hostname: Some(host), ..event },
            );
            self.tell(offer.framework, Event::Rescinded { offer: id, message: reason.into() });
        }
        offer
    }

    /// Ends the offers and earmarks for whose member and agent `applies` holds, with no blame.
    pub(crate) fn rescind_where(
        &mut self,
        applies: impl Fn(&Self, AccountKey, AgentKey) -> bool,
        reason: &str,
    ) {
        let offers = self.offers.rows.iter().filter(|(_, it)| applies(self, it.member, it.agent));
        for number in offers.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.rescind(number, reason);
        }
        for (agent, member) in self.earmarks() {
            if applies(self, member, agent) {
                self.drop_earmark(agent);
            }
        }
    }

    pub(crate) fn decline(&mut self, framework: FrameworkKey, id: OfferId, refuse: Duration) {
        if let Some(number) = self.offer_of(framework, id) {
            let offer = self.close_offer(number);
            self.observe_end(&offer, OfferEnd::Declined);
            self.filter(&offer, &offer.resources, refuse);
            self.penalise(&offer);
        }
    }
}
