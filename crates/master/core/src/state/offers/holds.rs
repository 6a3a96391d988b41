//! How long an offer is safe from other frameworks, and what happens when it is not used.
//!
//! An offer is *held* for a short time (`--offer-hold`). After that it is *rescindable*: it stays
//! valid, but the allocator rescinds it as soon as another framework can use the resources. Its
//! lease (`--offer-lease`) ends it in any case.

use std::time::Duration;

use allot_model::{OfferId, Resources, Time};

use super::Offer;
use crate::io::SessionId;
use crate::state::{State, Timer};
use crate::table::FrameworkKey;

const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// Used only when `Protections::whole_offers` is off. It is the default filter of Mesos.
const LEFTOVER_REFUSED: Duration = Duration::from_secs(5);

/// Rescinded offers of one framework that a late accept can still be matched to.
const EXPIRED_OFFERS: usize = 4096;

impl State {
    pub fn hold_of(&self, framework: FrameworkKey) -> Duration {
        self.frameworks.rows[framework].earned_hold.max(self.settings.offer_hold)
    }

    pub fn hold_ends(&self, offer: &Offer) -> Time {
        let is_penalised = self.agents.rows[offer.agent].penalised_until(offer.framework).is_some();
        let hold = if is_penalised { Duration::ZERO } else { self.hold_of(offer.framework) };
        let hold = if self.protections().holds { hold } else { Duration::MAX };
        let excused = self.frameworks.rows[offer.framework].kept_waiting_at;
        let from = if offer.open { offer.hold_from } else { offer.hold_from.max(excused) };
        (from + hold).min(offer.made_at + self.settings.offer_lease)
    }

    /// Makes the offer rescindable or not, as its hold now requires, and sets its timer.
    pub(super) fn review_hold(&mut self, number: u64) {
        let hold_ends = self.hold_ends(&self.offers.rows[&number]);
        let rescindable = hold_ends <= self.now;
        let offer = self.offers.get_mut(number);
        let next = if rescindable { offer.made_at + self.settings.offer_lease } else { hold_ends };
        self.timers.set(Timer::Offer(number), next);
        if std::mem::replace(&mut offer.rescindable, rescindable) == rescindable {
            return;
        }
        let Offer { agent, member, .. } = *offer;
        let amounts = offer.resources.amounts().clone();
        if rescindable {
            self.offers.rescindable.insert(number);
            self.agents.rows[agent].rescindable += &amounts;
            if !amounts.is_empty() {
                self.resources_returned(agent, member);
            }
        } else {
            self.offers.rescindable.remove(&number);
            self.agents.rows[agent].rescindable -= &amounts;
            self.agent_changed(agent);
        }
    }

    pub fn on_offer_timer(&mut self, number: u64) {
        if self.now < self.offers.rows[&number].made_at + self.settings.offer_lease {
            self.review_hold(number);
        } else {
            self.rescind_unused(number, "its lease ran out");
        }
    }

    /// If a framework launches little on an open offer, the next offer of the rest inherits the old
    /// hold. Otherwise one small launch on each offer would let it keep the whole agent.
    pub fn note_leftover(&mut self, offer: &Offer, left: &Resources, is_little: bool) {
        if !self.protections().whole_offers && !left.is_empty() {
            self.add_filter(offer, left, LEFTOVER_REFUSED);
        }

        self.agents.rows[offer.agent].partly_accepted =
            (offer.open && is_little).then_some((offer.framework, self.now, offer.hold_from));
    }

    /// Rescinds an offer that its framework has had time to use.
    pub fn rescind_unused(&mut self, number: u64, reason: &str) {
        let offer = self.rescind(number, reason);
        self.penalise(&offer);
        let expired = &mut self.frameworks.rows[offer.framework].expired;
        expired.insert(number, offer.made_at);
        if expired.len() > EXPIRED_OFFERS {
            expired.pop_first();
        }
    }

    /// The master is behind with this session's calls, which may include accepts. Rescinding their
    /// offers would only make more work, until the master did nothing else.
    pub fn extend_holds(&mut self, session: SessionId) {
        let Some(framework) = self.framework_on(session) else { return };
        self.frameworks.rows[framework].kept_waiting_at = self.now;
    }

    /// A late accept shows that the framework is slow and not idle, so it gets a longer hold.
    pub fn learn_from_late_accept(&mut self, framework: FrameworkKey, offer: OfferId) {
        let expired = &mut self.frameworks.rows[framework].expired;
        let Some(made_at) =
            (offer.epoch == self.epoch).then(|| expired.remove(&offer.number)).flatten()
        else {
            return;
        };
        let needed = (2 * self.now.since(made_at)).min(LONGEST_HOLD);
        if needed > self.hold_of(framework) {
            self.frameworks.rows[framework].earned_hold = needed;
            self.lift_penalties(framework);
            for number in self.frameworks.rows[framework].offers.clone() {
                self.review_hold(number);
            }
        }
    }
}
