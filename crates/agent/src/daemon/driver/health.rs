//! The driver's part in health: which tasks are checked, and the probes that bypass the ledger.

use allot_model::{Outcome, Reason, TaskStatus};

use super::Driver;
use crate::daemon::health::launches::is_probe;
use crate::daemon::health::machine::MachineCheck;
use crate::host::condition::Conditions;
use crate::runtime::supervisor::wire::{Notice, Request};
use crate::tasks::launcher::Rejection;

/// Turns away a launch that was on its way when the agent was set aside.
pub(super) fn admit(conditions: &Conditions) -> Result<(), Rejection> {
    let Some(why) = conditions.why_set_aside() else { return Ok(()) };
    let why = format!("the agent is set aside: {why}");
    Err(Rejection::new(Outcome::Dropped, Reason::AgentFault, why))
}

impl Driver {
    /// Resumes the checks of the tasks that an earlier agent left, and begins the machine's.
    pub async fn watch_health(&mut self, machine: Option<MachineCheck>) {
        for (id, record) in self.parts.ledger.checked() {
            self.checks.start(id, record);
        }
        if let Some(check) = machine {
            check.start(self.parts.conditions.clone(), &mut self.machine_check).await;
        }
    }

    pub(super) fn follow_with_checks(&mut self, status: &TaskStatus) {
        match self.parts.ledger.checked_record(&status.task) {
            Some(record) => self.checks.start(&status.task, record),
            None => self.checks.stop(&status.task),
        }
    }

    /// A supervisor that cannot contain tasks changes to this program once none is still starting.
    pub(super) fn await_upgrade(&mut self, is_outdated: bool) {
        let why =
            "the supervisor of an earlier release cannot contain tasks, and has yet to upgrade";
        let is_needed = is_outdated && self.parts.launcher.containing.is_some();
        self.parts.conditions.set_aside("supervisor", is_needed.then(|| why.into()));
    }

    pub(super) fn probe_launches(&mut self) {
        if let Some(request) = self.launches.on_due(&self.parts.launcher) {
            self.supervisor.send(request);
        }
    }

    /// Learns from a notice how launches fare. Returns whether the ledger has no use for it.
    pub(super) fn concerns_only_a_probe(&mut self, notice: &Notice) -> bool {
        match notice {
            Notice::Ended(end)
                if is_probe(&end.id) && self.parts.ledger.has_ended(&end.id).is_none() =>
            {
                self.launches.probe_ended(end);
                self.supervisor.send(Request::Forget(end.id.clone()));
                self.parts.ledger.effects.discard.extend(end.id.parse());
                return true;
            }
            Notice::Ended(end) => self.launches.task_ended(end),
            Notice::Holding(_) => self.launches.supervisor_arrived(),
            _ => {}
        }
        false
    }
}
