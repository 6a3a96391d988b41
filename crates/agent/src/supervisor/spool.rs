//! Writes one stream of a task's output to its segments, and keeps only the last two.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use crate::segments;

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Spool {
    /// All that the task has written, kept or not.
    #[prost(uint64, tag = "1")]
    pub position: u64,
    /// Bytes that the disk refused. They are dropped, so that the task does not block.
    #[prost(uint64, tag = "2")]
    pub lost: u64,
    /// The offsets at which the present segment starts and ends.
    #[prost(uint64, tag = "3")]
    start: u64,
    #[prost(uint64, tag = "4")]
    end: u64,
}

impl Spool {
    /// Goes on where an earlier supervisor left off.
    pub fn resume(first: &Path) -> Self {
        let start = segments::starts(first).pop().unwrap_or(0);
        let end = start + fs::metadata(segments::path(first, start)).map_or(0, |file| file.len());
        Self { position: end, lost: 0, start, end }
    }

    /// Keeps at most `limit` bytes on disk, or all if there is none.
    pub fn write(&mut self, first: &Path, mut data: &[u8], limit: Option<u64>) {
        let size = limit.map_or(u64::MAX, |limit| (limit / 2).max(1));
        while !data.is_empty() {
            // After a loss too, so that readers see the gap.
            let rotates = self.end - self.start >= size || self.end != self.position;
            let start = if rotates { self.position } else { self.start };
            let room = (size - (self.position - start)).min(data.len() as u64) as usize;
            let path = segments::path(first, start);
            if rotates {
                let _ = fs::create_dir(segments::later(first));
            }
            let file = File::options().create(true).append(true).open(&path);
            let Ok(count @ 1..) = file.and_then(|mut file| file.write(&data[..room])) else {
                if rotates {
                    let _ = fs::remove_file(path);
                }
                self.lost += data.len() as u64;
                self.position += data.len() as u64;
                return;
            };
            if rotates {
                for old in segments::starts(first).into_iter().filter(|&old| old < self.start) {
                    let _ = fs::remove_file(segments::path(first, old));
                }
            }
            self.position += count as u64;
            (self.start, self.end) = (start, self.position);
            data = &data[count..];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(first: &Path, offset: u64) -> (u64, String, bool) {
        let piece = segments::read(first, offset, 100).unwrap();
        (piece.offset, String::from_utf8(piece.data).unwrap(), piece.is_last)
    }

    #[test]
    fn offsets_count_on_through_rotation_and_a_new_writer() {
        let dir = tempfile::tempdir().unwrap();
        let first = dir.path().join("t");
        Spool::default().write(&first, b"0123456789abcd", Some(8));
        Spool::resume(&first).write(&first, b"efg", Some(8));
        assert_eq!(read(&first, 1), (12, "cdef".into(), false));
        assert_eq!(read(&first, 16), (16, "g".into(), true));
        assert_eq!(read(&first, 17), (17, String::new(), true));
    }

    #[test]
    fn bytes_that_the_disk_refuses_leave_a_gap() {
        let dir = tempfile::tempdir().unwrap();
        let (first, mut spool) = (dir.path().join("t"), Spool::default());
        spool.write(&first, b"one", None);
        spool.write(&dir.path().join("missing/t"), b"two", None);
        spool.write(&first, b"three", None);
        assert_eq!(read(&first, 0), (0, "one".into(), false));
        assert_eq!((read(&first, 3), spool.lost), ((6, "three".into(), true), 3));
    }
}
