//! Delimited text: finds the header and the separator, and hands out rows by column name.

use std::fmt::Display;

use csv::StringRecord;

use super::collect::Notes;
use super::error::{Fault, quoted};
use super::number::{self, Convention, Mark};
use super::text;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must be within this many non-empty lines of the start.
const HEADER_WITHIN: usize = 50;
/// Other names for a column. One that was overlooked would silently ask for nothing.
const ALIASES: [(&str, &str); 4] =
    [("cpu", "cpus"), ("memory", "mem"), ("gpu", "gpus"), ("hostname", "name")];

/// The columns of one kind of table.
pub(super) struct Schema {
    /// What a message calls such a file.
    pub what: &'static str,
    /// An entry such as `JobID or JobIDRaw` needs one of its columns.
    pub required: &'static [&'static str],
    pub optional: &'static [&'static str],
    /// Those of the above that hold no number.
    pub textual: &'static [&'static str],
}

/// Lowercases the text and removes spaces and punctuation, for comparing headings.
fn squeezed(text: &str) -> String {
    text.replace([' ', '\u{a0}', '-', '_', '#'], "").trim().to_ascii_lowercase()
}

impl Schema {
    fn required_names(&self) -> impl Iterator<Item = &'static str> {
        self.required.iter().flat_map(|entry| entry.split(" or "))
    }

    pub fn column(&self, heading: &str) -> Option<&'static str> {
        let heading = squeezed(heading);
        let named = |name: &str| {
            let mut all = self.required_names().chain(self.optional.iter().copied());
            all.find(|column| {
                let letters = column.bytes().filter(|&byte| byte != b'_');
                letters.map(|byte| byte.to_ascii_lowercase()).eq(name.bytes())
            })
        };
        named(&heading).or_else(|| named(ALIASES.iter().find(|(alias, _)| *alias == heading)?.1))
    }
}

fn reader(text: &str, separator: u8, quoting: bool) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).quoting(quoting);
    builder.has_headers(false).flexible(true).from_reader(text.as_bytes())
}

fn is_blank(line: &str) -> bool {
    line.chars().all(|c| c.is_whitespace() || matches!(c, ',' | ';' | '|' | '"'))
}

/// The lines, with their numbers, among which a header must be.
pub(super) fn first_lines(text: &str) -> impl Iterator<Item = (u64, &str)> {
    text::lines(text).filter(|(_, line)| !is_blank(line)).take(HEADER_WITHIN)
}

pub(super) struct Table<'a> {
    pub schema: &'static Schema,
    separator: u8,
    header: StringRecord,
    header_line: u64,
    /// The header as it was written.
    header_text: &'a str,
    /// Lines with text above the header.
    titles: usize,
    /// The known columns, with their positions.
    columns: Vec<(&'static str, usize)>,
    /// All that follows the header.
    body: &'a str,
    /// In a table that has no quoting, the positions of the columns that may hold the separator.
    free_text: Option<Vec<usize>>,
}

impl<'a> Table<'a> {
    /// Finds the first line that is a header of one of `schemas`. If there is none, the fault says
    /// what the nearest lacks, unless none of several schemas is near.
    pub fn find(text: &'a str, schemas: &[&'static Schema]) -> Result<Self, Fault> {
        text::check_line_lengths(text)?;
        let mut nearest: Option<Self> = None;
        let mut end = 0;
        let lines = text::lines(text).map(|(number, line)| {
            end += line.len() + 1;
            (number, line, text.get(end..).unwrap_or_default())
        });
        let lines = lines.filter(|(_, line, _)| !is_blank(line)).take(HEADER_WITHIN);
        for (titles, (header_line, line, body)) in lines.enumerate() {
            // A CSV reader is costly to create, so only lines that name a column are parsed. The
            // first line always is, so that the error can quote it if there is no header.
            let words = squeezed(line);
            let mut required = schemas.iter().flat_map(|schema| schema.required_names());
            let is_likely = required.any(|name| words.contains(&squeezed(name)));
            for separator in SEPARATORS {
                if nearest.is_some() && !(is_likely && line.as_bytes().contains(&separator)) {
                    continue;
                }
                let Some(Ok(header)) = reader(line, separator, true).records().next() else {
                    continue;
                };
                // No header is this wide, and looking through it for each schema would be slow.
                if header.len() > 20_000 {
                    continue;
                }
                for &schema in schemas {
                    let known = |(at, heading)| Some((schema.column(heading)?, at));
                    let columns = header.iter().enumerate().filter_map(known).collect();
                    let header = header.clone();
                    let table = Self {
                        schema,
                        separator,
                        header,
                        header_line,
                        header_text: line,
                        titles,
                        columns,
                        body,
                        free_text: None,
                    };
                    if table.missing().is_empty() {
                        return Ok(table);
                    }
                    if nearest.as_ref().is_none_or(|best| table.found() > best.found()) {
                        nearest = Some(table);
                    }
                }
            }
        }
        let Some(table) = nearest else { return Err(Fault::new("it has no header")) };
        let what = table.schema.what;
        let why = match (schemas, &table.missing()[..]) {
            ([first, _, ..], missing) if missing.len() > table.found() => {
                format!("this is no known header; {} has {}", first.what, first.required.join(","))
            }
            (_, [one]) => format!("expected a header; as {what} it lacks the column {one}"),
            (_, several) => {
                format!("expected a header; as {what} it lacks the columns {}", several.join(", "))
            }
        };
        Err(Fault::found(table.header_text, why).on_line(table.header_line))
    }

    /// For a program that joins cells with `separator` and quotes nothing. The unused columns
    /// `headings` may then hold quotes and the separator. Another separator, or a header in
    /// quotes, shows that the file was saved again as ordinary CSV.
    pub fn with_free_text(mut self, separator: u8, headings: &[&str]) -> Self {
        if self.separator == separator && !self.header_text.contains('"') {
            let is_free = |name: &str| headings.iter().any(|it| it.eq_ignore_ascii_case(name));
            let free = self.unused().filter(|(_, name)| is_free(name));
            self.free_text = Some(free.map(|(at, _)| at).collect());
        }
        self
    }

    fn body_reader(&self) -> csv::Reader<&'a [u8]> {
        reader(self.body, self.separator, self.free_text.is_none())
    }

    /// Drops the extra cells that separators in free text made, so that the known columns line
    /// up. Returns false if a known column could be on either side of those cells.
    fn realign(&self, record: &mut StringRecord) -> bool {
        let extra = record.len().saturating_sub(self.header.len());
        let free = self.free_text.as_deref().unwrap_or_default();
        let (Some(&first), Some(&last), 1..) = (free.first(), free.last(), extra) else {
            return true;
        };
        if self.columns.iter().any(|(_, at)| (first..last).contains(at)) {
            return false;
        }
        *record = record.iter().take(first).chain(record.iter().skip(first + extra)).collect();
        true
    }

    pub fn has(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().find(|(column, _)| *column == name).map(|&(_, at)| at)
    }

    fn missing(&self) -> Vec<&'static str> {
        let is_missing = |entry: &&str| !entry.split(" or ").any(|name| self.has(name));
        self.schema.required.iter().copied().filter(is_missing).collect()
    }

    fn found(&self) -> usize {
        self.schema.required.len() - self.missing().len()
    }

    /// Looks through all the numbers for those that show the decimal mark.
    fn convention(&self) -> Convention {
        if self.separator == b',' && !self.body.contains('"') {
            return Convention::Plain;
        }
        let numeric = self.columns.iter().filter(|(name, _)| !self.schema.textual.contains(name));
        let numeric: Vec<_> = numeric.map(|&(_, at)| at).collect();
        let (mut reader, mut record) = (self.body_reader(), StringRecord::new());
        let mut shown = None;
        while reader.read_record(&mut record).unwrap_or(false) {
            for mark in numeric.iter().filter_map(|&at| Mark::shown_by(record.get(at)?.trim())) {
                if shown.replace(mark).is_some_and(|earlier| earlier != mark) {
                    return Convention::Unknown;
                }
            }
        }
        // Semicolons are how spreadsheets save where the comma marks decimals.
        let otherwise =
            if self.separator == b';' { Convention::Unknown } else { Convention::Plain };
        shown.map_or(otherwise, Convention::Shown)
    }

    /// The positions and headings of the columns that the schema does not know.
    pub fn unused(&self) -> impl Iterator<Item = (usize, &str)> {
        let all = self.header.iter().map(str::trim).enumerate();
        all.filter(|(_, name)| !name.is_empty() && self.schema.column(name).is_none())
    }

    pub fn refuse_heading(&self, at: usize, why: impl Display) -> Fault {
        Fault::found(&self.header[at], why).on_line(self.header_line).in_column(at + 1)
    }

    fn check_header(&self, notes: &mut Notes) -> Result<(), Fault> {
        for &(name, at) in &self.columns {
            if let Some(first) = self.position(name).filter(|&first| first != at) {
                let why = format!("column {} is {name} already; remove one of them", first + 1);
                return Err(self.refuse_heading(at, why));
            }
        }
        let unused: Vec<_> = self.unused().collect();
        let names: Vec<_> = unused.iter().take(10).map(|(_, name)| quoted(name)).collect();
        notes.add_many(format!("columns not used ({})", names.join(", ")), unused.len() as u64);
        notes.add_many("lines above the header, skipped", self.titles as u64);
        Ok(())
    }

    /// Calls `each` for every row that holds data.
    pub fn rows(
        &self,
        notes: &mut Notes,
        mut each: impl FnMut(&Row, &mut Notes) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.check_header(notes)?;
        let convention = self.convention();
        let named = self.header.iter().enumerate().filter(|(_, name)| !name.trim().is_empty());
        let width = named.last().map_or(0, |(at, _)| at + 1);
        let (mut reader, mut record) = (self.body_reader(), StringRecord::new());
        loop {
            let start = reader.position().clone();
            if !reader.read_record(&mut record).map_err(Fault::new)? {
                return Ok(());
            }
            // The reader counts the empty lines before a row as part of it.
            let span = &self.body[start.byte() as usize..reader.position().byte() as usize];
            let raw = span.trim_start_matches('\n');
            let line = self.header_line + start.line() + (span.len() - raw.len()) as u64;
            let raw = raw.trim_end_matches('\n');
            if !self.realign(&mut record) {
                notes.add(
                    "rows with the separator in one of several columns of free text, left out",
                );
                continue;
            }
            let row = Row { table: self, record: &record, convention, line };
            // Only a quote that is never closed takes in the file's last line end.
            let last = record.iter().next_back().unwrap_or_default();
            if last.ends_with('\n') && !raw.trim_end().ends_with('"') {
                let fault = Fault::found(raw, "expected the quote (\") to be closed");
                return Err(fault.on_line(line).in_column(record.len()));
            }
            if is_blank(raw) {
                continue;
            }
            if raw.trim_start().starts_with('#') && record.len() < self.schema.required.len() {
                notes.add("comment lines, skipped");
            } else if row.is_header() {
                notes.add("repeats of the header, skipped");
            } else {
                row.check_form(width, raw, notes)?;
                if is_blank(&self.body[reader.position().byte() as usize..]) {
                    row.check_is_no_sum()?;
                }
                each(&row, notes)?;
            }
        }
    }
}

pub(super) struct Row<'a> {
    table: &'a Table<'a>,
    record: &'a StringRecord,
    convention: Convention,
    pub line: u64,
}

impl Row<'_> {
    fn is_header(&self) -> bool {
        let header = &self.table.header;
        let mut columns = self.table.columns.iter();
        columns.all(|&(name, at)| self.text(name).eq_ignore_ascii_case(header[at].trim()))
    }

    fn check_form(&self, width: usize, raw: &str, notes: &mut Notes) -> Result<(), Fault> {
        let mut beyond = self.record.iter().enumerate().skip(width);
        if let Some((at, cell)) = beyond.find(|(_, cell)| !cell.trim().is_empty()) {
            let separator = char::from(self.table.separator);
            let why = format!(
                "the header has only {width} columns; put quotes around a value that holds \
                 {separator:?}"
            );
            return Err(Fault::found(cell, why).on_line(self.line).in_column(at + 1));
        }
        if self.record.len() < width {
            notes.add("rows shorter than the header, whose last cells count as empty");
        }
        if raw.contains('\n') {
            let mut names = self.table.columns.iter().map(|&(name, _)| name);
            if let Some(name) = names.find(|name| self.text(name).contains('\n')) {
                return Err(self.refuse(name, "expected one line; is a quote (\") left open?"));
            }
            notes.add("rows with line breaks between quotes in an unused column");
        }
        Ok(())
    }

    /// Rejects a spreadsheet's row of totals, which would read as one huge task or agent.
    fn check_is_no_sum(&self) -> Result<(), Fault> {
        let is_sum = |name: &&str| matches!(self.text(name), "Total" | "TOTAL" | "Totals" | "Sum");
        match self.table.columns.iter().map(|&(name, _)| name).find(is_sum) {
            Some(name) => {
                Err(self.refuse(name, "this looks like a row of sums; remove or rename it"))
            }
            None => Ok(()),
        }
    }

    /// A cell without the space around it. It is empty if the file has no such column.
    pub fn text(&self, name: &str) -> &str {
        self.table.position(name).and_then(|at| self.record.get(at)).unwrap_or_default().trim()
    }

    pub fn refuse(&self, name: &str, why: impl Display) -> Fault {
        let fault = Fault::found(self.text(name), why).on_line(self.line);
        match self.table.position(name) {
            Some(at) => fault.in_column(format!("{} ({name})", at + 1)),
            None => fault,
        }
    }

    /// Reads a cell that must be filled. A number comes to `parse` with a decimal point.
    pub fn get<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, Fault> {
        let text = match self.text(name) {
            "" => return Err(self.refuse(name, "expected a value in every row")),
            text if self.table.schema.textual.contains(&name) => text.into(),
            text => number::normalise(text, self.convention).map_err(|e| self.refuse(name, e))?,
        };
        parse(&text).map_err(|why| self.refuse(name, why))
    }

    /// Like [`get`](Self::get), for a cell that may be empty.
    pub fn optional<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Fault> {
        if self.text(name).is_empty() { Ok(None) } else { self.get(name, parse).map(Some) }
    }

    /// What a report calls this row.
    pub fn label(&self) -> String {
        match self.text("name") {
            "" => format!("line {}", self.line),
            name => name.into(),
        }
    }
}
