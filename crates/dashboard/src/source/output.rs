//! Reads a task's output from its agent: its end, a page of it, or the lines that match a search.

use std::sync::Arc;
use std::time::Duration;

use allot_model::{Grant, TaskId};
use allot_sdk::{OutputReader, Stream};
use tokio::time::Instant;

use super::sandbox::{Sandbox, in_time};
use super::{Source, terminal};
use crate::html::listing::Search;
use crate::request::PageError;

/// How much of the end of each stream a task's page shows.
pub const TAIL_BYTES: usize = 32 * 1024;
/// How much of one stream a page of the whole output shows.
pub const PAGE_BYTES: u64 = 256 * 1024;
/// A tail that begins within a line leaves the rest of that line out, if it is shorter than this.
const SHORT_LINE: usize = 1024;
/// One search stops after this time, or after this many matches.
const SEARCH_TIME: Duration = Duration::from_secs(3);
const MATCHES: usize = 200;
/// A search takes a longer line as several.
const LINE_BYTES: usize = 1024 * 1024;
/// The most that is shown of a line that matches.
const EXCERPT_BYTES: usize = 500;

/// The end of one stream.
#[derive(Default)]
pub struct Tail {
    bytes: Vec<u8>,
    /// How many bytes came before.
    pub skipped: u64,
}

impl Tail {
    fn add(&mut self, skipped: u64, bytes: &[u8]) {
        if skipped > 0 {
            self.skipped =
                self.skipped.saturating_add(skipped).saturating_add(self.bytes.len() as u64);
            self.bytes.clear();
        }
        self.bytes.extend(bytes);
        let extra = self.bytes.drain(..self.bytes.len().saturating_sub(TAIL_BYTES)).count();
        self.skipped = self.skipped.saturating_add(extra as u64);
    }

    pub fn text(&self) -> String {
        if self.skipped == 0 || self.bytes.is_empty() {
            return terminal::text(&self.bytes);
        }
        let start = &self.bytes[..SHORT_LINE.min(self.bytes.len() - 1)];
        match start.iter().position(|&it| it == b'\n') {
            Some(end) => terminal::text(&self.bytes[end + 1..]),
            None => format!("…{}", terminal::text(&self.bytes)),
        }
    }
}

pub struct Tails {
    /// Standard output, then standard error.
    pub tails: [Tail; 2],
    /// Set if this is only the end that the archive has kept: why the rest cannot be had.
    pub why_partial: Option<String>,
}

/// Reads one stream, from an offset up to where the stream ended when the reading began.
pub struct Log {
    sandbox: Sandbox,
    reader: OutputReader,
    stream: Stream,
    position: u64,
    pub size: u64,
    /// As in [`Tails`].
    pub why_partial: Option<String>,
}

/// Consecutive bytes of a stream.
#[derive(Default)]
pub struct Piece {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Piece {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes.len() as u64)
    }

    /// Drops the first line, which may have begun before this piece, unless it is very long.
    pub fn start_at_a_line(&mut self) {
        if let Some(end) = self.bytes.iter().take(SHORT_LINE).position(|&it| it == b'\n') {
            self.bytes.drain(..=end);
            self.offset += end as u64 + 1;
        }
    }
}

#[derive(Default)]
pub struct Matches {
    /// The offset of each line, and the part of it around the match.
    pub lines: Vec<(u64, String)>,
    /// Where the search has stopped, if it has not reached the end.
    pub stopped_at: Option<u64>,
}

impl Source {
    pub async fn tails(
        self: &Arc<Self>,
        grant: Option<Arc<Grant>>,
        task: &TaskId,
    ) -> Result<Tails, PageError> {
        let sandbox = self.sandbox(grant, task.clone());
        in_time(async {
            let reader = sandbox.operator().await?.output(task, false);
            let mut reader = reader.tail(TAIL_BYTES as u64).patience(Duration::ZERO);
            let mut tails = <[Tail; 2]>::default();
            while let Some(piece) = reader.next().await? {
                tails[usize::from(piece.stream == Stream::Stderr)].add(piece.skipped, &piece.data);
            }
            Ok(Tails { tails, why_partial: reader.why_partial().map(Into::into) })
        })
        .await
    }
}

impl Log {
    pub async fn open(sandbox: Sandbox, stream: Stream, from: u64) -> Result<Self, PageError> {
        let operator = sandbox.operator().await?;
        // No stream reaches the largest offset, so nothing is read of the other one.
        let reader_at = |offset| {
            let reader = operator.output(&sandbox.task, false).patience(Duration::ZERO);
            match stream {
                Stream::Stdout => reader.starting_at(offset, u64::MAX),
                Stream::Stderr => reader.starting_at(u64::MAX, offset),
            }
        };
        let mut end = reader_at(0).tail(0);
        let last = end.next().await?.filter(|it| it.stream == stream);
        let size = last.map_or(0, |it| it.skipped.saturating_add(it.data.len() as u64));
        let why_partial = end.why_partial().map(Into::into);
        let position = from.min(size);
        let reader = reader_at(position);
        Ok(Self { sandbox, reader, stream, position, size, why_partial })
    }

    /// The next piece. It begins later than the last one ended if the bytes between are not kept.
    pub async fn next(&mut self) -> Result<Option<Piece>, PageError> {
        while self.position < self.size {
            self.sandbox.check_owner().await?;
            let Some(output) = self.reader.next().await? else { break };
            if output.stream == self.stream {
                let offset = self.position.saturating_add(output.skipped).min(self.size);
                let mut bytes = output.data;
                bytes.truncate(usize::try_from(self.size - offset).unwrap_or(usize::MAX));
                let piece = Piece { offset, bytes };
                self.position = piece.end();
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// Up to `PAGE_BYTES` with no gap. It ends with a whole line, unless that line is very long.
    pub async fn page(&mut self) -> Result<Piece, PageError> {
        let mut page = Piece { offset: self.position, bytes: Vec::new() };
        while (page.bytes.len() as u64) < PAGE_BYTES {
            match self.next().await? {
                Some(piece) if page.bytes.is_empty() => page = piece,
                Some(piece) if piece.offset == page.end() => page.bytes.extend(piece.bytes),
                _ => break,
            }
        }
        page.bytes.truncate(PAGE_BYTES as usize);
        let rest = page.bytes.iter().rev().take(SHORT_LINE).position(|&it| it == b'\n');
        if let Some(rest) = rest.filter(|_| page.end() < self.size) {
            page.bytes.truncate(page.bytes.len() - rest);
        }
        Ok(page)
    }

    pub async fn search(&mut self, search: &Search) -> Result<Matches, PageError> {
        let deadline = Instant::now() + SEARCH_TIME;
        let mut matches = Matches::default();
        let mut line = Piece::default();
        while let Some(piece) = self.next().await? {
            if piece.offset != line.end() {
                matches.look_at(&mut line, search);
                line.offset = piece.offset;
            }
            for part in piece.bytes.split_inclusive(|&it| it == b'\n') {
                line.bytes.extend(part);
                if !part.ends_with(b"\n") && line.bytes.len() < LINE_BYTES {
                    continue;
                }
                matches.look_at(&mut line, search);
                if matches.lines.len() >= MATCHES || Instant::now() >= deadline {
                    matches.stopped_at = Some(line.offset).filter(|&it| it < self.size);
                    return Ok(matches);
                }
            }
        }
        matches.look_at(&mut line, search);
        Ok(matches)
    }
}

impl Matches {
    /// Leaves `line` empty, at the start of the next one.
    fn look_at(&mut self, line: &mut Piece, search: &Search) {
        let text = terminal::line(String::from_utf8_lossy(&line.bytes).trim_end_matches('\n'));
        if search.finds(|| [&*text].into_iter()) {
            self.lines.push((line.offset, excerpt(&text, search.position_in(&text))));
        }
        line.offset = line.end();
        line.bytes.clear();
    }
}

/// A long line is cut to the part around the byte `at`.
fn excerpt(text: &str, at: usize) -> String {
    let latest_start = text.len().saturating_sub(EXCERPT_BYTES);
    let start = text.floor_char_boundary(at.saturating_sub(EXCERPT_BYTES / 4).min(latest_start));
    let end = text.ceil_char_boundary(text.len().min(start + EXCERPT_BYTES));
    let mark = |is_cut| if is_cut { "…" } else { "" };
    [mark(start > 0), &text[start..end], mark(end < text.len())].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_is_bounded_and_drops_only_the_rest_of_a_short_line() {
        let mut tail = Tail::default();
        tail.add(7, &[b'a'; TAIL_BYTES]);
        tail.add(0, b"\n\n");
        assert_eq!(tail.skipped, 9);
        assert_eq!(tail.text(), format!("…{}\n\n", "a".repeat(TAIL_BYTES - 2)));
        tail.add(1, b"rest\nlast\n");
        assert_eq!(tail.text(), "last\n");
    }

    #[test]
    fn an_excerpt_shows_the_match_of_a_long_line() {
        let line = format!("{0}needle{0}", "é".repeat(5000));
        let shown = excerpt(&line, 10_000);
        assert!(shown.contains("needle") && shown.len() < EXCERPT_BYTES + 10, "{shown}");
        assert_eq!(excerpt("short", 4), "short");
    }
}
