//! The cache's files.
//!
//! ```text
//! images/trees/NAME/root/       the files of all layers up to this one
//!                   tree.json   written when `root` is complete, and removed before it is
//!                   synced      written when all of that is safely on disk
//!                   grant-KEY   an image that ends at this tree, and who may use it
//! ```
//!
//! A tree without `synced` is trusted only until the machine reboots. So a task need not wait for
//! the disk, and a power cut cannot leave a damaged tree in use. The modification time of
//! `tree.json` is the tree's last use.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ImageConfig;
use crate::sandbox::tree::{remove_tree, unless_absent};

const RECORD: &str = "tree.json";
const SYNCED: &str = "synced";
const GRANT: &str = "grant-";

/// What a tree was built from. The cache builds only one tree for each.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Recipe {
    /// The name of the tree beneath.
    pub parent: Option<String>,
    /// The registry that sent the layer, or the principal whose archive held it. Origins share no
    /// trees, so that a slow one cannot hold up the others by claiming to have their layers.
    pub origin: String,
    pub layer: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TreeRecord {
    pub recipe: Recipe,
    /// What this layer has added.
    pub bytes: u64,
    pub boot_id: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct GrantRecord {
    pub principal: String,
    pub reference: String,
    pub digest: String,
    pub config: ImageConfig,
}

/// A tree as a restarted agent finds it.
pub(super) struct Found {
    pub record: TreeRecord,
    pub last_used: SystemTime,
    pub is_synced: bool,
    pub grants: Vec<(String, GrantRecord)>,
}

/// The directory of one tree.
#[derive(Clone)]
pub(super) struct TreeDir(pub PathBuf);

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = unless_absent(fs::read(path))?;
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

impl TreeDir {
    pub fn root(&self) -> PathBuf {
        self.0.join("root")
    }

    /// `None` if the tree is incomplete, or a power cut may have damaged it.
    pub fn load(&self, boot_id: &str) -> io::Result<Option<Found>> {
        let path = self.0.join(RECORD);
        let Some(record) = read::<TreeRecord>(&path)? else { return Ok(None) };
        let is_synced = self.0.join(SYNCED).try_exists()?;
        if !is_synced && (record.boot_id != boot_id || boot_id.is_empty()) {
            return Ok(None);
        }
        let mut grants = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if let Some(key) = entry.file_name().to_str().and_then(|it| it.strip_prefix(GRANT)) {
                grants.extend(read(&entry.path())?.map(|grant| (key.to_string(), grant)));
            }
        }
        Ok(Some(Found { record, last_used: fs::metadata(path)?.modified()?, is_synced, grants }))
    }

    pub fn complete(&self, record: &TreeRecord) -> io::Result<()> {
        fs::write(self.0.join(RECORD), serde_json::to_vec(record)?)
    }

    /// Call this after the file system has been synced.
    pub fn mark_synced(&self) -> io::Result<()> {
        File::create(self.0.join(SYNCED))?.sync_all()
    }

    pub fn stamp(&self, last_used: SystemTime) -> io::Result<()> {
        File::open(self.0.join(RECORD))?.set_modified(last_used)
    }

    pub fn add_grant(&self, key: &str, grant: &GrantRecord) -> io::Result<()> {
        fs::write(self.0.join(format!("{GRANT}{key}")), serde_json::to_vec(grant)?)
    }

    pub fn remove_grant(&self, key: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(format!("{GRANT}{key}")))
    }

    pub fn remove(&self) -> io::Result<()> {
        if unless_absent(fs::remove_file(self.0.join(RECORD)))?.is_some() {
            File::open(&self.0)?.sync_all()?;
        }
        unless_absent(remove_tree(&self.0)).map(drop)
    }
}
