//! Reads tar, tar.gz and zip archives, told apart by their first bytes, into a [`Tree`].

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tar::EntryType;

use super::tree::{self, Tree};

pub(super) fn unpack(archive: File, into: &Path, tree: &mut Tree) -> io::Result<()> {
    tree.directory(into)?;
    let mut archive = BufReader::new(archive);
    match archive.fill_buf()? {
        [0x1f, 0x8b, ..] => untar(flate2::bufread::MultiGzDecoder::new(archive), into, tree),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => unzip(archive, into, tree),
        start if start.get(257..262) == Some(b"ustar") => untar(archive, into, tree),
        _ => Err(io::Error::other("it is not a tar, tar.gz or zip archive")),
    }
}

fn beneath(into: &Path, name: &Path) -> io::Result<PathBuf> {
    tree::parts(name).map(|_| into.join(name))
}

fn untar(archive: impl Read, into: &Path, tree: &mut Tree) -> io::Result<()> {
    let mut archive = tar::Archive::new(archive);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::XGlobalHeader => {}
            EntryType::Directory => tree.directory(&beneath(into, &name)?)?,
            EntryType::Symlink => tree.symlink(&beneath(into, &name)?, &target)?,
            EntryType::Link => tree.hard_link(&beneath(into, &name)?, &beneath(into, &target)?)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let (mode, seconds) = (entry.header().mode()?, entry.header().mtime());
                let file = tree.file(&beneath(into, &name)?, mode, &mut entry)?;
                // Build tools go by it.
                let since = seconds.ok().map(Duration::from_secs);
                if let Some(time) = since.and_then(|since| UNIX_EPOCH.checked_add(since)) {
                    file.set_modified(time)?;
                }
            }
            _ => {
                let why = format!("{name:?} is not a file, a directory or a link");
                return Err(io::Error::other(why));
            }
        }
    }
    // The checksum of gzip comes after the padding.
    io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink()).map(drop)
}

fn unzip(archive: BufReader<File>, into: &Path, tree: &mut Tree) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(archive)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let path = beneath(into, entry.name().as_ref())?;
        if entry.is_dir() {
            tree.directory(&path)?;
        } else if entry.is_symlink() {
            let target = io::read_to_string(entry.take(libc::PATH_MAX as u64))?;
            tree.symlink(&path, target.as_ref())?;
        } else {
            let mode = entry.unix_mode().filter(|mode| mode & 0o777 != 0).unwrap_or(0o644);
            tree.file(&path, mode, &mut entry)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::{Seek, Write};

    use super::*;

    /// Each entry is a kind, a name and a link's target. The builder's own checks are bypassed.
    fn tar_of(entries: &[(EntryType, &str, &str)]) -> File {
        let mut builder = tar::Builder::new(tempfile::tempfile().unwrap());
        for (kind, name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o644);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn zip_of(name: &str, content: &[u8]) -> File {
        let mut writer = zip::ZipWriter::new(tempfile::tempfile().unwrap());
        writer.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(content).unwrap();
        writer.finish().unwrap()
    }

    fn unpack_in(sandbox: &Path, mut archive: File) -> io::Result<()> {
        archive.rewind().unwrap();
        unpack(archive, ".".as_ref(), &mut Tree::open(sandbox, 1 << 20).unwrap())
    }

    #[test]
    fn no_archive_writes_outside_the_sandbox() {
        use EntryType::{Fifo, Link, Regular, Symlink};
        let root = tempfile::tempdir().unwrap();
        let (sandbox, outside) = (root.path().join("sandbox"), root.path().join("outside"));
        fs::create_dir(&sandbox).unwrap();
        fs::write(&outside, "kept").unwrap();
        for (archive, cause) in [
            (tar_of(&[(Regular, "../outside", "")]), "'..'"),
            (tar_of(&[(Regular, outside.to_str().unwrap(), "")]), "starts with '/'"),
            (tar_of(&[(Symlink, "up", ".."), (Regular, "up/outside", "")]), "is a link"),
            (tar_of(&[(Link, "same", "../outside")]), "'..'"),
            (tar_of(&[(Symlink, "up", ".."), (Link, "same", "up/outside")]), "is a link"),
            (tar_of(&[(Fifo, "pipe", "")]), "is not a file"),
            (zip_of("../outside", b""), "'..'"),
            (zip_of("zeros", &vec![0; 2 << 20]), "exceed 1MiB"),
        ] {
            let error = unpack_in(&sandbox, archive).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        unpack_in(&sandbox, tar_of(&[(Symlink, "f", "../outside"), (Regular, "f", "")])).unwrap();
        assert!(sandbox.join("f").symlink_metadata().unwrap().is_file());
        assert_eq!(fs::read_to_string(&outside).unwrap(), "kept");

        unpack_in(&sandbox, zip_of("a/b", b"text")).unwrap();
        assert_eq!(fs::read_to_string(sandbox.join("a/b")).unwrap(), "text");
    }
}
