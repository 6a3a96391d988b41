//! How a record is laid out in sled: in pieces so small that no page becomes a blob.
//!
//! sled moves a page above a quarter of a segment, 128 KiB, to a file of its own. It never syncs
//! that file, and may delete the one it replaces before we could, so syncing blobs afterwards would
//! leave a gap. A leaf splits above 16 entries and gains at most 3 by a merge; an index splits
//! above 256 keys and gains at most 63. With the bounds below, neither reaches 110 KiB.
//!
//! | Key | Value |
//! |---|---|
//! | `r`, the record's key | the number of further pieces (2 bytes), a CRC-32 of the whole record, the first piece |
//! | `x`, the record's key, the piece's number (2 bytes) | a further piece |
//! | `s` | the [`Seal`]: commits (8 bytes), the sum of all records' CRCs (8 bytes) |

use std::path::Path;

use crate::{Batch, Entry, Error};

/// The longest key.
pub const KEY_BYTES: usize = 320;
/// The longest value.
pub const VALUE_BYTES: usize = 64 * 1024 * 1024;

pub(crate) const SEGMENT_BYTES: usize = 512 * 1024;
const PIECE_BYTES: usize = 4096;
const HEAD: &[u8] = b"r";
const FURTHER: &[u8] = b"x";
const SEAL: &[u8] = b"s";

/// What the database says of itself. Every batch rewrites it.
///
/// sled checks each message that it reads, but skips a damaged stretch in the older part of its
/// log. Pages then lack some of their changes, which only a sum over all records shows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Seal {
    pub(crate) commits: u64,
    sum: u64,
}

impl Seal {
    pub(crate) fn read(tree: &sled::Tree, path: &Path) -> Result<Self, Error> {
        let Some(bytes) = tree.get(SEAL).map_err(Error::sled("read", path))? else {
            return Ok(Self::default());
        };
        let ([commits, sum], []) = bytes.as_chunks() else {
            let detail = "its checksum cannot be read".into();
            return Err(Error::Damaged { path: path.into(), detail });
        };
        Ok(Self { commits: u64::from_be_bytes(*commits), sum: u64::from_be_bytes(*sum) })
    }
}

/// What precedes a record's first piece.
struct Head {
    further: u16,
    checksum: u32,
}

fn checksum(key: &[u8], value: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(key.len() as u32);
    hasher.update(key);
    hasher.update(value);
    hasher.finalize()
}

fn further_key(key: &[u8], number: u16) -> Vec<u8> {
    [FURTHER, key, &number.to_be_bytes()].concat()
}

fn damaged(path: &Path, key: &[u8]) -> Error {
    let detail = format!("part of the record \"{}\" is missing or wrong", key.escape_ascii());
    Error::Damaged { path: path.into(), detail }
}

/// The head, and the first piece.
fn parse_head<'a>(path: &Path, key: &[u8], bytes: &'a [u8]) -> Result<(Head, &'a [u8]), Error> {
    let (further, rest) = bytes.split_first_chunk().ok_or_else(|| damaged(path, key))?;
    let (checksum, first) = rest.split_first_chunk().ok_or_else(|| damaged(path, key))?;
    let (further, checksum) = (u16::from_be_bytes(*further), u32::from_be_bytes(*checksum));
    Ok((Head { further, checksum }, first))
}

fn within(what: &'static str, bytes: usize, limit: usize) -> Result<(), Error> {
    if bytes > limit { Err(Error::TooLarge { what, bytes, limit }) } else { Ok(()) }
}

/// The writes that turn what `tree` holds into what `batch` asks for, and the seal after them.
pub(crate) fn split(
    tree: &sled::Tree,
    path: &Path,
    mut seal: Seal,
    batch: Batch,
) -> Result<(sled::Batch, Seal), Error> {
    let mut writes = sled::Batch::default();
    for (key, value) in batch.writes {
        within("key", key.len(), KEY_BYTES)?;
        let head_key = [HEAD, &key].concat();
        let had = match tree.get(&head_key).map_err(Error::sled("read", path))? {
            Some(bytes) => {
                let (head, _) = parse_head(path, &key, &bytes)?;
                seal.sum = seal.sum.wrapping_sub(head.checksum.into());
                head.further
            }
            None => 0,
        };
        let mut count = 0;
        if let Some(value) = value {
            within("record", value.len(), VALUE_BYTES)?;
            let mut pieces = value.chunks(PIECE_BYTES);
            let first = pieces.next().unwrap_or_default();
            for piece in pieces {
                writes.insert(further_key(&key, count), piece);
                count += 1;
            }
            let checksum = checksum(&key, &value);
            seal.sum = seal.sum.wrapping_add(checksum.into());
            writes.insert(
                head_key,
                [&count.to_be_bytes()[..], &checksum.to_be_bytes(), first].concat(),
            );
        } else {
            writes.remove(head_key);
        }
        for stale in count..had {
            writes.remove(further_key(&key, stale));
        }
    }
    seal.commits += 1;
    writes.insert(SEAL, [seal.commits.to_be_bytes(), seal.sum.to_be_bytes()].as_flattened());
    Ok((writes, seal))
}

/// Every record, whole, in the order of the keys. They must add up to `seal`.
pub(crate) fn join(tree: &sled::Tree, path: &Path, seal: Seal) -> Result<Vec<Entry>, Error> {
    let (entries, sum) = join_some(tree, path, |_| true)?;
    if sum != seal.sum {
        let detail = "records are missing or out of date: their checksums do not add up".into();
        return Err(Error::Damaged { path: path.into(), detail });
    }
    Ok(entries)
}

/// The wanted records, and the sum of their checksums.
pub(crate) fn join_some(
    tree: &sled::Tree,
    path: &Path,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Result<(Vec<Entry>, u64), Error> {
    let (mut entries, mut sum) = (Vec::new(), 0_u64);
    for found in tree.scan_prefix(HEAD) {
        let (head_key, head) = found.map_err(Error::sled("read", path))?;
        let key = &head_key[HEAD.len()..];
        if !is_wanted(key) {
            continue;
        }
        let (head, first) = parse_head(path, key, &head)?;
        let mut value = first.to_vec();
        for number in 0..head.further {
            let piece = tree.get(further_key(key, number)).map_err(Error::sled("read", path))?;
            value.extend_from_slice(&piece.ok_or_else(|| damaged(path, key))?);
        }
        if checksum(key, &value) != head.checksum {
            return Err(damaged(path, key));
        }
        sum = sum.wrapping_add(head.checksum.into());
        entries.push((key.to_vec(), value));
    }
    Ok((entries, sum))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_shrinks_or_goes_leaves_no_piece_behind() {
        let dir = tempfile::tempdir().unwrap();
        let db = sled::open(dir.path()).unwrap();
        for (bytes, pieces) in [(Some(5 * PIECE_BYTES), 5), (Some(PIECE_BYTES + 1), 2), (None, 0)] {
            let mut batch = Batch::new();
            match bytes {
                Some(bytes) => batch.put("key", vec![7; bytes]),
                None => batch.delete("key"),
            }
            db.apply_batch(split(&db, dir.path(), Seal::default(), batch).unwrap().0).unwrap();
            assert_eq!(db.len(), pieces + 1, "the pieces and the seal");
        }
    }
}
