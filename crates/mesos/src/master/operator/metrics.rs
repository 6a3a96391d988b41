//! The master's `/metrics/snapshot`: those Mesos metrics for which Allot has a value.

use std::collections::BTreeMap;

use allot_core::views::AgentState;
use allot_master::extension::Counts;
use allot_model::{Outcome, ResourceName, TaskState};

use super::describe::{is_agent_active, is_executor};
use super::snapshot::Snapshot;
use crate::translate::cluster::write_role;
use crate::translate::resources::scalar;

pub fn all(snapshot: &Snapshot, counts: &Counts) -> BTreeMap<String, f64> {
    let Snapshot { status, agents, now, .. } = snapshot;
    let agents_that = |state| agents.iter().filter(|it| it.state == state).count() as u64;
    let [connected, disconnected] =
        [AgentState::Connected, AgentState::Disconnected].map(agents_that);
    let active = agents.iter().filter(|it| is_agent_active(it, *now)).count() as u64;
    let tasks_in = |state| {
        snapshot.tasks.iter().filter(|it| it.status.state == state && !is_executor(it)).count()
            as u64
    };
    let ended = |outcome| counts.ended.get(&outcome).copied().unwrap_or(0);
    let away = status.frameworks - status.connected_frameworks;
    let numbers = [
        ("master/elected", 1),
        ("master/outstanding_offers", status.offers),
        ("master/slaves_active", active),
        ("master/slaves_inactive", connected + disconnected - active),
        ("master/slaves_connected", connected),
        ("master/slaves_disconnected", disconnected),
        ("master/slaves_unreachable", agents_that(AgentState::Unreachable)),
        ("master/frameworks_active", status.connected_frameworks),
        ("master/frameworks_connected", status.connected_frameworks),
        ("master/frameworks_inactive", away),
        ("master/frameworks_disconnected", away),
        ("master/tasks_staging", tasks_in(TaskState::Staging)),
        // Allot has no such state.
        ("master/tasks_starting", 0),
        ("master/tasks_running", tasks_in(TaskState::Running)),
        ("master/tasks_killing", tasks_in(TaskState::Killing)),
        ("master/tasks_unreachable", tasks_in(TaskState::Unreachable)),
        ("master/tasks_finished", ended(Outcome::Finished)),
        ("master/tasks_failed", ended(Outcome::Failed)),
        ("master/tasks_killed", ended(Outcome::Killed)),
        ("master/tasks_lost", ended(Outcome::Lost)),
        ("master/tasks_dropped", ended(Outcome::Dropped)),
        ("master/tasks_gone", ended(Outcome::Revoked)),
        ("allocator/mesos/allocation_runs", counts.allocations),
        ("registrar/queued_operations", status.uncommitted_changes),
    ];
    let mut all: BTreeMap<_, _> = numbers.map(|(name, it)| (name.to_string(), it as f64)).into();
    all.insert("master/uptime_secs".into(), counts.uptime.as_secs_f64());

    let capacity = &status.capacity;
    // Readers take the total less what is used to be free, so it leaves out what is closed.
    let in_service = capacity.in_service();
    for name in [ResourceName::Cpus, ResourceName::Mem, ResourceName::Disk, ResourceName::gpus()] {
        let [total, used, offered] =
            [&in_service, &capacity.used, &capacity.offered].map(|it| scalar(&name, it.get(&name)));
        all.extend([
            (format!("master/{name}_total"), total),
            (format!("master/{name}_used"), used),
            (format!("master/{name}_percent"), capacity.utilisation(&name)),
            (format!("allocator/mesos/resources/{name}/total"), total),
            (format!("allocator/mesos/resources/{name}/offered_or_allocated"), used + offered),
        ]);
        let revocable = ["total", "used", "percent"];
        all.extend(revocable.map(|it| (format!("master/{name}_revocable_{it}"), 0.0)));
    }
    for it in &snapshot.roles {
        let role = write_role(&it.name);
        all.insert(format!("allocator/mesos/roles/{role}/shares/dominant"), it.share);
        for (name, guarantee) in it.settings.guarantee.iter() {
            let path = format!("allocator/mesos/quota/roles/{role}/resources/{name}");
            let held = it.used.get(name) + it.offered.get(name);
            all.insert(format!("{path}/guarantee"), scalar(name, guarantee));
            all.insert(format!("{path}/offered_or_allocated"), scalar(name, held));
        }
    }
    all
}
