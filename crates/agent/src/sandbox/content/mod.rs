//! The cache of tasks' files: content from the masters, and downloads. Each principal has its own
//! entries.
//!
//! Tasks cannot reach the cache's directory. The supervisor opens a task's entries and passes them
//! to its fetcher, which checks each against its SHA-256 and copies it into the sandbox.
//!
//! | File | Job |
//! |---|---|
//! | `cache` | Which entries exist, and when they go |
//! | `passing` | Handing open entries to a fetcher |
//! | `inputs` | Removing the copies that a task has not changed, once it has ended |

mod cache;
pub(crate) mod inputs;
pub(crate) mod passing;

use std::fs::File;
use std::io::{self, Read, Seek};

use allot_model::{ContentId, Principal};
use ring::digest::{Context, SHA256};

pub(crate) use self::cache::ContentCache;

/// Ends the name of a download's entry, which is a directory with the two files below.
const DOWNLOAD: &str = ".url";
const DOWNLOAD_DATA: &str = "data";
const DOWNLOAD_RECORD: &str = "record";
/// An entry's name starts with so many digits, which stand for its owner.
const OWNER_DIGITS: usize = 32;

fn hash<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let mut sum = Context::new(&SHA256);
    for text in texts {
        sum.update(&(text.len() as u64).to_be_bytes());
        sum.update(text.as_bytes());
    }
    hex::encode(sum.finish())
}

fn name(owner: Option<&Principal>, rest: std::fmt::Arguments) -> String {
    format!("{}-{rest}", &hash(owner.map(Principal::as_str))[..OWNER_DIGITS])
}

pub(crate) fn name_of_stored(owner: Option<&Principal>, id: ContentId) -> String {
    name(owner, format_args!("{id}-{}", id.size))
}

/// Downloads share an entry if all of `identity` is equal.
pub(crate) fn name_of_download<'a>(
    owner: Option<&Principal>,
    identity: impl IntoIterator<Item = &'a str>,
) -> String {
    name(owner, format_args!("{}{DOWNLOAD}", hash(identity)))
}

/// The SHA-256 of the whole file, in hexadecimal.
pub(crate) fn checksum(mut file: &File) -> io::Result<String> {
    let mut sum = Context::new(&SHA256);
    let mut buffer = vec![0; 128 * 1024];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        sum.update(&buffer[..count]);
    }
    Ok(hex::encode(sum.finish()))
}
