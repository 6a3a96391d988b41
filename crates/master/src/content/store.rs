//! One master's content: the files `state/content/OWNER/SHA256-SIZE`, and an index of them.
//!
//! A file's modification time is its last use. The index's lock is never held during I/O, because
//! the answer to another member's greeting needs the index.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use allot_model::ContentId;
use allot_model::units::{MIB, format_size_rounded};
use parking_lot::Mutex;
use ring::digest::{Context, SHA256, digest};
use tempfile::NamedTempFile;
use tracing::warn;

use super::draft::Draft;
use super::{Key, Owner};

const LEASE: Duration = Duration::from_secs(300);
/// Content leaves this much of the disk free for the records and the archive, or a quarter of it.
const KEPT_FREE: u64 = 2048 * MIB;
const PART_BYTES: u64 = 256 * 1024;
/// No principal has this name.
const DRAFTS: &str = "+drafts";

pub(crate) struct ContentStore {
    dir: PathBuf,
    pub(super) lease: Duration,
    index: Mutex<Index>,
    /// Held while a file and its entry in the index change together.
    changing: Mutex<()>,
    copies: Mutex<HashMap<Key, Weak<tokio::sync::Mutex<()>>>>,
}

#[derive(Default)]
struct Index {
    last_used: BTreeMap<Key, SystemTime>,
    fingerprint: u64,
}

impl Index {
    /// `None` removes the item.
    fn set(&mut self, key: &Key, last_used: Option<SystemTime>) {
        let before = match last_used {
            Some(time) => self.last_used.insert(key.clone(), time),
            None => self.last_used.remove(key),
        };
        if before.is_some() != last_used.is_some() {
            let name = format!("{}/{}", key.owner_name(), file_name(key.id));
            let hash = digest(&SHA256, name.as_bytes());
            self.fingerprint ^= hash.as_ref().first_chunk().map_or(0, |it| u64::from_be_bytes(*it));
        }
    }
}

fn file_name(id: ContentId) -> String {
    format!("{id}-{}", id.size)
}

fn read_entry(owner: &str, file: &fs::DirEntry) -> Option<(Key, SystemTime)> {
    let name = file.file_name();
    let (sha256, size) = name.to_str()?.split_once('-')?;
    let id = ContentId::parse(sha256, size.parse().ok()?).ok()?;
    let found = file.metadata().ok().filter(|it| it.is_file() && it.len() == id.size)?;
    Some((Key::named(owner, id)?, found.modified().ok()?))
}

/// The disk's size, and how much of it content may still take.
#[derive(Clone, Copy)]
pub(super) struct Disk {
    pub total: u64,
    free: u64,
}

impl Disk {
    fn kept_free(self) -> u64 {
        KEPT_FREE.min(self.total / 4)
    }

    /// How many bytes must be freed before `bytes` more may be written.
    pub fn shortage(self, bytes: u64) -> u64 {
        bytes.saturating_add(self.kept_free()).saturating_sub(self.free)
    }

    pub fn check_room(self, bytes: u64) -> io::Result<()> {
        if self.shortage(bytes) == 0 {
            return Ok(());
        }
        let [bytes, free, kept] = [bytes, self.free, self.kept_free()].map(format_size_rounded);
        let why = format!(
            "the master's disk has no room for {bytes} of files: it has {free} free, and keeps \
             {kept} for its own state; send less, or ask an operator for more space"
        );
        Err(io::Error::new(ErrorKind::StorageFull, why))
    }
}

impl ContentStore {
    /// The data directory must be locked. It creates nothing, and blocks.
    pub fn open(data_dir: &Path, keep_for: Duration) -> Result<Arc<Self>, crate::Error> {
        let dir = data_dir.join("state/content");
        let _ = fs::remove_dir_all(dir.join(DRAFTS));
        let mut index = Index::default();
        let mut read = || {
            for owner in fs::read_dir(&dir)? {
                let owner = owner?;
                if !owner.file_type()?.is_dir() {
                    continue;
                }
                for file in fs::read_dir(owner.path())? {
                    let file = file?;
                    match read_entry(&owner.file_name().to_string_lossy(), &file) {
                        Some((key, last_used)) => index.set(&key, Some(last_used)),
                        None => warn!("ignoring {}, which is damaged", file.path().display()),
                    }
                }
            }
            io::Result::Ok(())
        };
        if let Err(cause) = read()
            && cause.kind() != ErrorKind::NotFound
        {
            return Err(crate::Error::Content { path: dir, cause });
        }
        Ok(Arc::new(Self {
            dir,
            lease: LEASE.min(keep_for),
            index: Mutex::new(index),
            changing: Mutex::default(),
            copies: Mutex::default(),
        }))
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.dir.join(key.owner_name()).join(file_name(key.id))
    }

    pub fn has(&self, key: &Key) -> bool {
        self.index.lock().last_used.contains_key(key)
    }

    /// Each item with its last use.
    pub fn list(&self) -> BTreeMap<Key, SystemTime> {
        self.index.lock().last_used.clone()
    }

    pub(super) fn list_of(&self, owner: &Owner) -> BTreeMap<Key, SystemTime> {
        let first = Key { owner: owner.clone(), id: ContentId { sha256: [0; 32], size: 0 } };
        let index = self.index.lock();
        let own = index.last_used.range(first..).take_while(|(key, _)| key.owner == *owner);
        own.map(|(key, time)| (key.clone(), *time)).collect()
    }

    /// It is equal for two stores that hold the same items.
    pub fn fingerprint(&self) -> u64 {
        self.index.lock().fingerprint
    }

    /// A file system that reports no size counts as having unlimited space.
    pub(super) fn disk(&self) -> Disk {
        let found = self.dir.ancestors().find_map(|dir| nix::sys::statvfs::statvfs(dir).ok());
        let Some(disk) = found.filter(|disk| disk.blocks() > 0) else {
            return Disk { total: u64::MAX, free: u64::MAX };
        };
        let bytes = |blocks| {
            u64::try_from(u128::from(blocks) * u128::from(disk.fragment_size())).unwrap_or(u64::MAX)
        };
        Disk { total: bytes(disk.blocks()), free: bytes(disk.blocks_available()) }
    }

    pub(super) fn is_leased(&self, last_used: SystemTime, now: SystemTime) -> bool {
        // A use in the far future means that the clock has been set back since.
        now.duration_since(last_used).unwrap_or_else(|ahead| ahead.duration()) < self.lease
    }

    /// Records a use at this time, and returns whether the item is here. It blocks.
    pub fn touch(&self, key: &Key, time: SystemTime) -> io::Result<bool> {
        let _changing = self.changing.lock();
        let Some(before) = self.index.lock().last_used.get(key).copied() else { return Ok(false) };
        let time = time.max(before.min(SystemTime::now()));
        let last_used = match File::open(self.path(key)).and_then(|file| file.set_modified(time)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            touched => touched.map(|()| Some(time))?,
        };
        self.index.lock().set(key, last_used);
        Ok(last_used.is_some())
    }

    /// Returns false, and does nothing, if the item is leased. It blocks.
    pub fn remove_unless_leased(&self, key: &Key, now: SystemTime) -> io::Result<bool> {
        self.remove_if(key, |last_used| !self.is_leased(last_used, now))
    }

    fn remove_if(&self, key: &Key, may_go: impl Fn(SystemTime) -> bool) -> io::Result<bool> {
        // Freeing its blocks is slow, and so waits until this is closed, after the lock is released.
        let _open = File::open(self.path(key));
        let _changing = self.changing.lock();
        if self.index.lock().last_used.get(key).is_some_and(|&it| !may_go(it)) {
            return Ok(false);
        }
        match fs::remove_file(self.path(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed?,
        }
        self.index.lock().set(key, None);
        Ok(true)
    }

    /// Starts to write an item. It blocks.
    pub fn begin(self: &Arc<Self>, key: Key) -> io::Result<Draft> {
        self.disk().check_room(key.id.size)?;
        let drafts = self.dir.join(DRAFTS);
        fs::create_dir_all(&drafts)?;
        Ok(Draft::new(self.clone(), key, NamedTempFile::new_in(drafts)?))
    }

    /// Gives a complete and synced file its name, durably.
    pub(super) fn publish(&self, key: &Key, file: NamedTempFile) -> io::Result<()> {
        let path = self.path(key);
        let directories = || path.ancestors().skip(1).take(3);
        directories().take(1).try_for_each(fs::create_dir_all)?;
        let changing = self.changing.lock();
        file.persist(&path)?;
        drop(changing);
        directories().try_for_each(|dir| File::open(dir)?.sync_all())?;
        let _changing = self.changing.lock();
        // An older copy of the item may have been removed meanwhile, and this file with it.
        fs::metadata(&path)?;
        self.index.lock().set(key, Some(SystemTime::now()));
        Ok(())
    }

    /// Whoever copies the item from another master holds this, so that it is copied once.
    pub fn turn_to_copy(&self, key: &Key) -> Arc<tokio::sync::Mutex<()>> {
        let mut copies = self.copies.lock();
        copies.retain(|_, turn| turn.strong_count() > 0);
        let turn = copies.get(key).and_then(Weak::upgrade).unwrap_or_default();
        copies.insert(key.clone(), Arc::downgrade(&turn));
        turn
    }

    /// The item's bytes from `offset` on. Each step blocks. An item that proves to be damaged is
    /// removed, so that another master's copy or a new upload replaces it.
    pub fn parts(
        self: &Arc<Self>,
        key: Key,
        offset: u64,
    ) -> impl Iterator<Item = io::Result<Vec<u8>>> + use<> {
        let store = self.clone();
        let sum = (offset == 0).then(|| Context::new(&SHA256));
        let mut reader = Reader { path: self.path(&key), id: key.id, file: None, offset, sum };
        std::iter::from_fn(move || {
            let part = (reader.offset < key.id.size).then(|| reader.read_part())?;
            Some(part.map_err(|error| {
                use ErrorKind::{InvalidData, NotFound, UnexpectedEof};
                reader.offset = key.id.size;
                warn!("cannot read {}: {error}", reader.path.display());
                if matches!(error.kind(), InvalidData | NotFound | UnexpectedEof) {
                    let _ = store.remove_if(&key, |_| true);
                }
                io::Error::other(format!("a master cannot read its copy of a file: {error}"))
            }))
        })
    }
}

struct Reader {
    path: PathBuf,
    id: ContentId,
    file: Option<File>,
    offset: u64,
    /// Only a read from the start can be checked.
    sum: Option<Context>,
}

impl Reader {
    fn read_part(&mut self) -> io::Result<Vec<u8>> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(File::open(&self.path)?),
        };
        let mut part = vec![0; PART_BYTES.min(self.id.size - self.offset) as usize];
        file.seek(SeekFrom::Start(self.offset))?;
        file.read_exact(&mut part)?;
        self.offset += part.len() as u64;
        self.sum.iter_mut().for_each(|sum| sum.update(&part));
        let sum = self.sum.take_if(|_| self.offset == self.id.size);
        if sum.is_some_and(|sum| sum.finish().as_ref() != self.id.sha256) {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is damaged"));
        }
        Ok(part)
    }
}
