//! The tasks that a job submits: what the scheduler adds to their templates, and whether the result
//! stays within the limits.

use allot_sdk::{Constraint, Invalid, Task, TaskTemplate, WAIT_FOR_AGENT_LABEL, api};

use super::step::{check_task, step_error};
use super::{Hook, Spec, Step};
use crate::{JOB_LABEL, PARTIAL_RUN_LABEL, STEP_LABEL};

/// More than the scheduler adds to a task's text: its name, labels and variables, and for a
/// notification the report.
const ADDED_BYTES: usize = 1024;
const REPORT_BYTES: usize = 16 * 1024;

/// The task of each step and each notification.
pub fn tasks_of(job: &mut api::JobSpec) -> impl Iterator<Item = &mut api::TaskSpec> {
    let own = job.task.as_mut().filter(|_| job.steps.is_empty());
    let steps = job.steps.iter_mut().filter_map(|it| it.task.as_mut());
    let hooks = job.on_failure.iter_mut().chain(&mut job.on_success);
    let hooks = hooks.map(|it| it.task.get_or_insert_with(|| super::default_hook_task().into()));
    own.into_iter().chain(steps).chain(hooks)
}

/// The templates of a job's steps and notifications. One that is malformed is left out.
pub fn templates_of(job: &api::JobSpec) -> Vec<TaskTemplate> {
    tasks_of(&mut job.clone()).filter_map(|it| std::mem::take(it).try_into().ok()).collect()
}

impl Spec {
    /// The template and the constraints of each step and each notification, in the order of
    /// [`tasks_of`].
    pub fn tasks(&self) -> impl Iterator<Item = (&TaskTemplate, &[Constraint])> {
        let hooks = self.hooks.iter().map(|it| (&it.task, &it.constraints[..]));
        self.steps.iter().map(|it| (&it.task, &it.constraints[..])).chain(hooks)
    }

    /// Refuses a job whose tasks would be too large once the scheduler has added to them.
    pub(super) fn check_room_in_tasks(&self) -> Result<(), Invalid> {
        let check = |task: &TaskTemplate, added: usize| {
            let mut task = task.clone();
            task.labels.insert(String::new(), " ".repeat(added));
            check_task(&task).map_err(|why| {
                let message = format!("{why}, of which the job scheduler needs {added}");
                why.field().into_iter().fold(Invalid::new(message), Invalid::about)
            })
        };
        for Step { name, task, .. } in &self.steps {
            check(task, ADDED_BYTES).map_err(|why| step_error(name, why))?;
        }
        self.hooks.iter().try_for_each(|hook| {
            check(&hook.task_for("{}"), REPORT_BYTES)
                .map_err(|why| Invalid::in_field(hook.trigger.key(), why))
        })
    }

    /// `part` is the name of a step or a notification, or is empty.
    fn task(&self, part: &str, template: TaskTemplate, constraints: &[Constraint]) -> Task {
        let name = &self.message.name;
        let mut task = Task::from_template(template).label(JOB_LABEL, name).env("ALLOT_JOB", name);
        if part.is_empty() {
            task = task.group(name);
        } else {
            task = task.group(format!("{name}.{part}")).label(STEP_LABEL, part);
        }
        let task = task.role(self.role.clone()).requeue(false);
        constraints.iter().cloned().fold(task, Task::constraint)
    }

    pub fn step_task(&self, step: &Step) -> Task {
        let mut task = self.task(&step.name, step.task.clone(), &step.constraints);
        if !step.name.is_empty() {
            task = task.env("ALLOT_JOB_STEP", &step.name);
        }
        if self.indices.is_some() {
            task = task.label(PARTIAL_RUN_LABEL, "true");
        }
        // An instance of a service has no progress to lose.
        let task = task.checkpoints(step.task.checkpoints || self.service().is_some());
        // A service is down while it waits, so it takes any agent, even one where it has failed.
        let task = task.wait_for_other_agents(self.service().is_none()).priority(step.priority);
        if self.stops_first() { task.label(WAIT_FOR_AGENT_LABEL, "true") } else { task }
    }

    /// It goes before the job's other tasks, and takes any agent.
    pub fn hook_task(&self, hook: &Hook, report: &str) -> Task {
        let highest = self.steps.iter().map(|it| it.priority).max().unwrap_or(0);
        let task = self.task(hook.trigger.key(), hook.task_for(report), &hook.constraints);
        task.priority(highest.saturating_add(1)).wait_for_other_agents(false)
    }
}
