//! How the log lies in sled: in numbered pieces so small that no page becomes a blob.
//!
//! sled moves a page above a quarter of a segment, 128 KiB, to a file of its own. It never syncs
//! that file, and may delete the one it replaces before we could, so syncing blobs afterwards would
//! leave a gap. A leaf splits above 16 entries and gains at most 3 by a merge, so with pieces of
//! 4 KiB none reaches 80 KiB.
//!
//! | Key | Value |
//! |---|---|
//! | `p`, a number (8 bytes) | A piece. A block's first starts with the block's length and CRC-32 (4 bytes each). |
//! | `s` | The [`Seal`]: its four numbers (8 bytes each) |

use std::ops::Range;
use std::path::Path;

use crate::Error;

pub(crate) const SEGMENT_BYTES: usize = 512 * 1024;
const PIECE_BYTES: usize = 4096;
const HEAD_BYTES: usize = 8;
/// The longest block that is a single piece.
pub(crate) const SMALL_BLOCK_BYTES: usize = PIECE_BYTES - HEAD_BYTES;
const SEAL: &[u8] = b"s";

/// What the database says of itself. Every batch that it is given rewrites it.
///
/// sled checks each message that it reads, but skips a damaged stretch in the older part of its
/// file. Pages then lack some of their pieces, which shows as a gap in the numbers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Seal {
    pub(crate) commits: u64,
    pub(crate) pieces: Range<u64>,
    /// For the journal of the commits that follow.
    pub(crate) salt: u32,
}

impl Seal {
    pub(crate) fn read(tree: &sled::Tree, path: &Path) -> Result<Self, Error> {
        let Some(bytes) = tree.get(SEAL).map_err(Error::sled("read", path))? else {
            return Ok(Self::default());
        };
        let (&[commits, first, end, salt], []) = bytes.as_chunks() else {
            let detail = "the extent of its log cannot be read".into();
            return Err(Error::Damaged { path: path.into(), detail });
        };
        let [commits, first, end, salt] = [commits, first, end, salt].map(u64::from_be_bytes);
        Ok(Self { commits, pieces: first..end, salt: salt as u32 })
    }
}

fn key(number: u64) -> [u8; 9] {
    let mut key = [b'p'; 9];
    key[1..].copy_from_slice(&number.to_be_bytes());
    key
}

/// It covers the block's place too.
fn checksum(first_piece: u64, block: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&first_piece.to_be_bytes());
    hasher.update(block);
    hasher.finalize()
}

/// The number of pieces in a block of this length.
pub(crate) fn count(block_bytes: usize) -> u64 {
    (HEAD_BYTES + block_bytes).div_ceil(PIECE_BYTES) as u64
}

/// One batch for sled.
pub(crate) struct Edit {
    writes: sled::Batch,
    seal: Seal,
}

impl Edit {
    pub(crate) fn after(seal: Seal) -> Self {
        Self { writes: sled::Batch::default(), seal }
    }

    pub(crate) fn append(&mut self, block: &[u8]) {
        let (first, rest) = block.split_at(block.len().min(SMALL_BLOCK_BYTES));
        let head =
            [block.len() as u32, checksum(self.seal.pieces.end, block)].map(u32::to_be_bytes);
        let first = [head.as_flattened(), first].concat();
        for piece in std::iter::once(&*first).chain(rest.chunks(PIECE_BYTES)) {
            self.writes.insert(&key(self.seal.pieces.end), piece);
            self.seal.pieces.end += 1;
        }
    }

    /// Removes the oldest block, which has this length, and says which pieces it had.
    pub(crate) fn remove_oldest(&mut self, block_bytes: usize) -> Range<u64> {
        let removed = self.seal.pieces.start..self.seal.pieces.start + count(block_bytes);
        removed.clone().for_each(|number| self.writes.remove(&key(number)));
        self.seal.pieces.start = removed.end;
        removed
    }

    pub(crate) fn finish(mut self, commits: u64, salt: u32) -> (sled::Batch, Seal) {
        (self.seal.commits, self.seal.salt) = (commits, salt);
        let numbers = [commits, self.seal.pieces.start, self.seal.pieces.end, salt.into()];
        self.writes.insert(SEAL, numbers.map(u64::to_be_bytes).as_flattened());
        (self.writes, self.seal)
    }
}

/// The blocks that these pieces make up, oldest first.
pub(crate) fn read(
    tree: &sled::Tree,
    path: &Path,
    mut pieces: Range<u64>,
) -> Result<Vec<Vec<u8>>, Error> {
    let damaged = |number: u64, how: &str| Error::Damaged {
        path: path.into(),
        detail: format!("piece {number} of its log is {how}"),
    };
    let piece = |number| {
        let found = tree.get(key(number)).map_err(Error::sled("read", path))?;
        found.ok_or_else(|| damaged(number, "missing"))
    };
    let mut blocks = Vec::new();
    while let Some(number) = pieces.next() {
        let (first, wrong) = (piece(number)?, || damaged(number, "wrong"));
        let (length, first) = first.split_first_chunk().ok_or_else(wrong)?;
        let (sum, first) = first.split_first_chunk().ok_or_else(wrong)?;
        let mut block = first.to_vec();
        for _ in 1..count(u32::from_be_bytes(*length) as usize) {
            block.extend_from_slice(&piece(pieces.next().ok_or_else(wrong)?)?);
        }
        if checksum(number, &block) != u32::from_be_bytes(*sum) {
            return Err(wrong());
        }
        blocks.push(block);
    }
    Ok(blocks)
}
