//! The master's own absence, which counts against nobody.

use std::time::Duration;

use crate::Core;
use crate::timers::Timer;

impl Core {
    /// `unseen` is the part of `span` that the core's clock has counted.
    pub(crate) fn on_pause(&mut self, span: Duration, unseen: Duration) {
        // Peers hang up after three silent intervals, of which one may have passed already.
        let is_long = span >= 2 * self.settings.heartbeat_interval();
        for agent in self.agents.by_id.values() {
            let row = &mut self.agents.rows[*agent];
            row.last_heard = row.last_heard + unseen;
            row.expected |= is_long;
        }
        self.timers.postpone(unseen, |timer| {
            matches!(
                timer,
                Timer::Failover(_) | Timer::Revocation(_) | Timer::Reconciliation | Timer::Adoption
            )
        });
        for number in self.offers.rows.keys().copied().collect::<Vec<_>>() {
            let offer = self.offers.get_mut(number);
            (offer.made_at, offer.hold_from) = (offer.made_at + unseen, offer.hold_from + unseen);
        }
        if is_long {
            let timeout = self.settings.agent_timeout;
            self.extend_agent_grace(timeout);
            self.frameworks.grace_until = self.frameworks.grace_until.max(self.now + timeout);
            let message = format!(
                "the master did not run for {:.1} s, and gives everyone {timeout:?} to come back",
                span.as_secs_f64()
            );
            self.log_master("paused", message);
        }
    }
}
