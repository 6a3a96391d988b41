//! Unpacks a zip archive, with the names, modes and times that unzip gives.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ::zip::read::ZipFile;
use ::zip::result::ZipError;
use ::zip::{ExtraField, HasZipMetadata, ZipArchive};
use nix::sys::time::TimeSpec;

use super::{Quota, beneath, damaged, in_member};
use crate::sandbox::fetch::tree::{Metadata, Tree};

/// The systems that an entry may say it was made on.
const DOS: u8 = 0;
const UNIX: u8 = 3;
const DOS_READ_ONLY: u32 = 1;

type Entry<'a, 'file> = ZipFile<'a, BufReader<&'file File>>;

/// A zip archive is recognised by its end, because a self-extracting one starts with a program.
pub(super) fn unpack(file: &File, start: &[u8], into: &Path, tree: &mut Tree) -> io::Result<()> {
    let is_marked = start.starts_with(b"PK");
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|error| {
        if is_marked {
            io::Error::other(format!("the archive is truncated or damaged: {error}"))
        } else {
            io::Error::other("it is not a tar or zip archive")
        }
    })?;
    // With an offset, the index belongs to another archive inside this one or appended to it.
    if is_marked && archive.offset() != 0 {
        return Err(io::Error::other("the archive is truncated, or is several joined together"));
    }
    let mut last_in_index = None;
    for index in 0..archive.len() {
        let raw = archive.by_index_raw(index)?;
        last_in_index = last_in_index.max(Some(raw.central_header_start()));
        let name = name_of(&raw);
        let is_encrypted = raw.encrypted();
        drop(raw);
        let extracted = match archive.by_index(index) {
            Ok(entry) => extract(entry, &name, into, tree),
            Err(_) if is_encrypted => Err(io::Error::other("it is encrypted")),
            Err(ZipError::UnsupportedArchive(_)) => {
                Err(io::Error::other("its compression is neither store nor deflate"))
            }
            Err(error) => Err(error.into()),
        };
        extracted.map_err(|error| in_member(&name, error))?;
    }
    last_in_index.map_or(Ok(()), |offset| check_end_of_index(file, offset))
}

/// Some programs write over 65,535 entries without Zip64, and the count wraps around.
fn check_end_of_index(file: &File, last_entry: u64) -> io::Result<()> {
    let mut header = [0; 46];
    file.read_exact_at(&mut header, last_entry)?;
    // The lengths of the name, the extra fields and the comment.
    let lengths = header[28..34].as_chunks().0.iter().map(|&it| u64::from(u16::from_le_bytes(it)));
    let mut next = [0; 4];
    file.read_exact_at(&mut next, last_entry + header.len() as u64 + lengths.sum::<u64>())?;
    if next == header[..4] { Err(damaged("it has more entries than it counts")) } else { Ok(()) }
}

fn extract(mut entry: Entry, name: &[u8], into: &Path, tree: &mut Tree) -> io::Result<()> {
    let path = beneath(into, name);
    let is_directory = name.ends_with(b"/");
    let mode = mode_of(&entry, is_directory);
    let metadata = Metadata { mode, modified: time_of(&entry) };
    if is_directory {
        tree.directory(&path, metadata)
    } else if mode & libc::S_IFMT == libc::S_IFLNK {
        let mut target = Vec::new();
        entry.take(libc::PATH_MAX as u64).read_to_end(&mut target)?;
        let untimed = Metadata { modified: None, ..metadata };
        tree.symlink(&path, OsStr::from_bytes(&target).as_ref(), untimed)
    } else {
        tree.file(&path, metadata, |tree, file| tree.fill(file, &mut entry).map(drop))
    }
}

/// Unix programs store a name's raw bytes, and many others store UTF-8 without saying so. Only the
/// remaining names are decoded from the format's code page, 437.
fn name_of(entry: &Entry) -> Vec<u8> {
    let system = entry.get_metadata().system as u8;
    let raw = entry.name_raw();
    let is_raw = system == UNIX || str::from_utf8(raw).is_ok();
    let name = if is_raw { raw } else { entry.name().as_bytes() };
    // Some Windows programs separate with backslashes.
    let has_backslashes = system == DOS && !name.contains(&b'/');
    name.iter().map(|&byte| if has_backslashes && byte == b'\\' { b'/' } else { byte }).collect()
}

/// No umask applies to a stored Unix mode.
fn mode_of(entry: &Entry, is_directory: bool) -> u32 {
    let attributes = entry.get_metadata().external_attributes;
    let stored = attributes >> 16;
    let mut plain = if is_directory { 0o755 } else { 0o644 };
    if attributes & DOS_READ_ONLY != 0 {
        plain &= !0o222;
    }
    let is_trusted = match entry.get_metadata().system as u8 {
        UNIX => stored != 0,
        // Some Unix programs claim to be DOS. Their mode counts if it agrees with the DOS flags.
        DOS => stored & 0o700 == plain & 0o700,
        _ => false,
    };
    if is_trusted { stored } else { plain }
}

/// The format's own time has no zone, and is read as local time.
fn time_of(entry: &Entry) -> Option<TimeSpec> {
    let universal = entry.extra_data_fields().find_map(|field| match field {
        ExtraField::ExtendedTimestamp(times) => times.mod_time().map(i64::from),
        _ => None,
    });
    let local = || {
        let time = entry.last_modified()?;
        let clock = [time.hour(), time.minute(), time.second()];
        crate::host::process::local_time(time.year(), time.month(), time.day(), clock)
    };
    universal.or_else(local).map(|seconds| TimeSpec::new(seconds, 0))
}
