//! The offer book: which resources are promised to which framework, and until when.
//!
//! Owns each offer from its making until it is accepted, declined or rescinded, exactly once.
//! Must not pick who is next (`allocator`) or change a task (`tasks`). Offers are never stored.

mod holds;
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::scheduler::{self, Event};
use allot_model::{OfferId, Quantities, Resources, Time};

pub(crate) use self::standing::Standing;
use crate::Core;
use crate::agents::Agent;
use crate::allocator::Lanes;
use crate::books::{Piece, Promise};
use crate::figures::{Observation, OfferEnd};
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, FrameworkKey, WantKey};
use crate::timers::Timer;
use crate::views::ClusterEvent;

pub(crate) struct Offer {
    pub framework: FrameworkKey,
    pub member: AccountKey,
    pub agent: AgentKey,
    /// With room for the overhead.
    pub resources: Resources,
    /// The part of that which counts toward no quota.
    pub waived: Quantities,
    /// How many tasks of each declared demand the resources are for.
    pub slots: SmallMap<WantKey, u64>,
    /// Whether it has resources beyond those.
    pub open: bool,
    /// The lanes in which its wants had their turns.
    pub lanes: Lanes,
    /// Growth never moves this.
    pub made_at: Time,
    /// Earlier than `made_at` if it is what the framework left of its last open offer.
    pub hold_from: Time,
    /// Earlier than `made_at` if the resources were gathered by an earmark.
    pub held_since: Time,
    /// Whether its hold is over.
    pub ripe: bool,
    /// Whether work was revoked to make room for it.
    pub won: bool,
}

#[derive(Default)]
pub(crate) struct Offers {
    pub rows: BTreeMap<u64, Box<Offer>>,
    pub ripe: BTreeSet<u64>,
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

    /// Adds free resources to the one offer that the want's member has on the agent: `slots`
    /// tasks' worth, or with none as an open offer.
    pub(crate) fn grant(
        &mut self,
        want: WantKey,
        agent: AgentKey,
        piece: &Piece,
        slots: u64,
        held_since: Time,
    ) -> &mut Offer {
        let (framework, member) = (self.wants.rows[want].framework, self.wants.rows[want].member);
        let existing = self.agents.rows[agent].offers.get(&member).copied();
        let number = existing.unwrap_or_else(|| self.open_offer(framework, member, agent));
        let offer = self.offers.get_mut(number);
        offer.resources += &piece.resources;
        offer.waived += &piece.waived;
        offer.held_since = offer.held_since.min(held_since);
        offer.open |= slots == 0;
        if offer.ripe {
            self.agents.rows[agent].ripe += piece.resources.amounts();
        }
        if slots != 0 {
            *offer.slots.get_or_insert_with(&want, || 0) += slots;
            self.count_slots(want, agent, slots, true);
        }
        self.offers.unsent.push(number);
        self.book_promise(Promise::Offer, agent, member, piece);
        self.offers.get_mut(number)
    }

    fn open_offer(&mut self, framework: FrameworkKey, member: AccountKey, agent: AgentKey) -> u64 {
        self.offers.made += 1;
        let number = self.offers.made;
        let nibbled = self.agents.rows[agent].nibbled.take();
        let inherited = nibbled.filter(|&(by, at, _)| {
            by == framework && self.now.since(at) < self.settings.offer_hold
        });
        let offer = Offer {
            hold_from: inherited.map_or(self.now, |(_, _, since)| since),
            framework,
            member,
            agent,
            resources: Resources::default(),
            waived: Quantities::default(),
            slots: SmallMap::default(),
            open: false,
            lanes: 0,
            made_at: self.now,
            held_since: self.now,
            ripe: false,
            won: false,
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
            slots: slots.map(|(&want, &n)| (self.wants.rows[want].demand.key.clone(), n)).collect(),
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
            held_for: if offer.ripe { Duration::ZERO } else { self.hold_ends(offer).since(now) },
            expires_in: (offer.made_at + self.settings.offer_lease).since(now),
        }
    }

    /// Takes an offer off its agent's books, or puts it back, and tells nobody. This is how the
    /// allocator finds out what a rescind would allow.
    pub(crate) fn lift_offer(&mut self, number: u64, lifted: bool) {
        let offer = &self.offers.rows[&number];
        let (agent, member) = (offer.agent, offer.member);
        let piece = Piece { resources: offer.resources.clone(), waived: offer.waived.clone() };
        let row = &mut self.agents.rows[agent];
        let ripe = if offer.ripe { offer.resources.amounts().clone() } else { Default::default() };
        if lifted {
            row.offers.remove(&member);
            row.ripe -= &ripe;
            self.unbook_promise(Promise::Offer, agent, member, &piece);
        } else {
            row.offers.insert(member, number);
            row.ripe += &ripe;
            self.book_promise(Promise::Offer, agent, member, &piece);
        }
    }

    /// Returns the resources to the agent's one free pool, and the slots to their wants.
    pub(crate) fn close_offer(&mut self, number: u64) -> Offer {
        self.lift_offer(number, true);
        let offer = *self.offers.rows.remove(&number).expect("an offer is closed once");
        self.offers.ripe.remove(&number);
        self.timers.cancel(Timer::Offer(number));
        self.frameworks.rows[offer.framework].offers.remove(&number);
        for (&want, &slots) in offer.slots.iter() {
            self.count_slots(want, offer.agent, slots, false);
        }
        self.came_free(offer.agent, offer.member);
        offer
    }

    pub(crate) fn observe_end(&mut self, offer: &Offer, end: OfferEnd) {
        let framework = self.frameworks.rows[offer.framework].record.info.name.clone();
        let held = self.now.since(offer.made_at);
        self.out.observe(Observation::OfferEnded { framework, held, end });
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
            self.journal.add(
                self.now,
                ClusterEvent { framework: Some(name), hostname: Some(host), ..event },
            );
            self.tell(offer.framework, Event::Rescinded { offer: id, message: reason.into() });
        }
        offer
    }

    /// Ends the offers and earmarks for whose member and agent `applies` holds, with no blame.
    pub(crate) fn take_back_promises(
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
            self.put_last(&offer);
        }
    }
}
