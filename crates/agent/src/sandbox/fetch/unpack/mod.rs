//! Unpacks archives into a [`Tree`], as GNU tar and unzip do for an ordinary user with umask 022.
//!
//! The format is detected from the first bytes. Anything that cannot be unpacked exactly is an
//! error.

mod compression;
mod pax;
mod sparse;
mod tar;
#[cfg(test)]
mod tests;
mod zip;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::tree::Tree;

pub(super) fn unpack(mut archive: File, into: &Path, tree: &mut Tree) -> io::Result<()> {
    tree.make_path(into)?;
    let mut start = Vec::new();
    archive.rewind()?;
    (&mut archive).take(tar::BLOCK as u64).read_to_end(&mut start)?;
    archive.rewind()?;
    // Check for tar first: it starts with a file name, which may look like any magic number.
    if tar::is_header(&start) {
        return tar::unpack(&mut BufReader::new(archive), into, tree, false);
    }
    let Some(mut content) = compression::open(&archive, &start)? else {
        return zip::unpack(&archive, &start, into, tree);
    };
    tar::unpack(&mut content, into, tree, true)?;
    // Read to the end, because the compression's checksum comes after tar's padding.
    io::copy(&mut content, &mut io::sink()).map(drop)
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
