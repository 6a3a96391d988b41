//! The scenario's failures, as they begin and end.

use std::time::Duration;

use allot_core::{Command, Input, MaintenanceAction};
use allot_model::Epoch;

use super::event_queue::SimEvent;
use super::{World, start_core};
use crate::scenario::FailureKind;

impl World<'_> {
    pub(super) fn begin_failure(&mut self, failure: usize) {
        let it = &self.scenario.failures[failure];
        self.last_progress = self.now;
        match it.kind {
            FailureKind::Crash | FailureKind::Partition => {
                for &agent in &it.agents {
                    self.disconnect(agent);
                    if it.kind == FailureKind::Crash {
                        self.lose_processes(agent);
                    }
                }
            }
            FailureKind::Drain { deadline } => {
                let drain = MaintenanceAction::Drain { start_in: Duration::ZERO, deadline };
                if !self.maintain(&it.agents, drain) {
                    return self.retry_later(SimEvent::Failure(failure));
                }
            }
            FailureKind::Master => self.stop_master(),
        }
        if let Some(lasts) = it.lasts {
            self.events.set(self.now + lasts, SimEvent::Recovery(failure));
        }
    }

    pub(super) fn end_failure(&mut self, failure: usize) {
        let it = &self.scenario.failures[failure];
        self.last_progress = self.now;
        match it.kind {
            FailureKind::Crash | FailureKind::Partition => {
                it.agents.iter().for_each(|&agent| self.join(agent));
            }
            FailureKind::Drain { .. } if self.maintain(&it.agents, MaintenanceAction::Activate) => {
            }
            FailureKind::Drain { .. } => self.retry_later(SimEvent::Recovery(failure)),
            FailureKind::Master => self.start_master(),
        }
    }

    /// An operator who finds the master down tries again.
    fn retry_later(&mut self, event: SimEvent) {
        self.events.set(self.now + Duration::from_secs(1), event);
    }

    /// Skips agents that the master does not know. Returns false if the master is down.
    fn maintain(&mut self, agents: &[usize], action: MaintenanceAction) -> bool {
        for &agent in agents {
            let agents = vec![self.agents[agent].info.id.to_string()];
            let command = Command::SetMaintenance { agents, action, reason: String::new() };
            self.tell_core(Input::Operator(super::OPTIONAL, command));
        }
        self.outages == 0
    }

    /// A clean stop: pending changes are committed and their replies delivered first.
    fn stop_master(&mut self) {
        loop {
            self.run_until_idle();
            let written = self.written;
            self.tell_core(Input::Committed(written));
            self.run_until_idle();
            if self.written == written {
                break;
            }
        }
        self.outages += 1;
        self.agents.iter_mut().for_each(|it| it.session = None);
        for it in &mut self.frameworks {
            it.session = None;
            it.offers.clear();
        }
    }

    fn start_master(&mut self) {
        self.outages -= 1;
        if self.outages != 0 {
            return;
        }
        let records = self.stored.iter().flat_map(|it| it.values()).cloned().collect();
        self.epoch = Epoch(self.epoch.0 + 1);
        self.core = start_core(self.scenario, self.epoch, self.now, records);
        (self.written, self.is_committing) = (0, false);
        (0..self.agents.len()).for_each(|agent| self.register(agent));
        for framework in 0..self.frameworks.len() {
            if self.frameworks[framework].has_started {
                self.subscribe(framework);
            }
        }
    }
}
