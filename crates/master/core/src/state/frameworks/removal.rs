//! Removing a framework. Its tasks are killed, and it is forgotten when the last of them has ended.

use allot_model::records::{Record, RecordKey};
use allot_model::scheduler::{Event, KEEP_TASKS_NOTE};
use allot_model::{Reason, Refusal, RefusalKind};

use crate::io::{Message, SessionId};
use crate::state::{Peer, State, Timer};
use crate::table::FrameworkKey;

impl State {
    /// Removes a framework that has stayed away, unless the master may be to blame for that.
    pub fn end_failover_timeout(&mut self, framework: FrameworkKey) {
        if self.is_reconciling() {
            self.timers.set(Timer::Failover(framework), self.now + self.settings.agent_timeout);
        } else if self.now < self.frameworks.timeouts_paused_until {
            self.timers.set(Timer::Failover(framework), self.frameworks.timeouts_paused_until);
        } else if self.frameworks.rows[framework].live_tasks == 0 || !self.keeps_tasks(framework) {
            self.remove_framework(framework);
        }
    }

    pub fn tear_down_on_request(&mut self, framework: FrameworkKey) {
        if let Some(session) = self.detach(framework) {
            self.gate.send_when_durable(Message::Scheduler(session, Event::TornDown));
            self.gate.send_when_durable(Message::Close(session, None));
        }
        self.remove_framework(framework);
    }

    pub fn tear_down_for_operator(&mut self, framework: FrameworkKey) {
        if let Some(session) = self.detach(framework) {
            let name = &self.frameworks.rows[framework].record.info.name;
            let message = format!("an operator tore down framework {name}");
            let refusal = Refusal::new(RefusalKind::NotFound, message);
            self.gate.send_when_durable(Message::Close(session, Some(refusal)));
        }
        self.remove_framework(framework);
    }

    /// The session stays open for a last message. What the framework sends meanwhile is ignored.
    fn detach(&mut self, framework: FrameworkKey) -> Option<SessionId> {
        let session = self.frameworks.rows[framework].session?;
        self.sessions.insert(session, Peer::Leaving);
        self.disconnect_framework(framework);
        Some(session)
    }

    fn keeps_tasks(&self, framework: FrameworkKey) -> bool {
        self.frameworks.rows[framework].notes.contains_key(KEEP_TASKS_NOTE)
    }

    /// Called when a task ends. If the framework keeps its tasks, its timeout starts at the last
    /// end.
    pub(in crate::state) fn restart_failover_timeout(&mut self, framework: FrameworkKey) {
        let row = &self.frameworks.rows[framework];
        if row.session.is_none()
            && row.live_tasks == 0
            && !row.record.removed
            && self.keeps_tasks(framework)
        {
            self.timers
                .set(Timer::Failover(framework), self.now + row.record.info.failover_timeout);
        }
    }

    /// The framework must have no connection.
    pub fn remove_framework(&mut self, framework: FrameworkKey) {
        self.timers.cancel(Timer::Failover(framework));
        let is_kept = self.may_adopt(&self.frameworks.rows[framework].record.id);
        let row = &mut self.frameworks.rows[framework];
        if std::mem::replace(&mut row.record.removed, true) {
            return;
        }
        self.frameworks.by_name.remove(&row.record.info.name);
        if row.live_tasks != 0 || is_kept {
            self.gate.put(Record::Framework(row.record.clone()));
        }
        for id in row.tasks.iter().cloned().collect::<Vec<_>>() {
            self.kill(&id, Reason::FrameworkRemoved);
            self.discard_updates(&id);
        }
        self.drop_notes(framework);
        self.log_framework(framework, "removed");
        self.forget_framework_if_done(framework);
    }

    pub(in crate::state) fn forget_framework_if_done(&mut self, framework: FrameworkKey) {
        let row = &self.frameworks.rows[framework];
        // Without its record, a restored master would adopt it again.
        if !row.record.removed || !row.tasks.is_empty() || self.may_adopt(&row.record.id) {
            return;
        }
        let members = row.members.values().copied().collect();
        self.lift_penalties(framework);
        self.close_members(framework, &members);

        let row = self.frameworks.rows.remove(framework);
        self.principals.change(row.record.principal.as_ref(), |it| it.frameworks -= 1);
        self.frameworks.by_id.remove(&row.record.id);
        self.gate.delete(RecordKey::Framework(row.record.id));
    }
}
