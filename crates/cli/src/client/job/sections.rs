//! Reads the sections of a job file that describe further tasks: `[steps.NAME]`, `[on_failure]` and
//! `[on_success]`.
//!
//! Such a section inherits keys from the top of the file. It is read as a document of its own, into
//! which those keys are copied, so that an error still names the line where a key was written.

use std::path::Path;

use allot_jobs::Trigger;
use allot_sdk::api;
use anyhow::{anyhow, bail, ensure};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeArray, DeValue};

use super::file::{BatchKeys, batch, task};
use super::keys::{self, Key};
use crate::options::TaskOptions;
use crate::toml_file::{Document, Entry, Value, entries, keys_of, normalised};

/// The most steps and notifications of one job.
pub const MOST_TASKS: usize = allot_jobs::STEPS + Trigger::ALL.len();
/// A step's value for one of these keys adds to the job's. For any other key it replaces the job's.
const ADDED_TABLES: [&str; 3] = ["env", "labels", "max_per"];
const ADDED_LISTS: [&str; 6] = ["files", "fetch", "volumes", "mounts", "secrets", "constraints"];
/// A notification takes only these from the job, so that it starts even where the job cannot.
const INHERITED_BY_HOOKS: [&str; 2] = ["user", "env"];

#[derive(Deserialize)]
struct StepKeys {
    after: Option<Vec<String>>,
    count: Option<u64>,
}

#[derive(Deserialize)]
struct HookKeys {
    webhook: Option<String>,
    retries: Option<u32>,
}

fn with_task_keys(own: &[&[&str]]) -> Vec<Key> {
    let names = own.concat().into_iter().map(String::from).chain(TaskOptions::keys());
    names.map(|name| Key { name, kinds: keys::ALL_KINDS }).collect()
}

/// The items of a list. One value stands for a list of one.
fn items<'a>(value: &Spanned<DeValue<'a>>) -> Vec<Spanned<DeValue<'a>>> {
    match value.get_ref() {
        DeValue::Array(items) => items.to_vec(),
        _ => vec![value.clone()],
    }
}

/// Copies the keys of `job` for which `inherits` holds into `section`.
fn inherit<'a>(section: &mut DeValue<'a>, job: &DeValue<'a>, inherits: impl Fn(&str) -> bool) {
    let (DeValue::Table(section), DeValue::Table(job)) = (section, job) else { return };
    for (key, above) in job {
        let name = normalised(key.get_ref());
        if !inherits(&name) {
            continue;
        }
        let own = section.iter_mut().find(|(own, _)| normalised(own.get_ref()) == name);
        let Some((_, own)) = own else {
            section.insert(key.clone(), above.clone());
            continue;
        };
        if ADDED_LISTS.contains(&&*name) {
            let all: DeArray = items(above).into_iter().chain(items(own)).collect();
            *own.get_mut() = DeValue::Array(all);
        } else if ADDED_TABLES.contains(&&*name)
            && let (DeValue::Table(own), DeValue::Table(above)) = (own.get_mut(), above.get_ref())
        {
            for (key, value) in above {
                own.entry(key.clone()).or_insert(value.clone());
            }
        }
    }
}

/// Checks a section's own keys, and returns it as a document.
fn open<'a>(
    job: &'a Document<'a>,
    entry: &Entry<'a>,
    header: &str,
    known: &[Key],
) -> anyhow::Result<Document<'a>> {
    let expected = Value(entry.value).expected(&format!("a section [{header}]"));
    ensure!(entry.value.is_table(), "{}: {header}: {expected}", job.file.place(entry.offset));
    let section = Document { file: job.file, root: entry.value.clone() };
    keys::check(&section, known, &super::file::known_keys())?;
    Ok(section)
}

/// The entries of `[steps]`, in the order in which they are written.
pub fn step_entries<'a>(job: &'a Document<'a>) -> Vec<Entry<'a>> {
    let mut all: Vec<_> = job.get("steps").into_iter().flat_map(|it| entries(it.value)).collect();
    all.sort_by_key(|it| it.offset);
    all
}

pub fn steps<'a>(job: &'a Document<'a>, directory: &Path) -> anyhow::Result<Vec<api::JobStep>> {
    let all = step_entries(job);
    if job.get("steps").is_some() && all.is_empty() {
        return Err(job.error("steps", "write a section for each step, such as [steps.train]"));
    }
    if let Some(key) = ["count", "indices"].into_iter().find(|it| job.get(it).is_some())
        && !all.is_empty()
    {
        return Err(job.error(key, "a job with steps has none; give each step its own count"));
    }
    let known = with_task_keys(&[keys_of::<StepKeys>(), keys_of::<BatchKeys>()]);
    let inherits = |name: &str| {
        !keys_of::<StepKeys>().contains(&name) && known.iter().any(|key| key.name == name)
    };
    let mut steps = Vec::<api::JobStep>::new();
    for entry in &all {
        let header = format!("steps.{}", entry.key);
        let mut section = open(job, entry, &header, &known)?;
        inherit(&mut section.root, &job.root, inherits);
        if section.get("command").or(section.get("image")).is_none() {
            bail!("{}: [{header}] has no command", job.file.place(entry.offset));
        }
        let StepKeys { after, count } = section.deserialize()?;
        let (task, priority, constraints) = task(&section, job, directory)?;
        steps.push(api::JobStep {
            name: entry.key.into(),
            // A forgotten `after` must not let a step read what the one above has yet to write.
            after: after.unwrap_or_else(|| Vec::from_iter(steps.last().map(|it| it.name.clone()))),
            count: count.unwrap_or(1),
            priority,
            task: Some(task.into()),
            constraints,
            batch: Some(batch(&section)?),
        });
    }
    Ok(steps)
}

pub fn hook<'a>(
    job: &'a Document<'a>,
    trigger: Trigger,
    directory: &Path,
) -> anyhow::Result<Option<api::JobHook>> {
    let header = trigger.key();
    let Some(entry) = job.get(header) else { return Ok(None) };
    let mut known = with_task_keys(&[keys_of::<HookKeys>()]);
    known.retain(|key| key.name != "priority");
    let mut section = open(job, &entry, header, &known)?;
    inherit(&mut section.root, &job.root, |name| INHERITED_BY_HOOKS.contains(&name));
    let HookKeys { webhook, retries } = section.deserialize()?;
    if webhook.is_some() == section.get("command").or(section.get("image")).is_some() {
        let why = "give either webhook = \"https://...\" or a command";
        return Err(anyhow!("{}: {header}: {why}", job.file.place(entry.offset)));
    }
    if let (Some(_), DeValue::Table(table)) = (&webhook, &mut section.root) {
        // A task needs a command to be read. The job scheduler supplies the real one.
        let span = entry.offset..entry.offset;
        let command = Spanned::new(span.clone(), DeValue::String("true".into()));
        table.insert(Spanned::new(span, "command".into()), command);
    }

    let (mut task, _, constraints) = task(&section, job, directory)?;
    if webhook.is_some() {
        task.command.argv.clear();
    }
    let usual = allot_jobs::default_hook_task();
    task.time_limit = task.time_limit.or(usual.time_limit);
    for (name, amount) in usual.resources.amounts().iter() {
        let in_list = section.get("resources").and_then(|it| it.value.as_str()).map(str::parse);
        let in_list = in_list.and_then(Result::ok).unwrap_or_else(allot_model::Resources::default);
        if section.get(name.as_str()).is_none() && in_list.amounts().get(name) == 0 {
            task.resources = task.resources.with_amount(name, amount);
        }
    }
    let webhook = webhook.unwrap_or_default();
    Ok(Some(api::JobHook { task: Some(task.into()), webhook, retries, constraints }))
}
