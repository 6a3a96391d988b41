//! Checks a job's `JobSpec` message, fills in its defaults, and compares two versions of it.

mod differences;
mod instance_volumes;

use std::time::Duration;

use allot_sdk::api::cron_spec::Overlap;
use allot_sdk::api::job_spec::Kind as WireKind;
use allot_sdk::batch::{Policy, RetryPolicy};
use allot_sdk::{
    Constraint, Invalid, RoleName, Task, TaskTemplate, WAIT_FOR_AGENT_LABEL, api, limits,
};

use crate::JOB_LABEL;
use crate::schedule::Schedule;

const NAME_BYTES: usize = 63;
const INSTANCES: u64 = 5000;
const INDICES: u64 = 10_000_000;
const AFTER: usize = 64;
const LEAST_BACKOFF_RESET: Duration = Duration::from_secs(600);
/// Each failed index may add a range to what is stored.
pub const FAILED_INDICES: u64 = 10_000;
/// The most tasks of a run that wait for resources or for their backoff to end.
const MAX_QUEUED: u64 = 1000;

#[derive(Clone, Debug)]
pub struct Spec {
    /// The message that it was read from, which is also its stored form.
    pub message: api::JobSpec,
    pub role: RoleName,
    pub task: TaskTemplate,
    pub constraints: Vec<Constraint>,
    pub kind: Kind,
    /// The wait after the first failure, and the longest wait.
    backoff: (Duration, Duration),
}

#[derive(Clone, Debug)]
pub enum Kind {
    Service(Service),
    Batch(Policy),
    Cron(Box<Cron>),
}

#[derive(Clone, Copy, Debug)]
pub struct Service {
    pub max_down: u64,
    /// Whether an instance may start only once its last task is known to have ended.
    pub stop_first: bool,
    pub batch: u64,
    pub min_healthy: Duration,
    pub deadline: Duration,
    pub max_failures: u64,
    pub shutdown_delay: Duration,
}

#[derive(Clone, Debug)]
pub struct Cron {
    pub schedule: Schedule,
    pub overlap: Overlap,
    pub skip_missed: bool,
    pub run: Policy,
}

/// Makes the checks that need no cluster. If one key of the job file is at fault, it is the error's
/// `field`, and begins its message.
pub fn check(message: &api::JobSpec) -> Result<(), Invalid> {
    let role = if message.role.is_empty() {
        RoleName::default().to_string()
    } else {
        message.role.clone()
    };
    Spec::read(api::JobSpec { role, ..message.clone() }).map(drop)
}

fn check_name(key: &'static str, name: &str) -> Result<(), Invalid> {
    let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || matches!(it, b'_' | b'-'));
    if is_plain && (1..=NAME_BYTES).contains(&name.len()) && !name.starts_with('-') {
        return Ok(());
    }
    Err(Invalid::in_field(
        key,
        Invalid::value(
            "job name",
            name,
            "use 1 to 63 letters, digits, '_' and '-', with no '-' first",
        ),
    ))
}

fn span(key: &'static str, millis: Option<u64>, usual: u64) -> Result<Duration, Invalid> {
    let span = millis.map_or(Duration::from_secs(usual), Duration::from_millis);
    if span > limits::TIMEOUT {
        Err(Invalid::in_field(key, "it must be at most 365 days"))
    } else {
        Ok(span)
    }
}

fn at_least_one(key: &'static str, number: u64) -> Result<u64, Invalid> {
    if number == 0 { Err(Invalid::in_field(key, "it must be at least 1")) } else { Ok(number) }
}

impl Service {
    fn read(it: &api::ServiceSpec, has_instance_volumes: bool) -> Result<Self, Invalid> {
        let max_down = it.max_down.unwrap_or(1);
        let stop_first = it.stop_first || has_instance_volumes;
        if stop_first && max_down == 0 {
            return Err(Invalid::in_field(
                "max_down",
                "0 starts a replacement beside its original, which stop_first, or a volume that is \
                 not shared, rules out; use at least 1",
            ));
        }
        let min_healthy = span("min_healthy", it.min_healthy_millis, 3)?;
        let deadline = span("update.deadline", it.deadline_millis, 300)?;
        if deadline <= min_healthy {
            return Err(Invalid::in_field(
                "update.deadline",
                "it must be longer than min_healthy, or no update could succeed",
            ));
        }
        let shutdown_delay = span("shutdown_delay", Some(it.shutdown_delay_millis), 0)?;
        if deadline <= min_healthy + shutdown_delay {
            let why = format!(
                "with min_healthy it must be shorter than update.deadline, which is {deadline:?}"
            );
            return Err(Invalid::in_field("shutdown_delay", why));
        }
        let batch = at_least_one("update.batch", it.batch.unwrap_or(max_down.max(1)))?;
        Ok(Self {
            max_down,
            stop_first,
            batch,
            min_healthy,
            deadline,
            max_failures: it.max_failures,
            shutdown_delay,
        })
    }
}

fn read_policy(it: &api::BatchSpec) -> Result<Policy, Invalid> {
    let max_failed = it.max_failed.unwrap_or(FAILED_INDICES);
    if max_failed > FAILED_INDICES {
        return Err(Invalid::in_field(
            "max_failed",
            format!("it must be at most {FAILED_INDICES}"),
        ));
    }
    let parallelism = at_least_one("parallelism", it.parallelism.unwrap_or(u64::MAX))?;
    let retry = RetryPolicy::job(it.retries);
    Ok(Policy { retry, parallelism, max_queued: MAX_QUEUED, max_failed })
}

impl Spec {
    pub fn read(message: api::JobSpec) -> Result<Self, Invalid> {
        let spec = Self::read_stored(message)?;
        if let Kind::Cron(cron) = &spec.kind {
            cron.schedule.check_that_it_comes()?;
        }
        Ok(spec)
    }

    /// Like `read`, but accepts a schedule that never fires. An earlier release may have read it
    /// differently and stored it.
    pub fn read_stored(message: api::JobSpec) -> Result<Self, Invalid> {
        check_name("name", &message.name)?;
        let kind = match &message.kind {
            None => {
                return Err(Invalid::in_field(
                    "kind",
                    "it is missing; write \"service\", \"batch\" or \"cron\"",
                ));
            }
            Some(WireKind::Service(it)) => {
                Kind::Service(Service::read(it, !message.instance_volumes.is_empty())?)
            }
            Some(WireKind::Batch(it)) => Kind::Batch(read_policy(it)?),
            Some(WireKind::Cron(_)) if !message.after.is_empty() => {
                return Err(Invalid::in_field(
                    "after",
                    "a cron job goes by its schedule, and waits for no other",
                ));
            }
            Some(WireKind::Cron(it)) => Kind::Cron(Box::new(Cron {
                schedule: Schedule::read(&it.schedule, &it.time_zone)?,
                overlap: if it.overlap() == Overlap::Unspecified {
                    Overlap::Skip
                } else {
                    it.overlap()
                },
                skip_missed: it.skip_missed,
                run: read_policy(&it.run.unwrap_or_default())?,
            })),
        };
        Invalid::unless_within("jobs", message.after.len(), AFTER)
            .map_err(|why| Invalid::in_field("after", why))?;
        message.after.iter().try_for_each(|name| check_name("after", name))?;
        if message.after.contains(&message.name) {
            return Err(Invalid::in_field(
                "after",
                format!("{0} -> {0} is a cycle; take {0:?} out", message.name),
            ));
        }
        Invalid::unless_within("constraints", message.constraints.len(), limits::CONSTRAINTS)
            .map_err(|why| Invalid::in_field("constraints", why))?;
        let constraints = message.constraints.iter().cloned().map(Constraint::try_from);
        let task = message.task.clone().unwrap_or_default();
        if task.kind.is_some() || task.mesos.is_some() {
            return Err(Invalid::new("a job's task is a plain command"));
        }
        let task = TaskTemplate::try_from(task)?;
        task.validate()
            .map_err(|why| why.field().map_or(why.clone(), |key| Invalid::in_field(key, why)))?;
        let first = span("backoff", message.backoff_millis, 1)?.max(Duration::from_millis(10));
        let spec = Self {
            role: message.role.parse().map_err(|why| Invalid::in_field("role", why))?,
            task,
            constraints: constraints
                .collect::<Result<_, _>>()
                .map_err(|why| Invalid::in_field("constraints", why))?,
            kind,
            backoff: (first, span("max_backoff", message.max_backoff_millis, 60)?.max(first)),
            message,
        };
        spec.check_count(spec.message.count).map(|()| spec)
    }

    pub fn check_count(&self, count: u64) -> Result<(), Invalid> {
        let allowed = if self.service().is_some() { 0..=INSTANCES } else { 1..=INDICES };
        if allowed.contains(&count) {
            return self.check_instance_volumes(count);
        }
        let (least, most) = allowed.into_inner();
        Err(Invalid::in_field("count", format!("a {} job has {least} to {most}", self.kind_name())))
    }

    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            Kind::Service(_) => "service",
            Kind::Batch(_) => "batch",
            Kind::Cron(_) => "cron",
        }
    }

    pub fn service(&self) -> Option<Service> {
        if let Kind::Service(it) = self.kind { Some(it) } else { None }
    }

    /// The settings of each run, for a batch or a cron job.
    pub fn batch(&self) -> Option<Policy> {
        match &self.kind {
            Kind::Service(_) => None,
            Kind::Batch(it) => Some(*it),
            Kind::Cron(it) => Some(it.run),
        }
    }

    /// The wait after this many failures in a row.
    pub fn backoff(&self, failures: u32) -> Duration {
        let (first, longest) = self.backoff;
        first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(longest)
    }

    /// After an instance has been up this long, its count of failures starts again from zero.
    pub fn backoff_reset(&self) -> Duration {
        (10 * self.backoff.1).max(LEAST_BACKOFF_RESET)
    }

    /// If not, an edit replaces a service's instances.
    pub fn has_same_tasks(&self, other: &Self) -> bool {
        (&self.task, &self.constraints, &self.role, self.message.priority)
            == (&other.task, &other.constraints, &other.role, other.message.priority)
            && self.stops_first() == other.stops_first()
            && self.instance_mounts(0).eq(other.instance_mounts(0))
    }

    fn stops_first(&self) -> bool {
        self.service().is_some_and(|it| it.stop_first)
    }

    /// Whether a task that failed under `old` might succeed under this. A new priority or
    /// role alone would not help.
    pub fn may_mend(&self, old: &Self) -> bool {
        (&self.task, &self.constraints) != (&old.task, &old.constraints)
    }

    pub fn template(&self) -> Task {
        let name = &self.message.name;
        let task = Task::from_template(self.task.clone())
            .group(name)
            .label(JOB_LABEL, name)
            .env("ALLOT_JOB", name);
        let task = task.role(self.role.clone()).priority(self.message.priority).requeue(false);
        // An instance of a service has no progress to lose.
        let task = task.checkpoints(self.task.checkpoints || self.service().is_some());
        // A service is down while it waits, so it takes any agent, even one where it has failed.
        let task = task.wait_for_other_agents(self.service().is_none());
        let task = if self.stops_first() { task.label(WAIT_FOR_AGENT_LABEL, "true") } else { task };
        self.constraints.iter().cloned().fold(task, Task::constraint)
    }

    /// The schedule with its zone, for a cron job.
    pub fn schedule_text(&self) -> String {
        let Some(WireKind::Cron(it)) = &self.message.kind else { return String::new() };
        format!(
            "{} in {}",
            it.schedule,
            if it.time_zone.is_empty() { "UTC" } else { &it.time_zone }
        )
    }
}
