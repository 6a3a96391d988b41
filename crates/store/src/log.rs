//! The records as a log of blocks, and the cleaning that keeps it short.
//!
//! A write costs sled about the same whether it has a hundred bytes or four thousand, so a batch
//! is packed into blocks. Of several writes to one key, the last counts. While more than half
//! of the log no longer counts, each batch also removes the oldest blocks, and appends again what
//! still counts in them.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::{HashMap, HashSet, HashSetExt};

use crate::pieces::{Edit, SMALL_BLOCK_BYTES};
use crate::{Batch, Error, Write, block};

/// So much may be wasted before any cleaning starts.
const SLACK_BYTES: usize = 256 * 1024;
/// A batch cleans at most this many times its own size, and one small block more.
const CLEANING_PACE: usize = 4;

/// Where the write that counts for a key is.
#[derive(Clone, Copy)]
struct Place {
    block: u64,
    bytes: u32,
}

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    /// Of the writes that count.
    live_bytes: usize,
}

/// What the log holds, without the values. Blocks are numbered from the start of the process.
#[derive(Default)]
pub(crate) struct Log {
    places: HashMap<Box<[u8]>, Place>,
    oldest: u64,
    blocks: VecDeque<Size>,
    total: Size,
}

/// A write that counts, and the index of its block.
pub(crate) struct Live<'a> {
    block: usize,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

pub(crate) fn live_records(blocks: &[Vec<u8>]) -> Vec<Live<'_>> {
    let writes = blocks.iter().map(|block| block::writes(block).count()).sum();
    let (mut settled, mut live) = (HashSet::with_capacity(writes), Vec::new());
    // From the newest, so that each key is settled by the first write that is met.
    for (block, bytes) in blocks.iter().enumerate().rev() {
        let last = block::writes(bytes).filter(|write| settled.insert(write.0));
        live.extend(last.filter_map(|(key, value)| Some(Live { block, key, value: value? })));
    }
    live
}

impl Log {
    pub(crate) fn of(blocks: &[Vec<u8>], live: &[Live]) -> Self {
        let mut log = Self::default();
        log.blocks.extend(blocks.iter().map(|it| Size { bytes: it.len(), live_bytes: 0 }));
        log.total.bytes = blocks.iter().map(Vec::len).sum();
        log.places.reserve(live.len());
        for &Live { block, key, value } in live {
            let (block, bytes) = (block as u64, block::bytes_of((key, Some(value))));
            log.sizes(block).into_iter().for_each(|size| size.live_bytes += bytes);
            log.places.insert(key.into(), Place { block, bytes: bytes as u32 });
        }
        log
    }

    /// Adds `batch` to `edit`. With `read`, which gives the blocks in some pieces, it cleans too.
    pub(crate) fn add(
        &mut self,
        batch: &Batch,
        edit: &mut Edit,
        read: Option<impl Fn(Range<u64>) -> Result<Vec<Vec<u8>>, Error>>,
    ) -> Result<(), Error> {
        let (stored, mut open, mut written) = (self.next_block(), Vec::new(), 0);
        for write in batch.last_writes() {
            written += block::bytes_of(write);
            self.append(write, &mut open, edit);
        }
        let mut allowance = CLEANING_PACE * written + SMALL_BLOCK_BYTES;
        while let Some(read) = &read
            && allowance > 0
            && self.oldest < stored
            && self.total.bytes > 2 * self.total.live_bytes + SLACK_BYTES
        {
            let Size { bytes, live_bytes } = self.blocks[0];
            let pieces = edit.remove_oldest(bytes);
            let blocks = if live_bytes > 0 { read(pieces)? } else { Vec::new() };
            for write in blocks.iter().flat_map(|block| block::writes(block)) {
                if self.places.get(write.0).is_some_and(|place| place.block == self.oldest) {
                    self.append(write, &mut open, edit);
                }
            }
            self.blocks.pop_front();
            self.oldest += 1;
            self.total.bytes -= bytes;
            allowance = allowance.saturating_sub(bytes);
        }
        if !open.is_empty() {
            edit.append(&open);
        }
        Ok(())
    }

    fn next_block(&self) -> u64 {
        self.oldest + self.blocks.len() as u64
    }

    /// `open` is the newest block, until it is full. No key is written twice in one batch.
    fn append(&mut self, write @ (key, value): Write, open: &mut Vec<u8>, edit: &mut Edit) {
        let bytes = block::bytes_of(write);
        if !open.is_empty() && open.len() + bytes > SMALL_BLOCK_BYTES {
            edit.append(open);
            open.clear();
        }
        if open.is_empty() {
            self.blocks.push_back(Size::default());
        }
        block::push(open, write);

        let place = Place { block: self.next_block() - 1, bytes: bytes as u32 };
        let superseded = match (value, self.places.get_mut(key)) {
            (Some(_), Some(old)) => Some(std::mem::replace(old, place)),
            (Some(_), None) => self.places.insert(key.into(), place),
            (None, _) => self.places.remove(key),
        };
        for size in self.sizes(place.block) {
            size.bytes += bytes;
            size.live_bytes += value.map_or(0, |_| bytes);
        }
        if let Some(old) = superseded {
            self.sizes(old.block).into_iter().for_each(|it| it.live_bytes -= old.bytes as usize);
        }
    }

    /// Of one block, and of all.
    fn sizes(&mut self, block: u64) -> [&mut Size; 2] {
        [&mut self.blocks[(block - self.oldest) as usize], &mut self.total]
    }
}
