//! Everything that the commands write: JSON, tables and plain lines.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use allot_model::units::format_size_rounded;
use comfy_table::presets::NOTHING;
use serde::Serialize;

use crate::failure::escaped;

/// Whoever read the output has gone, as `head` does. That ends a command, and is no failure.
#[derive(Debug, thiserror::Error)]
#[error("the output is closed")]
pub struct Closed;

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON, whose field names are stable
    #[arg(long)]
    pub json: bool,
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

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string_pretty(value)?)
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
            // The last column pushes no other aside.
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

/// Prints `items` as a JSON array, or as a table.
pub fn listing<T: Serialize, const N: usize>(
    format: Format,
    items: &[T],
    header: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> anyhow::Result<()> {
    match format.json {
        true => json(&items),
        false => table(std::iter::once(header.map(String::from)).chain(items.iter().map(row))),
    }
}

/// `TASK_STATE_RUNNING` becomes `running`. A value newer than this program is `unknown`.
pub fn enum_word(name: &str, prefix: &str) -> String {
    match name.trim_start_matches(prefix) {
        "UNSPECIFIED" => "unknown".into(),
        word => word.to_ascii_lowercase(),
    }
}

/// A share from 0 to 1, as in `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn size(bytes: Option<u64>) -> String {
    bytes.map(format_size_rounded).unwrap_or_default()
}

pub fn count(number: Option<impl Display>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

/// CPU time, which keeps its hundredths for the first minute.
pub fn time_used(seconds: Option<f64>) -> String {
    let text =
        |seconds| if seconds < 60.0 { format!("{seconds:.2}s") } else { brief_seconds(seconds) };
    seconds.map(text).unwrap_or_default()
}

pub fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

pub fn brief_seconds(seconds: f64) -> String {
    brief(Duration::from_secs_f64(seconds))
}

/// A duration in its two largest units, such as `3m12s`.
pub fn brief(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86400 => format!("{}h{:02}m", s / 3600, s % 3600 / 60),
        s => format!("{}d{:02}h", s / 86400, s % 86400 / 3600),
    }
}

/// A moment, which JSON shows in RFC 3339.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(SystemTime);

impl Moment {
    pub fn from_micros(micros: u64) -> Self {
        // RFC 3339 ends with the year 9999, and an agent's clock may say anything.
        const LAST: u64 = 253_402_300_799_000_000;
        Self(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.min(LAST)))
    }

    pub fn age(self) -> String {
        brief(self.0.elapsed().unwrap_or_default())
    }

    /// How far in the future it lies, if it does.
    pub fn ahead(self) -> Option<Duration> {
        self.0.duration_since(SystemTime::now()).ok()
    }

    pub fn to_the_second(self) -> String {
        humantime::format_rfc3339_seconds(self.0).to_string()
    }

    pub fn for_reader(self) -> String {
        format!("{} ({} ago)", self.to_the_second(), self.age())
    }
}

impl Serialize for Moment {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_micros(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_two_units() {
        let spans = [250, 59_999, 192_000, 3_660_000, 90_000_000].map(Duration::from_millis);
        assert_eq!(spans.map(brief), ["250ms", "59s", "3m12s", "1h01m", "1d01h"]);
    }

    #[test]
    fn any_moment_can_be_written() {
        let json = serde_json::to_string(&Moment::from_micros(u64::MAX)).unwrap();
        assert_eq!(json, "\"9999-12-31T23:59:59.000000Z\"");
    }
}
