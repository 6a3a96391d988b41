//! The list of what a file or a directory holds, taken once.
//!
//! Hashing and uploading both follow it. So neither sees a file that is added in between, or what
//! is appended to one, such as the sender's own log.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use allot_model::limits;

use super::ignore::{self, Ignore};

const BLOCK_BYTES: u64 = 4096;
/// What an agent counts for each name, while it puts files into a sandbox.
const NAME_BYTES: u64 = 1024;

pub(crate) struct Listing {
    pub root: PathBuf,
    pub is_directory: bool,
    /// Sorted, so each directory comes before what it holds. A single file has one, with no path.
    pub entries: Vec<Entry>,
}

pub(crate) struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub is_executable: bool,
    /// Zero for anything but a file.
    pub size: u64,
    modified: Option<SystemTime>,
}

#[derive(PartialEq, Eq)]
pub(crate) enum Kind {
    File,
    Directory,
    Link(PathBuf),
}

/// Names the path that an error is about, unless that is the root.
pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        if path.as_os_str().is_empty() {
            return error;
        }
        io::Error::other(format!("{path:?}: {error}"))
    }
}

impl Entry {
    fn new(path: PathBuf, kind: Kind, found: &Metadata) -> Self {
        let is_file = kind == Kind::File;
        Self {
            path,
            kind,
            is_executable: is_file && found.permissions().mode() & 0o111 != 0,
            size: if is_file { found.len() } else { 0 },
            modified: found.modified().ok().filter(|_| is_file),
        }
    }

    pub fn disk_bytes(&self) -> u64 {
        self.size.max(1).next_multiple_of(BLOCK_BYTES).max(self.size + NAME_BYTES)
    }
}

impl Listing {
    /// It follows a link only if `root` itself is one.
    pub fn of(root: &Path) -> io::Result<Self> {
        let found = fs::metadata(root)?;
        let entries = if found.is_dir() {
            walk(root)?
        } else if found.is_file() {
            vec![Entry::new(PathBuf::new(), Kind::File, &found)]
        } else {
            return Err(io::Error::other("it is neither a plain file nor a directory"));
        };
        Ok(Self { root: root.into(), is_directory: found.is_dir(), entries })
    }

    pub fn path_of(&self, entry: &Entry) -> PathBuf {
        if self.is_directory { self.root.join(&entry.path) } else { self.root.clone() }
    }

    /// A file that has been written since it was listed. One that has not grown comes first.
    pub fn first_changed(&self) -> Option<PathBuf> {
        let files = self.entries.iter().filter(|entry| entry.kind == Kind::File);
        let changed = files.filter_map(|entry| {
            let path = self.path_of(entry);
            let found = fs::metadata(&path).ok()?;
            (found.modified().ok() != entry.modified).then_some((found.len() > entry.size, path))
        });
        Some(changed.min()?.1)
    }

    /// The directory's largest entry, with all that is beneath it.
    pub fn largest_part(&self) -> Option<(&OsStr, u64)> {
        let mut parts = BTreeMap::new();
        for entry in &self.entries {
            let bytes = parts.entry(entry.path.iter().next()?).or_insert(0_u64);
            *bytes = bytes.saturating_add(entry.size);
        }
        parts.into_iter().max_by_key(|(_, bytes)| *bytes)
    }
}

fn walk(root: &Path) -> io::Result<Vec<Entry>> {
    let ignore = Ignore::of(root)?;
    let mut entries = Vec::new();
    let mut unseen = vec![PathBuf::new()];
    while let Some(directory) = unseen.pop() {
        if directory.iter().count() > limits::CONTENT_DEPTH {
            let why = format!("it is more than {} directories deep", limits::CONTENT_DEPTH);
            return Err(io::Error::other(why));
        }
        for child in fs::read_dir(root.join(&directory)).map_err(at(&directory))? {
            let child = child.map_err(at(&directory))?;
            let path = directory.join(child.file_name());
            let kind = child.file_type().map_err(at(&path))?;
            if ignore.matches(&path, kind.is_dir()) {
                continue;
            }
            let kind = if kind.is_dir() {
                unseen.push(path.clone());
                Kind::Directory
            } else if kind.is_symlink() {
                Kind::Link(fs::read_link(child.path()).map_err(at(&path))?)
            } else if kind.is_file() {
                Kind::File
            } else {
                continue;
            };
            if entries.len() == limits::CONTENT_ENTRIES {
                return Err(io::Error::other(format!(
                    "it holds more than {} files; leave some out with {}",
                    limits::CONTENT_ENTRIES,
                    ignore::FILE
                )));
            }
            let found = child.metadata().map_err(at(&path))?;
            entries.push(Entry::new(path, kind, &found));
        }
    }
    entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(entries)
}
