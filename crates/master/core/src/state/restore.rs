//! The phases of a master that was restored from a backup, and so knows less than its peers do.
//!
//! 1. *Reconciling*: agents report what they run. Frameworks cannot connect yet, so that none is
//!    told that a running task is gone.
//! 2. *Adopting*: frameworks may connect. Unknown tasks on late agents are still adopted, for as
//!    long as it takes to declare an agent lost.
//! 3. *Over*: an unknown task is killed. No task is given up before this phase, so a task that was
//!    reported lost is never adopted later.

use allot_model::records::{Change, Record, RecordKey, Restore, RestorePhase, TaskRecord};
use allot_model::{Epoch, FrameworkId, InstanceId, MaintenanceKind, Refusal, RefusalKind};

use super::State;
use super::timers::Timer;

/// No task gets this many updates for each epoch. See `sequence_floor`.
const UPDATES_PER_EPOCH: u64 = 1000;

/// Stands for whichever instance ran a framework last, which a backup cannot know.
pub(crate) fn any_instance() -> InstanceId {
    "@restored".parse().expect("a valid id")
}

/// The changes to make to a backup's records before a master starts on them. `epoch` must be above
/// every epoch that the cluster has had, and below the new master's.
///
/// A revocation or a drain in the backup may have been called off since, so neither may kill
/// anything. Revocations are dropped, and drains become cordons.
pub fn restoration(records: &[Record], epoch: Epoch) -> Vec<Change> {
    let amend = |record: &Record| match record.clone() {
        Record::Framework(mut framework) => {
            framework.instance = any_instance();
            Some(Change::Put(Record::Framework(framework)))
        }
        Record::Revocation(it) => Some(Change::Delete(RecordKey::Revocation(it.agent))),
        Record::Maintenance(agent, mut it) if matches!(it.kind, MaintenanceKind::Drain { .. }) => {
            it.kind = MaintenanceKind::Cordon;
            Some(Change::Put(Record::Maintenance(agent, it)))
        }
        _ => None,
    };
    let restore = Record::Restore(Restore { epoch, phase: RestorePhase::Reconciling });
    records.iter().filter_map(amend).chain([Change::Put(restore)]).collect()
}

impl State {
    pub(super) fn is_reconciling(&self) -> bool {
        self.restore.is_some_and(|it| it.phase == RestorePhase::Reconciling)
    }

    /// Whether unknown tasks are adopted. Once this is over, it does not begin again.
    pub fn is_adopting(&self) -> bool {
        self.restore.is_some_and(|it| it.phase != RestorePhase::Over)
    }

    /// Whether more may have happened to the task than its records say.
    pub fn predates_restore(&self, task: &TaskRecord) -> bool {
        self.restore.is_some_and(|it| task.offer.epoch < it.epoch)
    }

    /// Whether a framework with this id may have been created after the backup was saved.
    pub fn may_adopt(&self, id: &FrameworkId) -> bool {
        let made_in = id.number().map(|(epoch, _)| epoch);
        self.is_adopting() && made_in.zip(self.restore).is_some_and(|(made, it)| made < it.epoch)
    }

    /// The task's next update is numbered above this, and so above any that the backup lacks.
    pub(super) fn sequence_floor(&self, task: &TaskRecord) -> u64 {
        let restore = self.restore.filter(|_| self.predates_restore(task));
        restore.map_or(0, |it| it.epoch.0.saturating_mul(UPDATES_PER_EPOCH).min(u64::MAX / 2))
    }

    pub fn check_not_reconciling(&self) -> Result<(), Refusal> {
        if !self.is_reconciling() {
            return Ok(());
        }
        let message = format!(
            "the master was restored from a backup, and is waiting for its agents to say what they \
             run; try again in {:?}, if not sooner",
            self.settings.agent_timeout
        );
        Err(Refusal::new(RefusalKind::Busy, message))
    }

    /// Continues a restore after recovery. Its timeouts start again.
    pub(super) fn resume_restore(&mut self) {
        if self.is_adopting() {
            self.timers.set(Timer::Adoption, self.now + self.settings.lost_after);
        }
        if self.is_reconciling() {
            // Agents that the backup lacks cannot be awaited by name, so always wait a little.
            self.timers
                .set(Timer::Reconciliation, self.now + 2 * self.settings.heartbeat_interval());
            let message = "the master was restored from a backup, and waits for its agents to \
                           report their tasks";
            self.log_master("restored", message.into());
        }
    }

    pub fn review_reconciliation(&mut self) {
        if self.agents.awaited > 0 || self.now < self.agents.timeouts_paused_until {
            return self
                .timers
                .set(Timer::Reconciliation, self.now + self.settings.heartbeat_interval() / 5);
        }
        self.enter_phase(RestorePhase::Adopting);
        self.frameworks.timeouts_paused_until = self.now + self.settings.agent_timeout;
        let message = format!(
            "frameworks may connect again; connected agents: {}, live tasks: {}",
            self.agents.connected, self.tasks.live
        );
        self.log_master("stock_taken", message);
    }

    pub fn review_adoption(&mut self) {
        let has_overdue_agents = !self.agents.losses.overdue.is_empty();
        if self.is_reconciling()
            || has_overdue_agents
            || self.now < self.agents.timeouts_paused_until
        {
            self.timers.set(Timer::Adoption, self.now + self.settings.heartbeat_interval());
        } else {
            self.end_adoption();
        }
    }

    pub(super) fn end_adoption(&mut self) {
        if !self.is_adopting() {
            return;
        }
        self.timers.cancel(Timer::Reconciliation);
        self.timers.cancel(Timer::Adoption);
        self.enter_phase(RestorePhase::Over);
        self.review_all_volume_demands();
        for framework in self.frameworks.by_id.values().copied().collect::<Vec<_>>() {
            self.forget_framework_if_done(framework);
        }
        let message = "the restore is over; from now on an unknown task is killed";
        self.log_master("restore_over", message.into());
    }

    fn enter_phase(&mut self, phase: RestorePhase) {
        if let Some(restore) = &mut self.restore {
            restore.phase = phase;
            self.gate.put(Record::Restore(*restore));
        }
    }
}
