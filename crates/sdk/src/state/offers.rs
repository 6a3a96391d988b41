//! Offers: spending them on submitted tasks, or lending them to the program.
//!
//! An offer can be accepted once, and what an accept leaves over is offered again. So one that is
//! meant for both kinds of demand goes to whichever side uses it first.

use std::mem;
use std::time::Duration;

use allot_model::scheduler::{Accept, Call, Launch, Offer};
use allot_model::{DemandKey, OfferId, Resources, TaskId, TaskSpec, limits};

use super::tasks::{Origin, Stage, Tracked};
use super::{News, Notice, State};
use crate::{Event, Task};

const LEAST_REFUSAL: Duration = Duration::from_secs(1);
const ACCEPT_BYTES: usize = limits::WIRE_BYTES / 2;

/// An offer that is the program's to answer.
pub(super) struct Held {
    offer: Offer,
    /// Whether the program has it.
    handed_over: bool,
    /// Whether a notice about it is waiting.
    noticed: bool,
}

/// The launches of one accept, kept within what one call may carry.
#[derive(Default)]
struct Batch {
    launches: Vec<Launch>,
    bytes: usize,
}

impl Batch {
    fn is_full(&self) -> bool {
        self.launches.len() >= limits::TASKS_PER_CALL || self.bytes >= ACCEPT_BYTES
    }

    fn push(&mut self, task: TaskSpec, demand: Option<DemandKey>) {
        let devices: usize = task.resources.devices().values().map(|names| names.len()).sum();
        let names = 2 + devices + task.resources.amounts().custom().count();
        let ports = 16 * task.resources.ports().ranges().len();
        self.bytes += task.text_bytes() + names * (limits::NAME_BYTES + 16) + ports;
        self.launches.push(Launch { task, demand });
    }
}

impl State {
    pub(crate) fn offer(&self, id: OfferId) -> Option<&Offer> {
        self.offers.get(&id).map(|held| &held.offer)
    }

    pub(super) fn offered(&mut self, offer: Offer) {
        let id = offer.id;
        let place = (offer.agent.clone(), offer.role.clone());
        if self.goodbye.is_some() || self.spent.get(&place) == Some(&id) {
            return;
        }
        let (handed_over, noticed) =
            self.offers.remove(&id).map_or((false, false), |held| (held.handed_over, held.noticed));
        if !handed_over {
            if self.launch_submitted(&offer) {
                return;
            }
            if offer.slots.iter().all(|(key, _)| self.demands.declared_shape(key).is_none()) {
                return self.send_decline(&offer, LEAST_REFUSAL);
            }
        }
        if !noticed {
            self.notices.push_back(Notice::Offer(id));
        }
        self.offers.insert(id, Held { offer, handed_over, noticed: true });
    }

    pub(super) fn hand_over_offer(&mut self, id: OfferId) -> Option<News> {
        let held = self.offers.get_mut(&id)?;
        held.noticed = false;
        Some(if mem::replace(&mut held.handed_over, true) {
            News::Event(Event::OfferGrew { id })
        } else {
            News::Offer(Box::new(held.offer.clone()))
        })
    }

    pub(super) fn rescind(&mut self, id: OfferId, reason: &str) {
        if self.offers.remove(&id).is_some_and(|held| held.handed_over) {
            self.tell(Event::OfferRescinded { id, reason: reason.into() });
        }
    }

    pub(super) fn forget_offers(&mut self) {
        self.spent.clear();
        while let Some((&id, _)) = self.offers.first_key_value() {
            self.rescind(id, "the connection to the master broke");
        }
    }

    /// Takes back the offers that have grown room for submitted tasks while the program held them.
    /// This waits for a heartbeat, to give a program that is about to answer its chance.
    pub(super) fn reclaim_offers(&mut self) {
        let has_room =
            |offer: &&Offer| offer.slots.iter().any(|s| self.demands.first(&s.0).is_some());
        let offers = self.offers.values().map(|held| &held.offer).filter(has_room);
        for offer in offers.cloned().collect::<Vec<_>>() {
            if self.launch_submitted(&offer) {
                self.rescind(offer.id, "it was spent on submitted tasks");
            }
        }
    }

    pub(crate) fn decline(&mut self, id: OfferId, refuse: Duration) {
        if let Some(Held { offer, .. }) = self.offers.remove(&id)
            && !self.launch_submitted(&offer)
        {
            self.send_decline(&offer, refuse.clamp(LEAST_REFUSAL, limits::TIMEOUT));
        }
    }

    /// Fills the offer's slots from the queues. False if that launched nothing.
    fn launch_submitted(&mut self, offer: &Offer) -> bool {
        if self.goodbye.is_some() {
            return false;
        }
        let mut batch = Batch::default();
        let mut left = offer.resources.clone();
        // Named ports and devices go first, or a task that takes any might be given them.
        let mut slots: Vec<_> = offer.slots.iter().collect();
        slots.sort_by_key(|(key, _)| {
            self.demands.first(key).map(|first| first.2.named().is_empty())
        });
        for (key, count) in slots {
            let mut room = *count;
            while room > 0
                && !batch.is_full()
                && let Some((number, id, needs)) = self.demands.first(key)
                && let Some(picked) = left.pick(needs)
            {
                let id = id.clone();
                self.demands.take(key, number);
                let tracked = self.tasks.get_mut(&id).expect("a queued task is in the table");
                let Origin::Submitted { task, .. } = &tracked.origin else {
                    unreachable!("only submitted tasks are queued")
                };
                let spec = task.spec(tracked.attempt.clone());
                if let Err(why) = spec.validate() {
                    self.refuse_task(id, &why.to_string());
                    self.demands.restate(key.clone());
                    continue;
                }
                tracked.stage = Stage::Launching(offer.id);
                tracked.agent = Some(offer.agent.clone());
                batch.push(spec, Some(key.clone()));
                left -= &picked;
                room -= 1;
            }
        }
        self.send_accept(offer, batch)
    }

    /// The program's launch. `first` is the offer as it was handed over.
    pub(crate) fn launch(&mut self, first: &Offer, tasks: Vec<Task>) -> Vec<TaskId> {
        let is_live = self.offers.contains_key(&first.id);
        let mut slots = self.offer(first.id).unwrap_or(first).slots.clone();
        let mut batch = Batch::default();
        let mut ids = Vec::with_capacity(tasks.len());
        for mut task in tasks {
            let (id, _) = self.identify(&mut task);
            ids.push(id.clone());
            if self.tasks.contains_key(&id) {
                continue;
            }
            let spec = task.spec(id.clone());
            let checked = self.check_task(&id, &task).and_then(|()| spec.validate());
            let demand = task.common.demand.clone();
            let demand = demand.or_else(|| self.demand_for(&spec.resources, &mut slots));
            let demand = demand.filter(|key| self.demands.lower(key));
            let origin = Origin::Placed { task, demand: demand.clone() };
            let mut tracked = Tracked::new(id.clone(), origin, Stage::Launching(first.id));
            tracked.agent = Some(first.agent.clone());
            self.tasks.insert(id.clone(), tracked);
            match checked {
                Err(why) => self.refuse_task(id, &why.to_string()),
                Ok(()) if !is_live => self.drop_launch(id, format!("offer {} is gone", first.id)),
                Ok(()) if batch.is_full() => {
                    self.drop_launch(id, "one offer takes no more tasks than those before".into());
                }
                Ok(()) => {
                    batch.push(spec, demand);
                    continue;
                }
            }
            if let Some(key) = demand {
                self.demands.restate(key);
            }
        }
        if self.send_accept(first, batch) {
            self.offers.remove(&first.id);
        }
        ids
    }

    /// Of the demands that an offer is meant for, the likeliest for a task that names none.
    fn demand_for(&self, needs: &Resources, slots: &mut [(DemandKey, u64)]) -> Option<DemandKey> {
        let ranked = slots.iter_mut().filter_map(|slot| {
            let shape = self.demands.declared_shape(&slot.0)?;
            let differs = shape.amounts() != needs.amounts();
            Some(((differs, !needs.amounts().fits_within(shape.amounts()), slot.1 == 0), slot))
        });
        let (_, (key, room)) = ranked.min_by_key(|(rank, _)| *rank)?;
        *room = room.saturating_sub(1);
        Some(key.clone())
    }

    fn send_accept(&mut self, offer: &Offer, Batch { launches, .. }: Batch) -> bool {
        if launches.is_empty() {
            return false;
        }
        self.unanswered.insert(offer.id, launches.clone());
        self.spend(offer, Call::Accept(Accept { offer: offer.id, launches }));
        true
    }

    fn send_decline(&mut self, offer: &Offer, refuse: Duration) {
        self.spend(offer, Call::Decline { offer: offer.id, refuse });
    }

    fn spend(&mut self, offer: &Offer, call: Call) {
        self.spent.insert((offer.agent.clone(), offer.role.clone()), offer.id);
        self.call(call);
    }
}
