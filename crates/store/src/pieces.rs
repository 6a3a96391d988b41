//! How a record is laid out in sled: in pieces so small that no page becomes a blob.
//!
//! sled moves a page above a quarter of a segment, 128 KiB, to a file of its own. It never syncs
//! that file, and may delete the one it replaces before we could, so syncing blobs afterwards would
//! leave a gap. A leaf splits above 16 entries and gains at most 3 by a merge; an index splits
//! above 256 keys and gains at most 63. With the bounds below, neither reaches 110 KiB.
//!
//! | Key | Value |
//! |---|---|
//! | `r`, the record's key | the number of further pieces (2 bytes), the first piece |
//! | `x`, the record's key, the piece's number (2 bytes) | a further piece |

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

fn further_key(key: &[u8], number: u16) -> Vec<u8> {
    [FURTHER, key, &number.to_be_bytes()].concat()
}

fn damaged(path: &Path, key: &[u8]) -> Error {
    let detail = format!("part of the record \"{}\" is missing", key.escape_ascii());
    Error::Damaged { path: path.into(), detail }
}

/// The number of further pieces, and the first piece.
fn parse_head<'a>(path: &Path, key: &[u8], head: &'a [u8]) -> Result<(u16, &'a [u8]), Error> {
    let (count, first) = head.split_first_chunk().ok_or_else(|| damaged(path, key))?;
    Ok((u16::from_be_bytes(*count), first))
}

fn within(what: &'static str, bytes: usize, limit: usize) -> Result<(), Error> {
    if bytes > limit { Err(Error::TooLarge { what, bytes, limit }) } else { Ok(()) }
}

/// The writes that turn what `tree` holds into what `batch` asks for.
pub(crate) fn split(tree: &sled::Tree, path: &Path, batch: Batch) -> Result<sled::Batch, Error> {
    let mut writes = sled::Batch::default();
    for (key, value) in batch.writes {
        within("key", key.len(), KEY_BYTES)?;
        let head_key = [HEAD, &key].concat();
        let had = match tree.get(&head_key).map_err(Error::sled("read", path))? {
            Some(head) => parse_head(path, &key, &head)?.0,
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
            writes.insert(head_key, [&count.to_be_bytes(), first].concat());
        } else {
            writes.remove(head_key);
        }
        for stale in count..had {
            writes.remove(further_key(&key, stale));
        }
    }
    Ok(writes)
}

/// Every record, whole, in the order of the keys.
pub(crate) fn join(tree: &sled::Tree, path: &Path) -> Result<Vec<Entry>, Error> {
    let mut entries = Vec::new();
    for found in tree.scan_prefix(HEAD) {
        let (head_key, head) = found.map_err(Error::sled("read", path))?;
        let key = &head_key[HEAD.len()..];
        let (count, first) = parse_head(path, key, &head)?;
        let mut value = first.to_vec();
        for number in 0..count {
            let piece = tree.get(further_key(key, number)).map_err(Error::sled("read", path))?;
            value.extend_from_slice(&piece.ok_or_else(|| damaged(path, key))?);
        }
        entries.push((key.to_vec(), value));
    }
    Ok(entries)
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
            db.apply_batch(split(&db, dir.path(), batch).unwrap()).unwrap();
            assert_eq!(db.len(), pieces);
        }
    }
}
