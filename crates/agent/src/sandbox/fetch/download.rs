//! Downloads through the cache. The fetcher makes every request itself, as the task's user.
//!
//! A download is cached if the task gives its checksum, or the server gives a validator. The
//! fetchers of several tasks coordinate by locking the entry's two files:
//!
//! - `data` is locked shared to read it, and exclusively to replace it.
//! - Only the holder of the lock on `record`, the *turn*, may replace it.
//!
//! Nobody waits for the turn while it holds a lock on `data`, so there is no deadlock.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use allot_proto::v1;
use prost::Message;

use super::http::{self, Request, Response};
use super::tree::Tree;
use super::unpack::Quota;
use crate::formats::{Download, Files, Version};
use crate::sandbox::content::checksum;
use crate::sandbox::space::Space;

/// How long to wait for another task to learn whether the file can be cached at all.
const TURN_WAIT: Duration = Duration::from_secs(2);
const TURN_POLL: Duration = Duration::from_millis(20);
const RECORD_BYTES: u64 = 1 << 20;

/// Dropping it releases its locks.
pub(super) struct Entry<'a> {
    pub data: &'a File,
    pub record: &'a File,
}

impl Drop for Entry<'_> {
    /// In an image the task's first process shares the locks, so closing the files is not enough.
    fn drop(&mut self) {
        let _ = self.data.unlock();
        let _ = self.record.unlock();
    }
}

impl Entry<'_> {
    /// `None` means that `data` holds the file for as long as this entry lives. Otherwise the file
    /// is not cached, and must be read from the response.
    pub fn refresh(
        &self,
        url: &str,
        item: &v1::File,
        files: &Files,
        tree: &mut Tree,
    ) -> io::Result<Option<Response>> {
        let has_checksum = !item.sha256.is_empty();
        let began = Instant::now();
        let mut has_turn = false;
        let outcome = loop {
            self.data.lock_shared()?;
            let kept = self.verified(item);
            if kept.is_some() && has_checksum {
                break None;
            }
            if kept.is_none() && !has_turn {
                has_turn = self.record.try_lock().is_ok();
                if !has_turn && (has_checksum || began.elapsed() < TURN_WAIT) {
                    self.data.unlock()?;
                    std::thread::sleep(TURN_POLL);
                    continue;
                }
            }
            let Some(response) = get_if_changed(url, kept.as_ref())? else { break None };
            let room = self.room(files);
            let fits = version_of(&response).length.is_none_or(|length| length <= room);
            if !fits || !(has_checksum || has_validator(&response)) {
                break Some(response);
            }
            if has_turn || self.record.try_lock().is_ok() {
                let stored = self.replace(response, item, room, tree);
                if stored.as_ref().is_ok_and(|&fitted| fitted) {
                    self.data.lock_shared()?;
                    break None;
                }
                self.data.set_len(0)?;
                stored?;
                break Some(http::get(url)?);
            }
            // Another task is about to store the same version.
            drop(response);
            self.data.unlock()?;
            self.record.lock()?;
            has_turn = true;
        };
        self.record.unlock()?;
        Ok(outcome)
    }

    /// The version in the entry, if its data is whole.
    fn verified(&self, item: &v1::File) -> Option<Version> {
        let mut bytes = vec![0; self.record.metadata().ok()?.len().min(RECORD_BYTES) as usize];
        self.record.read_exact_at(&mut bytes, 0).ok()?;
        let Download { sha256, version } = Download::decode(&bytes[..]).ok()?;
        let is_wanted = item.sha256.is_empty() || item.sha256.eq_ignore_ascii_case(&sha256);
        (is_wanted && !sha256.is_empty() && checksum(self.data).ok()? == sha256).then_some(version)
    }

    /// How large the entry may be. The sandbox needs as much again.
    fn room(&self, files: &Files) -> u64 {
        let space = Space::of_file(self.data);
        let spare = space.free.saturating_sub(space.kept_from_caches(files.disk_reserve));
        files.max_download_bytes.min(spare / 2)
    }

    /// Returns false if the file proves to be larger than `room`.
    fn replace(
        &self,
        response: Response,
        item: &v1::File,
        room: u64,
        tree: &mut Tree,
    ) -> io::Result<bool> {
        let version = version_of(&response);
        let mut data = self.data.try_clone()?;
        self.data.lock()?;
        self.record.set_len(0)?;
        data.set_len(0)?;
        data.rewind()?;
        let size = tree.fill(&mut data, &mut response.take(room + 1))?;
        tree.refund(size);
        if size > room {
            return Ok(false);
        }
        let sha256 = checksum(&data)?;
        super::check_sum(&sha256, item)?;
        self.record.write_all_at(&Download { sha256, version }.encode_to_vec(), 0)?;
        Ok(true)
    }
}

fn header<'a>(response: &'a Response, name: &'a str) -> &'a str {
    response.headers(name).next().unwrap_or_default()
}

fn version_of(response: &Response) -> Version {
    Version {
        place: response.place.clone(),
        etag: header(response, "etag").into(),
        last_modified: header(response, "last-modified").into(),
        length: header(response, "content-length").parse().ok(),
    }
}

/// Whether a later change of the file will show. It might not if the file was changed in this very
/// second, because servers make even their ETags from its time.
fn has_validator(response: &Response) -> bool {
    let Version { etag, last_modified, .. } = version_of(response);
    let forbids = |value: &str| value.to_ascii_lowercase().contains("no-store");
    let is_new = !last_modified.is_empty() && last_modified == header(response, "date");
    let has_any = !etag.is_empty() || !last_modified.is_empty();
    has_any && !is_new && !response.headers("cache-control").any(forbids)
}

/// `None` if the server still has the version that is kept.
fn get_if_changed(url: &str, kept: Option<&Version>) -> io::Result<Option<Response>> {
    let Some(kept) = kept else { return http::get(url).map(Some) };
    let response = if kept.etag.is_empty() {
        // `If-Modified-Since` would miss a file that has been replaced by an older one.
        let head = http::send(url, &Request { is_head: true, ..Request::default() });
        if head.is_ok_and(|head| head.status == 200 && version_of(&head) == *kept) {
            return Ok(None);
        }
        http::get(url)?
    } else {
        let request = Request { unless_etag: Some(&kept.etag), ..Request::default() };
        match http::send(url, &request)? {
            answer if answer.status != 304 => http::whole(answer)?,
            answer if answer.place == kept.place => return Ok(None),
            // A redirect now leads to another file, which may have the same ETag.
            _ => http::get(url)?,
        }
    };
    Ok((version_of(&response) != *kept).then_some(response))
}
