//! The count of acknowledged commits, kept outside sled.
//!
//! sled and the journal take the first thing that they cannot read for the torn tail, and silently
//! open in the state before it. Only a count that is kept elsewhere tells the two apart.
//!
//! The count is written after each commit's sync and is not synced itself, so it is never ahead of
//! a sound log. It outlives a killed process. After a power cut it may be behind, which is harmless.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::{Error, directory};

#[derive(Debug)]
pub(crate) struct Tally {
    file: File,
    path: PathBuf,
}

/// Always as long, so that a write takes no new space and stays within one sector.
fn line(commits: u64) -> String {
    format!("{commits:020}\n")
}

impl Tally {
    /// Also gives the count. The file may be missing only while `database` is.
    pub(crate) fn open(state: &Path, database: &Path) -> Result<(Self, u64), Error> {
        let path = state.join("commits");
        let damaged = |detail: &str| Error::Damaged { path: path.clone(), detail: detail.into() };
        let commits = match fs::read(&path) {
            Ok(bytes) => (String::from_utf8_lossy(&bytes).trim().parse())
                .map_err(|_| damaged("it should hold the number of commits"))?,
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                return Err(Error::io("read", &path)(cause));
            }
            Err(_) if database.exists() => return Err(damaged("the file is missing")),
            Err(_) => {
                directory::replace(&path, &line(0))?;
                0
            }
        };
        let file = File::options().write(true).open(&path).map_err(Error::io("open", &path))?;
        Ok((Self { file, path }, commits))
    }

    /// Call it only once that many commits are durable.
    pub(crate) fn set(&self, commits: u64) -> Result<(), Error> {
        self.file.write_all_at(line(commits).as_bytes(), 0).map_err(Error::io("write", &self.path))
    }

    /// As [`set`](Self::set), but durably, and whatever an editor has left in the file.
    pub(crate) fn reset(&self, commits: u64) -> Result<(), Error> {
        self.set(commits)?;
        let trimmed = self.file.set_len(line(commits).len() as u64);
        trimmed.and_then(|()| self.file.sync_data()).map_err(Error::io("sync", &self.path))
    }
}
