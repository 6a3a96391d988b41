//! A set of writes that is stored all or not at all.

use foldhash::{HashSet, HashSetExt};

use crate::Error;

/// The longest key.
pub const KEY_BYTES: usize = 320;
/// The longest value.
pub const VALUE_BYTES: usize = 64 * 1024 * 1024;

/// A key, with its new value or `None` for its removal.
pub type Write<'a> = (&'a [u8], Option<&'a [u8]>);

/// Writes that are stored all or not at all. Of several to one key, the last counts.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Every key and value, one after another.
    bytes: Vec<u8>,
    /// The length of each key, and of its value.
    lengths: Vec<(usize, Option<usize>)>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a key's value.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.push((key.as_ref(), Some(value.as_ref())));
    }

    /// Removes a key, if it is there.
    pub fn delete(&mut self, key: impl AsRef<[u8]>) {
        self.push((key.as_ref(), None));
    }

    pub(crate) fn push(&mut self, (key, value): Write) {
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value.unwrap_or_default());
        self.lengths.push((key.len(), value.map(<[u8]>::len)));
    }

    pub(crate) fn append(&mut self, later: &Self) {
        self.bytes.extend_from_slice(&later.bytes);
        self.lengths.extend_from_slice(&later.lengths);
    }

    /// The number of writes that were made, superseded ones too.
    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// Whether there is nothing to store.
    pub fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    /// The bytes of all writes that were made, superseded ones too.
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// All writes, in the order in which they were made.
    pub fn writes(&self) -> impl Iterator<Item = Write<'_>> {
        let mut rest = &self.bytes[..];
        let mut take = move |length| rest.split_off(..length).expect("the lengths add up");
        self.lengths.iter().map(move |&(key, value)| (take(key), value.map(&mut take)))
    }

    /// The last write to each key.
    pub fn last_writes(&self) -> Vec<Write<'_>> {
        let (mut seen, all) = (HashSet::with_capacity(self.len()), Vec::from_iter(self.writes()));
        let mut last: Vec<_> = all.into_iter().rev().filter(|it| seen.insert(it.0)).collect();
        last.reverse();
        last
    }

    pub(crate) fn check_sizes(&self) -> Result<(), Error> {
        let within = |what, bytes, limit| match bytes > limit {
            true => Err(Error::TooLarge { what, bytes, limit }),
            false => Ok(()),
        };
        self.lengths.iter().try_for_each(|&(key, value)| {
            within("key", key, KEY_BYTES)?;
            within("record", value.unwrap_or(0), VALUE_BYTES)
        })
    }
}
