//! Inverse offers, which warn a framework of a revocation, or of a drain of an agent that it uses.
//! The framework's answer affects only when the next one is sent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use allot_model::{AgentId, Reason, Resources, RevocationId, RevocationNotice, Time};
use tokio::time::Instant;

use super::agents::Window;
use super::session::Session;
use crate::translate::resources::Parts;
use crate::wire::scheduler::{
    self as wire, Event, InverseAnswer, InverseOffer, RescindInverseOffer,
};
use crate::wire::{Id, Unavailability};

/// A review scans all the framework's tasks, so reviews are this far apart unless a window changes.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct InverseOffers {
    drains: BTreeMap<AgentId, (Window, InverseState)>,
    /// The inverse offer for each revocation, and the time of the signal, when the offer lapses.
    revocations: BTreeMap<RevocationId, (Id, Instant)>,
    review_at: Option<Instant>,
}

enum InverseState {
    Unanswered(Id),
    FilteredUntil(Instant),
}

fn fresh_id() -> Id {
    Id::of(format!("inverse-{}", uuid::Uuid::new_v4()))
}

impl InverseOffers {
    pub fn next_review(&self) -> Option<Instant> {
        self.review_at
    }

    pub fn review_now(&mut self) {
        self.review_at = Some(Instant::now());
    }

    pub fn review_soon(&mut self, is_needed: bool) {
        self.review_at = self.review_at.or(is_needed.then(Instant::now));
    }

    pub fn answer(&mut self, InverseAnswer { inverse_offer_ids, filters }: InverseAnswer) {
        let answered: BTreeSet<_> = inverse_offer_ids.into_iter().map(|it| it.value).collect();
        self.revocations.retain(|_, (id, _)| !answered.contains(&id.value));
        for (_, state) in self.drains.values_mut() {
            if matches!(state, InverseState::Unanswered(id) if answered.contains(&id.value)) {
                *state = InverseState::FilteredUntil(Instant::now() + filters.span());
            }
        }
    }
}

impl Session {
    pub fn review_inverse_offers(&mut self, now: Instant) {
        if self.inverse.review_at.is_none_or(|at| now < at) {
            return;
        }
        let windows = self.agent_updates.windows.borrow().clone();
        let outdated = self.inverse.drains.extract_if(.., |agent, (window, state)| {
            windows.get(agent) != Some(window)
                || matches!(state, InverseState::FilteredUntil(at) if *at <= now)
        });
        let mut rescinded = Vec::new();
        for (_, (_, state)) in outdated {
            if let InverseState::Unanswered(id) = state {
                rescinded.push(id);
            }
        }
        let lapsed = self.inverse.revocations.extract_if(.., |_, (_, at)| *at <= now);
        rescinded.extend(lapsed.map(|(_, (id, _))| id));
        rescinded.into_iter().for_each(|id| self.rescind_inverse(id));

        let mut inverse_offers = Vec::new();
        for agent in self.tasks.live().map(|(_, it)| &it.names.agent).chain(self.offers.agents()) {
            let window = windows.get(agent).filter(|_| !self.inverse.drains.contains_key(agent));
            let Some(window) = window else { continue };
            let id = fresh_id();
            let state = InverseState::Unanswered(id.clone());
            self.inverse.drains.insert(agent.clone(), (window.clone(), state));
            inverse_offers.push(InverseOffer {
                id,
                framework_id: Id::of(&self.profile.id),
                agent_id: Id::of(agent),
                url: window.url.clone(),
                unavailability: window.unavailability.clone(),
                resources: Vec::new(),
            });
        }
        self.send_inverse(inverse_offers);
        let is_idle = windows.is_empty() && self.inverse.revocations.is_empty();
        self.inverse.review_at = (!is_idle).then(|| now + REVIEW_INTERVAL);
    }

    pub fn on_revocation(&mut self, notice: RevocationNotice) {
        if let Some((id, _)) = self.inverse.revocations.remove(&notice.id) {
            self.rescind_inverse(id);
        }
        let mut agent = None;
        let mut resources = Resources::default();
        for task in notice.tasks.iter().filter_map(|id| self.tasks.get(id)) {
            agent = Some(Id::of(&task.names.agent));
            resources += &task.resources;
        }
        let Some(agent_id) = agent.filter(|_| notice.reason != Some(Reason::Drained)) else {
            return;
        };
        let start = Time::from(SystemTime::now()) + notice.signal_in;
        let offer = InverseOffer {
            id: fresh_id(),
            framework_id: Id::of(&self.profile.id),
            agent_id,
            url: None,
            unavailability: Unavailability { start: start.into(), duration: None },
            resources: Parts::of(&resources, &[]).write(self.profile.format()),
        };
        let lapses_at = Instant::now() + notice.signal_in;
        self.inverse.revocations.insert(notice.id, (offer.id.clone(), lapses_at));
        self.inverse.review_soon(true);
        self.send_inverse(vec![offer]);
    }

    fn send_inverse(&mut self, inverse_offers: Vec<InverseOffer>) {
        if !inverse_offers.is_empty() {
            let inverse_offers = wire::InverseOffers { inverse_offers };
            self.records.send(&Event::InverseOffers { inverse_offers });
        }
    }

    fn rescind_inverse(&mut self, inverse_offer_id: Id) {
        let rescind_inverse_offer = RescindInverseOffer { inverse_offer_id };
        self.records.send(&Event::RescindInverseOffer { rescind_inverse_offer });
    }
}
