//! A TOML file that a person wrote, with the line of everything in it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;

pub struct TomlFile {
    pub name: String,
    pub text: String,
}

impl TomlFile {
    pub fn read(path: &Path, what: &str) -> anyhow::Result<Self> {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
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

    pub fn parse(&self) -> anyhow::Result<DeTable<'_>> {
        DeTable::parse(&self.text).map(|it| it.into_inner()).map_err(|error| {
            let place = error.span().map_or(self.name.clone(), |span| self.place(span.start));
            anyhow!("{place}: {}; a line of TOML reads key = \"value\"", error.message())
        })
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
