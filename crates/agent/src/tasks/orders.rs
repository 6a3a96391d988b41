//! The master's orders: launch, kill and acknowledge. Each may arrive late, twice or out of order.

use std::time::Duration;

use allot_model::agent::{Assignment, Order};
use allot_model::{
    Enforcement, Outcome, Reason, Resources, TaskId, TaskSpec, TaskState, TaskStatus, Time, limits,
};

use super::{Task, TaskRecord, TaskTable, gateway_updates, registration};
use crate::formats::{GatewayRecord, HealthRecord, Launch, Setting};

/// How to start a task on this machine.
#[derive(Debug, Default)]
pub struct LaunchPlan {
    pub launch: Launch,
    pub health: Option<Box<HealthRecord>>,
}

/// Why a task is not started.
#[derive(Debug)]
pub struct Rejection {
    pub outcome: Outcome,
    pub reason: Reason,
    pub message: String,
    pub exit_code: Option<i32>,
}

impl Rejection {
    pub fn new(outcome: Outcome, reason: Reason, message: impl Into<String>) -> Self {
        Self { outcome, reason, message: message.into(), exit_code: None }
    }

    /// This agent cannot take the task, but another may.
    pub fn agent_fault(message: impl Into<String>) -> Self {
        Self::new(Outcome::Dropped, Reason::AgentFault, message)
    }

    /// The task cannot be started as it was written. It exits as such a command does in a shell.
    pub fn bad_command(message: impl Into<String>) -> Self {
        Self { exit_code: Some(126), ..Self::new(Outcome::Failed, Reason::LaunchFailed, message) }
    }

    pub fn reused_id() -> Self {
        let why = "this agent has already had a task with this id; choose a new one";
        Self::new(Outcome::Dropped, Reason::InvalidTask, why)
    }
}

/// The checks that apply to every task, whether the agent or an executor runs it.
pub fn check_task(task: &TaskSpec, enforces: Enforcement) -> Result<(), Rejection> {
    task.validate()
        .map_err(|why| Rejection::new(Outcome::Failed, Reason::InvalidTask, why.to_string()))?;
    let missing = task.requires.missing_from(enforces);
    if !missing.is_empty() {
        let why =
            format!("the task requires limits on {missing}, which this agent does not enforce");
        return Err(Rejection::agent_fault(why));
    }
    Ok(())
}

impl TaskTable {
    /// `plan` is called for a new task that needs a process of its own. Orders that do not concern
    /// the table, such as heartbeats and messages for executors, are ignored.
    pub fn on_order(
        &mut self,
        now: Time,
        order: Order,
        plan: impl FnOnce(Assignment) -> Result<LaunchPlan, Rejection>,
    ) {
        match order {
            Order::Launch(assignment) => self.launch(now, *assignment, plan),
            Order::Kill(id) => self.kill(now, id),
            Order::KillWithin { task, grace } => self.kill_within(now, task, grace),
            Order::Acknowledge { task, sequence } => self.acknowledge(task, sequence),
            Order::Registered { .. } | Order::Heartbeat | Order::Message(_) | Order::Volume(_) => {}
        }
    }

    fn launch(
        &mut self,
        now: Time,
        assignment: Assignment,
        plan: impl FnOnce(Assignment) -> Result<LaunchPlan, Rejection>,
    ) {
        let id = assignment.task.id.clone();
        let summary = registration::summarize(&assignment);
        let tenant = registration::tenant(&assignment);
        let gateway = self.gateway_record(&assignment);
        if self.tasks.contains_key(&id) {
            // A repeat, or a launch that its kill has overtaken. Neither may start anything.
        } else if assignment.task.executor().is_some() {
            self.launch_in_executor(now, assignment);
        } else {
            let mut resources = assignment.resources.clone();
            resources += &assignment.overhead.clone().into();
            let volumes = assignment.volume_uses();
            self.launch_process(now, &id, resources, plan(assignment));
            self.await_volumes(&id, volumes);
        }
        if let Some(task) = self.tasks.get_mut(&id).filter(|it| it.record.assignment.is_empty()) {
            task.record.assignment = summary;
            task.tenant = tenant;
            task.record.gateway = gateway.map(|mut gateway| {
                let user = task.pending_launch.as_ref().and_then(|launch| launch.user.as_ref());
                gateway.uid = user.map_or(gateway.uid, |user| user.uid);
                Box::new(gateway)
            });
            self.commits.changed.insert(id);
        }
    }

    fn launch_process(
        &mut self,
        now: Time,
        id: &TaskId,
        resources: Resources,
        plan: Result<LaunchPlan, Rejection>,
    ) {
        let admitted = self.check_admission(id).and(plan).and_then(|plan| {
            let executor = self.executors.admit(id, &plan.launch)?;
            Ok((plan, executor))
        });
        let task = self.insert(id, resources);
        match admitted {
            Ok((LaunchPlan { launch, health }, executor)) => {
                task.record.executor = executor;
                task.record.health = health;
                task.record.options = launch.options;
                task.record.setting = Some(Box::new(Setting {
                    user: launch.user.clone(),
                    user_name: launch.user_name.clone(),
                    cwd: launch.cwd.clone(),
                }));
                let root = launch.containment.as_ref().and_then(|it| it.root.as_ref());
                task.is_lone_root =
                    root.is_some_and(|it| it.uids.in_image == 0 && it.uids.range_start.is_none());
                task.pending_launch = Some(Box::new(launch));
                self.commits.launch_waits = true;
            }
            Err(rejection) => self.reject(now, id, rejection),
        }
    }

    /// Call this right after the task's launch, so that the same commit stores it.
    pub fn set_image_tree(&mut self, id: &TaskId, tree: &str) {
        if let Some(task) = self.tasks.get_mut(id).filter(|it| it.pending_launch.is_some()) {
            task.record.image_tree.get_or_insert_with(|| tree.into());
        }
    }

    /// Ends a task whose launch has not gone to the supervisor.
    pub(super) fn reject(&mut self, now: Time, id: &TaskId, rejection: Rejection) {
        let Rejection { outcome, reason, message, exit_code } = rejection;
        let mut status = never_started(id.clone(), outcome, now).because(reason, message);
        status.exit_code = exit_code;
        self.executors.remember_end(&status);
        self.report(status);
    }

    fn gateway_record(&self, assignment: &Assignment) -> Option<GatewayRecord> {
        let Assignment { task, framework, origin, .. } = assignment;
        let gateway = task.gateway.as_ref()?;
        let is_in_executor = task.executor().is_some();
        Some(GatewayRecord {
            framework: framework.to_string(),
            task_id: gateway.task_id.clone(),
            executor_id: gateway.executor_id.clone(),
            group: gateway.group.clone(),
            annotation: if is_in_executor { Vec::new() } else { gateway.annotation.to_vec() },
            principal: origin.as_ref().and_then(|it| Some(it.principal.as_ref()?.to_string())),
            name: task.name.clone(),
            uid: self.config.own_uid,
            port: self.config.gateway_port.into(),
            ..GatewayRecord::default()
        })
    }

    pub(super) fn check_admission(&self, id: &TaskId) -> Result<(), Rejection> {
        const MAX: usize = limits::TASKS_PER_AGENT;
        if self.retired.contains(id.as_str()) {
            return Err(Rejection::reused_id());
        }
        if self.tasks.len() >= MAX && self.live_tasks().count() >= MAX {
            return Err(Rejection::agent_fault(format!("this agent has its limit of {MAX} tasks")));
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, id: &TaskId, resources: Resources) -> &mut Task {
        self.commits.changed.insert(id.clone());
        let record = TaskRecord {
            resources,
            boot_id: self.config.boot_id.clone(),
            cgroups: self.config.cgroups.clone(),
            ..TaskRecord::default()
        };
        self.tasks.entry(id.clone()).or_insert(Task { record, ..Task::default() })
    }

    pub(super) fn kill(&mut self, now: Time, id: TaskId) {
        if self.kill_in_executor(now, &id) || self.begin_executor_shutdown(now, &id) {
            return;
        }
        match self.tasks.get_mut(&id) {
            Some(task) if task.record.ended => return,
            Some(task) if task.pending_launch.is_none() => {
                task.kill_requested = true;
                let request = task.kill_request(&id);
                return self.request(request);
            }
            Some(task) => task.pending_launch = None,
            // The launch may still arrive. This record keeps it from starting.
            None => drop(self.insert(&id, Resources::default())),
        }
        let status = never_started(id, Outcome::Killed, now);
        self.report(status.with_message("killed before it started"));
    }

    /// A kill whose grace period replaces the task's own.
    fn kill_within(&mut self, now: Time, id: TaskId, grace: Duration) {
        if let Some(task) = self.executor_task_mut(&id) {
            task.set_grace(grace);
        } else if let Some(task) = self.tasks.get_mut(&id) {
            task.set_grace(grace);
        }
        self.kill(now, id);
    }

    /// For an agent that an operator has marked as gone.
    pub fn kill_all(&mut self, now: Time) {
        for id in self.live_tasks().map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.kill(now, id);
        }
    }

    /// Drops the launches that no supervisor has received, so that they can run on another agent.
    pub fn drop_pending_launches(&mut self, now: Time, why: &str) {
        let pending = self.tasks.iter_mut();
        let pending = pending.filter_map(|(id, it)| it.pending_launch.take().map(|_| id.clone()));
        for id in pending.collect::<Vec<_>>() {
            self.report(never_started(id, Outcome::Dropped, now).because(Reason::AgentFault, why));
        }
    }

    /// The master has stored the task's updates up to `sequence`.
    pub(super) fn acknowledge(&mut self, id: TaskId, sequence: u64) {
        let Some(Task { record, .. }) = self.tasks.get_mut(&id) else { return };
        record.unacknowledged.retain(|status| status.sequence > sequence);
        self.effects.updates.extend(gateway_updates::release(record, sequence));
        // A task in an executor has no files, so it does not take a place among the retired.
        if record.ended
            && record.unacknowledged.is_empty()
            && let Some(Task { record, tenant, .. }) = self.tasks.remove(&id)
            && record.in_executor.is_none()
        {
            self.retired.retire(id.clone(), tenant, record.gateway);
        }
        self.commits.changed.insert(id);
    }
}

fn never_started(id: TaskId, outcome: Outcome, now: Time) -> TaskStatus {
    let mut status = TaskStatus::new(id, 1, TaskState::Ended(outcome), now);
    status.output_bytes = Some(0);
    status
}
