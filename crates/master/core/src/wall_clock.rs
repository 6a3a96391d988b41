//! Stores drains by the wall clock, from which the next master counts.
//!
//! The core's time starts at the wall clock's and then runs steadily. If the clock is set meanwhile,
//! a deadline stored in the core's time would come early or late after a restart.

use allot_model::records::Record;
use allot_model::{AgentId, DrainWindow, Maintenance, MaintenanceKind, Time};

use crate::Core;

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
            // It may be a schedule's own date, so it moves only as far as needed to stay begun.
            *start = self.at(now).min(*start);
        }
    }
}

impl Core {
    pub(crate) fn wall_now(&self) -> Time {
        self.wall_clock.at(self.now)
    }

    pub(crate) fn on_wall_clock(&mut self, wall: Time) {
        self.wall_clock = WallClock { core: self.now, wall };
        let all = self.agents.maintenance.iter();
        let drains = all.filter(|(_, it)| matches!(it.kind, MaintenanceKind::Drain(_)));
        for (id, it) in drains.map(|(id, it)| (id.clone(), it.clone())).collect::<Vec<_>>() {
            self.store_maintenance(id, it);
        }
    }

    pub(crate) fn store_maintenance(&mut self, agent: AgentId, mut maintenance: Maintenance) {
        if let MaintenanceKind::Drain(window) = &mut maintenance.kind {
            self.wall_clock.convert(window, self.now);
        }
        self.gate.put(Record::Maintenance(agent, maintenance));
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
