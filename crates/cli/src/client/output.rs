//! Everything that the commands write: JSON, tables and plain lines.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use super::table::{Column, Table, aligned};
use crate::failure::escaped;

/// The reader of the output has gone, as `head` does. The command then ends successfully.
#[derive(Debug, thiserror::Error)]
#[error("the output is closed")]
pub struct Closed;

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Format {
    /// Print JSON, whose field names are stable
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Listing {
    /// Print JSON, whose field names are stable
    #[arg(long)]
    pub json: bool,
    /// Show every column in full, even if the terminal is too narrow
    #[arg(long)]
    pub wide: bool,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Export {
    /// Print JSON, whose field names are stable
    #[arg(long)]
    pub json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Show every column in full, even if the terminal is too narrow
    #[arg(long)]
    pub wide: bool,
}

pub fn bytes(mut stream: impl Write, bytes: &[u8]) -> anyhow::Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        Err(error) => Err(anyhow::Error::new(error).context("cannot write the output")),
    }
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    bytes(io::stdout(), format!("{text}\n").as_bytes())
}

/// Prints lines that may hold other people's text, with their control characters escaped.
pub fn escaped_lines(lines: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
    lines.into_iter().try_for_each(|text| line(escaped(&text)))
}

/// Prints a remark on stderr, where it does not disturb a script that reads stdout.
pub fn note(text: impl Display) -> anyhow::Result<()> {
    bytes(io::stderr(), format!("{text}\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Prints a JSON array a few items at a time, so that its size does not matter.
#[derive(Default)]
pub struct JsonArray {
    has_items: bool,
}

impl JsonArray {
    pub fn print(&mut self, items: &[impl Serialize]) -> anyhow::Result<()> {
        let text = serde_json::to_string_pretty(items)?;
        let Some(inner) = text.strip_prefix('[').and_then(|it| it.strip_suffix("\n]")) else {
            return Ok(());
        };
        let before = if std::mem::replace(&mut self.has_items, true) { "," } else { "[" };
        bytes(io::stdout(), [before, inner].concat().as_bytes())
    }

    pub fn end(self) -> anyhow::Result<()> {
        line(if self.has_items { "\n]" } else { "[]" })
    }
}

/// Prints rows of CSV. A spreadsheet takes no cell for a formula.
pub fn csv(rows: impl IntoIterator<Item = Vec<String>>) -> anyhow::Result<()> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    for row in rows {
        csv.write_record(row.iter().map(|it| super::cells::text(it)))?;
    }
    bytes(io::stdout(), &csv.into_inner()?)
}

/// A column of CSV: its heading, and how to get its cell from an item.
pub type Field<T> = (&'static str, fn(&T) -> String);

/// The headings, and then one row for each item.
pub fn rows<'a, T>(items: &'a [T], fields: &'a [Field<T>]) -> impl Iterator<Item = Vec<String>> {
    let headings = fields.iter().map(|(heading, _)| heading.to_string()).collect();
    let row = |item| fields.iter().map(|(_, cell)| cell(item)).collect();
    std::iter::once(headings).chain(items.iter().map(row))
}

/// Prints rows, such as labels and their values, in full at any width.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    line(aligned(rows))
}

/// Prints `items` as a JSON array, or as a table that fits the terminal.
pub fn listing<T: Serialize>(
    listing: Listing,
    items: &[T],
    columns: &[Column<T>],
) -> anyhow::Result<()> {
    if listing.json { json(&items) } else { Table::of(items, columns).print(listing.wide) }
}
