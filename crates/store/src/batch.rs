//! A set of writes that is stored all or not at all.

use std::collections::BTreeMap;

use crate::Error;

/// The longest key.
pub const KEY_BYTES: usize = 320;
/// The longest value.
pub const VALUE_BYTES: usize = 64 * 1024 * 1024;

/// Writes that are stored all or not at all. Of several to one key, the last counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub(crate) writes: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    /// Of all the writes made, superseded ones too: it measures work, not what will be stored.
    pub(crate) bytes: usize,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a key's value.
    pub fn put(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        let (key, value) = (key.into(), value.into());
        self.bytes += key.len() + value.len();
        self.writes.insert(key, Some(value));
    }

    /// Removes a key, if it is there.
    pub fn delete(&mut self, key: impl Into<Vec<u8>>) {
        let key = key.into();
        self.bytes += key.len();
        self.writes.insert(key, None);
    }

    /// The number of keys written or removed.
    pub fn len(&self) -> usize {
        self.writes.len()
    }

    /// Whether there is nothing to store.
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    /// The bytes of all writes that were made, superseded ones too.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Each key in order, with its new value or `None` for its removal.
    pub fn writes(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.writes.iter().map(|(key, value)| (&**key, value.as_deref()))
    }

    pub(crate) fn check_sizes(&self) -> Result<(), Error> {
        let within = |what, bytes, limit| match bytes > limit {
            true => Err(Error::TooLarge { what, bytes, limit }),
            false => Ok(()),
        };
        self.writes().try_for_each(|(key, value)| {
            within("key", key.len(), KEY_BYTES)?;
            within("record", value.map_or(0, <[u8]>::len), VALUE_BYTES)
        })
    }
}

/// Gives what [`Batch::writes`] shows.
impl IntoIterator for Batch {
    type Item = (Vec<u8>, Option<Vec<u8>>);
    type IntoIter = std::collections::btree_map::IntoIter<Vec<u8>, Option<Vec<u8>>>;

    fn into_iter(self) -> Self::IntoIter {
        self.writes.into_iter()
    }
}
