//! The exit log: a file with the ends that no agent has stored yet. With it, the supervisor can
//! exit while no agent runs, and the next supervisor reports those ends.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use super::framing::{self, FrameReader};
use super::log;
use crate::formats::End;

pub(super) struct ExitLog {
    path: PathBuf,
    exists: bool,
    /// Whether an end is missing from the file, because a write failed.
    pub is_behind: bool,
}

impl ExitLog {
    /// Also returns the ends in the file. A partly written last one is ignored.
    pub fn open(path: PathBuf) -> (Self, Vec<End>) {
        let mut frames = FrameReader::default();
        let exists = fs::read(&path).map(|bytes| frames.extend(&bytes)).is_ok();
        (
            Self { path, exists, is_behind: false },
            std::iter::from_fn(|| frames.take().ok()?).collect(),
        )
    }

    pub fn append(&mut self, end: &End) {
        let mut bytes = Vec::new();
        framing::put_frame(end, &mut bytes);
        self.exists = true;
        let file = File::options().create(true).append(true).open(&self.path);
        self.note(file.and_then(|mut file| file.write_all(&bytes)));
    }

    /// Atomically and durably replaces the file's content with these ends.
    pub fn replace<'a>(&mut self, ends: impl Iterator<Item = &'a End>) {
        self.is_behind = false;
        let mut bytes = Vec::new();
        ends.for_each(|end| framing::put_frame(end, &mut bytes));
        if bytes.is_empty() {
            return self.clear();
        }
        self.exists = true;
        let draft = self.path.with_extension("new");
        self.note(File::create(&draft).and_then(|mut file| {
            file.write_all(&bytes)?;
            file.sync_data()?;
            fs::rename(&draft, &self.path)
        }));
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.exists) {
            self.note(fs::remove_file(&self.path));
        }
    }

    fn note(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.is_behind = true;
            log(format_args!("cannot update {}: {error}", self.path.display()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_tail_costs_only_the_last_end() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("ends");
        let ends = ["a", "b", "c"].map(|id| End { id: id.into(), ..End::default() });
        let (mut exit_log, _) = ExitLog::open(path.clone());
        exit_log.replace(ends[..2].iter());
        exit_log.append(&ends[2]);
        assert_eq!(ExitLog::open(path.clone()).1, ends);

        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
        assert_eq!(ExitLog::open(path).1, ends[..2]);
    }
}
