//! The keys of a job file, each with its line, and their values as the types that they should be.

use std::collections::BTreeMap;
use std::fmt::Display;

use allot_model::{suggestion, units};
use anyhow::{anyhow, bail};
use toml::de::{DeTable, DeValue};

use crate::toml_file::{TomlFile, scalar};

const COMMON: &str = "name kind count role priority command cpus mem disk gpus ports resources env \
    labels cwd user grace time_limit cpu_cap require files fetch constraints max_per spread backoff \
    max_backoff health health.command health.http health.tcp health.port health.interval \
    health.timeout health.start_period health.max_failures";
/// The keys that only some kinds of job have.
const OWN: [(&str, &str); 3] = [
    (
        "service",
        "after max_down min_healthy update update.batch update.deadline update.max_failures",
    ),
    ("batch", "after parallelism retries max_failed checkpoints"),
    ("cron", "schedule time_zone overlap missed parallelism retries max_failed checkpoints"),
];
/// The tables whose keys are the user's own, each with what such a key names.
const FREE_FORM: [(&str, &str); 3] =
    [("env", "variable"), ("labels", "label"), ("max_per", "attribute")];
/// What other schedulers call things.
const ELSEWHERE: [(&str, &str); 12] = [
    ("memory", "mem"),
    ("cmd", "command"),
    ("args", "command"),
    ("instances", "count"),
    ("replicas", "count"),
    ("type", "kind"),
    ("environment", "env"),
    ("depends_on", "after"),
    ("timeout", "time_limit"),
    ("cron", "schedule"),
    ("tz", "time_zone"),
    ("health_check", "health"),
];

/// Below `[env]`, these would leave a task without the limit that its author meant to give it.
const MISTAKEN_LIMITS: [(&str, &str); 4] =
    [("cpu", "cpus"), ("gpu", "gpus"), ("memory", "mem"), ("timeout", "time_limit")];

pub struct Keys<'a> {
    file: &'a TomlFile,
    /// By their dotted names, in lower case. Each with where it begins.
    values: BTreeMap<String, (usize, &'a DeValue<'a>)>,
}

fn all_keys() -> impl Iterator<Item = &'static str> + Clone {
    OWN.iter().flat_map(|(_, keys)| keys.split(' ')).chain(COMMON.split_whitespace())
}

fn normalised(key: &str) -> String {
    key.to_ascii_lowercase().replace('-', "_")
}

fn hint(key: &str) -> String {
    let (section, last) =
        key.rsplit_once('.').map_or((None, key), |(section, last)| (Some(section), last));
    let near = all_keys().filter_map(|it| {
        section.map_or(Some(it), |section| it.strip_prefix(section)?.strip_prefix('.'))
    });
    let misplaced = all_keys().find(|it| it.rsplit('.').next() == Some(last)).map(|it| {
        match it.split_once('.') {
            Some((section, _)) => format!("it belongs under [{section}]"),
            None => "it belongs above the first [section]".into(),
        }
    });
    let renamed =
        ELSEWHERE.iter().find(|it| it.0 == key).map(|it| format!("did you mean {:?}?", it.1));
    renamed.or(misplaced).or_else(|| suggestion(last, near.clone())).unwrap_or_else(|| {
        let keys: std::collections::BTreeSet<_> = near.filter(|it| !it.contains('.')).collect();
        format!("the keys are {}", Vec::from_iter(keys).join(", "))
    })
}

fn expected(what: &str, value: &DeValue) -> String {
    let found = match value {
        DeValue::String(text) => format!("the text {:?}", &text[..text.floor_char_boundary(40)]),
        DeValue::Array(_) => "a list".into(),
        DeValue::Table(_) => "a table".into(),
        other => scalar(other).unwrap_or_default(),
    };
    format!("expected {what}, and found {found}")
}

fn text(value: &DeValue) -> Result<String, String> {
    value.as_str().map(Into::into).ok_or_else(|| expected("text in quotes", value))
}

pub fn whole<T: TryFrom<i64>>(value: &DeValue) -> Result<T, String> {
    match value {
        DeValue::Integer(it) => {
            let number =
                i64::from_str_radix(it.as_str(), it.radix()).ok().and_then(|it| it.try_into().ok());
            number.ok_or_else(|| format!("{it} is negative or too large"))
        }
        DeValue::String(it) if it.trim().parse::<i64>().is_ok() => Err(format!(
            "{}; write {} without quotes",
            expected("a whole number", value),
            it.trim()
        )),
        _ => Err(expected("a whole number, such as 3", value)),
    }
}

impl<'a> Keys<'a> {
    pub fn gather(file: &'a TomlFile, table: &'a DeTable<'a>) -> anyhow::Result<Self> {
        let mut keys = Self { file, values: BTreeMap::new() };
        keys.add("", table)?;
        keys.check_sections()?;
        Ok(keys)
    }

    fn add(&mut self, prefix: &str, table: &'a DeTable<'a>) -> anyhow::Result<()> {
        for (written, value) in table {
            let key = format!("{prefix}{}", normalised(written.get_ref()));
            let (at, value) = (written.span().start, value.get_ref());
            if all_keys().all(|it| it != key) {
                let shown = written.get_ref();
                bail!(
                    "{}: unknown key {:?}; {}",
                    self.file.place(at),
                    &shown[..shown.floor_char_boundary(80)],
                    hint(&key)
                );
            }
            if self.values.insert(key.clone(), (at, value)).is_some() {
                bail!("{}: {key} is given twice", self.file.place(at));
            }
            match (&*key, value) {
                ("health" | "update", DeValue::Table(section)) => {
                    self.add(&format!("{key}."), section)?
                }
                ("health" | "update", _) => {
                    return Err(self.flaw(&key, expected(&format!("a section [{key}]"), value)));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The file from where `key` begins.
    fn written_from(&self, key: &str) -> Option<&str> {
        self.values.get(key).and_then(|(at, _)| self.file.text.get(*at..))
    }

    /// In TOML every line below a header belongs to that section. So a key of the job that is added
    /// at the end of a file would become a variable, a label or an attribute.
    fn check_sections(&self) -> anyhow::Result<()> {
        for (section, what) in FREE_FORM {
            let Some(&(at, DeValue::Table(table))) = self.values.get(section) else { continue };
            // `env = { mem = 1 }` and `env.mem = 1` say what they mean.
            if !self.file.text[..at].trim_end_matches([' ', '\t', '"', '\'']).ends_with('[') {
                continue;
            }
            for (written, value) in table {
                let at = written.span().start;
                let is_quoted = self.file.text[at..].starts_with(['"', '\'']);
                let mistaken = MISTAKEN_LIMITS.iter().find(|it| it.0 == written.get_ref());
                let mistaken = mistaken.filter(|_| section == "env").map(|it| it.1.to_string());
                let is_own = self.may_be_the_jobs(written.get_ref(), value.get_ref());
                let meant = mistaken.or_else(|| is_own.then(|| normalised(written.get_ref())));
                if let Some(meant) = meant.filter(|_| !is_quoted) {
                    bail!(
                        "{}: {written} is below [{section}], so it would be a{} {what} and not the \
                         job's {}; move it above the first [section], or write \"{written}\" in \
                         quotes if you mean the {what}",
                        self.file.place(at),
                        if what == "attribute" { "n" } else { "" },
                        meant,
                    );
                }
            }
        }
        Ok(())
    }

    /// Whether a line in a section could have been meant for the top of this file.
    fn may_be_the_jobs(&self, written: &str, value: &DeValue) -> bool {
        let key = normalised(written);
        // Variables such as USER are in capitals, and job files seldom are.
        let file_is_in_capitals =
            self.written_from("name").is_some_and(|it| it.starts_with("NAME"));
        if written == written.to_ascii_uppercase() && !file_is_in_capitals {
            return false;
        }
        let kind = self.values.get("kind").and_then(|(_, it)| it.as_str()).map(str::trim);
        let own = OWN.iter().filter(|it| kind.is_none_or(|kind| kind.eq_ignore_ascii_case(it.0)));
        let mut keys = own.flat_map(|it| it.1.split(' ')).chain(COMMON.split_whitespace());
        match &*key {
            // Common labels: nobody names a job twice, and `env = "prod"` is no table.
            "name" | "kind" => !self.has(&key),
            "env" | "labels" | "max_per" | "health" | "update" => value.is_table(),
            _ => keys.any(|it| it == key),
        }
    }

    /// Refuses the keys that belong to other kinds of job.
    pub fn check_kind(&self, kind: &str) -> anyhow::Result<()> {
        for key in self.values.keys() {
            let kinds: Vec<_> = OWN
                .iter()
                .filter(|it| it.1.split(' ').any(|it| it == key))
                .map(|it| it.0)
                .collect();
            if !kinds.is_empty() && !kinds.contains(&kind) {
                return Err(self.flaw(
                    key,
                    format!(
                        "it is for {} jobs, and this is a {kind} job; take it out",
                        kinds.join(" and ")
                    ),
                ));
            }
        }
        Ok(())
    }

    /// The file and line of each key.
    pub fn places(&self) -> BTreeMap<String, String> {
        self.values.iter().map(|(key, (at, _))| (key.clone(), self.file.place(*at))).collect()
    }

    pub fn flaw(&self, key: &str, why: impl Display) -> anyhow::Error {
        let place =
            self.values.get(key).map_or(self.file.name.clone(), |(at, _)| self.file.place(*at));
        anyhow!("{place}: {key}: {why}")
    }

    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub fn get<T>(
        &self,
        key: &str,
        read: impl FnOnce(&DeValue) -> Result<T, String>,
    ) -> anyhow::Result<Option<T>> {
        self.values
            .get(key)
            .map(|(_, value)| read(value).map_err(|why| self.flaw(key, why)))
            .transpose()
    }

    pub fn text(&self, key: &str) -> anyhow::Result<Option<String>> {
        self.get(key, text)
    }

    /// A text or a number, as `parse` reads it.
    pub fn parsed<T, E: Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> anyhow::Result<Option<T>> {
        self.get(key, |value| {
            parse(&scalar(value).map_err(|why| why.to_string())?).map_err(|why| why.to_string())
        })
    }

    pub fn millis(&self, key: &str) -> anyhow::Result<Option<u64>> {
        self.parsed(key, |text| units::parse_duration(text).map(|span| span.as_millis() as u64))
    }

    pub fn switch(&self, key: &str) -> anyhow::Result<bool> {
        Ok(self.get(key, |value| {
            value.as_bool().ok_or_else(|| expected("true or false, without quotes", value))
        })? == Some(true))
    }

    /// One of `words`, in any case.
    pub fn word(&self, key: &str, words: &[&'static str]) -> anyhow::Result<Option<&'static str>> {
        self.get(key, |value| {
            let given = text(value)?;
            words.iter().copied().find(|it| it.eq_ignore_ascii_case(given.trim())).ok_or_else(
                || {
                    let hint = suggestion(&given, words.iter().copied())
                        .map(|it| format!("; {it}"))
                        .unwrap_or_default();
                    format!("{}{hint}", expected(&format!("one of {words:?}"), value))
                },
            )
        })
    }

    /// One text stands for a list of one.
    pub fn list<T, E: Display>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> anyhow::Result<Vec<T>> {
        let item = |value: &DeValue| parse(&text(value)?).map_err(|why| why.to_string());
        let read = |value: &DeValue| match value {
            DeValue::Array(items) => items.iter().map(|it| item(it.get_ref())).collect(),
            one => Ok(vec![item(one)?]),
        };
        Ok(self.get(key, read)?.unwrap_or_default())
    }

    pub fn table<T>(
        &self,
        key: &str,
        read: impl Fn(&DeValue) -> Result<T, String>,
    ) -> anyhow::Result<BTreeMap<String, T>> {
        let table = self.values.get(key).map(|(_, it)| {
            it.as_table()
                .ok_or_else(|| self.flaw(key, expected("a table, such as { name = 1 }", it)))
        });
        let entries = table.transpose()?.into_iter().flatten().map(|(name, value)| {
            let value = read(value.get_ref()).map_err(|why| {
                anyhow!("{}: {key}.{name}: {why}", self.file.place(name.span().start))
            })?;
            Ok((name.get_ref().to_string(), value))
        });
        entries.collect()
    }

    /// A list is the program and its arguments. One text is for the shell.
    pub fn command(&self, key: &str) -> anyhow::Result<Option<Vec<String>>> {
        self.get(key, |value| match value {
            DeValue::String(script) if !script.trim().is_empty() => {
                Ok(vec!["/bin/sh".into(), "-c".into(), script.replace("\r\n", "\n")])
            }
            DeValue::Array(words) if !words.is_empty() => {
                words.iter().map(|it| plain(it.get_ref())).collect()
            }
            _ => Err(expected(
                "a list such as [\"echo\", \"hello\"], or a line for the shell",
                value,
            )),
        })
    }
}

/// Any one value, as it is spelt. The lines of a text end alike wherever the file was saved.
pub fn plain(value: &DeValue) -> Result<String, String> {
    scalar(value).map(|it| it.replace("\r\n", "\n")).map_err(|why| why.to_string())
}
