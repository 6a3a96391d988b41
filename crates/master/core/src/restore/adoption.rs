//! Taking in the tasks and frameworks that came after the backup.

use std::sync::Arc;

use allot_model::agent::{Assignment, HeldTask};
use allot_model::records::{FrameworkRecord, Record, TaskRecord};
use allot_model::scheduler::FrameworkInfo;
use allot_model::{FrameworkId, Principal, limits};

use super::any_instance;
use crate::Core;
use crate::table::{AgentKey, FrameworkKey};
use crate::tasks::Task;
use crate::timers::Timer;
use crate::views::ClusterEvent;

impl Core {
    /// Records a task that the master does not know as staging on the agent, if it may be believed.
    pub(crate) fn adopt_task(&mut self, agent: AgentKey, held: &mut HeldTask) {
        let Some(assignment) = held.receipt.take() else { return };
        let Assignment { task: mut spec, framework: name, resources, origin, .. } = *assignment;
        let Some(origin) = origin else { return };
        spec.drop_inputs();
        let host = &self.agents.rows[agent].info;
        let mut record = TaskRecord {
            spec,
            framework: origin.framework,
            framework_name: name.clone(),
            principal: origin.principal.clone(),
            role: origin.role.clone(),
            agent: host.id.clone(),
            hostname: host.hostname.clone(),
            offer: origin.offer,
            demand: origin.demand,
            priority: origin.priority,
            resources,
            overhead: origin.overhead,
            overhead_policy: origin.overhead_policy,
            launched_at: origin.launched_at,
            waited: None,
        };
        let is_consistent =
            record.spec.id == held.id && record.spec.text_bytes() <= limits::TASK_BYTES;
        if !is_consistent
            || !self.predates_restore(&record)
            || self.tasks.rows.contains_key(&held.id)
        {
            return;
        }
        let (roles, failover_timeout) = (vec![origin.role], origin.failover_timeout);
        let info = FrameworkInfo { name, roles, failover_timeout, gateway: None };
        let Some(framework) = self.adopt_framework(&record.framework, info, origin.principal)
        else {
            return;
        };
        record.framework = self.frameworks.rows[framework].record.id.clone();

        let message = format!("task {} of {} is adopted", held.id, record.framework_name);
        self.event_log.add(self.now, ClusterEvent::new("task", "adopted", message).about(&record));
        let record = Arc::new(record);
        self.gate.put(Record::Task(record.clone()));
        let task = Task { durable_at: self.gate.written(), ..Task::new(record) };
        self.track(task, framework, Some(agent));
    }

    /// The framework that answers for `id`, which is added if need be. `None` if it has been removed.
    pub(crate) fn adopt_framework(
        &mut self,
        id: &FrameworkId,
        info: FrameworkInfo,
        principal: Option<Principal>,
    ) -> Option<FrameworkKey> {
        let is_shut_out =
            principal.as_ref().is_some_and(|it| self.principals.shut_out.contains(it));
        if !self.may_adopt(id) || is_shut_out {
            return None;
        }
        if let Some(&known) = self.frameworks.by_id.get(id) {
            return (!self.frameworks.rows[known].record.removed).then_some(known);
        }
        if let Some(&holder) = self.frameworks.by_name.get(&info.name) {
            let row = &self.frameworks.rows[holder];
            if !self.may_adopt(&row.record.id) {
                // It came after the restore, and would have taken this one over.
                return (row.record.principal == principal).then_some(holder);
            }
            // A name has one framework at a time, so the earlier of the two was removed.
            if row.record.id.number() > id.number() || row.session.is_some() {
                return None;
            }
            self.remove_framework(holder);
        }
        self.check_framework_limit().ok()?;
        let timeout = info.failover_timeout.max(self.settings.agent_timeout);
        let record = FrameworkRecord {
            id: id.clone(),
            info,
            instance: any_instance(),
            removed: false,
            principal,
        };
        self.gate.put(Record::Framework(record.clone()));
        self.principals.change(record.principal.as_ref(), |it| it.frameworks += 1);
        let framework = self.frameworks.add(record);
        self.frameworks.rows[framework].durable_at = self.gate.written();
        self.timers.set(Timer::Failover(framework), self.now + timeout);
        self.log_framework(framework, "adopted");
        Some(framework)
    }
}
