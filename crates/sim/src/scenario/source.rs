//! A scenario as it was written, with what the command line adds, and the runs that follow from it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::document::{self, Document, Entry, NAMED, SINGLE, normal};
use super::fields::{count, remedy_for, span, table};
use super::{Result, Scenario, ScenarioError, cluster, master, refuse, shipped, tenants};
use crate::trace::{read_agents, read_trace};

const BYTES: u64 = 4 << 20;
const RUNS: usize = 64;
const TOP: [&str; 5] = ["name", "description", "seed", "duration", "commit_time"];

/// A scenario whose values can still be replaced. The default is an empty one.
#[derive(Clone, Debug, Default)]
pub struct Source {
    document: Document,
    /// These take precedence over the variants.
    overrides: Vec<Entry>,
    sweeps: Vec<Vec<(String, Vec<Entry>)>>,
}

impl Source {
    /// Reads a file or, if there is none of that name, a shipped scenario.
    pub fn open(path: &Path) -> Result<Self> {
        let file = path.display().to_string();
        if let Some(text) = shipped::text(&file).filter(|_| !path.is_file()) {
            return Self::parse(&file, text);
        }
        if path
            .extension()
            .is_some_and(|it| ["csv", "swf", "json"].iter().any(|end| it.eq_ignore_ascii_case(end)))
        {
            return refuse(&file, "a scenario is TOML; give a trace with --trace");
        }
        let mut bytes = Vec::new();
        if let Err(error) =
            File::open(path).and_then(|it| it.take(BYTES + 1).read_to_end(&mut bytes))
        {
            let names: Vec<_> = shipped::ALL.iter().map(|(name, _)| *name).collect();
            let why = format!("{error}; the shipped scenarios are {}", names.join(", "));
            return refuse(&format!("cannot read {file}"), why);
        }
        if bytes.len() as u64 > BYTES {
            return refuse(&file, "a scenario is at most 4MiB; give a trace with --trace");
        }
        let Some(text) = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) else {
            return refuse(&file, "it is not UTF-8, as TOML must be; save it as UTF-8");
        };
        let mut source = Self::parse(&file, &text)?;
        let Document { entries, variants } = &mut source.document;
        let all = entries.iter_mut().chain(variants.iter_mut().flat_map(|(_, entries)| entries));
        let files = all.filter(|it| it.section == "trace" && it.field.ends_with("file"));
        for value in files.flat_map(|entry| &mut entry.values) {
            *value = path.with_file_name(&*value).display().to_string();
        }
        Ok(source)
    }

    /// `file` is for messages.
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        Ok(Self { document: document::parse(file, text)?, ..Self::default() })
    }

    /// Gives one field, and adds its table if need be. `origin` is for messages.
    pub fn put(&mut self, origin: &str, [section, name, field]: [&str; 3], value: &str) {
        self.overrides.push(Entry {
            section: section.into(),
            name: name.into(),
            field: field.into(),
            values: vec![value.into()],
            origin: origin.into(),
        });
    }

    /// Applies `KEY=VALUE` to every run.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let (key, value) = sides("--set", assignment)?;
        self.overrides.extend(self.resolve(&format!("--set {key}"), key, value)?);
        Ok(())
    }

    /// Makes a run for each value of `KEY=A,B,C`, in place of the variants. Sweeps multiply.
    pub fn sweep(&mut self, assignment: &str) -> Result<()> {
        let (key, values) = sides("--sweep", assignment)?;
        let mut depth = 0i32;
        let values = values.split(|c| {
            depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
            c == ',' && depth == 0
        });
        let step = |value: &str| {
            let entries = self.resolve(&format!("--sweep {key}"), key, value.trim())?;
            Ok((format!("{key}={}", value.trim()), entries))
        };
        let steps = values.map(step).collect::<Result<_>>()?;
        self.sweeps.push(steps);
        Ok(())
    }

    /// Runs this variant alone.
    pub fn choose(&mut self, variant: &str) -> Result<()> {
        let variants = std::mem::take(&mut self.document.variants);
        let Some((name, entries)) = variants.iter().find(|(name, _)| name == variant) else {
            let remedy = remedy_for(variant, variants.iter().map(|(name, _)| &**name));
            return refuse("--variant", format!("no variant is named {variant:?}; {remedy}"));
        };
        self.document.entries.extend_from_slice(entries);
        self.put("--variant", ["", "", "name"], name);
        Ok(())
    }

    fn resolve(&self, origin: &str, key: &str, value: &str) -> Result<Vec<Entry>> {
        let (path, field) = key.rsplit_once('.').unwrap_or(("", key));
        let (section, name) = path.split_once('.').unwrap_or((path, ""));
        let (mut section, field) = (normal(section), normal(field));
        if section.is_empty() && master::KEYS.contains(&&*field) {
            section = "master".into();
        } else if section.is_empty() && master::PROTECTIONS.contains(&&*field) {
            section = "protections".into();
        } else if section.is_empty() && !TOP.contains(&&*field) {
            let known = master::KEYS.into_iter().chain(master::PROTECTIONS).chain(TOP);
            return refuse(origin, format!("unknown key; {}", remedy_for(&field, known)));
        }
        let all = self.document.entries.iter().chain(&self.overrides);
        let mut known: Vec<_> =
            all.filter(|it| it.section == section).map(|it| &*it.name).collect();
        known.sort_unstable();
        known.dedup();
        let names = match name {
            "" if section.is_empty() || SINGLE.contains(&&*section) => vec![""],
            _ if !NAMED.contains(&&*section) => {
                let remedy = remedy_for(&section, NAMED.into_iter().chain(SINGLE));
                return refuse(origin, format!("there is no table {path:?}; {remedy}"));
            }
            "" | "*" if !known.is_empty() => known,
            _ if known.contains(&name) || (section == "roles" && !name.is_empty()) => vec![name],
            _ => {
                let remedy = remedy_for(name, known.iter().copied());
                return refuse(
                    origin,
                    format!("none of the {section} is named {name:?}; {remedy}"),
                );
            }
        };
        let entry = |name: &str| Entry {
            section: section.clone(),
            name: name.into(),
            field: field.clone(),
            values: vec![value.into()],
            origin: origin.into(),
        };
        Ok(names.into_iter().map(entry).collect())
    }

    /// Every run, each checked, so that no mistake shows only after an hour.
    pub fn scenarios(&self) -> Result<Vec<Scenario>> {
        let Document { entries: written, variants } = &self.document;
        let runs = match self.sweeps.is_empty() {
            true => variants.len() + 1,
            false => self.sweeps.iter().fold(1usize, |runs, it| runs.saturating_mul(it.len())),
        };
        if runs > RUNS {
            return refuse(&format!("this makes {runs} runs"), format!("the limit is {RUNS}"));
        }
        let mut swept = vec![(String::new(), [&written[..], &self.overrides].concat())];
        for sweep in &self.sweeps {
            let each = swept.iter().flat_map(|before| sweep.iter().map(move |step| (before, step)));
            swept = each
                .map(|(before, step)| {
                    (format!("{} {}", before.0, step.0), [&before.1[..], &step.1].concat())
                })
                .collect();
        }
        let varied = variants.iter().filter(|_| self.sweeps.is_empty());
        let varied =
            varied.map(|(name, own)| (name.clone(), [&written[..], own, &self.overrides].concat()));
        swept.into_iter().chain(varied).map(|(name, all)| scenario(name.trim(), &all)).collect()
    }
}

fn sides<'a>(flag: &str, assignment: &'a str) -> Result<(&'a str, &'a str)> {
    match assignment.split_once('=') {
        Some((key, value)) => Ok((key.trim(), value)),
        None => refuse(flag, format!("{assignment:?} has no '='; write, say, offer_hold=1s")),
    }
}

fn scenario(name: &str, entries: &[Entry]) -> Result<Scenario> {
    let is_misplaced = |it: &&Entry| it.section.is_empty() && master::KEYS.contains(&&*it.field);
    if let Some(entry) = entries.iter().find(is_misplaced) {
        return refuse(&entry.origin, "this goes under [master]");
    }
    let top = table(entries, "", &[&TOP[..], &SINGLE, &NAMED, &["variants"]].concat())?;
    let seed = top.get("seed", count(0, u64::MAX))?.unwrap_or(1);
    let duration = top.get("duration", span)?;
    let (settings, roles) = (master::read(entries)?, cluster::roles(entries)?);

    let fields = table(entries, "trace", &tenants::trace_keys())?;
    let unreadable = |error: crate::trace::TraceError| ScenarioError(error.to_string());
    let listed = fields.parsed::<PathBuf>("agents_file")?.map(|path| read_agents(&path));
    let agents =
        cluster::agents(entries, listed.transpose().map_err(unreadable)?.unwrap_or_default())?;
    let format = fields.parsed("format")?;
    let trace = fields.parsed::<PathBuf>("file")?.map(|path| read_trace(&path, format));
    let trace = trace.transpose().map_err(unreadable)?;
    if trace.is_none()
        && let Some(key) =
            tenants::trace_keys().iter().find(|&&it| it != "agents_file" && fields.has(it))
    {
        return refuse(fields.origin(key), "this is about a trace, and no trace file is given");
    }
    let mut notes = trace.as_ref().map(|it| it.notes.clone()).unwrap_or_default();
    if fields.get("at_once", allot_model::units::parse_bool)? == Some(true) {
        notes.push("every task of the trace is submitted at the start".into());
    } else if let Some(speedup) = fields.parsed::<String>("speedup")? {
        notes.push(format!("the trace's tasks arrive {speedup} times as fast as recorded"));
    }
    let frameworks = tenants::read(entries, trace.map(|trace| (&fields, trace)), duration)?;
    for (role, _) in
        roles.iter().filter(|(role, _)| !frameworks.iter().any(|it| it.role.is_within(role)))
    {
        notes.push(format!("no framework is in the role {role}"));
    }
    Ok(Scenario {
        inputs: [fields.parsed("file")?, fields.parsed("agents_file")?]
            .into_iter()
            .flatten()
            .collect(),
        name: match name {
            "" => top.parsed("name")?.unwrap_or_else(|| "base".into()),
            _ => name.into(),
        },
        description: top.parsed("description")?.unwrap_or_default(),
        seed,
        duration,
        commit_time: top.get("commit_time", span)?.unwrap_or_default(),
        frameworks,
        failures: cluster::failures(entries, &agents, seed)?,
        settings,
        agents,
        roles,
        notes,
    })
}
