//! Puts a task's files into its sandbox, which is the working directory of the caller.

mod download;
pub(crate) mod http;
mod tree;
pub(crate) mod unpack;

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use allot_proto::v1::{self, file::Source};
use ring::digest::{Context, SHA256};

use self::tree::{Metadata, Origin, Tree};
use self::unpack::Quota;
use crate::formats::Files;
use crate::sandbox::content::checksum;
use crate::sandbox::content::inputs::InputList;
use crate::sandbox::content::passing::Passed;

/// The limit on the size of the files, for a task that asks for no disk.
const DEFAULT_BYTES: u64 = 10 << 30;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum FetchResult {
    Fetched,
    Failed(String),
    /// The agent's disk has failed, so the task may succeed elsewhere.
    Fault(String),
}

pub(crate) fn fetch_all(files: &Files) -> FetchResult {
    let Passed { mut cached, input_list } = match Passed::inherit(files) {
        Ok(passed) => passed,
        Err(error) => return FetchResult::Fault(format!("cannot reach the cache: {error}")),
    };
    let limit = if files.disk_bytes == 0 { DEFAULT_BYTES } else { files.disk_bytes };
    let mut tree = match Tree::open(Path::new("."), limit) {
        Ok(tree) => tree,
        Err(error) => return FetchResult::Fault(format!("cannot open the sandbox: {error}")),
    };
    tree.inputs = input_list.map(InputList::new);
    // The message leaves out the URL, which may contain a secret.
    let fetched = files.items.iter().enumerate().try_for_each(|(index, item)| {
        let fetched = fetch(item, &cached.remove(&index).unwrap_or_default(), files, &mut tree);
        fetched.map_err(|error| match item.source {
            Some(Source::Post(_)) => format!("the POST has failed: {error}"),
            _ => format!("cannot fetch {:?}: {error}", item.path),
        })
    });
    let finished = fetched.and_then(|()| {
        tree.finish().map_err(|error| format!("cannot set the mode of a directory: {error}"))
    });
    let Err(why) = finished else { return FetchResult::Fetched };
    let why = crate::host::condition::one_line(&why);
    match tree.disk_error() {
        Some(libc::EIO | libc::EROFS) => FetchResult::Fault(why),
        // The task was allocated this space, so a full disk is the agent's fault.
        Some(libc::ENOSPC) if files.disk_bytes != 0 => FetchResult::Fault(why),
        _ => FetchResult::Failed(why),
    }
}

/// `cached` is the item's entry in the cache, if it has one.
fn fetch(item: &v1::File, cached: &[File], files: &Files, tree: &mut Tree) -> io::Result<()> {
    let source: Box<dyn Read + '_> = match (&item.source, cached) {
        (Some(Source::Stored(id)), [file]) => {
            if !checksum(file).is_ok_and(|found| found == id.sha256) {
                return Err(tree.fault("the agent's copy of it is damaged"));
            }
            return copy_from_cache(item, file, Origin::Stored, tree);
        }
        (Some(Source::Url(url)), [data, record]) => {
            let entry = download::Entry { data, record };
            match entry.refresh(url, item, files, tree)? {
                Some(response) => Box::new(response),
                None => return copy_from_cache(item, data, Origin::Download, tree),
            }
        }
        (Some(Source::Content(content)), _) => Box::new(&content[..]),
        (Some(Source::AgentPath(path)), _) => Box::new(open_local(path)?),
        (Some(Source::Url(url)), _) => Box::new(http::get(url)?),
        (Some(Source::Post(post)), _) => Box::new(http::post(&post.url, &post.json)?),
        (Some(Source::Stored(_)) | None, _) => {
            return Err(io::Error::other(
                "the agent does not support this kind of source; upgrade it",
            ));
        }
    };
    let mut source =
        Summed { source, sum: (!item.sha256.is_empty()).then(|| Context::new(&SHA256)) };
    let path = Path::new(&item.path);
    if !item.unpack {
        let metadata = Metadata { mode: mode_of(item), modified: None };
        tree.file(path, metadata, |tree, file| tree.fill(file, &mut source).map(drop))?;
        return source.check(item);
    }
    // Save the archive first, so that nothing is unpacked before its checksum is verified.
    let (archive, size) = tree.scratch(&mut source)?;
    source.check(item)?;
    unpack::unpack(archive, path, tree)?;
    tree.refund(size);
    Ok(())
}

fn mode_of(item: &v1::File) -> u32 {
    if item.executable { 0o755 } else { 0o644 }
}

/// The task gets files of its own, which it may change.
fn copy_from_cache(
    item: &v1::File,
    file: &File,
    origin: Origin,
    tree: &mut Tree,
) -> io::Result<()> {
    let path = Path::new(&item.path);
    tree.origin = origin;
    let copied = if item.unpack {
        unpack::unpack(file.try_clone()?, path, tree)
    } else {
        let metadata = Metadata { mode: mode_of(item), modified: Some(tree.stamp) };
        tree.file(path, metadata, |tree, copy| tree.copy(file, copy))
    };
    tree.origin = Origin::Other;
    copied
}

fn open_local(path: &str) -> io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).map_err(|error| {
        io::Error::other(format!("the task's user cannot open {path:?} on the agent: {error}"))
    })?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other(format!("{path:?} is not a regular file")));
    }
    Ok(file)
}

/// Computes the SHA-256 of what is read through it.
struct Summed<R> {
    source: R,
    sum: Option<Context>,
}

impl<R: Read> Read for Summed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        if let Some(sum) = &mut self.sum {
            sum.update(&buffer[..count]);
        }
        Ok(count)
    }
}

impl<R> Summed<R> {
    fn check(self, item: &v1::File) -> io::Result<()> {
        self.sum.map_or(Ok(()), |sum| check_sum(&hex::encode(sum.finish()), item))
    }
}

fn check_sum(found: &str, item: &v1::File) -> io::Result<()> {
    let wanted = &item.sha256;
    if wanted.is_empty() || found.eq_ignore_ascii_case(wanted) {
        return Ok(());
    }
    Err(io::Error::other(format!("its SHA-256 is {found}, not {wanted}")))
}
