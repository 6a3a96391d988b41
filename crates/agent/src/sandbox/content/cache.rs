//! The index of the cache's entries, and their eviction. The agent's loop calls this module, so no
//! I/O happens under its lock.
//!
//! An entry is in use only until its tasks have started, because each then has a copy.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use allot_model::TaskId;
use allot_model::content::eviction_order;
use allot_model::units::MIB;
use tracing::warn;

use super::{DOWNLOAD, DOWNLOAD_DATA, OWNER_DIGITS};
use crate::formats::Files;
use crate::sandbox::space::Space;
use crate::sandbox::tree::{remove_tree, unless_absent};

const DRAFT: &str = ".draft";
/// An entry counts for at least this much, so that their number is limited too.
const MIN_BYTES: u64 = MIB;
/// Unless the disk is short of space, an entry outlasts the pause between two tasks.
const MIN_KEPT: Duration = Duration::from_secs(60);
/// While less than a quarter of the disk is free. A last use is also written down this often.
const KEPT_ON_LOW_DISK: Duration = Duration::from_secs(3600);
const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) struct ContentCache {
    dir: PathBuf,
    max_bytes: u64,
    /// The agent's `--disk-reserve`.
    reserve: u64,
    entries: Mutex<HashMap<String, Entry>>,
}

struct Entry {
    bytes: u64,
    last_used: SystemTime,
    /// The last use that the disk knows of.
    stamped: SystemTime,
    /// The tasks that have yet to copy it.
    users: HashSet<TaskId>,
    /// It is a download that a fetcher may have written since `bytes` was set.
    may_grow: bool,
    /// A task could not start with it, so it is fetched again.
    is_suspect: bool,
}

impl Entry {
    fn new(name: &str, bytes: u64, last_used: SystemTime) -> Self {
        let may_grow = name.ends_with(DOWNLOAD);
        let users = HashSet::new();
        Self { bytes, last_used, stamped: last_used, users, may_grow, is_suspect: false }
    }

    fn add_user(&mut self, task: &TaskId) {
        self.last_used = SystemTime::now();
        self.users.insert(task.clone());
    }
}

fn between(earlier: SystemTime, later: SystemTime) -> Duration {
    later.duration_since(earlier).unwrap_or_default()
}

impl ContentCache {
    /// The cache takes at most a quarter of the disk, whatever `max_bytes` is.
    pub fn open(dir: PathBuf, max_bytes: u64, reserve: u64) -> io::Result<Arc<Self>> {
        let mut entries = HashMap::new();
        for file in fs::read_dir(&dir)? {
            let file = file?;
            let name = file.file_name().to_string_lossy().into_owned();
            if name.ends_with(DRAFT) {
                fs::remove_file(file.path())?;
            } else {
                let found = file.metadata()?;
                let entry = Entry::new(&name, found.len(), found.modified()?);
                entries.insert(name, entry);
            }
        }
        let max_bytes = max_bytes.min(Space::of(&dir).total / 4);
        Ok(Arc::new(Self { dir, max_bytes, reserve, entries: Mutex::new(entries) }))
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps this stored content for the task. Returns false if it must be fetched first.
    pub fn acquire(&self, name: &str, task: &TaskId) -> bool {
        let mut entries = self.entries();
        let entry = entries.get_mut(name).filter(|entry| !entry.is_suspect);
        entry.map(|entry| entry.add_user(task)).is_some()
    }

    /// Keeps the entries of the task's downloads for it, and tells its fetcher how large they may be.
    pub fn admit_downloads(&self, files: &mut Files, task: &TaskId) {
        files.max_download_bytes = self.max_bytes / 2;
        files.disk_reserve = self.reserve;
        let mut entries = self.entries();
        for name in files.cached.iter().map(|it| &it.name).filter(|it| it.ends_with(DOWNLOAD)) {
            let new = || Entry::new(name, 0, SystemTime::now());
            let entry = entries.entry(name.clone()).or_insert_with(new);
            entry.may_grow = true;
            entry.add_user(task);
        }
    }

    /// A new path at which to write content. A restart removes what is left there.
    pub fn draft_path(&self) -> PathBuf {
        self.dir.join(crate::host::random_id() + DRAFT)
    }

    /// Makes a draft the entry of this name, and keeps it for the task. It blocks.
    pub fn publish(&self, draft: &std::path::Path, name: &str, task: &TaskId) -> io::Result<()> {
        let mut entry = Entry::new(name, fs::metadata(draft)?.len(), SystemTime::now());
        entry.add_user(task);
        fs::rename(draft, self.dir.join(name))?;
        self.entries().insert(name.into(), entry);
        Ok(())
    }

    /// The agent has failed to start this task, and a damaged entry may be the cause.
    pub fn distrust_entries_of(&self, task: &str) {
        self.entries().values_mut().for_each(|it| it.is_suspect |= it.users.contains(task));
    }

    /// Call it on the thread that launches tasks, so that no launch can fall in between.
    pub fn retain_users(&self, has_yet_to_start: impl Fn(&TaskId) -> bool) {
        self.entries().values_mut().for_each(|entry| entry.users.retain(&has_yet_to_start));
    }

    /// One round of upkeep. It blocks.
    pub fn sweep(&self, now: SystemTime) {
        self.measure_downloads(now);
        self.evict(now, self.reserve);
        let mut stamps = Vec::new();
        for (name, entry) in self.entries().iter_mut() {
            if between(entry.stamped, entry.last_used) >= KEPT_ON_LOW_DISK {
                entry.stamped = entry.last_used;
                stamps.push((self.dir.join(name), entry.last_used));
            }
        }
        for (path, last_used) in stamps {
            let _ = File::open(path).and_then(|file| file.set_modified(last_used));
        }
    }

    /// Evicts until this many bytes may be written, if that is possible. It blocks.
    pub fn make_room(&self, bytes: u64) {
        let wanted = Space::of(&self.dir).kept_from_caches(self.reserve).saturating_add(bytes);
        self.evict(SystemTime::now(), wanted);
    }

    fn measure_downloads(&self, now: SystemTime) {
        let growing = |(name, entry): (&String, &Entry)| {
            entry.may_grow.then(|| (name.clone(), entry.users.is_empty()))
        };
        let growing = Vec::from_iter(self.entries().iter().filter_map(growing));
        for (name, was_idle) in growing {
            let found = fs::metadata(self.dir.join(&name).join(DOWNLOAD_DATA)).ok();
            // A fetcher from before the agent's restart is no user, and may still be writing.
            let written = found.as_ref().and_then(|it| it.modified().ok());
            let is_quiet = written.is_none_or(|at| between(at, now) >= MIN_KEPT);
            let mut entries = self.entries();
            let Some(entry) = entries.get_mut(&name) else { continue };
            let is_idle = was_idle && entry.users.is_empty();
            entry.bytes = found.map_or(0, |it| it.len());
            entry.may_grow = !(is_idle && is_quiet);
            // Its server gave no validator.
            if is_idle && entry.bytes == 0 {
                drop(entries);
                self.remove_if_idle(&name);
            }
        }
    }

    /// Evicts what is old, and then until the cache is small enough and `wanted_free` is free.
    fn evict(&self, now: SystemTime, wanted_free: u64) {
        let space = Space::of(&self.dir);
        let kept_for = if space.is_low() { KEPT_ON_LOW_DISK } else { KEPT };
        let is_due = |total: u64, free: u64, idle_for: Duration| {
            free < wanted_free
                || idle_for >= kept_for
                || (total > self.max_bytes && idle_for >= MIN_KEPT)
        };
        let entries = self.entries();
        let mut total = entries.values().map(|entry| entry.bytes.max(MIN_BYTES)).sum();
        let due = entries.iter().filter_map(|(name, entry)| {
            let idle_for = between(entry.last_used, now);
            let bytes = entry.bytes.max(MIN_BYTES);
            let owner = name.get(..OWNER_DIGITS);
            (entry.users.is_empty() && is_due(total, space.free, idle_for))
                .then(|| ((name.clone(), idle_for, bytes), owner, entry.last_used, bytes))
        });
        let due = eviction_order(due.collect());
        drop(entries);
        for (name, idle_for, bytes) in due {
            if is_due(total, Space::of(&self.dir).free, idle_for) && self.remove_if_idle(&name) {
                total -= bytes;
            }
        }
    }

    fn remove_if_idle(&self, name: &str) -> bool {
        let mut entries = self.entries();
        if entries.get(name).is_none_or(|entry| !entry.users.is_empty()) {
            return false;
        }
        entries.remove(name);
        drop(entries);
        let path = self.dir.join(name);
        if let Err(error) = unless_absent(remove_tree(&path)) {
            warn!("cannot remove {}: {error}", path.display());
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use allot_model::ContentId;

    use super::*;
    use crate::sandbox::content::name_of_stored;

    #[test]
    fn the_owner_that_has_most_gives_way_and_nothing_goes_before_its_tasks_have_started() {
        let dir = tempfile::tempdir().unwrap();
        let cache = ContentCache::open(dir.path().into(), 3 * MIN_BYTES, 0).unwrap();
        let task: TaskId = "t".parse().unwrap();
        let names = [("ann", 1), ("bob", 1), ("bob", 2), ("bob", 3)].map(|(owner, number)| {
            let id = ContentId { sha256: [number; 32], size: 0 };
            let name = name_of_stored(Some(&owner.parse().unwrap()), id);
            let draft = cache.draft_path();
            fs::write(&draft, "").unwrap();
            cache.publish(&draft, &name, &task).unwrap();
            name
        });
        let left = || names.each_ref().map(|name| dir.path().join(name).exists());
        let later = SystemTime::now() + MIN_KEPT;
        cache.sweep(later + KEPT);
        assert_eq!(left(), [true; 4]);
        cache.retain_users(|_| false);
        cache.sweep(later);
        assert_eq!(left(), [true, false, true, true]);

        let cache = ContentCache::open(dir.path().into(), 3 * MIN_BYTES, 0).unwrap();
        assert_eq!(names.each_ref().map(|name| cache.acquire(name, &task)), left());
        cache.distrust_entries_of("t");
        assert!(!cache.acquire(&names[0], &task));
    }
}
