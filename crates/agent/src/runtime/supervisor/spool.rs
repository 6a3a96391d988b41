//! Writes one stream of a task's output to its segment files, and removes the oldest segments.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::formats::Spool;
use crate::sandbox::segments;
use crate::sandbox::space::MIN_OUTPUT;

/// A stream's limit is divided into this many segments, so that little is dropped at a time.
const SEGMENTS: u64 = 64;

impl Spool {
    /// Continues where an earlier supervisor stopped writing.
    pub(crate) fn resume(first: &Path) -> Self {
        let start = segments::starts(first).pop().unwrap_or(0);
        let end = start + fs::metadata(segments::path(first, start)).map_or(0, |file| file.len());
        Self { position: end, lost: 0, start, end }
    }

    /// Keeps the last `limit` bytes on disk, and also everything after the reader's offset `read`.
    pub(crate) fn write(&mut self, first: &Path, mut data: &[u8], limit: u64, read: Option<u64>) {
        let size = (limit / SEGMENTS).max(MIN_OUTPUT / 2).min(limit / 2).max(1);
        while !data.is_empty() {
            // Also start a new segment after lost bytes, so that readers see the gap.
            if self.end - self.start >= size || self.end != self.position {
                self.start = self.position;
                self.end = self.position;
            }
            let is_new = self.start == self.end;
            let space = (size - (self.end - self.start)).min(data.len() as u64) as usize;
            let count = match self.open(first).and_then(|mut file| file.write(&data[..space])) {
                Ok(count @ 1..) => count,
                // The agent has removed the segment to free disk space.
                Err(error) if error.kind() == ErrorKind::NotFound && !is_new => {
                    self.start = self.end;
                    continue;
                }
                Ok(0) | Err(_) => return self.skip(first, data.len()),
            };
            if is_new && self.start > 0 {
                let oldest = (self.start + size).saturating_sub(limit);
                segments::drop_before(first, oldest.min(read.unwrap_or(u64::MAX)));
            }
            self.position += count as u64;
            self.end = self.position;
            data = &data[count..];
        }
    }

    /// Counts bytes that are not stored, and marks the gap for readers if the disk allows that.
    pub(crate) fn skip(&mut self, first: &Path, count: usize) {
        self.lost += count as u64;
        self.position += count as u64;
        if segments::create(first, self.position).is_ok() {
            if self.start == self.end {
                let _ = fs::remove_file(segments::path(first, self.start));
            }
            self.start = self.position;
            self.end = self.position;
        }
    }

    fn open(&self, first: &Path) -> io::Result<File> {
        if self.start == self.end {
            return segments::create(first, self.start);
        }
        File::options().append(true).open(segments::path(first, self.start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(first: &Path, offset: u64) -> (u64, String, bool) {
        let part = segments::read(first, offset, 100).unwrap();
        (part.offset, String::from_utf8(part.data).unwrap(), part.is_last)
    }

    #[test]
    fn offsets_count_on_through_rotation_and_a_new_writer() {
        let dir = tempfile::tempdir().unwrap();
        let first = dir.path().join("t");
        Spool::default().write(&first, b"0123456789abcd", 8, None);
        Spool::resume(&first).write(&first, b"efg", 8, None);
        assert_eq!(read(&first, 1), (12, "cdefg".into(), true));
        assert_eq!(read(&first, 16), (16, "g".into(), true));
        assert_eq!(read(&first, 17), (17, String::new(), true));
    }

    #[test]
    fn bytes_that_the_disk_refuses_leave_a_gap() {
        let dir = tempfile::tempdir().unwrap();
        let first = dir.path().join("t");
        let mut spool = Spool::default();
        spool.write(&first, b"one", 100, None);
        spool.write(&dir.path().join("missing/t"), b"two", 100, None);
        spool.write(&first, b"three", 100, None);
        assert_eq!(read(&first, 0), (0, "one".into(), false));
        assert_eq!((read(&first, 3), spool.lost), ((6, "three".into(), true), 3));
    }

    #[test]
    fn a_loss_at_the_end_shows_as_a_gap() {
        let dir = tempfile::tempdir().unwrap();
        let first = dir.path().join("t");
        let mut spool = Spool::default();
        spool.write(&first, b"one", 100, None);
        spool.skip(&first, 4);
        spool.skip(&first, 5);
        assert_eq!(read(&first, 3), (12, String::new(), true));
        assert_eq!(segments::starts(&first), [0, 12]);
    }

    #[test]
    fn what_a_reader_has_yet_to_get_is_kept_past_the_limit() {
        let dir = tempfile::tempdir().unwrap();
        let first = dir.path().join("t");
        let mut spool = Spool::default();
        spool.write(&first, b"0123456789abcdefgh", 8, Some(5));
        assert_eq!(read(&first, 0), (4, "456789abcdefgh".into(), true));
    }

    #[test]
    fn offsets_stay_true_when_the_segment_in_use_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let first = dir.path().join("t");
        let mut spool = Spool::default();
        spool.write(&first, b"one", 100, None);
        segments::clear(&first);
        spool.write(&first, b"two", 100, None);
        assert_eq!(read(&first, 0), (3, "two".into(), true));
    }
}
