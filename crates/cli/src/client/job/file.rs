//! Reads a job file into the `JobSpec` that the master takes.
//!
//! The keys that describe the task are in `options`, shared with `allot run`. Those of the job
//! itself are the fields of the structs here. `sections` reads steps and notifications.

use std::path::Path;

use allot_jobs::Trigger;
use allot_model::{Indices, Invalid, TaskTemplate};
use allot_proto::millis;
use allot_sdk::api;
use allot_sdk::api::job_spec::Kind as WireKind;
use serde::Deserialize;

use super::keys::{self, ALL_KINDS, Key};
use super::sections;
use crate::options::{Given, InstanceVolume, TaskOptions, TimeSpan};
use crate::toml_file::{Document, Scalar, TomlFile, keys_of};

#[derive(Deserialize)]
struct JobKeys {
    name: Option<String>,
    kind: Option<Kind>,
    count: Option<u64>,
    role: Option<String>,
    #[serde(default)]
    after: Vec<String>,
    backoff: Option<TimeSpan>,
    max_backoff: Option<TimeSpan>,
    #[serde(default)]
    instance_volumes: Vec<InstanceVolume>,
    indices: Option<Vec<Scalar>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Service,
    Batch,
    Cron,
}

#[derive(Deserialize)]
struct ServiceKeys {
    max_down: Option<u64>,
    #[serde(default)]
    stop_first: bool,
    min_healthy: Option<TimeSpan>,
    shutdown_delay: Option<TimeSpan>,
    #[serde(default)]
    update: UpdateKeys,
}

#[derive(Default, Deserialize)]
struct UpdateKeys {
    batch: Option<u64>,
    deadline: Option<TimeSpan>,
    max_failures: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct BatchKeys {
    parallelism: Option<u64>,
    retries: Option<u32>,
    max_failed: Option<u64>,
}

#[derive(Deserialize)]
struct CronKeys {
    schedule: Option<String>,
    time_zone: Option<String>,
    overlap: Option<Overlap>,
    missed: Option<Missed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Overlap {
    Skip,
    Queue,
    Replace,
    Allow,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Missed {
    Run,
    Skip,
}

/// Every key, with the kinds of job that may have it.
pub(super) fn known_keys() -> Vec<Key> {
    let names = |keys: &[&str]| Vec::from_iter(keys.iter().map(ToString::to_string));
    let update = keys_of::<UpdateKeys>().iter().map(|key| format!("update.{key}"));
    let all = ALL_KINDS;
    let groups = [
        (names(keys_of::<JobKeys>()), all),
        (names(&Trigger::ALL.map(Trigger::key)), all),
        (names(&["steps"]), &["batch", "cron"]),
        (TaskOptions::keys().collect(), all),
        (names(keys_of::<ServiceKeys>()), &["service"]),
        (update.collect(), &["service"]),
        (names(keys_of::<BatchKeys>()), &["batch", "cron"]),
        (names(keys_of::<CronKeys>()), &["cron"]),
    ];
    let key = |name: String, kinds| match name.as_str() {
        "instance_volumes" => Key { name, kinds: &["service"] },
        "checkpoints" | "indices" => Key { name, kinds: &["batch", "cron"] },
        _ => Key { name, kinds },
    };
    let groups = groups.into_iter();
    groups.flat_map(|(names, kinds)| names.into_iter().map(move |name| key(name, kinds))).collect()
}

pub struct JobFile {
    pub spec: api::JobSpec,
    file: TomlFile,
}

impl JobFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(TomlFile::read(path, "job file")?, &path.with_file_name(""))
    }

    fn parse(file: TomlFile, directory: &Path) -> anyhow::Result<Self> {
        let document = file.parse()?;
        keys::check(&document, &known_keys(), &[])?;
        let spec = spec(&document, directory)?;
        if let Err(why) = allot_jobs::check(&spec) {
            let place = match why.field() {
                Some("steps") => place_of_faulty_step(&document, &spec),
                field => field.and_then(|key| document.place(key)),
            };
            let located = format!("{}: {why}", place.as_ref().unwrap_or(&file.name));
            return Err(anyhow::Error::new(why).context(located));
        }
        drop(document);
        Ok(Self { spec, file })
    }

    /// Adds the file and line to an error from the master that is about one of the file's keys.
    pub fn locate(&self, error: allot_sdk::Error) -> anyhow::Error {
        if let allot_sdk::Error::Refused(refusal) = &error
            && let Some(key) = &refusal.field
            && let Some(place) = self.file.parse().ok().and_then(|document| document.place(key))
        {
            let located = format!("{place}: {error}");
            return anyhow::Error::new(error).context(located);
        }
        error.into()
    }
}

/// The header of the first step with which the job is refused.
fn place_of_faulty_step(document: &Document, spec: &api::JobSpec) -> Option<String> {
    let is_refused = |&at: &usize| {
        let steps = spec.steps[..=at].to_vec();
        allot_jobs::check(&api::JobSpec { steps, ..spec.clone() }).is_err()
    };
    let at = (0..spec.steps.len()).find(is_refused)?;
    Some(document.file.place(sections::step_entries(document).get(at)?.offset))
}

fn missing(document: &Document, key: &str, example: &str) -> anyhow::Error {
    let is_misplaced = document.get(&format!("health.{key}")).is_some();
    let place = if is_misplaced { " above [health], where it is the check's" } else { "" };
    document.error(key, format!("it is missing; add a line like {key} = {example}{place}"))
}

fn optional_millis(span: Option<TimeSpan>) -> Option<u64> {
    span.map(|span| millis(span.0))
}

/// The task that a document describes, with its priority and its constraints. `job` is the whole
/// file.
pub(super) fn task(
    document: &Document,
    job: &Document,
    directory: &Path,
) -> anyhow::Result<(TaskTemplate, i32, Vec<api::Constraint>)> {
    let options = TaskOptions::from_file(document)?;
    let located = |why: Invalid| {
        let located = document.error(why.field().unwrap_or("command"), &why).to_string();
        anyhow::Error::new(why).context(located)
    };
    // This does not depend on the number of steps, or a new step would change the others' files.
    let templates = if job.get("steps").is_some() { sections::MOST_TASKS } else { 1 };
    let template = options.template_among(templates, directory).map_err(located)?;
    let constraints = options.constraints().map_err(located)?;
    options.warn_of_mistakes(&template, directory, Given::InJobFile);
    Ok((template, options.priority, constraints.into_iter().map(Into::into).collect()))
}

fn spec<'a>(document: &'a Document<'a>, directory: &Path) -> anyhow::Result<api::JobSpec> {
    let JobKeys { name, kind, count, role, after, backoff, max_backoff, instance_volumes, indices } =
        document.deserialize()?;
    let name = name.ok_or_else(|| missing(document, "name", "\"web\""))?;
    let example = if document.get("steps").is_some() { "\"batch\"" } else { "\"service\"" };
    let kind = kind.ok_or_else(|| missing(document, "kind", example))?;
    let indices = indices.map(|it| Vec::from_iter(it.into_iter().map(|it| it.0)).join(",").parse());
    let indices: Option<Indices> =
        indices.transpose().map_err(|why| document.error("indices", why))?;
    let steps = sections::steps(document, directory)?;
    let mut own = api::JobSpec::default();
    if steps.is_empty() {
        document
            .get("command")
            .or(document.get("image"))
            .ok_or_else(|| missing(document, "command", "[\"echo\", \"hello\"]"))?;
        let (template, priority, constraints) = task(document, document, directory)?;
        own = api::JobSpec { task: Some(template.into()), priority, constraints, ..own };
    }
    Ok(api::JobSpec {
        name,
        role: role.unwrap_or_default(),
        count: count.or(indices.as_ref().map(Indices::end)).unwrap_or(1),
        indices: indices.as_ref().map(allot_jobs::index_ranges).unwrap_or_default(),
        priority: own.priority,
        task: own.task,
        constraints: own.constraints,
        steps,
        on_failure: sections::hook(document, Trigger::Failure, directory)?,
        on_success: sections::hook(document, Trigger::Success, directory)?,
        after,
        kind: Some(match kind {
            Kind::Service => WireKind::Service(service(document)?),
            Kind::Batch => WireKind::Batch(batch(document)?),
            Kind::Cron => WireKind::Cron(cron(document)?),
        }),
        instance_volumes: instance_volumes.into_iter().map(|it| it.0).collect(),
        backoff_millis: optional_millis(backoff),
        max_backoff_millis: optional_millis(max_backoff),
    })
}

fn service(document: &Document) -> anyhow::Result<api::ServiceSpec> {
    let ServiceKeys { max_down, stop_first, min_healthy, shutdown_delay, update } =
        document.deserialize()?;
    let UpdateKeys { batch, deadline, max_failures } = update;
    Ok(api::ServiceSpec {
        max_down,
        stop_first,
        batch,
        min_healthy_millis: optional_millis(min_healthy),
        shutdown_delay_millis: optional_millis(shutdown_delay).unwrap_or(0),
        deadline_millis: optional_millis(deadline),
        max_failures: max_failures.unwrap_or(0),
    })
}

pub(super) fn batch(document: &Document) -> anyhow::Result<api::BatchSpec> {
    let BatchKeys { parallelism, retries, max_failed } = document.deserialize()?;
    Ok(api::BatchSpec { parallelism, retries: retries.unwrap_or(0), max_failed })
}

fn cron(document: &Document) -> anyhow::Result<api::CronSpec> {
    let CronKeys { schedule, time_zone, overlap, missed } = document.deserialize()?;
    let overlap = match overlap {
        None | Some(Overlap::Skip) => api::cron_spec::Overlap::Skip,
        Some(Overlap::Queue) => api::cron_spec::Overlap::Queue,
        Some(Overlap::Replace) => api::cron_spec::Overlap::Replace,
        Some(Overlap::Allow) => api::cron_spec::Overlap::Allow,
    };
    Ok(api::CronSpec {
        schedule: schedule.ok_or_else(|| missing(document, "schedule", "\"30 2 * * *\""))?,
        time_zone: time_zone.unwrap_or_default(),
        overlap: overlap.into(),
        skip_missed: matches!(missed, Some(Missed::Skip)),
        run: Some(batch(document)?),
    })
}

#[cfg(test)]
mod tests;
