//! Passes a task's entries of the cache from the supervisor to its fetcher, as open descriptors.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use super::{DOWNLOAD, DOWNLOAD_DATA, DOWNLOAD_RECORD};
use crate::formats::Files;
use crate::host::process;
use crate::sandbox::data_dir::DataDir;

fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn open_download(path: &Path) -> io::Result<Vec<File>> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    [DOWNLOAD_DATA, DOWNLOAD_RECORD].iter().map(|name| open_or_create(&path.join(name))).collect()
}

/// For the supervisor: opens what the task's fetcher needs, and writes the descriptors into `files`.
pub(crate) fn open(dir: &DataDir, task: &str, files: &mut Files) -> io::Result<Vec<OwnedFd>> {
    let mut opened = Vec::new();
    let mut pass = |file: File| {
        let fd = process::passable(file)?;
        let number = fd.as_raw_fd();
        opened.push(fd);
        io::Result::Ok(number)
    };
    for cached in &mut files.cached {
        let path = dir.content().join(&cached.name);
        // A download can do without the cache.
        let parts = if cached.name.ends_with(DOWNLOAD) {
            open_download(&path).unwrap_or_default()
        } else {
            let missing = |why| io::Error::other(format!("cannot open a cached file: {why}"));
            vec![File::open(path).map_err(missing)?]
        };
        cached.descriptors = parts.into_iter().map(&mut pass).collect::<Result<_, _>>()?;
    }
    if files.removes_inputs {
        files.input_list = open_or_create(&dir.input_list(task)).ok().map(pass).transpose()?;
    }
    Ok(opened)
}

/// What a fetcher has been passed.
pub(crate) struct Passed {
    /// By the index of the task's file.
    pub cached: BTreeMap<usize, Vec<File>>,
    pub input_list: Option<File>,
}

impl Passed {
    /// Takes every descriptor, so that the task's command inherits none.
    pub fn inherit(files: &Files) -> io::Result<Self> {
        if !files.cached.is_empty() {
            // Other tasks of this user could otherwise reach the descriptors through `/proc`.
            nix::sys::prctl::set_dumpable(false)?;
        }
        let inherit = |number: i32| process::inherit(number).map(File::from);
        let mut cached = BTreeMap::new();
        for entry in &files.cached {
            let parts = entry.descriptors.iter().copied().map(inherit);
            cached.insert(entry.index as usize, parts.collect::<Result<_, _>>()?);
        }
        Ok(Self { cached, input_list: files.input_list.map(inherit).transpose()? })
    }
}
