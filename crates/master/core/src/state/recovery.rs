//! Builds the state from stored records. Records that contradict each other are an error.

use std::sync::Arc;

use allot_model::records::{Progress, Record, RecordKey};
use allot_model::{ClusterId, Epoch, Time};

use super::State;
use super::tasks::Task;
use super::timers::Timer;
use crate::settings::Settings;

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

impl State {
    pub fn recover(
        settings: Settings,
        cluster: ClusterId,
        epoch: Epoch,
        now: Time,
        records: Vec<Record>,
    ) -> Result<Self, RecoveryError> {
        let mut state = Self::empty(settings, cluster, epoch, now);
        let mut tasks = Vec::new();
        let mut progresses = Vec::new();
        let mut revocations = Vec::new();
        let mut notes = Vec::new();
        let mut volumes = Vec::new();
        for record in records {
            match record {
                Record::Agent(info) => {
                    let agent = state.agents.add(info, now);
                    state.agents.set_awaited(agent, true);
                    state.agents.rows[agent].must_reregister = true;
                    state.count_agent(agent);
                    state.timers.set(Timer::Silence(agent), now + state.settings.agent_timeout);
                }
                Record::Framework(record) => _ = state.await_framework(record),
                Record::Task(mut record) => {
                    // The clock of an earlier master may have been ahead.
                    if now < record.launched_at {
                        Arc::make_mut(&mut record).launched_at = now;
                    }
                    tasks.push(record);
                }
                Record::Role(role, settings) => {
                    let account = state.accounts.open_role(&role);
                    state.accounts.configure(account, settings);
                }
                Record::Reservation(record) => {
                    let agent = state.agents.by_id.get(&record.agent).copied();
                    state.add_dynamic(record);
                    agent.into_iter().for_each(|agent| state.reapply_reservations(agent));
                }
                Record::Note(framework, key, value) => notes.push((framework, key, value)),
                Record::Secret(secret) => state.secrets.put(secret),
                Record::Revocation(mut record) => {
                    record.signal_at = record.signal_at.min(now + state.settings.notice());
                    revocations.push(*record);
                }
                Record::Maintenance(agent, it) => drop(state.agents.maintenance.insert(agent, it)),
                Record::RevocationMode { chosen, configured }
                    if configured == state.settings.revocation =>
                {
                    state.revocations.mode = chosen
                }
                Record::RevocationMode { .. } => state.gate.delete(RecordKey::RevocationMode),
                Record::Volume(volume) => volumes.push(*volume),
                Record::Restore(restore) => state.restore = Some(restore),
                Record::Token(token) => {
                    state.principals.note_token(&token);
                    state.agents.credentials.recover(*token);
                }
                Record::Progress(progress) => progresses.push(progress),
            }
        }
        volumes.into_iter().for_each(|volume| state.insert_volume(volume));
        for (id, key, value) in notes {
            let orphan =
                || RecoveryError { what: format!("note {key} of {id}"), missing: "framework" };
            let framework = *state.frameworks.by_id.get(&id).ok_or_else(orphan)?;
            state.frameworks.rows[framework].note_bytes += value.len();
            state.frameworks.rows[framework].notes.insert(key, value);
        }
        // A store returns both in this order, so sorting takes one pass.
        tasks.sort_by(|a, b| a.spec.id.cmp(&b.spec.id));
        progresses.sort_by(|a, b| a.latest.task.cmp(&b.latest.task));
        let mut progresses = progresses.into_iter().peekable();
        state.tasks.rows.reserve(tasks.len());
        let mut history = Vec::new();
        for record in tasks {
            let id = record.spec.id.clone();
            let mut task = Task::new(record);
            if let Some(progress) = progresses.next_if(|it| it.latest.task <= id) {
                if progress.latest.task != id {
                    return Err(unlaunched(&progress));
                }
                task.progress = *progress;
            }
            if task.is_fully_acknowledged() {
                history.push((task.progress.latest.time, id));
                state.tasks.add(task);
            } else {
                state
                    .recover_task(task)
                    .map_err(|missing| RecoveryError { what: format!("task {id}"), missing })?;
            }
        }
        if let Some(progress) = progresses.next() {
            return Err(unlaunched(&progress));
        }
        for record in revocations {
            let orphan =
                || RecoveryError { what: format!("revocation {}", record.id), missing: "agent" };
            let agent = *state.agents.by_id.get(&record.agent).ok_or_else(orphan)?;
            state.recover_revocation(agent, record);
        }

        history.sort();
        history.iter().for_each(|(_, id)| state.tasks.history.push(&state.tasks.rows[id].record));
        state.trim_history();
        state.resume_restore();
        Ok(state)
    }

    fn recover_task(&mut self, task: Task) -> Result<(), &'static str> {
        let framework = *self.frameworks.by_id.get(&task.record.framework).ok_or("framework")?;
        let agent = if task.state().is_ended() {
            None
        } else {
            Some(*self.agents.by_id.get(&task.record.agent).ok_or("agent")?)
        };
        self.track(task, framework, agent);
        Ok(())
    }
}
