//! Writes a stored job as a job file, and as JSON with the same keys. A key at its default is left
//! out, and running the file changes nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::display::command_line;
use allot_model::units::format_thousandths;
use allot_sdk::api::cron_spec::Overlap;
use allot_sdk::api::job_spec::Kind as WireKind;
use allot_sdk::{
    Command, Constraint, File, HealthCheck, MountSource, Probe, ResourceName, Resources, Source,
    TaskTemplate, api, format_size,
};
use serde_json::{Map, Value};
use toml_writer::{ToTomlKey, ToTomlValue, TomlStringBuilder};

use crate::spec::{Hook, Spec, Step, describe_volume};

/// Stands for a value that only those who may change the job see.
const HIDDEN: &str = "(hidden)";

/// The keys above a file's first header, or below one header.
struct Section {
    header: Vec<String>,
    keys: Vec<(&'static str, Value)>,
    comments: Vec<String>,
    shows_private: bool,
}

pub fn write(spec: &Spec, count: u64, revision: u64, shows_private: bool) -> api::JobDefinition {
    let section = |header: &[&str]| Section {
        header: header.iter().map(ToString::to_string).collect(),
        keys: Vec::new(),
        comments: Vec::new(),
        shows_private,
    };
    let mut top = section(&[]);
    top.job(spec, count);
    let mut sections = vec![top];
    for (step, message) in spec.steps.iter().zip(&spec.message.steps) {
        let mut below = section(&["steps", &step.name]);
        below.set("after", message.after.clone());
        below.set("count", message.count);
        below.step(step, message.batch.unwrap_or_default());
        sections.push(below);
    }
    for Hook { trigger, webhook, retries, task, constraints } in &spec.hooks {
        let mut below = section(&[trigger.key()]);
        below.set_some("webhook", webhook.as_deref().map(|it| below.private(it)));
        below.set("retries", *retries);
        below.task(task, constraints);
        sections.push(below);
    }
    let toml = sections.iter().map(Section::to_toml).collect::<Vec<_>>().join("\n");
    api::JobDefinition { revision, toml, json: to_json(sections).to_string() }
}

fn to_json(sections: Vec<Section>) -> Value {
    let mut root = Value::Object(Map::new());
    for Section { header, keys, .. } in sections {
        let table = header.iter().fold(&mut root, |table, name| &mut table[name]);
        keys.into_iter().for_each(|(key, value)| table[key] = value);
    }
    root
}

/// A text with characters that a terminal would not show as they are, on one line and in quotes.
fn escaped(text: &str) -> Option<String> {
    let is_hidden = |c: char| c.is_control() || (!c.is_ascii() && c.escape_debug().len() > 1);
    let quoted = text
        .contains(is_hidden)
        .then(|| TomlStringBuilder::new(text).as_basic().to_toml_value())?;
    let shown = |c: char| if is_hidden(c) { format!("\\U{:08X}", u32::from(c)) } else { c.into() };
    Some(quoted.chars().map(shown).collect())
}

fn toml_value(value: &Value) -> String {
    match value {
        Value::String(text) => escaped(text).unwrap_or_else(|| text.to_toml_value()),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(toml_value)).join(", "))
        }
        Value::Object(table) => {
            let pairs = table.iter().map(|(key, it)| {
                format!(
                    "{} = {}",
                    escaped(key).unwrap_or_else(|| key.to_toml_key()),
                    toml_value(it)
                )
            });
            format!("{{ {} }}", Vec::from_iter(pairs).join(", "))
        }
        other => other.to_string(),
    }
}

fn time(span: Duration) -> String {
    humantime::format_duration(span).to_string()
}

fn millis(millis: Option<u64>) -> Option<String> {
    millis.map(|it| time(Duration::from_millis(it)))
}

fn table<const N: usize>(pairs: [(&str, Option<Value>); N]) -> Option<Value> {
    let pairs = pairs.into_iter().filter_map(|(key, value)| Some((key.to_string(), value?)));
    Some(Map::from_iter(pairs)).filter(|it| !it.is_empty()).map(Value::Object)
}

impl Section {
    fn to_toml(&self) -> String {
        let header = Vec::from_iter(self.header.iter().map(|it| it.to_toml_key())).join(".");
        let header = (!header.is_empty()).then(|| format!("[{header}]\n"));
        let keys = self.keys.iter().map(|(key, value)| format!("{key} = {}\n", toml_value(value)));
        let comments = self.comments.iter().map(|it| format!("# {}\n", it.escape_debug()));
        header.into_iter().chain(keys).chain(comments).collect()
    }

    fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.keys.push((key, value.into()));
    }

    fn set_some(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.keys.extend(value.map(|it| (key, it.into())));
    }

    fn set_if(&mut self, key: &'static str, is_on: bool) {
        self.set_some(key, is_on.then_some(true));
    }

    fn list(&mut self, key: &'static str, items: impl IntoIterator<Item = impl ToString>) {
        let items: Vec<_> = items.into_iter().map(|it| it.to_string()).collect();
        self.set_some(key, Some(items).filter(|it| !it.is_empty()));
    }

    fn pairs(&mut self, key: &'static str, pairs: BTreeMap<String, String>) {
        self.set_some(key, (!pairs.is_empty()).then(|| Value::from_iter(pairs)));
    }

    fn private(&self, text: &str) -> String {
        if self.shows_private { text } else { HIDDEN }.into()
    }

    fn job(&mut self, spec: &Spec, count: u64) {
        let api::JobSpec {
            name,
            role,
            after,
            kind,
            backoff_millis,
            max_backoff_millis,
            instance_volumes,
            count: _,
            priority: _,
            task: _,
            constraints: _,
            steps: _,
            indices: _,
            on_failure: _,
            on_success: _,
        } = &spec.message;
        self.set("name", name.clone());
        self.set("kind", spec.kind_name());
        self.set("role", role.clone());
        self.list("after", after);
        self.set_some("backoff", millis(*backoff_millis));
        self.set_some("max_backoff", millis(*max_backoff_millis));
        self.list("instance_volumes", instance_volumes.iter().map(describe_volume));
        let batch = match kind {
            Some(WireKind::Service(service)) => {
                self.service(*service);
                None
            }
            Some(WireKind::Cron(cron)) => {
                self.cron(cron);
                cron.run
            }
            Some(WireKind::Batch(batch)) => Some(*batch),
            None => None,
        };
        if !spec.is_pipeline() {
            self.set("count", count);
            self.set_some("indices", spec.indices.as_ref().map(ToString::to_string));
            self.step(&spec.steps[0], batch.unwrap_or_default());
        }
    }

    fn service(&mut self, service: api::ServiceSpec) {
        let api::ServiceSpec {
            max_down,
            stop_first,
            batch,
            min_healthy_millis,
            deadline_millis,
            max_failures,
            shutdown_delay_millis,
        } = service;
        self.set_some("max_down", max_down);
        self.set_if("stop_first", stop_first);
        self.set_some("min_healthy", millis(min_healthy_millis));
        self.set_some("shutdown_delay", millis(Some(shutdown_delay_millis).filter(|&it| it != 0)));
        let update = table([
            ("batch", batch.map(Into::into)),
            ("deadline", millis(deadline_millis).map(Into::into)),
            ("max_failures", (max_failures != 0).then(|| max_failures.into())),
        ]);
        self.set_some("update", update);
    }

    fn cron(&mut self, cron: &api::CronSpec) {
        let api::CronSpec { schedule, time_zone, overlap: _, skip_missed, run: _ } = cron;
        self.set("schedule", schedule.clone());
        self.set_some("time_zone", Some(time_zone.clone()).filter(|it| !it.is_empty()));
        let overlap =
            Some(cron.overlap()).filter(|it| !matches!(it, Overlap::Unspecified | Overlap::Skip));
        self.set_some("overlap", overlap.map(|it| format!("{it:?}").to_lowercase()));
        self.set_some("missed", skip_missed.then_some("skip"));
    }

    fn step(&mut self, step: &Step, batch: api::BatchSpec) {
        let api::BatchSpec { parallelism, retries, max_failed } = batch;
        self.task(&step.task, &step.constraints);
        self.set_some("priority", Some(step.priority).filter(|&it| it != 0));
        self.set_some("parallelism", parallelism);
        self.set_some("retries", Some(retries).filter(|&it| it != 0));
        self.set_some("max_failed", max_failed);
    }

    fn task(&mut self, task: &TaskTemplate, constraints: &[Constraint]) {
        let TaskTemplate {
            resources,
            command,
            grace,
            requires,
            labels,
            cpu_cap,
            time_limit,
            checkpoints,
            backpressure: _,
            health,
            files,
            image,
            mounts,
            secrets,
            stdin: _,
            output,
        } = task;
        let Command { argv, env, cwd, user, .. } = command;
        self.list("command", argv);
        self.resources(resources);
        self.set_some("cwd", cwd.as_deref().map(|it| self.private(it)));
        self.set_some("user", user.clone());
        self.pairs("env", env.iter().map(|(name, it)| (name.clone(), self.private(it))).collect());
        self.pairs("labels", labels.clone());
        self.files(files);
        self.set_some("output", output.as_deref().map(|it| self.private(it)));
        if let Some(image) = image {
            self.set("image", image.reference.clone());
            self.set_some("image_login", image.login.as_ref().map(ToString::to_string));
            self.set_some("image_user", image.user.clone());
            self.set_some("entrypoint", image.entrypoint.clone());
            self.comments.extend(image.digest.iter().map(|it| format!("The image is {it}")));
        }
        let (volumes, of_host): (Vec<_>, Vec<_>) =
            mounts.iter().partition(|it| matches!(it.source, MountSource::Volume(_)));
        self.list("volumes", volumes);
        self.list("mounts", of_host);
        self.list("secrets", secrets);
        self.list("constraints", constraints);
        self.set_some("time_limit", time_limit.map(time));
        self.set_some("grace", (*grace != TaskTemplate::DEFAULT_GRACE).then(|| time(*grace)));
        self.set_some("require", (*requires != Default::default()).then(|| requires.to_string()));
        self.set_if("cpu_cap", *cpu_cap);
        self.set_if("checkpoints", *checkpoints);
        self.set_some("health", health.as_deref().and_then(|it| self.health(it)));
    }

    fn resources(&mut self, resources: &Resources) {
        self.set(
            "cpus",
            format_thousandths(resources.amounts().cpu_millis())
                .parse::<Value>()
                .unwrap_or_default(),
        );
        self.set("mem", format_size(resources.amounts().mem_bytes()));
        let rest = resources
            .clone()
            .with_amount(&ResourceName::Cpus, 0)
            .with_amount(&ResourceName::Mem, 0);
        self.set_some("resources", (!rest.is_empty()).then(|| rest.to_string()));
    }

    fn files(&mut self, files: &[File]) {
        let mut sent = Vec::new();
        let mut fetched = Vec::new();
        for file in files {
            match &file.source {
                Source::AgentPath(source) | Source::Url(source) => {
                    let options = [
                        Some(format!("as={}", file.path)),
                        file.sha256.as_ref().map(|it| format!("sha256={it}")),
                        file.unpack.then(|| "unpack".into()),
                        file.executable.then(|| "executable".into()),
                    ];
                    let options = Vec::from_iter(options.into_iter().flatten()).join(",");
                    fetched.push(format!("{},{options}", self.private(source)));
                }
                _ => sent.push(self.private(&file.path)),
            }
        }
        self.list("files", sent);
        self.list("fetch", fetched);
    }

    fn health(&self, check: &HealthCheck) -> Option<Value> {
        let (probe, value, port) = match &check.probe {
            Probe::Command(argv) if self.shows_private => ("command", argv.clone().into(), 0),
            Probe::Command(argv) => ("command", self.private(&command_line(argv)).into(), 0),
            Probe::Http { port_index, path, .. } => {
                ("http", self.private(path).into(), *port_index)
            }
            Probe::Tcp { port_index, .. } => ("tcp", true.into(), *port_index),
            _ => return None,
        };
        let usual = HealthCheck::new(check.probe.clone());
        let span = |of: fn(&HealthCheck) -> Duration| {
            (of(check) != of(&usual)).then(|| time(of(check)).into())
        };
        table([
            (probe, Some(value)),
            ("port", (port != 0).then(|| port.into())),
            ("interval", span(|it| it.interval)),
            ("timeout", span(|it| it.timeout)),
            ("start_period", span(|it| it.start_period)),
            (
                "max_failures",
                (check.max_failures != usual.max_failures).then(|| check.max_failures.into()),
            ),
        ])
    }
}
