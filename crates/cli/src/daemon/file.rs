//! Reads a configuration file into the text that each flag would take.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Arg;
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;

/// One key of the file.
pub struct Entry<'a> {
    pub flag: &'a Arg,
    pub text: String,
    /// The file, the line and the key, for messages.
    pub origin: String,
}

/// Refuses a key that is none of `flags`.
pub fn read<'a>(path: &Path, flags: &[&'a Arg]) -> anyhow::Result<Vec<Entry<'a>>> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read the configuration file {}", path.display()))?;
    let name = path.display();
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is above the limit of 1MiB");
    let source = (String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')))
        .with_context(|| format!("{name} is not UTF-8, as TOML must be; save it as UTF-8"))?;
    let place = |offset| {
        let line = 1 + source.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{name}, line {line}")
    };
    let table = DeTable::parse(&source).map_err(|error| {
        let place = error.span().map_or(name.to_string(), |span| place(span.start));
        anyhow!("{place}: {}; a line of TOML reads key = \"value\"", error.message())
    })?;

    let mut entries: Vec<Entry> = Vec::new();
    for (key, value) in table.get_ref() {
        let (place, key, value) = (place(key.span().start), key.get_ref(), value.get_ref());
        let long = key.to_ascii_lowercase().replace('_', "-");
        let Some(&flag) = flags.iter().find(|flag| flag.get_long() == Some(&long)) else {
            bail!("{place}: unknown key {key:?}; {}", suggestion(&long, value, flags));
        };
        ensure!(entries.iter().all(|entry| entry.flag != flag), "{place}: {long} is given twice");
        let origin = format!("{place}: {key}");
        entries.push(Entry { flag, text: flag_text(flag, value).context(origin.clone())?, origin });
    }
    Ok(entries)
}

fn suggestion(unknown: &str, value: &DeValue, flags: &[&Arg]) -> String {
    let keys = || flags.iter().filter_map(|flag| flag.get_long());
    let nearest = (keys().map(|key| (strsim::jaro_winkler(unknown, key), key)))
        .max_by(|(left, _), (right, _)| left.total_cmp(right));
    match nearest {
        Some((likeness, key)) if likeness > 0.8 => format!("did you mean {key:?}?"),
        _ if value.is_table() => "keys go at the top of the file, under no [section]".into(),
        _ => format!("the keys are {}", keys().collect::<Vec<_>>().join(", ")),
    }
}

/// A flag shows by the name of its value, such as `USER,...` or `NAME:VALUE;...`, that it takes
/// a list or a table.
fn flag_text(flag: &Arg, value: &DeValue) -> anyhow::Result<String> {
    let shape = flag.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
    match value {
        DeValue::Array(_) if shape.ends_with("...") => list(value),
        DeValue::Table(table) if shape.ends_with(";...") => {
            let entries = table.iter().map(|(name, value)| {
                let (name, value) = (name.get_ref(), value.get_ref());
                Ok(match value {
                    DeValue::Array(_) if name == "ports" || name.starts_with("ports(") => {
                        format!("{name}:[{}]", list(value)?)
                    }
                    DeValue::Array(_) => format!("{name}:{{{}}}", list(value)?),
                    _ => format!("{name}:{}", scalar(value)?),
                })
            });
            Ok(entries.collect::<anyhow::Result<Vec<_>>>()?.join(";"))
        }
        _ => scalar(value),
    }
}

fn list(value: &DeValue) -> anyhow::Result<String> {
    let items = value.as_array().into_iter().flatten().map(|item| scalar(item.get_ref()));
    Ok(items.collect::<anyhow::Result<Vec<_>>>()?.join(","))
}

/// Numbers keep their spelling, so the attribute `version = 1.10` does not become `1.1`.
fn scalar(value: &DeValue) -> anyhow::Result<String> {
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(truth) => truth.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(_) => bail!("expected one value, not a list"),
        DeValue::Table(_) => bail!("expected one value, not a table or a [section]"),
    })
}
