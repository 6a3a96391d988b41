//! Checks a job's `JobSpec` message, fills in its defaults, and compares two versions of it.

mod differences;
mod hook;
mod instance_volumes;
mod step;
mod tasks;

use std::time::Duration;

use allot_sdk::api::cron_spec::Overlap;
use allot_sdk::api::job_spec::Kind as WireKind;
use allot_sdk::{Indices, Invalid, RoleName, api, limits};
use prost::Message;

pub use self::hook::{Hook, Trigger, default_hook_task};
pub use self::instance_volumes::describe_volume;
pub use self::step::{STEPS, Step};
pub use self::tasks::{tasks_of, templates_of};
use crate::directory::JobId;
use crate::schedule::Schedule;

const NAME_BYTES: usize = 63;
const INSTANCES: u64 = 5000;
const INDICES: u64 = 10_000_000;
const AFTER: usize = 64;
const LEAST_BACKOFF_RESET: Duration = Duration::from_secs(600);
/// Each failed index may add a range to what is stored.
pub const FAILED_INDICES: u64 = 10_000;
/// A description is stored in one note, with a few numbers.
const SPEC_BYTES: usize = limits::NOTE_BYTES - 1024;

#[derive(Clone, Debug)]
pub struct Spec {
    /// The message that it was read from, which is also its stored form.
    pub message: api::JobSpec,
    pub role: RoleName,
    /// Never empty.
    pub steps: Vec<Step>,
    /// If set, the only indices that run.
    pub indices: Option<Indices>,
    pub hooks: Vec<Hook>,
    pub kind: Kind,
    /// The wait after the first failure, and the longest wait.
    backoff: (Duration, Duration),
}

#[derive(Clone, Debug)]
pub enum Kind {
    Service(Service),
    Batch,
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

fn check_name(key: &'static str, what: &str, name: &str) -> Result<(), Invalid> {
    let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || matches!(it, b'_' | b'-'));
    if is_plain && (1..=NAME_BYTES).contains(&name.len()) && !name.starts_with('-') {
        return Ok(());
    }
    Err(Invalid::in_field(
        key,
        Invalid::value(what, name, "use 1 to 63 letters, digits, '_' and '-', with no '-' first"),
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

impl Spec {
    pub fn read(message: api::JobSpec) -> Result<Self, Invalid> {
        let spec = Self::read_stored(message)?;
        if let Kind::Cron(cron) = &spec.kind {
            cron.schedule.check_that_it_comes()?;
        }
        spec.check_room_in_tasks()?;
        Invalid::unless_within("bytes in the job", spec.message.encoded_len(), SPEC_BYTES)?;
        Ok(spec)
    }

    /// Like `read`, but without the checks that a job of an earlier release may not pass.
    pub fn read_stored(mut message: api::JobSpec) -> Result<Self, Invalid> {
        check_name("name", "job name", &message.name)?;
        let mut batch = api::BatchSpec::default();
        let kind = match &message.kind {
            None => {
                return Err(Invalid::in_field(
                    "kind",
                    "it is missing; write \"service\", \"batch\" or \"cron\"",
                ));
            }
            Some(WireKind::Service(_)) if !message.steps.is_empty() => {
                return Err(Invalid::in_field("steps", "only a batch or a cron job has steps"));
            }
            Some(WireKind::Service(it)) => {
                Kind::Service(Service::read(it, !message.instance_volumes.is_empty())?)
            }
            Some(WireKind::Batch(it)) => {
                batch = *it;
                Kind::Batch
            }
            Some(WireKind::Cron(_)) if !message.after.is_empty() => {
                return Err(Invalid::in_field(
                    "after",
                    "a cron job waits for no other job; for work that runs in order on a schedule, \
                     give this job a section such as [steps.first] for each step",
                ));
            }
            Some(WireKind::Cron(it)) => {
                batch = it.run.unwrap_or_default();
                let overlap = Some(it.overlap()).filter(|&it| it != Overlap::Unspecified);
                Kind::Cron(Box::new(Cron {
                    schedule: Schedule::read(&it.schedule, &it.time_zone)?,
                    overlap: overlap.unwrap_or(Overlap::Skip),
                    skip_missed: it.skip_missed,
                }))
            }
        };
        Invalid::unless_within("jobs", message.after.len(), AFTER)
            .map_err(|why| Invalid::in_field("after", why))?;
        for text in &message.after {
            let qualified = JobId::qualified(text).map(|it| it.name);
            check_name("after", "job name", qualified.as_ref().unwrap_or(text))?;
        }
        if message.after.contains(&message.name) {
            return Err(Invalid::in_field(
                "after",
                format!("{0} -> {0} is a cycle; take {0:?} out", message.name),
            ));
        }
        let steps = Step::read_all(&message, batch)?;
        if !message.steps.is_empty() {
            message.count = steps.iter().filter_map(|it| it.count).sum();
        }
        let chosen = Indices::chosen(message.indices.iter().map(|it| (it.first, it.last)))
            .map_err(|why| Invalid::in_field("indices", why))?;
        let first = span("backoff", message.backoff_millis, 1)?.max(Duration::from_millis(10));
        let spec = Self {
            role: message.role.parse().map_err(|why| Invalid::in_field("role", why))?,
            steps,
            indices: Some(chosen).filter(|it| !it.is_empty()),
            hooks: Hook::read_all(&message)?,
            kind,
            backoff: (first, span("max_backoff", message.max_backoff_millis, 60)?.max(first)),
            message,
        };
        spec.check_count(spec.message.count).map(|()| spec)
    }

    pub fn check_count(&self, count: u64) -> Result<(), Invalid> {
        match &self.indices {
            Some(_) if self.service().is_some() || self.is_pipeline() => {
                return Err(Invalid::in_field("indices", "a service or a job with steps has none"));
            }
            Some(chosen) if chosen.end() > count => {
                let why = format!("{} is not below the count, which is {count}", chosen.end() - 1);
                return Err(Invalid::in_field("indices", why));
            }
            None if self.is_pipeline() && count != self.message.count => {
                return Err(Invalid::in_field("count", "each step has its own; edit the job file"));
            }
            None if self.is_pipeline() => return self.check_instance_volumes(count),
            _ => {}
        }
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
            Kind::Batch => "batch",
            Kind::Cron(_) => "cron",
        }
    }

    pub fn service(&self) -> Option<Service> {
        if let Kind::Service(it) = self.kind { Some(it) } else { None }
    }

    pub fn is_pipeline(&self) -> bool {
        !self.message.steps.is_empty()
    }

    pub fn position(&self, step: &str) -> Option<usize> {
        self.steps.iter().position(|it| it.name == step)
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.position(name).map(|at| &self.steps[at])
    }

    pub fn hook(&self, trigger: Trigger) -> Option<&Hook> {
        self.hooks.iter().find(|it| it.trigger == trigger)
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
        let is_same = |(own, other): (&Step, &Step)| {
            (&own.name, own.priority) == (&other.name, other.priority) && !own.may_mend(other)
        };
        (&self.role, self.steps.len()) == (&other.role, other.steps.len())
            && self.steps.iter().zip(&other.steps).all(is_same)
            && self.stops_first() == other.stops_first()
            && self.instance_mounts(0).eq(other.instance_mounts(0))
    }

    fn stops_first(&self) -> bool {
        self.service().is_some_and(|it| it.stop_first)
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
