//! Irregularities of time: a wall clock that is set, and a master that is paused.
//!
//! The core's time starts at the wall clock's time and then runs steadily. The next master counts
//! from the wall clock again, so drains are stored in wall-clock time. Otherwise setting the clock
//! would make a deadline come early or late after a restart.
//!
//! Time during which the master did not run counts against no agent, framework or offer.

use std::time::Duration;

use allot_model::records::Record;
use allot_model::{AgentId, DrainWindow, Maintenance, MaintenanceKind, Time};

use super::State;
use super::timers::Timer;

/// One moment, in the core's time and by the wall clock.
#[derive(Clone, Copy, Default)]
pub(crate) struct WallClock {
    core: Time,
    wall: Time,
}

impl WallClock {
    fn at(self, time: Time) -> Time {
        let micros = time.as_micros().saturating_add(self.wall.as_micros());
        Time::from_micros(micros.saturating_sub(self.core.as_micros()))
    }

    fn convert(self, DrainWindow { start, deadline, .. }: &mut DrainWindow, now: Time) {
        if let Some(deadline) = deadline {
            *start = self.at(*start);
            *deadline = self.at(*deadline);
        } else if *start <= now {
            // The start may be a date that an operator gave. Move it only enough to keep it past.
            *start = self.at(now).min(*start);
        }
    }
}

impl State {
    pub(super) fn wall_now(&self) -> Time {
        self.wall_clock.at(self.now)
    }

    pub fn on_wall_clock(&mut self, wall: Time) {
        self.wall_clock = WallClock { core: self.now, wall };
        let all = self.agents.maintenance.iter();
        let drains = all.filter(|(_, it)| matches!(it.kind, MaintenanceKind::Drain(_)));
        for (id, it) in drains.map(|(id, it)| (id.clone(), it.clone())).collect::<Vec<_>>() {
            self.store_maintenance(id, it);
        }
    }

    pub(super) fn store_maintenance(&mut self, agent: AgentId, mut maintenance: Maintenance) {
        if let MaintenanceKind::Drain(window) = &mut maintenance.kind {
            self.wall_clock.convert(window, self.now);
        }
        self.gate.put(Record::Maintenance(agent, maintenance));
    }

    /// `unseen` is the part of `span` by which the core's clock has advanced.
    pub fn on_pause(&mut self, span: Duration, unseen: Duration) {
        // Peers hang up after three silent intervals, of which one may have passed already.
        let is_long = span >= 2 * self.settings.heartbeat_interval();
        for agent in self.agents.by_id.values() {
            let row = &mut self.agents.rows[*agent];
            row.last_heard = row.last_heard + unseen;
            row.must_reregister |= is_long;
        }
        self.timers.postpone(unseen, |timer| {
            matches!(
                timer,
                Timer::Failover(_)
                    | Timer::Revocation(_)
                    | Timer::StartBy(_)
                    | Timer::Reconciliation
                    | Timer::Adoption
            )
        });
        for offer in self.offers.rows.values_mut() {
            offer.made_at = offer.made_at + unseen;
            offer.hold_from = offer.hold_from + unseen;
        }
        self.claims.postpone(unseen);
        if is_long {
            let timeout = self.settings.agent_timeout;
            self.pause_agent_timeouts(timeout);
            self.frameworks.timeouts_paused_until =
                self.frameworks.timeouts_paused_until.max(self.now + timeout);
            let message = format!(
                "the master did not run for {:.1} s, and gives everyone {timeout:?} to come back",
                span.as_secs_f64()
            );
            self.log_master("paused", message);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_that_has_begun_stays_begun_when_the_clock_is_set_back() {
        let at = Time::from_micros;
        let clock = WallClock { core: at(1000), wall: at(100) };
        let stored_start = |start| {
            let mut window = DrainWindow { start: at(start), deadline: None, expected_end: None };
            clock.convert(&mut window, at(1010));
            window.start.as_micros()
        };
        assert_eq!([50, 1005, 2000].map(stored_start), [50, 110, 2000]);
    }
}
