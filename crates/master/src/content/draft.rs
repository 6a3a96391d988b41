//! An item of content that is being written. It appears verified and synced, or not at all.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

use allot_model::units::MIB;
use ring::digest::{Context, SHA256};
use tempfile::NamedTempFile;

use super::{ContentStore, Key};

/// A sync of the records may have to wait for whatever else is unwritten on their disk.
const SYNC_EVERY: u64 = 8 * MIB;

/// Every method blocks, and so does dropping it.
pub(crate) struct Draft {
    store: Arc<ContentStore>,
    key: Key,
    file: NamedTempFile,
    sum: Context,
    written: u64,
}

impl Draft {
    pub(super) fn new(store: Arc<ContentStore>, key: Key, file: NamedTempFile) -> Self {
        Self { store, key, file, sum: Context::new(&SHA256), written: 0 }
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// Fails with `InvalidData` unless the bytes are those that the key names.
    pub fn finish(self) -> io::Result<()> {
        let Self { store, key, file, sum, written } = self;
        if written != key.id.size || sum.finish().as_ref() != key.id.sha256 {
            let why = format!("the bytes that were sent do not have the SHA-256 {}", key.id);
            return Err(io::Error::new(ErrorKind::InvalidData, why));
        }
        file.as_file().sync_all()?;
        store.publish(&key, file)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let rest = self.key.id.size - self.written;
        if bytes.len() as u64 > rest {
            let why = "more bytes were sent than the content's size";
            return Err(io::Error::new(ErrorKind::InvalidData, why));
        }
        // Other drafts take from the same space, so the check at the start is not enough.
        self.store.disk().check_room(rest)?;
        self.file.as_file().write_all(bytes)?;
        self.sum.update(bytes);
        let before = self.written;
        self.written += bytes.len() as u64;
        if before / SYNC_EVERY != self.written / SYNC_EVERY {
            self.file.as_file().sync_data()?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
