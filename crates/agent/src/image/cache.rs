//! The cache: which trees exist, who may use which image, and what is being built.
//!
//! A *grant* records that a tenant has pulled an image, and so may run it without asking the
//! registry again. The agent's loop calls this module, so no I/O happens under its lock.

mod eviction;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use allot_model::units::MIB;
use allot_model::{ImageKey, ImageReport};

use super::stored::{Found, GrantRecord, Recipe, TreeDir, TreeRecord};
use super::{Failure, ImageSettings, LocalImage, Progress};

/// Beyond this, a principal's least recently used grant is dropped.
const GRANTS_PER_PRINCIPAL: usize = 1000;
/// A tree counts for at least this much of the cache, so that their number is limited too.
const MIN_TREE_BYTES: u64 = MIB;
/// How often a pull that waits for another checks whether it has been cancelled.
const CANCEL_POLL: Duration = Duration::from_millis(200);

pub(crate) struct Cache {
    trees_dir: PathBuf,
    pub(super) settings: ImageSettings,
    /// The agent's `--disk-reserve`.
    reserve: u64,
    boot_id: String,
    index: Mutex<Index>,
    /// Signalled when a claim ends.
    built: Condvar,
}

#[derive(Default)]
struct Index {
    trees: HashMap<String, Entry>,
    by_recipe: HashMap<Recipe, String>,
    grants: HashMap<String, Grant>,
    claimed: HashSet<Recipe>,
    /// The trees of live tasks. Nothing is evicted until these are known.
    in_use: Option<HashSet<String>>,
    /// Incomplete trees that an earlier process has left.
    garbage: Vec<TreeDir>,
    is_syncing: bool,
    /// Rises whenever a grant is added or removed.
    version: u64,
}

/// A complete tree. It is not evicted while anything but the index holds it, such as a child.
pub(super) struct Tree {
    pub name: String,
    pub dir: TreeDir,
    /// The size of this layer and all beneath it.
    pub total_bytes: u64,
    _parent: Option<Arc<Tree>>,
}

struct Entry {
    tree: Arc<Tree>,
    recipe: Recipe,
    bytes: u64,
    last_used: SystemTime,
    /// The last use that the disk knows of.
    stamped: SystemTime,
    is_synced: bool,
}

struct Grant {
    cached: Arc<Cached>,
    principal: String,
    reference: ImageKey,
    last_used: SystemTime,
}

/// An image in the cache.
pub(crate) struct Cached {
    pub image: LocalImage,
    pub digest: String,
    /// The name of its tree, which each task's record keeps.
    pub tree: String,
}

pub(super) enum Lookup<'a> {
    Found(Arc<Tree>),
    Missing(Claim<'a>),
}

/// The sole right to build one tree. Dropping it unfinished removes what was built.
pub(super) struct Claim<'a> {
    cache: &'a Cache,
    recipe: Recipe,
    name: String,
    pub dir: TreeDir,
    is_finished: bool,
}

impl Cache {
    pub fn open(
        dir: &Path,
        settings: ImageSettings,
        reserve: u64,
        boot_id: String,
    ) -> io::Result<Arc<Self>> {
        let trees_dir = dir.join("trees");
        fs::create_dir_all(&trees_dir)?;
        fs::set_permissions(dir, Permissions::from_mode(0o700))?;
        let mut index = Index::default();
        let mut children = HashMap::<_, Vec<_>>::new();
        for entry in fs::read_dir(&trees_dir)? {
            let entry = entry?;
            let dir = TreeDir(entry.path());
            let found = if entry.file_type()?.is_dir() { dir.load(&boot_id)? } else { None };
            match (entry.file_name().into_string(), found) {
                (Ok(name), Some(found)) => {
                    let parent = found.record.recipe.parent.clone();
                    children.entry(parent).or_default().push((name, dir, found));
                }
                _ => index.garbage.push(dir),
            }
        }
        // Parents are added before their children. A tree whose parent is gone is never reached.
        let mut ready = children.remove(&None).unwrap_or_default();
        while let Some((name, dir, found)) = ready.pop() {
            ready.extend(children.remove(&Some(name.clone())).unwrap_or_default());
            index.add_tree(name, dir, found);
        }
        index.garbage.extend(children.into_values().flatten().map(|(_, dir, _)| dir));
        let index = Mutex::new(index);
        Ok(Arc::new(Self { trees_dir, settings, reserve, boot_id, index, built: Condvar::new() }))
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The image of this grant, which counts as used from now on.
    pub fn get(&self, key: &str) -> Option<Arc<Cached>> {
        let now = SystemTime::now();
        let Index { trees, grants, in_use, .. } = &mut *self.index();
        let grant = grants.get_mut(key)?;
        let name = &grant.cached.tree;
        grant.last_used = now;
        trees.get_mut(name)?.last_used = now;
        if let Some(in_use) = in_use.as_mut().filter(|it| !it.contains(name)) {
            in_use.insert(name.clone());
        }
        Some(grant.cached.clone())
    }

    /// Waits while another pull is building the same tree.
    pub(super) fn find(&self, recipe: Recipe, progress: &Progress) -> Result<Lookup<'_>, Failure> {
        let mut index = self.index();
        while index.claimed.contains(&recipe) {
            progress.check()?;
            let woken = self.built.wait_timeout(index, CANCEL_POLL);
            index = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        if let Some(name) = index.by_recipe.get(&recipe) {
            return Ok(Lookup::Found(index.trees[name].tree.clone()));
        }
        index.claimed.insert(recipe.clone());
        let name = crate::host::random_id();
        let dir = TreeDir(self.trees_dir.join(&name));
        Ok(Lookup::Missing(Claim { cache: self, recipe, name, dir, is_finished: false }))
    }

    pub(super) fn grant(
        &self,
        key: String,
        tree: &Tree,
        record: GrantRecord,
    ) -> Result<Arc<Cached>, Failure> {
        tree.dir.add_grant(&key, &record).map_err(Failure::of_cache)?;
        let mut index = self.index();
        let dropped = index.drop_surplus_grant(&record.principal);
        let cached = index.add_grant(key.clone(), tree, record, SystemTime::now());
        drop(index);
        if let Some((key, dir)) = dropped {
            let _ = dir.remove_grant(&key);
        }
        self.get(&key);
        Ok(cached)
    }

    /// Changes whenever the cache gains or loses an image.
    pub fn version(&self) -> u64 {
        self.index().version
    }

    /// The keys of the most recently used images.
    pub fn keys(&self) -> BTreeSet<ImageKey> {
        let index = self.index();
        let mut grants = Vec::from_iter(index.grants.values());
        grants.sort_unstable_by_key(|grant| std::cmp::Reverse(grant.last_used));
        let mut keys = BTreeSet::new();
        for key in grants.iter().flat_map(|it| [ImageKey::of(&it.cached.digest), it.reference]) {
            if keys.len() < ImageReport::KEYS {
                keys.insert(key);
            }
        }
        keys
    }
}

impl Index {
    fn add_tree(&mut self, name: String, dir: TreeDir, found: Found) -> Arc<Tree> {
        let Found { record: TreeRecord { recipe, bytes, .. }, last_used, is_synced, grants } =
            found;
        let parent = recipe.parent.as_ref().map(|parent| self.trees[parent].tree.clone());
        let total_bytes = bytes.saturating_add(parent.as_ref().map_or(0, |it| it.total_bytes));
        let tree = Arc::new(Tree { name: name.clone(), dir, total_bytes, _parent: parent });
        self.by_recipe.insert(recipe.clone(), name.clone());
        let bytes = bytes.max(MIN_TREE_BYTES);
        let stamped = last_used;
        let entry = Entry { tree: tree.clone(), recipe, bytes, last_used, stamped, is_synced };
        self.trees.insert(name, entry);
        for (key, record) in grants {
            self.add_grant(key, &tree, record, last_used);
        }
        tree
    }

    fn add_grant(
        &mut self,
        key: String,
        tree: &Tree,
        record: GrantRecord,
        last_used: SystemTime,
    ) -> Arc<Cached> {
        let GrantRecord { principal, reference, digest, config } = record;
        let image = LocalImage { root: tree.dir.root(), config };
        let cached = Arc::new(Cached { image, digest, tree: tree.name.clone() });
        let reference = ImageKey::of(&reference);
        self.grants.insert(key, Grant { cached: cached.clone(), principal, reference, last_used });
        self.version += 1;
        cached
    }

    /// Makes room for one more grant. Returns the one whose file must be removed.
    fn drop_surplus_grant(&mut self, principal: &str) -> Option<(String, TreeDir)> {
        let own = self.grants.iter().filter(|(_, grant)| grant.principal == principal);
        if own.clone().count() < GRANTS_PER_PRINCIPAL {
            return None;
        }
        let key = own.min_by_key(|(_, grant)| grant.last_used)?.0.clone();
        let grant = self.grants.remove(&key)?;
        Some((key, self.trees.get(&grant.cached.tree)?.tree.dir.clone()))
    }
}

impl Claim<'_> {
    /// Publishes the tree. The caller must still hold its parent.
    pub fn finish(mut self, bytes: u64) -> Result<Arc<Tree>, Failure> {
        let boot_id = self.cache.boot_id.clone();
        let record = TreeRecord { recipe: self.recipe.clone(), bytes, boot_id };
        self.dir.complete(&record).map_err(Failure::of_cache)?;
        self.is_finished = true;
        let last_used = SystemTime::now();
        let found = Found { record, last_used, is_synced: false, grants: Vec::new() };
        Ok(self.cache.index().add_tree(self.name.clone(), self.dir.clone(), found))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.cache.index().claimed.remove(&self.recipe);
        self.cache.built.notify_all();
        if !self.is_finished {
            eviction::remove(&self.dir);
        }
    }
}
