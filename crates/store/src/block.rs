//! A block of the log: writes, one after another.
//!
//! Each is the key's length (2 bytes), the value's length (4 bytes, all ones for a removal), the key
//! and the value.

use crate::Write;

const HEAD_BYTES: usize = 6;
const REMOVAL: u32 = u32::MAX;

pub(crate) fn bytes_of((key, value): Write) -> usize {
    HEAD_BYTES + key.len() + value.map_or(0, <[u8]>::len)
}

/// Key and value are within their limits.
pub(crate) fn push(block: &mut Vec<u8>, (key, value): Write) {
    block.extend((key.len() as u16).to_be_bytes());
    block.extend(value.map_or(REMOVAL, |value| value.len() as u32).to_be_bytes());
    block.extend_from_slice(key);
    block.extend_from_slice(value.unwrap_or_default());
}

/// The block has passed its checksum.
pub(crate) fn writes(mut block: &[u8]) -> impl Iterator<Item = Write<'_>> {
    std::iter::from_fn(move || {
        let (key_bytes, rest) = block.split_first_chunk()?;
        let (value_bytes, rest) = rest.split_first_chunk()?;
        block = rest;
        let key = block.split_off(..usize::from(u16::from_be_bytes(*key_bytes)))?;
        match u32::from_be_bytes(*value_bytes) {
            REMOVAL => Some((key, None)),
            bytes => Some((key, Some(block.split_off(..bytes as usize)?))),
        }
    })
}
