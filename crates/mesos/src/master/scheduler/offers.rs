//! The offers that have been sent to a framework.
//!
//! The core's offers grow in place, and Mesos offers never change. So an offer that has grown is
//! rescinded and sent again under a new id. Its older ids stay valid for what they contained.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use allot_core::extension::{Answer, ExtensionCall, OfferDetails};
use allot_core::views::PAGE_SIZE;
use allot_model::scheduler::Accept;
use allot_model::{
    AgentId, DemandKey, OfferId, Refusal, ResourceName, Resources, RoleName, limits,
};
use tokio::time::Instant;

use super::profile::Role;
use super::session::Session;
use crate::translate::cluster;
use crate::translate::resources::Parts;
use crate::wire::scheduler::{self as wire, Event, Rescind};
use crate::wire::{AllocationInfo, CapabilityType, Id, Offer};

/// A grown offer is sent again only once it has gone unanswered for several times the framework's
/// slowest answer, within these bounds. Otherwise the framework might accept both ids, and lose the
/// tasks that it put on the second.
const GROWTH_DELAY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
const SLOWEST_ANSWERS: u32 = 4;
const IDS_KEPT: usize = 64;

#[derive(Default)]
pub struct Offers {
    shown: BTreeMap<OfferId, OfferVersions>,
    /// New offers from the core that have not been sent yet.
    fresh: BTreeSet<OfferId>,
    /// The offers that have grown, by the time at which to send them again.
    grown: BTreeSet<(Instant, OfferId)>,
    /// The newest offer seen. An older one that is not in `shown` has already been answered.
    newest: Option<OfferId>,
    slowest_answer: Duration,
}

#[derive(Default)]
struct OfferVersions {
    /// One version for each id that was sent, the latest last.
    versions: VecDeque<ShownOffer>,
    /// If the offer has grown, when to send it again.
    grown: Option<Instant>,
}

/// What one of the API's offer ids stands for.
#[derive(Clone)]
pub struct ShownOffer {
    pub offer: OfferId,
    version: u64,
    shown_at: Instant,
    pub agent: AgentId,
    pub role: RoleName,
    pub parts: Parts,
    pub slots: Vec<(DemandKey, u64)>,
}

pub fn offer_behind(id: &Id) -> Option<OfferId> {
    id.value.split('.').next()?.parse().ok()
}

impl ShownOffer {
    fn id(&self) -> Id {
        let Self { offer, version, .. } = self;
        if *version == 0 { Id::of(offer) } else { Id::of(format!("{offer}.{version}")) }
    }
}

impl Offers {
    /// The core has made the offer, or added to it.
    pub fn note(&mut self, offer: OfferId) {
        if let Some(OfferVersions { versions, grown }) = self.shown.get_mut(&offer) {
            let delay =
                (SLOWEST_ANSWERS * self.slowest_answer).clamp(GROWTH_DELAY.0, GROWTH_DELAY.1);
            *grown = grown.or(versions.back().map(|it| it.shown_at + delay));
            self.grown.extend(grown.map(|at| (at, offer)));
        } else if Some(offer) > self.newest {
            self.newest = Some(offer);
            self.fresh.insert(offer);
        }
    }

    pub fn next_growth(&self) -> Option<Instant> {
        self.grown.first().map(|&(at, _)| at)
    }

    pub fn find(&self, id: &Id) -> Option<&ShownOffer> {
        self.shown.get(&offer_behind(id)?)?.versions.iter().find(|it| it.id() == *id)
    }

    pub fn agents(&self) -> impl Iterator<Item = &AgentId> {
        self.shown.values().filter_map(|it| Some(&it.versions.back()?.agent))
    }

    /// Returns the id under which the framework last saw it.
    fn close(&mut self, offer: OfferId) -> Option<Id> {
        self.fresh.remove(&offer);
        let shown = self.shown.remove(&offer)?;
        shown.grown.map(|at| self.grown.remove(&(at, offer)));
        shown.versions.back().map(ShownOffer::id)
    }
}

impl Session {
    pub fn rescind(&mut self, offer: OfferId) {
        if let Some(offer_id) = self.offers.close(offer) {
            self.records.send(&Event::Rescind { rescind: Rescind { offer_id } });
        }
    }

    pub fn rescind_all(&mut self) {
        self.offers.fresh.clear();
        while let Some((&offer, _)) = self.offers.shown.first_key_value() {
            self.rescind(offer);
        }
    }

    /// Consumes the offer behind `id`. If a newer id for it was sent meanwhile, that is rescinded.
    pub fn take_offer(&mut self, id: &Id) -> Option<ShownOffer> {
        let held = self.offers.find(id)?.clone();
        self.offers.slowest_answer = self.offers.slowest_answer.max(held.shown_at.elapsed());
        if let Some(offer_id) = self.offers.close(held.offer).filter(|latest| latest != id) {
            self.records.send(&Event::Rescind { rescind: Rescind { offer_id } });
        }
        Some(held)
    }

    pub async fn decline(&mut self, call: wire::Accept) -> Result<(), Refusal> {
        for id in &call.offer_ids {
            if let Some(held) = self.take_offer(id) {
                self.refuse(held.offer, held.parts.total(), call.filters.span()).await?;
            }
        }
        Ok(())
    }

    async fn refuse(
        &self,
        offer: OfferId,
        seen: Resources,
        refuse: Duration,
    ) -> Result<(), Refusal> {
        let answer = Answer { accept: Accept { offer, launches: Vec::new() }, seen, refuse };
        self.core.gateway_call(ExtensionCall::Answer(answer), 0).await
    }

    /// Sends the new offers, and the grown ones that are due.
    pub async fn show_offers(&mut self, now: Instant) -> Result<(), Refusal> {
        let mut due: Vec<_> = std::mem::take(&mut self.offers.fresh).into_iter().collect();
        due.extend(self.offers.grown.extract_if(.., |&(at, _)| at <= now).map(|(_, offer)| offer));
        for page in due.chunks(PAGE_SIZE).map(<[_]>::to_vec) {
            let read = self.leader.read(move |core, now| {
                Ok(Vec::from_iter(page.into_iter().filter_map(|id| core.offer_details(now, id))))
            });
            let mut offers = Vec::new();
            for details in read.await? {
                let role = self.profile.roles.iter().find(|it| it.name == details.offer.role);
                match role.filter(|role| self.wants(role, &details)).map(|it| it.alias.clone()) {
                    Some(alias) => offers.extend(self.show(details, alias, now)),
                    None => {
                        self.rescind(details.offer.id);
                        self.refuse(details.offer.id, details.offer.resources, limits::TIMEOUT)
                            .await?;
                    }
                }
            }
            if !offers.is_empty() {
                self.records.send(&Event::Offers { offers: wire::Offers { offers } });
                self.inverse.review_soon(self.agent_updates.has_windows());
            }
        }
        Ok(())
    }

    fn wants(&self, role: &Role, OfferDetails { offer, agent, .. }: &OfferDetails) -> bool {
        let has_gpus = agent.info.resources.amounts().get(&ResourceName::gpus()) != 0;
        let is_enough = role.minimums.is_empty()
            || !offer.slots.is_empty()
            || role.minimums.iter().any(|it| it.fits_within(offer.resources.amounts()));
        is_enough
            && (!has_gpus || self.profile.info.can(CapabilityType::GpuResources))
            && role.constraints.allow(&agent.info)
    }

    /// `None` if the framework has already been shown all of it.
    fn show(&mut self, details: OfferDetails, alias: String, now: Instant) -> Option<Offer> {
        let mut message = cluster::offer(&details, self.profile.id.as_str(), self.profile.format());
        let OfferDetails { offer, reserved, .. } = details;
        let parts = Parts::of(&offer.resources, &reserved);
        let shown = self.offers.shown.entry(offer.id).or_default();
        shown.grown = None;
        let mut version = 0;
        if let Some(last) = shown.versions.back() {
            if last.parts == parts {
                return None;
            }
            version = last.version + 1;
            self.records.send(&Event::Rescind { rescind: Rescind { offer_id: last.id() } });
        }
        let held = ShownOffer {
            offer: offer.id,
            version,
            shown_at: now,
            agent: offer.agent,
            role: offer.role,
            parts,
            slots: offer.slots,
        };
        message.id = held.id();
        let executors = offer.executors.iter().filter_map(|id| self.tasks.get(id));
        message.executor_ids = executors.map(|it| Id::of(&it.names.executor)).collect();
        if self.profile.info.can(CapabilityType::MultiRole) {
            message.allocation_info = Some(AllocationInfo { role: Some(alias) });
            for resource in &mut message.resources {
                resource.allocation_info.clone_from(&message.allocation_info);
            }
        }
        if shown.versions.len() == IDS_KEPT {
            shown.versions.pop_front();
        }
        shown.versions.push_back(held);
        Some(message)
    }
}
