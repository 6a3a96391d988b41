//! Content: a local file or directory that tasks name by its hash, and that is uploaded once.

mod ignore;
mod listing;
mod packer;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use allot_model::units::{format_size, format_size_rounded};
use allot_model::{ContentId, File, Invalid, Source, limits};
use ring::digest::{Context, SHA256};

use self::listing::Listing;
pub(crate) use self::packer::Packer;
use crate::{Error, Framework};

/// The note in which [`Framework::keep_content`] names the content.
const NOTE: &str = "allot.content";

/// A file or a directory on this machine, of up to 1 GiB. The masters store it, and each agent
/// fetches it once, however many tasks use it.
///
/// A directory travels as a tar archive without times or owners, so the same tree always has the
/// same [id](Self::id). Links stay links. Sockets, pipes, devices, `.git`, `__pycache__` and what
/// the directory's `.allotignore` names are left out.
///
/// ```no_run
/// # async fn example(operator: allot_sdk::Operator, framework: allot_sdk::Framework)
/// # -> Result<(), allot_sdk::Error> {
/// use allot_sdk::{Content, Task};
///
/// let inputs = Content::read("inputs")?;
/// operator.upload(&inputs).await?;
/// framework.keep_content([inputs.id()])?;
/// framework.submit(Task::command(["ls", "in"]).file(inputs.file("in")));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Content {
    id: ContentId,
    listing: Arc<Listing>,
}

impl Content {
    /// Lists and hashes the file or directory. It blocks, and holds no file in memory.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Invalid> {
        let path = path.as_ref();
        let cannot_send =
            |why: io::Error| Invalid::new(format!("cannot send {}: {why}", path.display()));
        let listing = Arc::new(Listing::of(path).map_err(cannot_send)?);
        let size = packer::size_of(&listing);
        if size > limits::CONTENT_BYTES {
            return Err(cannot_send(too_large(&listing, size)));
        }
        let mut packer = Packer::new(listing.clone());
        let mut sum = Context::new(&SHA256);
        let mut buffer = vec![0; 256 * 1024];
        while let count @ 1.. = packer.read(&mut buffer).map_err(cannot_send)? {
            sum.update(&buffer[..count]);
        }
        let mut sha256 = [0; 32];
        sha256.copy_from_slice(sum.finish().as_ref());
        Ok(Self { id: ContentId { sha256, size }, listing })
    }

    /// Its hash and its size.
    pub fn id(&self) -> ContentId {
        self.id
    }

    /// Where it was read from.
    pub fn path(&self) -> &Path {
        &self.listing.root
    }

    /// For [`Task::file`](crate::Task::file): puts it at this path in the sandbox. A directory's
    /// path may be `.`.
    pub fn file(&self, path: impl Into<String>) -> File {
        let mut file = File::new(path, Source::Stored(self.id));
        file.unpack = self.listing.is_directory;
        file.executable = !file.unpack && self.listing.entries.iter().any(|it| it.is_executable);
        file
    }

    /// The space that it takes in a sandbox, on a disk with blocks of 4 KiB.
    pub fn disk_bytes(&self) -> u64 {
        self.listing.entries.iter().map(listing::Entry::disk_bytes).sum()
    }

    /// Reads the files again. It gives the bytes that were hashed, unless a file has been rewritten.
    pub(crate) fn packer(&self) -> Packer {
        Packer::new(self.listing.clone())
    }

    /// The error for an upload whose bytes have turned out to have another hash.
    pub(crate) fn changed(&self) -> Invalid {
        let path = self.listing.first_changed().unwrap_or_else(|| self.path().into());
        Invalid::new(format!(
            "{} changed while it was being sent; try again, or leave it out with {}",
            path.display(),
            ignore::FILE
        ))
    }
}

fn too_large(listing: &Listing, size: u64) -> io::Error {
    let mut why = format!(
        "it has {} too much, and the limit is {}; put large data on shared storage or a web server",
        format_size_rounded(size.saturating_sub(limits::CONTENT_BYTES)),
        format_size(limits::CONTENT_BYTES)
    );
    if let Some((name, bytes)) = listing.largest_part() {
        let bytes = format_size_rounded(bytes);
        why += &format!(", and leave it out with {} ({name:?} has {bytes})", ignore::FILE);
    }
    io::Error::other(why)
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Content").field("id", &self.id).field("path", &self.path()).finish()
    }
}

impl Framework {
    /// Has the masters keep this uploaded content for as long as the framework exists, or until the
    /// next call replaces the list. Without it, content that only queued tasks need may be removed.
    pub fn keep_content(&self, content: impl IntoIterator<Item = ContentId>) -> Result<(), Error> {
        let lines = String::from_iter(content.into_iter().map(|id| format!("{id}\n")));
        self.set_note(NOTE.parse()?, lines.into_bytes())
    }
}
