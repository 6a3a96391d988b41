//! Walks a tar archive in the v7, ustar, GNU or pax format.
//!
//! The `tar` crate reads the fields of a header. Its own walk is not used, because it knows no pax
//! sparse files, loses pax records after a value with a newline, and accepts a truncated archive.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ::tar::Header;
use nix::sys::time::TimeSpec;

use super::pax::Records;
use super::sparse::Map;
use super::{beneath, damaged, in_member, truncated};
use crate::sandbox::fetch::tree::{Metadata, Tree};

pub(super) const BLOCK: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;
const UMASK: u32 = 0o022;
/// The limit on the pax headers and long names before one member, which are held in memory.
const EXTENSION_BYTES: u64 = 16 << 20;

/// Whether this can start an archive: a header with the right checksum, or an empty archive's end.
pub(super) fn is_header(block: &[u8]) -> bool {
    if block.len() != BLOCK {
        return false;
    }
    // Old programs summed signed bytes.
    let sum = |value: fn(u8) -> i64| -> i64 {
        let bytes = block.iter().enumerate();
        bytes.map(|(at, &byte)| value(if CHECKSUM.contains(&at) { b' ' } else { byte })).sum()
    };
    let sums = [sum(i64::from), sum(|byte| (byte as i8).into())];
    is_zero(block) || number(&block[CHECKSUM]).is_ok_and(|stated| sums.contains(&stated))
}

fn is_zero(block: &[u8]) -> bool {
    block.iter().all(|&byte| byte == 0)
}

/// Octal, or binary after a first byte whose high bit is set. An empty field is 0.
fn number(field: &[u8]) -> io::Result<i64> {
    let value = match field {
        [first @ (0x80 | 0xff), rest @ ..] => {
            let start: i128 = if *first == 0xff { -1 } else { 0 };
            rest.iter().fold(start, |value, &byte| value << 8 | i128::from(byte)).try_into().ok()
        }
        _ => str::from_utf8(until_nul(field).trim_ascii()).ok().and_then(|digits| {
            if digits.is_empty() { Some(0) } else { i64::from_str_radix(digits, 8).ok() }
        }),
    };
    value.ok_or_else(|| damaged("a number in a header is malformed"))
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn stated_size(header: &Header) -> io::Result<u64> {
    number(&header.as_old().size)?.try_into().map_err(|_| damaged("a size is negative"))
}

pub(super) fn read_exact(archive: &mut dyn Read, buffer: &mut [u8]) -> io::Result<()> {
    archive.read_exact(buffer).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => truncated(),
        _ => error,
    })
}

/// Shorter than a block only at the end of the input.
fn read_block(archive: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut block = Vec::with_capacity(BLOCK);
    archive.take(BLOCK as u64).read_to_end(&mut block)?;
    Ok(block)
}

fn skip_padding(archive: &mut dyn Read, size: u64) -> io::Result<()> {
    read_exact(archive, &mut [0; BLOCK][..size.wrapping_neg() as usize % BLOCK])
}

/// A header, together with the extended headers that precede it.
struct Member {
    header: Header,
    records: Records,
    name: Vec<u8>,
    target: Vec<u8>,
}

struct Walk<'a> {
    archive: &'a mut dyn Read,
    /// The time that a global pax header gives every later member.
    modified: Option<TimeSpec>,
    has_checksum: bool,
    is_at_start: bool,
}

/// With `has_checksum`, the caller detects truncation, so the archive may lack its end marker.
pub(super) fn unpack(
    archive: &mut dyn Read,
    into: &Path,
    tree: &mut Tree,
    has_checksum: bool,
) -> io::Result<()> {
    let mut walk = Walk { archive, modified: None, has_checksum, is_at_start: true };
    while let Some(member) = walk.next_member()? {
        walk.extract(&member, into, tree).map_err(|error| in_member(&member.name, error))?;
    }
    Ok(())
}

impl Walk<'_> {
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        let block = read_block(self.archive)?;
        if std::mem::take(&mut self.is_at_start) && !is_header(&block) {
            return Err(io::Error::other("it is compressed, but is not a tar archive"));
        }
        if block.is_empty() && self.has_checksum {
            Ok(None)
        } else if block.len() < BLOCK {
            Err(truncated())
        } else if !is_header(&block) {
            Err(damaged("a header has the wrong checksum"))
        } else if !is_zero(&block) {
            Ok(Some(Header::from_byte_slice(&block).clone()))
        } else if is_zero(&read_block(self.archive)?) {
            Ok(None)
        } else {
            Err(damaged("a header is all zeros"))
        }
    }

    fn next_member(&mut self) -> io::Result<Option<Member>> {
        let mut records = Records::default();
        let mut long_name = None;
        let mut long_target = None;
        let mut held = 0;
        while let Some(header) = self.next_header()? {
            let kind = header.as_old().linkflag[0];
            if !b"gxXLK".contains(&kind) {
                let name = records.get("GNU.sparse.name").or(records.get("path")).map(Vec::from);
                let name = name.or(long_name).unwrap_or_else(|| header.path_bytes().into());
                let target = records.get("linkpath").map(Vec::from).or(long_target);
                let target =
                    target.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
                return Ok(Some(Member { header, records, name, target }));
            }
            let size = stated_size(&header)?;
            if size > EXTENSION_BYTES - held {
                return Err(io::Error::other("the extended headers of a member exceed 16 MiB"));
            }
            let mut data = vec![0; size as usize];
            read_exact(self.archive, &mut data)?;
            skip_padding(self.archive, size)?;
            match kind {
                b'g' => {
                    self.take_global(&data)?;
                    continue;
                }
                b'L' => long_name = Some(until_nul(&data).to_vec()),
                b'K' => long_target = Some(until_nul(&data).to_vec()),
                _ => records.extend(&data)?,
            }
            held += size;
        }
        if held > 0 { Err(truncated()) } else { Ok(None) }
    }

    fn take_global(&mut self, data: &[u8]) -> io::Result<()> {
        let mut records = Records::default();
        records.extend(data)?;
        if records.get("GNU.volume.filename").is_some() {
            return Err(continued());
        }
        if ["path", "linkpath", "size"].iter().any(|key| records.get(key).is_some()) {
            return Err(damaged("a global pax header gives every member one name or size"));
        }
        self.modified = records.modified().or(self.modified);
        Ok(())
    }

    fn extract(&mut self, member: &Member, into: &Path, tree: &mut Tree) -> io::Result<()> {
        let Member { header, records, name, target } = member;
        let fields = header.as_old();
        let path = beneath(into, name);
        let own_time = number(&fields.mtime).ok().map(|seconds| TimeSpec::new(seconds, 0));
        let modified = records.modified().or(self.modified).or(own_time);
        let metadata = Metadata { mode: number(&fields.mode)? as u32 & !UMASK, modified };
        let kind = fields.linkflag[0];
        // No data follows these, whatever size they state.
        match kind {
            b'1' => return tree.hard_link(&path, &beneath(into, target)),
            b'2' => return tree.symlink(&path, OsStr::from_bytes(target).as_ref(), metadata),
            b'3' | b'4' => {
                return Err(io::Error::other("it is a device, which only root may make"));
            }
            b'5' => return tree.directory(&path, metadata),
            b'6' => return tree.fifo(&path, metadata),
            _ => {}
        }
        let size = records.number("size")?.map_or_else(|| stated_size(header), Ok)?;
        let old_map = (kind == b'S').then(|| Map::of_header(header, self.archive)).transpose()?;
        let mut data = (&mut *self.archive).take(size);
        match kind {
            // A volume's label.
            b'V' => {}
            // The data lists the directory, for an incremental backup.
            b'D' => tree.directory(&path, metadata)?,
            0 | b'0' if name.ends_with(b"/") => tree.directory(&path, metadata)?,
            0 | b'0' | b'7' | b'S' => {
                let map = old_map.or(Map::of_records(records, &mut data)?);
                tree.file(&path, metadata, |tree, file| match map {
                    Some(map) => map.write(&mut data, tree, file),
                    None => tree.fill(file, &mut data).map(drop),
                })?;
            }
            b'M' => return Err(continued()),
            _ => return Err(io::Error::other(format!("its type {:?} is unknown", kind as char))),
        }
        io::copy(&mut data, &mut io::sink())?;
        if data.limit() > 0 {
            return Err(truncated());
        }
        skip_padding(self.archive, size)
    }
}

fn continued() -> io::Error {
    io::Error::other("it is continued from another volume")
}
