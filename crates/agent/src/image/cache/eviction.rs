//! The cache's upkeep: evicts trees by age and for space, and gets new ones safely onto the disk.
//!
//! Only a tree without children is evicted, because a child's files are hard links into its parent.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allot_model::units::format_size_rounded;
use tracing::{debug, warn};

use super::{Cache, Entry, Index, Tree};
use crate::image::stored::TreeDir;
use crate::image::{Failure, Fault};
use crate::sandbox::space::Space;

/// A tree is kept at least this long after its last use, so that it outlasts the pause between
/// two tasks. A last use is also written to the disk at most this often.
const MIN_KEPT: Duration = Duration::from_secs(60);

pub(super) fn remove(dir: &TreeDir) {
    if let Err(error) = dir.remove() {
        warn!("cannot remove {}: {error}", dir.0.display());
    }
}

fn between(earlier: SystemTime, later: SystemTime) -> Duration {
    later.duration_since(earlier).unwrap_or_default()
}

impl Cache {
    /// Takes the trees of the live tasks. Call it on the thread that launches tasks, so that no
    /// launch can fall between making the list and this call.
    pub fn set_in_use(&self, names: HashSet<String>) {
        let now = SystemTime::now();
        let Index { trees, in_use, .. } = &mut *self.index();
        for name in &names {
            trees.get_mut(name).into_iter().for_each(|entry| entry.last_used = now);
        }
        *in_use = Some(names);
    }

    /// One round of upkeep. It blocks.
    pub fn sweep(self: &Arc<Self>, now: SystemTime) {
        let garbage = std::mem::take(&mut self.index().garbage);
        garbage.iter().for_each(remove);
        while self.evict_one(now, self.space().free < self.reserve) {}
        let mut stamps = Vec::new();
        for entry in self.index().trees.values_mut() {
            if between(entry.stamped, entry.last_used) >= MIN_KEPT {
                entry.stamped = entry.last_used;
                stamps.push((entry.tree.dir.clone(), entry.last_used));
            }
        }
        stamps.iter().for_each(|(dir, last_used)| _ = dir.stamp(*last_used));
        self.begin_sync();
    }

    /// Evicts until a pull may write this many bytes, and a little more. A pull never uses the
    /// agent's reserve, because other tenants' results would be removed to restore it.
    pub fn make_room(&self, bytes: u64) -> Result<(), Failure> {
        loop {
            let space @ Space { free, .. } = self.space();
            let kept = space.kept_from_caches(self.reserve);
            if free.saturating_sub(bytes) >= kept {
                return Ok(());
            }
            // Do not evict other tenants' images for one that cannot fit anyway.
            let may_fit = (free + self.unused_bytes()).saturating_sub(bytes) >= kept;
            if !may_fit || !self.evict_one(SystemTime::now(), true) {
                let free = format_size_rounded(free);
                let why = format!(
                    "it does not fit: the agent has {free} free, including its --disk-reserve"
                );
                return Err(Fault::Disk.because(why));
            }
        }
    }

    /// The most that eviction could free.
    fn unused_bytes(&self) -> u64 {
        let index = self.index();
        let is_used = |name| index.in_use.as_ref().is_none_or(|it| it.contains(name));
        index.trees.iter().filter(|(name, _)| !is_used(*name)).map(|(_, it)| it.bytes).sum()
    }

    /// Refuses a further image while a principal's live tasks keep more than its share in the cache.
    /// Those cannot be evicted, so they could otherwise fill the disk. `principal` is empty on a
    /// cluster without credentials.
    pub(in crate::image) fn check_share(&self, principal: &str) -> Result<(), Failure> {
        let share = self.settings.cache_size.min(self.space().total / 2) / 2;
        let index = self.index();
        let is_used = |name: &&String| index.in_use.as_ref().is_some_and(|it| it.contains(*name));
        let grants = index.grants.values().filter(|it| it.principal == principal);
        let mut counted = HashSet::new();
        let mut bytes = 0;
        for top in grants.map(|it| &it.cached.tree).filter(is_used) {
            let mut next = Some(top);
            while let Some(entry) = next.filter(|&it| counted.insert(it)).map(|it| &index.trees[it])
            {
                bytes += entry.bytes;
                next = entry.recipe.parent.as_ref();
            }
        }
        if principal.is_empty() || bytes <= share {
            return Ok(());
        }
        let [bytes, share] = [bytes, share].map(format_size_rounded);
        Err(Fault::Disk.because(format!(
            "the tasks of {principal} on this agent already use {bytes} of images, and one \
             principal's share of the --image-cache-size is {share}"
        )))
    }

    fn space(&self) -> Space {
        Space::of(&self.trees_dir)
    }

    /// Evicts the least recently used tree, if it is too old or space is short.
    fn evict_one(&self, now: SystemTime, is_disk_short: bool) -> bool {
        let mut index = self.index();
        let Some(in_use) = &index.in_use else { return false };
        let is_idle = |entry: &&Entry| {
            Arc::strong_count(&entry.tree) == 1
                && !in_use.contains(&entry.tree.name)
                && between(entry.last_used, now) >= MIN_KEPT
        };
        let bytes: u64 = index.trees.values().map(|entry| entry.bytes).sum();
        let is_due = |entry: &&Entry| {
            is_disk_short
                || bytes > self.settings.cache_size
                || between(entry.last_used, now) >= self.settings.keep_for
        };
        let oldest = index.trees.values().filter(is_idle).min_by_key(|entry| entry.last_used);
        let Some(name) = oldest.filter(is_due).map(|entry| entry.tree.name.clone()) else {
            return false;
        };
        let Some(entry) = index.trees.remove(&name) else { return false };
        index.by_recipe.remove(&entry.recipe);
        index.grants.retain(|_, grant| grant.cached.tree != name);
        index.version += 1;
        drop(index);
        debug!("evicting the layer {}", entry.recipe.layer);
        remove(&entry.tree.dir);
        true
    }

    /// Syncs on a thread of its own, because that also waits for everything that tasks have written.
    fn begin_sync(self: &Arc<Self>) {
        let mut index = self.index();
        let unsynced = index.trees.values().filter(|entry| !entry.is_synced);
        let trees = Vec::from_iter(unsynced.map(|entry| entry.tree.clone()));
        if trees.is_empty() || std::mem::replace(&mut index.is_syncing, true) {
            return;
        }
        drop(index);
        let cache = self.clone();
        let started = std::thread::Builder::new().name("allot-sync".into()).spawn(move || {
            if let Err(error) = cache.sync(&trees) {
                debug!("cannot sync the cache of images: {error}");
            }
            cache.index().is_syncing = false;
        });
        if started.is_err() {
            self.index().is_syncing = false;
        }
    }

    fn sync(&self, trees: &[Arc<Tree>]) -> io::Result<()> {
        rustix::fs::syncfs(File::open(&self.trees_dir)?)?;
        for tree in trees {
            tree.dir.mark_synced()?;
            self.index().trees.get_mut(&tree.name).into_iter().for_each(|it| it.is_synced = true);
        }
        Ok(())
    }
}
