//! Reads a job file or a daemon's configuration file, and names the file and line in each error.

mod de;
mod syntax;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

pub use self::de::{OneOrList, Scalar, Value, keys_of};

const MAX_BYTES: u64 = 1 << 20;

pub struct TomlFile {
    pub name: String,
    pub text: String,
}

impl TomlFile {
    pub fn read(path: &Path, what: &str) -> anyhow::Result<Self> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        (File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)))
            .with_context(|| format!("cannot read the {what} {name}"))?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is above the limit of 1MiB");
        let text = (String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')))
            .with_context(|| format!("{name} is not UTF-8, as TOML must be; save it as UTF-8"))?;
        Ok(Self { name, text })
    }

    /// The file and the line of a byte, for messages.
    pub fn place(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", self.name)
    }

    pub fn parse(&self) -> anyhow::Result<Document<'_>> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            let place = error.span().map_or(self.name.clone(), |span| self.place(span.start));
            match error.span().and_then(|span| syntax::likely_mistake(self, span.start)) {
                Some(mistake) => anyhow!("{place}: {mistake}"),
                None => {
                    anyhow!("{place}: {}; a line of TOML reads key = \"value\"", error.message())
                }
            }
        })?;
        Ok(Document { file: self, root: DeValue::Table(table.into_inner()) })
    }
}

/// A parsed file. A key in a section is written like `health.timeout`.
pub struct Document<'a> {
    pub file: &'a TomlFile,
    pub root: DeValue<'a>,
}

/// One key of a table, with its value.
pub struct Entry<'a> {
    /// As it is written.
    pub key: &'a str,
    /// Where the key begins in the file.
    pub offset: usize,
    pub value: &'a DeValue<'a>,
}

/// The entries of a table. Any other value has none.
pub fn entries<'a>(table: &'a DeValue<'a>) -> impl Iterator<Item = Entry<'a>> {
    table.as_table().into_iter().flatten().map(|(key, value)| Entry {
        key: key.get_ref(),
        offset: key.span().start,
        value: value.get_ref(),
    })
}

/// Keys ignore case, and `-` stands for `_`.
pub fn normalised(key: &str) -> String {
    key.to_ascii_lowercase().replace('-', "_")
}

impl Document<'_> {
    /// Reads the keys that `T` has, and ignores the others.
    pub fn deserialize<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        serde_path_to_error::deserialize(Value(&self.root)).map_err(|error| {
            let keys = error.path().iter().filter_map(|segment| match segment {
                Segment::Map { key } => Some(key.as_str()),
                _ => None,
            });
            self.error(&keys.collect::<Vec<_>>().join("."), error.inner())
        })
    }

    pub fn get(&self, key: &str) -> Option<Entry<'_>> {
        // Names below `[env]` may differ only in case, so an exact match comes first.
        fn find<'a>(table: &'a DeValue<'a>, key: &str) -> Option<Entry<'a>> {
            let exact = entries(table).find(|entry| entry.key == key);
            exact.or_else(|| entries(table).find(|entry| normalised(entry.key) == key))
        }
        match key.split_once('.') {
            Some((section, key)) => find(find(&self.root, section)?.value, key),
            None => find(&self.root, key),
        }
    }

    /// The file and the line of `key`, if the file has it.
    pub fn place(&self, key: &str) -> Option<String> {
        self.get(key).map(|entry| self.file.place(entry.offset))
    }

    /// An error that reads `FILE, line N: KEY: WHY`.
    pub fn error(&self, key: &str, why: impl Display) -> anyhow::Error {
        anyhow!("{}: {key}: {why}", self.place(key).unwrap_or(self.file.name.clone()))
    }
}

/// Numbers keep their spelling, so the attribute `version = 1.10` does not become `1.1`.
pub fn scalar(value: &DeValue) -> anyhow::Result<String> {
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
