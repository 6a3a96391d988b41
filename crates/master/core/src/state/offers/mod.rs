//! Offers: which resources are set aside for which framework, and until when.
//!
//! Each offer ends exactly once: it is accepted, declined or rescinded. A framework has at most one
//! offer for each role on an agent, and that offer grows as the allocator adds to it. Offers are
//! never stored, so a restarted master begins with none.

pub(super) mod filters;
mod holds;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::scheduler::Event;
use allot_model::{OfferId, Quantities, Resources, Time, scheduler};

use super::State;
use super::accounting::{Allotment, Booking};
use super::agents::Agent;
use super::demands::DemandEntry;
use super::timers::Timer;
use crate::figures::{Observation, OfferEnd};
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, DemandId, FrameworkKey};
use crate::views::ClusterEvent;

/// A set of resources, with one bit for each position among the cluster's resources.
pub(crate) type DominantSet = u64;
pub(crate) struct Offer {
    pub framework: FrameworkKey,
    pub member: AccountKey,
    pub agent: AgentKey,
    /// Includes the overhead.
    pub resources: Resources,
    /// The part of that which counts toward no quota.
    pub uncharged: Quantities,
    /// How many tasks of each declared demand the resources are for.
    pub slots: SmallMap<DemandId, u64>,
    /// Whether it has resources beyond those.
    pub open: bool,
    /// The dominant resources by which its demands were ranked.
    pub dominants: DominantSet,
    /// Adding to the offer does not change this.
    pub made_at: Time,
    /// Earlier than `made_at` if it is what the framework left of its last open offer.
    pub hold_from: Time,
    /// Earlier than `made_at` if a claim gathered the resources.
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
    /// Offers that were made or have grown in this tick. Each is sent once, at the end of the tick.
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

impl State {
    /// The number of an offer that is still out, and is this framework's.
    pub fn offer_of(&self, framework: FrameworkKey, id: OfferId) -> Option<u64> {
        let offer = self.offers.rows.get(&id.number).filter(|_| id.epoch == self.epoch)?;
        (offer.framework == framework).then_some(id.number)
    }

    pub fn offers_on<'a>(&'a self, agent: &'a Agent) -> impl Iterator<Item = (u64, &'a Offer)> {
        agent.offers.values().map(|number| (*number, &*self.offers.rows[number]))
    }

    /// Adds free resources to the one offer that the demand's member has on the agent. They are for
    /// `slots` tasks, or for an open offer if that is zero.
    pub fn add_to_offer(
        &mut self,
        demand: DemandId,
        agent: AgentKey,
        allotment: &Allotment,
        slots: u64,
        held_since: Time,
        ranked_by: DominantSet,
    ) {
        let DemandEntry { framework, member, .. } = self.demands.rows[demand];
        let existing = self.agents.rows[agent].offers.get(&member).copied();
        let number = existing.unwrap_or_else(|| self.new_offer(framework, member, agent));
        let offer = self.offers.get_mut(number);
        offer.resources += &allotment.resources;
        offer.uncharged += &allotment.uncharged;
        offer.held_since = offer.held_since.min(held_since);
        offer.open |= slots == 0;
        offer.dominants |= ranked_by;
        if offer.rescindable {
            self.agents.rows[agent].rescindable += allotment.resources.amounts();
        }
        if slots != 0 {
            *offer.slots.get_or_insert_with(&demand, || 0) += slots;
            self.count_slots(demand, agent, slots, true);
        }
        self.offers.unsent.push(number);
        self.book(Booking::Offer, agent, member, allotment);
    }

    fn new_offer(&mut self, framework: FrameworkKey, member: AccountKey, agent: AgentKey) -> u64 {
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

    pub fn send_new_offers(&mut self) {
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

    pub fn describe_offer(&self, number: u64, now: Time) -> scheduler::Offer {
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

    /// Takes an offer out of the sums, or puts it back, without telling its framework. This lets
    /// the allocator find out what rescinding it would allow.
    pub fn lift_offer(&mut self, number: u64, lifted: bool) {
        let offer = &self.offers.rows[&number];
        let Offer { agent, member, .. } = **offer;
        let allotment =
            Allotment { resources: offer.resources.clone(), uncharged: offer.uncharged.clone() };
        let row = &mut self.agents.rows[agent];
        let rescindable =
            if offer.rescindable { offer.resources.amounts().clone() } else { Default::default() };
        if lifted {
            row.offers.remove(&member);
            row.rescindable -= &rescindable;
            self.unbook(Booking::Offer, agent, member, &allotment);
        } else {
            row.offers.insert(member, number);
            row.rescindable += &rescindable;
            self.book(Booking::Offer, agent, member, &allotment);
        }
    }

    /// Frees the offer's resources, and returns its tasks to their demands.
    pub fn close_offer(&mut self, number: u64) -> Offer {
        self.lift_offer(number, true);
        let offer = *self.offers.rows.remove(&number).expect("an offer is closed once");
        self.offers.rescindable.remove(&number);
        self.timers.cancel(Timer::Offer(number));
        self.frameworks.rows[offer.framework].offers.remove(&number);
        for (&demand, &slots) in offer.slots.iter() {
            self.count_slots(demand, offer.agent, slots, false);
        }
        self.resources_returned(offer.agent, offer.member);
        offer
    }

    pub fn observe_end(&mut self, offer: &Offer, end: OfferEnd) {
        let framework = self.frameworks.rows[offer.framework].record.info.name.clone();
        let held = self.now.since(offer.made_at);
        self.gate.observe(Observation::OfferEnded { framework, held, end });
    }

    pub fn rescind(&mut self, number: u64, reason: &str) -> Offer {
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
            self.log(ClusterEvent { framework: Some(name), hostname: Some(host), ..event });
            self.tell(offer.framework, Event::Rescinded { offer: id, message: reason.into() });
        }
        offer
    }

    /// Rescinds, without a penalty, the offers and claims for whose member and agent `applies`
    /// holds.
    pub(super) fn rescind_where(
        &mut self,
        applies: impl Fn(&Self, AccountKey, AgentKey) -> bool,
        reason: &str,
    ) {
        let offers = self.offers.rows.iter().filter(|(_, it)| applies(self, it.member, it.agent));
        for number in offers.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.rescind(number, reason);
        }
        self.drop_claims_where(|state, claim| {
            claim
                .parts
                .iter()
                .any(|&agent| applies(state, state.demand(claim.demand).member, agent))
        });
    }

    /// Closes an offer that the framework has answered without a launch.
    pub fn return_offer(&mut self, framework: FrameworkKey, id: OfferId) -> Option<Offer> {
        let offer = self.close_offer(self.offer_of(framework, id)?);
        self.observe_end(&offer, OfferEnd::Declined);
        Some(offer)
    }

    /// Filters `refused`, which is the whole offer by default, and penalises the framework.
    pub fn decline(
        &mut self,
        framework: FrameworkKey,
        id: OfferId,
        refused: Option<&Resources>,
        refuse: Duration,
    ) {
        if let Some(offer) = self.return_offer(framework, id) {
            self.add_filter(&offer, refused.unwrap_or(&offer.resources), refuse);
            self.penalise(&offer);
        }
    }

    /// Notes that tasks were revoked for the member's offer on the agent.
    pub fn mark_from_revocation(&mut self, agent: AgentKey, member: AccountKey) {
        if let Some(&number) = self.agents.rows[agent].offers.get(&member) {
            self.offers.get_mut(number).from_revocation = true;
        }
    }
}
