//! The part of a backup that holds content: all that the backup's tasks, runs and jobs need.
//!
//! Each item is its owner's length in one byte, the owner, the SHA-256, the size and the bytes.

use std::io::{self, BufRead, ErrorKind, Read};
use std::sync::Arc;

use allot_model::ContentId;
use allot_store::Entry;

use crate::content::{ContentStore, Key, needed_by_records};

fn header(key: &Key) -> Vec<u8> {
    let owner = key.owner_name().as_bytes();
    [&[owner.len() as u8][..], owner, &key.id.sha256, &key.id.size.to_be_bytes()].concat()
}

/// The part's length and its bytes. `None` if the records need no content.
pub(super) fn encode(
    store: Arc<ContentStore>,
    entries: &[Entry],
) -> Option<(u64, impl Iterator<Item = io::Result<Vec<u8>>> + use<>)> {
    let keys = needed_by_records(store.list().into_keys(), entries);
    let length: u64 = keys.iter().map(|key| header(key).len() as u64 + key.id.size).sum();
    let item = move |key: Key| std::iter::once(Ok(header(&key))).chain(store.parts(key, 0));
    (length > 0).then(|| (length, keys.into_iter().flat_map(item)))
}

fn take<const N: usize>(part: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    part.read_exact(&mut bytes).map(|()| bytes)
}

pub(super) fn restore(mut part: impl BufRead, store: &Arc<ContentStore>) -> io::Result<()> {
    while !part.fill_buf()?.is_empty() {
        let [length] = take(&mut part)?;
        let mut owner = String::new();
        part.by_ref().take(length.into()).read_to_string(&mut owner)?;
        let id = ContentId { sha256: take(&mut part)?, size: u64::from_be_bytes(take(&mut part)?) };
        let key = Key::named(&owner, id).ok_or(ErrorKind::InvalidData)?;
        let mut draft = store.begin(key)?;
        io::copy(&mut part.by_ref().take(id.size), &mut draft)?;
        draft.finish()?;
    }
    Ok(())
}
