//! A restored master adopts the tasks and frameworks that were started after its backup was saved.

use std::sync::Arc;

use allot_model::agent::{Assignment, HeldTask};
use allot_model::records::{FrameworkRecord, TaskRecord};
use allot_model::scheduler::FrameworkInfo;
use allot_model::{FrameworkId, Principal, limits};

use super::subscription::check_framework_limit;
use crate::state::{State, any_instance};
use crate::table::{AgentKey, FrameworkKey};
use crate::views::ClusterEvent;

/// Records an unknown task that the agent reports, if it was launched before the restore.
pub(super) fn adopt_task(state: &mut State, agent: AgentKey, held: &mut HeldTask) {
    let Some(assignment) = held.receipt.take() else { return };
    let Assignment { task: mut spec, framework: name, resources, origin, .. } = *assignment;
    let Some(origin) = origin else { return };
    spec.drop_inputs();
    let host = &state.agent(agent).info;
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
    let is_consistent = record.spec.id == held.id && record.spec.text_bytes() <= limits::TASK_BYTES;
    if !is_consistent
        || !state.predates_restore(&record)
        || state.tasks().rows.contains_key(&held.id)
    {
        return;
    }
    let info = FrameworkInfo {
        name,
        roles: vec![origin.role],
        failover_timeout: origin.failover_timeout,
        gateway: None,
    };
    let Some(framework) = adopt_framework(state, &record.framework, info, origin.principal) else {
        return;
    };
    record.framework = state.framework(framework).record.id.clone();

    let message = format!("task {} of {} is adopted", held.id, record.framework_name);
    state.log(ClusterEvent::new("task", "adopted", message).about(&record));
    state.add_task(framework, agent, Arc::new(record));
}

/// The framework that owns the tasks of `id`, which is added if needed. `None` if it was removed.
pub(super) fn adopt_framework(
    state: &mut State,
    id: &FrameworkId,
    info: FrameworkInfo,
    principal: Option<Principal>,
) -> Option<FrameworkKey> {
    let is_shut_out = principal.as_ref().is_some_and(|it| state.principals().shut_out.contains(it));
    if !state.may_adopt(id) || is_shut_out {
        return None;
    }
    if let Some(&known) = state.frameworks().by_id.get(id) {
        return (!state.framework(known).record.removed).then_some(known);
    }
    if let Some(&holder) = state.frameworks().by_name.get(&info.name) {
        let row = state.framework(holder);
        if !state.may_adopt(&row.record.id) {
            // The holder subscribed after the restore, and would have taken this framework over.
            return (row.record.principal == principal).then_some(holder);
        }
        // Only one framework has a name at a time, so the older of the two must have been removed.
        if row.record.id.number() > id.number() || row.session.is_some() {
            return None;
        }
        state.remove_framework(holder);
    }
    check_framework_limit(state).ok()?;

    let record = FrameworkRecord {
        id: id.clone(),
        info,
        instance: any_instance(),
        removed: false,
        principal,
    };
    let framework = state.await_framework(record);
    state.store_framework(framework);
    state.log_framework(framework, "adopted");
    Some(framework)
}
