//! The steps of a job. A pipeline has named ones. Any other job has a single step with no name.

use allot_sdk::batch::{Policy, RetryPolicy};
use allot_sdk::{Constraint, Invalid, TaskTemplate, api, limits, suggestion};

use super::{FAILED_INDICES, INDICES, Trigger, at_least_one, check_name};

/// The most steps of one job.
pub const STEPS: usize = 32;
/// The most tasks of a run that wait for resources or for their backoff to end.
const MAX_QUEUED: u64 = 1000;

#[derive(Clone, Debug)]
pub struct Step {
    pub name: String,
    /// The positions of the steps that it waits for. They all come before it.
    pub after: Vec<usize>,
    /// `None` for the unnamed step, which has the job's count.
    pub count: Option<u64>,
    pub priority: i32,
    pub task: TaskTemplate,
    pub constraints: Vec<Constraint>,
    /// A service ignores this.
    pub policy: Policy,
}

pub(super) fn read_task(task: api::TaskSpec) -> Result<TaskTemplate, Invalid> {
    if task.kind.is_some() || task.mesos.is_some() {
        return Err(Invalid::new("a job's task is a plain command"));
    }
    let task = TaskTemplate::try_from(task)?;
    check_task(&task).map(|()| task)
}

pub(super) fn check_task(task: &TaskTemplate) -> Result<(), Invalid> {
    task.validate().map_err(|why| why.field().map_or(why.clone(), |it| Invalid::in_field(it, why)))
}

pub(super) fn read_constraints(all: &[api::Constraint]) -> Result<Vec<Constraint>, Invalid> {
    Invalid::unless_within("constraints", all.len(), limits::CONSTRAINTS)
        .and_then(|()| all.iter().cloned().map(Constraint::try_from).collect())
        .map_err(|why| Invalid::in_field("constraints", why))
}

/// A run's steps share its limits on failed and on queued indices, which bound what is stored.
fn read_policy(it: api::BatchSpec, steps: u64) -> Result<Policy, Invalid> {
    let most_failed = FAILED_INDICES / steps;
    let max_failed = it.max_failed.unwrap_or(most_failed);
    if max_failed > most_failed {
        return Err(Invalid::in_field("max_failed", format!("it must be at most {most_failed}")));
    }
    let parallelism = at_least_one("parallelism", it.parallelism.unwrap_or(u64::MAX))?;
    let retry = RetryPolicy::job(it.retries);
    Ok(Policy { retry, parallelism, max_queued: MAX_QUEUED / steps, max_failed })
}

impl Step {
    pub(super) fn read_all(
        job: &api::JobSpec,
        batch: api::BatchSpec,
    ) -> Result<Vec<Self>, Invalid> {
        if job.steps.is_empty() {
            return Ok(vec![Self {
                name: String::new(),
                after: Vec::new(),
                count: None,
                priority: job.priority,
                policy: read_policy(batch, 1)?,
                constraints: read_constraints(&job.constraints)?,
                task: read_task(job.task.clone().unwrap_or_default())?,
            }]);
        }
        Invalid::unless_within("steps", job.steps.len(), STEPS)
            .map_err(|why| Invalid::in_field("steps", why))?;
        let read = |(at, step): (usize, &api::JobStep)| {
            check_name("steps", "step name", &step.name)?;
            Self::read(&job.steps, at).map_err(|why| step_error(&step.name, why))
        };
        job.steps.iter().enumerate().map(read).collect()
    }

    fn read(all: &[api::JobStep], at: usize) -> Result<Self, Invalid> {
        let api::JobStep { name, after, count, priority, task, constraints, batch } = &all[at];
        if all[..at].iter().any(|it| it.name == *name) {
            return Err(Invalid::new("two steps have this name"));
        }
        if Trigger::of_key(name).is_some() {
            return Err(Invalid::new("that is a notification's name; choose another"));
        }
        if !(1..=INDICES).contains(count) {
            return Err(Invalid::in_field("count", format!("a step has 1 to {INDICES}")));
        }
        let position = |other: &String| match all.iter().position(|it| it.name == *other) {
            Some(found) if found < at => Ok(found),
            Some(_) => {
                let why = format!("a step can wait only for those above it, and {other} is not");
                Err(Invalid::in_field("after", why))
            }
            None => {
                let hint = suggestion(other, all.iter().map(|it| it.name.as_str()));
                let why = hint.unwrap_or("no step has that name".into());
                Err(Invalid::in_field("after", Invalid::value("step", other, why)))
            }
        };
        let mut after = after.iter().map(position).collect::<Result<Vec<_>, _>>()?;
        after.sort_unstable();
        after.dedup();
        Ok(Self {
            name: name.clone(),
            after,
            count: Some(*count),
            priority: *priority,
            policy: read_policy(batch.unwrap_or_default(), all.len() as u64)?,
            constraints: read_constraints(constraints)?,
            task: read_task(task.clone().unwrap_or_default())?,
        })
    }

    /// Whether a task that failed under `old` might succeed under this. A new priority alone would
    /// not help.
    pub fn may_mend(&self, old: &Self) -> bool {
        (&self.task, &self.constraints) != (&old.task, &old.constraints)
    }
}

/// Puts the step's name before an error about one of its keys, unless it has no name.
pub(super) fn step_error(step: &str, why: Invalid) -> Invalid {
    if step.is_empty() { why } else { Invalid::in_field("steps", format!("{step}: {why}")) }
}
