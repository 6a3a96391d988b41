//! The files that hold one stream of a task's output, each named for the offset where it starts.
//!
//! The first is `STREAM/TASK`, and later ones are `STREAM/TASK+/OFFSET`. None is ever renamed, so a
//! reader needs no word with the writer, and a gap between two tells how many bytes are missing.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// The directory of the later segments. No task id holds a `+`.
pub(crate) fn later(first: &Path) -> PathBuf {
    let mut path = first.as_os_str().to_owned();
    path.push("+");
    path.into()
}

pub(crate) fn path(first: &Path, start: u64) -> PathBuf {
    if start == 0 { first.into() } else { later(first).join(start.to_string()) }
}

/// In rising order, and always with 0, whose file may be missing.
pub(crate) fn starts(first: &Path) -> Vec<u64> {
    let entries = fs::read_dir(later(first)).into_iter().flatten().flatten();
    let named = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut starts: Vec<u64> = named.chain([0]).collect();
    starts.sort_unstable();
    starts
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    /// Past the offset asked for, if the bytes between are not kept.
    pub offset: u64,
    pub data: Vec<u8>,
    /// Nothing follows it for now.
    pub is_last: bool,
}

/// How many bytes the stream has had, kept or not.
pub(crate) fn size(first: &Path) -> u64 {
    let start = starts(first).pop().unwrap_or(0);
    start + fs::metadata(path(first, start)).map_or(0, |file| file.len())
}

pub(crate) fn read(first: &Path, offset: u64, most: u64) -> io::Result<Piece> {
    // Listed before any is opened, so every segment but the last is complete.
    let starts = starts(first);
    let mut is_last = true;
    for &start in &starts {
        let mut file = match File::open(path(first, start)) {
            // The first is made by the first write. Any other has just given way to a newer one.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                is_last = start == 0;
                continue;
            }
            file => file?,
        };
        let offset = offset.max(start);
        let left = file.metadata()?.len().saturating_sub(offset - start);
        is_last = starts.last() == Some(&start) && left <= most;
        if left > 0 {
            file.seek(SeekFrom::Start(offset - start))?;
            let mut data = Vec::with_capacity(left.min(most) as usize);
            file.take(left.min(most)).read_to_end(&mut data)?;
            return Ok(Piece { offset, data, is_last });
        }
    }
    Ok(Piece { offset, data: Vec::new(), is_last })
}
