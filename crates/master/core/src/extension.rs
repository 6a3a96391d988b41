//! What the Mesos gateway needs of the core beyond the native calls and listings.

use std::fmt;
use std::time::Duration;

use allot_model::scheduler::{Accept, Offer, TaskRef};
use allot_model::{AgentId, OfferId, Refusal, RefusalKind, Resources, RoleName, TaskId, Time};

use crate::core::Peer;
use crate::figures::OfferEnd;
use crate::table::FrameworkKey;
use crate::views::{AgentView, FrameworkView, PAGE_SIZE, ReservationView, TaskView};
use crate::{Core, SessionId};

#[derive(Clone, Debug)]
pub enum ExtensionCall {
    Answer(Answer),
    /// With a grace period that replaces the task's own.
    Kill(TaskRef, Duration),
    /// Gives an offer back through no fault of the framework's: no filter, and no penalty.
    Return(OfferId),
    /// The framework has launched on an offer that was rescinded, and may need a longer hold.
    Late(OfferId),
}

/// Launches on an offer, if anything, and refuses the rest of it.
#[derive(Clone, Debug)]
pub struct Answer {
    pub accept: Accept,
    /// The offer as the framework knows it. What it has grown by since is not refused.
    pub seen: Resources,
    /// With zero, what a launch leaves is not refused at all.
    pub refuse: Duration,
}

/// Adds to a role's dynamic reservation on an agent, or takes from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservationChange {
    pub role: RoleName,
    pub resources: Resources,
    pub adds: bool,
}

impl fmt::Display for ReservationChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.adds { "reserved" } else { "unreserved" };
        write!(f, "{verb} {} for {}", self.resources, self.role)
    }
}

/// An offer, with what the Mesos API says beyond the native one.
#[derive(Clone, Debug)]
pub struct OfferDetails {
    pub offer: Offer,
    pub agent: AgentView,
    /// The parts of the offer that lie in reservations. The rest of it is unreserved.
    pub reserved: Vec<ReservationView>,
}

impl Core {
    pub(crate) fn on_extension_call(&mut self, session: SessionId, call: ExtensionCall) {
        let Some(&Peer::Framework(framework)) = self.sessions.get(&session) else { return };
        match call {
            ExtensionCall::Answer(answer) => self.answer_offer(framework, answer),
            ExtensionCall::Kill(task, grace) => self.kill_within(framework, task, grace),
            ExtensionCall::Late(offer) => self.learn_from_late_accept(framework, offer),
            ExtensionCall::Return(offer) => self.return_offer(framework, offer),
        }
    }

    fn return_offer(&mut self, framework: FrameworkKey, id: OfferId) {
        if let Some(number) = self.offer_of(framework, id) {
            let offer = self.close_offer(number);
            self.observe_end(&offer, OfferEnd::Declined);
        }
    }

    fn answer_offer(&mut self, framework: FrameworkKey, Answer { accept, seen, refuse }: Answer) {
        if accept.launches.is_empty() {
            let Some(number) = self.offer_of(framework, accept.offer) else { return };
            let offer = self.close_offer(number);
            self.observe_end(&offer, OfferEnd::Declined);
            self.filter(&offer, &seen, refuse);
            self.penalise(&offer);
        } else if let Some((offer, left)) = self.spend_offer(framework, accept) {
            let refused = seen.without(&offer.resources.without(&left));
            if !refuse.is_zero() && !refused.is_empty() {
                self.filter(&offer, &refused, refuse);
            }
        }
    }

    /// The launches stand even if the changes are refused.
    pub(crate) fn answer_and_reserve(
        &mut self,
        session: SessionId,
        Answer { accept, .. }: Answer,
        changes: &[ReservationChange],
    ) -> Result<AgentId, Refusal> {
        let id = accept.offer;
        let expired =
            || Refusal::new(RefusalKind::NotFound, format!("offer {id} is no longer valid"));
        let Some(&Peer::Framework(framework)) = self.sessions.get(&session) else {
            return Err(expired());
        };
        let Some(number) = self.offer_of(framework, id) else {
            self.accept(framework, accept);
            return Err(expired());
        };
        let agent = self.agents.rows[self.offers.rows[&number].agent].info.id.clone();
        // What is reserved may be what is launched on, so it is judged while it is still on offer.
        let planned = self.plan_reservations(&agent, changes);
        match accept.launches.is_empty() {
            true => self.return_offer(framework, id),
            false => self.accept(framework, accept),
        }
        self.apply_reservation_plan(&agent, planned?).map(|()| agent)
    }

    /// `None` once the offer has ended.
    pub fn offer_details(&self, now: Time, id: OfferId) -> Option<OfferDetails> {
        let offer = self.offers.rows.get(&id.number).filter(|_| id.epoch == self.epoch)?;
        let (host, agent) = (&self.agents.rows[offer.agent], self.agent_view(offer.agent, now));
        let idle = self.idle_reservations(host, |other| other.member == offer.member);
        let (mut left, mut reserved) = (offer.resources.clone(), Vec::new());
        for (whole, mut idle) in host.reserved.iter().zip(idle) {
            let is_open_to_it = self.accounts.is_within(offer.member, whole.role);
            let role = &self.accounts[whole.role].role;
            for part in agent.reservations.iter().filter(|it| is_open_to_it && it.role == *role) {
                let present = left.pick_up_to(&part.resources);
                let resources = present.pick_up_to(&idle.clone().into());
                idle = idle.beyond(resources.amounts());
                left -= &resources;
                if !resources.is_empty() {
                    reserved.push(ReservationView { resources, ..part.clone() });
                }
            }
        }
        Some(OfferDetails { offer: self.describe_offer(id.number, now), agent, reserved })
    }

    pub fn agent_with_id(&self, now: Time, id: &AgentId) -> Option<AgentView> {
        self.agents.by_id.get(id).map(|&agent| self.agent_view(agent, now))
    }

    /// Leaves out one that is removed.
    pub fn framework_with_name(&self, name: &str) -> Option<FrameworkView> {
        self.frameworks.by_name.get(name).map(|&framework| self.framework_view(framework))
    }

    /// A page of the framework's tasks that are alive or whose end it has not acknowledged.
    pub fn tracked_tasks(&self, framework: &str, after: Option<&TaskId>) -> Vec<TaskView> {
        use std::ops::Bound::{Excluded, Unbounded};
        let Some(&framework) = self.frameworks.by_name.get(framework) else { return Vec::new() };
        let range = (after.map_or(Unbounded, Excluded), Unbounded);
        let ids = self.frameworks.rows[framework].tasks.range::<TaskId, _>(range).take(PAGE_SIZE);
        ids.map(|id| self.tasks.rows[id].as_ref().into()).collect()
    }
}
