//! Walks a tar archive in the v7, ustar, GNU or pax format.
//!
//! The `tar` crate reads the fields of a header. Its own walk is not used, because it knows no pax
//! sparse files, loses pax records after a value with a newline, and accepts a truncated archive.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Take};

use ::tar::Header;
use nix::sys::time::TimeSpec;

use super::pax::Records;
use super::sparse::Map;
use super::{Quota, damaged, in_member, truncated};

pub(crate) const BLOCK: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;
/// The limit on the pax headers and long names before one member, which are held in memory.
const EXTENSION_BYTES: u64 = 16 << 20;

/// Whether this can start an archive: a header with the right checksum, or an empty archive's end.
pub(crate) fn is_header(block: &[u8]) -> bool {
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

/// Where an archive may end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Marker,
    /// After any member. The caller detects truncation by a checksum.
    AfterMember,
    /// Also before the first member, or before the last one's padding, as images' layers do.
    Anywhere,
}

/// A header, together with the extended headers that precede it.
pub(crate) struct Member {
    pub name: Vec<u8>,
    pub mode: u32,
    pub modified: Option<TimeSpec>,
    header: Header,
    records: Records,
    target: Vec<u8>,
}

impl Member {
    /// The ids of its user and its group.
    pub fn owner(&self) -> io::Result<(u64, u64)> {
        let id = |key, field| match self.records.number(key)? {
            Some(id) => Ok(id),
            None => number(field).map(|id| id as u64),
        };
        let fields = self.header.as_old();
        Ok((id("uid", &fields.uid)?, id("gid", &fields.gid)?))
    }

    pub fn xattrs(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.records.xattrs()
    }

    fn size(&self) -> io::Result<u64> {
        self.records.number("size")?.map_or_else(|| stated_size(&self.header), Ok)
    }
}

pub(crate) enum Kind<'a, 'b> {
    File(Content<'a, 'b>),
    Directory,
    HardLink(&'a [u8]),
    Symlink(&'a [u8]),
    Fifo,
    Device,
}

/// A file's data, which has yet to be read.
pub(crate) struct Content<'a, 'b> {
    data: &'a mut Take<&'b mut dyn Read>,
    map: Option<Map>,
}

impl Content<'_, '_> {
    pub fn write(self, quota: &mut dyn Quota, file: &mut File) -> io::Result<()> {
        match self.map {
            Some(map) => map.write(self.data, quota, file),
            None => quota.fill(file, self.data).map(drop),
        }
    }
}

/// Calls `visit` for each member, in order.
pub(crate) fn walk(
    archive: &mut dyn Read,
    ending: Ending,
    mut visit: impl FnMut(&Member, Kind) -> io::Result<()>,
) -> io::Result<()> {
    let mut walk = Walk { archive, modified: None, ending, is_at_start: true };
    while let Some(member) = walk.next_member()? {
        walk.extract(&member, &mut visit).map_err(|error| in_member(&member.name, error))?;
    }
    Ok(())
}

pub(crate) enum Listed<'a> {
    File { offset: u64, size: u64 },
    Link { target: &'a [u8], is_symbolic: bool },
}

/// Calls `visit` with the name of each file and link, and skips their data.
pub(crate) fn list(
    archive: &mut File,
    mut visit: impl FnMut(&[u8], Listed) -> io::Result<()>,
) -> io::Result<()> {
    if !is_header(&read_block(archive)?) {
        return Err(io::Error::other("it is not a tar file; if it is compressed, decompress it"));
    }
    archive.rewind()?;
    loop {
        let ending = Ending::AfterMember;
        let mut walk = Walk { archive: &mut *archive, modified: None, ending, is_at_start: false };
        let Some(member) = walk.next_member()? else { return Ok(()) };
        match member.header.as_old().linkflag[0] {
            kind @ (b'1' | b'2') => {
                let is_symbolic = kind == b'2';
                visit(&member.name, Listed::Link { target: &member.target, is_symbolic })?;
            }
            b'3'..=b'6' => {}
            _ => {
                let offset = archive.stream_position()?;
                let size = member.size()?;
                if size > archive.metadata()?.len().saturating_sub(offset) {
                    return Err(truncated());
                }
                visit(&member.name, Listed::File { offset, size })?;
                archive.seek(SeekFrom::Start(offset + size.next_multiple_of(BLOCK as u64)))?;
            }
        }
    }
}

struct Walk<'a> {
    archive: &'a mut dyn Read,
    /// The time that a global pax header gives every later member.
    modified: Option<TimeSpec>,
    ending: Ending,
    is_at_start: bool,
}

impl Walk<'_> {
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        let block = read_block(self.archive)?;
        if block.is_empty() && self.ending == Ending::Anywhere {
            return Ok(None);
        }
        if std::mem::take(&mut self.is_at_start) && !is_header(&block) {
            return Err(io::Error::other("it is compressed, but is not a tar archive"));
        }
        if block.is_empty() && self.ending == Ending::AfterMember {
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
                let fields = header.as_old();
                let mode = number(&fields.mode).map_err(|why| in_member(&name, why))? as u32;
                let own_time = number(&fields.mtime).ok().map(|seconds| TimeSpec::new(seconds, 0));
                let modified = records.modified().or(self.modified).or(own_time);
                return Ok(Some(Member { name, mode, modified, header, records, target }));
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

    fn extract(
        &mut self,
        member: &Member,
        visit: &mut impl FnMut(&Member, Kind) -> io::Result<()>,
    ) -> io::Result<()> {
        let Member { header, records, name, target, .. } = member;
        let kind = header.as_old().linkflag[0];
        // No data follows these, whatever size they state.
        match kind {
            b'1' => return visit(member, Kind::HardLink(target)),
            b'2' => return visit(member, Kind::Symlink(target)),
            b'3' | b'4' => return visit(member, Kind::Device),
            b'5' => return visit(member, Kind::Directory),
            b'6' => return visit(member, Kind::Fifo),
            _ => {}
        }
        let size = member.size()?;
        let old_map = (kind == b'S').then(|| Map::of_header(header, self.archive)).transpose()?;
        let archive: &mut dyn Read = &mut *self.archive;
        let mut data = archive.take(size);
        match kind {
            // A volume's label.
            b'V' => {}
            // The data lists the directory, for an incremental backup.
            b'D' => visit(member, Kind::Directory)?,
            0 | b'0' if name.ends_with(b"/") => visit(member, Kind::Directory)?,
            0 | b'0' | b'7' | b'S' => {
                let map = old_map.or(Map::of_records(records, &mut data)?);
                visit(member, Kind::File(Content { data: &mut data, map }))?;
            }
            b'M' => return Err(continued()),
            _ => return Err(io::Error::other(format!("its type {:?} is unknown", kind as char))),
        }
        io::copy(&mut data, &mut io::sink())?;
        if data.limit() > 0 {
            return Err(truncated());
        }
        // If the input has ended, the next header is missing too, and the walk ends.
        let padded = skip_padding(self.archive, size);
        if self.ending == Ending::Anywhere { Ok(()) } else { padded }
    }
}

fn continued() -> io::Error {
    io::Error::other("it is continued from another volume")
}
