//! Reads a configuration file into the text that each flag would take.

use std::path::Path;

use allot_model::suggestion;
use anyhow::{Context, bail, ensure};
use clap::Arg;
use toml::de::DeValue;

use crate::toml_file::{self, TomlFile, scalar};

/// One key of the file.
pub struct Entry<'a> {
    pub flag: &'a Arg,
    pub text: String,
    /// The file, the line and the key, for messages.
    pub origin: String,
}

/// Refuses a key that is none of `flags`.
pub fn read<'a>(path: &Path, flags: &[&'a Arg]) -> anyhow::Result<Vec<Entry<'a>>> {
    entries(&TomlFile::read(path, "configuration file")?, flags)
}

/// As [`read`], for a file that has been read.
pub fn entries<'a>(file: &TomlFile, flags: &[&'a Arg]) -> anyhow::Result<Vec<Entry<'a>>> {
    let document = file.parse()?;

    let mut entries: Vec<Entry> = Vec::new();
    for toml_file::Entry { key, offset, value } in toml_file::entries(&document.root) {
        let place = file.place(offset);
        let long = key.to_ascii_lowercase().replace('_', "-");
        let Some(&flag) = flags.iter().find(|flag| flag.get_long() == Some(&long)) else {
            bail!("{place}: unknown key {key:?}; {}", remedy(&long, value, flags));
        };
        ensure!(entries.iter().all(|entry| entry.flag != flag), "{place}: {long} is given twice");
        let origin = format!("{place}: {key}");
        entries.push(Entry { flag, text: flag_text(flag, value).context(origin.clone())?, origin });
    }
    Ok(entries)
}

fn remedy(unknown: &str, value: &DeValue, flags: &[&Arg]) -> String {
    let keys = || flags.iter().filter_map(|flag| flag.get_long());
    match suggestion(unknown, keys()) {
        Some(hint) => hint,
        None if value.is_table() => "keys go at the top of the file, under no [section]".into(),
        None => format!("the keys are {}", keys().collect::<Vec<_>>().join(", ")),
    }
}

/// Converts a TOML value to the flag's text. A flag takes a list or a table if its `value_name`
/// ends like `USER,...` or `NAME:VALUE;...`.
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
