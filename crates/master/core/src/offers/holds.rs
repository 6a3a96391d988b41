//! For how long an offer is safe, and what follows when it is not used.
//!
//! An offer is held for a short while, and is then ripe: any other framework that wants it takes
//! it. The lease ends it in any case.

use std::time::Duration;

use allot_model::{OfferId, Resources, Time};

use super::Offer;
use crate::Core;
use crate::allocator::dominant_share;
use crate::table::FrameworkKey;
use crate::timers::Timer;

const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// Only without the protection of whole offers. It is the default refusal of Mesos.
const LEFTOVER_REFUSED: Duration = Duration::from_secs(5);

/// Rescinded offers of one framework that a late accept can still be matched to.
const EXPIRED_OFFERS: usize = 4096;

impl Core {
    pub(crate) fn hold_of(&self, framework: FrameworkKey) -> Duration {
        self.frameworks.rows[framework].earned_hold.max(self.settings.offer_hold)
    }

    pub(crate) fn hold_ends(&self, offer: &Offer) -> Time {
        let is_penalised = self.agents.rows[offer.agent].penalised_until(offer.framework).is_some();
        let hold = if is_penalised { Duration::ZERO } else { self.hold_of(offer.framework) };
        let hold = if self.settings.protections.holds { hold } else { Duration::MAX };
        let excused = self.frameworks.rows[offer.framework].kept_waiting_at;
        let from = if offer.open { offer.hold_from } else { offer.hold_from.max(excused) };
        (from + hold).min(offer.made_at + self.settings.offer_lease)
    }

    /// Makes the offer ripe or not, as its hold now requires, and sets its timer.
    pub(super) fn review_hold(&mut self, number: u64) {
        let hold_ends = self.hold_ends(&self.offers.rows[&number]);
        let rescindable = hold_ends <= self.now;
        let offer = self.offers.get_mut(number);
        let next = if rescindable { offer.made_at + self.settings.offer_lease } else { hold_ends };
        self.timers.set(Timer::Offer(number), next);
        if std::mem::replace(&mut offer.rescindable, rescindable) == rescindable {
            return;
        }
        let (agent, member, amounts) =
            (offer.agent, offer.member, offer.resources.amounts().clone());
        if rescindable {
            self.offers.rescindable.insert(number);
            self.agents.rows[agent].rescindable += &amounts;
            if !amounts.is_empty() {
                self.came_free(agent, member);
            }
        } else {
            self.offers.rescindable.remove(&number);
            self.agents.rows[agent].rescindable -= &amounts;
            self.agent_changed(agent);
        }
    }

    pub(crate) fn on_offer_timer(&mut self, number: u64) {
        if self.now < self.offers.rows[&number].made_at + self.settings.offer_lease {
            self.review_hold(number);
        } else {
            self.rescind_unused(number, "its lease ran out");
        }
    }

    /// One small launch from each open offer must not buy a new hold on all the rest.
    pub(crate) fn note_leftover(&mut self, offer: &Offer, left: &Resources) {
        if !self.settings.protections.whole_offers && !left.is_empty() {
            self.filter(offer, left, LEFTOVER_REFUSED);
        }
        let is_little = dominant_share(
            &offer.resources.amounts().beyond(left.amounts()),
            offer.resources.amounts(),
        ) < 0.5;
        self.agents.rows[offer.agent].partly_accepted =
            (offer.open && is_little).then_some((offer.framework, self.now, offer.hold_from));
    }

    /// Rescinds an offer that its framework has had time to use.
    pub(crate) fn rescind_unused(&mut self, number: u64, reason: &str) {
        let offer = self.rescind(number, reason);
        self.penalise(&offer);
        let expired = &mut self.frameworks.rows[offer.framework].expired;
        expired.insert(number, offer.made_at);
        if expired.len() > EXPIRED_OFFERS {
            expired.pop_first();
        }
    }

    /// Its accepts may be among the calls that wait. Rescinding their offers would only make more
    /// work for a master that is behind already, until it did nothing else.
    pub(crate) fn extend_holds(&mut self, framework: FrameworkKey) {
        self.frameworks.rows[framework].kept_waiting_at = self.now;
    }

    /// A framework that is slow, and not idle, gets the time that it needs.
    pub(crate) fn learn_from_late_accept(&mut self, framework: FrameworkKey, offer: OfferId) {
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
