//! Everything that the commands write: JSON, tables and plain lines.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::presets::NOTHING;
use serde::Serialize;

use crate::failure::escaped;

/// The reader of the output has gone, as `head` does. The command then ends successfully.
#[derive(Debug, thiserror::Error)]
#[error("the output is closed")]
pub struct Closed;

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON, whose field names are stable
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Export {
    /// Print JSON, whose field names are stable
    #[arg(long)]
    pub json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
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

fn cell(text: String) -> String {
    if text.is_empty() { "-".into() } else { escaped(&text) }
}

/// Columns with no borders and one row to a line, so that `grep` and `awk` work.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    line(table_text(rows))
}

pub fn table_text(rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(NOTHING);
    for row in rows {
        table.add_row(row.into_iter().map(cell));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A table whose rows come over time. The header is printed again whenever a column widens.
pub struct GrowingTable<const N: usize> {
    header: [&'static str; N],
    widths: [usize; N],
}

impl<const N: usize> GrowingTable<N> {
    pub fn new(header: [&'static str; N]) -> Self {
        Self { header, widths: [0; N] }
    }

    pub fn print(&mut self, rows: impl Iterator<Item = [String; N]>) -> anyhow::Result<()> {
        let header = self.header.map(String::from);
        let rows: Vec<_> = std::iter::once(header).chain(rows.map(|row| row.map(cell))).collect();
        let before = self.widths;
        for row in &rows {
            // The last column needs no padding.
            for (width, text) in self.widths.iter_mut().zip(row).take(N - 1) {
                *width = text.chars().count().max(*width);
            }
        }
        rows.iter().skip(usize::from(self.widths == before)).try_for_each(|row| {
            let cells = row.iter().zip(self.widths).map(|(text, width)| format!("{text:width$}"));
            line(cells.collect::<Vec<_>>().join("  "))
        })
    }
}

/// A table's column: its heading, and how to get its cell from an item.
pub type Column<T> = (&'static str, fn(&T) -> String);

/// The headings, and then one row for each item.
pub fn rows<'a, T>(items: &'a [T], columns: &'a [Column<T>]) -> impl Iterator<Item = Vec<String>> {
    let headings = columns.iter().map(|(heading, _)| heading.to_string()).collect();
    let row = |item| columns.iter().map(|(_, cell)| cell(item)).collect();
    std::iter::once(headings).chain(items.iter().map(row))
}

/// Prints `items` as a JSON array, or as a table.
pub fn listing<T: Serialize>(
    format: Format,
    items: &[T],
    columns: &[Column<T>],
) -> anyhow::Result<()> {
    if format.json { json(&items) } else { line(table_text(rows(items, columns))) }
}
