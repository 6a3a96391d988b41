//! Refuses a key of a job file that is unknown, repeated or in the wrong place, and says what was
//! probably meant. `file` reads the values.

use std::collections::BTreeSet;

use allot_model::suggestion;
use anyhow::{bail, ensure};
use toml::de::DeValue;

use crate::toml_file::{Document, Entry, Value, entries, normalised};

/// The tables whose keys the user chooses, each with what such a key names.
const FREE_FORM: [(&str, &str, &str); 3] =
    [("env", "a", "variable"), ("labels", "a", "label"), ("max_per", "an", "attribute")];
/// What other schedulers call our keys.
const SYNONYMS: [(&str, &str); 17] = [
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
    ("step", "steps"),
    ("stages", "steps"),
    ("array", "count"),
    ("notify", "on_failure"),
    ("on_error", "on_failure"),
];
/// Below `[env]`, these would leave a task without the limit that its author meant to give it.
const MISTAKEN_LIMITS: [(&str, &str); 4] =
    [("cpu", "cpus"), ("gpu", "gpus"), ("memory", "mem"), ("timeout", "time_limit")];

pub const ALL_KINDS: &[&str] = &["service", "batch", "cron"];

/// A key that a job file may have.
pub struct Key {
    /// In a section, written like `health.timeout`.
    pub name: String,
    /// The kinds of job that may have it.
    pub kinds: &'static [&'static str],
}

/// If the document is a section of a job file, `above` has the keys of the job itself.
pub fn check(document: &Document, known: &[Key], above: &[Key]) -> anyhow::Result<()> {
    let written = document.get("kind").and_then(|entry| entry.value.as_str());
    let written = written.map(|kind| kind.trim().to_ascii_lowercase());
    let kind = written.filter(|kind| known.iter().any(|key| key.kinds.contains(&kind.as_str())));
    let checker = Checker { document, known, above, kind };
    checker.check_table("", &document.root)?;
    checker.check_free_form_sections()
}

struct Checker<'a> {
    document: &'a Document<'a>,
    known: &'a [Key],
    above: &'a [Key],
    /// `None` if the file's kind is missing or unknown.
    kind: Option<String>,
}

impl Checker<'_> {
    /// The known keys that begin with `prefix`, such as `health.`, without it.
    fn keys_below(&self, prefix: &str) -> BTreeSet<&str> {
        let keys = self.known.iter().filter_map(|key| key.name.strip_prefix(prefix));
        keys.filter(|key| !key.contains('.')).collect()
    }

    fn check_table(&self, prefix: &str, table: &DeValue) -> anyhow::Result<()> {
        let mut seen = BTreeSet::new();
        for Entry { key: written, offset, value } in entries(table) {
            let place = self.document.file.place(offset);
            let name = format!("{prefix}{}", normalised(written));
            let key = self.known.iter().find(|key| key.name == name && !written.contains('.'));
            let Some(Key { kinds, .. }) = key else {
                let shown = &written[..written.floor_char_boundary(80)];
                bail!("{place}: unknown key {shown:?}; {}", self.hint(prefix, &name));
            };
            ensure!(seen.insert(name.clone()), "{place}: {name} is given twice");
            if let Some(kind) = self.kind.as_deref().filter(|kind| !kinds.contains(kind)) {
                let kinds = kinds.join(" and ");
                bail!(
                    "{place}: {name}: it is for {kinds} jobs, and this is a {kind} job; take it out"
                );
            }
            if self.is_section(&name) {
                let expected = Value(value).expected(&format!("a section [{name}]"));
                ensure!(value.is_table(), "{place}: {name}: {expected}");
                self.check_table(&format!("{name}."), value)?;
            }
        }
        Ok(())
    }

    fn is_section(&self, name: &str) -> bool {
        !self.keys_below(&format!("{name}.")).is_empty()
    }

    fn hint(&self, prefix: &str, unknown: &str) -> String {
        if let Some((_, ours)) = SYNONYMS.iter().find(|(theirs, _)| *theirs == unknown) {
            return format!("did you mean {ours:?}?");
        }
        let last = unknown.rsplit('.').next().unwrap_or(unknown);
        if self.keys_below("").contains(last) || self.above.iter().any(|key| key.name == last) {
            return "it belongs above the first [section]".into();
        }
        let mut in_sections = self.known.iter().filter_map(|key| key.name.split_once('.'));
        if let Some((section, _)) = in_sections.find(|(_, key)| *key == last) {
            return format!("it belongs under [{section}]");
        }
        let keys = self.keys_below(prefix);
        suggestion(last, keys.iter().copied())
            .unwrap_or_else(|| format!("the keys are {}", Vec::from_iter(keys).join(", ")))
    }

    /// In TOML every line below a header belongs to that section. So a key of the job that is added
    /// at the end of a file would silently become a variable, a label or an attribute.
    fn check_free_form_sections(&self) -> anyhow::Result<()> {
        let file = self.document.file;
        for (section, article, what) in FREE_FORM {
            let Some(header) = self.document.get(section) else { continue };
            // Without a header, as in `env = { mem = 1 }` or `env.mem = 1`, the intent is clear.
            let line = file.text[..header.offset].rsplit('\n').next().unwrap_or_default();
            if !line.trim_start_matches(['\u{feff}', ' ', '\t']).starts_with('[') {
                continue;
            }
            for entry in entries(header.value) {
                let Entry { key: written, offset, .. } = entry;
                let is_quoted = file.text[offset..].starts_with(['"', '\'']);
                let limit = MISTAKEN_LIMITS.iter().find(|it| section == "env" && it.0 == written);
                let meant = limit.map(|it| it.1.to_string()).or_else(|| self.key_of_job(&entry));
                if let Some(meant) = meant.filter(|_| !is_quoted) {
                    bail!(
                        "{}: {written} is below [{section}], so it would be {article} {what} and not \
                         the job's {meant}; move it above the first [section], or write \
                         \"{written}\" in quotes if you mean the {what}",
                        file.place(offset),
                    );
                }
            }
        }
        Ok(())
    }

    /// The key of the job that an entry in a free-form section may have been meant as.
    fn key_of_job(&self, entry: &Entry) -> Option<String> {
        // A name in capitals, such as USER, is a variable, unless the job's keys are in capitals too.
        let keys_are_in_capitals = self.document.get("name").is_some_and(|it| it.key == "NAME");
        if entry.key == entry.key.to_ascii_uppercase() && !keys_are_in_capitals {
            return None;
        }
        let name = normalised(entry.key);
        let key = self.known.iter().find(|key| key.name == name)?;
        let is_meant = if name == "name" || name == "kind" {
            // These are common labels, and nobody names a job twice.
            self.document.get(&name).is_none()
        } else if self.is_section(&name) || FREE_FORM.iter().any(|it| it.0 == name) {
            // `env = "prod"` is a label, since the job's `env` is a table.
            entry.value.is_table()
        } else {
            self.kind.as_deref().is_none_or(|kind| key.kinds.contains(&kind))
        };
        is_meant.then_some(name)
    }
}
