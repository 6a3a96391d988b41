//! Content: the bytes of a file or of a directory's archive, which masters store and agents cache.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use crate::Invalid;

/// Names content by what it holds. It is displayed as its SHA-256, in lower-case hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContentId {
    /// The SHA-256 of the bytes.
    pub sha256: [u8; 32],
    /// How many bytes there are.
    pub size: u64,
}

impl ContentId {
    /// The length of a SHA-256 in hexadecimal.
    pub const DIGITS: usize = 64;

    /// `sha256` has 64 hexadecimal digits, in lower case.
    pub fn parse(sha256: &str, size: u64) -> Result<Self, Invalid> {
        let why = "a SHA-256 has 64 hexadecimal digits, in lower case";
        let bytes = read_digits(sha256.as_bytes());
        Ok(Self { sha256: bytes.ok_or_else(|| Invalid::value("checksum", sha256, why))?, size })
    }

    /// Each SHA-256 that is spelt out in `bytes`, between bytes that are not such digits. An
    /// encoded task spells out those of its content.
    #[doc(hidden)]
    pub fn mentioned_in(bytes: &[u8]) -> impl Iterator<Item = [u8; 32]> {
        bytes.split(|&byte| digit(byte).is_none()).filter_map(read_digits)
    }
}

fn digit(byte: u8) -> Option<u8> {
    match byte {
        b'0'..=b'9' => Some(byte - b'0'),
        b'a'..=b'f' => Some(byte - b'a' + 10),
        _ => None,
    }
}

fn read_digits(digits: &[u8]) -> Option<[u8; 32]> {
    if digits.len() != ContentId::DIGITS {
        return None;
    }
    let mut bytes = [0; 32];
    for (byte, pair) in bytes.iter_mut().zip(digits.chunks(2)) {
        *byte = digit(pair[0])? << 4 | digit(pair[1])?;
    }
    Some(bytes)
}

impl fmt::Display for ContentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sha256.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for ContentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ContentId({self}, {} bytes)", self.size)
    }
}

/// Sorts items, each given as `(item, owner, last use, bytes)`, into the order in which to evict
/// them. The next is always the least recently used item of the owner that has most left, so one
/// owner cannot flush out another's.
#[doc(hidden)]
pub fn eviction_order<I, O: Ord, T: Ord>(mut items: Vec<(I, O, T, u64)>) -> Vec<I> {
    items.sort_by(|a, b| b.2.cmp(&a.2));
    let mut totals = BTreeMap::new();
    let with_total = |(item, owner, _, bytes): (I, O, T, u64)| {
        let total = totals.entry(owner).or_insert(0_u64);
        *total = total.saturating_add(bytes.max(1));
        (item, *total)
    };
    let mut ranked = Vec::from_iter(items.into_iter().map(with_total));
    ranked.sort_by_key(|(_, total)| Reverse(*total));
    ranked.into_iter().map(|(item, _)| item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_found_only_where_it_is_spelt_out_whole() {
        let text = "0f".repeat(32);
        let id = ContentId::parse(&text, 1).unwrap();
        assert_eq!(id.to_string(), text);
        let note = format!("\n@{text}\x10 {text}0 {}", &text[1..]);
        assert_eq!(Vec::from_iter(ContentId::mentioned_in(note.as_bytes())), [id.sha256]);
        for bad in [&text[1..], &text.to_uppercase(), &"é".repeat(32)] {
            assert!(ContentId::parse(bad, 1).is_err(), "{bad}");
        }
    }

    #[test]
    fn eviction_takes_the_oldest_of_whoever_has_most() {
        let items = [("c1", 1), ("a1", 30), ("a2", 30), ("b1", 50), ("b2", 40)];
        let items = (0..).zip(items).map(|(time, (name, bytes))| (name, &name[..1], time, bytes));
        assert_eq!(eviction_order(items.collect()), ["b1", "a1", "b2", "a2", "c1"]);
    }
}
