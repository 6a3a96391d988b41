//! Offers: whether each is used for submitted tasks, delivered to the program, or returned unused.
//!
//! An offer can be accepted only once, and what the accept leaves over is offered again. So an
//! offer with slots for both submitted tasks and the program's own demand goes to whichever uses it
//! first.

use std::collections::BTreeSet;
use std::mem;
use std::time::{Duration, Instant};

use allot_model::scheduler::{Accept, Call, Offer};
use allot_model::{DemandKey, OfferId};

use super::{Delivery, PendingEvent, State};
use crate::Event;

pub(super) const MIN_REFUSAL: Duration = Duration::from_secs(1);

/// An offer that waits for the program's answer.
pub(super) struct HeldOffer {
    offer: Offer,
    /// The offer's `held_for` and `expires_in` count from this time.
    received_at: Instant,
    /// Whether the program has received it.
    delivered: bool,
    /// Whether an event about it is queued for the program.
    has_pending_event: bool,
}

impl State {
    pub fn offer(&self, id: OfferId) -> Option<&Offer> {
        self.offers.get(&id).map(|held| &held.offer)
    }

    /// What remains of the offer's hold or lifetime. Zero once the offer is gone.
    pub fn time_left(&self, id: OfferId, span: fn(&Offer) -> Duration) -> Duration {
        let left = |held: &HeldOffer| span(&held.offer).saturating_sub(self.age(held));
        self.offers.get(&id).map_or(Duration::ZERO, left)
    }

    fn age(&self, held: &HeldOffer) -> Duration {
        self.clock.monotonic.duration_since(held.received_at)
    }

    fn is_wanted(&self, offer: &Offer) -> bool {
        (offer.open && self.open.roles.contains(&offer.role))
            || offer.slots.iter().any(|(key, _)| self.demands.may_want(key))
    }

    pub(super) fn on_offer(&mut self, offer: Offer) {
        let id = offer.id;
        let key = (offer.agent.clone(), offer.role.clone());
        if self.shutdown.is_some()
            || self.last_used_offers.get(&key).is_some_and(|used| id <= *used)
        {
            return;
        }
        let (delivered, has_pending_event) = self
            .offers
            .remove(&id)
            .map_or((false, false), |held| (held.delivered, held.has_pending_event));
        if !delivered {
            if self.launch_submitted(&offer) {
                return;
            }
            if !self.is_wanted(&offer) {
                // The master sent this open offer before it saw the suppression. Declining would
                // set a filter, which would only delay later demand.
                if offer.open {
                    return self.return_offer(&offer);
                }
                return self.send_decline(&offer, MIN_REFUSAL);
            }
        }
        if !has_pending_event {
            self.pending_events.push_back(PendingEvent::Offer(id));
        }
        self.offers.insert(
            id,
            HeldOffer {
                offer,
                received_at: self.clock.monotonic,
                delivered,
                has_pending_event: true,
            },
        );
    }

    pub(super) fn deliver_offer(&mut self, id: OfferId) -> Option<Delivery> {
        let held = self.offers.get_mut(&id)?;
        held.has_pending_event = false;
        Some(if mem::replace(&mut held.delivered, true) {
            Delivery::Event(Event::OfferGrew { id })
        } else {
            Delivery::Offer(Box::new(held.offer.clone()))
        })
    }

    pub(super) fn on_rescinded(&mut self, id: OfferId, reason: &str) {
        if self.offers.get(&id).is_some_and(|held| held.delivered) {
            self.rescinded_offers.insert(id);
        }
        self.rescind(id, reason);
    }

    pub(super) fn rescind(&mut self, id: OfferId, reason: &str) {
        if self.offers.remove(&id).is_some_and(|held| held.delivered) {
            self.emit(Event::OfferRescinded { id, message: reason.into() });
        }
    }

    pub(super) fn forget_offers(&mut self) {
        self.last_used_offers.clear();
        self.rescinded_offers.clear();
        while let Some((&id, _)) = self.offers.first_key_value() {
            self.rescind(id, "the connection to the master broke");
        }
    }

    /// Takes offers back from the program if submitted tasks could use them. This runs on each
    /// heartbeat, so that a program that is about to answer has time to do so.
    pub(super) fn reclaim_offers(&mut self) {
        let has_room = |offer: &&Offer| {
            offer.slots.iter().any(|s| self.demands.queues.requirements(&s.0).is_some())
        };
        let offers = self.offers.values().map(|held| &held.offer).filter(has_room);
        for offer in offers.cloned().collect::<Vec<_>>() {
            if self.launch_submitted(&offer) {
                self.rescind(offer.id, "the SDK used it for submitted tasks");
            }
        }
        self.return_offers(|state, held| {
            state.age(held) >= held.offer.held_for && state.blocks_submitted_tasks(&held.offer)
        });
    }

    /// Returns open offers that the program has not seen yet, if newly declared kinds of task could
    /// run on them. The master then offers those resources for the new demand.
    pub(super) fn return_unseen_offers_for(&mut self, kinds: &BTreeSet<DemandKey>) {
        if !kinds.is_empty() {
            self.return_offers(|state, held| {
                !held.delivered && kinds.iter().any(|key| state.could_serve(&held.offer, key))
            });
        }
    }

    pub(super) fn return_unwanted_offers(&mut self) {
        self.return_offers(|state, held| !held.delivered && !state.is_wanted(&held.offer));
    }

    fn return_offers(&mut self, applies: impl Fn(&Self, &HeldOffer) -> bool) {
        let offers = self.offers.values().filter(|held| applies(self, held));
        for offer in offers.map(|held| held.offer.clone()).collect::<Vec<_>>() {
            self.return_offer(&offer);
            self.rescind(offer.id, "the SDK returned it so that submitted tasks can run");
        }
    }

    pub fn decline(&mut self, id: OfferId, refuse: Duration) {
        self.rescinded_offers.remove(&id);
        if let Some(HeldOffer { offer, .. }) = self.offers.remove(&id)
            && !self.launch_submitted(&offer)
        {
            let refuse = self.refusal(&offer, refuse);
            self.send_decline(&offer, refuse);
        }
    }

    /// Gives an offer back without setting a filter.
    fn return_offer(&mut self, offer: &Offer) {
        self.answer_offer(offer, Call::Accept(Accept { offer: offer.id, launches: Vec::new() }));
    }

    fn send_decline(&mut self, offer: &Offer, refuse: Duration) {
        self.answer_offer(offer, Call::Decline { offer: offer.id, refuse });
    }

    pub(super) fn answer_offer(&mut self, offer: &Offer, call: Call) {
        // The program may answer an older, rescinded offer after a newer one.
        let key = (offer.agent.clone(), offer.role.clone());
        let last = self.last_used_offers.entry(key).or_insert(offer.id);
        *last = offer.id.max(*last);
        self.call(call);
    }
}
