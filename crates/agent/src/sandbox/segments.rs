//! Segments: the files that hold one stream of a task's output, each named for its start offset.
//!
//! The first is `STREAM/TASK`, and later ones are `STREAM/TASK+/OFFSET`. None is ever renamed, so a
//! reader needs no coordination with the writer, and a gap between two shows how many bytes are
//! missing. An empty last segment marks the end of a gap that no data has followed yet.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// The directory of the later segments. No task id contains a `+`.
pub(crate) fn later(first: &Path) -> PathBuf {
    let mut path = first.as_os_str().to_owned();
    path.push("+");
    path.into()
}

pub(crate) fn path(first: &Path, start: u64) -> PathBuf {
    if start == 0 { first.into() } else { later(first).join(start.to_string()) }
}

/// The segments' start offsets, ascending. It always includes 0, whose file may be missing.
pub(crate) fn starts(first: &Path) -> Vec<u64> {
    let entries = fs::read_dir(later(first)).into_iter().flatten().flatten();
    let named = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut starts: Vec<u64> = named.chain([0]).collect();
    starts.sort_unstable();
    starts
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    /// Where `data` starts. Later than requested, if the bytes in between have been dropped.
    pub offset: u64,
    pub data: Vec<u8>,
    /// Whether this reaches the current end of the stream.
    pub is_last: bool,
}

/// How many bytes have been written to the stream, including dropped ones.
pub(crate) fn size(first: &Path) -> u64 {
    let start = starts(first).pop().unwrap_or(0);
    start + fs::metadata(path(first, start)).map_or(0, |file| file.len())
}

/// How many bytes of the stream are on disk.
pub(crate) fn kept_bytes(first: &Path) -> u64 {
    let bytes = |start| fs::metadata(path(first, start)).map_or(0, |file| file.len());
    starts(first).into_iter().map(bytes).sum()
}

/// Removes the segments that end at or before `offset`, but never the last one.
pub(crate) fn drop_before(first: &Path, offset: u64) {
    for pair in starts(first).windows(2).take_while(|pair| pair[1] <= offset) {
        let _ = fs::remove_file(path(first, pair[0]));
    }
}

/// Opens the segment that starts here for appending, and makes it if it is missing.
pub(crate) fn create(first: &Path, start: u64) -> io::Result<File> {
    if start > 0 {
        let _ = fs::create_dir(later(first));
    }
    File::options().create(true).append(true).open(path(first, start))
}

/// Removes all the stream's data. Readers then see a gap.
pub(crate) fn clear(first: &Path) {
    let end = size(first);
    for start in starts(first).into_iter().filter(|&start| start < end) {
        let _ = fs::remove_file(path(first, start));
    }
    let _ = create(first, end);
}

/// Reads up to `max` contiguous bytes.
pub(crate) fn read(first: &Path, offset: u64, max: u64) -> io::Result<Chunk> {
    // The list is taken before any file is opened, so every segment but the last is complete.
    let starts = starts(first);
    let mut part = Chunk { offset, data: Vec::new(), is_last: true };
    for &start in &starts[starts.partition_point(|&start| start <= offset) - 1..] {
        let had = part.data.len() as u64;
        if had > 0 && (had == max || part.offset + had != start) {
            break;
        }
        let mut file = match File::open(path(first, start)) {
            // The first segment may not exist yet. Any other has just been dropped for a newer one.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                part.is_last = start == 0;
                continue;
            }
            file => file?,
        };
        if had == 0 {
            part.offset = part.offset.max(start);
        }
        let within = part.offset + had - start;
        let left = file.metadata()?.len().saturating_sub(within);
        let count = left.min(max - had);
        part.is_last = starts.last() == Some(&start) && count == left;
        if count > 0 {
            file.seek(SeekFrom::Start(within))?;
            part.data.reserve(count as usize);
            file.take(count).read_to_end(&mut part.data)?;
        }
    }
    Ok(part)
}
