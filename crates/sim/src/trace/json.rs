//! Walks JSON while keeping each value's place in the file, so that a fault can name it.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::error::Fault;
use super::number::{self, Convention};

#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    file: &'a str,
    /// A slice of `file` that is one well-formed value.
    text: &'a str,
}

/// Whether an object or a list of objects starts on one of the first lines. The JSON need not be
/// valid, so that a comment above it is reported as a JSON error. A title such as `[March]` does
/// not count.
pub(super) fn is_json(text: &str) -> bool {
    let text = text.trim_start();
    let later = text.match_indices('\n').take(3).map(|(at, _)| &text[at..]);
    std::iter::once(text).chain(later).any(|rest| {
        let mut marks = rest.chars().filter(|c| !c.is_whitespace());
        matches!((marks.next(), marks.next()), (Some('['), Some('{')) | (Some('{'), Some('"')))
    }) || text.trim_end() == "[]"
}

/// The items of a list, or of several lists, or objects one after another.
pub(super) fn records(file: &str) -> Result<Vec<Node<'_>>, Fault> {
    let mut records = Vec::new();
    for value in serde_json::Deserializer::from_str(file).into_iter::<&RawValue>() {
        let node = Node { file, text: value.map_err(|error| malformed(file, &error))?.get() };
        if node.is_list() { records.extend(node.list()?) } else { records.push(node) }
    }
    Ok(records)
}

fn malformed(file: &str, error: &serde_json::Error) -> Fault {
    let (line, column) = (error.line().max(1), error.column().max(1));
    let text = file.lines().nth(line - 1).unwrap_or_default();
    let rest = &text[text.floor_char_boundary(column - 1)..];
    let why = error.to_string();
    let why = why.rsplit_once(" at line ").map_or(&*why, |(why, _)| why);
    Fault::found(rest, format!("this is not JSON: {why}")).on_line(line as u64).in_column(column)
}

impl<'a> Node<'a> {
    /// Gives a fault this value's line and column.
    pub fn place(self, fault: Fault) -> Fault {
        let before = &self.file[..self.text.as_ptr().addr() - self.file.as_ptr().addr()];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        fault.on_line(before.matches('\n').count() as u64 + 1).in_column(column)
    }

    pub fn refuse(self, why: impl Display) -> Fault {
        self.place(Fault::found(self.text.trim_matches('"'), why))
    }

    fn decode<T: Deserialize<'a>>(self, expected: &str) -> Result<T, Fault> {
        serde_json::from_str(self.text).map_err(|_| self.refuse(format!("expected {expected}")))
    }

    pub fn is_list(self) -> bool {
        self.text.starts_with('[')
    }

    pub fn list(self) -> Result<Vec<Self>, Fault> {
        let items: Vec<&RawValue> = self.decode("a list")?;
        Ok(items.into_iter().map(|item| Self { text: item.get(), ..self }).collect())
    }

    pub fn object(self) -> Result<Object<'a>, Fault> {
        let fields: BTreeMap<String, &RawValue> = self.decode("an object")?;
        let fields =
            fields.into_iter().map(|(key, value)| (key, Self { text: value.get(), ..self }));
        Ok(Object { node: self, fields: fields.collect() })
    }

    /// Reads a string, or a number or boolean as it is written.
    pub fn text<T, E: Display>(self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T, Fault> {
        let parsed = if self.text.starts_with(['"', '[', '{']) || self.text == "null" {
            parse(self.decode::<String>("a string or a number")?.trim())
        } else {
            parse(self.text)
        };
        parsed.map_err(|why| self.refuse(why))
    }

    /// Reads a number, in quotes or not. It comes to `parse` with no exponent.
    pub fn number<T>(self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Fault> {
        self.text(|text| parse(&number::normalise(text, Convention::Plain)?))
    }
}

pub(super) struct Object<'a> {
    node: Node<'a>,
    pub fields: BTreeMap<String, Node<'a>>,
}

impl<'a> Object<'a> {
    /// A key whose value is `null` counts as absent.
    pub fn optional(&self, key: &str) -> Option<Node<'a>> {
        self.fields.get(key).copied().filter(|value| value.text != "null")
    }

    pub fn get(&self, key: &str) -> Result<Node<'a>, Fault> {
        let missing = || Fault::new(format!("expected the key {key:?} in this object"));
        self.fields.get(key).copied().ok_or_else(|| self.node.place(missing()))
    }
}
