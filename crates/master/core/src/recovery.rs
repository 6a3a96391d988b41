//! Builds the core from stored records. Damage is reported, never skipped.

use std::sync::Arc;

use allot_model::records::{Progress, Record, RecordKey};
use allot_model::{ClusterId, Epoch, Time};

use crate::tasks::Task;
use crate::timers::Timer;
use crate::{Core, Settings};

/// The stored records contradict each other.
#[derive(Debug, thiserror::Error)]
#[error("the stored state is damaged: {what} has no {missing} record")]
pub struct RecoveryError {
    what: String,
    missing: &'static str,
}

fn unlaunched(progress: &Progress) -> RecoveryError {
    RecoveryError { what: format!("task {}", progress.latest.task), missing: "launch" }
}

impl Core {
    /// A core that knows what `records` hold, in any order, and has no connections.
    ///
    /// Every timeout starts afresh, since nobody is to blame for the master's absence.
    pub fn recover(
        settings: Settings,
        cluster: ClusterId,
        epoch: Epoch,
        now: Time,
        records: Vec<Record>,
    ) -> Result<Self, RecoveryError> {
        let mut core = Self::empty(settings, cluster, epoch, now);
        core.revoker.mode = core.settings.revocation;
        let (mut tasks, mut revocations) = (Vec::new(), Vec::new());
        let (mut progresses, mut notes) = (Vec::new(), Vec::new());
        for record in records {
            match record {
                Record::Agent(info) => {
                    let agent = core.agents.add(info, now);
                    core.agents.set_awaited(agent, true);
                    core.agents.rows[agent].expected = true;
                    core.count_agent(agent);
                    core.timers.set(Timer::Silence(agent), now + core.settings.agent_timeout);
                }
                Record::Framework(record) => {
                    let timeout = record.info.failover_timeout.max(core.settings.agent_timeout);
                    let is_awaited = !record.removed;
                    core.principals.change(record.principal.as_ref(), |it| it.frameworks += 1);
                    let framework = core.frameworks.add(record);
                    if is_awaited {
                        core.timers.set(Timer::Failover(framework), now + timeout);
                    }
                }
                Record::Task(mut record) => {
                    // The clock of an earlier master may have been ahead.
                    if now < record.launched_at {
                        Arc::make_mut(&mut record).launched_at = now;
                    }
                    tasks.push(record);
                }
                Record::Role(role, settings) => {
                    let account = core.accounts.open_role(&role);
                    core.accounts.configure(account, settings);
                }
                Record::Reservation(record) => {
                    let agent = core.agents.by_id.get(&record.agent).copied();
                    core.add_dynamic(record);
                    agent.into_iter().for_each(|agent| core.reapply_reservations(agent));
                }
                Record::Note(framework, key, value) => notes.push((framework, key, value)),
                Record::Revocation(mut record) => {
                    record.signal_at = record.signal_at.min(now + core.settings.notice());
                    revocations.push(*record);
                }
                Record::Maintenance(agent, it) => drop(core.agents.maintenance.insert(agent, it)),
                Record::RevocationMode { chosen, configured }
                    if configured == core.settings.revocation =>
                {
                    core.revoker.mode = chosen
                }
                Record::RevocationMode { .. } => core.gate.delete(RecordKey::RevocationMode),
                Record::Restore(restore) => core.restore = Some(restore),
                Record::Token(token) => core.agents.credentials.recover(*token),
                Record::Progress(progress) => progresses.push(progress),
            }
        }
        for (id, key, value) in notes {
            let orphan =
                || RecoveryError { what: format!("note {key} of {id}"), missing: "framework" };
            let framework = *core.frameworks.by_id.get(&id).ok_or_else(orphan)?;
            core.frameworks.rows[framework].note_bytes += value.len();
            core.frameworks.rows[framework].notes.insert(key, value);
        }
        // A store gives both in this order, so sorting costs one pass.
        tasks.sort_by(|a, b| a.spec.id.cmp(&b.spec.id));
        progresses.sort_by(|a, b| a.latest.task.cmp(&b.latest.task));
        let mut progresses = progresses.into_iter().peekable();
        core.tasks.rows.reserve(tasks.len());
        let mut history = Vec::new();
        for record in tasks {
            let (id, mut task) = (record.spec.id.clone(), Task::new(record));
            if let Some(progress) = progresses.next_if(|it| it.latest.task <= id) {
                if progress.latest.task != id {
                    return Err(unlaunched(&progress));
                }
                task.progress = *progress;
            }
            if task.is_fully_acknowledged() {
                history.push((task.progress.latest.time, id));
                core.tasks.add(task);
            } else {
                core.recover_task(task)
                    .map_err(|missing| RecoveryError { what: format!("task {id}"), missing })?;
            }
        }
        if let Some(progress) = progresses.next() {
            return Err(unlaunched(&progress));
        }
        for record in revocations {
            let orphan =
                || RecoveryError { what: format!("revocation {}", record.id), missing: "agent" };
            let agent = *core.agents.by_id.get(&record.agent).ok_or_else(orphan)?;
            core.recover_revocation(agent, record);
        }
        let maintained = core.agents.maintenance.keys().filter_map(|id| core.agents.by_id.get(id));
        for agent in maintained.copied().collect::<Vec<_>>() {
            core.follow_maintenance(agent);
        }
        history.sort();
        core.tasks.history = history.into_iter().map(|(_, id)| id).collect();
        core.trim_history();
        core.resume_restore();
        Ok(core)
    }

    fn recover_task(&mut self, task: Task) -> Result<(), &'static str> {
        let framework = *self.frameworks.by_id.get(&task.record.framework).ok_or("framework")?;
        let agent = match task.state().is_ended() {
            true => None,
            false => Some(*self.agents.by_id.get(&task.record.agent).ok_or("agent")?),
        };
        self.track(task, framework, agent);
        Ok(())
    }
}
