//! Describes agents, frameworks, tasks and executors for the operator API.
//!
//! Any reader sees these, so they never include environments, URIs or executors' data.

use allot_core::views::{AgentState, AgentView, FrameworkState, TaskView};
use allot_model::{FrameworkName, MaintenanceKind, TaskKind, TaskState, Time, scheduler};

use super::snapshot::{Allocation, Framework, Snapshot};
use crate::VERSION;
use crate::translate::cluster;
use crate::translate::resources::{self, Parts, ReservationFormat};
use crate::translate::status::{self, Names};
use crate::translate::task::executor_info;
use crate::wire::operator as api;
use crate::wire::{
    AllocationInfo, ExecutorInfo, ExecutorType, FrameworkInfo, Id, Label, Labels, Present,
    Resource, TaskStatus,
};

pub fn is_executor(task: &TaskView) -> bool {
    task.record.spec.kind == TaskKind::Executor
}

/// Neither ended nor unreachable.
pub fn is_active(task: &TaskView) -> bool {
    !task.status.state.is_ended() && task.status.state != TaskState::Unreachable
}

/// Whether the agent is cordoned, draining or gone, and so takes no new tasks.
pub fn is_deactivated(agent: &AgentView, now: Time) -> bool {
    match agent.maintenance.as_ref().map(|it| it.kind) {
        None => false,
        Some(MaintenanceKind::Drain(window)) => window.start <= now,
        Some(_) => true,
    }
}

pub fn is_agent_active(agent: &AgentView, now: Time) -> bool {
    agent.state == AgentState::Connected && !is_deactivated(agent, now)
}

pub fn framework_info(info: &scheduler::FrameworkInfo) -> FrameworkInfo {
    // Show the timeout that is in effect. The requested one may be infinite, which JSON cannot
    // hold.
    let failover_timeout = Some(info.failover_timeout.as_secs_f64());
    FrameworkInfo { failover_timeout, ..cluster::framework_info(info) }
}

pub fn forgotten_framework(id: &FrameworkName) -> FrameworkInfo {
    FrameworkInfo { name: id.to_string(), id: Some(Id::of(id)), ..FrameworkInfo::default() }
}

pub fn agent(view: &AgentView, allocation: &Allocation<'_>, now: Time) -> api::Agent {
    let deactivated = is_deactivated(view, now);
    let drained_from = match view.maintenance.as_ref().map(|it| it.kind) {
        Some(MaintenanceKind::Drain(window)) if deactivated => Some(window.start),
        _ => None,
    };
    let state = if view.live_tasks == 0 { "DRAINED" } else { "DRAINING" };
    api::Agent {
        agent_info: cluster::agent_info(&view.info),
        active: is_agent_active(view, now),
        deactivated,
        version: VERSION.into(),
        pid: cluster::agent_pid(&view.info),
        total_resources: Parts::of(&view.info.resources, &view.reservations)
            .write(ReservationFormat::Both),
        allocated_resources: resources::write(&allocation.used()),
        offered_resources: resources::write(&allocation.offered()),
        drain_info: drained_from
            .map(|_| api::DrainInfo { state: state.into(), config: Present {} }),
        estimated_drain_start_time: drained_from.map(Into::into),
    }
}

pub fn framework(it: Framework<'_>) -> api::Framework {
    let connected = it.state == FrameworkState::Connected;
    let offers = it.allocation.offers.iter();
    api::Framework {
        framework_info: it.info,
        active: connected,
        connected,
        recovered: false,
        offers: offers
            .map(|offer| cluster::offer(offer, it.id.as_str(), ReservationFormat::Both))
            .collect(),
        allocated_resources: resources::write(&it.allocation.used()),
        offered_resources: resources::write(&it.allocation.offered()),
    }
}

/// The task's start and its latest status, oldest first. The master keeps no others.
pub fn statuses(view: &TaskView) -> Vec<TaskStatus> {
    let mut latest = view.status.clone();
    latest.data = None;
    let start = view.started_at.filter(|_| latest.state != TaskState::Running);
    let start = start
        .map(|at| allot_model::TaskStatus::new(latest.task.clone(), 0, TaskState::Running, at));
    let names = Names::of(&view.record);
    let all = start.into_iter().chain(Some(latest).filter(|it| it.state != TaskState::Staging));
    all.map(|it| status::write(&names, &it)).collect()
}

pub fn labels(view: &TaskView) -> Vec<Label> {
    let labels = view.record.spec.labels.iter();
    labels.map(|(key, value)| Label { key: key.clone(), value: Some(value.clone()) }).collect()
}

/// `None` for a plain command.
pub fn executor_of(view: &TaskView) -> Option<String> {
    let spec = &view.record.spec;
    let is_in_group = spec.gateway.as_ref().is_some_and(|it| !it.group.is_empty());
    (spec.executor().is_some() || is_in_group).then(|| Names::of(&view.record).executor)
}

fn allocated(view: &TaskView) -> Vec<Resource> {
    let allocation = AllocationInfo { role: Some(cluster::write_role(&view.record.role)) };
    let list = resources::write(&view.record.resources).into_iter();
    list.map(|it| Resource { allocation_info: Some(allocation.clone()), ..it }).collect()
}

pub fn task(view: &TaskView) -> api::Task {
    let record = &view.record;
    let statuses = statuses(view);
    api::Task {
        name: record.spec.name.clone(),
        task_id: Id::of(Names::of(record).task),
        framework_id: Id::of(&record.framework_name),
        agent_id: Id::of(&record.agent),
        executor_id: executor_of(view).map(Id::of),
        state: statuses.last().map(|it| it.state).unwrap_or_default(),
        resources: allocated(view),
        statuses,
        labels: Some(Labels { labels: labels(view) }).filter(|it| !it.labels.is_empty()),
    }
}

pub fn executor(view: &TaskView) -> ExecutorInfo {
    let spec = &view.record.spec;
    let own = executor_info(spec);
    ExecutorInfo {
        executor_id: Id::of(Names::of(&view.record).executor),
        r#type: own.r#type.or(Some(ExecutorType::Custom)),
        framework_id: Some(Id::of(&view.record.framework_name)),
        resources: allocated(view),
        name: own.name.or_else(|| Some(spec.name.clone())),
        source: own.source,
        labels: own.labels,
        ..ExecutorInfo::default()
    }
}

impl Snapshot {
    pub fn agents(&self) -> api::Agents {
        let agents = self.by_agent().into_iter();
        api::Agents {
            agents: agents.map(|(it, allocation)| agent(it, &allocation, self.now)).collect(),
        }
    }

    pub fn frameworks(&self) -> api::Frameworks {
        let mut all = api::Frameworks::default();
        for it in self.by_framework() {
            match it.state {
                FrameworkState::Removed => all.completed_frameworks.push(framework(it)),
                _ => all.frameworks.push(framework(it)),
            }
        }
        all
    }

    pub fn tasks(&self) -> api::Tasks {
        let mut all = api::Tasks::default();
        for it in self.tasks.iter().filter(|it| !is_executor(it)) {
            match it.status.state {
                TaskState::Ended(_) => all.completed_tasks.push(task(it)),
                TaskState::Unreachable => all.unreachable_tasks.push(task(it)),
                _ => all.tasks.push(task(it)),
            }
        }
        all
    }

    pub fn executors(&self) -> api::Executors {
        let live = self.tasks.iter().filter(|it| is_executor(it) && is_active(it));
        let describe = |it: &TaskView| api::Executor {
            executor_info: executor(it),
            agent_id: Id::of(&it.record.agent),
        };
        api::Executors { executors: live.map(describe).collect() }
    }

    pub fn state(&self) -> api::State {
        api::State {
            get_tasks: self.tasks(),
            get_executors: self.executors(),
            get_frameworks: self.frameworks(),
            get_agents: self.agents(),
        }
    }
}
