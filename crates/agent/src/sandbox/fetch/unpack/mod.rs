//! Unpacks archives into a [`Tree`], as GNU tar and unzip do for an ordinary user with umask 022.
//!
//! The format is detected from the first bytes. Anything that cannot be unpacked exactly is an
//! error.

pub(crate) mod compression;
mod pax;
mod sparse;
pub(crate) mod tar;
#[cfg(test)]
mod tests;
mod zip;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use self::tar::{Ending, Kind};
use super::tree::{Metadata, Tree};

const UMASK: u32 = 0o022;

/// A limit on what an archive may write.
pub(crate) trait Quota {
    /// Fails once the limit is passed.
    fn spend(&mut self, bytes: u64) -> io::Result<()>;

    fn write(&mut self, file: &mut File, bytes: &[u8]) -> io::Result<()> {
        file.write_all(bytes)
    }

    /// Copies `content` into the file, and returns how many bytes it wrote.
    fn fill(&mut self, file: &mut File, content: &mut dyn Read) -> io::Result<u64> {
        let mut buffer = [0; 64 * 1024];
        let mut written = 0;
        loop {
            let count = match content.read(&mut buffer) {
                Ok(0) => return Ok(written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count?,
            };
            self.spend(count as u64)?;
            self.write(file, &buffer[..count])?;
            written += count as u64;
        }
    }
}

pub(super) fn unpack(mut archive: File, into: &Path, tree: &mut Tree) -> io::Result<()> {
    tree.make_path(into)?;
    let mut start = Vec::new();
    archive.rewind()?;
    (&mut archive).take(tar::BLOCK as u64).read_to_end(&mut start)?;
    archive.rewind()?;
    // Check for tar first: it starts with a file name, which may look like any magic number.
    if tar::is_header(&start) {
        return unpack_tar(&mut BufReader::new(archive), into, tree, Ending::Marker);
    }
    let Some(mut content) = compression::open(&archive, &start)? else {
        return zip::unpack(&archive, &start, into, tree);
    };
    unpack_tar(&mut content, into, tree, Ending::AfterMember)?;
    // Read to the end, because the compression's checksum comes after tar's padding.
    io::copy(&mut content, &mut io::sink()).map(drop)
}

fn unpack_tar(
    archive: &mut dyn Read,
    into: &Path,
    tree: &mut Tree,
    ending: Ending,
) -> io::Result<()> {
    tar::walk(archive, ending, |member, kind| {
        let path = beneath(into, &member.name);
        let metadata = Metadata { mode: member.mode & !UMASK, modified: member.modified };
        match kind {
            Kind::File(content) => {
                tree.file(&path, metadata, |tree, file| content.write(tree, file))
            }
            Kind::Directory => tree.directory(&path, metadata),
            Kind::HardLink(target) => tree.hard_link(&path, &beneath(into, target)),
            Kind::Symlink(target) => {
                tree.symlink(&path, OsStr::from_bytes(target).as_ref(), metadata)
            }
            Kind::Fifo => tree.fifo(&path, metadata),
            Kind::Device => Err(io::Error::other("it is a device, which only root may make")),
        }
    })
}

/// The path for a member. A leading `/` is dropped, and the tree refuses `..`.
fn beneath(into: &Path, name: &[u8]) -> PathBuf {
    let slashes = name.iter().take_while(|&&byte| byte == b'/').count();
    into.join(OsStr::from_bytes(&name[slashes..]))
}

/// Names the member that an error is about.
fn in_member(name: &[u8], error: io::Error) -> io::Error {
    let name = String::from_utf8_lossy(name);
    // Show only the end of a long name, so that the cause still fits in a status message.
    let skipped = name.chars().count().saturating_sub(80);
    let shown: String = name.chars().skip(skipped).collect();
    io::Error::other(format!("{}{shown:?}: {error}", if skipped > 0 { "..." } else { "" }))
}

fn damaged(what: &str) -> io::Error {
    io::Error::other(format!("the archive is damaged: {what}"))
}

fn truncated() -> io::Error {
    io::Error::other("the archive is truncated")
}
