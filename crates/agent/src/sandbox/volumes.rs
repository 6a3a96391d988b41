//! The directories of volumes. Every function here blocks.
//!
//! ```text
//! volumes/ID/data     what tasks mount
//! volumes/ID/record   the master's record, so that a restored master can find the volume again
//! volumes/ID/writer   the uid and gid of the last task that could write it
//! ```
//!
//! Only the agent's user may enter `volumes/`. Nothing but [`VolumeDir::delete`] removes anything
//! from it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use allot_model::{Volume, VolumeId};
use allot_proto::v1;
use nix::unistd::{getegid, geteuid};
use prost::Message;
use tracing::warn;

use crate::Error;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::tree::{change_owner_of_tree, remove_tree, size_of_tree, unless_absent};

const VOLUMES: &str = "volumes";

/// A uid and a gid.
pub(crate) type Ids = (u32, u32);

pub(crate) fn own_ids() -> Ids {
    (geteuid().as_raw(), getegid().as_raw())
}

/// The path of a volume's data, relative to the data directory.
pub(crate) fn data_path(id: &VolumeId) -> String {
    format!("{VOLUMES}/{id}/data")
}

/// The volumes on disk. Creates the directory for them if there is none.
pub(crate) fn list(dir: &DataDir) -> Result<Vec<Volume>, Error> {
    let path = dir.root().join(VOLUMES);
    (DirBuilder::new().recursive(true).mode(0o700).create(&path))
        .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o700)))
        .map_err(Error::io("create", &path))?;
    let entries = fs::read_dir(&path).map_err(Error::io("list", &path))?.flatten();
    let ids = entries.filter_map(|it| it.file_name().to_str()?.parse::<VolumeId>().ok());
    let read = |id: VolumeId| {
        let volume = VolumeDir::new(dir, &id);
        let record = volume.read_record().filter(|it| it.id == id && volume.exists());
        if record.is_none() {
            warn!("{} lacks its data or a readable record, and is left alone", volume.0.display());
        }
        record
    };
    Ok(ids.filter(|id| id.epoch().is_some()).filter_map(read).collect())
}

#[derive(Clone)]
pub(crate) struct VolumeDir(PathBuf);

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Replaces a file in one step, and durably.
fn replace(dir: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let next = dir.join("next");
    let mut file = File::create(&next)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(next, dir.join(name))?;
    sync(dir)
}

fn encode(volume: &Volume) -> Vec<u8> {
    v1::Volume::from(Volume { is_made: true, ..volume.clone() }).encode_to_vec()
}

impl VolumeDir {
    pub fn new(dir: &DataDir, id: &VolumeId) -> Self {
        Self(dir.root().join(VOLUMES).join(id.as_str()))
    }

    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    pub fn exists(&self) -> bool {
        self.data().is_dir()
    }

    fn read_record(&self) -> Option<Volume> {
        v1::Volume::decode(&*fs::read(self.0.join("record")).ok()?).ok()?.try_into().ok()
    }

    /// The directory appears whole or not at all, and survives a power cut.
    pub fn make(&self, volume: &Volume) -> io::Result<()> {
        let new = self.0.with_extension("new");
        unless_absent(remove_tree(&new))?;
        fs::create_dir(&new)?;
        fs::create_dir(new.join("data"))?;
        fs::set_permissions(new.join("data"), Permissions::from_mode(0o755))?;
        replace(&new, "record", &encode(volume))?;
        fs::rename(&new, &self.0)?;
        self.0.ancestors().skip(1).take(2).try_for_each(sync)
    }

    /// Writes nothing if the record is the same, so a full disk does not stop the volume's tasks.
    pub fn store_record(&self, volume: &Volume) -> io::Result<()> {
        let record = encode(volume);
        if fs::read(self.0.join("record")).is_ok_and(|old| old == record) {
            return Ok(());
        }
        replace(&self.0, "record", &record)
    }

    /// If the last writer was another user, gives its files to this one. No other task may be
    /// writing.
    pub fn hand_over(&self, new: Ids) -> io::Result<()> {
        let parse = |text: String| {
            let (uid, gid) = text.trim().split_once(' ')?;
            uid.parse().ok().zip(gid.parse().ok())
        };
        let stored = unless_absent(fs::read_to_string(self.0.join("writer")))?;
        let old = stored.and_then(parse).unwrap_or_else(own_ids);
        if old == new {
            return Ok(());
        }
        change_owner_of_tree(&self.data(), old, new)?;
        replace(&self.0, "writer", format!("{} {}\n", new.0, new.1).as_bytes())
    }

    /// The bytes that it holds, or `None` if it is too deep to measure.
    pub fn measure(&self) -> Option<u64> {
        size_of_tree(&self.data())
    }

    /// Renames the directory first, so that a crash leaves no part of it to be found as a volume.
    pub fn delete(&self) -> io::Result<()> {
        let removed = self.0.with_extension("removed");
        unless_absent(remove_tree(&removed))?;
        unless_absent(remove_tree(&self.0.with_extension("new")))?;
        match fs::rename(&self.0, &removed) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            renamed => renamed.and_then(|()| remove_tree(&removed))?,
        }
        self.0.parent().map_or(Ok(()), sync)
    }
}
