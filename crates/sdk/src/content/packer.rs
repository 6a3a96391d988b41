//! Turns a listing into the bytes of its content: a file as it is, and a directory as a GNU tar
//! archive.
//!
//! Any change to these bytes changes the hash of every directory, and so makes batch jobs run again.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Take};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use tar::{EntryType, Header};

use super::listing::{Entry, Kind, Listing, at};

const BLOCK: usize = 512;
/// The room in a header for a name, and again for a link's target.
const NAME_BYTES: usize = 100;

pub(crate) struct Packer {
    listing: Arc<Listing>,
    /// How many entries it has begun. The archive's end counts as one more.
    begun: usize,
    /// Headers and padding, which come before the rest of `file`.
    pending: VecDeque<u8>,
    file: Option<Take<File>>,
    position: u64,
}

/// How many bytes a [`Packer`] gives.
pub(super) fn size_of(listing: &Listing) -> u64 {
    if !listing.is_directory {
        return listing.entries[0].size;
    }
    let sizes = listing
        .entries
        .iter()
        .flat_map(|entry| [headers(entry).len() as u64, entry.size, padding(entry.size) as u64]);
    sizes.fold(2 * BLOCK as u64, u64::saturating_add)
}

fn padding(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK as u64) as usize
}

fn header(kind: EntryType, name: &[u8], target: &[u8], mode: u32, size: u64) -> [u8; BLOCK] {
    let mut header = Header::new_gnu();
    // The crate's setters would tidy these paths, and a link's target must stay as it is.
    let fields = header.as_old_mut();
    fields.name.iter_mut().zip(name).for_each(|(field, byte)| *field = *byte);
    fields.linkname.iter_mut().zip(target).for_each(|(field, byte)| *field = *byte);
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_size(size);
    header.set_cksum();
    *header.as_bytes()
}

/// All that precedes the entry's data.
fn headers(entry: &Entry) -> Vec<u8> {
    let name = entry.path.as_os_str().as_bytes();
    let (kind, target, mode) = match &entry.kind {
        Kind::File if entry.is_executable => (EntryType::Regular, &[][..], 0o755),
        Kind::File => (EntryType::Regular, &[][..], 0o644),
        Kind::Directory => (EntryType::Directory, &[][..], 0o755),
        Kind::Link(target) => (EntryType::Symlink, target.as_os_str().as_bytes(), 0o777),
    };
    let mut bytes = Vec::new();
    for (kind, text) in [(EntryType::GNULongName, name), (EntryType::GNULongLink, target)] {
        if text.len() > NAME_BYTES {
            let size = text.len() as u64 + 1;
            bytes.extend(header(kind, b"././@LongLink", &[], 0o644, size));
            bytes.extend(text);
            bytes.resize(bytes.len() + 1 + padding(size), 0);
        }
    }
    bytes.extend(header(kind, name, target, mode, entry.size));
    bytes
}

impl Packer {
    pub(super) fn new(listing: Arc<Listing>) -> Self {
        Self { listing, begun: 0, pending: VecDeque::new(), file: None, position: 0 }
    }

    /// Up to `max` bytes from `offset` on. An offset that lies behind starts the reading again.
    pub fn read_at(&mut self, offset: u64, max: usize) -> io::Result<Vec<u8>> {
        if offset < self.position {
            *self = Self::new(self.listing.clone());
        }
        let skipped = offset - self.position;
        io::copy(&mut self.by_ref().take(skipped), &mut io::sink())?;
        let mut bytes = Vec::with_capacity(max);
        self.by_ref().take(max as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Returns false if nothing is left to begin.
    fn begin_next(&mut self) -> io::Result<bool> {
        let Listing { entries, is_directory, .. } = &*self.listing;
        match entries.get(self.begun) {
            Some(entry) => {
                if *is_directory {
                    self.pending.extend(headers(entry));
                }
                if entry.size > 0 {
                    // Without the flag, opening a pipe that has replaced the file would block.
                    let mut options = File::options();
                    options.read(true).custom_flags(libc::O_NONBLOCK);
                    let file = options.open(self.listing.path_of(entry));
                    self.file = Some(file.map_err(at(&entry.path))?.take(entry.size));
                }
            }
            None if *is_directory && self.begun == entries.len() => {
                self.pending.extend([0; 2 * BLOCK]);
            }
            None => return Ok(false),
        }
        self.begun += 1;
        Ok(true)
    }

    fn read_next(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pending.is_empty() {
            let Some(file) = &mut self.file else {
                if self.begin_next()? {
                    continue;
                }
                return Ok(0);
            };
            let entry = &self.listing.entries[self.begun - 1];
            if file.limit() == 0 {
                self.file = None;
                if self.listing.is_directory {
                    self.pending.resize(padding(entry.size), 0);
                }
                continue;
            }
            let count = match file.read(buffer) {
                Ok(0) => Err(io::Error::other("it changed while it was being read; try again")),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                count => count,
            };
            return count.map_err(at(&entry.path));
        }
        self.pending.read(buffer)
    }
}

impl Read for Packer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = if buffer.is_empty() { 0 } else { self.read_next(buffer)? };
        self.position += count as u64;
        Ok(count)
    }
}
