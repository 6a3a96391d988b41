//! A job's `on_failure` and `on_success`: the task that delivers a notification.

use std::time::Duration;

use allot_sdk::{Command, Constraint, File, Invalid, Source, TaskTemplate, api};

use super::step::{check_task, read_constraints, read_task};

/// The file in the sandbox that gets a webhook's answer. The task prints it.
const ANSWER: &str = "answer";

/// What a notification is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// A run, an update or an instance has failed.
    Failure,
    /// A run or an update has succeeded.
    Success,
}

impl Trigger {
    /// Both triggers.
    pub const ALL: [Self; 2] = [Self::Failure, Self::Success];

    /// Its section in a job file. Its tasks carry this in place of a step's name.
    pub fn key(self) -> &'static str {
        match self {
            Self::Failure => "on_failure",
            Self::Success => "on_success",
        }
    }

    /// The reverse of [`key`](Self::key).
    pub fn of_key(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.key() == key)
    }

    pub(crate) fn of(self, job: &api::JobSpec) -> Option<&api::JobHook> {
        match self {
            Self::Failure => job.on_failure.as_ref(),
            Self::Success => job.on_success.as_ref(),
        }
    }
}

/// The task of a notification that states nothing about it. It is small, so that it starts on a
/// full cluster, and has a time limit, because later notifications wait for it.
pub fn default_hook_task() -> TaskTemplate {
    let resources = "cpus:0.1;mem:128MiB".parse().expect("valid resources");
    let mut task = TaskTemplate::new(resources, Command::default());
    task.time_limit = Some(Duration::from_secs(600));
    task
}

#[derive(Clone, Debug)]
pub struct Hook {
    pub trigger: Trigger,
    pub webhook: Option<String>,
    pub retries: u32,
    /// It has no command if there is a webhook.
    pub task: TaskTemplate,
    pub constraints: Vec<Constraint>,
}

impl Hook {
    pub(super) fn read_all(job: &api::JobSpec) -> Result<Vec<Self>, Invalid> {
        let read = |trigger: Trigger| {
            let hook = Self::read(trigger, trigger.of(job)?);
            Some(hook.map_err(|why| Invalid::in_field(trigger.key(), why)))
        };
        Trigger::ALL.into_iter().filter_map(read).collect()
    }

    fn read(trigger: Trigger, message: &api::JobHook) -> Result<Self, Invalid> {
        let api::JobHook { task, webhook, retries, constraints } = message.clone();
        let task = task.unwrap_or_else(|| default_hook_task().into());
        let constraints = read_constraints(&constraints)?;
        if webhook.is_empty() {
            let retries = retries.unwrap_or(3);
            return Ok(Self {
                trigger,
                webhook: None,
                retries,
                task: read_task(task)?,
                constraints,
            });
        }
        let task = TaskTemplate::try_from(task)?;
        if !task.command.argv.is_empty() || task.image.is_some() || task.command.cwd.is_some() {
            return Err(Invalid::new(
                "a webhook has no command, image or cwd; keep one of the two",
            ));
        }
        let retries = retries.unwrap_or(10);
        let hook = Self { trigger, webhook: Some(webhook), retries, task, constraints };
        check_task(&hook.task_for("{}")).map_err(|why| match why.field() {
            Some("fetch") => Invalid::in_field(
                "webhook",
                "expected an address that starts with https:// or http://",
            ),
            _ => why,
        })?;
        Ok(hook)
    }

    /// The task that delivers a report, which is JSON.
    pub fn task_for(&self, report: &str) -> TaskTemplate {
        let mut task = self.task.clone();
        task.command.env.insert("ALLOT_JOB_REPORT".into(), report.into());
        if let Some(address) = &self.webhook {
            let post = Source::Post { url: address.clone(), json: report.into() };
            task.files.push(File::new(ANSWER, post));
            task.command.argv = vec!["cat".into(), ANSWER.into()];
        }
        task
    }
}
