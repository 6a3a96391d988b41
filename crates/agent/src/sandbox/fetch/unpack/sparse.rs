//! Files with holes, in GNU tar's four formats: the old one, and pax 0.0, 0.1 and 1.0.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};

use ::tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{Records, decimal};
use super::tar::{BLOCK, read_exact};
use super::{Quota, damaged, truncated};

/// The limit on a sparse file's map, which is held in memory.
const MAX_EXTENTS: usize = 1 << 20;
/// Even the shortest extent takes one block of the disk.
const DISK_BLOCK: u64 = 4096;

/// Where a file's data goes.
pub(super) struct Map {
    size: u64,
    /// Offsets and lengths, in the order of the data.
    extents: Vec<(u64, u64)>,
}

impl Map {
    /// The old format has the map in the header, and in blocks between that and the data.
    pub fn of_header(header: &Header, archive: &mut dyn Read) -> io::Result<Self> {
        let gnu = header.as_gnu().ok_or_else(unknown_format)?;
        let mut map = Self { size: gnu.real_size()?, extents: Vec::new() };
        let mut add = |extents: &[GnuSparseHeader]| {
            let mut extents = extents.iter().filter(|extent| !extent.is_empty());
            extents.try_for_each(|extent| map.push(extent.offset()?, extent.length()?))
        };
        add(&gnu.sparse)?;
        let mut goes_on = gnu.is_extended();
        while goes_on {
            let mut block = GnuExtSparseHeader::new();
            read_exact(archive, block.as_mut_bytes())?;
            add(&block.sparse)?;
            goes_on = block.is_extended();
        }
        Ok(map)
    }

    /// `None` for a file that is not sparse. Version 1.0 has its map at the start of the data.
    pub fn of_records(records: &Records, data: &mut dyn Read) -> io::Result<Option<Self>> {
        let major = records.number("GNU.sparse.major")?;
        let size = records.number("GNU.sparse.realsize")?.or(records.number("GNU.sparse.size")?);
        let numbers: Vec<u64> = match (major, records.get("GNU.sparse.map")) {
            (Some(1), _) => numbers_in_data(data)?,
            (Some(2..), _) => return Err(unknown_format()),
            (_, Some(list)) => {
                list.split(|&byte| byte == b',').map(decimal).collect::<Result<_, _>>()?
            }
            _ => {
                let pairs =
                    records.all("GNU.sparse.offset").zip(records.all("GNU.sparse.numbytes"));
                pairs.flat_map(<[_; 2]>::from).map(decimal).collect::<Result<_, _>>()?
            }
        };
        if size.is_none() && major.is_none() && numbers.is_empty() {
            return Ok(None);
        }
        let size = size.ok_or_else(|| damaged("a sparse file has no size"))?;
        let mut map = Self { size, extents: Vec::new() };
        numbers.as_chunks().0.iter().try_for_each(|&[offset, length]| map.push(offset, length))?;
        Ok(Some(map))
    }

    fn push(&mut self, offset: u64, length: u64) -> io::Result<()> {
        let last_end = self.extents.last().map_or(0, |(offset, length)| offset + length);
        if offset.checked_add(length).is_none_or(|end| end > self.size) || offset < last_end {
            return Err(damaged("the map of a sparse file is out of order, or passes its end"));
        }
        if self.extents.len() == MAX_EXTENTS {
            return Err(too_many_holes());
        }
        self.extents.push((offset, length));
        Ok(())
    }

    /// The holes stay holes, and take none of the task's disk.
    pub fn write(
        &self,
        data: &mut Take<impl Read>,
        quota: &mut dyn Quota,
        file: &mut File,
    ) -> io::Result<()> {
        if self.extents.iter().map(|(_, length)| length).sum::<u64>() != data.limit() {
            return Err(damaged("the map of a sparse file does not match its data"));
        }
        file.set_len(self.size)?;
        for &(offset, length) in self.extents.iter().filter(|(_, length)| *length > 0) {
            quota.spend(DISK_BLOCK.saturating_sub(length))?;
            file.seek(SeekFrom::Start(offset))?;
            if quota.fill(file, &mut data.take(length))? < length {
                return Err(truncated());
            }
        }
        Ok(())
    }
}

/// Reads the map of version 1.0: a count and that many pairs, one number to a line, in whole
/// blocks.
fn numbers_in_data(data: &mut dyn Read) -> io::Result<Vec<u64>> {
    let mut wanted = None;
    let mut numbers = Vec::new();
    let mut digits = Vec::new();
    loop {
        let mut block = [0; BLOCK];
        read_exact(data, &mut block)?;
        for byte in block {
            if byte != b'\n' && digits.len() <= 20 {
                digits.push(byte);
                continue;
            }
            let number = decimal(&std::mem::take(&mut digits))?;
            match wanted {
                None if number > MAX_EXTENTS as u64 => return Err(too_many_holes()),
                None => wanted = Some(2 * number as usize),
                Some(_) => numbers.push(number),
            }
            if wanted == Some(numbers.len()) {
                return Ok(numbers);
            }
        }
    }
}

fn unknown_format() -> io::Error {
    io::Error::other("it is a sparse file in a format that is not GNU tar's")
}

fn too_many_holes() -> io::Error {
    io::Error::other(format!("it is a sparse file with over {MAX_EXTENTS} holes"))
}
