//! Encodes and decodes a backup file. The manual's page on backups describes the layout.

use std::io::{self, Read};
use std::ops::Range;

use allot_model::Time;
use allot_store::Entry;
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};

use crate::FORMAT;

const MAGIC: &[u8] = b"allot backup\n";
/// Version 2 adds the archive, and version 3 content. A backup has the lowest that can hold it.
const VERSION: u32 = 3;
const PART_BYTES: u64 = 1 << 20;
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

/// What a backup holds.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Contents {
    pub entries: Vec<Entry>,
    pub saved_at: Time,
    /// Where the archive is in the file.
    pub archive: Range<u64>,
    /// Where the content is.
    pub content: Range<u64>,
}

/// The next `length` bytes of `source`, a part at a time.
pub(super) fn parts_of(
    mut source: impl Read,
    length: u64,
) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    (0..length).step_by(PART_BYTES as usize).map(move |start| {
        let mut part = vec![0; PART_BYTES.min(length - start) as usize];
        source.read_exact(&mut part).map(|()| part)
    })
}

/// The file, a part at a time. The archive and the content each come with their length, and are
/// never held in memory.
pub(super) fn encode(
    entries: Vec<Entry>,
    archive: Option<(u64, impl Iterator<Item = io::Result<Vec<u8>>>)>,
    content: Option<(u64, impl Iterator<Item = io::Result<Vec<u8>>>)>,
    saved_at: Time,
) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let records: usize = entries.iter().map(|(key, value)| 8 + key.len() + value.len()).sum();
    let (archive_bytes, archive) = archive.unzip();
    let (content_bytes, content) = content.unzip();
    // Each version after the first states one more length.
    let (version, lengths) = match content_bytes {
        Some(bytes) => (VERSION, vec![records as u64, bytes]),
        None if archive.is_some() => (2, vec![records as u64]),
        None => (1, Vec::new()),
    };
    let length = (PREAMBLE + 4 + 8 + 8 * lengths.len() + records + SHA256_OUTPUT_LEN) as u64
        + archive_bytes.unwrap_or(0)
        + content_bytes.unwrap_or(0);
    let mut bytes = Vec::from(MAGIC);
    bytes.extend(version.to_be_bytes());
    bytes.extend(length.to_be_bytes());
    bytes.extend(FORMAT.version.to_be_bytes());
    bytes.extend(saved_at.as_micros().to_be_bytes());
    bytes.extend(lengths.into_iter().flat_map(u64::to_be_bytes));
    let mut rest = entries.into_iter().flat_map(|(key, value)| [key, value]);
    let head = std::iter::from_fn(move || {
        while (bytes.len() as u64) < PART_BYTES
            && let Some(part) = rest.next()
        {
            // The store holds nothing above 64 MiB.
            bytes.extend((part.len() as u32).to_be_bytes());
            bytes.extend(part);
        }
        let part: Vec<u8> = bytes.drain(..bytes.len().min(PART_BYTES as usize)).collect();
        (!part.is_empty()).then_some(Ok(part))
    });
    let mut body = head.chain(archive.into_iter().flatten()).chain(content.into_iter().flatten());
    let mut sum = Some(Context::new(&SHA256));
    std::iter::from_fn(move || match body.next() {
        Some(part) => Some(part.inspect(|it| sum.iter_mut().for_each(|sum| sum.update(it)))),
        None => sum.take().map(|sum| Ok(sum.finish().as_ref().into())),
    })
}

/// Reads and checks a whole file. Of one that is not a backup, it reads only the first bytes.
pub(super) fn decode(mut source: impl Read) -> io::Result<Result<Contents, FormatError>> {
    let damaged = |why: &str| Ok(Err(FormatError::Damaged(why.into())));
    let mut read = |most: u64| {
        let mut bytes = Vec::new();
        source.by_ref().take(most).read_to_end(&mut bytes).map(|_| bytes)
    };
    let mut head = read(PREAMBLE as u64)?;
    let (version, length) = match preamble(&head) {
        Ok(found) => found,
        Err(flaw) => return Ok(Err(flaw)),
    };
    let summed = length.saturating_sub(SHA256_OUTPUT_LEN as u64);
    let mut records_end = summed;
    let mut content = 0;
    if version > 1 {
        let last_number = |head: &[u8]| head.last_chunk().map_or(0, |it| u64::from_be_bytes(*it));
        head.extend(read(4 + 8 + 8)?);
        let records = last_number(&head);
        if version > 2 {
            head.extend(read(8)?);
            content = last_number(&head);
        }
        records_end = summed.min(records.saturating_add(head.len() as u64));
    }
    head.extend(read(records_end.saturating_sub(head.len() as u64))?);
    let mut sum = Context::new(&SHA256);
    sum.update(&head);
    let mut seen = head.len() as u64;
    while let part = read(PART_BYTES.min(summed.saturating_sub(seen)))?
        && !part.is_empty()
    {
        sum.update(&part);
        seen += part.len() as u64;
    }
    let end = read(SHA256_OUTPUT_LEN as u64 + 1)?;
    seen += end.len() as u64;
    if seen < length {
        Ok(Err(FormatError::Truncated(seen)))
    } else if seen > length {
        damaged("it is longer than it was when it was saved")
    } else if sum.finish().as_ref() != end {
        damaged("its checksum does not match")
    } else {
        let archive_end = summed.saturating_sub(content).max(records_end);
        Ok(decode_head(&head, version, records_end..archive_end, archive_end..summed))
    }
}

/// `head` is the file up to the end of the records.
fn decode_head(
    head: &[u8],
    version: u32,
    archive: Range<u64>,
    content: Range<u64>,
) -> Result<Contents, FormatError> {
    let damaged = |why: &str| FormatError::Damaged(why.into());
    check_version("file", version, VERSION)?;
    let malformed = || damaged("its records do not fit its length");
    let mut rest = head.get(PREAMBLE..).ok_or_else(malformed)?;
    let records_version = u32::from_be_bytes(take(&mut rest).ok_or_else(malformed)?);
    check_version("record", records_version, FORMAT.version)?;
    let saved_at = Time::from_micros(u64::from_be_bytes(take(&mut rest).ok_or_else(malformed)?));
    for _ in 1..version {
        take::<8>(&mut rest).ok_or_else(malformed)?;
    }
    let mut entries: Vec<Entry> = Vec::new();
    while !rest.is_empty() {
        let entry = take_part(&mut rest).zip(take_part(&mut rest)).ok_or_else(malformed)?;
        if entries.last().is_some_and(|last| last.0 >= entry.0) {
            return Err(damaged("its keys are out of order"));
        }
        entries.push(entry);
    }
    Ok(Contents { entries, saved_at, archive, content })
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
    if (1..=supported).contains(&found) {
        Ok(())
    } else {
        Err(FormatError::Version { what, found, supported })
    }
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
    use ring::digest::digest;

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

    fn encoded(archive: Option<&[u8]>, content: Option<&[u8]>) -> Vec<u8> {
        let [archive, content] = [archive, content]
            .map(|part| part.map(|it| (it.len() as u64, parts_of(it, it.len() as u64))));
        encode(entries(), archive, content, SAVED_AT).flat_map(Result::unwrap).collect()
    }

    fn judge(bytes: &[u8]) -> Result<Contents, FormatError> {
        decode(bytes).unwrap()
    }

    #[test]
    fn version_one_is_laid_out_as_documented_and_a_later_one_is_named() {
        assert_eq!(encoded(None, None), file(1, 1));
        let contents =
            Contents { entries: entries(), saved_at: SAVED_AT, archive: 57..57, content: 57..57 };
        assert_eq!(judge(&file(1, 1)), Ok(contents));
        for (bytes, what, found) in [(file(4, 1), "file", 4), (file(1, 2), "record", 2)] {
            let supported = found - 1;
            assert_eq!(judge(&bytes), Err(FormatError::Version { what, found, supported }));
        }
    }

    #[test]
    fn version_two_has_the_records_length_before_them_and_the_archive_after_them() {
        let (one, two) = (file(1, 1), encoded(Some(b"tasks"), None));
        assert_eq!(two[13..25], [0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 102]);
        assert_eq!(two[37..70], [&20_u64.to_be_bytes(), &one[37..57], b"tasks"].concat());
        let contents =
            Contents { entries: entries(), saved_at: SAVED_AT, archive: 65..70, content: 70..70 };
        assert_eq!(judge(&two), Ok(contents));
    }

    #[test]
    fn version_three_also_has_the_contents_length_and_the_content_last() {
        let three = encoded(Some(b"tasks"), Some(b"abc"));
        assert_eq!(three[13..25], [0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, 113]);
        assert_eq!(three[37..53], [20_u64.to_be_bytes(), 3_u64.to_be_bytes()].concat());
        assert_eq!(three[73..81], *b"tasksabc");
        let parts = |bytes: &[u8]| judge(bytes).map(|it| (it.archive, it.content));
        assert_eq!(parts(&three), Ok((73..78, 78..81)));
        assert_eq!(parts(&encoded(None, Some(b"abc"))), Ok((73..73, 73..76)));
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        assert_eq!(judge(&[]), Err(FormatError::Empty));
        assert_eq!(decode(io::repeat(0)).unwrap(), Err(FormatError::Foreign));
        for whole in [file(1, 1), encoded(Some(b"tasks"), None), encoded(None, Some(b"abc"))] {
            for length in 1..whole.len() {
                assert_eq!(judge(&whole[..length]), Err(FormatError::Truncated(length as u64)));
            }
            for bit in 0..8 * whole.len() {
                let mut bytes = whole.clone();
                bytes[bit / 8] ^= 1 << (bit % 8);
                assert!(judge(&bytes).is_err(), "bit {bit}");
            }
            assert!(matches!(judge(&[&whole[..], b"\n"].concat()), Err(FormatError::Damaged(_))));
        }
    }
}
