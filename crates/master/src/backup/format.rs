//! Encodes and decodes a backup file. The manual's page on backups describes the layout.

use std::io::{self, Read};

use allot_model::Time;
use allot_store::Entry;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use crate::FORMAT;

const MAGIC: &[u8] = b"allot backup\n";
const VERSION: u32 = 1;
/// The magic, the version and the file's length. Every later version starts with these too.
const PREAMBLE: usize = MAGIC.len() + 4 + 8;

/// What is wrong with a backup file, as the end of a sentence about it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum FormatError {
    #[error("is empty")]
    Empty,
    #[error(
        "is not a backup as `allot backup save` writes them; if it is one that was compressed, \
         unpack it, and if it was copied as text, copy it again as binary"
    )]
    Foreign,
    #[error("is cut short, after {0} bytes; copy it again, or use another backup")]
    Truncated(u64),
    #[error("is damaged: {0}; copy it again, or use another backup")]
    Damaged(String),
    #[error(
        "has {what} version {found}, and this release reads version {supported}; use the release \
         that saved it"
    )]
    Version { what: &'static str, found: u32, supported: u32 },
}

pub(crate) fn encode(entries: &[Entry], saved_at: Time) -> Vec<u8> {
    let body: usize = entries.iter().map(|(key, value)| 8 + key.len() + value.len()).sum();
    let length = PREAMBLE + 4 + 8 + body + SHA256_OUTPUT_LEN;
    let mut bytes = Vec::with_capacity(length);
    bytes.extend(MAGIC);
    bytes.extend(VERSION.to_be_bytes());
    bytes.extend((length as u64).to_be_bytes());
    bytes.extend(FORMAT.version.to_be_bytes());
    bytes.extend(saved_at.as_micros().to_be_bytes());
    for part in entries.iter().flat_map(|(key, value)| [key, value]) {
        // The store holds nothing above 64 MiB.
        bytes.extend((part.len() as u32).to_be_bytes());
        bytes.extend(part);
    }
    let sum = digest(&SHA256, &bytes);
    bytes.extend(sum.as_ref());
    bytes
}

/// Reads what [`decode`] needs. Of a file that is not a backup, it reads only the first bytes.
pub(super) fn read(mut source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.by_ref().take(PREAMBLE as u64).read_to_end(&mut bytes)?;
    if let Ok((_, length)) = preamble(&bytes) {
        source.take(length).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

pub(super) fn decode(bytes: &[u8]) -> Result<(Vec<Entry>, Time), FormatError> {
    let damaged = |why: &str| FormatError::Damaged(why.into());
    let (version, length) = preamble(bytes)?;
    if (bytes.len() as u64) < length {
        return Err(FormatError::Truncated(bytes.len() as u64));
    }
    if bytes.len() as u64 > length {
        return Err(damaged("it is longer than it was when it was saved"));
    }
    let (summed, sum) = bytes.split_at(bytes.len().saturating_sub(SHA256_OUTPUT_LEN));
    if digest(&SHA256, summed).as_ref() != sum {
        return Err(damaged("its checksum does not match"));
    }
    check_version("file", version, VERSION)?;
    let malformed = || damaged("its records do not fit its length");
    let mut rest = summed.get(PREAMBLE..).ok_or_else(malformed)?;
    let records_version = u32::from_be_bytes(take(&mut rest).ok_or_else(malformed)?);
    check_version("record", records_version, FORMAT.version)?;
    let saved_at = Time::from_micros(u64::from_be_bytes(take(&mut rest).ok_or_else(malformed)?));
    let mut entries: Vec<Entry> = Vec::new();
    while !rest.is_empty() {
        let entry = take_part(&mut rest).zip(take_part(&mut rest)).ok_or_else(malformed)?;
        if entries.last().is_some_and(|last| last.0 >= entry.0) {
            return Err(damaged("its keys are out of order"));
        }
        entries.push(entry);
    }
    Ok((entries, saved_at))
}

fn preamble(bytes: &[u8]) -> Result<(u32, u64), FormatError> {
    let truncated = || FormatError::Truncated(bytes.len() as u64);
    let mut rest = match bytes.strip_prefix(MAGIC) {
        Some(rest) => rest,
        None if bytes.is_empty() => return Err(FormatError::Empty),
        None if MAGIC.starts_with(bytes) => return Err(truncated()),
        None => return Err(FormatError::Foreign),
    };
    let (version, length) = take(&mut rest).zip(take(&mut rest)).ok_or_else(truncated)?;
    Ok((u32::from_be_bytes(version), u64::from_be_bytes(length)))
}

fn check_version(what: &'static str, found: u32, supported: u32) -> Result<(), FormatError> {
    if found == supported { Ok(()) } else { Err(FormatError::Version { what, found, supported }) }
}

fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn take_part(rest: &mut &[u8]) -> Option<Vec<u8>> {
    let length = u32::from_be_bytes(take(rest)?);
    Some(rest.split_off(..length as usize)?.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED_AT: Time = Time::from_micros(7);

    fn entries() -> Vec<Entry> {
        vec![(b"a".into(), b"xy".into()), (b"b".into(), Vec::new())]
    }

    /// Written out, so that a change to the layout cannot pass unseen.
    fn file(version: u8, records_version: u8) -> Vec<u8> {
        let parts: [&[u8]; 5] = [
            b"allot backup\n\0\0\0",
            &[version, 0, 0, 0, 0, 0, 0, 0, 89, 0, 0, 0, records_version],
            &[0, 0, 0, 0, 0, 0, 0, 7],
            b"\0\0\0\x01a\0\0\0\x02xy",
            b"\0\0\0\x01b\0\0\0\0",
        ];
        let bytes = parts.concat();
        [&bytes, digest(&SHA256, &bytes).as_ref()].concat()
    }

    #[test]
    fn version_one_is_laid_out_as_documented_and_a_later_one_is_named() {
        assert_eq!(encode(&entries(), SAVED_AT), file(1, 1));
        assert_eq!(decode(&file(1, 1)), Ok((entries(), SAVED_AT)));
        for (bytes, what) in [(file(2, 1), "file"), (file(1, 2), "record")] {
            assert_eq!(decode(&bytes), Err(FormatError::Version { what, found: 2, supported: 1 }));
        }
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        let whole = file(1, 1);
        let judge = |bytes: &[u8]| decode(&read(bytes).unwrap());
        assert_eq!(judge(&[]), Err(FormatError::Empty));
        for length in 1..whole.len() {
            assert_eq!(judge(&whole[..length]), Err(FormatError::Truncated(length as u64)));
        }
        for bit in 0..8 * whole.len() {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(judge(&bytes).is_err(), "bit {bit}");
        }
        assert!(matches!(judge(&[&whole[..], b"\n"].concat()), Err(FormatError::Damaged(_))));
        assert_eq!(decode(&read(io::repeat(0)).unwrap()), Err(FormatError::Foreign));
    }
}
