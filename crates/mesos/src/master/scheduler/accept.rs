//! The ACCEPT call: checks each operation in turn against what is left of the offer.

use std::collections::{BTreeSet, HashMap};

use allot_core::Command;
use allot_core::extension::{Answer, ExtensionCall, ReservationChange};
use allot_model::scheduler::{Accept, Launch, LaunchResult, Verdict};
use allot_model::{Invalid, Refusal, Resources, TaskId, TaskSpec, limits};

use super::offers::{ShownOffer, offer_behind};
use super::session::Session;
use super::updates::master_status;
use crate::http::{Failure, required};
use crate::translate::resources::Parts;
use crate::translate::{task, unsupported};
use crate::wire::scheduler::{
    self as wire, LaunchGroup, Operation, OperationState, OperationStatus, OperationType,
};
use crate::wire::{ExecutorInfo, ExecutorType, Id, Resource, TaskInfo, TaskState};

const INVALID_OFFERS: &str = "REASON_INVALID_OFFERS";
const TASK_INVALID: &str = "REASON_TASK_INVALID";
const GROUP_INVALID: &str = "REASON_TASK_GROUP_INVALID";

/// An offer while its operations are being applied.
pub struct AcceptedOffer {
    /// Its resources are what the operations so far have left.
    pub held: ShownOffer,
    launches: Vec<Launch>,
    pub changes: Vec<ReservationChange>,
    /// The pending statuses of the reservation changes that have an operation id.
    pub feedback: Vec<OperationStatus>,
}

/// A task, a group, or an executor with its first tasks: all of it is launched or none.
struct LaunchUnit {
    left: Parts,
    specs: Vec<TaskSpec>,
}

impl LaunchUnit {
    fn take(&mut self, what: &str, list: &[Resource]) -> Result<Resources, Invalid> {
        let wanted = Parts::read(list)?;
        if self.left.take(&wanted) {
            Ok(wanted.total())
        } else {
            Err(Invalid::new(format!(
                "the {what} needs {wanted}, and what is left of the offer is {}",
                self.left
            )))
        }
    }
}

fn tasks_of(operation: &Operation) -> &[TaskInfo] {
    match operation {
        Operation { r#type: OperationType::Launch, launch: Some(it), .. } => &it.task_infos,
        Operation { r#type: OperationType::LaunchGroup, launch_group: Some(it), .. } => {
            &it.task_group.tasks
        }
        _ => &[],
    }
}

impl Session {
    pub async fn accept(&mut self, call: wire::Accept, bytes: usize) -> Result<(), Failure> {
        let count = call.operations.iter().map(|it| tasks_of(it).len().max(1)).sum();
        Invalid::unless_within("tasks and operations in one call", count, limits::TASKS_PER_AGENT)?;
        for it in &call.operations {
            match it.r#type {
                OperationType::Launch => required("launch", it.launch.as_ref().map(|_| ()))?,
                OperationType::LaunchGroup => {
                    required("launch_group", it.launch_group.as_ref().map(|_| ()))?
                }
                _ => {}
            }
        }
        // Some clients decline by accepting with nothing.
        let is_empty =
            |it: &Operation| it.r#type == OperationType::Launch && tasks_of(it).is_empty();
        if call.operations.iter().all(is_empty) {
            return Ok(self.decline(call).await?);
        }
        let held = match self.take_offers(&call.offer_ids).await? {
            Ok(held) => held,
            Err(why) => {
                for operation in &call.operations {
                    let tasks = tasks_of(operation);
                    self.refuse_tasks(tasks, TaskState::TaskDropped, INVALID_OFFERS, why);
                    self.refuse_operation(operation, OperationState::OperationDropped, why);
                }
                return Ok(());
            }
        };
        let offer = held.offer;
        let seen = held.parts.total();
        let mut accepted =
            AcceptedOffer { held, launches: Vec::new(), changes: Vec::new(), feedback: Vec::new() };
        let mut unreported = None;
        for operation in &call.operations {
            if let Err(why) = self.apply(operation, &mut accepted).map_err(|it| it.to_string())
                && !self.refuse_operation(operation, OperationState::OperationError, &why)
            {
                unreported.get_or_insert(why);
            }
        }
        let AcceptedOffer { launches, changes, feedback, .. } = accepted;
        let answer =
            Answer { accept: Accept { offer, launches }, seen, refuse: call.filters.span() };
        if changes.is_empty() {
            self.core.gateway_call(ExtensionCall::Answer(answer), bytes).await?;
        } else {
            let command = Command::AnswerAndReserve {
                session: self.core.id(),
                answer: Box::new(answer),
                changes,
            };
            let outcome = self.leader.submit(&self.caller, command, bytes).await?;
            self.reserving.spawn(async move { (feedback, outcome.await) });
        }
        unreported.map_or(Ok(()), |why| {
            Err(Failure::bad_request(format!("{why}; any other operations were applied")))
        })
    }

    /// Takes the single offer that `ids` must name. If they do not, the valid ones are returned to
    /// the core without a filter.
    async fn take_offers(
        &mut self,
        ids: &[Id],
    ) -> Result<Result<ShownOffer, &'static str>, Refusal> {
        let why = match ids {
            [id] => match self.take_offer(id) {
                Some(held) => return Ok(Ok(held)),
                None => "the offer is no longer valid",
            },
            [] => "the call names no offer",
            _ => {
                "several offers cannot be combined: a framework has only one for each agent and role"
            }
        };
        for id in ids {
            if let Some(held) = self.take_offer(id) {
                self.core.gateway_call(ExtensionCall::Return(held.offer), 0).await?;
            } else if let Some(offer) = offer_behind(id) {
                self.core.gateway_call(ExtensionCall::Late(offer), 0).await?;
            }
        }
        Ok(Err(why))
    }

    /// An invalid task is reported with a status update, and is not an error of the call.
    fn apply(
        &mut self,
        operation: &Operation,
        accepted: &mut AcceptedOffer,
    ) -> Result<(), Invalid> {
        match (operation.r#type, &operation.launch_group) {
            (OperationType::Launch, _) => {
                for task in tasks_of(operation) {
                    let unit = self.plan_task(task, &accepted.held);
                    self.launch(unit, std::slice::from_ref(task), TASK_INVALID, accepted);
                }
            }
            (OperationType::LaunchGroup, Some(group)) => {
                let unit = self.plan_group(group, &accepted.held);
                self.launch(unit, &group.task_group.tasks, GROUP_INVALID, accepted);
            }
            (OperationType::Reserve | OperationType::Unreserve, _) => {
                self.reserve(operation, accepted)?
            }
            (OperationType::Unknown | OperationType::LaunchGroup, _) => {
                return Err(Invalid::new("an operation's type is missing or unknown"));
            }
            (OperationType::CreateDisk | OperationType::DestroyDisk, _) => {
                return Err(unsupported("disk sources"));
            }
            _ => return Err(unsupported("persistent volumes")),
        }
        Ok(())
    }

    fn launch(
        &mut self,
        unit: Result<LaunchUnit, Invalid>,
        tasks: &[TaskInfo],
        reason: &str,
        accepted: &mut AcceptedOffer,
    ) {
        let LaunchUnit { left, specs } = match unit {
            Ok(unit) => unit,
            Err(why) => {
                return self.refuse_tasks(tasks, TaskState::TaskError, reason, &why.to_string());
            }
        };
        accepted.held.parts = left;
        for task in specs {
            self.tasks.add(&task, accepted.held.agent.clone());
            let is_task = task.kind != allot_model::TaskKind::Executor;
            let slots = if is_task { &mut accepted.held.slots[..] } else { &mut [] };
            let demand = self.demands.take_slot(slots, task.resources.amounts());
            accepted.launches.push(Launch { task, demand });
        }
    }

    fn refuse_tasks(&mut self, tasks: &[TaskInfo], state: TaskState, reason: &str, why: &str) {
        for task in tasks {
            let agent = Some(task.agent_id.clone());
            self.send_status(master_status(task.task_id.clone(), agent, state, Some(reason), why));
        }
    }

    fn check_task(&self, task: &TaskInfo, held: &ShownOffer) -> Result<(), Invalid> {
        if task.agent_id.value != held.agent.as_str() {
            let why = format!("the offer is for agent {}", held.agent);
            return Err(Invalid::value("agent id", &task.agent_id.value, why));
        }
        if self.tasks.uses_of(&task.task_id.value).any(|(_, it)| !it.has_ended) {
            return Err(Invalid::value(
                "task id",
                &task.task_id.value,
                "a live task already has this id",
            ));
        }
        let aliases =
            task.resources.iter().filter_map(|it| it.allocation_info.as_ref()?.role.as_ref());
        let own = self.profile.roles.iter().find(|it| it.name == held.role).map(|it| &it.alias);
        match aliases.into_iter().find(|&alias| Some(alias) != own) {
            Some(alias) => {
                Err(Invalid::value("allocation_info.role", alias, "the offer is for another role"))
            }
            None => Ok(()),
        }
    }

    fn plan_task(&self, info: &TaskInfo, held: &ShownOffer) -> Result<LaunchUnit, Invalid> {
        self.check_task(info, held)?;
        let mut unit = LaunchUnit { left: held.parts.clone(), specs: Vec::new() };
        let resources = unit.take("task", &info.resources)?;
        let spec = match (&info.command, &info.executor) {
            (Some(_), None) => self.profile.launcher().command(info, resources)?,
            (None, Some(executor)) => {
                let id = self.plan_executor(executor, held, &mut unit)?;
                task::in_executor(info, resources, (id, &executor.executor_id.value), None)?
            }
            _ => return Err(Invalid::new("a task needs exactly one of command and executor")),
        };
        unit.specs.push(spec);
        Ok(unit)
    }

    fn plan_group(
        &self,
        LaunchGroup { executor, task_group }: &LaunchGroup,
        held: &ShownOffer,
    ) -> Result<LaunchUnit, Invalid> {
        let mut unit = LaunchUnit { left: held.parts.clone(), specs: Vec::new() };
        let group = uuid::Uuid::new_v4().simple().to_string();
        let executor_id = &executor.executor_id.value;
        let custom = match (executor.r#type, &executor.command) {
            (Some(ExecutorType::Default), Some(_)) => {
                return Err(Invalid::new("the default executor takes no command"));
            }
            (_, Some(_)) if !task_group.tasks.is_empty() => {
                Some(self.plan_executor(executor, held, &mut unit)?)
            }
            // The default executor has no process, so its resources are only validated.
            _ => task::check_container(executor.container.as_ref())
                .and(Parts::read(&executor.resources))
                .map(|_| None)?,
        };
        let mut ids = BTreeSet::new();
        for info in &task_group.tasks {
            self.check_task(info, held)?;
            if !ids.insert(&info.task_id.value) {
                let why = "it appears twice in the group";
                return Err(Invalid::value("task id", &info.task_id.value, why));
            }
            let resources = unit.take("task", &info.resources)?;
            let size = Some(task_group.tasks.len() as u32);
            let mut spec = match custom.clone() {
                Some(id) => task::in_executor(info, resources, (id, executor_id), size)?,
                None => self.profile.launcher().command(info, resources)?,
            };
            self.check_user(&spec)?;
            if let Some(mesos) = &mut spec.gateway {
                mesos.group = group.clone();
                mesos.executor_id = task::checked_id("executor id", executor_id)?.into();
            }
            unit.specs.push(spec);
        }
        Ok(unit)
    }

    /// The core checks this for each task, but a group must be refused as a whole.
    fn check_user(&self, spec: &TaskSpec) -> Result<(), Invalid> {
        match self.caller.grant().zip(spec.command.user.as_ref()) {
            Some((grant, user))
                if grant.kind != allot_model::TokenKind::Admin
                    && !grant.task_users.contains(user) =>
            {
                Err(Invalid::value("user", user, "the framework's token may not run tasks as it"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the running executor, or adds a new one to the unit and takes its resources.
    fn plan_executor(
        &self,
        info: &ExecutorInfo,
        held: &ShownOffer,
        unit: &mut LaunchUnit,
    ) -> Result<TaskId, Invalid> {
        let own = Some(Id::of(&self.profile.id));
        let name = &info.executor_id.value;
        if info.framework_id.is_some() && info.framework_id != own {
            return Err(Invalid::value("executor", name, "it names another framework"));
        }
        let mut info = ExecutorInfo { framework_id: own, ..info.clone() };
        info.resources.iter_mut().for_each(|it| it.allocation_info = None);
        match self.tasks.executor(&held.agent, name) {
            Some((id, running)) if running.executor.as_deref() == Some(&info) => Ok(id.clone()),
            Some(_) => {
                let why = "it already runs on the agent with a different ExecutorInfo";
                Err(Invalid::value("executor", name, why))
            }
            None => {
                let resources = unit.take("executor", &info.resources)?;
                let spec = self.profile.launcher().executor(&info, resources)?;
                let id = spec.id.clone();
                unit.specs.push(spec);
                Ok(id)
            }
        }
    }

    pub async fn on_launched(&mut self, results: Vec<LaunchResult>) -> Result<(), Refusal> {
        let mut refused_executors = HashMap::new();
        let mut broken_groups = BTreeSet::new();
        for LaunchResult { task: id, verdict } in results {
            let Some(task) = self.tasks.get(&id) else { continue };
            let task_id = Id::of(&task.names.task);
            let agent_id = Some(Id::of(&task.names.agent));
            let (state, reason, why) =
                match refused_executors.get(&task.names.container).unwrap_or(&verdict) {
                    Verdict::Accepted if !task.is_command => continue,
                    Verdict::Accepted => (TaskState::TaskStarting, None, "on its way to the agent"),
                    Verdict::Dropped(why) => (TaskState::TaskDropped, Some(INVALID_OFFERS), &**why),
                    Verdict::Invalid(why) => (TaskState::TaskError, Some(TASK_INVALID), &**why),
                };
            let status = master_status(task_id, agent_id, state, reason, why);
            let is_executor = task.executor.is_some();
            if verdict != Verdict::Accepted {
                broken_groups.extend(self.tasks.remove(&id).map(|it| it.group));
            }
            if is_executor {
                drop(refused_executors.insert(id, verdict))
            } else {
                self.send_status(status)
            }
        }
        self.kill_all(broken_groups.iter().flat_map(|group| self.tasks.members(group)).collect())
            .await
    }
}
