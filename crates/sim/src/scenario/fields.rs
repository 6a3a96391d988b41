//! Reads the fields of one table, and names the place of each mistake.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use allot_model::{Invalid, units};

use super::document::Entry;
use super::{Result, refuse};

/// No task runs longer, and none arrives later.
pub const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub struct Fields<'a> {
    pub name: &'a str,
    /// Where the table begins.
    pub place: &'a str,
    entries: BTreeMap<&'a str, &'a Entry>,
}

/// The end of a message about an unknown word: a suggestion, or the list of known words.
pub fn remedy_for<'a>(unknown: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    allot_model::suggestion(unknown, known.clone()).unwrap_or_else(|| {
        match &known.take(30).collect::<Vec<_>>()[..] {
            [] => "there are none".into(),
            some => format!("use one of {}", some.join(", ")),
        }
    })
}

/// The section's tables, in the order in which they first appear.
pub fn tables<'a>(entries: &'a [Entry], section: &str, keys: &[&str]) -> Result<Vec<Fields<'a>>> {
    let (mut tables, mut places) = (Vec::new(), BTreeMap::new());
    for entry in entries.iter().filter(|it| it.section == section) {
        let at = *places.entry(&entry.name).or_insert_with(|| {
            tables.push(Fields { name: &entry.name, place: &entry.origin, entries: [].into() });
            tables.len() - 1
        });
        if !entry.field.is_empty() && !keys.contains(&&*entry.field) {
            let remedy = remedy_for(&entry.field, keys.iter().copied());
            return refuse(&entry.origin, format!("unknown key; {remedy}"));
        }
        tables[at].entries.insert(&entry.field, entry);
    }
    Ok(tables)
}

/// A section that is one table, and may be absent.
pub fn table<'a>(entries: &'a [Entry], section: &str, keys: &[&str]) -> Result<Fields<'a>> {
    let empty = || Fields { name: "", place: "the scenario", entries: [].into() };
    Ok(tables(entries, section, keys)?.pop().unwrap_or_else(empty))
}

impl Fields<'_> {
    /// Where the field was given, or else the table.
    pub fn origin(&self, field: &str) -> &str {
        self.entries.get(field).map_or(self.place, |entry| &entry.origin)
    }

    pub fn has(&self, field: &str) -> bool {
        self.entries.contains_key(field)
    }

    pub fn list<T, E: Display + Any>(
        &self,
        field: &str,
        parse: impl Fn(&str) -> std::result::Result<T, E>,
    ) -> Result<Vec<T>> {
        let read = |text: &String| {
            parse(text).or_else(|why| {
                if (&why as &dyn Any).downcast_ref().is_some_and(Invalid::quotes_value) {
                    return refuse(self.origin(field), why.to_string());
                }
                refuse(self.origin(field), format!("invalid value {text:?}: {why}"))
            })
        };
        self.entries.get(field).into_iter().flat_map(|entry| &entry.values).map(read).collect()
    }

    pub fn get<T, E: Display + Any>(
        &self,
        field: &str,
        parse: impl Fn(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        if self.entries.get(field).is_some_and(|entry| entry.values.len() != 1) {
            return refuse(self.origin(field), "expected one value, not a list");
        }
        Ok(self.list(field, parse)?.pop())
    }

    pub fn parsed<T: FromStr<Err: Display + Any>>(&self, field: &str) -> Result<Option<T>> {
        self.get(field, str::parse)
    }

    pub fn missing<T>(&self, field: &str, example: &str) -> Result<T> {
        refuse(self.place, format!("{:?} needs {field}, such as {field} = {example}", self.name))
    }
}

/// A duration, which may be zero.
pub fn span(text: &str) -> std::result::Result<Duration, String> {
    if text.trim() == "0" { Ok(Duration::ZERO) } else { units::parse_duration(text) }
}

/// Reads a whole number from `least` to `most`.
pub fn count(least: u64, most: u64) -> impl Fn(&str) -> std::result::Result<u64, String> {
    move |text| {
        let number = text.trim().replace('_', "").parse().ok();
        (number.filter(|it| (least..=most).contains(it)))
            .ok_or_else(|| format!("use a whole number from {least} to {most}"))
    }
}

/// Reads a number from `least` to `most`.
pub fn number(least: f64, most: f64) -> impl Fn(&str) -> std::result::Result<f64, String> {
    move |text| {
        (text.trim().parse().ok().filter(|it| (least..=most).contains(it)))
            .ok_or_else(|| format!("use a number from {least} to {most}"))
    }
}

/// Reads one of some words, in any case.
pub fn word(words: &[&'static str]) -> impl Fn(&str) -> std::result::Result<&'static str, String> {
    |text| {
        let found = words.iter().find(|word| word.eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| remedy_for(text, words.iter().copied()))
    }
}
